/* Sums down the columns of a matrix, and scaling by column: for bias gradients and batch normalisation. */
#include "threads.h"

#define BLOCK_ROWS 64

/* a, b, out: (rows, columns), row-major. The other arrays have one float for each column. */
typedef struct {
    Index rows, columns, threads;
    const float *a, *b, *aShift, *bShift, *aGain, *bGain, *offset;
    float *out;
    double *sums;
    float scale, momentum;
} Columns;

INLINE Vec loadShifted(const float *matrix, Index at, Vec shift, Index count)
{
    return load(matrix + at, count) - shift;
}

INLINE Vec loadOrZero(const float *values, Index column, Index count)
{
    return values ? load(values + column, count) : (Vec){0};
}

/* Blocks are summed in float and then added in double, so that the error does not grow with the rows. */
INLINE void sumBlock(const Columns *c, Index first, Index end, Index column, Index count, double *sums)
{
    Vec aShift = loadOrZero(c->aShift, column, count), bShift = loadOrZero(c->bShift, column, count);
    Vec plain = {0}, products = {0};
    for (Index at = first * c->columns + column; at < end * c->columns; at += c->columns) {
        Vec a = loadShifted(c->a, at, aShift, count);
        plain += a;
        if (c->b)
            products += a * loadShifted(c->b, at, bShift, count);
    }
    for (Index lane = 0; lane < count; lane++) {
        sums[column + lane] += plain[lane];
        sums[c->columns + column + lane] += products[lane];
    }
}

static void sumPart(const void *job, Index part, Index worker)
{
    const Columns c = *(const Columns *)job;
    double *sums = c.sums + part * 2 * c.columns;
    Index end = partStart(c.rows, part + 1, c.threads), step = clamp(4096 / c.columns, 8, BLOCK_ROWS);
    memset(sums, 0, 2 * c.columns * sizeof(double));
    for (Index first = partStart(c.rows, part, c.threads); first < end; first += step)
        FOR_VECTORS(column, count, 0, c.columns, sumBlock(&c, first, lesser(first + step, end), column, count, sums));
}

/* sums: (threads, 2, columns). Over each part of the rows, the sums of a - aShift and of its product with
 * b - bShift. b and the shifts may be NULL. */
EXPORT void sumColumns(const Columns *c) { parallelFor(sumPart, c, c->threads, c->threads); }

/* out: (columns,). Blends the sums of the columns of a into it, by `scale` and `momentum`. */
EXPORT Index blendColumnSums(const Columns *columns, char *workspace)
{
    Columns c = *columns;
    Arena arena = {workspace, 0};
    c.sums = take(&arena, c.threads * 2 * c.columns * sizeof(double));
    if (!workspace)
        return arena.used;

    sumColumns(&c);
    for (Index column = 0; column < c.columns; column++) {
        double total = 0;
        for (Index part = 0; part < c.threads; part++)
            total += c.sums[part * 2 * c.columns + column];
        c.out[column] = blend(c.out[column], total, c.scale, c.momentum);
    }
    return arena.used;
}

static void scalePart(const void *job, Index part, Index worker)
{
    const Columns c = *(const Columns *)job;
    for (Index row = partStart(c.rows, part, c.threads); row < partStart(c.rows, part + 1, c.threads); row++)
        FOR_VECTORS(column, count, 0, c.columns, {
            Index at = row * c.columns + column;
            Vec sum = load(c.offset + column, count);
            sum += loadShifted(c.a, at, load(c.aShift + column, count), count) * load(c.aGain + column, count);
            if (c.b)
                sum += load(c.b + at, count) * load(c.bGain + column, count);
            store(c.out + at, sum, count);
        });
}

/* out = (a - aShift) * aGain + b * bGain + offset. b may be NULL. */
EXPORT void scaleColumns(const Columns *c) { parallelFor(scalePart, c, c->threads, c->threads); }
