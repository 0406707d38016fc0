/* The steps of a recurrent layer. The weights are packed once. A step takes some samples and units through the product
 * and then, while they are at hand, through the cell's formula.
 *
 * Samples are independent, so given enough of them each thread takes its own through all time and waits for no other.
 * Otherwise the threads share out the units, keep their part of the weights in cache, and meet after every step. */
#include "elementwise.h"
#include "product.h"
#include "threads.h"

#define MOST_OPERANDS 20
#define ROW_BLOCK 96
#define CACHED_WEIGHTS (2 << 20) /* So many stay in the last-level cache. */

/* Feature j of sample n at step t is data[t * step + n * row + j]. */
typedef struct {
    Index step, row;
    float *data;
} Steps;

/* For each t: sums[t] += states[t - 1] * weights^T, unless t is 0; then `loop` over the operands at t.
 *
 * sequences: states (`depth` features), sums (gates * units), then the operands (`units` each).
 * weights: (gates * units, depth), or if `transposed` its transpose. No size is zero. */
typedef struct {
    Index steps, rows, units, gates, depth, transposed, operands, bfloat16, threads;
    const float *weights;
    const Steps *sequences;
    const Program *loop;
} Recurrence;

typedef struct {
    Recurrence r;
    Index step, panels, packSlices, slices, rowParts;
    Panels packed;
    Index *aRows, *aDepth, *cRows;
} Plan;

static Index unitStart(const Plan *plan, Index slice, Index slices)
{
    return lesser(partStart(plan->panels, slice, slices) * PANEL, plan->r.units);
}

static Panels panelsOf(const Plan *plan, Index gate, Index unit)
{
    Panels panels = plan->packed;
    panels.data += (gate * plan->panels + unit / PANEL) * panels.panelFloats;
    return panels;
}

static void packSlice(const void *job, Index slice, Index worker)
{
    const Plan *plan = job;
    const Recurrence *r = &plan->r;
    Index first = unitStart(plan, slice, plan->packSlices);
    Index units = unitStart(plan, slice + 1, plan->packSlices) - first;
    for (Index gate = 0, j = first; gate < r->gates; gate++, j += r->units)
        packPanels(panelsOf(plan, gate, first), r->weights + j * (r->transposed ? 1 : r->depth),
                   r->transposed ? r->gates * r->units : r->depth, !r->transposed, r->depth, units);
}

INLINE float *rowOf(Steps steps, Index step, Index row) { return steps.data + step * steps.step + row * steps.row; }

static void takeStep(const Plan *plan, Index t, Index slice, Index part)
{
    const Recurrence *r = &plan->r;
    const Index first = unitStart(plan, slice, plan->slices), end = unitStart(plan, slice + 1, plan->slices);
    const Index endRow = partStart(r->rows, part + 1, plan->rowParts);

    for (Index top = partStart(r->rows, part, plan->rowParts); top < endRow; top += ROW_BLOCK) {
        Index rows = lesser(ROW_BLOCK, endRow - top);
        for (Index gate = 0; t > 0 && gate < r->gates; gate++) {
            Panels b = panelsOf(plan, gate, first);
            multiply(&(Product){
                .rows = rows, .columns = end - first, .depth = r->depth,
                .a = rowOf(r->sequences[0], t - 1, top), .aRows = plan->aRows, .aDepth = plan->aDepth,
                .b = b.data, .bRow = b.width, .bPanel = b.panelFloats,
                .c = rowOf(r->sequences[1], t, top) + gate * r->units + first, .cRows = plan->cRows, .cPanel = PANEL,
                .accumulate = true, .bfloat16 = r->bfloat16,
            });
        }
        for (Index row = top; row < top + rows; row++) {
            void *arrays[MOST_OPERANDS];
            for (Index i = 0; i < r->operands; i++)
                arrays[i] = rowOf(r->sequences[2 + i], t, row);
            runProgram(r->loop, arrays, NULL, first, end);
        }
    }
}

static void stepTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    takeStep(plan, plan->step, task % plan->slices, task / plan->slices);
}

static void throughTimeTask(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    for (Index t = 0; t < plan->r.steps; t++)
        takeStep(plan, t, 0, part);
}

/* A thread with samples of its own reads all the weights at each step, which takes more samples to repay from memory. */
static bool takesOwnRows(const Recurrence *r, Index threads)
{
    return r->rows >= (r->gates * r->units * r->depth <= CACHED_WEIGHTS ? STRIP : 4 * STRIP) * threads;
}

EXPORT Index recur(const Recurrence *r, char *workspace)
{
    Plan plan = {.r = *r, .panels = ceilDiv(r->units, PANEL)};
    double cycles = (double)(r->rows + 4) * r->gates * r->units * (r->depth + 64) / (2 * LANES);
    Index threads = usefulThreads(cycles, r->threads);
    plan.packSlices = lesser(threads, plan.panels);
    plan.slices = takesOwnRows(r, threads) ? 1 : plan.packSlices;
    plan.rowParts = lesser(threads / plan.slices, r->rows);

    Arena arena = {workspace, 0};
    plan.packed = takePanels(&arena, r->depth, r->units, r->gates);
    plan.aRows = takeMultiples(&arena, ROW_BLOCK, r->sequences[0].row);
    plan.cRows = takeMultiples(&arena, ROW_BLOCK, r->sequences[1].row);
    plan.aDepth = takeMultiples(&arena, r->depth, 1);
    if (workspace) {
        parallelFor(packSlice, &plan, plan.packSlices, threads);
        if (plan.slices == 1)
            parallelFor(throughTimeTask, &plan, plan.rowParts, threads);
        else
            for (; plan.step < r->steps; plan.step++)
                parallelFor(stepTask, &plan, plan.slices * plan.rowParts, threads);
    }
    return arena.used;
}
