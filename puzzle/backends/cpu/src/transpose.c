#include "transpose.h"

#include "threads.h"

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(sizeof a)))){__VA_ARGS__})
#endif

#if defined(__AVX__) && !defined(__clang__)
#define JOIN(low, high) __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(low), high, 1)
#else
#define JOIN(low, high) (Vec){low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}
#endif

/* Rows that are listed, or else evenly spaced. */
typedef struct {
    const float *data;
    const Index *starts;
    Index step;
} Rows;

INLINE const float *rowAt(Rows rows, Index i) { return rows.data + (rows.starts ? rows.starts[i] : i * rows.step); }

INLINE void transposeFourByFour(float *to, Index toRow, const float *const from[4], Index j)
{
    Quad a = *(const Quad *)(from[0] + j), b = *(const Quad *)(from[1] + j);
    Quad c = *(const Quad *)(from[2] + j), d = *(const Quad *)(from[3] + j);
    Quad abLow = SHUFFLE(a, b, 0, 4, 1, 5), abHigh = SHUFFLE(a, b, 2, 6, 3, 7);
    Quad cdLow = SHUFFLE(c, d, 0, 4, 1, 5), cdHigh = SHUFFLE(c, d, 2, 6, 3, 7);
    *(Quad *)to = SHUFFLE(abLow, cdLow, 0, 1, 4, 5);
    *(Quad *)(to + toRow) = SHUFFLE(abLow, cdLow, 2, 3, 6, 7);
    *(Quad *)(to + 2 * toRow) = SHUFFLE(abHigh, cdHigh, 0, 1, 4, 5);
    *(Quad *)(to + 3 * toRow) = SHUFFLE(abHigh, cdHigh, 2, 3, 6, 7);
}

/* Rows [i, rows) and columns [first, columns). */
INLINE void transposeByQuads(float *restrict to, Index toRow, Rows from, Index i, Index rows, Index first, Index columns)
{
    for (; i + 4 <= rows; i += 4) {
        const float *const four[4] = {rowAt(from, i), rowAt(from, i + 1), rowAt(from, i + 2), rowAt(from, i + 3)};
        Index j = first;
        for (; j + 4 <= columns; j += 4)
            transposeFourByFour(to + j * toRow + i, toRow, four, j);
        for (; j < columns; j++)
            UNROLL for (int row = 0; row < 4; row++)
                to[j * toRow + i + row] = four[row][j];
    }
    for (; i < rows; i++)
        for (Index j = first; j < columns; j++)
            to[j * toRow + i] = rowAt(from, i)[j];
}

