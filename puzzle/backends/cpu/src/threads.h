#pragma once

#include "common.h"

#define MAX_THREADS 256

typedef void (*Task)(const void *job, Index task, Index worker);

/* Calls run(job, task, worker) for every task in [0, tasks), and returns when all are done.
 *
 * No two tasks run at once under one `worker`, which is below `threads` and may pick scratch memory.
 * Which worker gets a task varies, so partial sums belong to tasks, never to workers.
 * Tasks run with denormals flushed to zero; the caller's floating-point mode is put back. */
void parallelFor(Task run, const void *job, Index tasks, Index threads);

/* The size of a core's second-level cache. */
Index coreCacheFloats(void);

/* The least work that repays waking a thread. Tests lower it, to split small problems too. */
extern EXPORT double cyclesPerThread;

/* For measuring how work would spread over more cores than there are. While it is set, the caller runs all tasks, and
 * reports each shared job's number of tasks before it, and 0 after. */
extern EXPORT void (*jobObserver)(Index tasks);

/* How many of `threads` repay their wake-up on work of about `cycles`. */
INLINE Index usefulThreads(double cycles, Index threads)
{
    double repaid = cycles / cyclesPerThread;
    return repaid >= threads ? threads : greater(1, (Index)repaid);
}

/* Into how many parts to cut that work, if each costs `overhead` cycles more. Cores differ in speed, as when they are
 * shared, and with several parts each the faster ones take more. */
INLINE Index balancedParts(double cycles, double overhead, Index threads)
{
    double each = cycles / threads / (cyclesPerThread + 40 * overhead);
    return threads == 1 ? 1 : threads * (each >= 12 ? 12 : greater(1, (Index)each));
}
