/* A tile is transformed by columns, then by rows, one vector of maps at a time. Each transform touches
 * dozens of streams, more than the hardware follows, so it prefetches what the next tile will need. */
#include "transpose.h"
#include "winograd.h"
#include "winograd_transforms.h"

#define BLOCK_TAPS 144 /* Filters are transposed several rows at a time, which fills whole vectors and cache lines. */
#define MOST_TILE 4

typedef void (*Transform)(Vec *, int);

typedef struct {
    Index image, top, left;
} Corner;

INLINE Index tileStart(Index index, Index side, Index dilation)
{
    return dilation == 1 ? index * side : index / dilation * side * dilation + index % dilation;
}

static Corner cornerOf(const Conv *conv, Index tile)
{
    Index across = tilesAcross(conv), perImage = tilesPerImage(conv), side = tileFor(conv->sizeH);
    Index top = tileStart(tile % perImage / across, side, conv->dilationH);
    return (Corner){tile / perImage, top, tileStart(tile % across, side, conv->dilationW)};
}

/* Moves on to that tile, which is the next one, and along a row does it without dividing. */
INLINE void stepCorner(const Conv *conv, Corner *corner, Index tile)
{
    corner->left += tileFor(conv->sizeW);
    if (corner->left >= conv->outW || conv->dilationW > 1)
        *corner = cornerOf(conv, tile);
}

/* The pixels of x or dx under a tile, with `outside` for those in the padding. */
static void locatePatch(const Conv *conv, Corner corner, const float *images, const float *outside,
                        const float *pixels[POINTS])
{
    const Index top = corner.top - conv->padH, left = corner.left - conv->padW, maps = conv->inMaps;
    const Index height = conv->inH, width = conv->inW, down = conv->dilationH, right = conv->dilationW;
    for (int i = 0; i < PATCH; i++) {
        Index row = top + i * down, start = ((corner.image * height + row) * width + left) * maps;
        uint64_t inside = (uint64_t)row < (uint64_t)height ? width : 0;
        UNROLL for (int j = 0; j < PATCH; j++)
            pixels[i * PATCH + j] = (uint64_t)(left + j * right) < inside ? images + (start + j * right * maps)
                : outside;
    }
}

/* The offsets of a tile's pixels in y or dy; with pooling, of its 2x2 windows. */
INLINE void locateResults(const Conv *conv, Corner corner, Index offsets[MOST_TILE][MOST_TILE])
{
    for (int i = 0; i < tileFor(conv->sizeH) >> conv->pool; i++)
        for (int j = 0; j < tileFor(conv->sizeW) >> conv->pool; j++)
            offsets[i][j] = resultOffset(conv, corner.image, corner.top + (i << conv->pool) * conv->dilationH,
                                         corner.left + (j << conv->pool) * conv->dilationW);
}

/* The second half of a transform into the planes. */
INLINE void transformRowsToPoints(Transform transform, int size, Vec half[PATCH][PATCH], int length, float *to,
                                  Index pointFloats)
{
    for (int i = 0; i < PATCH; i++) {
        Vec line[PATCH];
        UNROLL for (int j = 0; j < length; j++)
            line[j] = half[i][j];
        transform(line, size);
        UNROLL for (int j = 0; j < PATCH; j++, to += pointFloats) {
            store(to, line[j], LANES);
            prefetchL2(to, PANEL);
        }
    }
}

/* The first half of a transform out of the planes. */
INLINE void transformColumnsOfPoints(Transform transform, int size, const float *from, Index pointFloats, int length,
                                     Vec half[PATCH][PATCH])
{
    for (int j = 0; j < PATCH; j++) {
        Vec line[PATCH];
        UNROLL for (int i = 0; i < PATCH; i++) {
            line[i] = load(from + (i * PATCH + j) * pointFloats, LANES);
            prefetchL2(from, (i * PATCH + j) * pointFloats + PANEL);
        }
        transform(line, size);
        UNROLL for (int i = 0; i < length; i++)
            half[i][j] = line[i];
    }
}

