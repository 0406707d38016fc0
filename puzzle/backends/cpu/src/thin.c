/* The product of a few rows with a large matrix, whose time goes to reading that matrix: as in generating text.
 *
 * Each result is a dot product with one stored row. Weights that bfloat16 holds exactly can be read at that width. */
#include "threads.h"

#define COLUMNS 4
#define AHEAD 256 /* Floats. */
#define TASK_WEIGHTS (32 * 1024)

/* c = a b^T + bias, then ReLU if asked. a: (rows, depth). c: (rows, columns). bias: (columns,) or NULL.
 * b is (columns, depth), or if `isNarrow` what `narrow` has made of it. No size is zero. */
typedef struct {
    Index rows, columns, depth, isNarrow, relu, threads;
    const float *a, *b, *bias;
    float *c;
} Thin;

/* A vector of words holds two vectors of weights: the first in its low halves, and the second in its high ones. */
INLINE Index narrowRow(Index depth) { return ceilDiv(depth, 2 * LANES) * LANES; }

INLINE Vec loadUpTo(const float *from, Index count) { return count > 0 ? load(from, count) : (Vec){0}; }

INLINE void addProducts(Vec sums[2][COLUMNS], const float *a, const float *const b[], Index k, Index left, Index depth,
                        const int rows, const bool isNarrow)
{
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        const float *from = b[j] + (isNarrow ? k / 2 : k);
        prefetchL2(from, AHEAD);
        WordVec words = (WordVec)load(from, isNarrow ? LANES : left);
        Vec first = (Vec)(isNarrow ? words << 16 : words);
        Vec second = isNarrow ? (Vec)(words & 0xFFFF0000u) : loadUpTo(from + LANES, left - LANES);
        UNROLL for (int i = 0; i < rows; i++)
            sums[i][j] += first * load(a + i * depth + k, left) + second * loadUpTo(a + i * depth + k + LANES, left - LANES);
    }
}

INLINE void multiplyTile(const Thin *t, Index row, Index column, Index step, const int rows, const bool isNarrow)
{
    const Index depth = t->depth;
    const float *a = t->a + row * depth, *b[COLUMNS];
    Vec sums[2][COLUMNS] = {0};
    UNROLL for (int j = 0; j < COLUMNS; j++)
        b[j] = t->b + lesser(column + j * step, t->columns - 1) * (isNarrow ? narrowRow(depth) : depth);
    Index k = 0;
    for (; k + 2 * LANES <= depth; k += 2 * LANES)
        addProducts(sums, a, b, k, 2 * LANES, depth, rows, isNarrow);
    if (k < depth)
        addProducts(sums, a, b, k, depth - k, depth, rows, isNarrow);
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < COLUMNS; j++)
            if (column + j * step < t->columns) {
                float sum = sumOfLanes(sums[i][j]) + (t->bias ? t->bias[column + j * step] : 0);
                t->c[(row + i) * t->columns + column + j * step] = t->relu && sum < 0 ? 0 : sum;
            }
}

static Index taskTiles(Index depth) { return ceilDiv(TASK_WEIGHTS, depth * COLUMNS); }

static void multiplyTask(const void *job, Index task, Index worker)
{
    const Thin *t = job;
    /* A tile's columns lie far apart. Each then continues a long run of memory, and several of those are read fastest. */
    const Index step = ceilDiv(t->columns, COLUMNS), first = task * taskTiles(t->depth);
    for (Index column = first; column < lesser(first + taskTiles(t->depth), step); column++)
        for (Index row = 0; row < t->rows; row += 2)
            if (row + 1 < t->rows)
                t->isNarrow ? multiplyTile(t, row, column, step, 2, true) : multiplyTile(t, row, column, step, 2, false);
            else
                t->isNarrow ? multiplyTile(t, row, column, step, 1, true) : multiplyTile(t, row, column, step, 1, false);
}

EXPORT void multiplyThin(const Thin *t)
{
    const Index threads = usefulThreads((double)t->columns * t->depth * (t->rows + 3) / LANES, t->threads);
    parallelFor(multiplyTask, t, ceilDiv(t->columns, COLUMNS * taskTiles(t->depth)), threads);
}

/* Weight k of column j is b[j * columnStep + k * depthStep]. `words` has room for `narrowFloats` of them. */
typedef struct {
    Index columns, depth, columnStep, depthStep, threads;
    const uint32_t *b;
    uint32_t *words;
} Narrowing;

static void narrowTask(const void *job, Index task, Index worker)
{
    const Narrowing n = *(const Narrowing *)job;
    const Index row = narrowRow(n.depth), end = lesser((task + 1) * LINE_FLOATS, n.columns);
    for (Index word = 0; word < row; word++)
        for (Index j = task * LINE_FLOATS, k = word + word / LANES * LANES; j < end; j++) {
            uint32_t first = k < n.depth ? n.b[j * n.columnStep + k * n.depthStep] : 0;
            uint32_t second = k + LANES < n.depth ? n.b[j * n.columnStep + (k + LANES) * n.depthStep] : 0;
            n.words[j * row + word] = first >> 16 | second;
        }
}

/* The size of the narrow copy, or 0 if bfloat16 would round a weight. */
EXPORT Index narrowFloats(const Narrowing *n)
{
    uint32_t lost = 0;
    for (Index first = 0, count = n->columns * n->depth; first < count && !lost; first += TASK_WEIGHTS)
        for (Index i = first; i < lesser(first + TASK_WEIGHTS, count); i++)
            lost |= n->b[i] & 0xFFFF;
    return lost ? 0 : n->columns * narrowRow(n->depth);
}

EXPORT void narrow(const Narrowing *n) { parallelFor(narrowTask, n, ceilDiv(n->columns, LINE_FLOATS), n->threads); }
