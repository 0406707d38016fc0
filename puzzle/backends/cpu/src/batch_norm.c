/* Batch normalisation, with a shortcut and a clamp after it. Each direction is two passes: sums, then results.
 *
 * A few rows make one span, whose length suits the vectors whatever the number of maps. The values of the maps
 * are repeated to that length, so every loop is flat. */
#include "functions.h"
#include "threads.h"

#define SAMPLED_ROWS 64
#define EXACT_SPANS 64 /* Floats are summed over this many spans, and those sums as doubles. */

/* x, shortcut, y, dy, passed, dx: (rows, maps), row-major. The rest: (maps,).
 *
 * y = clamp(scale * (x - mean) * invStd + bias + shortcut). If `clamps`, values from `low` to `high` pass, and
 * those below become slope * value, or with no slope `low`. If it is `smooth` too, the clamp is a SiLU, and backward
 * takes no y. shortcut may be NULL. */
typedef struct {
    Index rows, maps, clamps, smooth, threads;
    const float *x, *shortcut, *dy, *invStd, *scale, *bias;
    float *mean, *variance, *y, *passed, *dx, *dscale, *dbias;
    float low, high, slope;
} BatchNorm;

typedef struct {
    BatchNorm n;
    Index span, spans, stride, parts;
    float *mean, *gain, *bias, *tilt, *offset, *floatSums;
    double *sums;
} Plan;

static Plan planFor(const BatchNorm *n, Arena *arena)
{
    Plan plan = {.n = *n, .span = n->maps};
    while (n->maps < 8 * LINE_FLOATS && (plan.span % LANES || plan.span < 16 * LINE_FLOATS))
        plan.span += n->maps;
    plan.spans = ceilDiv(n->rows * n->maps, plan.span);
    plan.stride = staggered(plan.span);
    plan.n.threads = usefulThreads(n->rows * n->maps / 3.0, n->threads);
    plan.parts = balancedParts(n->rows * n->maps / 3.0, plan.span, plan.n.threads);
    float **repeated[] = {&plan.mean, &plan.gain, &plan.bias, &plan.tilt, &plan.offset};
    for (int i = 0; i < 5; i++)
        *repeated[i] = takeFloats(arena, i < 4 ? plan.stride : apart(plan.stride));
    plan.floatSums = takeFloats(arena, plan.n.threads * apart(2 * plan.stride));
    plan.sums = take(arena, plan.parts * 2 * plan.stride * sizeof(double));
    return plan;
}

static void repeat(const Plan *plan, float *values)
{
    for (Index i = plan->n.maps; i < plan->span; i++)
        values[i] = values[i - plan->n.maps];
}

static void setAffine(const Plan *plan)
{
    const BatchNorm *n = &plan->n;
    for (Index map = 0; map < n->maps; map++) {
        plan->mean[map] = n->mean[map];
        plan->gain[map] = n->scale ? n->scale[map] * n->invStd[map] : 0;
        plan->bias[map] = n->bias ? n->bias[map] : 0;
    }
    repeat(plan, plan->mean);
    repeat(plan, plan->gain);
    repeat(plan, plan->bias);
}

INLINE Index spanLength(const Plan *p, Index span) { return lesser(p->span, p->n.rows * p->n.maps - span * p->span); }

INLINE Vec centred(const Plan *p, Index at, Index i, Index count)
{
    return load(p->n.x + at, count) - load(p->mean + i, count);
}

INLINE Vec affine(const Plan *p, Vec x, Index i, Index count)
{
    return x * load(p->gain + i, count) + load(p->bias + i, count);
}

INLINE Vec clamped(const BatchNorm *n, Vec y)
{
    if (n->smooth)
        return y * sigmoid(y);
    return choose(y < n->low, n->slope ? n->slope * y : splat(n->low), choose(y > n->high, splat(n->high), y));
}

