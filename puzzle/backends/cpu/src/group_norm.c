/* Layer, group and instance normalisation. A row is one group of one sample, and stays in cache between passes. */
#include "threads.h"

#define EXACT_RUN 1024 /* Floats are summed in runs this long, and the runs as doubles. */

/* x, dy, out: (samples, groups, maps, positions). mean, invStd: (samples, groups).
 * scale, bias, dscale, dbias: (groups, maps). All are row-major, and no size is zero.
 * Unless it is `centred`, the mean is taken to be 0, as in RMS normalisation. */
typedef struct {
    Index samples, groups, maps, positions, centred, threads;
    const float *x, *dy, *scale, *bias;
    float *mean, *invStd, *out, *dscale, *dbias;
    float epsilon;
} GroupNorm;

typedef struct {
    GroupNorm n;
    double *parts; /* (threads, 2, groups, maps): each task's share of dscale and dbias. */
} Plan;

typedef struct {
    double plain, products;
} Sums;

/* With a' = (a - aShift) * gain, the sums of a' and of a' * (b - bShift). gain may be NULL, for ones. */
INLINE Sums sumsOf(const float *a, float aShift, const float *gain, const float *b, float bShift, Index length)
{
    Sums sums = {0};
    for (Index first = 0; first < length; first += EXACT_RUN) {
        Index end = lesser(first + EXACT_RUN, length), i = first;
        Vec plain = {0}, products = {0};
        for (; i + LANES <= end; i += LANES) {
            Vec term = (load(a + i, LANES) - aShift) * (gain ? load(gain + i, LANES) : splat(1));
            plain += term;
            products += term * (load(b + i, LANES) - bShift);
        }
        float plainSum = 0, productSum = 0;
        for (; i < end; i++) {
            float term = (a[i] - aShift) * (gain ? gain[i] : 1);
            plainSum += term;
            productSum += term * (b[i] - bShift);
        }
        for (int lane = 0; lane < LANES; lane++) {
            plainSum += plain[lane];
            productSum += products[lane];
        }
        sums.plain += plainSum;
        sums.products += productSum;
    }
    return sums;
}

static void forwardRow(const GroupNorm *n, Index row)
{
    Index length = n->maps * n->positions, firstMap = row % n->groups * n->maps;
    const float *restrict x = n->x + row * length, *scale = n->scale + firstMap, *bias = n->bias + firstMap;
    float *restrict y = n->out + row * length;

    /* The second pass is about the mean, so that a large one does not cancel the variance away. */
    float mean = n->centred ? x[0] + sumsOf(x, x[0], NULL, x, 0, length).plain / length : 0;
    float invStd = 1 / __builtin_sqrtf(sumsOf(x, mean, NULL, x, mean, length).products / length + n->epsilon);
    n->mean[row] = mean;
    n->invStd[row] = invStd;

    if (n->positions == 1)
        for (Index i = 0; i < length; i++)
            y[i] = (x[i] - mean) * invStd * scale[i] + bias[i];
    else
        for (Index map = 0; map < n->maps; map++) {
            float gain = invStd * scale[map], offset = bias[map];
            for (Index i = map * n->positions; i < (map + 1) * n->positions; i++)
                y[i] = (x[i] - mean) * gain + offset;
        }
}

static void backwardRow(const GroupNorm *n, Index row, double *restrict dscale, double *restrict dbias)
{
    Index length = n->maps * n->positions;
    const float *restrict x = n->x + row * length, *restrict dy = n->dy + row * length;
    const float *scale = n->scale + row % n->groups * n->maps;
    float *restrict dx = n->out + row * length, mean = n->mean[row], invStd = n->invStd[row];

    Sums whole = {0};
    if (n->positions == 1) {
        whole = sumsOf(dy, 0, scale, x, mean, length);
        for (Index i = 0; i < length; i++) {
            dscale[i] += dy[i] * (x[i] - mean) * invStd;
            dbias[i] += dy[i];
        }
    } else {
        for (Index map = 0; map < n->maps; map++) {
            Sums own = sumsOf(dy + map * n->positions, 0, NULL, x + map * n->positions, mean, n->positions);
            dscale[map] += own.products * invStd;
            dbias[map] += own.plain;
            whole.plain += own.plain * scale[map];
            whole.products += own.products * scale[map];
        }
    }

    float offset = n->centred ? whole.plain / length : 0, slope = whole.products / length * invStd * invStd;
    if (n->positions == 1)
        for (Index i = 0; i < length; i++)
            dx[i] = (dy[i] * scale[i] - offset - (x[i] - mean) * slope) * invStd;
    else
        for (Index map = 0; map < n->maps; map++) {
            float gain = scale[map];
            for (Index i = map * n->positions; i < (map + 1) * n->positions; i++)
                dx[i] = (dy[i] * gain - offset - (x[i] - mean) * slope) * invStd;
        }
}

static void rowsPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const GroupNorm *n = &plan->n;
    Index rows = n->samples * n->groups, allMaps = n->groups * n->maps;
    if (plan->parts)
        memset(plan->parts + part * apart(2 * allMaps), 0, 2 * allMaps * sizeof(double));
    for (Index row = partStart(rows, part, n->threads); row < partStart(rows, part + 1, n->threads); row++) {
        Index own = part * apart(2 * allMaps) + row % n->groups * n->maps;
        if (plan->parts)
            backwardRow(n, row, plan->parts + own, plan->parts + own + allMaps);
        else
            forwardRow(n, row);
    }
}

static Plan planFor(const GroupNorm *n)
{
    Plan plan = {.n = *n};
    plan.n.threads = usefulThreads((double)n->samples * n->groups * (n->maps * n->positions + 40), n->threads);
    return plan;
}

/* out = scale * (x - mean) * invStd + bias. It also sets mean and invStd. */
EXPORT Index groupNorm(const GroupNorm *n, char *workspace)
{
    Plan plan = planFor(n);
    if (workspace)
        parallelFor(rowsPart, &plan, plan.n.threads, plan.n.threads);
    return 0;
}

/* out, dscale, dbias = the gradients of x, scale and bias. */
EXPORT Index groupNormBackward(const GroupNorm *n, char *workspace)
{
    Plan plan = planFor(n);
    Index allMaps = n->groups * n->maps, threads = plan.n.threads;
    Arena arena = {workspace, 0};
    plan.parts = take(&arena, threads * apart(2 * allMaps) * sizeof(double));
    if (workspace) {
        parallelFor(rowsPart, &plan, threads, threads);
        for (Index part = 1; part < threads; part++)
            for (Index i = 0; i < 2 * allMaps; i++)
                plan.parts[i] += plan.parts[part * apart(2 * allMaps) + i];
        for (Index i = 0; i < allMaps; i++) {
            n->dscale[i] = plan.parts[i];
            n->dbias[i] = plan.parts[allMaps + i];
        }
    }
    return arena.used;
}
