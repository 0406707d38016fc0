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
            sum += (double)line[n * inner];
        sums[i] = (T)sum;
    }
}
