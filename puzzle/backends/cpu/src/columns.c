/* Sums down the columns of a matrix, for the gradients of biases and of whatever else was broadcast. */
#include "threads.h"

#define EXACT_ROWS 64 /* Floats are summed over this many rows, and those sums as doubles. */

/* out[j] = momentum * out[j] + scale * the sum over i of a[i, j]. a: (rows, columns), row-major.
 * a and out each hold `matrices` of them, one after another.
 *
 * Given the output y of a ReLU, a is first taken back through it, into `passed`, which may be a. */
typedef struct {
    Index matrices, rows, columns, threads;
    const float *a, *y;
    float *passed, *out;
    float scale, momentum;
} Columns;

typedef struct {
    Columns c;
    Index parts; /* Of the one matrix. If there are several, a task takes a whole one. */
    float *floatSums;
    double *sums;
} Plan;

static void blendSums(const Columns *c, float *out, const double *sums)
{
    for (Index j = 0; j < c->columns; j++)
        out[j] = blend(out[j], sums[j], c->scale, c->momentum);
}

static void sumPart(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Columns c = plan->c;
    const Index end = partStart(c.rows, task + 1, plan->parts);
    float *run = plan->floatSums + worker * apart(c.columns);
    double *sums = plan->sums + (plan->parts > 1 ? task : worker) * staggered(c.columns);
    memset(sums, 0, c.columns * sizeof(double));
    for (Index first = partStart(c.rows, task, plan->parts); first < end; first += EXACT_ROWS) {
        memset(run, 0, staggered(c.columns) * sizeof(float));
        for (Index row = first; row < lesser(first + EXACT_ROWS, end); row++)
            FOR_VECTORS(j, count, 0, c.columns, {
                Index at = row * c.columns + j;
                Vec a = load(c.a + at, count);
                if (c.y)
                    store(c.passed + at, a = keepWhere(load(c.y + at, count) > 0.0f, a), count);
                store(run + j, load(run + j, LANES) + a, LANES);
            });
        for (Index j = 0; j < c.columns; j++)
            sums[j] += run[j];
    }
    if (plan->parts == 1)
        blendSums(&c, c.out + task * c.columns, sums);
}

EXPORT Index blendColumnSums(const Columns *c, char *workspace)
{
    const double cycles = (double)c->matrices * c->rows * c->columns / 4;
    const Index threads = usefulThreads(cycles, c->threads), stride = staggered(c->columns);
    Plan plan = {.c = *c, .parts = c->matrices > 1 ? 1 : balancedParts(cycles, c->columns, threads)};
    Arena arena = {workspace, 0};
    plan.floatSums = takeFloats(&arena, threads * apart(c->columns));
    plan.sums = takeDoubles(&arena, greater(plan.parts, threads) * stride);
    if (!workspace)
        return arena.used;

    parallelFor(sumPart, &plan, c->matrices * plan.parts, threads);
    for (Index part = 1; part < plan.parts; part++)
        for (Index j = 0; j < c->columns; j++)
            plan.sums[j] += plan.sums[part * stride + j];
    if (plan.parts > 1)
        blendSums(c, c->out, plan.sums);
    return arena.used;
}
