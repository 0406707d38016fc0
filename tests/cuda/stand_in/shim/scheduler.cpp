/* Runs a grid on one CPU thread. Each CUDA thread is a fiber, and each warp runs as far ahead of the others as
 * the barriers let it, which is what makes a missing barrier show. */
#include "shim.h"

#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

enum State { READY, AT_SHUFFLE, AT_BARRIER, FINISHED };
enum { LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10 };

struct Fiber {
    jmp_buf place; /* Switching by longjmp spares the system call of swapcontext. */
    bool exists;
    State state;
    unsigned shuffles;
    unsigned long long offered[2]; /* Taken in turn, as a lane may offer again before its partner has read. */
};

Coordinates threadIdx, blockIdx, blockDim, gridDim;
static Fiber fibers[MOST_THREADS];
static jmp_buf schedulerPlace;
static void (*kernel)(void **);
static void **kernelArguments;

static void pause(State state)
{
    fibers[threadIdx.x].state = state;
    if (!_setjmp(fibers[threadIdx.x].place))
        _longjmp(schedulerPlace, 1);
}

static void serve()
{
    for (;;) {
        kernel(kernelArguments);
        pause(FINISHED);
    }
}

static void resume(unsigned thread)
{
    static ucontext_t start;
    static char *stacks[MOST_THREADS];
    threadIdx.x = thread;
    if (_setjmp(schedulerPlace))
        return;
    if (fibers[thread].exists)
        _longjmp(fibers[thread].place, 1);

    fibers[thread].exists = true;
    if (!stacks[thread])
        stacks[thread] = (char *)malloc(STACK_BYTES);
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[thread];
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, serve, 0);
    setcontext(&start);
}

void waitForBlock() { pause(AT_BARRIER); }

unsigned long long exchangeInWarp(unsigned long long mine, int laneMask)
{
    const unsigned turn = fibers[threadIdx.x].shuffles++ % 2;
    fibers[threadIdx.x].offered[turn] = mine;
    pause(AT_SHUFFLE);
    return fibers[threadIdx.x ^ laneMask].offered[turn];
}

/* If all these threads are in this state, makes them ready. */
static bool passTogether(unsigned first, unsigned count, State state)
{
    for (unsigned thread = first; thread < first + count; thread++)
        if (fibers[thread].state != state)
            return false;
    for (unsigned thread = first; thread < first + count; thread++)
        fibers[thread].state = READY;
    return true;
}

static unsigned nth(unsigned step, unsigned count, bool backwards) { return backwards ? count - 1 - step : step; }

static bool runBlock(unsigned threads, bool backwards)
{
    do {
        for (unsigned warp = 0; warp < threads / LANES; warp++) {
            const unsigned first = LANES * nth(warp, threads / LANES, backwards);
            do {
                for (unsigned lane = 0; lane < LANES; lane++)
                    resume(first + nth(lane, LANES, backwards));
            } while (passTogether(first, LANES, AT_SHUFFLE));
        }
    } while (passTogether(0, threads, AT_BARRIER));
    return passTogether(0, threads, FINISHED);
}

/* Returns 1 if some threads waited where others did not. */
extern "C" int runGrid(void (*entry)(void **), void **arguments, unsigned x, unsigned y, unsigned z, unsigned threads,
                       int synchronizes, int backwards)
{
    kernel = entry, kernelArguments = arguments;
    gridDim = {x, y, z}, blockDim = {threads, 1, 1};
    for (unsigned long step = 0, blocks = 1ul * x * y * z; step < blocks; step++) {
        const unsigned long block = backwards ? blocks - 1 - step : step;
        blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
        if (!synchronizes) {
            for (unsigned thread = 0; thread < threads; thread++) {
                threadIdx.x = nth(thread, threads, backwards);
                kernel(arguments);
            }
        } else if (threads % LANES || !runBlock(threads, backwards)) {
            for (Fiber &fiber : fibers)
                fiber = {};
            return 1;
        }
    }
    return 0;
}
