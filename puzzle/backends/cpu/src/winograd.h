/* Winograd's F(4x4, 3x3) and F(2x2, 5x5): moving images and filters to and from the transformed domain. */
#pragma once

#include "conv.h"
#include "product.h"

#define PATCH 6
#define POINTS (PATCH * PATCH)

/* A (rows, channels) matrix for each of the 36 points, stored as panels so that multiply() reads it in
 * place as either operand. A row is a tile of an image or, for filters, a channel of the other side. */
typedef struct {
    float *data;
    Index channels, width, panelFloats, pointFloats, setFloats;
} Planes;

INLINE float *planeAt(const Planes *planes, Index row, Index channel)
{
    return planes->data + channel / PANEL * planes->panelFloats + row * planes->width + channel % PANEL;
}

/* Tiles are numbered by image, then row, then column. Tile t is row t - origin of the planes. */
typedef struct {
    Index origin, first, end;
} Tiles;

INLINE int tileFor(Index filterSize) { return PATCH + 1 - filterSize; }

/* With a dilation, that many tiles interleave along an axis. */
INLINE Index tilesAlong(Index outputs, Index size, Index dilation)
{
    return ceilDiv(outputs, tileFor(size) * dilation) * dilation;
}

INLINE Index tilesAcross(const Conv *conv) { return tilesAlong(conv->outW, conv->sizeW, conv->dilationW); }
INLINE Index tilesDown(const Conv *conv) { return tilesAlong(conv->outH, conv->sizeH, conv->dilationH); }
INLINE Index tilesPerImage(const Conv *conv) { return tilesDown(conv) * tilesAcross(conv); }

/* `zeros` holds inMaps zeros, which stand for the padding. */
void gatherInput(const Conv *conv, const Planes *planes, Tiles tiles, const float *zeros);

/* Writes y. */
void scatterOutput(const Conv *conv, const Planes *planes, Tiles tiles);

/* Also adds each map's gradient to biasSums, which is padded to whole vectors. */
void gatherOutputGradient(const Conv *conv, const Planes *planes, Tiles tiles, double *biasSums);

/* Writes maps [firstMap, endMap) of dx. Patches overlap: the first to reach a pixel sets it and later ones
 * add, so the tiles of an image must come in order. `sink` takes inMaps floats that fall in the padding. */
void scatterInputGradient(const Conv *conv, const Planes *planes, Tiles tiles, Index firstMap, Index endMap,
                          const float *zeros, float *sink);

/* One panel of the filters, with rows for input maps; or, if `transposed`, for output maps. */
void gatherFilters(const Conv *conv, const Planes *planes, Index panel, bool transposed);

/* Adds one panel of `parts` consecutive sets of planes, in order, and blends it into dw. */
void scatterFilterGradient(const Conv *conv, const Planes *planes, Index panel, Index parts);