INLINE void gatherInputVector(const float *const pixels[POINTS], Index nextTile, Index map, Index count, float *to,
                              Index pointFloats)
{
    Vec half[PATCH][PATCH];
    for (int j = 0; j < PATCH; j++) {
        Vec line[PATCH];
        UNROLL for (int i = 0; i < PATCH; i++) {
            line[i] = load(pixels[i * PATCH + j] + map, count);
            if (j >= PATCH - MOST_TILE)
                prefetchL2(pixels[i * PATCH + j], map + nextTile);
        }
        transformInput(line, 0);
        UNROLL for (int i = 0; i < PATCH; i++)
            half[i][j] = line[i];
    }
    transformRowsToPoints(transformInput, 0, half, PATCH, to, pointFloats);
}

void gatherInput(const Conv *conv, const Planes *planes, Tiles tiles, const float *zeros)
{
    const Index maps = conv->inMaps, pointFloats = planes->pointFloats;
    Corner corner = cornerOf(conv, tiles.first);
    for (Index tile = tiles.first; tile < tiles.end; stepCorner(conv, &corner, ++tile)) {
        const float *pixels[POINTS];
        locatePatch(conv, corner, conv->x, zeros, pixels);
        FOR_VECTORS(map, count, 0, maps,
            gatherInputVector(pixels, MOST_TILE * maps, map, count, planeAt(planes, tile - tiles.origin, map),
                              pointFloats));
    }
}

INLINE void scatterOutputVector(const Conv *conv, int size, Index offsets[MOST_TILE][MOST_TILE], Index map, Index count,
                                const float *from, Index pointFloats)
{
    Vec y[PATCH][PATCH], bias = loadBias(conv, map, count);
    transformColumnsOfPoints(transformOutput, size, from, pointFloats, tileFor(size), y);
    for (int i = 0; i < tileFor(size); i++) {
        Vec line[PATCH];
        UNROLL for (int j = 0; j < PATCH; j++)
            line[j] = y[i][j];
        transformOutput(line, size);
        UNROLL for (int j = 0; j < tileFor(size); j++) {
            line[j] += bias;
            if (conv->pool) {
                y[i][j] = line[j];
            } else if (offsets[i][j] >= 0) {
                storeResult(conv, offsets[i][j] + map, line[j], count);
                prefetchL2(conv->y, offsets[i][j] + map + MOST_TILE * conv->outMaps);
                if (conv->shortcut)
                    prefetchL2(conv->shortcut, offsets[i][j] + map + MOST_TILE * conv->outMaps);
            }
        }
    }
    for (int i = 0; conv->pool && i < tileFor(size) / 2; i++)
        for (int j = 0; j < tileFor(size) / 2; j++) {
            Vec window[4] = {y[2 * i][2 * j], y[2 * i][2 * j + 1], y[2 * i + 1][2 * j], y[2 * i + 1][2 * j + 1]};
            if (offsets[i][j] >= 0)
                storePooled(conv, offsets[i][j] + map, window, count);
        }
}

INLINE void scatterOutputTiles(const Conv *conv, int size, const Planes *planes, Tiles tiles)
{
    const Index pointFloats = planes->pointFloats;
    Corner corner = cornerOf(conv, tiles.first);
    for (Index tile = tiles.first; tile < tiles.end; stepCorner(conv, &corner, ++tile)) {
        Index offsets[MOST_TILE][MOST_TILE];
        locateResults(conv, corner, offsets);
        FOR_VECTORS(map, count, 0, conv->outMaps,
            scatterOutputVector(conv, size, offsets, map, count, planeAt(planes, tile - tiles.origin, map),
                                pointFloats));
    }
}

void scatterOutput(const Conv *shared, const Planes *planes, Tiles tiles)
{
    const Conv conv = *shared; /* A local copy cannot alias the stores, so its fields stay in registers. */
    conv.sizeH == 3 ? scatterOutputTiles(&conv, 3, planes, tiles) : scatterOutputTiles(&conv, 5, planes, tiles);
}

