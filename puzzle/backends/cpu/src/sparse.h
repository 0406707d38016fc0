/* The backward pass of a convolution with fused pooling, where at least three gradients in four are zero.
 *
 * Only the winners are visited. That rules out vectors along the output maps, since each map has its own
 * winner, so vectors lie along the rows of the window instead, which are contiguous in a channels-last image. */
#pragma once

#include "direct.h"

/* Vectors summed at once: enough to hide the latency of a multiply-add, with a register to address each. */
#define CHUNK 8
#define CHUNK_FLOATS (CHUNK * LANES)
#define MOST_SPARSE_FILTER_FLOATS (256 * 1024)

/* A gradient that is not zero, and the place of what it multiplies. */
typedef struct {
    int32_t offset;
    float gradient;
} Term;

INLINE Index windowRowFloats(const Conv *conv) { return conv->sizeW * conv->inMaps; }
INLINE Index windowRowVectors(const Conv *conv) { return ceilDiv(windowRowFloats(conv), LANES); }
INLINE Index windowChunks(const Conv *conv) { return ceilDiv(conv->sizeH * windowRowVectors(conv), CHUNK); }

INLINE bool suitsSparse(const Conv *conv)
{
    return conv->pool && conv->groups == 1 && conv->dilationW == 1 && windowRowFloats(conv) >= LANES &&
           conv->outMaps * windowSize(conv) <= MOST_SPARSE_FILTER_FLOATS &&
           conv->images * paddedH(conv) * paddedW(conv) * conv->inMaps <= INT32_MAX;
}

/* A window as whole chunks of vectors. So that none reads past the window, the last vector of a row steps
 * back to end with it, and vectors that only fill up the last chunk repeat the first. */
typedef struct {
    Index *vectorOffsets; /* For each vector, from the window's corner in a padded image. */
    Index *filterPlaces;  /* For each weight of one filter, its place in a (chunks, outMaps, CHUNK_FLOATS) array. */
} WindowVectors;

WindowVectors takeWindowVectors(const Conv *conv, Arena *arena);

/* sums[v] += the sum over the terms of gradient * the vector at bases[v] + offset. */
INLINE void addTerms(Vec sums[CHUNK], const float *const bases[CHUNK], const Term *term, const Term *end)
{
    for (; term != end; term++) {
        Vec gradient = splat(term->gradient);
        UNROLL for (int v = 0; v < CHUNK; v++)
            sums[v] += gradient * load(bases[v] + term->offset, LANES);
    }
}

/* Packs the filters as (chunks, outMaps, CHUNK_FLOATS), with zeros in the lanes that repeat others. */
void packSparseFilters(const Conv *conv, const WindowVectors *vectors, float *packed);

/* Lists the terms of one output pixel at `terms`, which has room for outMaps, and returns their end. */
Term *listPixelTerms(const Conv *conv, Index image, Index row, Index column, Term *terms);

/* Adds each pixel's terms, which are [starts[i], starts[i + 1]), to its window at canvas + corners[i]. */
void addSparseWindows(const Conv *conv, const WindowVectors *vectors, const float *packed, Term *const *starts,
                      const Index *corners, Index pixels, float *canvas);

Index sparseFilterGradient(const Conv *conv, char *workspace);
