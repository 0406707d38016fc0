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
#define SUMMED_FLOATS 2048
#define PACKED_ROWS (LANES == 16 ? 2 * STRIP : STRIP)

typedef struct {
    Matmul m;
    Index depthParts, tasksEach, taskRows, taskColumns, depthBlock, stripFloats, packedAFloats, packedBFloats;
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

static void multiplyTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Matmul *m = &plan->m;
    const Index matrix = task / plan->tasksEach / plan->depthParts, part = task / plan->tasksEach % plan->depthParts;
    const Index down = ceilDiv(m->rows, plan->taskRows), size = m->rows * m->columns;
    const Index firstK = partStart(m->depth, part, plan->depthParts), endK = partStart(m->depth, part + 1, plan->depthParts);
    const float *a = m->a + matrix * m->rows * m->depth, *b = m->b + matrix * m->depth * m->columns;
    const float beta = part ? 0 : m->beta;
    Index firstRow = task % down * plan->taskRows, endRow = lesser(firstRow + plan->taskRows, m->rows);
    Index j0 = task % plan->tasksEach / down * plan->taskColumns, columns = lesser(plan->taskColumns, m->columns - j0);
    float *c = (part ? plan->partSums + (part - 1) * size : m->c + matrix * size) + j0;
    float *packedA = plan->packedA + worker * plan->packedAFloats;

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

/* A small C with a great depth, as a weight's gradient has, is shared out along that. Threads then read no operand twice. */
static Index depthPartsOf(const Matmul *m, Index threads)
{
    Index parts = lesser(threads, m->depth / greater(2 * greater(m->rows, m->columns), TRANSPOSED_DEPTH));
    while (parts > 1 && threads % parts)
        parts--;
    return m->matrices == 1 && !m->relu ? greater(1, parts) : 1;
}

static void chooseBlocks(Plan *plan)
{
    const Matmul *m = &plan->m;

    /* With few rows the time goes to reading B, which is fastest in place, a few long rows at a time. */
    plan->streamsB = m->rows <= FEW_ROWS && !m->bTransposed && m->columns > LONG_ROW && m->alpha == 1.0f &&
                     m->depth <= STREAMED_DEPTH;
    Index mostDepth = plan->streamsB ? clamp(m->rows, 8, 32) : m->aTransposed ? TRANSPOSED_DEPTH : DEPTH_BLOCK;
    plan->depthBlock = evenBlock(ceilDiv(m->depth, plan->depthParts), mostDepth, 1);

    /* Threads share out the longer side, since the operand along the other is read by them all. */
    Index across = ceilDiv(m->columns, greater(PANEL, B_BLOCK_FLOATS / plan->depthBlock / PANEL * PANEL));
    if (m->columns > m->rows)
        across = roundUp(across, m->threads);
    plan->taskColumns = roundUp(ceilDiv(m->columns, across), PANEL);
    across = ceilDiv(m->columns, plan->taskColumns);

    /* If the depth is one block, B is not packed again for the next task, and so tasks can be small. */
    bool balanced = across % m->threads == 0 || across >= 8 * m->threads;
    Index down = m->depth == plan->depthBlock ? ceilDiv(12 * m->threads, across) : balanced ? 1 : m->threads;
    plan->taskRows = roundUp(ceilDiv(m->rows, m->threads == 1 ? 1 : down), 4 * STRIP);

    /* Rounding may leave fewer tasks than threads. */
    while (ceilDiv(m->rows, plan->taskRows) * ceilDiv(m->columns, plan->taskColumns) < m->threads)
        if (plan->taskColumns > greater(PANEL, plan->taskRows / 2))
            plan->taskColumns = roundUp(plan->taskColumns / 2, PANEL);
        else if (plan->taskRows > STRIP)
            plan->taskRows = roundUp(plan->taskRows / 2, STRIP);
        else
            break;
}

/* Skipping copies both operands for each task, so it has tasks of its own, as large as the threads allow. */
static void considerSkipping(Plan *plan)
{
    const Matmul *m = &plan->m;
    Index down = ceilDiv(m->rows, SKIPPING_COLUMNS), across = ceilDiv(m->columns, SKIPPING_COLUMNS);
    while (down * across % m->threads && down * across < 4 * m->threads)
        *(m->rows / down >= m->columns / across ? &down : &across) *= 2;
    const Index rows = ceilDiv(m->rows, down), columns = ceilDiv(m->columns, across);
    const Skipping whole = asSkipping(m);
    if ((plan->skipped = worthSkipping(&whole, rows, columns)))
        plan->taskRows = rows, plan->taskColumns = roundUp(columns, LANES);
}

EXPORT Index matmul(const Matmul *m, char *workspace)
{
    Plan plan = {.m = *m};
    double cycles = (double)m->matrices * (m->rows + 8) * roundUp(m->columns, LANES) * (m->depth + 8) / (2 * LANES);
    Index threads = usefulThreads(cycles, m->threads);
    plan.depthParts = depthPartsOf(m, threads);
    plan.m.threads = ceilDiv(threads, m->matrices * plan.depthParts); /* Those that share one C. */
    chooseBlocks(&plan);
    plan.stripFloats = staggered(plan.depthBlock * PACKED_ROWS + LANES);
    plan.packedAFloats = m->aTransposed ? apart(ROW_BLOCK / PACKED_ROWS * plan.stripFloats) : 0;
    plan.packedBFloats = apart(ceilDiv(plan.taskColumns, PANEL) * staggered(plan.depthBlock * PANEL));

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
        plan.tasksEach = ceilDiv(m->rows, plan.taskRows) * ceilDiv(m->columns, plan.taskColumns);
        parallelFor(multiplyTask, &plan, m->matrices * plan.depthParts * plan.tasksEach, threads);
        if (plan.depthParts > 1)
            parallelFor(addPartsTask, &plan, ceilDiv(m->rows * m->columns, SUMMED_FLOATS), threads);
    }
    return arena.used;
}
