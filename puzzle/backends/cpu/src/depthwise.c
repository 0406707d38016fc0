/* Convolution with one map to a group, as rows of y, of dx and of the terms of dw.
 *
 * Images are read in place, through a table of the pixels of a band in which the padding at the sides points to zeros.
 * It does not pool, and backward takes dy after the ReLU. */
#include "conv.h"
#include "depthwise_row.h"
#include "threads.h"

#define BAND_PIXELS 256
#define EXACT_PIXELS 1024 /* The most that are summed as floats, and the most such sums in a part. */
#define LEAD_FLOATS 4096 /* How far ahead memory is fetched, unless a row is shorter. */
#define MOST_PACE 4      /* Beyond it, a stride leaves most pixels unread. */

/* The columns of a table, which may reach beyond the image. Those that lie whole steps apart adjoin, `width` at a time. */
typedef struct {
    Index left, step, width;
} Columns;

typedef struct {
    Columns columns;
    Index top;
    const float **pixels;
} Table;

typedef struct {
    Conv conv;
    Index bandRows, bands, parts, slices, blocks, bankFloats, sumFloats, workerBytes;
    Columns ofX, ofDy;
    /* The runs of one row of the filter: for y, and then for each of the first strideW columns of dx. */
    Run *runs, **firstRuns;
    float *filters, *sums; /* (blocks, taps + 1, MAPS), with the bias last; and the same for each part. */
    float *zeros;
    char *scratch;
} Plan;

/* What a worker has to itself. */
typedef struct {
    Table x, dy;
    Run *runs;
    float *recentSums;
} Scratch;

INLINE Index floorDiv(Index a, Index b) { return a >= 0 ? a / b : -ceilDiv(-a, b); }
INLINE Index tapsOf(const Conv *c) { return c->sizeH * c->sizeW; }
INLINE Index reachH(const Conv *c) { return (c->sizeH - 1) * c->dilationH; }
INLINE Index phasesOf(const Conv *c) { return c->dx ? lesser(c->strideW, c->inW) : 0; }
INLINE Index leadOf(const Conv *c, Index width) { return lesser(width * c->inMaps, LEAD_FLOATS); }
INLINE Index lengthOf(Columns columns) { return columns.step * columns.width; }
INLINE Index placeIn(Columns columns, Index column)
{
    return (column - columns.left) % columns.step * columns.width + (column - columns.left) / columns.step;
}

static Scratch takeScratch(const Plan *plan, Arena *arena)
{
    const Conv *c = &plan->conv;
    const Index xRows = lesser(c->inH, (plan->bandRows - 1) * c->strideH + reachH(c) + 1);
    const Index dyRows = lesser(c->outH, plan->bandRows + reachH(c) / c->strideH + 1);
    Scratch own = {{plan->ofX}, {plan->ofDy}};
    own.x.pixels = take(arena, c->x ? xRows * lengthOf(plan->ofX) * sizeof(float *) : 0);
    own.dy.pixels = take(arena, c->dx ? dyRows * lengthOf(plan->ofDy) * sizeof(float *) : 0);
    own.runs = take(arena, tapsOf(c) * sizeof(Run));
    own.recentSums = takeFloats(arena, plan->sumFloats);
    return own;
}

/* Those of the rows [top, end) that the image has. */
static void listPixels(const Plan *plan, Table *table, const float *image, Index height, Index width, Index top, Index end)
{
    const Columns columns = table->columns;
    const Index maps = plan->conv.inMaps;
    const float **pixel = table->pixels, *zeros = plan->zeros;
    table->top = greater(0, top);
    for (Index row = table->top; row < lesser(end, height); row++)
        for (Index left = columns.left; left < columns.left + columns.step; left++)
            for (Index i = 0, column = left; i < columns.width; i++, column += columns.step)
                *pixel++ = column >= 0 && column < width ? image + (row * width + column) * maps : zeros;
}

/* How far apart the taps of a run lie in a row of the filter; 0 if they form no runs. */
INLINE Index runStep(const Conv *c) { return c->strideW % c->dilationW ? 0 : c->strideW / c->dilationW; }

/* That of the run that begins with this tap of a row; 0 if none does. */
static Index runLength(const Conv *c, Index tap)
{
    const Index step = runStep(c);
    return !step ? 1 : tap / step % LONGEST_RUN ? 0 : lesser(LONGEST_RUN, ceilDiv(c->sizeW - tap, step));
}

