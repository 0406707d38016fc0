/* T may be double here, and __half converts only to float. */
template <class Element> __device__ inline double wide(Element value) { return (float)value; }
__device__ inline double wide(double value) { return value; }

/* sums[o, r, i] = the sum of x[o, n, i] for n from starts[r] up to the next start, or to the end; added in order.
 *
 * x: (outer, length, inner). starts: (runs,), ascending. sums: (outer, runs, inner), which is `count` elements. */
KERNEL sumRuns(Index count, Index runs, Index length, Index inner, const T *x, const Int64 *starts, T *sums)
{
    FOR_EACH(i, count) {
        const Index run = i / inner % runs, end = run + 1 < runs ? starts[run + 1] : length;
        const T *line = x + i / inner / runs * length * inner + i % inner;
        double sum = 0;
        for (Index n = starts[run]; n < end; n++)
            sum += wide(line[n * inner]);
        sums[i] = (T)sum;
    }
}

/* rows[n] = table[picks[n]], or zeros where that is -1. */
KERNEL lookUp(Index count, Index packs, const Int64 *picks, const Pack<T> *table, Pack<T> *rows)
{
    FOR_EACH(i, count) {
        const Index pick = picks[i / packs];
        rows[i] = pick < 0 ? Pack<T>{} : table[pick * packs + i % packs];
    }
}

/* The gradient of a lookup. Atomic additions would come in any order, so the positions are sorted by their picks,
 * stably, and each row's terms are then added in that order. No size depends on the picks, so a graph can hold it. */

/* Sorts each run of `run` positions, by counting those that come before each. */
KERNEL sortRuns(Index count, Index run, const Int64 *picks, Int64 *order)
{
    FOR_EACH(i, count) {
        const Index first = i - i % run;
        Index place = first;
        for (Index other = first; other < least(first + run, count); other++)
            place += picks[other] < picks[i] + (other < i);
        order[place] = i;
    }
}

/* Joins sorted runs in pairs. Each position finds its place in the other run by bisection. */
KERNEL mergeRuns(Index count, Index run, const Int64 *picks, const Int64 *order, Int64 *merged)
{
    FOR_EACH(i, count) {
        const Index isSecond = i / run % 2, other = least((i / run ^ 1) * run, count);
        Index low = other, high = least(other + run, count);
        while (low < high) {
            const Index middle = (low + high) / 2;
            if (picks[order[middle]] < picks[order[i]] + isSecond)
                low = middle + 1;
            else
                high = middle;
        }
        merged[i - isSecond * run + low - other] = order[i];
    }
}

/* A column's sum over the sorted positions from `first` that have its pick, as far as `end`. */
__device__ inline double sumOfEquals(Index first, Index end, const Int64 *picks, const Int64 *order, const T *column,
                                     Index width)
{
    double sum = 0;
    for (Index n = first; n < end && picks[order[n]] == picks[order[first]]; n++)
        sum += wide(column[order[n] * width]);
    return sum;
}

/* carries: (chunks, width). What each chunk of sorted positions adds to a row that began in an earlier one.
 * Without them one thread would add up all the terms of a row that most positions pick. */
KERNEL sumCarries(Index count, Index width, Index chunk, const Int64 *picks, const Int64 *order, const T *dy,
                  double *carries)
{
    FOR_EACH(i, (count + chunk - 1) / chunk * width) {
        const Index first = i / width * chunk;
        if (first && picks[order[first - 1]] == picks[order[first]])
            carries[i] = sumOfEquals(first, least(first + chunk, count), picks, order, dy + i % width, width);
    }
}

/* table[row] += scale * (the sum of dy where it was picked). The first position of each row does that. */
KERNEL addToRows(Index count, Index width, Index chunk, const Int64 *picks, const Int64 *order, const T *dy,
                 const double *carries, double scale, T *table)
{
    FOR_EACH(i, count * width) {
        const Index first = i / width, column = i % width, row = picks[order[first]];
        if (row < 0 || (first && picks[order[first - 1]] == row))
            continue;
        Index next = first - first % chunk + chunk;
        double sum = sumOfEquals(first, least(next, count), picks, order, dy + column, width);
        for (; next < count && picks[order[next]] == row; next += chunk)
            sum += carries[next / chunk * width + column];
        table[row * width + column] = (T)(wide(table[row * width + column]) + scale * sum);
    }
}
