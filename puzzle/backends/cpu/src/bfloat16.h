/* Operands of a product in bfloat16. A 32-bit word holds two steps of the depth: k in its low half, and in its high half
 * k + pairs, where `pairs` is half the depth. Words travel as floats, so the micro-kernel is the one for those. */
#pragma once

#include "product.h"

/* addPairs() adds to each lane its two products. pairSupport() is 1 if the processor has the instruction for that, and
 * 0 if it lacks it. Other builds give -1, and imitate the instruction for the tests alone. */
#if LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
#endif

/* Whether that declared it, by gcc's name or clang's. Neither gcc 9 does, nor clang for Microsoft's targets. */
#if defined(_AVX512BF16INTRIN_H_INCLUDED) || defined(__AVX512BF16INTRIN_H)
#include <cpuid.h>

#define USES_PAIRS __attribute__((target("avx512bf16"))) /* So that one library serves processors with and without. */

static inline USES_PAIRS Vec addPairs(Vec sums, Vec a, Vec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

INLINE Index pairSupport(void)
{
    unsigned features, unused[3];
    __cpuid_count(7, 1, features, unused[0], unused[1], unused[2]);
    return features >> 5 & 1;
}
#else
#define USES_PAIRS

INLINE Vec addPairs(Vec sums, Vec a, Vec b)
{
    sums += (Vec)((WordVec)a & 0xFFFF0000) * (Vec)((WordVec)b & 0xFFFF0000);
    return sums + (Vec)((WordVec)a << 16) * (Vec)((WordVec)b << 16);
}

INLINE Index pairSupport(void) { return -1; }
#endif

/* By no arithmetic on floats, which would flush a word whose high half is zero. */
INLINE Vec splatWord(const float *word)
{
    int32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (Vec)splatInt(bits);
}

/* The high half is then the nearest bfloat16, with ties away from zero. The carry could turn a NaN into a number. */
INLINE WordVec rounded(Vec x) { return (WordVec)chooseInt(x == x, (IntVec)((WordVec)x + 0x8000), splatInt(0x7FC00000)); }
INLINE Vec paired(Vec low, Vec high) { return (Vec)((rounded(high) & 0xFFFF0000) | rounded(low) >> 16); }

/* As load(), from any offsets. If they rise, their two ends tell whether they adjoin. */
INLINE Vec gather(const float *base, const Index *offsets, Index count, bool rise)
{
    Vec x = {0};
    count = lesser(count, LANES);
    if (rise && count > 0 && offsets[count - 1] - offsets[0] == count - 1)
        return load(base + offsets[0], count);
    for (Index lane = 0; lane < count; lane++)
        x[lane] = base[offsets[lane]];
    return x;
}

/* Writes B as panels of `pairs` whole rows. */
INLINE void pairColumns(const Product *p, Index pairs, float *words)
{
    for (Index j = 0; j < p->columns; j += PANEL) {
        const float *b = p->b + j / PANEL * p->bPanel;
        const Index width = lesser(PANEL, p->columns - j), below = pairs * p->bRow, whole = p->depth - pairs;
        for (Index k = 0; k < pairs; k++, b += p->bRow, words += PANEL)
            for (Index v = 0; v < width; v += LANES)
                store(words + v, paired(load(b + v, LANES), k < whole ? load(b + below + v, LANES) : (Vec){0}), LANES);
    }
}

/* Writes a strip of A with its rows PAIRED_DEPTH / 2 apart. */
INLINE void pairAlongDepth(const Product *p, Index pairs, float *words)
{
    for (Index i = 0; i < p->rows; i++, words += PAIRED_DEPTH / 2) {
        const float *a = p->a + p->aRows[i];
        for (Index k = 0; k < pairs; k += LANES) {
            Vec high = gather(a, p->aDepth + pairs + k, p->depth - pairs - k, true);
            store(words + k, paired(gather(a, p->aDepth + k, pairs - k, true), high), LANES);
        }
    }
}

/* Writes a strip of a transposed A with its steps STRIP apart, and up to a vector beyond. */
INLINE void pairAlongRows(const Product *p, Index pairs, float *words)
{
    bool rise = true; /* Those of a pooling's pixels do not. */
    for (Index i = 1; i < p->rows; i++)
        rise &= p->aRows[i] > p->aRows[i - 1];
    for (Index k = 0; k < pairs; k++, words += STRIP)
        for (Index i = 0; i < p->rows; i += LANES) {
            Vec low = gather(p->a + p->aDepth[k], p->aRows + i, p->rows - i, rise), high = {0};
            if (k + pairs < p->depth)
                high = gather(p->a + p->aDepth[k + pairs], p->aRows + i, p->rows - i, rise);
            store(words + i, paired(low, high), LANES);
        }
}
