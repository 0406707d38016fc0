/* Layer and RMS normalisation, and group normalisation without positions. batch_norm.c has that of images.
 * A row is one group of one sample, and stays in cache between passes. */
#include "threads.h"

#define EXACT_RUN 1024 /* Floats are summed in runs this long, and the runs as doubles. */
#define EXACT_SAMPLES 64

/* x, dy, out: (samples, groups, maps). mean, invStd: (samples, groups).
 * scale, bias, dscale, dbias: (groups, maps). All are row-major, and no size is zero.
 * Unless it is `centred`, the mean is taken to be 0, as in RMS normalisation. */
typedef struct {
    Index samples, groups, maps, centred, threads;
    const float *x, *dy, *scale, *bias;
    float *mean, *invStd, *out, *dscale, *dbias;
    float epsilon;
} GroupNorm;

typedef struct {
    GroupNorm n;
    Index parts;
    float *runs;  /* (threads, 2, groups, maps): a worker's sums for dscale and dbias over a few samples. */
    double *sums; /* (parts, 2, groups, maps): each task's share of them. */
} Plan;

typedef struct {
    double plain, products;
} Sums;

/* With a' = (a - aShift) * gain, the sums of a' and of a' * (b - bShift). gain may be NULL, for ones. */
INLINE Sums sumsOf(const float *a, float aShift, const float *gain, const float *b, float bShift, Index length)
{
    Sums sums = {0};
    for (Index first = 0; first < length; first += EXACT_RUN) {
        Vec plain = {0}, products = {0};
        FOR_VECTORS(i, count, first, lesser(first + EXACT_RUN, length), {
            Vec term = keepFirst((load(a + i, count) - aShift) * (gain ? load(gain + i, count) : splat(1)), count);
            plain += term;
            products += term * (load(b + i, count) - bShift);
        });
        sums.plain += sumOfLanes(plain);
        sums.products += sumOfLanes(products);
    }
    return sums;
}

static void forwardPart(const void *job, Index part, Index worker)
{
    const GroupNorm n = ((const Plan *)job)->n;
    const Index parts = ((const Plan *)job)->parts, rows = n.samples * n.groups;
    const double share = 1.0 / n.maps;
    for (Index row = partStart(rows, part, parts), end = partStart(rows, part + 1, parts); row < end; row++) {
        const Index firstMap = n.groups == 1 ? 0 : row % n.groups * n.maps;
        const float *x = n.x + row * n.maps, *scale = n.scale + firstMap, *bias = n.bias + firstMap;
        float *y = n.out + row * n.maps;

        /* The second pass is about the mean, so that a large one does not cancel the variance away. */
        float mean = n.centred ? x[0] + sumsOf(x, x[0], NULL, x, 0, n.maps).plain * share : 0;
        float invStd = 1 / __builtin_sqrtf(sumsOf(x, mean, NULL, x, mean, n.maps).products * share + n.epsilon);
        n.mean[row] = mean;
        n.invStd[row] = invStd;
        FOR_VECTORS(i, count, 0, n.maps,
            store(y + i, (load(x + i, count) - mean) * invStd * load(scale + i, count) + load(bias + i, count), count));
    }
}

INLINE void backwardRow(const GroupNorm *n, Index row, const float *scale, float *dscale, float *dbias)
{
    const float *x = n->x + row * n->maps, *dy = n->dy + row * n->maps, mean = n->mean[row], invStd = n->invStd[row];
    const Sums sums = sumsOf(dy, 0, scale, x, mean, n->maps);
    const float offset = n->centred ? sums.plain / n->maps : 0, slope = sums.products / n->maps * invStd;
    FOR_VECTORS(i, count, 0, n->maps, {
        Vec unit = (load(x + i, count) - mean) * invStd, gradient = load(dy + i, count);
        store(dscale + i, load(dscale + i, count) + gradient * unit, count);
        store(dbias + i, load(dbias + i, count) + gradient, count);
        store(n->out + row * n->maps + i, (gradient * load(scale + i, count) - offset - unit * slope) * invStd, count);
    });
}

static void backwardPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const GroupNorm n = plan->n;
    const Index width = n.groups * n.maps, end = partStart(n.samples, part + 1, plan->parts);
    float *run = plan->runs + worker * apart(2 * width);
    double *sums = plan->sums + part * staggered(2 * width);
    memset(sums, 0, 2 * width * sizeof(double));
    for (Index first = partStart(n.samples, part, plan->parts); first < end; first += EXACT_SAMPLES) {
        memset(run, 0, 2 * width * sizeof(float));
        for (Index sample = first; sample < lesser(first + EXACT_SAMPLES, end); sample++)
            for (Index group = 0, map = 0; group < n.groups; group++, map += n.maps)
                backwardRow(&n, sample * n.groups + group, n.scale + map, run + map, run + width + map);
        for (Index i = 0; i < 2 * width; i++)
            sums[i] += run[i];
    }
}

static Plan planFor(const GroupNorm *n)
{
    Plan plan = {.n = *n};
    double cycles = (double)n->samples * n->groups * (n->maps + 40);
    plan.n.threads = usefulThreads(cycles, n->threads);
    plan.parts = balancedParts(cycles, n->groups * n->maps, plan.n.threads);
    return plan;
}

/* out = scale * (x - mean) * invStd + bias. It also sets mean and invStd. */
EXPORT Index groupNorm(const GroupNorm *n, char *workspace)
{
    Plan plan = planFor(n);
    if (workspace)
        parallelFor(forwardPart, &plan, plan.parts, plan.n.threads);
    return 0;
}

/* out, dscale, dbias = the gradients of x, scale and bias. */
EXPORT Index groupNormBackward(const GroupNorm *n, char *workspace)
{
    Plan plan = planFor(n);
    const Index width = n->groups * n->maps;
    Arena arena = {workspace, 0};
    plan.runs = takeFloats(&arena, plan.n.threads * apart(2 * width));
    plan.sums = takeDoubles(&arena, plan.parts * staggered(2 * width));
    if (workspace) {
        parallelFor(backwardPart, &plan, plan.parts, plan.n.threads);
        for (Index part = 1; part < plan.parts; part++)
            for (Index i = 0; i < 2 * width; i++)
                plan.sums[i] += plan.sums[part * staggered(2 * width) + i];
        for (Index i = 0; i < width; i++) {
            n->dscale[i] = plan.sums[i];
            n->dbias[i] = plan.sums[width + i];
        }
    }
    return arena.used;
}
