/* Convolution with one map to a group. A product would fill one lane, so vectors lie across the maps instead.
 *
 * A few maps of a band of rows are copied to a tile, with their padding. y, dx and dw are then each a product, lane by
 * lane, whose rows and depth follow tables of offsets. It does not pool, and backward takes dy after the ReLU. */
#include "conv.h"
#include "threads.h"

#define HEIGHT 6
#define MAPS (2 * LANES)
#define TILE_PIXELS 256
#define EXACT_RUN 1024 /* The most pixels, and the most runs of them in a part, that are summed as floats. */

typedef struct {
    Index a, other;
} Offsets;

/* c[rows[i].other] (+)= bias + the sum over k of a[rows[i].a + terms[k].a] * b[terms[k].other], for `maps` lanes. */
typedef struct {
    const float *a, *b, *bias;
    float *c;
    const Offsets *rows, *terms;
    Index count, depth, maps;
    bool accumulate, relu;
} LaneProduct;

INLINE void multiplyRows(const LaneProduct *p, const Offsets *rows, Index count, Index maps, const int height)
{
    const float *a[HEIGHT], *b = p->b;
    Vec sums[HEIGHT][2];
    UNROLL for (int i = 0; i < height; i++) {
        a[i] = p->a + rows[lesser(i, count - 1)].a;
        prefetchL1(p->c, rows[lesser(i, count - 1)].other);
        UNROLL for (int v = 0; v < 2; v++)
            sums[i][v] = p->bias ? load(p->bias + v * LANES, LANES) : (Vec){0};
    }
    for (const Offsets *term = p->terms, *end = term + p->depth; term != end; term++)
        UNROLL for (int v = 0; v < 2; v++) {
            Vec factor = load(b + term->other + v * LANES, LANES);
            UNROLL for (int i = 0; i < height; i++)
                sums[i][v] += load(a[i] + term->a + v * LANES, LANES) * factor;
        }
    const bool accumulate = p->accumulate, relu = p->relu;
    float *c = p->c;
    UNROLL for (int i = 0; i < height; i++)
        UNROLL for (int v = 0; v < 2; v++)
            if (i < count && v * LANES < maps) {
                float *to = c + rows[i].other + v * LANES;
                Vec sum = accumulate ? sums[i][v] + load(to, maps - v * LANES) : sums[i][v];
                store(to, relu ? rectify(sum) : sum, maps - v * LANES);
            }
}

static void multiplyLanes(const LaneProduct *p)
{
    Index first = 0;
    for (; p->maps == MAPS && p->count - first >= HEIGHT + 4; first += HEIGHT)
        multiplyRows(p, p->rows + first, HEIGHT, MAPS, HEIGHT);
    for (; first < p->count; first += HEIGHT - 1)
        multiplyRows(p, p->rows + first, lesser(HEIGHT - 1, p->count - first), p->maps, HEIGHT - 1);
}

/* A rectangle of an image, which may reach beyond it. */
typedef struct {
    Index top, left, height, width;
} Area;

typedef struct {
    Conv conv;
    Index bandRows, bands, parts, slices, blocks, sumFloats, workerBytes;
    float *filters, *sums; /* (blocks, taps + 1, MAPS), with the bias last; and the same for each part. */
    char *scratch;
} Plan;

/* Output rows [first, end) of an image, and the input rows [firstIn, endIn) whose gradient goes with them. */
typedef struct {
    Index first, end, firstIn, endIn;
    Area ofX, ofDy;
    float *x, *dy;
    Offsets *pixels, *taps, *inPixels, *inTaps, *phases; /* `phases` has where each starts in the two before it. */
} Band;

INLINE Index floorDiv(Index a, Index b) { return a >= 0 ? a / b : -ceilDiv(-a, b); }
INLINE Index tapsOf(const Conv *c) { return c->sizeH * c->sizeW; }
INLINE Index placeIn(Area area, Index row, Index column)
{
    return ((row - area.top) * area.width + column - area.left) * MAPS;
}

