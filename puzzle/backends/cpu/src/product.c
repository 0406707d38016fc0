#include "product.h"

#include "bfloat16.h"
#include "skipping.h"
#include "transpose.h"

#define PREFETCH_FLOATS 1024
#define PREFETCH_ROWS 4
#define TALL_STRIP 8 /* For products one vector wide, where six sums would wait on their own multiply-adds. */

static const Index stripRows[STRIP] = {0, 1, 2, 3, 4, 5};
static Index stripDepths[DEPTH_BLOCK], denseDepths[DEPTH_BLOCK];

__attribute__((constructor)) static void listStripDepths(void)
{
    for (Index k = 0; k < DEPTH_BLOCK; k++)
        stripDepths[k] = k * STRIP, denseDepths[k] = k;
}

/* Only the last vector of a row may have fewer lanes. */
INLINE void storeTile(const Product *p, Vec sums[TALL_STRIP][PANEL_VECTORS], float *c, Index lastLanes,
                      const int height, const int vectors)
{
    const Index rows = p->rows, *cRows = p->cRows;
    const bool accumulate = p->accumulate, relu = p->relu;
    UNROLL for (int i = 0; i < height; i++) {
        if (i == height - 1 && rows < height)
            break;
        float *to = c + cRows[i];
        if (accumulate)
            UNROLL for (int j = 0; j < vectors; j++)
                sums[i][j] += load(to + j * LANES, j == vectors - 1 ? lastLanes : LANES);
        if (relu)
            UNROLL for (int j = 0; j < vectors; j++)
                sums[i][j] = rectify(sums[i][j]);
        UNROLL for (int j = 0; j < vectors; j++)
            store(to + j * LANES, sums[i][j], j == vectors - 1 ? lastLanes : LANES);
    }
}

/* The micro-kernel: `height` rows by `vectors` vectors of C, of which p->rows by up to `left` columns are stored. */
INLINE void multiplyTile(const Product *p, const float *const a[], const float *b, float *c, Index left,
                         const int height, const int vectors, const bool fetches, const bool inPairs)
{
    const Index lastLanes = left - (vectors - 1) * LANES;
    Vec sums[TALL_STRIP][PANEL_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) {
        Vec start = {0};
        if (p->bias)
            start = load(p->bias + p->columns - left + j * LANES, j == vectors - 1 ? lastLanes : LANES);
        UNROLL for (int i = 0; i < height; i++)
            sums[i][j] = start;
    }

    UNROLL for (int i = 0; i < height; i++)
        UNROLL for (int j = 0; j < vectors * LANES; j += LINE_FLOATS)
            prefetchToWrite(c, p->cRows[lesser(i, p->rows - 1)] + j);

    /* A wide B that is read in place comes a few rows at a time, and the next few lie straight below. */
    const Index bRow = p->bRow, ahead = bRow > PREFETCH_FLOATS ? p->depth * bRow : PREFETCH_FLOATS;
    const float *later = shifted(b, p->bNext);
    const Index pace = p->pace, *offset = p->aDepth, *end = offset + p->depth;
    _Pragma("GCC unroll 4") do {
        Index k = *offset;
        Vec row[PANEL_VECTORS];
        UNROLL for (int j = 0; j < vectors; j++)
            row[j] = load(b + j * LANES, LANES);
        if (LANES == 16 && height != TALL_STRIP) /* Rows of several cache lines outrun the hardware's own prefetcher. */
            UNROLL for (int j = 0; j < vectors * LANES; j += LINE_FLOATS)
                prefetchL1(b, ahead + j);
        if (fetches) {
            prefetchL2(later, 0);
            later = shifted(later, pace);
        }
        UNROLL for (int i = 0; i < height; i++) {
            Vec factor = inPairs ? splatWord(a[i] + k) : splat(a[i][k]);
            UNROLL for (int j = 0; j < vectors; j++)
                sums[i][j] = inRegister(inPairs ? addPairs(sums[i][j], factor, row[j]) : sums[i][j] + factor * row[j]);
        }
        b += bRow;
    } while (++offset != end);

    if (lastLanes >= LANES)
        storeTile(p, sums, c, LANES, height, vectors);
    else
        storeTile(p, sums, c, lastLanes, height, vectors);
}

