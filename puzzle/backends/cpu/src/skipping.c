/* Each line of the sparse operand gets a mask of its non-zero values, and only those are multiplied, by the rows of a
 * tile of the dense operand. Every multiply-add then loads a vector, so the tile must fit the first-level cache. */
#include "skipping.h"

#include "transpose.h"

#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define FEWEST_VECTORS 6 /* Fewer sums would only wait on their own multiply-adds, so a narrow tile is padded. */
#define FEWEST_LINES 24
#define MOST_DEPTH (1 << 18) /* Beyond it, the sum of so many shallow tiles would drift. */
#define SAMPLES 128
#define FIRST_SAMPLES 12 /* If none of these is zero, the operand counts as dense. */

/* What skipping costs, in multiply-adds of the dense product: for each of those, done or not; for each that is done; and for
 * each element of the sparse operand, of the dense one, and of C. They were measured with AVX2, so others get a margin. */
#define LOOP_COST 0.1
#define TERM_COST (LANES == 8 ? 1.05 : 1.8)
#define VALUE_COST (2.0 * LANES)
#define TILE_COST 8.0
#define SUM_COST (1.25 * LANES)

/* Some lines of the sparse operand by some of the dense one, which are its columns. */
typedef struct {
    const Operand *sparse, *dense;
    Index firstLine, lines, firstColumn, columns, sumRow;
    float *tile, *values, *sums; /* (TILE_DEPTH, some columns), (lines, TILE_DEPTH) and (lines, sumRow). */
    uint64_t masks[SKIPPING_LINES];
} Block;

INLINE Index offsetOf(Side side, uint64_t i)
{
    return side.table ? side.table[i] : (Index)(i / PANEL) * side.panel + (Index)(i % PANEL) * side.step;
}

INLINE void listOffsets(Index *to, Side side, Index first, Index count)
{
    for (Index i = 0; i < count; i++)
        to[i] = offsetOf(side, first + i);
}

/* How many of `count` offsets, from the first on, follow one another. */
INLINE Index runOf(const Index *offsets, Index count)
{
    Index run = 1;
    while (run < count && offsets[run] == offsets[0] + run)
        run++;
    return run;
}

/* to[i * toRow + j] = from[rows[i] + columns[j]], by vectors along whichever side has runs of them. */
static void gather(float *to, Index toRow, const float *from, const Index *rows, Index height, const Index *columns,
                   Index width)
{
    const bool transposes = width == 1 || columns[1] != columns[0] + 1;
    for (Index i = 0, run; transposes && i < height; i += run) {
        run = runOf(rows + i, height - i);
        transposeListed(to + i * toRow, toRow, from + rows[i], columns, width, run);
    }
    for (Index j = 0, run; !transposes && j < width; j += run) {
        run = runOf(columns + j, width - j);
        for (Index i = 0; i < height; i++) {
            const float *row = from + rows[i] + columns[j];
            FOR_VECTORS(at, count, 0, run, store(to + i * toRow + j + at, load(row + at, count), count));
        }
    }
}

INLINE uint64_t nonZerosOf(const float *values)
{
    uint64_t mask = 0;
    UNROLL for (int k = 0; k < TILE_DEPTH; k += LANES)
        mask |= (uint64_t)laneBits(load(values + k, LANES) != 0.0f) << k;
    return mask;
}

INLINE bool isFinite(const float *tile, Index floats)
{
    IntVec differences = {0};
    _Pragma("GCC unroll 4") for (Index at = 0; at < floats; at += LANES)
        differences |= (IntVec)(load(tile + at, LANES) - load(tile + at, LANES));
    return !laneBits(differences != 0);
}