static Band bandAt(const Plan *plan, Index index, Arena *arena)
{
    const Conv *c = &plan->conv;
    const Index reachH = (c->sizeH - 1) * c->dilationH, reachW = (c->sizeW - 1) * c->dilationW;
    Band b = {.first = index * plan->bandRows, .end = lesser((index + 1) * plan->bandRows, c->outH)};
    b.ofX = (Area){b.first * c->strideH - c->padH, -c->padW, (b.end - b.first - 1) * c->strideH + reachH + 1,
                   (c->outW - 1) * c->strideW + reachW + 1};
    b.ofDy = (Area){b.first, 0, b.end - b.first, c->outW};
    if (c->dx) {
        b.firstIn = index ? clamp(b.ofX.top, 0, c->inH) : 0;
        b.endIn = b.end < c->outH ? clamp(b.end * c->strideH - c->padH, 0, c->inH) : c->inH;
    }
    if (b.firstIn < b.endIn) { /* A band within the padding would otherwise reach all the way to the image. */
        b.ofDy.top = lesser(b.first, floorDiv(b.firstIn + c->padH - reachH, c->strideH));
        b.ofDy.left = lesser(0, floorDiv(c->padW - reachW, c->strideW));
        b.ofDy.height = greater(b.end, floorDiv(b.endIn - 1 + c->padH, c->strideH) + 1) - b.ofDy.top;
        b.ofDy.width = greater(c->outW, (c->inW - 1 + c->padW) / c->strideW + 1) - b.ofDy.left;
    }
    b.x = takeFloats(arena, c->x ? b.ofX.height * b.ofX.width * MAPS : 0);
    b.dy = takeFloats(arena, c->dy || c->dx ? b.ofDy.height * b.ofDy.width * MAPS : 0);
    b.pixels = take(arena, (b.end - b.first) * c->outW * sizeof(Offsets));
    b.inPixels = take(arena, (b.endIn - b.firstIn) * c->inW * sizeof(Offsets));
    b.taps = take(arena, tapsOf(c) * sizeof(Offsets));
    b.inTaps = take(arena, tapsOf(c) * sizeof(Offsets));
    b.phases = take(arena, (lesser(c->strideH, c->inH) * lesser(c->strideW, c->inW) + 1) * sizeof(Offsets));
    return b;
}

static void listWindows(const Conv *c, const Band *b)
{
    Offsets *pixel = b->pixels;
    for (Index row = b->first; row < b->end; row++)
        for (Index column = 0; column < c->outW; column++)
            *pixel++ = (Offsets){placeIn(b->ofX, row * c->strideH - c->padH, column * c->strideW - c->padW),
                                 c->dy ? placeIn(b->ofDy, row, column) : (row * c->outW + column) * c->inMaps};
    for (Index tap = 0; tap < tapsOf(c); tap++) {
        Index place = tap / c->sizeW * c->dilationH * b->ofX.width + tap % c->sizeW * c->dilationW;
        b->taps[tap] = (Offsets){place * MAPS, tap * MAPS};
    }
}

/* Input pixels that lie whole strides apart are reached by the same taps. Returns the number of such phases. */
static Index listPhases(const Conv *c, const Band *b)
{
    Offsets *phase = b->phases, *pixel = b->inPixels, *term = b->inTaps;
    *phase++ = (Offsets){0, 0};
    for (Index top = b->firstIn; top < lesser(b->firstIn + c->strideH, b->endIn); top++)
        for (Index left = 0; left < lesser(c->strideW, c->inW); left++) {
            for (Index row = top, down = 0; row < b->endIn; row += c->strideH, down += b->ofDy.width)
                for (Index column = left, place = down; column < c->inW; column += c->strideW, place++)
                    *pixel++ = (Offsets){place * MAPS, (row * c->inW + column) * c->inMaps};
            for (Index tap = 0; tap < tapsOf(c); tap++) {
                Index row = top + c->padH - tap / c->sizeW * c->dilationH;
                Index column = left + c->padW - tap % c->sizeW * c->dilationW;
                if (row % c->strideH == 0 && column % c->strideW == 0)
                    *term++ = (Offsets){placeIn(b->ofDy, row / c->strideH, column / c->strideW), tap * MAPS};
            }
            *phase++ = (Offsets){pixel - b->inPixels, term - b->inTaps};
        }
    return phase - b->phases - 1;
}

