/* Convolution with one map to a group. A product would fill one lane, so vectors lie across the maps instead.
 *
 * y and dx are both sums gathered for each pixel. Tables list the taps that reach each row and each column, which
 * covers padding, stride and dilation with no copy. It does not pool, and backward takes dy after the ReLU. */
#include "conv.h"
#include "threads.h"

#define CHUNK 4
#define EXACT_RUN 2048 /* The most pixels of a line, and the most rows of a part, that are summed as floats. */

typedef struct {
    Index source, weight;
} Tap;

/* The taps of position i along one axis are [starts[i], starts[i + 1]). */
typedef struct {
    Index *starts;
    Tap *taps;
} Axis;

typedef struct {
    Conv conv;
    Index parts, tapRow, sumFloats, height, width, sourceImage; /* The last three are of the gather. */
    Axis rows, columns;
    const float *source;
    float *result, *filters, *sums;
} Plan;

/* With `backward`, positions are the input's and sources the output's. */
static Axis takeAxis(Arena *arena, bool backward, Index in, Index out, Index size, Index stride, Index pad,
                     Index dilation, Index sourceStep, Index weightStep)
{
    Index positions = backward ? in : out, count = 0;
    Axis axis = {takeIndices(arena, positions + 1), take(arena, out * size * sizeof(Tap))};
    for (Index i = 0; arena->base && i < positions; i++) {
        axis.starts[i] = count;
        for (Index tap = 0; tap < size; tap++) {
            Index reach = tap * dilation - pad, source = backward ? (i - reach) / stride : i * stride + reach;
            if (source >= 0 && source < (backward ? out : in) && (!backward || (i - reach) % stride == 0))
                axis.taps[count++] = (Tap){source * sourceStep, tap * weightStep};
        }
        axis.starts[i + 1] = count;
    }
    return axis;
}

INLINE void gatherVectors(const Plan *p, const float *image, Index row, Index column, float *to, Index map,
                          const int vectors, Index count)
{
    Vec sums[CHUNK];
    UNROLL for (int v = 0; v < vectors; v++)
        sums[v] = loadBias(&p->conv, map + v * LANES, count);
    const Tap *first = p->columns.taps + p->columns.starts[column];
    const Tap *end = p->columns.taps + p->columns.starts[column + 1];
    for (Index i = p->rows.starts[row]; i < p->rows.starts[row + 1]; i++) {
        const float *line = image + p->rows.taps[i].source + map, *weights = p->filters + p->rows.taps[i].weight + map;
        for (const Tap *tap = first; tap != end; tap++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[v] += load(line + tap->source + v * LANES, count) * load(weights + tap->weight + v * LANES, LANES);
    }
    UNROLL for (int v = 0; v < vectors; v++)
        store(to + map + v * LANES, p->conv.relu ? rectify(sums[v]) : sums[v], count);
}

/* `index` counts the rows of all images. */
static void gatherRow(const Plan *shared, Index index)
{
    const Plan p = *shared;
    const Index maps = p.conv.inMaps, row = index % p.height;
    const float *image = p.source + index / p.height * p.sourceImage;
    float *to = p.result + index * p.width * maps;
    for (Index column = 0; column < p.width; column++, to += maps) {
        Index first = 0;
        for (; first + CHUNK * LANES <= maps; first += CHUNK * LANES)
            gatherVectors(&p, image, row, column, to, first, CHUNK, LANES);
        for (; first + 2 * LANES <= maps; first += 2 * LANES)
            gatherVectors(&p, image, row, column, to, first, 2, LANES);
        FOR_VECTORS(map, count, first, maps, gatherVectors(&p, image, row, column, to, map, 1, count));
    }
}

/* sums += the sum over some pixels of x * dy; x may be NULL, for ones. */
INLINE void sumVectors(float *sums, const float *x, Index xStep, const float *dy, Index dyStep, Index pixels, Index map,
                       const int vectors, Index count)
{
    Vec totals[CHUNK] = {{0}};
    for (Index i = 0; i < pixels; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            Vec gradient = load(dy + i * dyStep + map + v * LANES, count);
            totals[v] += x ? load(x + i * xStep + map + v * LANES, count) * gradient : gradient;
        }
    UNROLL for (int v = 0; v < vectors; v++)
        store(sums + map + v * LANES, load(sums + map + v * LANES, LANES) + totals[v], LANES);
}

INLINE void sumRun(float *sums, const float *x, Index xStep, const float *dy, Index maps, Index pixels)
{
    Index first = 0;
    for (; first + CHUNK * LANES <= maps; first += CHUNK * LANES)
        sumVectors(sums, x, xStep, dy, maps, pixels, first, CHUNK, LANES);
    for (; first + 2 * LANES <= maps; first += 2 * LANES)
        sumVectors(sums, x, xStep, dy, maps, pixels, first, 2, LANES);
    FOR_VECTORS(map, count, first, maps, sumVectors(sums, x, xStep, dy, maps, pixels, map, 1, count));
}

static void sumLine(float *sums, const float *x, Index xStep, const float *dy, Index maps, Index pixels)
{
    for (Index i = 0; i < pixels; i += EXACT_RUN)
        sumRun(sums, x ? x + i * xStep : NULL, xStep, dy + i * maps, maps, lesser(EXACT_RUN, pixels - i));
}

/* sums: (taps + 1, tapRow), the last row for the bias. */
static void sumRow(const Plan *plan, Index index, float *sums)
{
    const Conv *c = &plan->conv;
    const Index maps = c->inMaps;
    const float *image = c->x + index / c->outH * c->inH * c->inW * maps, *dy = c->dy + index * c->outW * maps;
    for (Index j = 0; j < c->sizeW; j++) {
        Index reach = j * c->dilationW - c->padW, first = ceilDiv(greater(0, -reach), c->strideW);
        Index end = lesser(c->outW, ceilDiv(greater(0, c->inW - reach), c->strideW));
        for (Index i = 0; i < c->sizeH && first < end; i++) {
            Index row = index % c->outH * c->strideH + i * c->dilationH - c->padH;
            if (row >= 0 && row < c->inH)
                sumLine(sums + (i * c->sizeW + j) * plan->tapRow,
                        image + (row * c->inW + first * c->strideW + reach) * maps,
                        c->strideW * maps, dy + first * maps, maps, end - first);
        }
    }
    if (c->dbias)
        sumLine(sums + c->sizeH * c->sizeW * plan->tapRow, NULL, 0, dy, maps, c->outW);
}

/* Backward, both gradients go down the images together, so that dy comes from memory once. */
static void runPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Conv *c = &plan->conv;
    const Index rows = c->images * c->outH, end = partStart(rows, part + 1, plan->parts);
    float *sums = plan->sums + part * plan->sumFloats;
    memset(sums, 0, plan->sumFloats * sizeof(float));
    for (Index row = partStart(rows, part, plan->parts); row < end; row++) {
        if (c->dw)
            sumRow(plan, row, sums);
        for (Index i = row * plan->height / c->outH; plan->result && i < (row + 1) * plan->height / c->outH; i++)
            gatherRow(plan, i);
    }
}

