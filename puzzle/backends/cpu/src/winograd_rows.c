/* Winograd's F(4, 3) down the image only, for filters of any size and stride, in one group.
 *
 * The transforms then run along whole rows, so they vectorise however few the maps, which suits first layers.
 * A filter's rows are dealt into bands of three, each a stride apart. A stripe of four output rows is, at each of the
 * six points, an implicit product over the bands. A band of two rows is zero at the last point, and a single row at the
 * first one too, so those products leave them out. With stride 1 the gradient of x is such a convolution too. */
#include "direct.h"
#include "transpose.h"
#include "winograd_transforms.h"

#define POINTS 6
#define STRIPE 4
#define BAND 3
#define TURNED_TAPS 128
#define BLOCK_FLOATS (8 * 1024)

/* The filter's rows top + i * strideH, for `first` <= i < `end`. */
typedef struct {
    Index top, first, end;
} Band;

typedef struct {
    Conv conv;
    Index bands, depth, stripes, blockStripes, parts;
    Index lineFloats, inputFloats, mapFloats, outputFloats, workerFloats, partFloats;
    Index pointDepths[POINTS]; /* The longer bands come first, so each point takes the start of the depth. */
    Band *bandList;
    Index *window, *corners, *outputRows, *sumRows;
    Panels filters; /* One set for each point; backward, the sums of each part. */
    float *scratch;
    double *biasSums;
} Plan;

static Index stripesPerImage(const Conv *conv) { return ceilDiv(conv->outH, STRIPE); }

static Panels filtersAt(const Plan *plan, Index part, Index point)
{
    Panels panels = plan->filters;
    panels.data += part * plan->partFloats + point * ceilDiv(plan->conv.outMaps, PANEL) * panels.panelFloats;
    return panels;
}

INLINE float *placeOf(Panels panels, Index k, Index map)
{
    return panels.data + map / PANEL * panels.panelFloats + k * panels.width + map % PANEL;
}

/* Between one input map's `taps`, which are (sizeH, sizeW, PANEL), and its rows of the depth, for a vector of maps. */
INLINE void transformTaps(const Plan *plan, float *taps, Index in, Index map, const bool isAdjoint)
{
    const Conv *c = &plan->conv;
    const Index rowStep = c->strideH * c->sizeW * PANEL;
    for (Index k = in, index = 0; index < plan->bands; index++)
        for (Index column = 0; column < c->sizeW; column++, k += c->inMaps) {
            const Band band = plan->bandList[index];
            const Index at = (band.top * c->sizeW + column) * PANEL;
            Vec line[POINTS] = {{0}};
            if (isAdjoint) {
                for (Index part = 0; part < plan->parts; part++)
                    UNROLL for (int point = 0; point < POINTS; point++)
                        if (k < plan->pointDepths[point])
                            line[point] += load(placeOf(filtersAt(plan, part, point), k, map), LANES);
                transformFilterAdjoint(line, BAND);
                UNROLL for (int i = 0; i < BAND; i++)
                    if (i >= band.first && i < band.end)
                        store(taps + (at + i * rowStep), line[i], LANES);
            } else {
                UNROLL for (int i = 0; i < BAND; i++)
                    if (i >= band.first && i < band.end)
                        line[i] = keepFirst(load(taps + (at + i * rowStep), LANES), c->outMaps - map);
                transformFilter(line, BAND);
                UNROLL for (int point = 0; point < POINTS; point++)
                    if (k < plan->pointDepths[point])
                        store(placeOf(filtersAt(plan, 0, point), k, map), line[point], LANES);
            }
        }
}

INLINE Index turnedMaps(const Conv *c) { return ceilDiv(TURNED_TAPS, tapsOf(c)); }

/* Forward, from w to the panels; backward, from their sums to dw. A few input maps at a time are turned to lie as the
 * panels do. */
static void moveFilters(const void *job, Index index, Index worker)
{
    const Plan *plan = job;
    const Conv *c = &plan->conv;
    const FilterPart part = filterPartAt(c, index);
    const Index taps = tapsOf(c), maps = part.slice.end - part.slice.first, size = windowSize(c);
    float *turned = plan->scratch + worker * plan->workerFloats;
    for (Index first = part.firstIn, end; first < part.firstIn + part.ins; first = end) {
        end = lesser(first + turnedMaps(c), part.firstIn + part.ins);
        const Index start = part.slice.first * size + first * taps, count = (end - first) * taps;
        if (!c->dw)
            transposeBlock(turned, PANEL, c->w + start, size, maps, count);
        for (Index in = first; in < end; in++)
            for (Index map = 0; map < maps; map += LANES)
                transformTaps(plan, turned + (in - first) * taps * PANEL + map, in, part.slice.first + map, c->dw);
        if (c->dw)
            blendTransposed(c->dw + start, size, turned, PANEL, count, maps, c->scale, c->momentum);
    }
}

