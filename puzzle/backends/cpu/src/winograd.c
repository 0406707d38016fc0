/* Convolution by Winograd's algorithm, for 3x3 and 5x5 filters with stride 1 and one group.
 * It pools only without dilation.
 *
 * Forward, at each of the 36 points:  outputs = inputs * filters, a (tiles, inMaps) by (inMaps, outMaps) product.
 * Backward is its adjoint, so one transform of dy serves both gradients:
 *     filter gradient += inputs^T * outputs,    inputs = outputs * filters^T.
 *
 * Tiles go in blocks, under one of two schedules. Either each thread takes blocks of its own through all
 * stages, which keeps a block in that core's cache and suits small filters; or, if `staged`, all threads
 * share each stage of one large block, so that large filters are read seldom and need no sums per thread. */
#include "winograd.h"

#include "threads.h"

#define STAGED_BLOCK_FLOATS (256 * 1024)

/* Hardware prefetchers follow the stride between points far past the last one. Without a gap they take the next
 * thread's planes out of its cache, which costs up to a third of the speed. */
#define GAP_POINTS 48

/* The offsets that present some planes to multiply() as A or C. */
typedef struct {
    Index *rows, *channels;
} Offsets;

typedef struct {
    Conv conv;
    bool backward;
    Index tiles, blockTiles, parts;
    Planes inputs, outputs, filters, filterGradient; /* All but `filters`: one set for each worker or part. */
    Offsets inputOffsets, outputOffsets, filterOffsets;
    float *zeros, *sinks;
    double *biasSums;
    Tiles block; /* The staged schedule's current block. */
} Plan;

static Planes takePlanes(Arena *arena, Index rows, Index channels, Index sets, Index gap)
{
    Planes planes = {.channels = channels, .width = panelWidth(channels)};
    planes.panelFloats = staggered(rows * planes.width);
    planes.pointFloats = staggered(ceilDiv(channels, PANEL) * planes.panelFloats);
    planes.setFloats = (POINTS + (sets > 1 ? gap : 0)) * planes.pointFloats;
    planes.data = takeFloats(arena, sets * planes.setFloats);
    return planes;
}

static Planes setOf(Planes planes, Index set)
{
    if (planes.data)
        planes.data += set * planes.setFloats;
    return planes;
}

static Offsets takeOffsets(Arena *arena, const Planes *planes, Index rows)
{
    Offsets offsets = {takeMultiples(arena, rows, planes->width), takeIndices(arena, planes->channels)};
    for (Index channel = 0; arena->base && channel < planes->channels; channel++)
        offsets.channels[channel] = channel / PANEL * planes->panelFloats + channel % PANEL;
    return offsets;
}

/* c = a b at one point. The caller has filled in the product's rows, depth and offsets. */
static void multiplyPlanes(Product product, Index point, const Planes *a, const Planes *b, const Planes *c)
{
    product.columns = roundUp(b->channels, LANES);
    product.a = a->data + point * a->pointFloats;
    product.b = b->data + point * b->pointFloats;
    product.c = c->data + point * c->pointFloats;
    product.bRow = b->width;
    product.bPanel = b->panelFloats;
    product.bNext = b->pointFloats;
    product.cPanel = c->panelFloats;
    multiply(&product);
}

static void multiplyPoint(const Plan *plan, Index point, Index tiles, Index set, Index part, bool firstOfPart)
{
    Planes inputs = setOf(plan->inputs, set), outputs = setOf(plan->outputs, set);
    const Offsets *in = &plan->inputOffsets, *out = &plan->outputOffsets;
    if (!plan->backward) {
        Product product = {.rows = tiles, .depth = inputs.channels, .aRows = in->rows, .aDepth = in->channels,
                           .cRows = out->rows};
        multiplyPlanes(product, point, &inputs, &plan->filters, &outputs);
        return;
    }
    if (plan->conv.dw) {
        Planes sums = setOf(plan->filterGradient, part);
        Product product = {.rows = inputs.channels, .depth = tiles, .aRows = in->channels, .aDepth = in->rows,
                           .cRows = plan->filterOffsets.rows, .accumulate = !firstOfPart};
        multiplyPlanes(product, point, &inputs, &outputs, &sums);
    }
    if (plan->conv.dx) { /* The inputs are spent by now and still in cache, so their gradient takes their place. */
        Product product = {.rows = tiles, .depth = outputs.channels, .aRows = out->rows, .aDepth = out->channels,
                           .cRows = in->rows};
        multiplyPlanes(product, point, &outputs, &plan->filters, &inputs);
    }
}

static void gatherTiles(const Plan *plan, Tiles tiles, Index set, Index part)
{
    Planes inputs = setOf(plan->inputs, set), outputs = setOf(plan->outputs, set);
    if (!plan->backward || plan->conv.dw)
        gatherInput(&plan->conv, &inputs, tiles, plan->zeros);
    if (plan->backward)
        gatherOutputGradient(&plan->conv, &outputs, tiles, plan->biasSums + part * apart(outputs.channels));
}