/* dy taken back through the clamp. Without y, the clamp's input is worked out again, which saves reading an array. */
INLINE Vec passedGradient(const Plan *p, Vec x, Index at, Index i, Index count)
{
    const BatchNorm *n = &p->n;
    Vec dy = load(n->dy + at, count);
    if (!n->clamps)
        return dy;
    Vec y = n->y ? load(n->y + at, count) : affine(p, x, i, count);
    if (n->smooth)
        return dy * sigmoid(y) * (1 + y * (1 - sigmoid(y)));
    return choose((y > n->low) & (y < n->high), dy, n->slope ? n->slope * dy : (Vec){0});
}

/* The sums of a and of a * (x - mean), where a is the gradient if there is one, and else x - mean. */
static void sumPart(const void *job, Index part, Index worker)
{
    const Plan p = *(const Plan *)job;
    float *plain = p.floatSums + worker * apart(2 * p.stride), *products = plain + p.stride;
    double *sums = p.sums + part * 2 * p.stride;
    const Index end = partStart(p.spans, part + 1, p.parts);
    memset(sums, 0, 2 * p.stride * sizeof(double));

    for (Index first = partStart(p.spans, part, p.parts); first < end; first += EXACT_SPANS) {
        memset(plain, 0, 2 * p.stride * sizeof(float));
        for (Index span = first; span < lesser(first + EXACT_SPANS, end); span++)
            FOR_VECTORS(i, count, 0, spanLength(&p, span), {
                Index at = span * p.span + i;
                Vec x = centred(&p, at, i, count), a = p.n.dy ? passedGradient(&p, x, at, i, count) : x;
                if (p.n.passed)
                    store(p.n.passed + at, a, count);
                store(plain + i, load(plain + i, count) + a, count);
                store(products + i, load(products + i, count) + a * x, count);
            });
        for (Index i = 0; i < 2 * p.stride; i++)
            sums[i] += plain[i];
    }
}

/* Leaves the totals of the maps at the start of the first part's two rows. */
static void sumAll(const Plan *plan)
{
    const Index maps = plan->n.maps, parts = plan->parts;
    parallelFor(sumPart, plan, parts, plan->n.threads);
    for (Index row = 0; row < 2 * parts; row++)
        for (Index first = row < 2 ? maps : 0; first < plan->span; first += maps)
            for (Index map = 0; map < maps; map++)
                plan->sums[row % 2 * plan->stride + map] += plan->sums[row * plan->stride + first + map];
}

/* Sets mean and the biased variance. */
EXPORT Index batchMoments(const BatchNorm *n, char *workspace)
{
    Arena arena = {workspace, 0};
    Plan plan = planFor(n, &arena);
    if (!workspace)
        return arena.used;

    /* Sums are taken about a rough mean, so that one pass does not cancel the variance away. */
    Index samples = lesser(n->rows, SAMPLED_ROWS);
    memset(plan.mean, 0, n->maps * sizeof(float));
    for (Index sample = 0; sample < samples; sample++)
        for (Index map = 0, start = partStart(n->rows, sample, samples) * n->maps; map < n->maps; map++)
            plan.mean[map] += n->x[start + map] * (1.0f / samples);
    repeat(&plan, plan.mean);

    sumAll(&plan);
    for (Index map = 0; map < n->maps; map++) {
        double excess = plan.sums[map] / n->rows, variance = plan.sums[plan.stride + map] / n->rows - excess * excess;
        n->mean[map] = plan.mean[map] + excess;
        n->variance[map] = variance < 0 ? 0 : variance;
    }
    return arena.used;
}

static void normalizePart(const void *job, Index part, Index worker)
{
    const Plan p = *(const Plan *)job;
    for (Index span = partStart(p.spans, part, p.parts); span < partStart(p.spans, part + 1, p.parts); span++)
        FOR_VECTORS(i, count, 0, spanLength(&p, span), {
            Index at = span * p.span + i;
            Vec y = affine(&p, centred(&p, at, i, count), i, count);
            if (p.n.shortcut)
                y += load(p.n.shortcut + at, count);
            store(p.n.y + at, p.n.clamps ? clamped(&p.n, y) : y, count);
        });
}