/* Some maps of an image that has `allMaps`. */
static void fillTile(float *tile, Area area, const float *image, Index height, Index width, Index allMaps, Index maps)
{
    const Index first = clamp(-area.left, 0, area.width), end = clamp(width - area.left, first, area.width);
    for (Index row = area.top; row < area.top + area.height; row++, tile += area.width * MAPS) {
        const bool isInside = row >= 0 && row < height;
        for (Index i = 0; i < area.width; i++) {
            if (isInside && i == first && maps == MAPS)
                for (const float *from = image + (row * width + area.left + i) * allMaps; i < end; i++, from += allMaps) {
                    prefetchL2(from, MAPS);
                    FOR_VECTORS(v, count, 0, MAPS, store(tile + i * MAPS + v, load(from + v, count), count));
                }
            for (Index v = 0; i < area.width && v < MAPS; v += LANES) {
                bool reads = isInside && i >= first && i < end && v < maps;
                Index place = (row * width + area.left + i) * allMaps + v;
                store(tile + i * MAPS + v, reads ? load(image + place, maps - v) : (Vec){0}, LANES);
            }
        }
    }
}

static void sumFilters(const Conv *c, const Band *b, float *sums)
{
    const Index pixels = (b->end - b->first) * c->outW;
    for (Index first = 0; first < pixels; first += EXACT_RUN) {
        const Index depth = lesser(EXACT_RUN, pixels - first);
        multiplyLanes(&(LaneProduct){b->x, b->dy, NULL, sums, b->taps, b->pixels + first, tapsOf(c), depth, MAPS, true});
        for (Index v = 0; c->dbias && v < MAPS; v += LANES) {
            Vec sum = {0};
            for (Index i = first; i < first + depth; i++)
                sum += load(b->dy + b->pixels[i].other + v, LANES);
            store(sums + tapsOf(c) * MAPS + v, load(sums + tapsOf(c) * MAPS + v, LANES) + sum, LANES);
        }
    }
}

/* A part of the bands, for a slice of the maps. Backward, one tile of dy serves both gradients. */
static void runTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv *c = &plan->conv;
    const Index part = task / plan->slices, slice = task % plan->slices, all = c->images * plan->bands;
    const Index firstBlock = partStart(plan->blocks, slice, plan->slices), bank = (tapsOf(c) + 1) * MAPS;
    const Index endBlock = partStart(plan->blocks, slice + 1, plan->slices);
    if (c->dw)
        memset(plan->sums + part * plan->sumFloats + firstBlock * bank, 0, (endBlock - firstBlock) * bank * sizeof(float));

    for (Index unit = partStart(all, part, plan->parts); unit < partStart(all, part + 1, plan->parts); unit++) {
        const Band b = bandAt(plan, unit % plan->bands, &(Arena){plan->scratch + worker * plan->workerBytes, 0});
        const Index phases = c->dx ? listPhases(c, &b) : 0, image = unit / plan->bands;
        listWindows(c, &b);
        for (Index block = firstBlock; block < endBlock; block++) {
            const Index maps = lesser(MAPS, c->inMaps - block * MAPS);
            const Index in = image * c->inH * c->inW * c->inMaps + block * MAPS;
            const Index out = image * c->outH * c->outW * c->inMaps + block * MAPS;
            const float *filters = plan->filters + block * bank;
            if (c->x)
                fillTile(b.x, b.ofX, c->x + in, c->inH, c->inW, c->inMaps, maps);
            if (c->dy)
                fillTile(b.dy, b.ofDy, c->dy + out, c->outH, c->outW, c->inMaps, maps);
            else
                multiplyLanes(&(LaneProduct){b.x, filters, filters + bank - MAPS, c->y + out, b.pixels, b.taps,
                                             (b.end - b.first) * c->outW, tapsOf(c), maps, false, c->relu});
            if (c->dw)
                sumFilters(c, &b, plan->sums + part * plan->sumFloats + block * bank);
            for (const Offsets *at = b.phases; at < b.phases + phases; at++)
                multiplyLanes(&(LaneProduct){b.dy, filters, NULL, c->dx + in, b.inPixels + at->a, b.inTaps + at->other,
                                             at[1].a - at->a, at[1].other - at->other, maps});
        }
    }
}

