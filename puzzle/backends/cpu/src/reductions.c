/* Sums along rows, extremes and running totals along any axis, and sums of whole arrays. columns.c sums down columns. */
#include "reductions.h"

#include "threads.h"

#define TASK_FLOATS 16384
#define TASK_COLUMNS 256
#define WIDE_SUMS (4 * LANES)

/* x: (matrices, length, columns). out: (matrices, columns), or for running totals as x. No size is zero. */
typedef struct {
    Index matrices, length, columns, threads;
    const float *x;
    float *out;
    float scale;
} Reduction;

static Index matricesPerTask(const Reduction *r) { return ceilDiv(TASK_FLOATS, r->length * r->columns); }

static void sumTask(const void *job, Index task, Index worker)
{
    const Reduction r = *(const Reduction *)job;
    for (Index step = matricesPerTask(&r), row = task * step; row < lesser((task + 1) * step, r.matrices); row++)
        r.out[row] = r.scale * sumOfProducts(r.x + row * r.length, NULL, r.length);
}

static void extremesTask(const void *job, Index task, Index worker)
{
    const Reduction r = *(const Reduction *)job;
    const Index across = ceilDiv(r.columns, TASK_COLUMNS), step = matricesPerTask(&r), left = task % across * TASK_COLUMNS;
    const Index width = lesser(TASK_COLUMNS, r.columns - left), first = task / across * step;
    for (Index matrix = first; matrix < lesser(first + step, r.matrices); matrix++) {
        const float *x = r.x + matrix * r.length * r.columns + left;
        if (r.columns == 1) {
            r.out[matrix] = r.scale * largestOf(x, r.length, r.scale);
            continue;
        }
        Vec peaks[TASK_COLUMNS / LANES];
        FOR_VECTORS(j, count, 0, width, peaks[j / LANES] = r.scale * load(x + j, count));
        for (Index row = 1; row < r.length; row++)
            FOR_VECTORS(j, count, 0, width, {
                const Vec values = r.scale * load(x + row * r.columns + j, count), peak = peaks[j / LANES];
                peaks[j / LANES] = choose(beats(values, peak), values, peak);
            });
        FOR_VECTORS(j, count, 0, width, store(r.out + matrix * r.columns + left + j, r.scale * peaks[j / LANES], count));
    }
}

/* In doubles, as a long run of floats would drift. */
INLINE void accumulate(const Reduction r, Index task, const bool multiplies)
{
    const Index across = ceilDiv(r.columns, TASK_COLUMNS), step = matricesPerTask(&r), left = task % across * TASK_COLUMNS;
    const Index width = lesser(TASK_COLUMNS, r.columns - left), first = task / across * step;
    for (Index matrix = first; matrix < lesser(first + step, r.matrices); matrix++) {
        const float *restrict x = r.x + matrix * r.length * r.columns + left;
        float *restrict out = r.out + (x - r.x);
        double totals[TASK_COLUMNS], total = multiplies ? 1 : -0.0;
        for (Index j = 0; j < width; j++)
            totals[j] = total;
        for (Index row = 0; r.columns == 1 && row < r.length; row++)
            out[row] = total = multiplies ? total * x[row] : total + x[row];
        for (Index row = 0; r.columns > 1 && row < r.length; row++, x += r.columns, out += r.columns)
            for (Index j = 0; j < width; j++)
                out[j] = totals[j] = multiplies ? totals[j] * x[j] : totals[j] + x[j];
    }
}

static void runningSumsTask(const void *job, Index task, Index worker) { accumulate(*(const Reduction *)job, task, false); }
static void runningProductsTask(const void *job, Index task, Index worker) { accumulate(*(const Reduction *)job, task, true); }

typedef struct {
    Task run;
    const Reduction *reduction;
} Job;

/* As NumPy does for smaller arrays. A product may grow large again, and an extreme must equal its element. */
static void keepingDenormals(const void *job, Index task, Index worker)
{
    const uint64_t mode = floatMode();
    setFloatMode(mode & ~(uint64_t)FLUSH_DENORMALS);
    ((const Job *)job)->run(((const Job *)job)->reduction, task, worker);
    setFloatMode(mode);
}

static void reduce(Task run, const Reduction *r)
{
    const Index tasks = ceilDiv(r->matrices, matricesPerTask(r)) * ceilDiv(r->columns, TASK_COLUMNS);
    parallelFor(keepingDenormals, &(Job){run, r}, tasks, usefulThreads(r->matrices * (r->length * r->columns / 4.0 + 10), r->threads));
}

/* out = scale * the sums. There is one column. */
EXPORT void sumRows(const Reduction *r) { reduce(sumTask, r); }

/* out = the maxima if `scale` is 1, or the minima if it is -1. NaN beats any number. */
EXPORT void findExtremes(const Reduction *r) { reduce(extremesTask, r); }

EXPORT void runningSums(const Reduction *r) { reduce(runningSumsTask, r); }
EXPORT void runningProducts(const Reduction *r) { reduce(runningProductsTask, r); }

INLINE double sumInDoubles(const float *x, Index count, const bool squares)
{
    double sum = 0, sums[WIDE_SUMS] = {0};
    for (; count >= WIDE_SUMS; count -= WIDE_SUMS, x += WIDE_SUMS)
        for (int i = 0; i < WIDE_SUMS; i++)
            sums[i] += squares ? (double)x[i] * x[i] : x[i];
    for (int i = 0; i < count; i++)
        sum += squares ? (double)x[i] * x[i] : x[i];
    for (int i = 0; i < WIDE_SUMS; i++)
        sum += sums[i];
    return sum;
}

/* error = the sum of `count` losses / divisor; accumulated += error. */
typedef struct {
    Index count, divisor, threads;
    const float *losses;
    double *error, *accumulated;
} Losses;

EXPORT void addUpLosses(const Losses *l)
{
    *l->error = sumInDoubles(l->losses, l->count, false) / l->divisor;
    *l->accumulated += *l->error;
}

/* sums = the sum of the squares of each of some parts of x. */
typedef struct {
    Index count, parts, threads;
    const float *x;
    double *sums;
} Squares;

static void squaresTask(const void *job, Index part, Index worker)
{
    const Squares *s = job;
    const Index first = partStart(s->count, part, s->parts);
    s->sums[part] = sumInDoubles(s->x + first, partStart(s->count, part + 1, s->parts) - first, true);
}

EXPORT void sumSquares(const Squares *s) { parallelFor(squaresTask, s, s->parts, usefulThreads(s->count / 2.0, s->threads)); }
