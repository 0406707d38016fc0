/* Batch normalisation, with a shortcut and a clamp after it. Each direction is two passes: sums, then results.
 *
 * A few rows make one span, whose length suits the vectors whatever the number of maps. The values of the maps
 * are repeated to that length, so every loop is flat. */
#include "functions.h"
#include "threads.h"

#define SAMPLED_ROWS 64
#define EXACT_SPANS 64 /* Floats are summed over this many spans, and those sums as doubles. */
#define ABREAST 3 /* A core reads several runs of memory at once sooner than one after another. */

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

/* A vector of `count` lanes from each of some runs, which lie `gap` apart. It is at `i` in its span. */
typedef struct {
    Index at, i, count, gap;
    int runs;
} Place;

#define FOR_RUNS(place) UNROLL for (int run = 0; run < (place).runs; run++)

INLINE Vec fetch(const float *array, Place v, int run) { return load(array + v.at + run * v.gap, v.count); }
INLINE void put(float *array, Place v, int run, Vec x) { store(array + v.at + run * v.gap, x, v.count); }
INLINE Vec ofMaps(const float *repeated, Place v) { return load(repeated + v.i, v.count); }
INLINE Vec affine(const Plan *p, Place v, Vec x) { return x * ofMaps(p->gain, v) + ofMaps(p->bias, v); }

/* Each stage is taken for all the runs, so that their long chains of arithmetic overlap. */
INLINE void sigmoids(Place v, const Vec *y, Vec *gate)
{
    FOR_RUNS(v) gate[run] = choose(y[run] < -88.8f, splat(128), y[run] * -LOG2_E);
    FOR_RUNS(v) gate[run] = powerOfTwo(gate[run]);
    FOR_RUNS(v) gate[run] = 1 / (1 + gate[run]);
}

INLINE void normalizeAt(const Plan *p, Place v, const Vec *x)
{
    const BatchNorm *n = &p->n;
    Vec y[ABREAST], gate[ABREAST];
    FOR_RUNS(v) y[run] = affine(p, v, x[run]);
    if (n->shortcut)
        FOR_RUNS(v) y[run] += fetch(n->shortcut, v, run);
    if (n->smooth) {
        sigmoids(v, y, gate);
        FOR_RUNS(v) y[run] *= gate[run];
    } else if (n->clamps) {
        FOR_RUNS(v) y[run] = choose(y[run] < n->low, n->slope ? n->slope * y[run] : splat(n->low),
                                    choose(y[run] > n->high, splat(n->high), y[run]));
    }
    FOR_RUNS(v) put(n->y, v, run, y[run]);
}

/* dy taken back through the clamp. Without y, the clamp's input is worked out again, which saves reading an array. */
INLINE void passedGradients(const Plan *p, Place v, const Vec *x, Vec *dy)
{
    const BatchNorm *n = &p->n;
    Vec y[ABREAST], gate[ABREAST];
    FOR_RUNS(v) dy[run] = fetch(n->dy, v, run);
    if (!n->clamps)
        return;
    FOR_RUNS(v) y[run] = n->y ? fetch(n->y, v, run) : affine(p, v, x[run]);
    if (n->smooth) {
        sigmoids(v, y, gate);
        FOR_RUNS(v) dy[run] *= gate[run] * (1 + y[run] * (1 - gate[run]));
    } else {
        FOR_RUNS(v) dy[run] = choose((y[run] > n->low) & (y[run] < n->high), dy[run], n->slope ? n->slope * dy[run] : (Vec){0});
    }
}

/* The sums of a and of a * x, where a is the gradient if there is one, and else x. */
INLINE void sumAt(const Plan *p, Place v, const Vec *x, float *recent)
{
    Vec a[ABREAST], plain = ofMaps(recent, v), products = ofMaps(recent + p->stride, v);
    FOR_RUNS(v) a[run] = x[run];
    if (p->n.dy)
        passedGradients(p, v, x, a);
    if (p->n.passed)
        FOR_RUNS(v) put(p->n.passed, v, run, a[run]);
    FOR_RUNS(v) plain += a[run], products += a[run] * x[run];
    store(recent + v.i, plain, v.count);
    store(recent + p->stride + v.i, products, v.count);
}

INLINE void backwardAt(const Plan *p, Place v, const Vec *x)
{
    Vec dy[ABREAST];
    const Vec gain = ofMaps(p->gain, v), tilt = ofMaps(p->tilt, v), offset = ofMaps(p->offset, v);
    passedGradients(p, v, x, dy);
    FOR_RUNS(v) put(p->n.dx, v, run, dy[run] * gain + (x[run] * tilt + offset));
}

typedef enum { SUM, NORMALIZE, BACKWARD } Pass;

INLINE void passAt(const Plan *p, const Pass pass, Place v, float *recent)
{
    Vec centred[ABREAST];
    FOR_RUNS(v) centred[run] = fetch(p->n.x, v, run) - ofMaps(p->mean, v);
    pass == SUM ? sumAt(p, v, centred, recent) : pass == NORMALIZE ? normalizeAt(p, v, centred) : backwardAt(p, v, centred);
}

static void moveSums(double *sums, float *recent, Index count)
{
    for (Index i = 0; i < count; i++)
        sums[i] += recent[i], recent[i] = 0;
}

/* A part is cut into runs of whole spans, and the few that are left go alone. */
INLINE void passOverPart(const Plan *shared, const Pass pass, Index part, float *recent, double *sums)
{
    const Plan p = *shared; /* A local copy cannot alias the stores. */
    const Index first = partStart(p.spans, part, p.parts) * p.span;
    const Index end = lesser(partStart(p.spans, part + 1, p.parts) * p.span, p.n.rows * p.n.maps);
    const Index spans = (end - first) / p.span / ABREAST, gap = spans * p.span;
    for (Index span = 0; span < spans; span++) {
        FOR_VECTORS(i, count, 0, p.span, passAt(&p, pass, (Place){first + span * p.span + i, i, count, gap, ABREAST}, recent));
        if (pass == SUM && (span + 1) % (EXACT_SPANS / ABREAST) == 0)
            moveSums(sums, recent, 2 * p.stride);
    }
    for (Index at = first + ABREAST * gap; at < end; at += p.span)
        FOR_VECTORS(i, count, 0, lesser(p.span, end - at), passAt(&p, pass, (Place){at + i, i, count, 0, 1}, recent));
}

static void sumPart(const void *job, Index part, Index worker)
{
    const Plan *p = job;
    float *recent = memset(p->floatSums + worker * apart(2 * p->stride), 0, 2 * p->stride * sizeof(float));
    double *sums = memset(p->sums + part * 2 * p->stride, 0, 2 * p->stride * sizeof(double));
    passOverPart(p, SUM, part, recent, sums);
    moveSums(sums, recent, 2 * p->stride);
}

static void normalizePart(const void *job, Index part, Index worker) { passOverPart(job, NORMALIZE, part, NULL, NULL); }
static void backwardPart(const void *job, Index part, Index worker) { passOverPart(job, BACKWARD, part, NULL, NULL); }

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
