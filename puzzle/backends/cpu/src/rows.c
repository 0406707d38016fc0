/* Work on whole rows of a matrix: looking them up, adding to them, and turning them by rotary positions. */
#include "threads.h"

#define TASK_FLOATS 16384
#define SCANNED 1024
#define CLEARED 64
#define AHEAD 8 /* Rows of a large table come from memory. */

/* table: (tableRows, width). rows: (count, width). indices: (count,), of 64 bits if `isWide`, else of 32. */
typedef struct {
    Index tableRows, count, width, isWide, threads;
    const void *indices;
    float *table, *rows;
    float scale, momentum;
} Lookup;

INLINE Index indexAt(const Lookup *l, Index place)
{
    return l->isWide ? ((const int64_t *)l->indices)[place] : ((const int32_t *)l->indices)[place];
}

/* NULL for an index out of range, such as padding's -1. */
INLINE float *pickedRow(const Lookup *l, Index place)
{
    Index index = indexAt(l, place);
    return index >= 0 && index < l->tableRows ? l->table + index * l->width : NULL;
}

static Index rowsPerTask(Index width) { return ceilDiv(TASK_FLOATS, width); }

static void forRows(Task run, const void *job, Index rows, Index width, Index threads)
{
    parallelFor(run, job, ceilDiv(rows, rowsPerTask(width)), usefulThreads(0.5 * rows * width, threads));
}

static void lookUpTask(const void *job, Index task, Index worker)
{
    const Lookup *l = job;
    const Index step = rowsPerTask(l->width);
    for (Index place = task * step; place < lesser((task + 1) * step, l->count); place++) {
        const float *from = pickedRow(l, place);
        prefetchL1(pickedRow(l, lesser(place + AHEAD, l->count - 1)), 0);
        float *to = l->rows + place * l->width;
        FOR_VECTORS(i, count, 0, l->width, store(to + i, from ? load(from + i, count) : (Vec){0}, count));
    }
}

static void fadeTask(const void *job, Index task, Index worker)
{
    const Lookup *l = job;
    const Index step = rowsPerTask(l->width), end = lesser((task + 1) * step, l->tableRows) * l->width;
    float *table = l->table;
    const float momentum = l->momentum;
    /* Most rows of a large table's gradient are zero already, and reading them is half the traffic of writing. */
    static const float zeros[CLEARED];
    for (Index first = task * step * l->width; first < end; first += CLEARED)
        if (first + CLEARED > end || memcmp(table + first, zeros, sizeof zeros))
            for (Index i = first; i < lesser(first + CLEARED, end); i++)
                table[i] = momentum == 0 ? 0 : momentum * table[i];
}

/* Each row of the table belongs to one task, which adds to it in the order of the indices. */
static void addTask(const void *job, Index task, Index worker)
{
    const Lookup *l = job;
    for (Index first = 0; first < l->count; first += SCANNED) {
        Index own[SCANNED], found = 0;
        for (Index place = first; place < lesser(first + SCANNED, l->count); place++) {
            uint32_t hash = (uint32_t)indexAt(l, place) * 0x9E3779B9u;
            own[found] = place;
            found += (Index)((uint64_t)hash * l->threads >> 32) == task && pickedRow(l, place);
        }
        for (Index n = 0; n < found; n++) {
            float *to = pickedRow(l, own[n]), *from = l->rows + own[n] * l->width;
            prefetchL1(pickedRow(l, own[lesser(n + AHEAD, found - 1)]), 0);
            FOR_VECTORS(i, count, 0, l->width,
                store(to + i, load(to + i, count) + l->scale * load(from + i, count), count));
        }
    }
}

/* rows = table[indices] */
EXPORT void lookUp(const Lookup *l) { forRows(lookUpTask, l, l->count, l->width, l->threads); }

/* table = momentum * table, and then table[indices] += scale * rows */
EXPORT void lookUpBackward(const Lookup *l)
{
    if (l->momentum != 1)
        forRows(fadeTask, l, l->tableRows, l->width, l->threads);
    Lookup job = *l;
    job.threads = usefulThreads(l->count * (0.5 * l->width + 40), l->threads);
    parallelFor(addTask, &job, job.threads, job.threads);
}

/* table[indices] = rows */
EXPORT void writeRows(const Lookup *l)
{
    for (Index place = 0; place < l->count; place++)
        if (pickedRow(l, place))
            memmove(pickedRow(l, place), l->rows + place * l->width, l->width * sizeof(float));
}

/* x, y: (rows, heads, 2, half). cos, sin: (rows, half). `sign` is 1, or -1 to turn back. */
typedef struct {
    Index rows, heads, half, threads;
    const float *x, *cos, *sin;
    float *y;
    float sign;
} Rotation;

static void rotateTask(const void *job, Index task, Index worker)
{
    const Rotation *r = job;
    const Index half = r->half, width = r->heads * 2 * half, step = rowsPerTask(width);
    for (Index row = task * step; row < lesser((task + 1) * step, r->rows); row++)
        for (Index at = row * width; at < (row + 1) * width; at += 2 * half)
            FOR_VECTORS(i, count, 0, half, {
                Vec cos = load(r->cos + row * half + i, count), sin = r->sign * load(r->sin + row * half + i, count);
                Vec first = load(r->x + at + i, count), second = load(r->x + at + half + i, count);
                store(r->y + at + i, first * cos - second * sin, count);
                store(r->y + at + half + i, second * cos + first * sin, count);
            });
}

EXPORT void rotate(const Rotation *r) { forRows(rotateTask, r, r->rows, r->heads * 2 * r->half, r->threads); }