static void packBlock(const void *job, Index block, Index worker)
{
    const Conv *c = &((const Plan *)job)->conv;
    const Index taps = tapsOf(c);
    float *to = ((const Plan *)job)->filters + block * (taps + 1) * MAPS;
    memset(to, 0, (taps + 1) * MAPS * sizeof(float));
    for (Index map = block * MAPS; map < lesser((block + 1) * MAPS, c->inMaps); map++, to++) {
        for (Index tap = 0; tap < taps; tap++)
            to[tap * MAPS] = c->w[map * taps + tap];
        to[taps * MAPS] = c->bias ? c->bias[map] : 0;
    }
}

static void blendBlock(const void *job, Index block, Index worker)
{
    const Plan *plan = job;
    const Conv *c = &plan->conv;
    const Index taps = tapsOf(c);
    for (Index tap = 0; tap < taps + (c->dbias != NULL); tap++) {
        double totals[MAPS] = {0};
        for (Index part = 0; part < plan->parts; part++)
            for (Index lane = 0; lane < MAPS; lane++)
                totals[lane] += plan->sums[part * plan->sumFloats + (block * (taps + 1) + tap) * MAPS + lane];
        for (Index map = block * MAPS; map < lesser((block + 1) * MAPS, c->inMaps); map++) {
            float *to = tap < taps ? c->dw + map * taps + tap : c->dbias + map;
            *to = blend(*to, totals[map % MAPS], c->scale, c->momentum);
        }
    }
}

static Index convolve(const Conv *c, char *workspace)
{
    Plan plan = {.conv = *c, .blocks = ceilDiv(c->inMaps, MAPS)};
    const Index bank = (tapsOf(c) + 1) * MAPS, halo = (c->sizeH - 1) * c->dilationH;
    const double cycles = (double)c->images * c->outH * c->outW * c->inMaps * (tapsOf(c) + 8) / LANES;
    const Index threads = usefulThreads(cycles, c->threads), tasks = balancedParts(cycles, bank, threads);
    plan.bandRows = evenBlock(c->outH, ceilDiv(greater(TILE_PIXELS / c->inW, 2 * halo + 1), c->strideH), 1);
    plan.bands = ceilDiv(c->outH, plan.bandRows);
    const Index units = c->images * plan.bands, runs = units * ceilDiv(plan.bandRows * c->outW, EXACT_RUN);
    plan.parts = lesser(units, greater(tasks, runs / EXACT_RUN));
    plan.slices = lesser(ceilDiv(tasks, plan.parts), plan.blocks);
    plan.sumFloats = c->dw ? staggered(plan.blocks * bank) : 0;
    for (Index band = 0; band < plan.bands; band++) {
        Arena one = {0};
        bandAt(&plan, band, &one);
        plan.workerBytes = greater(plan.workerBytes, apart(one.used / sizeof(float)) * sizeof(float));
    }

    Arena arena = {workspace, 0};
    plan.filters = takeFloats(&arena, plan.blocks * bank);
    plan.sums = takeFloats(&arena, plan.parts * plan.sumFloats);
    plan.scratch = take(&arena, threads * plan.workerBytes);
    if (workspace) {
        parallelFor(packBlock, &plan, plan.blocks, usefulThreads(plan.blocks * bank, threads));
        parallelFor(runTask, &plan, plan.parts * plan.slices, threads);
        parallelFor(blendBlock, &plan, c->dw ? plan.blocks : 0, usefulThreads(plan.parts * plan.sumFloats, threads));
    }
    return arena.used;
}

EXPORT Index depthwiseForward(const Conv *conv, char *workspace) { return convolve(conv, workspace); }
EXPORT Index depthwiseBackward(const Conv *conv, char *workspace) { return convolve(conv, workspace); }
