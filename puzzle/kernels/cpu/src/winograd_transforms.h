/* The transforms of Winograd's F(4, 3) along one axis, and their adjoints.
 *
 * Four outputs of a three-tap filter take six products: y = At ((G w) * (Bt x)). The polynomials are
 * evaluated at 0, +-NEAR, +-FAR and infinity. These points lie closer to the unit circle than the
 * textbook's 1 and 2, which keeps the rounding error lower at the same cost.
 *
 * Each function reads v[0], v[1], ... and writes v[0], v[1], ... */
#pragma once

#include "common.h"

#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

/* The Lagrange denominators, inverted. The filter carries them, as it is transformed least often. */
#define ZERO_WEIGHT (1 / (NEAR2 * FAR2))
#define NEAR_WEIGHT (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define FAR_WEIGHT (1 / (2 * FAR2 * (FAR2 - NEAR2)))

/* Bt: 6 -> 6 */
INLINE void transformInput(Vec v[6])
{
    Vec x0 = v[0], x1 = v[1], x2 = v[2], x3 = v[3], x4 = v[4], x5 = v[5];
    Vec nearEven = x4 - FAR2 * x2, nearOdd = x3 - FAR2 * x1;
    Vec farEven = x4 - NEAR2 * x2, farOdd = x3 - NEAR2 * x1;
    v[0] = x4 - (NEAR2 + FAR2) * x2 + NEAR2 * FAR2 * x0;
    v[1] = nearEven + NEAR * nearOdd;
    v[2] = nearEven - NEAR * nearOdd;
    v[3] = farEven + FAR * farOdd;
    v[4] = farEven - FAR * farOdd;
    v[5] = x5 - (NEAR2 + FAR2) * x3 + NEAR2 * FAR2 * x1;
}

/* B: 6 -> 6 */
INLINE void transformInputAdjoint(Vec v[6])
{
    Vec first = v[0], last = v[5];
    Vec nearEven = v[1] + v[2], nearOdd = NEAR * (v[1] - v[2]);
    Vec farEven = v[3] + v[4], farOdd = FAR * (v[3] - v[4]);
    v[0] = NEAR2 * FAR2 * first;
    v[1] = NEAR2 * FAR2 * last - FAR2 * nearOdd - NEAR2 * farOdd;
    v[2] = -(NEAR2 + FAR2) * first - FAR2 * nearEven - NEAR2 * farEven;
    v[3] = nearOdd + farOdd - (NEAR2 + FAR2) * last;
    v[4] = first + nearEven + farEven;
    v[5] = last;
}

/* At: 6 -> 4 */
INLINE void transformOutput(Vec v[6])
{
    Vec nearEven = v[1] + v[2], nearOdd = v[1] - v[2];
    Vec farEven = v[3] + v[4], farOdd = v[3] - v[4];
    v[0] = v[0] + nearEven + farEven;
    v[1] = NEAR * nearOdd + FAR * farOdd;
    v[2] = NEAR2 * nearEven + FAR2 * farEven;
    v[3] = v[5] + NEAR2 * NEAR * nearOdd + FAR2 * FAR * farOdd;
}

/* A: 4 -> 6 */
INLINE void transformOutputAdjoint(Vec v[6])
{
    Vec y0 = v[0], y1 = v[1], y2 = v[2], y3 = v[3];
    Vec nearEven = y0 + NEAR2 * y2, nearOdd = y1 + NEAR2 * y3;
    Vec farEven = y0 + FAR2 * y2, farOdd = y1 + FAR2 * y3;
    v[0] = y0;
    v[1] = nearEven + NEAR * nearOdd;
    v[2] = nearEven - NEAR * nearOdd;
    v[3] = farEven + FAR * farOdd;
    v[4] = farEven - FAR * farOdd;
    v[5] = y3;
}

/* G: 3 -> 6 */
INLINE void transformFilter(Vec v[6])
{
    Vec w0 = v[0], w1 = v[1], w2 = v[2];
    Vec nearEven = NEAR_WEIGHT * (w0 + NEAR2 * w2), farEven = FAR_WEIGHT * (w0 + FAR2 * w2);
    v[0] = ZERO_WEIGHT * w0;
    v[1] = nearEven + NEAR_WEIGHT * NEAR * w1;
    v[2] = nearEven - NEAR_WEIGHT * NEAR * w1;
    v[3] = farEven + FAR_WEIGHT * FAR * w1;
    v[4] = farEven - FAR_WEIGHT * FAR * w1;
    v[5] = w2;
}

/* Gt: 6 -> 3 */
INLINE void transformFilterAdjoint(Vec v[6])
{
    Vec nearEven = NEAR_WEIGHT * (v[1] + v[2]), nearOdd = v[1] - v[2];
    Vec farEven = FAR_WEIGHT * (v[3] + v[4]), farOdd = v[3] - v[4];
    Vec last = v[5];
    v[0] = ZERO_WEIGHT * v[0] + nearEven + farEven;
    v[1] = NEAR_WEIGHT * NEAR * nearOdd + FAR_WEIGHT * FAR * farOdd;
    v[2] = last + NEAR2 * nearEven + FAR2 * farEven;
}