/* Columns of dx that lie whole strides apart are reached by the same taps, which go through the filter backwards. */
static void listRuns(const Plan *plan)
{
    const Conv *c = &plan->conv;
    Run *run = plan->firstRuns[0] = plan->runs;
    for (Index tap = 0; tap < c->sizeW; tap++)
        if (runLength(c, tap))
            *run++ = (Run){placeIn(plan->ofX, tap * c->dilationW - c->padW), tap * MAPS, runLength(c, tap)};
    plan->firstRuns[1] = run;
    for (Index left = 0; left < phasesOf(c); left++) {
        for (Index tap = 0; tap < c->sizeW; tap++) {
            const Index length = runLength(c, tap), last = tap + (length - 1) * runStep(c);
            const Index column = left + c->padW - last * c->dilationW;
            if (length && column % c->strideW == 0)
                *run++ = (Run){placeIn(plan->ofDy, column / c->strideW), last * MAPS, length};
        }
        plan->firstRuns[left + 2] = run;
    }
}

/* Appends one of the plan's lists of runs, for a row of the filter that meets a row of the table. */
INLINE Run *appendRuns(const Plan *plan, Run *to, Index list, Index filterRow, const Table *table, Index row)
{
    const Index place = (row - table->top) * lengthOf(table->columns), tap = filterRow * plan->conv.sizeW * MAPS;
    for (const Run *run = plan->firstRuns[list]; run != plan->firstRuns[list + 1]; run++)
        *to++ = (Run){place + run->place, tap + run->tap, run->length};
    return to;
}

/* A row of y, or of the terms of dw, from the column `left` on. */
static void takeWindows(const Plan *plan, const Scratch *own, Row row, Index image, Index out, Index left)
{
    const Conv *c = &plan->conv;
    const Index top = out * c->strideH - c->padH;
    Run *end = own->runs;
    for (Index down = 0, in = top; down < c->sizeH; down++, in += c->dilationH)
        if (in >= 0 && in < c->inH)
            end = appendRuns(plan, end, 0, down, &own->x, in);
    row.runs = own->runs, row.endOfRuns = end, row.tapStep = runStep(c) * MAPS, row.pixels = own->x.pixels + left;
    row.count = lesser(c->outW - left, EXACT_PIXELS), row.resultStep = c->inMaps;
    row.results = (c->dw ? (float *)c->dy : c->y) + ((image * c->outH + out) * c->outW + left) * c->inMaps;

    const Index newest = (image * c->inH + top + reachH(c)) * c->inW + left * c->strideW;
    row.comingPixels = shifted(c->x, newest * c->inMaps + leadOf(c, c->inW));
    row.comingResults = shifted(row.results, leadOf(c, c->outW)), row.pixelPace = lesser(c->strideH * c->strideW, MOST_PACE);
    row.filters = c->dw ? own->recentSums : row.filters, row.relu = c->relu, row.sumsBias = c->dbias;
    (c->dw ? addToFilters : convolveRow)(&row);
}

static void takeInputRow(const Plan *plan, const Scratch *own, Row row, Index image, Index in)
{
    const Conv *c = &plan->conv;
    float *results = c->dx + (image * c->inH + in) * c->inW * c->inMaps;
    row.runs = own->runs, row.tapStep = -runStep(c) * MAPS, row.pixels = own->dy.pixels;
    row.resultStep = c->strideW * c->inMaps;
    row.comingResults = shifted(results, c->strideW > 1 ? c->inW * c->inMaps : leadOf(c, c->inW));
    for (Index left = 0; left < phasesOf(c); left++) {
        Run *end = own->runs;
        for (Index down = 0, top = in + c->padH; down < c->sizeH && top >= 0; down++, top -= c->dilationH)
            if (top % c->strideH == 0 && top / c->strideH < c->outH)
                end = appendRuns(plan, end, 1 + left, down, &own->dy, top / c->strideH);
        row.endOfRuns = end, row.results = results + left * c->inMaps, row.count = ceilDiv(c->inW - left, c->strideW);
        convolveRow(&row);
        row.comingResults = shifted(row.comingResults, row.count * c->inMaps);
    }
}

/* The rows of dx from here to the next such row are whole once this row of dy has been met. */
INLINE Index firstInputRow(const Conv *c, Index out)
{
    return !out ? 0 : out == c->outH ? c->inH : clamp(out * c->strideH - c->padH, 0, c->inH);
}

static void moveSums(float *restrict sums, float *restrict recent, Index count)
{
    for (Index i = 0; i < count; i++)
        sums[i] += recent[i], recent[i] = 0;
}