/* Sets y. */
EXPORT Index batchNormalize(const BatchNorm *n, char *workspace)
{
    Arena arena = {workspace, 0};
    Plan plan = planFor(n, &arena);
    if (workspace) {
        setAffine(&plan);
        parallelFor(normalizePart, &plan, plan.parts, plan.n.threads);
    }
    return arena.used;
}

/* Sets dscale and dbias; and `passed`, unless it is NULL, to dy taken back through the clamp. That may be dy itself. */
EXPORT Index batchNormSums(const BatchNorm *n, char *workspace)
{
    Arena arena = {workspace, 0};
    Plan plan = planFor(n, &arena);
    if (workspace) {
        setAffine(&plan);
        sumAll(&plan);
        for (Index map = 0; map < n->maps; map++) {
            n->dbias[map] = plan.sums[map];
            n->dscale[map] = plan.sums[plan.stride + map] * n->invStd[map];
        }
    }
    return arena.used;
}

static void backwardPart(const void *job, Index part, Index worker)
{
    const Plan p = *(const Plan *)job;
    for (Index span = partStart(p.spans, part, p.parts); span < partStart(p.spans, part + 1, p.parts); span++)
        FOR_VECTORS(i, count, 0, spanLength(&p, span), {
            Index at = span * p.span + i;
            Vec x = centred(&p, at, i, count), viaMoments = x * load(p.tilt + i, count) + load(p.offset + i, count);
            store(p.n.dx + at, passedGradient(&p, x, at, i, count) * load(p.gain + i, count) + viaMoments, count);
        });
}

/* Sets dx, which may be dy itself, given dscale and dbias; they are NULL if the statistics were constants. */
EXPORT Index batchNormBackward(const BatchNorm *n, char *workspace)
{
    Arena arena = {workspace, 0};
    Plan plan = planFor(n, &arena);
    if (workspace) {
        setAffine(&plan);
        for (Index map = 0; map < n->maps; map++) {
            float share = -plan.gain[map] / n->rows;
            plan.tilt[map] = n->dscale ? share * n->dscale[map] * n->invStd[map] : 0;
            plan.offset[map] = n->dbias ? share * n->dbias[map] : 0;
        }
        repeat(&plan, plan.tilt);
        repeat(&plan, plan.offset);
        parallelFor(backwardPart, &plan, plan.parts, plan.n.threads);
    }
    return arena.used;
}

/* Group normalisation of images is the above for each sample, with the statistics of a group's maps joined.
 *
 * x, dy, out: (samples, positions, groups * maps). mean, invStd: (samples, groups). The rest: (groups * maps,). */
typedef struct {
    Index samples, groups, maps, positions, threads;
    const float *x, *dy, *scale, *bias;
    float *mean, *invStd, *out, *dscale, *dbias;
    float epsilon;
} Groups;

typedef struct {
    Groups g;
    Index workerBytes;
    char *scratch;
    float *sums; /* (samples, 2, groups * maps): each sample's share of dscale and dbias. */
} GroupPlan;

static BatchNorm sampleOf(const Groups *g, Index sample, Arena *arena)
{
    const Index width = g->groups * g->maps, start = sample * g->positions * width;
    return (BatchNorm){.rows = g->positions, .maps = width, .threads = g->threads, .x = g->x + start,
                       .dy = g->dy ? g->dy + start : NULL, .y = g->dy ? NULL : g->out + start, .dx = g->out + start,
                       .scale = g->scale, .bias = g->bias,
                       .mean = takeFloats(arena, width), .variance = takeFloats(arena, width)};
}

/* Gives each map its group's statistics. */
static void spreadStatistics(const Groups *g, Index sample, BatchNorm *n)
{
    for (Index map = 0; map < n->maps; map++) {
        n->mean[map] = g->mean[sample * g->groups + map / g->maps];
        n->variance[map] = g->invStd[sample * g->groups + map / g->maps];
    }
    n->invStd = n->variance;
}

