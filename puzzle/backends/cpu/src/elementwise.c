/* Spreads an elementwise formula over the threads, and copies arrays of any strides. */
#include "elementwise.h"

#include "threads.h"
#include "transpose.h"

#define TASK_ELEMENTS (32 * 1024)
#define GATHERED_ELEMENTS 1024
#define MOST_AXES 8 /* As in strided.py, like the next two. */
#define MOST_ARRAYS 32
#define MOST_GATHERED 8

/* Sizes, outermost first, or the steps in floats along those axes. */
typedef Index Axes[MOST_AXES];

INLINE bool isTransposition(const Axes toSteps, const Axes fromSteps)
{
    return toSteps[MOST_AXES - 1] == 1 && fromSteps[MOST_AXES - 2] == 1 && fromSteps[MOST_AXES - 1] > 1;
}

INLINE void copyRow(float *to, Index toStep, const float *from, Index fromStep, Index length, bool adds)
{
    if (toStep == 1 && fromStep == 1 && !adds)
        FOR_VECTORS(i, count, 0, length, store(to + i, load(from + i, count), count));
    else if (toStep == 1 && fromStep == 1)
        FOR_VECTORS(i, count, 0, length, store(to + i, load(to + i, count) + load(from + i, count), count));
    else if (toStep == 1 && fromStep == 0 && !adds)
        FOR_VECTORS(i, count, 0, length, store(to + i, splat(*from), count));
    else
        for (Index i = 0; i < length; i++)
            to[i * toStep] = adds ? to[i * toStep] + from[i * fromStep] : from[i * fromStep];
}

/* Elements [begin, end) of `sizes` go from `from` to `to`; or side by side from its start, without `toSteps`. */
static void copyElements(const Axes sizes, float *to, const Axes toSteps, const float *from, const Axes fromSteps,
                         Index begin, Index end, bool adds)
{
    const int last = MOST_AXES - 1;
    const Index toStep = toSteps ? toSteps[last] : 1, fromStep = fromSteps[last];
    const Index toRow = toSteps ? toSteps[last - 1] : sizes[last], fromRow = fromSteps[last - 1];
    const bool transposes = toSteps && !adds && isTransposition(toSteps, fromSteps);
    Axes place = {0};
    for (Index axis = last, rest = begin; rest; rest /= sizes[axis--]) {
        place[axis] = rest % sizes[axis];
        from += place[axis] * fromSteps[axis];
        to += toSteps ? place[axis] * toSteps[axis] : 0;
    }
    while (begin < end) {
        /* Whole rows go together, as far as the axis before the last reaches. */
        const Index run = lesser(sizes[last] - place[last], end - begin);
        Index rows = run < sizes[last] ? 1 : sizes[last - 1] - place[last - 1];
        if (rows * run > end - begin)
            rows = (end - begin) / run;
        if (transposes)
            transposeBlock(to, toRow, from, fromStep, run, rows);
        for (Index row = 0; !transposes && row < rows; row++)
            copyRow(to + row * toRow, toStep, from + row * fromRow, fromStep, run, adds);

        begin += rows * run, place[last - 1] += rows - 1, place[last] += run;
        from += (rows - 1) * fromRow + run * fromStep, to += (rows - 1) * toRow + run * toStep;
        for (int axis = last; axis && place[axis] == sizes[axis]; place[axis--] = 0, place[axis]++) {
            from += fromSteps[axis - 1] - sizes[axis] * fromSteps[axis];
            to += toSteps ? toSteps[axis - 1] - sizes[axis] * toSteps[axis] : 0;
        }
    }
}

typedef struct {
    Axes sizes, toSteps, fromSteps;
} Copy;

/* How a loop finds its arrays. One whose `itemBytes` is 0 has floats at its `steps`, and is gathered bit by bit. */
typedef struct {
    Index arrays;
    Axes sizes;
    struct {
        Index itemBytes;
        Axes steps;
    } of[];
} Walk;

typedef struct {
    const Program *program;
    void *const *arrays;
    const double *scalars;
    const Walk *walk;
    const Copy *copy;
    Index count, chunk;
    bool adds;
} Run;

static void runChunk(const void *job, Index task, Index worker)
{
    const Run *run = job;
    runProgram(run->program, run->arrays, run->scalars, task * run->chunk, lesser((task + 1) * run->chunk, run->count));
}

static void runGatheredChunk(const void *job, Index task, Index worker)
{
    const Run *run = job;
    const Walk *walk = run->walk;
    _Alignas(CACHE_LINE) float gathered[MOST_GATHERED][GATHERED_ELEMENTS];
    void *arrays[MOST_ARRAYS];
    for (Index begin = task * run->chunk, stop = lesser(begin + run->chunk, run->count), end; begin < stop; begin = end) {
        end = lesser(begin + GATHERED_ELEMENTS, stop);
        for (Index n = 0, used = 0; n < walk->arrays; n++) {
            arrays[n] = walk->of[n].itemBytes ? (char *)run->arrays[n] + begin * walk->of[n].itemBytes
                                              : (char *)gathered[used++];
            if (!walk->of[n].itemBytes)
                copyElements(walk->sizes, arrays[n], NULL, run->arrays[n], walk->of[n].steps, begin, end, false);
        }
        runProgram(run->program, arrays, run->scalars, 0, end - begin);
    }
}

static void copyChunk(const void *job, Index task, Index worker)
{
    const Run *run = job;
    const Copy *c = run->copy;
    const Index begin = task * run->chunk, end = lesser(begin + run->chunk, run->count);
    copyElements(c->sizes, run->arrays[0], c->toSteps, run->arrays[1], c->fromSteps, begin, end, run->adds);
}

static void runInChunks(Task task, Run run, Index threads)
{
    threads = usefulThreads(run.count, threads);
    const bool takesRows = run.copy && isTransposition(run.copy->toSteps, run.copy->fromSteps);
    const Index unit = LINE_FLOATS * (takesRows ? run.copy->sizes[MOST_AXES - 1] : 4);
    run.chunk = evenBlock(ceilDiv(run.count, threads), TASK_ELEMENTS, unit);
    parallelFor(task, &run, ceilDiv(run.count, run.chunk), threads);
}

/* count > 0. Without a `walk`, all the arrays are dense and in one order. */
EXPORT void runLoop(const Program *program, void *const *arrays, const double *scalars, const Walk *walk, Index count,
                    Index threads)
{
    runInChunks(walk ? runGatheredChunk : runChunk, (Run){program, arrays, scalars, walk, .count = count}, threads);
}

/* to = from, or to += from, for `count` floats. No two places of `to` are the same. */
EXPORT void copyStrided(float *to, float *from, const Copy *copy, Index adds, Index count, Index threads)
{
    runInChunks(copyChunk, (Run){.arrays = (void *[]){to, from}, .copy = copy, .count = count, .adds = adds}, threads);
}