static Index convolve(const Conv *c, char *workspace, bool backward)
{
    const Index maps = c->inMaps, taps = c->sizeH * c->sizeW, sourceW = backward ? c->outW : c->inW;
    Plan plan = {
        .conv = *c, .tapRow = staggered(maps), .sourceImage = (backward ? c->outH : c->inH) * sourceW * maps,
        .height = backward ? c->inH : c->outH, .width = backward ? c->inW : c->outW,
        .source = backward ? c->dy : c->x, .result = backward ? c->dx : c->y,
    };
    double cycles = (double)c->images * c->outH * c->outW * maps * taps / 8;
    Index threads = usefulThreads(cycles, c->threads), parts = balancedParts(cycles, taps * maps, threads);
    plan.parts = parts = c->dw ? greater(parts, roundUp(c->images * c->outH / EXACT_RUN, threads)) : parts;
    plan.conv.relu = c->relu && !backward;
    plan.sumFloats = c->dw ? (taps + 1) * plan.tapRow : 0;

    Arena arena = {workspace, 0};
    plan.filters = takeFloats(&arena, taps * plan.tapRow);
    plan.sums = takeFloats(&arena, parts * plan.sumFloats);
    plan.rows = takeAxis(&arena, backward, c->inH, c->outH, c->sizeH, c->strideH, c->padH, c->dilationH, sourceW * maps,
                         c->sizeW * plan.tapRow);
    plan.columns = takeAxis(&arena, backward, c->inW, c->outW, c->sizeW, c->strideW, c->padW, c->dilationW, maps,
                            plan.tapRow);
    if (!workspace)
        return arena.used;

    for (Index tap = 0; tap < taps; tap++)
        for (Index map = 0; map < plan.tapRow; map++)
            plan.filters[tap * plan.tapRow + map] = map < maps ? c->w[map * taps + tap] : 0;
    parallelFor(runPart, &plan, parts, threads);
    for (Index tap = 0; c->dw && tap < taps + (c->dbias != NULL); tap++)
        for (Index map = 0; map < maps; map++) {
            double total = 0;
            for (Index part = 0; part < parts; part++)
                total += plan.sums[part * plan.sumFloats + tap * plan.tapRow + map];
            float *to = tap < taps ? c->dw + map * taps + tap : c->dbias + map;
            *to = blend(*to, total, c->scale, c->momentum);
        }
    return arena.used;
}

EXPORT Index depthwiseForward(const Conv *conv, char *workspace) { return convolve(conv, workspace, false); }
EXPORT Index depthwiseBackward(const Conv *conv, char *workspace) { return convolve(conv, workspace, true); }
