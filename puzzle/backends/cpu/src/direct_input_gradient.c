/* Windows of dx += dy * filters, transposed: the adjoint of the forward pass, so that no work goes into the
 * zeros that a stride or a border would put in dy.
 *
 * Windows overlap, so a task adds into a padded canvas of its own and copies out what it owns: a few whole
 * images, or a band of rows of one, for which it also computes the windows that reach in from outside.
 * If those are too few for the threads, it takes only a slice of their maps. */
#include "direct.h"
#include "sparse.h"
#include "transpose.h"

#define CANVAS_FLOATS (64 * 1024)
#define FEWEST_SPARSE_MAPS 16

typedef struct {
    Conv conv;
    /* A run is the taps whose maps lie side by side in dx; each run of each group is one product. */
    Index runTaps, runs, runLength;
    Packed filters;
    bool sparse;
    WindowVectors vectors;
    Index slices, taskImages, bandRows, bands, canvasRows, canvasFloats, blockRow;
    Index *blockRows, *maps, *runOffsets;
    float *canvases, *blocks, *windows, *rooms;
} Plan;

static Index spanH(const Conv *conv) { return (conv->sizeH - 1) * conv->dilationH + 1; }

/* Each run of each group has panels of (groupOutMaps, runLength). A task fills the rows of one output map. */
static void packFilter(const void *job, Index map, Index worker)
{
    const Plan *plan = job;
    const Conv *conv = &plan->conv;
    const Index inMaps = groupInMaps(conv), taps = tapsOf(conv), panelFloats = plan->filters.panelFloats;
    const Index runLength = plan->runLength, group = map / groupOutMaps(conv);
    float *byTaps = plan->windows + worker * apart(taps * inMaps);
    transposeBlock(byTaps, inMaps, conv->w + map * inMaps * taps, taps, inMaps, taps);
    for (Index run = 0; run < plan->runs; run++) {
        float *row = plan->filters.data + (group * plan->runs + run) * plan->filters.groupFloats
                     + map % groupOutMaps(conv) * plan->filters.width;
        FOR_VECTORS(j, count, 0, runLength,
            store(row + j / PANEL * panelFloats + j % PANEL, load(byTaps + run * runLength + j, count), LANES));
    }
}

static void addGroups(const Plan *plan, const Index *corners, Index pixels, const float *block, float *canvas,
                      Slice columns, Index worker)
{
    const Conv *conv = &plan->conv;
    for (Index group = 0; group < conv->groups; group++)
        for (Index run = 0; run < plan->runs; run++)
            multiply(&(Product){
                .rows = pixels, .columns = columns.end - columns.first, .depth = groupOutMaps(conv),
                .a = block + group * groupOutMaps(conv), .aRows = plan->blockRows, .aDepth = plan->maps,
                .b = plan->filters.data + (group * plan->runs + run) * plan->filters.groupFloats
                     + columns.first / PANEL * plan->filters.panelFloats,
                .bRow = plan->filters.width, .bPanel = plan->filters.panelFloats,
                .c = canvas + plan->runOffsets[run] + group * groupInMaps(conv) + columns.first,
                .cRows = corners, .cPanel = PANEL, .accumulate = !isPointwise(conv), .bfloat16 = conv->bfloat16,
                .room = roomOf(plan->rooms, worker),
            });
}

/* Windows that are single pixels do not overlap, and need no canvas. */
static void pointwiseTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv conv = plan->conv;
    const Index first = task * BLOCK_PIXELS;
    const Index pixels = lesser(BLOCK_PIXELS, conv.images * conv.outH * conv.outW - first);
    float *block = plan->blocks + worker * apart(BLOCK_PIXELS * plan->blockRow);
    Index corners[BLOCK_PIXELS];
    Cursor at = cursorAt(first, conv.outH, conv.outW);
    for (Index i = 0; i < pixels; i++, advance(&at)) {
        corners[i] = (first + i) * conv.inMaps;
        copyGradient(&conv, at.image, at.row, at.column, (Slice){0, conv.outMaps}, block + i * plan->blockRow);
    }
    addGroups(plan, corners, pixels, block, conv.dx, (Slice){0, plan->runLength}, worker);
}