/* inputs: (points, stripes, bands, a padded row). */
static void gatherStripe(const Plan *plan, Index stripe, float *inputs)
{
    const Conv c = plan->conv;
    const Index margin = c.padW * c.inMaps, inner = c.inW * c.inMaps, pointFloats = plan->inputFloats;
    const Index image = stripe / stripesPerImage(&c), top = stripe % stripesPerImage(&c) * STRIPE * c.strideH - c.padH;
    for (Index band = 0; band < plan->bands; band++, inputs += plan->lineFloats) {
        const float *rows[POINTS];
        for (int i = 0; i < POINTS; i++) {
            Index row = top + plan->bandList[band].top + i * c.strideH;
            rows[i] = row >= 0 && row < c.inH ? c.x + (image * c.inH + row) * inner : NULL;
            FOR_VECTORS(j, count, 0, margin, {
                store(inputs + i * pointFloats + j, (Vec){0}, count);
                store(inputs + i * pointFloats + margin + inner + j, (Vec){0}, count);
            });
        }
        FOR_VECTORS(j, count, 0, inner, {
            Vec line[POINTS];
            UNROLL for (int i = 0; i < POINTS; i++)
                line[i] = rows[i] ? load(rows[i] + j, count) : (Vec){0};
            transformInput(line, BAND);
            UNROLL for (int i = 0; i < POINTS; i++)
                store(inputs + i * pointFloats + margin + j, line[i], count);
        });
    }
}

INLINE void outputColumn(const Conv *c, const float *from, Index pointFloats, Index map, Index count, Vec line[POINTS])
{
    UNROLL for (int i = 0; i < POINTS; i++)
        line[i] = load(from + i * pointFloats + map, LANES);
    transformOutput(line, BAND);
    UNROLL for (int i = 0; i < STRIPE; i++)
        line[i] += loadBias(c, map, count);
}

/* Where each row of a stripe starts in y or dy; -1 if nowhere. */
INLINE void locateStripe(const Conv *c, Index stripe, Index starts[STRIPE])
{
    UNROLL for (int i = 0; i < STRIPE; i++)
        starts[i] = resultOffset(c, stripe / stripesPerImage(c), stripe % stripesPerImage(c) * STRIPE + i, 0);
}

/* outputs: (points, stripes, columns, maps). */
static void scatterStripe(const Plan *plan, Index stripe, const float *outputs)
{
    const Conv c = plan->conv;
    const Index pointFloats = plan->outputFloats, mapFloats = plan->mapFloats;
    Index starts[STRIPE];
    locateStripe(&c, stripe, starts);
    for (Index cell = 0; cell < c.outW >> c.pool; cell++, outputs += mapFloats << c.pool)
        FOR_VECTORS(map, count, 0, c.outMaps, {
            Vec left[POINTS], right[POINTS];
            Index at = cell * c.outMaps + map;
            outputColumn(&c, outputs, pointFloats, map, count, left);
            if (c.pool) {
                outputColumn(&c, outputs + mapFloats, pointFloats, map, count, right);
                UNROLL for (int i = 0; i < STRIPE; i += 2)
                    if (starts[i] >= 0)
                        storePooled(&c, starts[i] + at, (Vec[]){left[i], right[i], left[i + 1], right[i + 1]}, count);
            } else {
                UNROLL for (int i = 0; i < STRIPE; i++)
                    if (starts[i] >= 0)
                        storeResult(&c, starts[i] + at, left[i], count);
            }
        });
}

