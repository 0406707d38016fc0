/* exp, log and their kin for float, without branches or calls so that loops over them vectorise.
 * Each is within a few units in the last place, and keeps infinities and NaN. */
#pragma once

#include "common.h"

#define LOG2_E 1.44269504088896341f
#define LN2_HIGH 0.693145751953125f /* Few enough bits that its multiples are exact. */
#define LN2_LOW 1.42860682030941723e-6f

INLINE uint32_t bitsOf(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float fromBits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* exp(r) - 1 for |r| <= ln(2) / 2, by a minimax fit. Its terms go in pairs, as a loop waits on its longest chain. */
INLINE float expm1Near(float r)
{
    float z = r * r, tail = 0.0416672006f + r * 0.00836653821f + z * 0.00138825178f;
    return r + z * (0.49999997f + r * 0.166665435f + z * tail);
}

INLINE float floatExp(float x)
{
    /* Adding it leaves an integer n in the low bits, with the biases of two exponents. A larger n would overflow anyway. */
    const float rounder = 12582912.0f + 2 * 127;
    const int32_t most = bitsOf(rounder + 130), rounded = bitsOf(x * LOG2_E + rounder);
    const uint32_t power = rounded < most ? rounded : most;
    float n = fromBits(power) - rounder, mantissa = 1.0f + expm1Near(x - n * LN2_HIGH - n * LN2_LOW);

    /* 2^n in two factors, since n may lie just outside the exponent's range. */
    float result = mantissa * fromBits(power / 2 << 23) * fromBits((power - power / 2) << 23);
    return x < -104.0f ? 0.0f : result;
}

/* 2^x for x <= 128, in less work than floatExp, since it gives zero for denormals and infinity from 127.5 on. */
INLINE Vec powerOfTwo(Vec x)
{
    const Vec rounder = splat(12582912.0f + 127); /* Adding it leaves a float's exponent in the low bits. */
    x = choose(x < -127.0f, splat(-127.0f), x);
    Vec shifted = x + rounder, r = x - (shifted - rounder);
    Vec tail = 0.0555073375f + r * (0.00967151297f + r * 0.00132647274f); /* A minimax fit, within 1e-7. */
    return (1.0f + r * (0.693146978f + r * (0.240222421f + r * tail))) * (Vec)((WordVec)shifted << 23);
}

INLINE float floatExpm1(float x)
{
    float near = expm1Near(x), far = floatExp(x) - 1.0f;
    return __builtin_fabsf(x) < 0.3465f ? near : far;
}

/* A minimax fit of a ratio of polynomials to tanh(x) / x, up to where tanh rounds to 1. */
INLINE float floatTanh(float x)
{
    float z = x * x, above = 1.0f + z * (0.133826867f + z * (0.0034974576f + z * (2.06358218e-05f + z * 1.33842901e-08f)));
    float below = 1.0f + z * (0.467160076f + z * (0.0258843601f + z * (0.000328851718f + z * 7.79024901e-07f)));
    float size = __builtin_fabsf(x) * above / below;
    return __builtin_copysignf(((z > 9.02f * 9.02f) | (size > 1.0f)) ? 1.0f : size, x);
}

/* x / (2 pi) less the nearest integer, for x of any size. The factor comes in parts whose products with x are exact. */
INLINE double turnsOf(float x)
{
    const double parts[] = {0x1.45f306ep-3, -0x1.b1bbeadp-34, -0x1.80f62a1p-64,
                            0x1.1f534dep-94, -0x1.f924eb5p-125, -0x1.9b0ef1bef806cp-156};
    double turns = 0;
    UNROLL for (int i = 0; i < 6; i++)
        turns += x * parts[i] - __builtin_rint(x * parts[i]);
    return turns - __builtin_rint(turns);
}

/* For at most a quarter of a turn either way, by a minimax fit. */
INLINE float sineOfTurns(double turns)
{
    float r = turns * 6.283185307179586, z = r * r;
    float y = r + r * z * (-0.166666597f + z * 0.00833306648f + z * z * (-0.000198096022f + z * 2.60577735e-06f));
    return __builtin_fabsf(y) > 1.0f ? __builtin_copysignf(1.0f, y) : y;
}

INLINE float floatSin(float x)
{
    double turns = turnsOf(x), size = __builtin_fabs(turns), mirrored = 0.5 - size;
    return sineOfTurns(__builtin_copysign(mirrored < size ? mirrored : size, turns));
}

INLINE float floatCos(float x) { return sineOfTurns(0.25 - __builtin_fabs(turnsOf(x))); }

INLINE float floatLog(float x)
{
    /* x = m 2^n with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)). */
    int32_t power = (int32_t)(bitsOf(x) - bitsOf(0.70710678f)) >> 23;
    float n = power, m = fromBits(bitsOf(x) - ((uint32_t)power << 23));
    float s = (m - 1.0f) / (m + 1.0f), z = s * s;
    float series = 2.0f * s + s * z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
    float result = n * LN2_HIGH + (series + n * LN2_LOW);
    result = x < __builtin_inff() ? result : x;
    result = x == 0.0f ? -__builtin_inff() : result;
    return x < 0.0f ? __builtin_nanf("") : result;
}

/* Also for denormals, which have no exponent to read. Their bits are a count of 2^-149, even while they are flushed. */
INLINE float floatLogOfAny(float x)
{
    const bool isTiny = bitsOf(x) < 1u << 23;
    return floatLog(isTiny ? (float)(int32_t)bitsOf(x) : x) - (isTiny ? 149 * 0.693147181f : 0.0f);
}

/* The last term restores what rounding took from 1 + x. */
INLINE float floatLog1p(float x)
{
    float sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
    return floatLog(sum) + (lost == lost ? lost : 0.0f);
}

/* A minimax fit of a ratio of polynomials to erf(x) / x, up to where erf rounds to 1. */
INLINE float floatErf(float x)
{
    float z = x * x, aboveTail = 0.00376564403f + z * (0.000284883542f + z * 2.05008533e-06f);
    float belowTail = 0.0149692706f + z * (0.00116254247f + z * 3.80917376e-05f);
    float above = 1.12837915f + z * (0.190407069f + z * (0.0527488073f + z * aboveTail));
    float size = __builtin_fabsf(x) * above / (1.0f + z * (0.502076612f + z * (0.114109365f + z * belowTail)));
    return __builtin_copysignf(((z > 3.92f * 3.92f) | (size > 1.0f)) ? 1.0f : size, x);
}