static void normalizeSample(const void *job, Index sample, Index worker)
{
    const GroupPlan *plan = job;
    const Groups *g = &plan->g;
    Arena arena = {plan->scratch + worker * plan->workerBytes, 0};
    BatchNorm n = sampleOf(g, sample, &arena);
    batchMoments(&n, arena.base + arena.used);
    for (Index group = 0; group < g->groups; group++) {
        double mean = 0, variance = 0;
        for (Index map = group * g->maps; map < (group + 1) * g->maps; map++)
            mean += (double)n.mean[map] / g->maps;
        for (Index map = group * g->maps; map < (group + 1) * g->maps; map++)
            variance += (n.variance[map] + (n.mean[map] - mean) * (n.mean[map] - mean)) / g->maps;
        g->mean[sample * g->groups + group] = mean;
        g->invStd[sample * g->groups + group] = 1 / __builtin_sqrt(variance + g->epsilon);
    }
    spreadStatistics(g, sample, &n);
    batchNormalize(&n, arena.base + arena.used);
}

static void backwardSample(const void *job, Index sample, Index worker)
{
    const GroupPlan *plan = job;
    const Groups *g = &plan->g;
    Arena arena = {plan->scratch + worker * plan->workerBytes, 0};
    BatchNorm n = sampleOf(g, sample, &arena);
    n.dscale = plan->sums + sample * 2 * n.maps, n.dbias = n.dscale + n.maps;
    spreadStatistics(g, sample, &n);
    batchNormSums(&n, arena.base + arena.used);

    Plan own = planFor(&n, &arena);
    setAffine(&own);
    for (Index first = 0; first < n.maps; first += g->maps) {
        double level = 0, slope = 0, share = -n.invStd[first] / ((double)g->maps * g->positions);
        for (Index map = first; map < first + g->maps; map++)
            level += n.scale[map] * n.dbias[map], slope += n.scale[map] * n.dscale[map];
        for (Index map = first; map < first + g->maps; map++)
            own.tilt[map] = share * slope * n.invStd[first], own.offset[map] = share * level;
    }
    repeat(&own, own.tilt);
    repeat(&own, own.offset);
    parallelFor(backwardPart, &own, own.parts, own.n.threads);
}

/* A thread takes whole samples, which then stay in its cache, unless there are too few. */
static Index bySample(Task run, const Groups *g, char *workspace)
{
    const Index width = g->groups * g->maps;
    const Index threads = usefulThreads((double)g->samples * g->positions * width, g->threads);
    const Index abreast = 4 * roundUp(g->samples, threads) <= 5 * g->samples ? threads : 1;
    GroupPlan plan = {.g = *g};
    plan.g.threads = threads / abreast;

    Arena arena = {workspace, 0}, one = {0};
    takeFloats(&one, 2 * roundUp(width, LINE_FLOATS));
    planFor(&(BatchNorm){.rows = g->positions, .maps = width, .threads = plan.g.threads}, &one);
    plan.workerBytes = one.used;
    plan.scratch = take(&arena, abreast * one.used);
    plan.sums = takeFloats(&arena, g->samples * 2 * width);
    if (workspace)
        parallelFor(run, &plan, g->samples, abreast);
    for (Index map = 0; workspace && g->dy && map < width; map++) {
        double ofScale = 0, ofBias = 0;
        for (const float *own = plan.sums + map; own < plan.sums + g->samples * 2 * width; own += 2 * width)
            ofScale += own[0], ofBias += own[width];
        g->dscale[map] = ofScale, g->dbias[map] = ofBias;
    }
    return arena.used;
}

/* Sets out, mean and invStd. */
EXPORT Index groupNormOfImages(const Groups *g, char *workspace) { return bySample(normalizeSample, g, workspace); }

/* out, dscale, dbias = the gradients of x, scale and bias. */
EXPORT Index groupNormOfImagesBackward(const Groups *g, char *workspace)
{
    return bySample(backwardSample, g, workspace);
}
