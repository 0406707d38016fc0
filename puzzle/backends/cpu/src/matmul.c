/* The general matrix product: cuts C into blocks for the threads, and packs the operands for multiply(). */
#include "matmul.h"

#include "skipping.h"
#include "threads.h"

#define ROW_BLOCK 96
#define FEW_ROWS 32
#define LONG_ROW 1024
#define STREAMED_DEPTH (32 * 1024) /* Beyond it, the sum of so many shallow blocks would drift. */
#define TRANSPOSED_DEPTH (LANES == 16 ? 320 : 256)
#define PREFETCH_ROWS 8
#define FEWEST_SUMMED 128 /* Of the depth, in a part that has a C of its own. */
#define SUMMED_FLOATS 2048
#define PACKED_ROWS (LANES == 16 ? 2 * STRIP : STRIP)

/* Cutting the rows, the columns or the depth repeats the work on the face across that side. In multiply-adds for each of
 * its elements: B is packed again; A is read again, and two cores contend for the rows of C; or C is summed again. */
#define ROW_CUT_COST 20.0
#define COLUMN_CUT_COST 32.0
#define DEPTH_CUT_COST 40.0

typedef struct {
    Matmul m;
    Index rowParts, columnParts, depthParts; /* Each thread starts on a part of its own. */
    Index down, across; /* The tasks along the rows and the columns of one part. */
    Index depthBlock, stripFloats, packedAFloats, packedBFloats;
    bool streamsB;
    Skipped skipped;
    Index *aRows, *aDepth, *cRows;
    const float **lastPacked; /* For each worker, where the block of B that it holds begins. */
    float *packedA, *packedB, *rooms; /* The last takes the place of the other two where zeros are skipped. */
    float *partSums; /* Each part of the depth but the first has a C of its own here. */
} Plan;

/* Read in place, a transposed A would put each step of the depth in the same cache set. It is packed a strip or
 * two at a time, so that each fills few lines. */
static void packTransposedA(const Plan *plan, float *packed, const float *a, Index depth, Index rows)
{
    const Index aRow = plan->m.rows, stripFloats = plan->stripFloats;
    for (Index k = 0; k < depth; k++, a += aRow, packed += PACKED_ROWS)
        for (Index i = 0, at = 0; i < rows; i += PACKED_ROWS, at += stripFloats) {
            prefetchL1(a, PREFETCH_ROWS * aRow + i);
            for (Index j = 0; j < PACKED_ROWS && i + j < rows; j += LANES)
                store(packed + at + j, load(a + i + j, rows - i - j), LANES);
        }
}

static void scaleBlock(float *c, Index cRow, Index rows, Index columns, float factor)
{
    for (Index i = 0; i < rows; i++)
        for (Index j = 0; j < columns; j++)
            c[i * cRow + j] *= factor;
}

/* A block of B, times alpha. Tasks below one another find it packed already. */
static Panels blockOfB(const Plan *plan, Index worker, const float *b, Index k0, Index depth, Index j0, Index columns)
{
    const Matmul *m = &plan->m;
    b += m->bTransposed ? j0 * m->depth + k0 : k0 * m->columns + j0;
    if (plan->streamsB && k0 + depth < m->depth) /* The last rows cannot be read up to a whole vector. */
        return (Panels){(float *)b, m->columns, PANEL};

    Panels panels = {plan->packedB + worker * plan->packedBFloats, panelWidth(columns),
                     staggered(depth * panelWidth(columns))};
    if (plan->lastPacked[worker * LINE_FLOATS] != b) {
        plan->lastPacked[worker * LINE_FLOATS] = b;
        packPanels(panels, b, m->bTransposed ? m->depth : m->columns, m->bTransposed, depth, columns);
        if (m->alpha != 1.0f)
            scaleBlock(panels.data, panels.panelFloats, ceilDiv(columns, PANEL), depth * panels.width, m->alpha);
    }
    return panels;
}

/* The first matrix of the stack. */
static Skipping asSkipping(const Matmul *m)
{
    return (Skipping){
        .a = {m->a, evenSide(m->aTransposed ? 1 : m->depth), evenSide(m->aTransposed ? m->rows : 1), m->rows},
        .b = {m->b, evenSide(m->bTransposed ? m->depth : 1), evenSide(m->bTransposed ? 1 : m->columns), m->columns},
        .depth = m->depth, .cRows = evenSide(m->columns), .cColumns = evenSide(1), .alpha = m->alpha, .relu = m->relu,
    };
}

INLINE Index takeDigit(Index *number, Index base)
{
    const Index digit = *number % base;
    *number /= base;
    return digit;
}

/* Where one of some nearly equal pieces of a side begins. They are made of whole units. */
INLINE Index edgeOf(Index length, Index unit, Index piece, Index pieces)
{
    return lesser(partStart(ceilDiv(length, unit), piece, pieces) * unit, length);
}

