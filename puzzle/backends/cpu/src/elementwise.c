/* Spreads a loop generated from an elementwise formula over the threads. */
#include "elementwise.h"

#include "threads.h"

#define TASK_ELEMENTS (32 * 1024)

typedef struct {
    Loop loop;
    void *const *arrays;
    const double *scalars;
    Index count, chunk;
} Run;

static void runChunk(const void *job, Index task, Index worker)
{
    const Run *run = job;
    run->loop(run->arrays, run->scalars, task * run->chunk, lesser((task + 1) * run->chunk, run->count));
}

/* count > 0. */
EXPORT void runLoop(Loop loop, void *const *arrays, const double *scalars, Index count, Index threads)
{
    threads = usefulThreads(count, threads);
    Index chunk = evenBlock(ceilDiv(count, threads), TASK_ELEMENTS, 4 * LINE_FLOATS);
    parallelFor(runChunk, &(Run){loop, arrays, scalars, count, chunk}, ceilDiv(count, chunk), threads);
}
