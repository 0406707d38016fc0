/* dw = windows of x, transposed, * dy. A task sums one slice of maps over one part of the pixels; the parts
 * are then added in order. Large filters give enough slices for the threads, and so need a single part. */
#include "direct.h"
#include "transpose.h"

#define SLICE_FLOATS (64 * 1024)
#define MOST_SLICE_MAPS 256
#define SUMMED_PIXELS 512

typedef struct {
    Conv conv;
    const float *x;
    Packed sums;
    Index *window, *sumRows;
    Index pixels, parts, sliceMaps, slices, blockRow, biasRow;
    float *blocks, *rooms;
    double *biasSums;
    Panels filters; /* This and the rest are for dx. */
    Index *blockRows, *maps;
} Plan;

static void addGroups(const Plan *plan, const Index *corners, Index pixels, Slice slice, const float *block,
                      float *sums, bool accumulate, Index worker)
{
    const Conv *conv = &plan->conv;
    for (Index first = slice.first, end; first < slice.end; first = end) {
        end = groupEnd(conv, slice, first);
        multiply(&(Product){
            .rows = windowSize(conv), .columns = end - first, .depth = pixels,
            .a = plan->x + first / groupOutMaps(conv) * groupInMaps(conv), .aRows = plan->window, .aDepth = corners,
            .b = block + first - slice.first, .bRow = plan->blockRow, .bPanel = PANEL,
            .c = sums + packedOffset(conv, &plan->sums, first), .cRows = plan->sumRows,
            .cPanel = plan->sums.panelFloats, .accumulate = accumulate, .bfloat16 = conv->bfloat16,
            .room = roomOf(plan->rooms, worker),
        });
    }
}

static Index sliceMapsOf(const Conv *conv)
{
    return clamp(SLICE_FLOATS / windowSize(conv) / PANEL * PANEL, 128, MOST_SLICE_MAPS);
}

bool isOneSlice(const Conv *conv) { return sliceCount(conv, sliceMapsOf(conv)) == 1; }

bool sharesPass(const Conv *conv) { return conv->dx && conv->dw && isPointwise(conv) && isOneSlice(conv); }

/* dx = dy * filters for some pixels, whose windows are their own maps. */
static void multiplyBack(const Plan *plan, const Index *corners, Index pixels, const float *block, Index worker)
{
    multiply(&(Product){
        .rows = pixels, .columns = plan->conv.inMaps, .depth = plan->conv.outMaps,
        .a = block, .aRows = plan->blockRows, .aDepth = plan->maps,
        .b = plan->filters.data, .bRow = plan->filters.width, .bPanel = plan->filters.panelFloats,
        .c = plan->conv.dx, .cRows = corners, .cPanel = PANEL, .bfloat16 = plan->conv.bfloat16,
        .room = roomOf(plan->rooms, worker),
    });
}

static void sumTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv conv = plan->conv;
    const Index part = task / plan->slices, blockRow = plan->blockRow;
    Slice slice = sliceAt(&plan->conv, plan->sliceMaps, task % plan->slices);
    Index start = partStart(plan->pixels, part, plan->parts), end = partStart(plan->pixels, part + 1, plan->parts);
    float *block = plan->blocks + worker * apart(SUMMED_PIXELS * blockRow);
    Index maps = slice.end - slice.first, corners[SUMMED_PIXELS];
    double biasSums[MOST_SLICE_MAPS] = {0};

    Cursor at = cursorAt(start, conv.outH >> conv.pool << conv.pool, conv.outW >> conv.pool << conv.pool);
    for (Index first = start; first < end; first += SUMMED_PIXELS) {
        Index pixels = lesser(SUMMED_PIXELS, end - first);
        for (Index i = 0; i < pixels; i++, advance(&at)) {
            corners[i] = windowOffset(&conv, paddedH(&conv), at.image, at.row, at.column);
            copyGradient(&conv, at.image, at.row, at.column, slice, block + i * blockRow);
        }
        for (Index map = 0; conv.dbias && map < maps; map += LANES) {
            Vec sum = {0};
            for (Index i = 0; i < pixels; i++)
                sum += load(block + i * blockRow + map, LANES);
            addToDoubles(biasSums + map, sum);
        }
        addGroups(plan, corners, pixels, slice, block, plan->sums.data + part * plan->sums.floats, first > start, worker);
        if (plan->maps)
            multiplyBack(plan, corners, pixels, block, worker);
    }
    memcpy(plan->biasSums + part * plan->biasRow + slice.first, biasSums, maps * sizeof(double));
}