/* `always` has the steps of the depth that are taken even where the value is zero. */
INLINE void addTile(const Block *block, float *sums, uint64_t always, bool isFirst, const int vectors)
{
    const float *values = block->values, *tile = block->tile;
    const Index sumRow = block->sumRow, lines = block->lines;
    for (Index line = 0; line < lines; line++, values += TILE_DEPTH, sums += sumRow) {
        Vec sum[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++)
            sum[v] = (Vec){0};
        for (uint64_t mask = block->masks[line] | always; mask; mask &= mask - 1) {
            const uint64_t k = (unsigned)__builtin_ctzll(mask);
            const float *row = tile + k * vectors * LANES;
            __asm__("" : "+r"(row)); /* On Intel's cores, an indexed address would split each multiply-add in two. */
            const Vec factor = splat(values[k]);
            UNROLL for (int v = 0; v < vectors; v++)
                sum[v] += factor * load(row + v * LANES, LANES);
        }
        if (!isFirst)
            UNROLL for (int v = 0; v < vectors; v++)
                sum[v] += load(sums + v * LANES, LANES);
        UNROLL for (int v = 0; v < vectors; v++)
            store(sums + v * LANES, sum[v], LANES);
    }
}

static __attribute__((noinline)) void addTileOf(Index vectors, const Block *block, float *sums, uint64_t always,
                                                bool isFirst)
{
    UNROLL for (int constant = FEWEST_VECTORS; constant <= TILE_VECTORS; constant++)
        if (vectors == constant)
            addTile(block, sums, always, isFirst, constant);
}

static void sumBlock(Block *b, Index wholeDepth)
{
    Index lines[SKIPPING_LINES], columns[SKIPPING_COLUMNS], sparseDepth[TILE_DEPTH], denseDepth[TILE_DEPTH];
    const Index vectors = ceilDiv(b->columns, LANES), tiles = ceilDiv(vectors, TILE_VECTORS);
    const Index depthBlock = evenBlock(wholeDepth, TILE_DEPTH, LANES);
    listOffsets(lines, b->sparse->lines, b->firstLine, b->lines);
    listOffsets(columns, b->dense->lines, b->firstColumn, b->columns);

    for (Index k = 0; k < wholeDepth; k += depthBlock) {
        const Index depth = lesser(depthBlock, wholeDepth - k);
        const uint64_t all = ~0ull >> (64 - depth);
        listOffsets(sparseDepth, b->sparse->depth, k, depth);
        listOffsets(denseDepth, b->dense->depth, k, depth);
        gather(b->values, TILE_DEPTH, b->sparse->data, lines, b->lines, sparseDepth, depth);
        for (Index i = 0; i < b->lines; i++)
            b->masks[i] = nonZerosOf(b->values + i * TILE_DEPTH) & all;

        for (Index t = 0; t < tiles; t++) {
            const Index first = partStart(vectors, t, tiles) * LANES;
            const Index used = lesser(partStart(vectors, t + 1, tiles) * LANES, b->columns) - first;
            const Index width = greater(roundUp(used, LANES), FEWEST_VECTORS * LANES);
            if (used < width)
                memset(b->tile, 0, depth * width * sizeof(float));
            gather(b->tile, width, b->dense->data, denseDepth, depth, columns + first, used);
            /* Zero times infinity or NaN is NaN, and a diverged net must show. */
            addTileOf(width / LANES, b, b->sums + first, isFinite(b->tile, depth * width) ? 0 : all, k == 0);
        }
    }
}

/* Writes `rows` rows of C from `top` on, in `columns` columns from `first` on. */
static void finishRows(const Skipping *shared, const float *sums, Index sumRow, Index top, Index rows, Index first,
                       Index columns)
{
    const Skipping p = *shared; /* A local copy cannot alias the stores. */
    Index vectors[SKIPPING_COLUMNS / LANES];
    for (Index j = 0; j < columns; j += LANES)
        vectors[j / LANES] = offsetOf(p.cColumns, first + j);
    for (Index i = top; i < top + rows; i++, sums += sumRow) {
        float *row = p.c + offsetOf(p.cRows, i);
        FOR_VECTORS(j, count, 0, columns, {
            float *to = row + vectors[(uint64_t)j / LANES];
            Vec sum = p.alpha * load(sums + j, count);
            if (p.bias)
                sum += load(p.bias + first + j, count);
            if (p.accumulate)
                sum += load(to, count);
            store(to, p.relu ? rectify(sum) : sum, count);
        });
    }
}

