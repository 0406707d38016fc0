/* The transforms of Winograd's F(4, 3) and F(2, 5) along one axis, and their adjoints.
 *
 * Four outputs of a three-tap filter, or two of a five-tap one, take six products: y = At ((G w) * (Bt x)). The
 * polynomials are evaluated at 0, +-NEAR, +-FAR and infinity. These points lie closer to the unit circle than the
 * textbook's 1 and 2, which keeps the rounding error lower at the same cost.
 *
 * Each function reads v[0], v[1], ... and writes v[0], v[1], ... `size` is the filter's, and a constant. */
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
INLINE void transformInput(Vec v[6], int size)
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
INLINE void transformInputAdjoint(Vec v[6], int size)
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

/* At: 6 -> 4 or 2 */
INLINE void transformOutput(Vec v[6], int size)
{
    Vec nearEven = v[1] + v[2], nearOdd = v[1] - v[2];
    Vec farEven = v[3] + v[4], farOdd = v[3] - v[4];
    v[0] = v[0] + nearEven + farEven;
    v[1] = size == 5 ? v[5] + NEAR * nearOdd + FAR * farOdd : NEAR * nearOdd + FAR * farOdd;
    v[2] = NEAR2 * nearEven + FAR2 * farEven;
    v[3] = v[5] + NEAR2 * NEAR * nearOdd + FAR2 * FAR * farOdd;
}

/* A: 4 or 2 -> 6 */
INLINE void transformOutputAdjoint(Vec v[6], int size)
{
    Vec nearEven = v[0], nearOdd = v[1], farEven = v[0], farOdd = v[1];
    v[5] = v[6 - size];
    if (size == 3) {
        nearEven += NEAR2 * v[2];
        nearOdd += NEAR2 * v[3];
        farEven += FAR2 * v[2];
        farOdd += FAR2 * v[3];
    }
    v[1] = nearEven + NEAR * nearOdd;
    v[2] = nearEven - NEAR * nearOdd;
    v[3] = farEven + FAR * farOdd;
    v[4] = farEven - FAR * farOdd;
}

/* G: 3 or 5 -> 6 */
INLINE void transformFilter(Vec v[6], int size)
{
    Vec nearEven = v[0] + NEAR2 * v[2], nearOdd = v[1], farEven = v[0] + FAR2 * v[2], farOdd = v[1];
    v[5] = v[size - 1];
    if (size == 5) {
        nearEven += NEAR2 * NEAR2 * v[4];
        nearOdd += NEAR2 * v[3];
        farEven += FAR2 * FAR2 * v[4];
        farOdd += FAR2 * v[3];
    }
    v[0] *= ZERO_WEIGHT;
    v[1] = NEAR_WEIGHT * nearEven + NEAR_WEIGHT * NEAR * nearOdd;
    v[2] = NEAR_WEIGHT * nearEven - NEAR_WEIGHT * NEAR * nearOdd;
    v[3] = FAR_WEIGHT * farEven + FAR_WEIGHT * FAR * farOdd;
    v[4] = FAR_WEIGHT * farEven - FAR_WEIGHT * FAR * farOdd;
}

/* Gt: 6 -> 3 or 5 */
INLINE void transformFilterAdjoint(Vec v[6], int size)
{
    Vec nearEven = NEAR_WEIGHT * (v[1] + v[2]), nearOdd = NEAR_WEIGHT * NEAR * (v[1] - v[2]);
    Vec farEven = FAR_WEIGHT * (v[3] + v[4]), farOdd = FAR_WEIGHT * FAR * (v[3] - v[4]);
    v[0] = ZERO_WEIGHT * v[0] + nearEven + farEven;
    v[1] = nearOdd + farOdd;
    v[2] = NEAR2 * nearEven + FAR2 * farEven;
    v[3] = NEAR2 * nearOdd + FAR2 * farOdd;
    v[4] = NEAR2 * NEAR2 * nearEven + FAR2 * FAR2 * farEven;
    v[size - 1] += v[5];
}