INLINE void gatherGradientVector(const Conv *conv, int size, Index offsets[MOST_TILE][MOST_TILE], Index map,
                                 Index count, float *to, Index pointFloats, double *biasSums)
{
    Vec half[PATCH][PATCH], sum = {0};
    for (int j = 0; j < tileFor(size); j++) {
        Vec line[PATCH];
        UNROLL for (int i = 0; i < tileFor(size); i++) {
            Index offset = conv->pool ? offsets[i / 2][j / 2] : offsets[i][j];
            Index next = offset + map + (MOST_TILE >> conv->pool) * conv->outMaps;
            prefetchL2(conv->dy, next);
            if (conv->pool)
                prefetchL2(conv->winners, next / 4);
            else if (conv->relu)
                prefetchL2(conv->y, next);
            line[i] = offset < 0 ? (Vec){0} : loadGradient(conv, offset + map, i % 2 * 2 + j % 2, count);
        }
        sum += size == 5 ? line[0] + line[1] : (line[0] + line[1]) + (line[2] + line[3]);
        transformOutputAdjoint(line, size);
        UNROLL for (int i = 0; i < PATCH; i++)
            half[i][j] = line[i];
    }
    addToDoubles(biasSums + map, sum);
    transformRowsToPoints(transformOutputAdjoint, size, half, tileFor(size), to, pointFloats);
}

INLINE void gatherGradientTiles(const Conv *conv, int size, const Planes *planes, Tiles tiles, double *biasSums)
{
    const Index pointFloats = planes->pointFloats;
    Corner corner = cornerOf(conv, tiles.first);
    for (Index tile = tiles.first; tile < tiles.end; stepCorner(conv, &corner, ++tile)) {
        Index offsets[MOST_TILE][MOST_TILE];
        locateResults(conv, corner, offsets);
        FOR_VECTORS(map, count, 0, conv->outMaps,
            gatherGradientVector(conv, size, offsets, map, count, planeAt(planes, tile - tiles.origin, map),
                                 pointFloats, biasSums));
    }
}

void gatherOutputGradient(const Conv *shared, const Planes *planes, Tiles tiles, double *biasSums)
{
    const Conv conv = *shared;
    if (conv.sizeH == 3)
        gatherGradientTiles(&conv, 3, planes, tiles, biasSums);
    else
        gatherGradientTiles(&conv, 5, planes, tiles, biasSums);
}

INLINE void scatterGradientVector(const float *const pixels[POINTS], const float *const earlier[POINTS],
                                  Index nextTile, Index map, Index count, const float *from, Index pointFloats)
{
    Vec half[PATCH][PATCH];
    transformColumnsOfPoints(transformInputAdjoint, 0, from, pointFloats, PATCH, half);
    for (int i = 0; i < PATCH; i++) {
        Vec line[PATCH];
        UNROLL for (int j = 0; j < PATCH; j++)
            line[j] = half[i][j];
        transformInputAdjoint(line, 0);
        UNROLL for (int j = PATCH - MOST_TILE; j < PATCH; j++)
            prefetchL2(pixels[i * PATCH + j], map + nextTile);
        UNROLL for (int j = 0; j < PATCH; j++)
            store((float *)pixels[i * PATCH + j] + map, line[j] + load(earlier[i * PATCH + j] + map, count), count);
    }
}

void scatterInputGradient(const Conv *conv, const Planes *planes, Tiles tiles, Index firstMap, Index endMap,
                          const float *zeros, float *sink)
{
    const Index pointFloats = planes->pointFloats;
    Corner corner = cornerOf(conv, tiles.first);
    for (Index tile = tiles.first; tile < tiles.end; stepCorner(conv, &corner, ++tile)) {
        const float *pixels[POINTS], *earlier[POINTS];
        locatePatch(conv, corner, conv->dx, sink, pixels);
        for (int i = 0; i < PATCH; i++)
            UNROLL for (int j = 0; j < PATCH; j++) {
                bool reached = (i < conv->sizeH - 1 && corner.top >= conv->dilationH)
                    || (j < conv->sizeH - 1 && corner.left >= conv->dilationW);
                earlier[i * PATCH + j] = reached ? pixels[i * PATCH + j] : zeros;
            }
        FOR_VECTORS(map, count, firstMap, endMap,
            scatterGradientVector(pixels, earlier, MOST_TILE * conv->inMaps, map, count,
                                  planeAt(planes, tile - tiles.origin, map), pointFloats));
    }
}

/* Asks for one row's share of the `lanes` runs of filters, each `run` floats long, that begin at `filters`. */
INLINE void needFilters(const float *filters, Index laneStep, Index lanes, Index run, Index row, Index rows)
{
    for (Index lane = partStart(lanes, row, rows); lane < partStart(lanes, row + 1, rows); lane++)
        for (Index at = 0; at < run; at += LINE_FLOATS)
            prefetchL2(filters, lane * laneStep + at);
}