static void gatherGradientStripe(const Plan *plan, Index stripe, float *outputs, double *biasSums)
{
    const Conv c = plan->conv;
    const Index pointFloats = plan->outputFloats, mapFloats = plan->mapFloats;
    Index starts[STRIPE];
    locateStripe(&c, stripe, starts);
    for (Index column = 0; column < c.outW; column++, outputs += mapFloats)
        FOR_VECTORS(map, count, 0, c.outMaps, {
            Vec line[POINTS];
            Index cell = column >> c.pool, at = cell * c.outMaps + map;
            UNROLL for (int i = 0; i < STRIPE; i++) {
                bool counts = starts[i] >= 0 && cell < c.outW >> c.pool;
                line[i] = counts ? loadGradient(&c, starts[i] + at, i % 2 * 2 + column % 2, count) : (Vec){0};
            }
            addToDoubles(biasSums + map, (line[0] + line[1]) + (line[2] + line[3]));
            transformOutputAdjoint(line, BAND);
            UNROLL for (int i = 0; i < POINTS; i++)
                store(outputs + i * pointFloats + map, line[i], LANES);
        });
}

static void multiplyPoint(const Plan *plan, Index pixels, const float *inputs, float *outputs, Panels filters,
                          Index depth, bool adds)
{
    Product forward = {
        .rows = pixels, .depth = depth, .aRows = plan->corners, .aDepth = plan->window,
        .b = filters.data, .bRow = filters.width, .bPanel = filters.panelFloats,
        .c = outputs, .cRows = plan->outputRows, .cPanel = PANEL,
    };
    Product backward = {
        .rows = depth, .depth = pixels, .aRows = plan->window, .aDepth = plan->corners,
        .b = outputs, .bRow = plan->mapFloats, .bPanel = PANEL,
        .c = filters.data, .cRows = plan->sumRows, .cPanel = filters.panelFloats, .accumulate = adds,
    };
    Product *product = plan->conv.dw ? &backward : &forward;
    product->a = inputs;
    product->columns = roundUp(plan->conv.outMaps, LANES);
    if (depth)
        multiply(product);
    else
        memset(outputs, 0, pixels * plan->mapFloats * sizeof(float));
}

static void runPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Conv *c = &plan->conv;
    const Index start = partStart(plan->stripes, part, plan->parts);
    const Index end = partStart(plan->stripes, part + 1, plan->parts);
    const Index stripeFloats = c->outW * plan->mapFloats;
    float *inputs = plan->scratch + worker * plan->workerFloats, *outputs = inputs + POINTS * plan->inputFloats;
    double *biasSums = plan->biasSums + part * apart(plan->mapFloats);
    memset(biasSums, 0, plan->mapFloats * sizeof(double));

    for (Index first = start; first < end; first += plan->blockStripes) {
        Index count = lesser(plan->blockStripes, end - first);
        for (Index i = 0; i < count; i++) {
            gatherStripe(plan, first + i, inputs + i * plan->bands * plan->lineFloats);
            if (c->dw)
                gatherGradientStripe(plan, first + i, outputs + i * stripeFloats, biasSums);
        }
        for (int point = 0; point < POINTS; point++)
            multiplyPoint(plan, count * c->outW, inputs + point * plan->inputFloats,
                          outputs + point * plan->outputFloats, filtersAt(plan, c->dw ? part : 0, point),
                          plan->pointDepths[point], first > start);
        for (Index i = 0; !c->dw && i < count; i++)
            scatterStripe(plan, first + i, outputs + i * stripeFloats);
    }
}

/* Returns how many have at least `fewestRows`, and lists them, longest first, unless `bands` is NULL. */
static Index listBands(const Conv *c, Index fewestRows, Band *bands)
{
    Index count = 0;
    for (Index rows = BAND; rows >= fewestRows; rows--)
        for (Index phase = 0; phase < lesser(c->strideH, c->sizeH); phase++)
            for (Index top = phase; top < c->sizeH; top += BAND * c->strideH)
                if (lesser(BAND, ceilDiv(c->sizeH - top, c->strideH)) == rows) {
                    if (bands)
                        bands[count] = rows > 1 ? (Band){top, 0, rows} : (Band){top - c->strideH, 1, 2};
                    count++;
                }
    return count;
}

static void fillTables(const Plan *plan)
{
    const Conv *c = &plan->conv;
    Index *window = plan->window, *corner = plan->corners;
    listBands(c, 1, plan->bandList);
    for (Index band = 0; band < plan->bands; band++)
        for (Index column = 0; column < c->sizeW; column++)
            for (Index in = 0; in < c->inMaps; in++)
                *window++ = band * plan->lineFloats + column * c->dilationW * c->inMaps + in;
    for (Index stripe = 0; stripe < plan->blockStripes; stripe++)
        for (Index column = 0; column < c->outW; column++)
            *corner++ = stripe * plan->bands * plan->lineFloats + column * c->strideW * c->inMaps;
}