static void inputGradientTask(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Conv conv = plan->conv;
    const Index panels = ceilDiv(plan->runLength, PANEL), slice = task % plan->slices;
    const Slice columns = {partStart(panels, slice, plan->slices) * PANEL,
                           lesser(partStart(panels, slice + 1, plan->slices) * PANEL, plan->runLength)};
    task /= plan->slices;
    Index firstImage = task / plan->bands * plan->taskImages;
    Index images = lesser(plan->taskImages, conv.images - firstImage);
    float *canvas = plan->canvases + worker * plan->canvasFloats;
    float *block = plan->blocks + worker * apart(BLOCK_PIXELS * plan->blockRow);

    /* The band is rows [top, bottom) of the padded image; output rows [firstRow, endRow) reach it. */
    Index top = conv.padH + task % plan->bands * plan->bandRows;
    Index bottom = lesser(top + plan->bandRows, conv.padH + conv.inH);
    Index firstRow = ceilDiv(greater(0, top - spanH(&conv) + 1), conv.strideH);
    Index endRow = lesser(ceilDiv(bottom, conv.strideH), conv.outH >> conv.pool << conv.pool);
    Index canvasTop = lesser(top, firstRow * conv.strideH), rowFloats = paddedW(&conv) * conv.inMaps;
    Index width = conv.outW >> conv.pool << conv.pool, total = images * greater(0, endRow - firstRow) * width;
    memset(canvas, 0, images * plan->canvasRows * rowFloats * sizeof(float));

    Cursor at = {.height = endRow - firstRow, .width = width};
    for (Index first = 0; first < total; first += BLOCK_PIXELS) {
        Index pixels = lesser(BLOCK_PIXELS, total - first), corners[BLOCK_PIXELS];
        Term *starts[BLOCK_PIXELS + 1] = {(Term *)block};
        for (Index i = 0; i < pixels; i++, advance(&at)) {
            Index row = firstRow + at.row;
            corners[i] = windowOffset(&conv, plan->canvasRows, at.image, row, at.column) - canvasTop * rowFloats;
            if (plan->sparse)
                starts[i + 1] = listPixelTerms(&plan->conv, firstImage + at.image, row, at.column, starts[i]);
            else
                copyGradient(&conv, firstImage + at.image, row, at.column, (Slice){0, conv.outMaps},
                             block + i * plan->blockRow);
        }
        if (plan->sparse)
            addSparseWindows(&plan->conv, &plan->vectors, plan->filters.data, starts, corners, pixels, canvas);
        else
            addGroups(plan, corners, pixels, block, canvas, columns, worker);
    }

    const Index rowLength = conv.inW * conv.inMaps, owned = plan->slices > 1 ? columns.end - columns.first : rowLength;
    for (Index image = 0; image < images; image++)
        for (Index row = top; row < bottom; row++) {
            float *to = conv.dx + ((firstImage + image) * conv.inH + row - conv.padH) * rowLength;
            const float *from = canvas + (image * plan->canvasRows + row - canvasTop) * rowFloats + conv.padW * conv.inMaps;
            for (Index at = columns.first; at < rowLength; at += greater(owned, conv.inMaps))
                memcpy(to + at, from + at, owned * sizeof(float));
        }
}

static void chooseTasks(Plan *plan)
{
    const Conv *conv = &plan->conv;
    Index rowFloats = paddedW(conv) * conv->inMaps, halo = spanH(conv) - 1, threads = conv->threads;

    /* Bands repeat the work of their halo, so they are kept tall unless the threads need more of them. */
    Index bands = ceilDiv(conv->inH, greater(CANVAS_FLOATS / rowFloats, 16 * halo + 1));
    const bool slices = conv->groups == 1 && !plan->sparse && !isPointwise(conv);
    plan->slices = slices ? lesser(ceilDiv(threads, conv->images * bands), ceilDiv(conv->inMaps, PANEL)) : 1;
    if (conv->images < 4 * threads)
        while (conv->images * bands * plan->slices % threads && bands < conv->inH / (halo + 1))
            bands++;
    plan->bandRows = ceilDiv(conv->inH, bands);
    plan->bands = ceilDiv(conv->inH, plan->bandRows);
    plan->canvasRows = lesser(plan->bandRows + 2 * halo, paddedH(conv));

    Index most = greater(1, BLOCK_PIXELS / (conv->outH * conv->outW));
    plan->taskImages = evenBlock(ceilDiv(conv->images, threads), most, 1);
    plan->canvasFloats = apart(plan->taskImages * plan->canvasRows * rowFloats);
    plan->blockRow = staggered(conv->outMaps * (plan->sparse ? sizeof(Term) / sizeof(float) : 1));
}

Index directInputGradient(const Conv *conv, char *workspace)
{
    Plan plan = {.conv = *conv, .sparse = suitsSparse(conv) && conv->outMaps >= FEWEST_SPARSE_MAPS};
    Index threads = plan.conv.threads = directThreads(conv);
    chooseTasks(&plan);
    plan.runTaps = conv->groups == 1 && conv->dilationW == 1 && plan.slices == 1 ? conv->sizeW : 1;
    plan.runs = tapsOf(conv) / plan.runTaps;
    plan.runLength = plan.runTaps * groupInMaps(conv);

    Arena arena = {workspace, 0};
    if (plan.sparse) {
        plan.vectors = takeWindowVectors(conv, &arena);
        plan.filters.data = takeFloats(&arena, windowChunks(conv) * conv->outMaps * CHUNK_FLOATS);
    } else {
        plan.filters.width = panelWidth(plan.runLength);
        plan.filters.panelFloats = staggered(groupOutMaps(conv) * plan.filters.width);
        plan.filters.groupFloats = ceilDiv(plan.runLength, PANEL) * plan.filters.panelFloats;
        plan.filters.floats = conv->groups * plan.runs * plan.filters.groupFloats;
        plan.filters.data = takeFloats(&arena, plan.filters.floats);
    }
    plan.blockRows = takeMultiples(&arena, BLOCK_PIXELS, plan.blockRow);
    plan.maps = takeMultiples(&arena, groupOutMaps(conv), 1);
    plan.runOffsets = takeIndices(&arena, plan.runs);
    plan.canvases = takeFloats(&arena, isPointwise(conv) ? 0 : threads * plan.canvasFloats);
    plan.blocks = takeFloats(&arena, threads * apart(BLOCK_PIXELS * plan.blockRow));
    plan.windows = takeFloats(&arena, threads * apart(windowSize(conv)));
    plan.rooms = takeRooms(conv, &arena, threads);
    if (!workspace)
        return arena.used;

    for (Index run = 0; run < plan.runs; run++)
        plan.runOffsets[run] = tapOffset(conv, run * plan.runTaps);
    if (plan.sparse)
        packSparseFilters(conv, &plan.vectors, plan.filters.data);
    else
        parallelFor(packFilter, &plan, conv->outMaps, usefulThreads(2.0 * plan.filters.floats, threads));
    if (isPointwise(conv))
        parallelFor(pointwiseTask, &plan, ceilDiv(conv->images * conv->outH * conv->outW, BLOCK_PIXELS), threads);
    else
        parallelFor(inputGradientTask, &plan, ceilDiv(conv->images, plan.taskImages) * plan.bands * plan.slices,
                    threads);
    return arena.used;
}
