/* Convolution as an implicit matrix product, for any geometry: what its three passes share.
 *
 * No im2col buffer is built. A window of x is a pixel's offset plus a table of offsets within the window,
 * which multiply() follows. Its order is taps first, then the maps of a group. */
#pragma once

#include "conv.h"
#include "product.h"
#include "threads.h"

#define BLOCK_PIXELS 240

INLINE Index tapsOf(const Conv *conv) { return conv->sizeH * conv->sizeW; }
INLINE Index groupInMaps(const Conv *conv) { return conv->inMaps / conv->groups; }
INLINE Index groupOutMaps(const Conv *conv) { return conv->outMaps / conv->groups; }
INLINE Index windowSize(const Conv *conv) { return tapsOf(conv) * groupInMaps(conv); }
INLINE Index paddedH(const Conv *conv) { return conv->inH + 2 * conv->padH; }
INLINE Index paddedW(const Conv *conv) { return conv->inW + 2 * conv->padW; }

/* Where a tap lies from its window's corner, in a padded image. */
INLINE Index tapOffset(const Conv *conv, Index tap)
{
    Index row = tap / conv->sizeW * conv->dilationH, column = tap % conv->sizeW * conv->dilationW;
    return (row * paddedW(conv) + column) * conv->inMaps;
}

/* Where the window of an output pixel starts, in padded images of `height` rows. */
INLINE Index windowOffset(const Conv *conv, Index height, Index image, Index row, Index column)
{
    return ((image * height + row * conv->strideH) * paddedW(conv) + column * conv->strideW) * conv->inMaps;
}

/* Walks images of height x width pixels in row-major order, without a division for each pixel. */
typedef struct {
    Index image, row, column, height, width;
} Cursor;

INLINE Cursor cursorAt(Index pixel, Index height, Index width)
{
    return (Cursor){pixel / (height * width), pixel / width % height, pixel % width, height, width};
}

INLINE void advance(Cursor *at)
{
    if (++at->column < at->width)
        return;
    at->column = 0;
    if (++at->row < at->height)
        return;
    at->row = 0;
    at->image++;
}

/* Output maps [first, end): whole groups, or whole panels of one group. */
typedef struct {
    Index first, end;
} Slice;

/* Cuts the output maps into slices of about `most`, which is a multiple of PANEL. */
Index sliceCount(const Conv *conv, Index most);
Slice sliceAt(const Conv *conv, Index most, Index index);

/* The end of the maps from `map` on that share its group and the slice. */
INLINE Index groupEnd(const Conv *conv, Slice slice, Index map)
{
    return lesser(slice.end, (map / groupOutMaps(conv) + 1) * groupOutMaps(conv));
}

/* Filters or their gradient as panels of (windowSize, maps), each group starting a new panel. */
typedef struct {
    float *data;
    Index width, panelFloats, groupFloats, floats;
} Packed;

Packed takePacked(const Conv *conv, Arena *arena, Index sets);

INLINE Index packedOffset(const Conv *conv, const Packed *packed, Index map)
{
    Index inGroup = map % groupOutMaps(conv);
    return map / groupOutMaps(conv) * packed->groupFloats + inGroup / PANEL * packed->panelFloats + inGroup % PANEL;
}

/* Moving filters to or from their panels is shared out by panels, and with few of those by input maps too. */
typedef struct {
    Slice slice;
    Index firstIn, ins;
} FilterPart;

Index filterPartCount(const Conv *conv);
FilterPart filterPartAt(const Conv *conv, Index index);

void packFilters(const Conv *conv, const Packed *packed);

/* The table of offsets within a window. */
Index *takeWindow(const Conv *conv, Arena *arena);

/* Room for padInput(), if there is padding. */
float *takePadded(const Conv *conv, Arena *arena);

/* Returns x with its zero padding: x itself, or a copy made in `room`. */
const float *padInput(const Conv *conv, float *room);

/* to[map - slice.first] = the gradient of the convolution proper at one pixel, padded to whole vectors. */
INLINE void copyGradient(const Conv *conv, Index image, Index row, Index column, Slice slice, float *to)
{
    Index offset = resultOffset(conv, image, row, column);
    int position = (row & 1) * 2 + (column & 1);
    FOR_VECTORS(map, count, slice.first, slice.end, {
        Vec gradient = offset < 0 ? (Vec){0} : loadGradient(conv, offset + map, position, count);
        store(to + map - slice.first, gradient, LANES);
    });
}

INLINE double directCycles(const Conv *conv)
{
    return (double)conv->images * conv->outH * conv->outW * conv->outMaps * (windowSize(conv) + 16) / (2 * LANES);
}

INLINE Index directThreads(const Conv *conv) { return usefulThreads(directCycles(conv), conv->threads); }

INLINE float *takeRooms(const Conv *conv, Arena *arena, Index threads)
{
    const double multiplyAdds = (double)conv->images * conv->outH * conv->outW * conv->outMaps * windowSize(conv);
    return maySkip(multiplyAdds, conv->bfloat16) ? takeFloats(arena, threads * apart(SKIPPING_FLOATS)) : NULL;
}

/* Each pixel of y then depends on that of x alone, and the two gradients can share one pass over dy. */
INLINE bool isPointwise(const Conv *conv)
{
    bool unpadded = !conv->padH && !conv->padW && conv->strideH * conv->strideW == 1;
    return tapsOf(conv) == 1 && unpadded && conv->groups == 1 && !conv->pool;
}

EXPORT Index directForward(const Conv *conv, char *workspace);
Index directInputGradient(const Conv *conv, char *workspace);
Index gatheredInputGradient(const Conv *conv, char *workspace, Index (*forward)(const Conv *, char *));
bool suitsGathering(const Conv *conv);

/* It also writes dx, if `sharesPass`. */
Index directFilterGradient(const Conv *conv, char *workspace);
bool sharesPass(const Conv *conv);
bool isOneSlice(const Conv *conv);