EXPORT Index rowsPackedBytes(const Conv *c)
{
    Arena arena = {0};
    takePanels(&arena, listBands(c, 1, NULL) * c->sizeW * c->inMaps, c->outMaps, POINTS);
    return arena.used;
}

static Index convolve(const Conv *c, char *workspace)
{
    Plan plan = {.conv = *c, .bands = listBands(c, 1, NULL), .stripes = c->images * stripesPerImage(c)};
    plan.depth = plan.bands * c->sizeW * c->inMaps;
    for (int point = 0; point < POINTS; point++)
        plan.pointDepths[point] = listBands(c, point == POINTS - 1 ? 3 : point ? 1 : 2, NULL) * c->sizeW * c->inMaps;
    plan.mapFloats = c->outMaps > PANEL ? staggered(c->outMaps) : roundUp(c->outMaps, LANES);
    plan.lineFloats = staggered(paddedW(c) * c->inMaps);
    plan.partFloats = apart(rowsPackedBytes(c) / sizeof(float));

    /* Large filters want enough pixels to repay reading them; small ones, a block that stays in the nearest cache. */
    Index pixels = clamp(greater(BLOCK_FLOATS / POINTS / plan.mapFloats, plan.depth / 2), 8 * STRIP, BLOCK_PIXELS);
    plan.blockStripes = ceilDiv(pixels, c->outW);
    pixels = plan.blockStripes * c->outW;
    plan.inputFloats = staggered(plan.blockStripes * plan.bands * plan.lineFloats);
    plan.outputFloats = staggered(pixels * plan.mapFloats);
    plan.workerFloats = apart(greater(POINTS * (plan.inputFloats + 4 * plan.outputFloats), turnedMaps(c) * tapsOf(c) * PANEL));

    double cycles = (double)plan.stripes * c->outW * POINTS * plan.mapFloats * (plan.depth + 16) / (2 * LANES);
    Index threads = usefulThreads(cycles, c->threads);
    Index rowThreads = usefulThreads(4.0 * plan.depth * c->outMaps, threads);
    plan.parts = balancedParts(cycles, c->dw ? POINTS * plan.depth * plan.mapFloats / 2 : 0, threads);
    plan.parts = lesser(plan.stripes, enoughParts(c, plan.parts, threads));

    Arena arena = {workspace, 0};
    plan.filters = takePanels(c->packed ? &(Arena){c->packed, 0} : &arena, plan.depth, c->outMaps, POINTS);
    /* The other parts' sums, and a gap. */
    take(&arena, (c->dw ? plan.parts : 1) * plan.partFloats * sizeof(float) - rowsPackedBytes(c));
    plan.bandList = take(&arena, plan.bands * sizeof(Band));
    plan.window = takeIndices(&arena, plan.depth);
    plan.corners = takeIndices(&arena, pixels);
    plan.outputRows = takeMultiples(&arena, pixels, plan.mapFloats);
    plan.sumRows = takeMultiples(&arena, plan.depth, plan.filters.width);
    plan.biasSums = takeDoubles(&arena, plan.parts * apart(plan.mapFloats));
    plan.scratch = takeFloats(&arena, threads * plan.workerFloats);
    if (!workspace)
        return arena.used;

    fillTables(&plan);
    if (!c->dw && !c->isPacked)
        parallelFor(moveFilters, &plan, filterPartCount(c), rowThreads);
    parallelFor(runPart, &plan, plan.parts, threads);
    if (c->dw) {
        parallelFor(moveFilters, &plan, filterPartCount(c), rowThreads);
        blendBiasGradient(c, plan.biasSums, plan.parts, apart(plan.mapFloats));
    }
    return arena.used;
}

EXPORT Index rowsForward(const Conv *conv, char *workspace) { return convolve(conv, workspace); }

EXPORT Index rowsBackward(const Conv *conv, char *workspace)
{
    const bool gathers = suitsGathering(conv) && !conv->pool && conv->inMaps >= PANEL;
    Index forInput = 0;
    if (conv->dx)
        forInput = gathers ? gatheredInputGradient(conv, workspace, rowsForward) : directInputGradient(conv, workspace);
    return greater(forInput, conv->dw ? convolve(conv, workspace) : 0);
}