/* All columns of a product of `height` rows, or of one row fewer. */
INLINE void multiplyStrip(const Product *p, const int height, const bool inPairs)
{
    const float *a[TALL_STRIP];
    UNROLL for (int i = 0; i < height; i++)
        a[i] = p->a + p->aRows[lesser(i, p->rows - 1)];

    const float *b = p->b;
    float *c = p->c;
    for (Index left = p->columns, fetched = 0; left > 0; left -= PANEL, b += p->bPanel, c += p->cPanel) {
        for (Index end = lesser(fetched + p->aPace, p->depth); !inPairs && fetched < end; fetched += LINE_FLOATS)
            UNROLL for (int i = 0; i < height; i++)
                prefetchL2(p->a, p->aRows[height + i] + p->aDepth[fetched]);
        if (height == TALL_STRIP)
            multiplyTile(p, a, b, c, left, height, 1, false, inPairs);
        else if (LANES == 16 && !inPairs && left > PANEL - LANES && p->pace)
            multiplyTile(p, a, b, c, left, height, PANEL_VECTORS, true, inPairs);
        else if (left > PANEL - LANES)
            multiplyTile(p, a, b, c, left, height, PANEL_VECTORS, false, inPairs);
#if PANEL_VECTORS == 4
        else if (left > 2 * LANES)
            multiplyTile(p, a, b, c, left, height, 3, false, inPairs);
        else if (left > LANES)
            multiplyTile(p, a, b, c, left, height, 2, false, inPairs);
#endif
        else
            multiplyTile(p, a, b, c, left, height, 1, false, inPairs);
    }
}

static __attribute__((noinline)) void multiplyEightRows(const Product *p) { multiplyStrip(p, TALL_STRIP, false); }
static __attribute__((noinline)) void multiplySixRows(const Product *p) { multiplyStrip(p, 6, false); }
static __attribute__((noinline)) void multiplyFourRows(const Product *p) { multiplyStrip(p, 4, false); }
static __attribute__((noinline)) void multiplyTwoRows(const Product *p) { multiplyStrip(p, 2, false); }
static __attribute__((noinline)) USES_PAIRS void multiplySixInPairs(const Product *p) { multiplyStrip(p, 6, true); }
static __attribute__((noinline)) USES_PAIRS void multiplyFourInPairs(const Product *p) { multiplyStrip(p, 4, true); }
static __attribute__((noinline)) USES_PAIRS void multiplyTwoInPairs(const Product *p) { multiplyStrip(p, 2, true); }

/* If each step of A's depth has a cache line of its own, B pushes the strip out of the first-level cache at every
 * panel. A copy fills few lines. */
static void multiplyPackedStrip(Product p)
{
    _Alignas(CACHE_LINE) float strip[DEPTH_BLOCK * STRIP];
    const float *a = p.a + p.aRows[0];
    bool adjoin = p.rows == STRIP;
    for (int i = 1; adjoin && i < STRIP; i++)
        adjoin = p.aRows[i] == p.aRows[0] + i;
    for (Index k = 0; k < p.depth; k++)
        if (adjoin) {
            memcpy(strip + k * STRIP, a + p.aDepth[k], STRIP * sizeof(float));
        } else {
            UNROLL for (int i = 0; i < STRIP; i++)
                strip[k * STRIP + i] = p.a[p.aRows[lesser(i, p.rows - 1)] + p.aDepth[k]];
        }
    p.a = strip, p.aRows = stripRows, p.aDepth = stripDepths;
    (p.rows > 4 ? multiplySixRows : multiplyFourRows)(&p);
}

static void multiplyBlock(Product block)
{
    /* The strips fetch a part of the next block of B each, so that it arrives behind the arithmetic. */
    block.pace = block.bNext && block.bRow <= PANEL ? ceilDiv(block.bRow, ceilDiv(block.rows, STRIP)) : 0;
    const Index spread = block.aDepth[block.depth - 1] - block.aDepth[0];
    const bool packs = block.depth > 1 && block.aDepth[1] - block.aDepth[0] > 1 && spread >= 2 * LINE_FLOATS * block.depth && block.columns >= 4 * PANEL;

    /* Short rows of A end before the hardware begins to prefetch them, so each panel asks for a part of the next strip. */
    const bool isDense = block.depth > 1 && block.aDepth[1] - block.aDepth[0] == 1;
    const bool fetchesA = isDense && block.rows > 1 && block.aRows[1] - block.aRows[0] >= 2 * LINE_FLOATS;
    const Index aPace = fetchesA ? roundUp(ceilDiv(block.depth, ceilDiv(block.columns, PANEL)), LINE_FLOATS) : 0;
    for (Index left = block.rows; left > 0; left -= block.rows) {
        block.aPace = left >= 2 * TALL_STRIP ? aPace : 0;
        /* Two rows are too few to hide the latency of a multiply-add, so eight go as four and four. */
        block.rows = left == 7 || left == 8 ? 4 : lesser(left, STRIP);
        if (block.columns <= LANES && left > STRIP)
            block.rows = left == 9 || left == 10 ? STRIP : lesser(left, TALL_STRIP);
        if (block.rows > STRIP)
            multiplyEightRows(&block);
        else if (packs && block.rows > 2)
            multiplyPackedStrip(block);
        else if (block.rows > 4)
            multiplySixRows(&block);
        else if (block.rows > 2)
            multiplyFourRows(&block);
        else
            multiplyTwoRows(&block);
        block.aRows += block.rows;
        block.cRows += block.rows;
        block.bNext += block.depth * block.pace;
    }
}

