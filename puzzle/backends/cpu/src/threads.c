/* The thread pool. Workers spin briefly between jobs, since kernels come microseconds apart, then sleep. */
#include "threads.h"

#include <stdatomic.h>

#include "system.h"

#define SPINS_BEFORE_YIELD 2000
#define SPINS_BEFORE_SLEEP 4000

/* A ticket holds the job's thread limit above its count of unclaimed tasks. With both in one word, a
 * successful claim proves that the job is current, and the caller never waits for an idle worker. */
#define LIMIT_SHIFT 48
#define UNCLAIMED(ticket) ((Index)((ticket) & ((1ull << LIMIT_SHIFT) - 1)))

double cyclesPerThread = 20000;
void (*jobObserver)(Index tasks);
static Index cacheBytes = 1 << 20;

Index coreCacheFloats(void) { return cacheBytes / sizeof(float); }

static struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t ticket;
    Task run;
    const void *job;
    Index tasks, threads;
    struct {
        _Alignas(CACHE_LINE) _Atomic Index next;
    } shares[MAX_THREADS];
    _Alignas(CACHE_LINE) _Atomic Index unfinished;
    _Atomic int sleepers;
    _Atomic bool busy;
    Index workers;
    Lock sleepLock;
    Condition wake;
} pool;

#if defined(__x86_64__)
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
static void relax(void) { __asm__ volatile("isb"); }
#else
static void relax(void) {}
#endif

/* Yielding lets a thread that we wait for have the core, when there are more threads than cores. */
static void spin(Index spins)
{
    if (spins < SPINS_BEFORE_YIELD)
        relax();
    else
        yieldCore();
}

static bool offersWork(uint64_t ticket, Index worker)
{
    return UNCLAIMED(ticket) > 0 && worker < (Index)(ticket >> LIMIT_SHIFT);
}

/* Each worker starts on a run of tasks of its own, so it meets the same memory in kernel after kernel, and then helps
 * the others. The caller has made a claim, so a task is left somewhere. */
static Index nextTask(Index worker)
{
    for (Index share = worker;; share = (share + 1) % pool.threads) {
        Index task = atomic_fetch_add(&pool.shares[share].next, 1);
        if (task < partStart(pool.tasks, share + 1, pool.threads))
            return task;
    }
}

static bool runUnclaimed(Index worker)
{
    bool ran = false;
    uint64_t ticket = atomic_load(&pool.ticket);
    while (offersWork(ticket, worker)) {
        if (!atomic_compare_exchange_weak(&pool.ticket, &ticket, ticket - 1))
            continue;
        pool.run(pool.job, nextTask(worker), worker);
        atomic_fetch_sub(&pool.unfinished, 1);
        ticket = atomic_load(&pool.ticket);
        ran = true;
    }
    return ran;
}

static ThreadResult serve(void *argument)
{
    Index worker = (intptr_t)argument;
    setFloatMode(floatMode() | FLUSH_DENORMALS);
    for (;;) {
        for (Index spins = 0; spins < SPINS_BEFORE_SLEEP; spins = runUnclaimed(worker) ? 0 : spins + 1)
            spin(spins);

        lock(&pool.sleepLock);
        atomic_fetch_add(&pool.sleepers, 1);
        if (!offersWork(atomic_load(&pool.ticket), worker))
            sleepOn(&pool.wake, &pool.sleepLock);
        atomic_fetch_sub(&pool.sleepers, 1);
        unlock(&pool.sleepLock);
    }
    return 0;
}

/* If the system refuses a thread, the others take its share. */
static void startWorkers(Index wanted)
{
    while (pool.workers < wanted && startThread(serve, (void *)(intptr_t)(pool.workers + 1)))
        pool.workers++;
}

/* A forked child inherits the pool's state but none of its threads. */
static void emptyPool(void)
{
    memset(&pool, 0, sizeof pool);
    initLock(&pool.sleepLock);
    initCondition(&pool.wake);
}

__attribute__((constructor)) static void onLoad(void)
{
    emptyPool();
    afterFork(emptyPool);
    const Index bytes = secondLevelBytes();
    if (bytes > 0)
        cacheBytes = bytes;
}

static void runOnPool(Task run, const void *job, Index tasks, Index threads)
{
    if (pool.workers < threads - 1)
        startWorkers(threads - 1);

    pool.run = run;
    pool.job = job;
    pool.tasks = tasks;
    pool.threads = threads;
    for (Index share = 0; share < threads; share++)
        atomic_store_explicit(&pool.shares[share].next, partStart(tasks, share, threads), memory_order_relaxed);
    atomic_store(&pool.unfinished, tasks);
    atomic_store(&pool.ticket, (uint64_t)threads << LIMIT_SHIFT | (uint64_t)tasks);
    if (atomic_load(&pool.sleepers) > 0) {
        lock(&pool.sleepLock);
        wakeAll(&pool.wake);
        unlock(&pool.sleepLock);
    }

    runUnclaimed(0);
    for (Index spins = 0; atomic_load(&pool.unfinished) > 0; spins++)
        spin(spins);
}

static void runObserved(Task run, const void *job, Index tasks, Index threads)
{
    jobObserver(tasks);
    for (Index task = 0; task < tasks; task++)
        run(job, task, 0);
    jobObserver(0);
}

void parallelFor(Task run, const void *job, Index tasks, Index threads)
{
    uint64_t mode = floatMode();
    setFloatMode(mode | FLUSH_DENORMALS);

    /* While one Python thread has the pool, another runs its tasks by itself, to the same result. */
    if (tasks > 1 && threads > 1 && !atomic_exchange(&pool.busy, true)) {
        (jobObserver ? runObserved : runOnPool)(run, job, tasks, lesser(threads, MAX_THREADS));
        atomic_store(&pool.busy, false);
    } else {
        for (Index task = 0; task < tasks; task++)
            run(job, task, 0);
    }
    setFloatMode(mode);
}
