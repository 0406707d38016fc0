/* Sums down the columns of a matrix, for the gradients of biases. */
#include "threads.h"

#define EXACT_ROWS 64 /* Floats are summed over this many rows, and those sums as doubles. */

/* out[j] = momentum * out[j] + scale * the sum over i of a[i, j]. a: (rows, columns), row-major.
 *
 * Given the output y of a ReLU, a is first taken back through it, into `passed`, which may be a.
 * out may then be NULL. */
typedef struct {
    Index rows, columns, threads;
    const float *a, *y;
    float *passed, *out;
    float scale, momentum;
} Columns;

typedef struct {
    Columns c;
    float *floatSums;
    double *sums;
} Plan;

static void sumPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Columns c = plan->c;
    const Index end = partStart(c.rows, part + 1, c.threads);
    float *run = plan->floatSums + part * apart(c.columns);
    double *sums = plan->sums + part * apart(c.columns);
    memset(sums, 0, c.columns * sizeof(double));
    for (Index first = partStart(c.rows, part, c.threads); first < end; first += EXACT_ROWS) {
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
}

EXPORT Index blendColumnSums(const Columns *c, char *workspace)
{
    Plan plan = {.c = *c};
    Index parts = plan.c.threads = usefulThreads(c->rows * c->columns / 4.0, c->threads), stride = apart(c->columns);
    Arena arena = {workspace, 0};
    plan.floatSums = takeFloats(&arena, parts * stride);
    plan.sums = take(&arena, parts * stride * sizeof(double));
    if (!workspace)
        return arena.used;

    parallelFor(sumPart, &plan, parts, parts);
    for (Index j = 0; c->out && j < c->columns; j++) {
        double total = 0;
        for (Index part = 0; part < parts; part++)
            total += plan.sums[part * stride + j];
        c->out[j] = blend(c->out[j], total, c->scale, c->momentum);
    }
    return arena.used;
}

/* error = the sum of `count` losses / divisor; accumulated += error. */
typedef struct {
    Index count, divisor, threads;
    const float *losses;
    double *error, *accumulated;
} Losses;

EXPORT void addUpLosses(const Losses *l)
{
    double sum = 0;
    for (Index i = 0; i < l->count; i++)
        sum += l->losses[i];
    *l->error = sum / l->divisor;
    *l->accumulated += *l->error;
}