static float *sinkOf(const Plan *plan, Index worker) { return plan->sinks + worker * apart(plan->conv.inMaps); }

static void forwardBlock(const void *job, Index index, Index worker)
{
    const Plan *plan = job;
    Index first = index * plan->blockTiles;
    Tiles block = {first, first, lesser(first + plan->blockTiles, plan->tiles)};
    Planes outputs = setOf(plan->outputs, worker);

    gatherTiles(plan, block, worker, 0);
    for (Index point = 0; point < POINTS; point++)
        multiplyPoint(plan, point, block.end - first, worker, 0, false);
    scatterOutput(&plan->conv, &outputs, block);
}

/* A part is a run of whole images, since the patches of one image overlap in dx. */
static void backwardPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Conv *conv = &plan->conv;
    Index start = partStart(conv->images, part, plan->parts) * tilesPerImage(conv);
    Index end = partStart(conv->images, part + 1, plan->parts) * tilesPerImage(conv);
    Planes inputs = setOf(plan->inputs, worker);

    for (Index first = start; first < end; first += plan->blockTiles) {
        Tiles block = {first, first, lesser(first + plan->blockTiles, end)};
        gatherTiles(plan, block, worker, part);
        for (Index point = 0; point < POINTS; point++)
            multiplyPoint(plan, point, block.end - first, worker, part, first == start);
        if (conv->dx)
            scatterInputGradient(conv, &inputs, block, 0, conv->inMaps, plan->zeros, sinkOf(plan, worker));
    }
}

static Tiles shareOf(const Plan *plan, Index part)
{
    Index first = plan->block.first, count = plan->block.end - first;
    return (Tiles){first, first + partStart(count, part, plan->parts), first + partStart(count, part + 1, plan->parts)};
}

static void gatherStage(const void *job, Index part, Index worker) { gatherTiles(job, shareOf(job, part), 0, part); }

static void multiplyStage(const void *job, Index point, Index worker)
{
    const Plan *plan = job;
    multiplyPoint(plan, point, plan->block.end - plan->block.first, 0, 0, plan->block.first == 0);
}

static void scatterOutputStage(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    scatterOutput(&plan->conv, &plan->outputs, shareOf(plan, part));
}

static Index imagesInBlock(const Plan *plan)
{
    Index perImage = tilesPerImage(&plan->conv);
    return ceilDiv(plan->block.end, perImage) - plan->block.first / perImage;
}

/* Threads cannot share the tiles of an image in dx, so with few images they share out its maps. */
static Index mapSlices(const Plan *plan)
{
    Index slices = imagesInBlock(plan) >= 4 * plan->conv.threads ? 1 : plan->conv.threads;
    return lesser(slices, ceilDiv(plan->conv.inMaps, PANEL));
}

static void scatterGradientStage(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv *conv = &plan->conv;
    Index slices = mapSlices(plan), panels = ceilDiv(conv->inMaps, PANEL), perImage = tilesPerImage(conv);
    Index imageStart = (plan->block.first / perImage + task / slices) * perImage;
    Tiles tiles = {plan->block.first, greater(imageStart, plan->block.first),
                   lesser(imageStart + perImage, plan->block.end)};
    Index firstMap = partStart(panels, task % slices, slices) * PANEL;
    Index endMap = lesser(partStart(panels, task % slices + 1, slices) * PANEL, conv->inMaps);
    scatterInputGradient(conv, &plan->inputs, tiles, firstMap, endMap, plan->zeros, sinkOf(plan, worker));
}

static void runStaged(Plan *plan)
{
    Index threads = plan->conv.threads;
    for (Index first = 0; first < plan->tiles; first += plan->blockTiles) {
        plan->block = (Tiles){first, first, lesser(first + plan->blockTiles, plan->tiles)};
        parallelFor(gatherStage, plan, plan->parts, threads);
        parallelFor(multiplyStage, plan, POINTS, threads);
        if (!plan->backward)
            parallelFor(scatterOutputStage, plan, plan->parts, threads);
        else if (plan->conv.dx)
            parallelFor(scatterGradientStage, plan, imagesInBlock(plan) * mapSlices(plan), threads);
    }
}

static void gatherFiltersTask(const void *job, Index panel, Index worker)
{
    const Plan *plan = job;
    gatherFilters(&plan->conv, &plan->filters, panel, plan->backward);
}

static Index filterGradientSets(const Plan *plan) { return plan->conv.staged ? 1 : plan->parts; }

static void scatterFiltersTask(const void *job, Index panel, Index worker)
{
    const Plan *plan = job;
    scatterFilterGradient(&plan->conv, &plan->filterGradient, panel, filterGradientSets(plan));
    if (panel == 0)
        blendBiasGradient(&plan->conv, plan->biasSums, plan->parts, apart(plan->conv.outMaps));
}

