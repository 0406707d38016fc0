/* Fills an array with random words. */
#include "philox.h"

#include "threads.h"

#define TASK_BLOCKS 4096
#define BATCH 32

typedef struct {
    uint32_t *out;
    Index count, firstBlock;
    uint64_t key, stream;
} Draw;

static void drawBatch(const Draw *draw, uint64_t firstBlock, uint32_t *restrict out)
{
    const uint64_t key = draw->key, stream = draw->stream;
    uint32_t words[4][BATCH];
    for (uint32_t i = 0; i < BATCH; i += LANES)
        philoxBlocks(words[0] + i, BATCH, (WordVec)laneNumbers() + ((uint32_t)firstBlock + i),
                     (WordVec)splatInt(firstBlock >> 32), stream, key);
    for (int i = 0; i < BATCH; i++)
        UNROLL for (int word = 0; word < 4; word++)
            out[4 * i + word] = words[word][i];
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
