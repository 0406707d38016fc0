/* One number from a run of floats. */
#pragma once

#include "common.h"

#define EXACT_FLOATS (64 * LANES) /* A long sum of floats drifts, so runs of this length are added up as doubles. */

/* The sum of a * b, or of a alone if b is NULL. */
INLINE float sumOfProducts(const float *a, const float *b, Index length)
{
    double sum = 0;
    for (Index first = 0; first < length; first += EXACT_FLOATS) {
        Vec sums = {0};
        FOR_VECTORS(i, count, first, lesser(first + EXACT_FLOATS, length),
                    sums += b ? load(a + i, count) * load(b + i, count) : load(a + i, count));
        sum += sumOfLanes(sums);
    }
    return sum;
}

/* The largest of sign * x, or NaN if there is one. length > 0. */
INLINE float largestOf(const float *x, Index length, float sign)
{
    Vec peaks = splat(sign * x[0]);
    IntVec areNaN = {0};
    FOR_VECTORS(i, count, 0, length, {
        const Vec values = count < LANES ? choose(firstLanes(count), sign * load(x + i, count), peaks)
                                         : sign * load(x + i, count);
        peaks = choose(values > peaks, values, peaks);
        areNaN |= values != values;
    });
    float lanes[LANES];
    store(lanes, peaks, LANES);
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int lane = 0; lane < half; lane++)
            lanes[lane] = lanes[lane + half] > lanes[lane] ? lanes[lane + half] : lanes[lane];
    return laneBits(areNaN) ? __builtin_nanf("") : lanes[0];
}
