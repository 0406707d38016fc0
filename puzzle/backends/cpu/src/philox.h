/* The counter-based generator Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). */
#pragma once

#include "common.h"

/* The four words of the counter (block, stream), `step` apart. A loop over many blocks vectorises. */
INLINE void philoxBlock(uint32_t *out, Index step, uint32_t lowBlock, uint32_t highBlock, uint64_t stream, uint64_t key)
{
    uint32_t c0 = lowBlock, c1 = highBlock, c2 = stream, c3 = stream >> 32, k0 = key, k1 = key >> 32;
    UNROLL for (int round = 0; round < 10; round++) {
        uint64_t p0 = (uint64_t)0xD2511F53u * c0, p1 = (uint64_t)0xCD9E8D57u * c2;
        c0 = (uint32_t)(p1 >> 32) ^ c1 ^ k0;
        c2 = (uint32_t)(p0 >> 32) ^ c3 ^ k1;
        c1 = p1;
        c3 = p0;
        k0 += 0x9E3779B9u;
        k1 += 0xBB67AE85u;
    }
    out[0] = c0, out[step] = c1, out[2 * step] = c2, out[3 * step] = c3;
}