static __attribute__((noinline)) void multiplyBlockInPairs(Product block)
{
    enum { ROW = PAIRED_DEPTH / 2 };
    static const Index denseRows[STRIP] = {0, ROW, 2 * ROW, 3 * ROW, 4 * ROW, 5 * ROW};
    _Alignas(CACHE_LINE) float a[STRIP * ROW + LANES], b[PAIRED_BLOCK_FLOATS / 2];
    const Index pairs = ceilDiv(block.depth, 2);
    const bool byRows = block.rows > 1 && block.aRows[1] - block.aRows[0] == 1;
    pairColumns(&block, pairs, b);

    Product words = block;
    words.depth = pairs, words.a = a, words.b = b, words.bRow = PANEL, words.bPanel = pairs * PANEL;
    words.aRows = byRows ? stripRows : denseRows, words.aDepth = byRows ? stripDepths : denseDepths;
    for (Index left = block.rows; left > 0; left -= STRIP, block.aRows += STRIP, words.cRows += STRIP) {
        words.rows = block.rows = lesser(left, STRIP);
        if (byRows)
            pairAlongRows(&block, pairs, a);
        else
            pairAlongDepth(&block, pairs, a);
        (left > 4 ? multiplySixInPairs : left > 2 ? multiplyFourInPairs : multiplyTwoInPairs)(&words);
    }
}

EXPORT Index bfloat16Support(void) { return pairSupport(); }

static bool skipsZeros(const Product *p)
{
    const Skipping skipping = {
        .a = {p->a, {p->aRows}, {p->aDepth}, p->rows}, .b = {p->b, {NULL, 1, p->bPanel}, evenSide(p->bRow), p->columns},
        .depth = p->depth, .c = p->c, .cRows = {p->cRows}, .cColumns = {NULL, 1, p->cPanel},
        .bias = p->bias, .alpha = 1, .accumulate = p->accumulate, .relu = p->relu,
    };
    const Skipped skipped = worthSkipping(&skipping, p->rows, p->columns);
    if (skipped)
        multiplySkipping(&skipping, skipped, p->room);
    return skipped;
}

void multiply(const Product *product)
{
    const bool inPairs = product->bfloat16;
    if (product->room && skipsZeros(product))
        return;
    Index depthBlock = evenBlock(product->depth, inPairs ? PAIRED_DEPTH : DEPTH_BLOCK, inPairs ? 2 * LANES : 1);
    Index mostColumns = inPairs ? PAIRED_BLOCK_FLOATS / depthBlock / PANEL * PANEL : B_BLOCK_FLOATS / depthBlock;
    Index columnBlock = evenBlock(product->columns, mostColumns, PANEL);

    for (Index j = 0; j < product->columns; j += columnBlock)
        for (Index k = 0; k < product->depth; k += depthBlock) {
            Product block = *product;
            block.columns = lesser(columnBlock, product->columns - j);
            block.depth = lesser(depthBlock, product->depth - k);
            block.aDepth += k;
            Index start = j / PANEL * product->bPanel + k * product->bRow;
            block.b += start;
            if (k + depthBlock < product->depth)
                block.bNext = depthBlock * product->bRow;
            else if (j + columnBlock < product->columns)
                block.bNext = (j + columnBlock) / PANEL * product->bPanel - start;
            else if (product->bNext)
                block.bNext -= start;
            block.c += j / PANEL * product->cPanel;
            block.accumulate |= k > 0;
            block.bias = k == 0 && product->bias ? product->bias + j : NULL;
            block.relu &= k + block.depth == product->depth;
            (inPairs ? multiplyBlockInPairs : multiplyBlock)(block);
        }
}

void packPanels(Panels panels, const float *b, Index bRow, bool transposed, Index depth, Index columns)
{
    const Index width = panels.width, panelFloats = panels.panelFloats;
    if (transposed) {
        if (columns % LANES)
            memset(panels.data + columns / PANEL * panelFloats, 0, depth * width * sizeof(float));
        for (Index j = 0; j < columns; j += PANEL)
            transposeBlock(panels.data + j / PANEL * panelFloats, width, b + j * bRow, bRow, lesser(PANEL, columns - j),
                           depth);
        return;
    }
    for (Index k = 0; k < depth; k++, b += bRow) {
        float *to = panels.data + k * width;
        Index j = 0;
        for (; j + PANEL <= columns; j += PANEL, to += panelFloats)
            UNROLL for (int v = 0; v < PANEL; v += LANES) {
                prefetchL1(b, PREFETCH_ROWS * bRow + j + v);
                store(to + v, load(b + j + v, LANES), LANES);
            }
        for (Index v = 0; j + v < columns; v += LANES)
            store(to + v, load(b + j + v, columns - j - v), LANES);
    }
}
