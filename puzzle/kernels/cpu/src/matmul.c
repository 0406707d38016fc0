/* The general matrix product: cuts C into blocks for the threads, and packs the operands for multiply(). */
#include "product.h"
#include "threads.h"

#define ROW_BLOCK 96
#define FEW_ROWS 32
#define PREFETCH_ROWS 8

/* c = alpha * a b + beta * c + bias, then ReLU if asked.
 *
 * a: (rows, depth), b: (depth, columns), each row-major or, if flagged, stored as its transpose.
 * c: (rows, columns), row-major, overlapping neither. bias: (columns,) or NULL. No size is zero.
 * a, b and c each hold `matrices` of them, one after another. */
typedef struct {
    Index matrices, rows, columns, depth, aTransposed, bTransposed, relu, threads;
    const float *a, *b, *bias;
    float *c;
    float alpha, beta;
} Matmul;

typedef struct {
    Matmul m;
    Index tasksEach, taskRows, taskColumns, depthBlock, packedARow, packedAFloats, packedBFloats;
    Index *aRows, *aDepth, *cRows;
    float *packedA, *packedB;
} Plan;

/* Read in place, a transposed A would put each step of the depth in the same cache set. */
static void packTransposedA(const Plan *plan, float *packed, const float *a, Index depth, Index rows)
{
    for (Index k = 0; k < depth; k++)
        FOR_VECTORS(i, count, 0, rows, {
            needSoon(a, (k + PREFETCH_ROWS) * plan->m.rows + i);
            store(packed + k * plan->packedARow + i, load(a + k * plan->m.rows + i, count), LANES);
        });
}

static void scaleBlock(float *c, Index cRow, Index rows, Index columns, float factor)
{
    for (Index i = 0; i < rows; i++)
        for (Index j = 0; j < columns; j++)
            c[i * cRow + j] *= factor;
}

static void multiplyTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    Matmul one = plan->m, *m = &one;
    Index matrix = task / plan->tasksEach;
    task %= plan->tasksEach;
    m->a += matrix * m->rows * m->depth;
    m->b += matrix * m->depth * m->columns;
    m->c += matrix * m->rows * m->columns;

    Index across = ceilDiv(m->columns, plan->taskColumns);
    Index firstRow = task / across * plan->taskRows, endRow = lesser(firstRow + plan->taskRows, m->rows);
    Index j0 = task % across * plan->taskColumns, columns = lesser(plan->taskColumns, m->columns - j0);
    float *packedA = plan->packedA + worker * plan->packedAFloats;
    float *packedB = plan->packedB + worker * plan->packedBFloats;

    if (m->beta != 0.0f && m->beta != 1.0f)
        scaleBlock(m->c + firstRow * m->columns + j0, m->columns, endRow - firstRow, columns, m->beta);

    for (Index k0 = 0; k0 < m->depth; k0 += plan->depthBlock) {
        Index depth = lesser(plan->depthBlock, m->depth - k0), width = panelWidth(columns);
        Index panelFloats = depth * width + LINE_FLOATS;
        packPanels((Panels){packedB, width, panelFloats}, m->b + (m->bTransposed ? j0 * m->depth + k0 : k0 * m->columns + j0), m->bTransposed ? m->depth : m->columns, m->bTransposed, depth, columns);
        if (m->alpha != 1.0f)
            scaleBlock(packedB, panelFloats, ceilDiv(columns, PANEL), depth * width, m->alpha);

        for (Index i0 = firstRow; i0 < endRow; i0 += ROW_BLOCK) {
            Product product = {
                .rows = lesser(ROW_BLOCK, endRow - i0), .columns = columns, .depth = depth,
                .a = m->aTransposed ? packedA : m->a + i0 * m->depth + k0,
                .aRows = plan->aRows, .aDepth = plan->aDepth,
                .b = packedB, .bRow = width, .bPanel = panelFloats,
                .c = m->c + i0 * m->columns + j0, .cRows = plan->cRows, .cPanel = PANEL,
                .accumulate = k0 > 0 || m->beta != 0.0f,
                .bias = m->bias && k0 == 0 ? m->bias + j0 : NULL, .relu = m->relu && k0 + depth == m->depth,
            };
            if (m->aTransposed)
                packTransposedA(plan, packedA, m->a + k0 * m->rows + i0, depth, product.rows);
            multiply(&product);
        }
    }
}

static void chooseBlocks(Plan *plan)
{
    const Matmul *m = &plan->m;

    /* With few rows the time goes to reading B, which is fastest in long runs of its memory. */
    Index mostDepth = m->rows > FEW_ROWS ? DEPTH_BLOCK : m->bTransposed ? 4 * DEPTH_BLOCK : DEPTH_BLOCK / 4;
    plan->depthBlock = evenBlock(m->depth, mostDepth, 1);

    /* Threads share out the columns where they can, so that no block of B is packed twice. */
    Index across = ceilDiv(m->columns, greater(PANEL, B_BLOCK_FLOATS / plan->depthBlock));
    if (m->columns >= m->rows)
        across = roundUp(across, m->threads);
    plan->taskColumns = roundUp(ceilDiv(m->columns, across), PANEL);
    across = ceilDiv(m->columns, plan->taskColumns);

    bool balanced = across % m->threads == 0 || across >= 8 * m->threads;
    Index down = balanced ? 1 : lesser(m->threads, ceilDiv(m->rows, 4 * STRIP));
    plan->taskRows = roundUp(ceilDiv(m->rows, down), STRIP);
}

EXPORT Index matmul(const Matmul *m, char *workspace)
{
    Plan plan = {.m = *m, .packedARow = staggered(ROW_BLOCK)};
    double cycles = (double)m->matrices * (m->rows + 8) * m->columns * m->depth / (2 * LANES);
    Index threads = usefulThreads(cycles, m->threads);
    plan.m.threads = ceilDiv(threads, m->matrices); /* Those that share one matrix. */
    chooseBlocks(&plan);
    plan.packedAFloats = m->aTransposed ? plan.depthBlock * plan.packedARow : 0;
    plan.packedBFloats = ceilDiv(plan.taskColumns, PANEL) * (plan.depthBlock * PANEL + LINE_FLOATS);

    Arena arena = {workspace, 0};
    plan.aRows = takeMultiples(&arena, ROW_BLOCK, m->aTransposed ? 1 : m->depth);
    plan.cRows = takeMultiples(&arena, ROW_BLOCK, m->columns);
    plan.aDepth = takeMultiples(&arena, plan.depthBlock, m->aTransposed ? plan.packedARow : 1);
    plan.packedA = takeFloats(&arena, threads * plan.packedAFloats);
    plan.packedB = takeFloats(&arena, threads * plan.packedBFloats);
    if (workspace) {
        plan.tasksEach = ceilDiv(m->rows, plan.taskRows) * ceilDiv(m->columns, plan.taskColumns);
        parallelFor(multiplyTask, &plan, m->matrices * plan.tasksEach, threads);
    }
    return arena.used;
}