INLINE void gatherFilterRow(int size, float taps[][PANEL], Index lanes, float *to, Index pointFloats)
{
    for (Index lane = 0; lane < lanes; lane += LANES) {
        Vec half[PATCH][PATCH];
        for (int j = 0; j < size; j++) {
            Vec line[PATCH];
            UNROLL for (int i = 0; i < size; i++)
                line[i] = load(taps[i * size + j] + lane, LANES);
            transformFilter(line, size);
            UNROLL for (int i = 0; i < PATCH; i++)
                half[i][j] = line[i];
        }
        transformRowsToPoints(transformFilter, size, half, size, to + lane, pointFloats);
    }
}

INLINE void gatherFilterPanel(const Conv *conv, int size, const Planes *planes, Index panel, bool transposed)
{
    const Index count = size * size, rows = transposed ? conv->outMaps : conv->inMaps;
    Index rowStep = transposed ? conv->inMaps * count : count, laneStep = transposed ? count : conv->inMaps * count;
    Index first = panel * PANEL, lanes = lesser(PANEL, planes->channels - first);
    const Index block = transposed ? 1 : BLOCK_TAPS / count;
    _Alignas(CACHE_LINE) float taps[BLOCK_TAPS][PANEL];
    if (lanes % LANES)
        memset(taps, 0, sizeof taps);

    for (Index top = 0; top < rows; top += block) {
        const float *filters = conv->w + first * laneStep + top * rowStep;
        Index height = lesser(block, rows - top);
        transposeBlock(taps[0], PANEL, filters, laneStep, lanes, height * count);
        for (Index row = 0; row < height; row++) {
            if (transposed)
                needFilters(shifted(filters, 2 * rowStep), 0, 1, lanes * count, 0, 1);
            else
                needFilters(shifted(filters, block * count), laneStep, lanes, block * count, row, block);
            gatherFilterRow(size, taps + row * count, lanes, planeAt(planes, top + row, first), planes->pointFloats);
        }
    }
}

void gatherFilters(const Conv *conv, const Planes *planes, Index panel, bool transposed)
{
    if (conv->sizeH == 3)
        gatherFilterPanel(conv, 3, planes, panel, transposed);
    else
        gatherFilterPanel(conv, 5, planes, panel, transposed);
}

INLINE void scatterFilterRow(int size, const Planes *planes, const float *from, Index parts, Index lanes,
                             float taps[][PANEL])
{
    for (Index lane = 0; lane < lanes; lane += LANES)
        for (Index part = 0; part < parts; part++) {
            Vec half[PATCH][PATCH];
            transformColumnsOfPoints(transformFilterAdjoint, size, from + lane + part * planes->setFloats,
                                     planes->pointFloats, size, half);
            UNROLL for (int i = 0; i < size; i++) {
                transformFilterAdjoint(half[i], size);
                UNROLL for (int j = 0; j < size; j++) {
                    float *tap = taps[i * size + j] + lane;
                    store(tap, part ? load(tap, LANES) + half[i][j] : half[i][j], LANES);
                }
            }
        }
}

INLINE void scatterFilterPanel(const Conv *conv, int size, const Planes *shared, Index panel, Index parts)
{
    const Planes planes = *shared;
    const Index count = size * size, block = BLOCK_TAPS / count, laneStep = conv->inMaps * count;
    Index first = panel * PANEL, lanes = lesser(PANEL, planes.channels - first);
    _Alignas(CACHE_LINE) float taps[BLOCK_TAPS][PANEL];

    for (Index top = 0; top < conv->inMaps; top += block) {
        float *filters = conv->dw + first * laneStep + top * count;
        Index height = lesser(block, conv->inMaps - top);
        for (Index row = 0; row < height; row++) {
            needFilters(filters, laneStep, lanes, height * count, row, height);
            scatterFilterRow(size, &planes, planeAt(&planes, top + row, first), parts, lanes, taps + row * count);
        }
        blendTransposed(filters, laneStep, taps[0], PANEL, height * count, lanes, conv->scale, conv->momentum);
    }
}

void scatterFilterGradient(const Conv *conv, const Planes *planes, Index panel, Index parts)
{
    if (conv->sizeH == 3)
        scatterFilterPanel(conv, 3, planes, panel, parts);
    else
        scatterFilterPanel(conv, 5, planes, panel, parts);
}