static void blendTask(const void *job, Index index, Index worker)
{
    const Plan *plan = job;
    const Conv *conv = &plan->conv;
    const Index taps = tapsOf(conv), inMaps = groupInMaps(conv), width = plan->sums.width;
    const float scale = conv->scale, momentum = conv->momentum;
    const FilterPart own = filterPartAt(conv, index);

    for (Index first = own.slice.first, end; first < own.slice.end; first = end) {
        end = groupEnd(conv, own.slice, first);
        float *panel = plan->sums.data + packedOffset(conv, &plan->sums, first) + own.firstIn * width;
        for (Index part = 1; part < plan->parts; part++)
            for (float *rows = panel; rows < panel + taps * inMaps * width; rows += inMaps * width)
                for (float *row = rows; row < rows + own.ins * width; row += width)
                    for (Index lane = 0; lane < end - first; lane += LANES)
                        store(row + lane, load(row + lane, LANES) + load(row + part * plan->sums.floats + lane, LANES),
                              LANES);
        float *filters = conv->dw + (first * inMaps + own.firstIn) * taps;
        if (taps == 1)
            blendTransposed(filters, inMaps, panel, width, own.ins, end - first, scale, momentum);
        for (Index in = 0; taps > 1 && in < own.ins; in++)
            blendTransposed(filters + in * taps, inMaps * taps, panel + in * width, inMaps * width, taps, end - first,
                            scale, momentum);
    }
    if (index == 0)
        blendBiasGradient(conv, plan->biasSums, plan->parts, plan->biasRow);
}

Index directFilterGradient(const Conv *conv, char *workspace)
{
    Plan plan = {.conv = *conv, .biasRow = staggered(conv->outMaps)};
    Index threads = plan.conv.threads = directThreads(conv);
    plan.pixels = conv->images * (conv->outH >> conv->pool << conv->pool) * (conv->outW >> conv->pool << conv->pool);
    plan.sliceMaps = sliceMapsOf(conv);
    plan.slices = sliceCount(conv, plan.sliceMaps);
    Index tasks = balancedParts(directCycles(conv), windowSize(conv) * lesser(conv->outMaps, plan.sliceMaps) / 2,
                                threads);
    plan.parts = clamp(enoughParts(conv, tasks / plan.slices, threads), 1, plan.pixels);
    while (plan.parts * plan.slices % threads && plan.parts * plan.slices < 4 * threads && plan.parts < plan.pixels)
        plan.parts++;
    plan.blockRow = staggered(lesser(conv->outMaps, plan.sliceMaps) + (conv->groups > 1 ? LANES : 0));

    Arena arena = {workspace, 0};
    float *padded = takePadded(conv, &arena);
    plan.sums = takePacked(conv, &arena, plan.parts);
    plan.window = takeWindow(conv, &arena);
    plan.sumRows = takeMultiples(&arena, windowSize(conv), plan.sums.width);
    plan.blocks = takeFloats(&arena, threads * apart(SUMMED_PIXELS * plan.blockRow));
    plan.biasSums = takeDoubles(&arena, plan.parts * plan.biasRow);
    plan.rooms = takeRooms(conv, &arena, threads);
    if (sharesPass(conv)) {
        plan.filters = takePanels(&arena, conv->outMaps, conv->inMaps, 1);
        plan.blockRows = takeMultiples(&arena, SUMMED_PIXELS, plan.blockRow);
        plan.maps = takeMultiples(&arena, conv->outMaps, 1);
    }
    if (workspace) {
        if (plan.maps)
            packPanels(plan.filters, conv->w, conv->inMaps, false, conv->outMaps, conv->inMaps);
        plan.x = padInput(&plan.conv, padded);
        parallelFor(sumTask, &plan, plan.parts * plan.slices, threads);
        parallelFor(blendTask, &plan, filterPartCount(&plan.conv), usefulThreads(2.0 * plan.sums.floats, threads));
    }
    return arena.used;
}
