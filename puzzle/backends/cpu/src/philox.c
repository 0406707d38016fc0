/* The counter-based generator Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). */
#include "threads.h"

#define TASK_BLOCKS 4096
#define BATCH 32

typedef struct {
    uint32_t *out;
    Index count, firstBlock;
    uint64_t key, stream;
} Draw;

/* Many blocks side by side, so that the rounds vectorise. */
static void drawBatch(const Draw *draw, uint64_t firstBlock, uint32_t *restrict out)
{
    for (int i = 0; i < BATCH; i++) {
        uint32_t c0 = (uint32_t)firstBlock + i, c1 = firstBlock >> 32, c2 = draw->stream, c3 = draw->stream >> 32;
        uint32_t k0 = draw->key, k1 = draw->key >> 32;
        UNROLL for (int round = 0; round < 10; round++) {
            uint64_t p0 = (uint64_t)0xD2511F53u * c0, p1 = (uint64_t)0xCD9E8D57u * c2;
            c0 = (uint32_t)(p1 >> 32) ^ c1 ^ k0;
            c2 = (uint32_t)(p0 >> 32) ^ c3 ^ k1;
            c1 = p1;
            c3 = p0;
            k0 += 0x9E3779B9u;
            k1 += 0xBB67AE85u;
        }
        out[4 * i] = c0;
        out[4 * i + 1] = c1;
        out[4 * i + 2] = c2;
        out[4 * i + 3] = c3;
    }
}

static void drawTask(const void *job, Index task, Index worker)
{
    const Draw *draw = job;
    Index end = lesser((task + 1) * TASK_BLOCKS, ceilDiv(draw->count, 4));
    for (Index block = task * TASK_BLOCKS; block < end; block += BATCH) {
        uint32_t batch[4 * BATCH];
        drawBatch(draw, draw->firstBlock + block, batch);
        memcpy(draw->out + 4 * block, batch, lesser(4 * BATCH, draw->count - 4 * block) * sizeof(uint32_t));
    }
}

/* out[4 b .. 4 b + 3] = Philox(counter = (firstBlock + b, stream), key), cut off at `count`.
 *
 * `firstBlock` is a multiple of BATCH, so that no batch carries into the counter's second word.
 * If `streamAt` is given it has the stream, which a replay can then change. */
EXPORT void philox(uint32_t *out, Index count, Index firstBlock, uint64_t key, uint64_t stream, const double *streamAt,
                   Index threads)
{
    if (streamAt)
        stream = (uint64_t)*streamAt;
    parallelFor(drawTask, &(Draw){out, count, firstBlock, key, stream}, ceilDiv(count, 4 * TASK_BLOCKS), threads);
}