#if LANES == 16
/* Interleaving the two halves of a square, once for each bit of its side, transposes it. */
INLINE void transposeSquare(float *to, Index toRow, Rows from, Index top, Index left, Index rows, Index columns)
{
    Vec v[LANES], zipped[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        v[i] = i < rows ? load(rowAt(from, top + i) + left, columns) : (Vec){0};
    UNROLL for (int bit = 0; bit < 4; bit++) {
        UNROLL for (int i = 0; i < 8; i++) {
            zipped[2 * i] = SHUFFLE(v[i], v[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            zipped[2 * i + 1] = SHUFFLE(v[i], v[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLL for (int i = 0; i < LANES; i++)
            v[i] = zipped[i];
    }
    UNROLL for (int j = 0; j < LANES; j++)
        if (j < columns)
            store(to + (left + j) * toRow + top, v[j], rows);
}
#elif LANES == 8
/* Eight rows by four columns, as two squares side by side in a vector, so that no shuffle crosses its halves. */
INLINE void transposeEightByFour(float *to, Index toRow, const float *const from[8], Index j)
{
    Vec v[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const Quad low = *(const Quad *)(from[i] + j), high = *(const Quad *)(from[i + 4] + j);
        v[i] = JOIN(low, high);
    }
    const Vec abLow = SHUFFLE(v[0], v[1], 0, 8, 1, 9, 4, 12, 5, 13);
    const Vec abHigh = SHUFFLE(v[0], v[1], 2, 10, 3, 11, 6, 14, 7, 15);
    const Vec cdLow = SHUFFLE(v[2], v[3], 0, 8, 1, 9, 4, 12, 5, 13);
    const Vec cdHigh = SHUFFLE(v[2], v[3], 2, 10, 3, 11, 6, 14, 7, 15);
    store(to, SHUFFLE(abLow, cdLow, 0, 1, 8, 9, 4, 5, 12, 13), LANES);
    store(to + toRow, SHUFFLE(abLow, cdLow, 2, 3, 10, 11, 6, 7, 14, 15), LANES);
    store(to + 2 * toRow, SHUFFLE(abHigh, cdHigh, 0, 1, 8, 9, 4, 5, 12, 13), LANES);
    store(to + 3 * toRow, SHUFFLE(abHigh, cdHigh, 2, 3, 10, 11, 6, 7, 14, 15), LANES);
}
#endif

INLINE void transposeRows(float *restrict to, Index toRow, Rows from, Index rows, Index columns)
{
    Index i = 0;
#if LANES == 16
    for (; lesser(rows, LANES) * lesser(columns, LANES) >= 6 * LANES && i < rows; i += LANES)
        for (Index j = 0; j < columns; j += LANES)
            if (i + LANES <= rows && j + LANES <= columns)
                transposeSquare(to, toRow, from, i, j, LANES, LANES);
            else
                transposeSquare(to, toRow, from, i, j, rows - i, columns - j);
#elif LANES == 8
    for (; i + 8 <= rows; i += 8) {
        const float *eight[8];
        UNROLL for (int row = 0; row < 8; row++)
            eight[row] = rowAt(from, i + row);
        Index j = 0;
        for (; j + 4 <= columns; j += 4)
            transposeEightByFour(to + j * toRow + i, toRow, eight, j);
        transposeByQuads(to, toRow, from, i, i + 8, j, columns);
    }
#endif
    transposeByQuads(to, toRow, from, i, rows, 0, columns);
}

/* A constant count lets the compiler vectorise it. */
INLINE void interleave(float *restrict to, const float *restrict from, Index fromRow, const int rows, Index columns)
{
    for (Index j = 0; j < columns; j++)
        UNROLL for (int i = 0; i < rows; i++)
            to[j * rows + i] = from[i * fromRow + j];
}

void transposeBlock(float *restrict to, Index toRow, const float *restrict from, Index fromRow, Index rows,
                    Index columns)
{
    if (rows == 3 && toRow == 3) /* The colours of a picture. */
        interleave(to, from, fromRow, 3, columns);
    else
        transposeRows(to, toRow, (Rows){from, NULL, fromRow}, rows, columns);
}

void transposeListed(float *restrict to, Index toRow, const float *restrict from, const Index *fromRows, Index rows,
                     Index columns)
{
    transposeRows(to, toRow, (Rows){from, fromRows}, rows, columns);
}

void blendTransposed(float *to, Index toRow, const float *from, Index fromRow, Index rows, Index columns, float scale,
                     float momentum)
{
    if (scale == 1 && momentum == 0) {
        transposeBlock(to, toRow, from, fromRow, rows, columns);
        return;
    }
    for (Index j = 0; j < columns; j++)
        for (Index i = 0; i < rows; i++)
            to[j * toRow + i] = blend(to[j * toRow + i], from[i * fromRow + j], scale, momentum);
}

typedef struct {
    float *to;
    const float *from;
    Index matrices, rows, columns, tileRows, tileColumns, parts;
} Transposition;

static void transposePart(const void *job, Index part, Index worker)
{
    const Transposition *t = job;
    Index down = ceilDiv(t->rows, t->tileRows), across = ceilDiv(t->columns, t->tileColumns);
    Index tiles = t->matrices * down * across;
    for (Index tile = partStart(tiles, part, t->parts); tile < partStart(tiles, part + 1, t->parts); tile++) {
        Index matrix = tile / (down * across) * t->rows * t->columns;
        Index i = tile / across % down * t->tileRows, j = tile % across * t->tileColumns;
        transposeBlock(t->to + matrix + j * t->rows + i, t->rows, t->from + matrix + i * t->columns + j,
                       t->columns, lesser(t->tileRows, t->rows - i), lesser(t->tileColumns, t->columns - j));
    }
}

/* from: (matrices, rows, columns). to: (matrices, columns, rows). */
EXPORT void transpose(float *to, const float *from, Index matrices, Index rows, Index columns, Index threads)
{
    threads = usefulThreads((double)matrices * rows * columns, threads);
    Index tileColumns = rows < 16 ? 256 : 32, tileRows = columns < 16 ? 256 : 64;
    Transposition job = {to, from, matrices, rows, columns, tileRows, tileColumns, threads};
    parallelFor(transposePart, &job, job.parts, threads);
}