/* What fits in the core's cache beside the filters; or, if little does, enough to repay streaming them. */
static Index privateBlockTiles(const Conv *conv)
{
    Index filterFloats = conv->inMaps * conv->outMaps * (conv->dx && conv->dw ? 2 : 1);
    Index fit = (coreCacheFloats() * 3 / 4 / POINTS - filterFloats) / (conv->inMaps + conv->outMaps);
    return fit >= 4 * STRIP ? lesser(fit, 16 * STRIP) / STRIP * STRIP : 8 * STRIP;
}

static void makePlan(Plan *plan, Arena *arena)
{
    Conv *conv = &plan->conv;
    Index inMaps = conv->inMaps, outMaps = conv->outMaps;
    plan->tiles = conv->images * tilesPerImage(conv);
    double cycles = (double)plan->tiles * POINTS * (inMaps + 16) * (outMaps + 16) / (2 * LANES);
    conv->threads = usefulThreads(cycles, conv->threads);
    plan->parts = balancedParts(cycles, conv->dw && !conv->staged ? POINTS * inMaps * outMaps / 2 : 0, conv->threads);
    plan->parts = enoughParts(conv, plan->parts, conv->threads);
    plan->parts = lesser(plan->parts, conv->staged ? 4 * conv->threads : conv->images);
    if (conv->staged) {
        plan->blockTiles = evenBlock(plan->tiles, clamp(STAGED_BLOCK_FLOATS / (inMaps + outMaps), 96, 288), STRIP);
    } else {
        plan->blockTiles = evenBlock(ceilDiv(plan->tiles, plan->backward ? plan->parts : conv->threads),
                                     privateBlockTiles(conv), STRIP);
        if (!plan->backward && ceilDiv(plan->tiles, plan->blockTiles) < conv->threads && plan->blockTiles > STRIP)
            plan->blockTiles -= STRIP;
    }

    Index sets = conv->staged ? 1 : conv->threads;
    plan->inputs = takePlanes(arena, plan->blockTiles, inMaps, sets, GAP_POINTS);
    plan->outputs = takePlanes(arena, plan->blockTiles, outMaps, sets, GAP_POINTS);
    plan->inputOffsets = takeOffsets(arena, &plan->inputs, plan->blockTiles);
    plan->outputOffsets = takeOffsets(arena, &plan->outputs, plan->blockTiles);
    if (!plan->backward)
        plan->filters = takePlanes(conv->packed ? &(Arena){conv->packed, 0} : arena, inMaps, outMaps, 1, 0);
    if (conv->dx)
        plan->filters = takePlanes(arena, outMaps, inMaps, 1, 0);
    if (conv->dw) {
        plan->filterGradient = takePlanes(arena, inMaps, outMaps, filterGradientSets(plan), 0);
        plan->filterOffsets = takeOffsets(arena, &plan->filterGradient, inMaps);
    }

    plan->zeros = takeFloats(arena, apart(inMaps));
    plan->sinks = takeFloats(arena, conv->threads * apart(inMaps));
    plan->biasSums = takeDoubles(arena, plan->parts * apart(outMaps));
    for (Index i = 0; arena->base && i <= conv->threads; i++) /* The sinks follow the zeros. */
        memset(plan->zeros + i * apart(inMaps), 0, inMaps * sizeof(float));
    for (Index part = 0; arena->base && plan->backward && part < plan->parts; part++)
        memset(plan->biasSums + part * apart(outMaps), 0, staggered(outMaps) * sizeof(double));
}

static Index convolve(const Conv *conv, char *workspace, bool backward)
{
    Plan plan = {.conv = *conv, .backward = backward};
    Arena arena = {workspace, 0};
    makePlan(&plan, &arena);
    if (!workspace)
        return arena.used;

    Index threads = plan.conv.threads;
    if (!conv->isPacked)
        parallelFor(gatherFiltersTask, &plan, ceilDiv(plan.filters.channels, PANEL), threads);
    if (conv->staged)
        runStaged(&plan);
    else if (backward)
        parallelFor(backwardPart, &plan, plan.parts, threads);
    else
        parallelFor(forwardBlock, &plan, ceilDiv(plan.tiles, plan.blockTiles), threads);
    parallelFor(scatterFiltersTask, &plan, ceilDiv(plan.filterGradient.channels, PANEL), threads);
    return arena.used;
}

EXPORT Index winogradPackedBytes(const Conv *conv)
{
    return POINTS * takePlanes(&(Arena){0}, conv->inMaps, conv->outMaps, 1, 0).pointFloats * sizeof(float);
}

EXPORT Index winogradForward(const Conv *conv, char *workspace) { return convolve(conv, workspace, false); }
EXPORT Index winogradBackward(const Conv *conv, char *workspace) { return convolve(conv, workspace, true); }
