/* What all convolution algorithms share: the arguments, and the fused bias, ReLU and pooling. */
#pragma once

#include "common.h"

/* Images are channels-last. No size is zero.
 *
 *   x, dx: (images, inH, inW, inMaps)       w, dw: (outMaps, inMaps / groups, sizeH, sizeW)
 *   y, dy: (images, outH, outW, outMaps)    bias, dbias: (outMaps,)
 *
 * Forward: y = conv(x, w) + bias; with `relu`, rectified; with `pool`, then max-pooled 2x2, so that y and dy
 * are (images, outH / 2, outW / 2, outMaps), and `winners`, of that shape too, gets each window's winning
 * position (0 to 3), or NO_WINNER where ReLU stops the gradient. bias may be NULL. If `packed` is not,
 * the filters are laid out there for the product, unless `isPacked` says that an earlier call did so.
 * `shortcut` is NULL or, without `pool`, an array like y that is added to it before the ReLU.
 *
 * Backward: reads dy, and `winners` if `pool`, else y if `relu`. Writes dx, and blends into dw and dbias by
 * `scale` and `momentum`. Each of the three may be NULL, but dbias comes only with dw.
 *
 * `bfloat16` lets the direct algorithm round the operands of its products. Winograd's would magnify that error. */
typedef struct {
    Index images, inMaps, inH, inW, outMaps, outH, outW;
    Index sizeH, sizeW, strideH, strideW, padH, padW, dilationH, dilationW, groups;
    Index relu, pool, staged, bfloat16, isPacked, threads;
    const float *x, *w, *bias, *shortcut, *dy;
    float *y, *dx, *dw, *dbias;
    uint8_t *winners;
    char *packed;
    float scale, momentum;
} Conv;

#define NO_WINNER 4

/* Where the channels of a convolution's output pixel lie in y, dy and winners; -1 if nowhere. */
INLINE Index resultOffset(const Conv *conv, Index image, Index row, Index column)
{
    Index height = conv->outH >> conv->pool, width = conv->outW >> conv->pool;
    row >>= conv->pool;
    column >>= conv->pool;
    return row < height && column < width ? ((image * height + row) * width + column) * conv->outMaps : -1;
}

typedef uint8_t ByteVec __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint16_t ShortVec __attribute__((vector_size(2 * LANES)));

/* Through 16 bits, since GCC converts lane by lane when the width changes fourfold. */
INLINE void storeWinners(uint8_t *to, IntVec winners, Index count)
{
    ByteVec bytes = __builtin_convertvector(__builtin_convertvector(winners, ShortVec), ByteVec);
    memcpy(to, &bytes, lesser(count, LANES));
}

INLINE IntVec loadWinners(const uint8_t *from, Index count)
{
    ByteVec bytes = {0};
    memcpy(&bytes, from, lesser(count, LANES));
    return __builtin_convertvector(__builtin_convertvector(bytes, ShortVec), IntVec);
}

INLINE Vec loadBias(const Conv *conv, Index map, Index count)
{
    return conv->bias ? load(conv->bias + map, count) : (Vec){0};
}

/* Stores up to a vector of channels of one pixel, where there is no pooling. */
INLINE void storeResult(const Conv *conv, Index offset, Vec sum, Index count)
{
    if (conv->shortcut)
        sum += load(conv->shortcut + offset, count);
    store(conv->y + offset, conv->relu ? rectify(sum) : sum, count);
}

/* Stores up to a vector of channels of one pooling window, whose values come in row-major order. */
INLINE void storePooled(const Conv *conv, Index offset, const Vec window[4], Index count)
{
    Vec best = window[0];
    IntVec winners = {0};
    UNROLL for (int position = 1; position < 4; position++) {
        IntVec better = beats(window[position], best);
        best = choose(better, window[position], best);
        winners = chooseInt(better, splatInt(position), winners);
    }
    if (conv->relu) {
        winners = chooseInt(best > 0.0f, winners, splatInt(NO_WINNER));
        best = rectify(best);
    }
    store(conv->y + offset, best, count);
    storeWinners(conv->winners + offset, winners, count);
}

/* The gradient of the convolution proper: dy taken back through the pooling and the ReLU.
 * `position` is the pixel's place in its pooling window. */
INLINE Vec loadGradient(const Conv *conv, Index offset, int position, Index count)
{
    Vec gradient = load(conv->dy + offset, count);
    if (conv->pool)
        return keepWhere(loadWinners(conv->winners + offset, count) == position, gradient);
    return conv->relu ? keepWhere(load(conv->y + offset, count) > 0.0f, gradient) : gradient;
}

/* sums: (parts, stride), added in order. */
INLINE void blendBiasGradient(const Conv *conv, const double *sums, Index parts, Index stride)
{
    for (Index map = 0; conv->dbias && map < conv->outMaps; map++) {
        double total = 0;
        for (Index part = 0; part < parts; part++)
            total += sums[part * stride + map];
        conv->dbias[map] = blend(conv->dbias[map], total, conv->scale, conv->momentum);
    }
}

/* Each part sums its share of dw as floats, which would drift over very many pixels. */
INLINE Index enoughParts(const Conv *conv, Index parts, Index threads)
{
    const Index mostPixels = 1 << 18, fewest = conv->images * conv->outH * conv->outW / mostPixels;
    return conv->dw && parts < fewest ? roundUp(fewest, threads) : parts;
}
