#include "transpose.h"

#include "threads.h"

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(sizeof a)))){__VA_ARGS__})
#endif

INLINE void transposeFourByFour(float *to, Index toRow, const float *from, Index fromRow)
{
    Quad a = *(const Quad *)from, b = *(const Quad *)(from + fromRow);
    Quad c = *(const Quad *)(from + 2 * fromRow), d = *(const Quad *)(from + 3 * fromRow);
    Quad abLow = SHUFFLE(a, b, 0, 4, 1, 5), abHigh = SHUFFLE(a, b, 2, 6, 3, 7);
    Quad cdLow = SHUFFLE(c, d, 0, 4, 1, 5), cdHigh = SHUFFLE(c, d, 2, 6, 3, 7);
    *(Quad *)to = SHUFFLE(abLow, cdLow, 0, 1, 4, 5);
    *(Quad *)(to + toRow) = SHUFFLE(abLow, cdLow, 2, 3, 6, 7);
    *(Quad *)(to + 2 * toRow) = SHUFFLE(abHigh, cdHigh, 0, 1, 4, 5);
    *(Quad *)(to + 3 * toRow) = SHUFFLE(abHigh, cdHigh, 2, 3, 6, 7);
}

static void transposeByQuads(float *restrict to, Index toRow, const float *restrict from, Index fromRow, Index rows,
                             Index columns)
{
    Index i = 0;
    for (; i + 4 <= rows; i += 4) {
        Index j = 0;
        for (; j + 4 <= columns; j += 4)
            transposeFourByFour(to + j * toRow + i, toRow, from + i * fromRow + j, fromRow);
        for (; j < columns; j++)
            UNROLL for (int row = 0; row < 4; row++)
                to[j * toRow + i + row] = from[(i + row) * fromRow + j];
    }
    for (; i < rows; i++)
        for (Index j = 0; j < columns; j++)
            to[j * toRow + i] = from[i * fromRow + j];
}

#if LANES == 16
/* Interleaving the two halves of a square, once for each bit of its side, transposes it. */
INLINE void transposeSquare(float *to, Index toRow, const float *from, Index fromRow, Index rows, Index columns)
{
    Vec v[LANES], zipped[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        v[i] = i < rows ? load(from + i * fromRow, columns) : (Vec){0};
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
            store(to + j * toRow, v[j], rows);
}
#endif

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
    if (rows == 3 && toRow == 3) { /* The colours of a picture. */
        interleave(to, from, fromRow, 3, columns);
        return;
    }
#if LANES == 16
    if (lesser(rows, LANES) * lesser(columns, LANES) >= 6 * LANES) {
        for (Index i = 0; i < rows; i += LANES)
            for (Index j = 0; j < columns; j += LANES) {
                float *corner = to + j * toRow + i;
                if (i + LANES <= rows && j + LANES <= columns)
                    transposeSquare(corner, toRow, from + i * fromRow + j, fromRow, LANES, LANES);
                else
                    transposeSquare(corner, toRow, from + i * fromRow + j, fromRow, rows - i, columns - j);
            }
        return;
    }
#endif
    transposeByQuads(to, toRow, from, fromRow, rows, columns);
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