static void multiplyTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Matmul *m = &plan->m;
    const Index size = m->rows * m->columns, down = plan->rowParts * plan->down, across = plan->columnParts * plan->across;
    const Index rowInPart = takeDigit(&task, plan->down), columnInPart = takeDigit(&task, plan->across);
    const Index column = takeDigit(&task, plan->columnParts) * plan->across + columnInPart;
    const Index row = takeDigit(&task, plan->rowParts) * plan->down + rowInPart;
    const Index part = takeDigit(&task, plan->depthParts), matrix = task;
    const Index firstRow = edgeOf(m->rows, STRIP, row, down), endRow = edgeOf(m->rows, STRIP, row + 1, down);
    const Index j0 = edgeOf(m->columns, PANEL, column, across), columns = edgeOf(m->columns, PANEL, column + 1, across) - j0;
    const Index firstK = partStart(m->depth, part, plan->depthParts), endK = partStart(m->depth, part + 1, plan->depthParts);
    const float *a = m->a + matrix * m->rows * m->depth, *b = m->b + matrix * m->depth * m->columns;
    const float beta = part ? 0 : m->beta;
    float *c = (part ? plan->partSums + (part - 1) * size : m->c + matrix * size) + j0;
    float *packedA = plan->packedA + worker * plan->packedAFloats;

    if (!columns) /* There are more tasks across than panels. */
        return;
    if (beta != 0.0f && beta != 1.0f)
        scaleBlock(c + firstRow * m->columns, m->columns, endRow - firstRow, columns, beta);

    if (plan->skipped) {
        Skipping p = asSkipping(m);
        p.a.data = a + firstRow * p.a.lines.step + firstK * p.a.depth.step, p.a.count = endRow - firstRow;
        p.b.data = b + j0 * p.b.lines.step + firstK * p.b.depth.step, p.b.count = columns;
        p.depth = endK - firstK, p.c = c + firstRow * m->columns;
        p.bias = m->bias && !part ? m->bias + j0 : NULL, p.accumulate = beta != 0.0f;
        multiplySkipping(&p, plan->skipped, roomOf(plan->rooms, worker));
        return;
    }
    for (Index k0 = firstK; k0 < endK; k0 += plan->depthBlock) {
        Index depth = lesser(plan->depthBlock, endK - k0);
        Panels panels = blockOfB(plan, worker, b, k0, depth, j0, columns);
        for (Index i0 = firstRow; i0 < endRow; i0 += ROW_BLOCK) {
            Index rows = lesser(ROW_BLOCK, endRow - i0);
            if (m->aTransposed)
                packTransposedA(plan, packedA, a + k0 * m->rows + i0, depth, rows);
            multiply(&(Product){
                .rows = rows, .columns = columns, .depth = depth,
                .a = m->aTransposed ? packedA : a + i0 * m->depth + k0, .aRows = plan->aRows, .aDepth = plan->aDepth,
                .b = panels.data, .bRow = panels.width, .bPanel = panels.panelFloats,
                .c = c + i0 * m->columns, .cRows = plan->cRows, .cPanel = PANEL,
                .accumulate = k0 > firstK || beta != 0.0f, .bfloat16 = m->bfloat16,
                .bias = m->bias && k0 == 0 ? m->bias + j0 : NULL, .relu = m->relu && k0 + depth == m->depth,
            });
        }
    }
}

static void addPartsTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Index size = plan->m.rows * plan->m.columns, end = lesser((task + 1) * SUMMED_FLOATS, size);
    for (Index part = 1; part < plan->depthParts; part++)
        for (Index i = task * SUMMED_FLOATS; i < end; i++)
            plan->m.c[i] += plan->partSums[(part - 1) * size + i];
}

/* Each prime factor of the threads cuts the side where that repeats the smallest share of the work. */
static void shareOut(Plan *plan, Index threads)
{
    const Matmul *m = &plan->m;
    const Index strips = ceilDiv(m->rows, STRIP), panels = ceilDiv(m->columns, PANEL);
    const Index runs = m->matrices == 1 && !m->relu ? m->depth / FEWEST_SUMMED : 1;
    plan->rowParts = plan->columnParts = plan->depthParts = 1;
    for (Index factor = 2; threads > 1; factor++)
        for (; threads % factor == 0; threads /= factor) {
            const double rows = plan->rowParts < strips ? m->rows / ROW_CUT_COST / plan->rowParts : 0;
            const double columns = plan->columnParts < panels ? m->columns / COLUMN_CUT_COST / plan->columnParts : 0;
            const double depth = plan->depthParts * factor <= runs ? m->depth / DEPTH_CUT_COST / plan->depthParts : 0;
            if (depth > rows && depth > columns)
                plan->depthParts *= factor;
            else if (columns > rows)
                plan->columnParts = lesser(plan->columnParts * factor, panels);
            else
                plan->rowParts = lesser(plan->rowParts * factor, strips);
        }
}

