/* y = windows of x * filters. A task computes a block of pixels by a slice of maps: straight into y, or into scratch
 * memory if it must then be pooled. */
#include "direct.h"

#define SLICE_MAPS 512
#define SHORT_WINDOW 64
#define BLOCK_FLOATS (12 * 1024)

typedef struct {
    Conv conv;
    const float *x;
    Packed filters;
    Index *window, *blockRows;
    /* A cell is one pixel of y: a pixel of the convolution or, with pooling, four. */
    Index cells, blockCells, cellPixels, blockRow, sliceMaps, slices;
    float *blocks, *rooms;
} Plan;

static void multiplyGroups(const Plan *plan, const Index *corners, Index pixels, Slice slice, float *block, Index worker)
{
    const Conv *conv = &plan->conv;
    for (Index first = slice.first, end; first < slice.end; first = end) {
        end = groupEnd(conv, slice, first);
        multiply(&(Product){
            .rows = pixels, .columns = end - first, .depth = windowSize(conv),
            .a = plan->x + first / groupOutMaps(conv) * groupInMaps(conv), .aRows = corners, .aDepth = plan->window,
            .b = plan->filters.data + packedOffset(conv, &plan->filters, first),
            .bRow = plan->filters.width, .bPanel = plan->filters.panelFloats,
            .bNext = plan->blockCells >= plan->cells ? ceilDiv(end - first, PANEL) * plan->filters.panelFloats : 0,
            .c = block + first - slice.first, .cRows = plan->blockRows, .cPanel = PANEL,
            .accumulate = conv->shortcut != NULL, .bfloat16 = conv->bfloat16,
            .bias = conv->bias ? conv->bias + first : NULL, .relu = conv->relu && !conv->pool,
            .room = roomOf(plan->rooms, worker),
        });
    }
}

INLINE void poolVector(const Conv *conv, const float *sums, Index blockRow, Index offset, Index count)
{
    Vec window[4];
    UNROLL for (int position = 0; position < 4; position++)
        window[position] = load(sums + position * blockRow, count);
    storePooled(conv, offset, window, count);
}

static void forwardTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv conv = plan->conv;
    Slice slice = sliceAt(&plan->conv, plan->sliceMaps, task % plan->slices);
    Index firstCell = task / plan->slices * plan->blockCells, cells = lesser(plan->blockCells, plan->cells - firstCell);
    const Index cellPixels = plan->cellPixels, blockRow = plan->blockRow;
    float *block = conv.pool ? plan->blocks + worker * apart(plan->blockCells * cellPixels * blockRow)
                             : conv.y + firstCell * conv.outMaps + slice.first;

    Index corners[BLOCK_PIXELS], right = windowOffset(&conv, 0, 0, 0, 1), down = windowOffset(&conv, 0, 0, 1, 0);
    Cursor at = cursorAt(firstCell, conv.outH >> conv.pool, conv.outW >> conv.pool);
    for (Index *corner = corners; corner < corners + cells * cellPixels; corner += cellPixels, advance(&at)) {
        corner[0] = windowOffset(&conv, paddedH(&conv), at.image, at.row << conv.pool, at.column << conv.pool);
        if (conv.pool) {
            corner[1] = corner[0] + right;
            corner[2] = corner[0] + down;
            corner[3] = corner[2] + right;
        }
    }

    for (Index row = 0; conv.shortcut && row < cells * blockRow; row += blockRow)
        memcpy(block + row, conv.shortcut + (block - conv.y) + row, (slice.end - slice.first) * sizeof(float));
    multiplyGroups(plan, corners, cells * cellPixels, slice, block, worker);

    for (Index cell = firstCell; conv.pool && cell < firstCell + cells; cell++, block += cellPixels * blockRow)
        FOR_VECTORS(map, count, slice.first, slice.end,
            poolVector(&conv, block + map - slice.first, blockRow, cell * conv.outMaps + map, count));
}

EXPORT Index directPackedBytes(const Conv *conv) { return takePacked(conv, &(Arena){0}, 1).floats * sizeof(float); }

EXPORT Index directForward(const Conv *conv, char *workspace)
{
    Plan plan = {.conv = *conv, .cellPixels = conv->pool ? 4 : 1, .sliceMaps = SLICE_MAPS};
    Index threads = plan.conv.threads = directThreads(conv);
    plan.cells = conv->images * (conv->outH >> conv->pool) * (conv->outW >> conv->pool);

    /* Each block of pixels reads all its filters, so with few pixels the threads share out the maps instead. */
    Index tasks = threads > 1 ? 4 * threads : 1, blocks = ceilDiv(plan.cells * plan.cellPixels, BLOCK_PIXELS);
    while (plan.sliceMaps > PANEL && windowSize(conv) > SHORT_WINDOW
           && blocks * sliceCount(conv, plan.sliceMaps) < tasks)
        plan.sliceMaps /= 2;
    plan.slices = sliceCount(conv, plan.sliceMaps);
    plan.blockRow = conv->pool ? staggered(lesser(conv->outMaps, SLICE_MAPS)) : conv->outMaps;

    /* A short window wants a block that stays in the first-level cache; a long one, rows to reuse filters on. */
    Index pixels = BLOCK_PIXELS;
    if (conv->pool && windowSize(conv) <= SHORT_WINDOW)
        pixels = clamp(BLOCK_FLOATS / 2 / plan.blockRow, 24, BLOCK_PIXELS);
    pixels = lesser(pixels, ceilDiv(plan.cells * plan.cellPixels * plan.slices, tasks));
    pixels = evenBlock(plan.cells * plan.cellPixels, pixels, 1);
    plan.blockCells = roundUp(pixels, 2 * STRIP) / plan.cellPixels;

    Arena arena = {workspace, 0};
    float *padded = takePadded(conv, &arena);
    plan.filters = takePacked(conv, conv->packed ? &(Arena){conv->packed, 0} : &arena, 1);
    plan.window = takeWindow(conv, &arena);
    plan.blockRows = takeMultiples(&arena, BLOCK_PIXELS, plan.blockRow);
    plan.blocks = takeFloats(&arena, conv->pool * threads * apart(plan.blockCells * plan.cellPixels * plan.blockRow));
    plan.rooms = takeRooms(conv, &arena, threads);
    if (workspace) {
        plan.x = padInput(&plan.conv, padded);
        if (!conv->isPacked)
            packFilters(&plan.conv, &plan.filters);
        parallelFor(forwardTask, &plan, ceilDiv(plan.cells, plan.blockCells) * plan.slices, threads);
    }
    return arena.used;
}