/* A part of the bands, for a slice of the maps. Backward, a row of dy serves both gradients while it is in the cache. */
static void runTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv *c = &plan->conv;
    const Index part = task / plan->slices, slice = task % plan->slices, all = c->images * plan->bands;
    const Index firstBlock = partStart(plan->blocks, slice, plan->slices), bank = plan->bankFloats;
    const Index endBlock = partStart(plan->blocks, slice + 1, plan->slices);
    const Index floats = c->dw ? (endBlock - firstBlock) * bank : 0;
    const Row row = {.firstMap = firstBlock * MAPS, .endMap = lesser(endBlock * MAPS, c->inMaps), .bankFloats = bank,
                     .filters = plan->filters + firstBlock * bank};
    Scratch own = takeScratch(plan, &(Arena){plan->scratch + worker * plan->workerBytes, 0});
    float *sums = memset(plan->sums + (c->dw ? part * plan->sumFloats + firstBlock * bank : 0), 0, floats * sizeof(float));
    memset(own.recentSums, 0, floats * sizeof(float));

    for (Index unit = partStart(all, part, plan->parts), summed = 0; unit < partStart(all, part + 1, plan->parts); unit++) {
        const Index image = unit / plan->bands, first = unit % plan->bands * plan->bandRows;
        const Index end = lesser(first + plan->bandRows, c->outH);
        if (c->x)
            listPixels(plan, &own.x, c->x + image * c->inH * c->inW * c->inMaps, c->inH, c->inW,
                       first * c->strideH - c->padH, (end - 1) * c->strideH - c->padH + reachH(c) + 1);
        if (c->dx)
            listPixels(plan, &own.dy, c->dy + image * c->outH * c->outW * c->inMaps, c->outH, c->outW,
                       first - reachH(c) / c->strideH, end);
        for (Index out = first; out < end; out++) {
            for (Index left = 0; c->x && left < c->outW; left += EXACT_PIXELS) {
                takeWindows(plan, &own, row, image, out, left);
                if ((summed += lesser(c->outW - left, EXACT_PIXELS)) >= EXACT_PIXELS)
                    moveSums(sums, own.recentSums, floats), summed = 0;
            }
            for (Index in = firstInputRow(c, out); c->dx && in < firstInputRow(c, out + 1); in++)
                takeInputRow(plan, &own, row, image, in);
        }
    }
    moveSums(sums, own.recentSums, floats);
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
    Plan plan = {.conv = *c, .blocks = ceilDiv(c->inMaps, MAPS), .bankFloats = (tapsOf(c) + 1) * MAPS};
    const Index bank = plan.bankFloats, reachW = (c->sizeW - 1) * c->dilationW;
    const double cycles = (double)c->images * c->outH * c->outW * c->inMaps * (tapsOf(c) + 8) / LANES;
    const Index threads = usefulThreads(cycles, c->threads), tasks = balancedParts(cycles, bank, threads);
    plan.bandRows = evenBlock(c->outH, ceilDiv(greater(BAND_PIXELS / c->inW, 2 * reachH(c) + 1), c->strideH), 1);
    plan.bands = ceilDiv(c->outH, plan.bandRows);
    const Index fewestParts = c->images * c->outH * c->outW / EXACT_PIXELS / EXACT_PIXELS;
    plan.parts = lesser(c->images * plan.bands, greater(tasks, fewestParts));
    plan.slices = lesser(ceilDiv(tasks, plan.parts), plan.blocks);
    plan.sumFloats = c->dw ? staggered(plan.blocks * bank) : 0;
    plan.ofX = (Columns){-c->padW, c->strideW, roundUp(c->outW, ABREAST) + reachW / c->strideW};
    plan.ofDy = (Columns){floorDiv(c->padW - reachW, c->strideW), 1};
    plan.ofDy.width = (c->inW - 1 + c->padW) / c->strideW + ABREAST - plan.ofDy.left;
    Arena ofWorker = {0};
    takeScratch(&plan, &ofWorker);
    plan.workerBytes = apart(ofWorker.used / sizeof(float)) * sizeof(float);

    Arena arena = {workspace, 0};
    plan.runs = take(&arena, 2 * c->sizeW * sizeof(Run));
    plan.firstRuns = take(&arena, (phasesOf(c) + 2) * sizeof(Run *));
    plan.zeros = takeFloats(&arena, c->inMaps);
    plan.filters = takeFloats(&arena, apart(plan.blocks * bank));
    plan.sums = takeFloats(&arena, plan.parts * plan.sumFloats);
    plan.scratch = take(&arena, threads * plan.workerBytes);
    if (workspace) {
        memset(plan.zeros, 0, c->inMaps * sizeof(float));
        listRuns(&plan);
        parallelFor(packBlock, &plan, plan.blocks, usefulThreads(plan.blocks * bank, threads));
        parallelFor(runTask, &plan, plan.parts * plan.slices, threads);
        parallelFor(blendBlock, &plan, c->dw ? plan.blocks : 0, usefulThreads(plan.parts * plan.sumFloats, threads));
    }
    return arena.used;
}

EXPORT Index depthwiseForward(const Conv *conv, char *workspace) { return convolve(conv, workspace); }
EXPORT Index depthwiseBackward(const Conv *conv, char *workspace) { return convolve(conv, workspace); }