static void chooseBlocks(Plan *plan)
{
    const Matmul *m = &plan->m;

    /* With few rows the time goes to reading B, which is fastest in place, a few long rows at a time. */
    plan->streamsB = m->rows <= FEW_ROWS && !m->bTransposed && m->columns > LONG_ROW && m->alpha == 1.0f &&
                     m->depth <= STREAMED_DEPTH;
    Index mostDepth = plan->streamsB ? clamp(m->rows, 8, 32) : m->aTransposed ? TRANSPOSED_DEPTH : DEPTH_BLOCK;
    plan->depthBlock = evenBlock(ceilDiv(m->depth, plan->depthParts), mostDepth, 1);

    const Index mostPanels = greater(1, B_BLOCK_FLOATS / plan->depthBlock / PANEL);
    plan->across = ceilDiv(ceilDiv(m->columns, PANEL), plan->columnParts * mostPanels);

    /* If the depth is one block, B is not packed again for the next task, and so tasks can be small. */
    const bool keepsB = m->threads > 1 && m->depth <= plan->depthBlock * plan->depthParts;
    plan->down = keepsB ? clamp(m->rows / plan->rowParts / (4 * STRIP), 1, ceilDiv(12, plan->across)) : 1;
}

/* Skipping copies both operands for each task, so it has tasks of its own, as large as the threads allow. */
static void considerSkipping(Plan *plan)
{
    const Matmul *m = &plan->m;
    const Index down = ceilDiv(m->rows, plan->rowParts * SKIPPING_COLUMNS);
    const Index across = ceilDiv(m->columns, plan->columnParts * SKIPPING_COLUMNS);
    const Skipping whole = asSkipping(m);
    plan->skipped = worthSkipping(&whole, m->rows / plan->rowParts / down, m->columns / plan->columnParts / across);
    if (plan->skipped)
        plan->down = down, plan->across = across;
}

EXPORT Index matmul(const Matmul *m, char *workspace)
{
    Plan plan = {.m = *m};
    double cycles = (double)m->matrices * (m->rows + 8) * roundUp(m->columns, LANES) * (m->depth + 8) / (2 * LANES);
    const Index threads = plan.m.threads = usefulThreads(cycles, m->threads);
    shareOut(&plan, ceilDiv(threads, m->matrices));
    chooseBlocks(&plan);
    plan.stripFloats = staggered(plan.depthBlock * PACKED_ROWS + LANES);
    plan.packedAFloats = m->aTransposed ? apart(ROW_BLOCK / PACKED_ROWS * plan.stripFloats) : 0;
    const Index taskPanels = ceilDiv(ceilDiv(m->columns, PANEL), plan.columnParts * plan.across);
    plan.packedBFloats = apart(taskPanels * staggered(plan.depthBlock * PANEL));

    Arena arena = {workspace, 0};
    plan.aRows = takeMultiples(&arena, ROW_BLOCK, m->aTransposed ? 1 : m->depth);
    plan.cRows = takeMultiples(&arena, ROW_BLOCK, m->columns);
    plan.aDepth = takeMultiples(&arena, plan.depthBlock, m->aTransposed ? PACKED_ROWS : 1);
    const bool considers = maySkip((double)m->rows * m->columns * m->depth, m->bfloat16);
    const Index roomFloats = greater(plan.packedAFloats + plan.packedBFloats, considers * apart(SKIPPING_FLOATS));
    plan.rooms = takeFloats(&arena, threads * roomFloats);
    plan.partSums = takeFloats(&arena, (plan.depthParts - 1) * m->rows * m->columns);
    plan.lastPacked = take(&arena, threads * LINE_FLOATS * sizeof(float *));
    if (workspace) {
        if (considers)
            considerSkipping(&plan);
        plan.packedA = plan.rooms, plan.packedB = plan.rooms + threads * plan.packedAFloats;
        for (Index i = 0; m->aTransposed && i < ROW_BLOCK; i++)
            plan.aRows[i] = i / PACKED_ROWS * plan.stripFloats + i % PACKED_ROWS;
        memset(plan.lastPacked, 0, threads * LINE_FLOATS * sizeof(float *));
        const Index parts = m->matrices * plan.depthParts * plan.rowParts * plan.columnParts;
        parallelFor(multiplyTask, &plan, parts * plan.down * plan.across, threads);
        if (plan.depthParts > 1)
            parallelFor(addPartsTask, &plan, ceilDiv(m->rows * m->columns, SUMMED_FLOATS), threads);
    }
    return arena.used;
}