/* Where B is the sparse one, the sums are C's transpose. The tile and the values are spent, and give room to turn them. */
static void finishTransposed(const Skipping *p, const Block *b)
{
    for (Index top = 0; top < b->columns; top += LINE_FLOATS) {
        const Index rows = lesser(LINE_FLOATS, b->columns - top);
        transposeBlock(b->tile, SKIPPING_LINES, b->sums + top, b->sumRow, b->lines, rows);
        finishRows(p, b->tile, SKIPPING_LINES, b->firstColumn + top, rows, b->firstLine, b->lines);
    }
}

void multiplySkipping(const Skipping *p, Skipped skipped, float *room)
{
    Block b = {skipped == SKIP_IN_A ? &p->a : &p->b, skipped == SKIP_IN_A ? &p->b : &p->a};
    const Index lineBlock = evenBlock(b.sparse->count, SKIPPING_LINES, LANES);
    const Index columnBlock = evenBlock(b.dense->count, SKIPPING_COLUMNS, LANES);
    b.sumRow = staggered(greater(columnBlock, FEWEST_VECTORS * LANES));
    b.tile = room, b.values = b.tile + TILE_DEPTH * TILE_COLUMNS, b.sums = b.values + TILE_DEPTH * SKIPPING_LINES;

    for (b.firstLine = 0; b.firstLine < b.sparse->count; b.firstLine += lineBlock)
        for (b.firstColumn = 0; b.firstColumn < b.dense->count; b.firstColumn += columnBlock) {
            b.lines = lesser(lineBlock, b.sparse->count - b.firstLine);
            b.columns = lesser(columnBlock, b.dense->count - b.firstColumn);
            sumBlock(&b, p->depth);
            if (skipped == SKIP_IN_A)
                finishRows(p, b.sums, b.sumRow, b.firstLine, b.lines, b.firstColumn, b.columns);
            else
                finishTransposed(p, &b);
        }
}

/* The time that skipping its zeros would take, in blocks of so many lines and columns, over that of the dense product. */
static double costOfSkipping(const Operand *sparse, Index depth, Index lines, Index columns, double sumCost)
{
    if (columns < 8 * LANES || lines < FEWEST_LINES)
        return 1;
    Index nonZeros = 0;
    for (uint32_t sample = 1; sample <= SAMPLES; sample++) { /* Multiples of two irrationals cover a square evenly. */
        const uint64_t line = sample * 0xC13FA9A9u * (uint64_t)sparse->count >> 32;
        const uint64_t k = sample * 0x91E10DA5u * (uint64_t)depth >> 32;
        nonZeros += sparse->data[offsetOf(sparse->lines, line) + offsetOf(sparse->depth, k)] != 0.0f;
        if (sample == FIRST_SAMPLES && nonZeros == sample)
            return 1;
    }
    const double copies = VALUE_COST / lesser(columns, SKIPPING_COLUMNS) + TILE_COST / lesser(lines, SKIPPING_LINES);
    return LOOP_COST + TERM_COST * nonZeros / SAMPLES + copies + sumCost / depth;
}

Skipped worthSkipping(const Skipping *p, Index taskRows, Index taskColumns)
{
    if (p->depth < TILE_DEPTH / 2 || p->depth > MOST_DEPTH)
        return SKIP_NOTHING;
    const double inA = costOfSkipping(&p->a, p->depth, taskRows, taskColumns, SUM_COST);
    const double inB = costOfSkipping(&p->b, p->depth, taskColumns, taskRows, 2 * SUM_COST);
    return inA >= 1 && inB >= 1 ? SKIP_NOTHING : inA <= inB ? SKIP_IN_A : SKIP_IN_B;
}
