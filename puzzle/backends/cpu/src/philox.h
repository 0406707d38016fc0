/* The counter-based generator Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). */
#pragma once

#include "common.h"

#if !defined(__clang__) && defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Each lane holds a word in its low half, so that a product fits. The high half may hold anything. */
typedef uint64_t LongVec __attribute__((vector_size(4 * LANES)));

/* GCC does not see that one instruction does this. */
INLINE LongVec multiplyWords(LongVec x, uint32_t factor)
{
    const IntVec factors = splatInt(factor);
#if !defined(__clang__) && LANES == 16 && defined(__AVX512F__)
    return (LongVec)__builtin_ia32_pmuludq512_mask((IntVec)x, factors, (long long __attribute__((vector_size(64)))){0}, -1);
#elif !defined(__clang__) && LANES == 8 && defined(__AVX2__)
    return (LongVec)__builtin_ia32_pmuludq256((IntVec)x, factors);
#elif !defined(__clang__) && LANES == 4 && defined(__SSE2__)
    return (LongVec)__builtin_ia32_pmuludq128((IntVec)x, factors);
#elif !defined(__clang__) && LANES == 4 && defined(__aarch64__)
    return (LongVec)vmull_u32(vmovn_u64((uint64x2_t)x), vget_low_u32((uint32x4_t)factors));
#else
    return (x & 0xFFFFFFFF) * ((LongVec)factors & 0xFFFFFFFF);
#endif
}

/* For each lane, the four words of the counter (block, stream). Each word's vector is `step` after the last one's. */
INLINE void philoxBlocks(uint32_t *out, Index step, WordVec lowBlocks, WordVec highBlocks, uint64_t stream, uint64_t key)
{
    LongVec words[2][4];
    UNROLL for (int odd = 0; odd < 2; odd++) {
        LongVec c0 = (LongVec)lowBlocks >> 32 * odd, c1 = (LongVec)highBlocks >> 32 * odd;
        LongVec c2 = stream + (LongVec){0}, c3 = c2 >> 32;
        uint32_t k0 = key, k1 = key >> 32;
        UNROLL for (int round = 0; round < 10; round++) {
            const LongVec p0 = multiplyWords(c0, 0xD2511F53u), p1 = multiplyWords(c2, 0xCD9E8D57u);
            c0 = p1 >> 32 ^ c1 ^ (LongVec)splatInt(k0);
            c2 = p0 >> 32 ^ c3 ^ (LongVec)splatInt(k1);
            c1 = p1;
            c3 = p0;
            k0 += 0x9E3779B9u;
            k1 += 0xBB67AE85u;
        }
        words[odd][0] = c0, words[odd][1] = c1, words[odd][2] = c2, words[odd][3] = c3;
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const LongVec both = (words[0][i] & 0xFFFFFFFF) | words[1][i] << 32;
        memcpy(out + i * step, &both, sizeof both);
    }
}
