#include "direct.h"

#include "matmul.h"
#include "sparse.h"
#include "transpose.h"

Index sliceCount(const Conv *conv, Index most)
{
    Index maps = groupOutMaps(conv);
    return maps > most ? conv->groups * ceilDiv(maps, most) : ceilDiv(conv->groups, most / maps);
}

Slice sliceAt(const Conv *conv, Index most, Index index)
{
    Index maps = groupOutMaps(conv);
    if (maps <= most) {
        Index size = most / maps * maps;
        return (Slice){index * size, lesser((index + 1) * size, conv->outMaps)};
    }
    Index perGroup = ceilDiv(maps, most), panels = ceilDiv(maps, PANEL), start = index / perGroup * maps;
    return (Slice){start + partStart(panels, index % perGroup, perGroup) * PANEL,
                   start + lesser(partStart(panels, index % perGroup + 1, perGroup) * PANEL, maps)};
}

Packed takePacked(const Conv *conv, Arena *arena, Index sets)
{
    Packed packed = {.width = panelWidth(groupOutMaps(conv))};
    packed.panelFloats = staggered(windowSize(conv) * packed.width);
    packed.groupFloats = ceilDiv(groupOutMaps(conv), PANEL) * packed.panelFloats;
    packed.floats = apart(conv->groups * packed.groupFloats);
    packed.data = takeFloats(arena, sets * packed.floats);
    return packed;
}

typedef struct {
    const Conv *conv;
    const Packed *packed;
} Packing;

static Index inputParts(const Conv *conv)
{
    return lesser(ceilDiv(conv->threads, sliceCount(conv, PANEL)), ceilDiv(groupInMaps(conv), LINE_FLOATS));
}

Index filterPartCount(const Conv *conv) { return sliceCount(conv, PANEL) * inputParts(conv); }

FilterPart filterPartAt(const Conv *conv, Index index)
{
    const Index parts = inputParts(conv), first = partStart(groupInMaps(conv), index % parts, parts);
    const Index end = partStart(groupInMaps(conv), index % parts + 1, parts);
    return (FilterPart){sliceAt(conv, PANEL, index / parts), first, end - first};
}

static void packPart(const void *job, Index index, Index worker)
{
    const Conv *conv = ((const Packing *)job)->conv;
    const Packed *packed = ((const Packing *)job)->packed;
    const Index taps = tapsOf(conv), inMaps = groupInMaps(conv), width = packed->width;
    const FilterPart part = filterPartAt(conv, index);

    for (Index first = part.slice.first, end; first < part.slice.end; first = end) {
        end = groupEnd(conv, part.slice, first);
        float *panel = packed->data + packedOffset(conv, packed, first) + part.firstIn * width;
        const float *filters = conv->w + (first * inMaps + part.firstIn) * taps;
        for (Index tap = 0; (end - first) % LANES && tap < taps; tap++)
            memset(panel + tap * inMaps * width, 0, part.ins * width * sizeof(float));
        if (taps == 1)
            transposeBlock(panel, width, filters, inMaps, end - first, part.ins);
        for (Index in = 0; taps > 1 && in < part.ins; in++)
            transposeBlock(panel + in * width, inMaps * width, filters + in * taps, inMaps * taps, end - first, taps);
    }
}

void packFilters(const Conv *conv, const Packed *packed)
{
    Index threads = usefulThreads(packed->floats, conv->threads);
    parallelFor(packPart, &(Packing){conv, packed}, filterPartCount(conv), threads);
}

Index *takeWindow(const Conv *conv, Arena *arena)
{
    Index *window = takeIndices(arena, windowSize(conv)), inMaps = groupInMaps(conv);
    for (Index tap = 0; window && tap < tapsOf(conv); tap++)
        for (Index in = 0, offset = tapOffset(conv, tap); in < inMaps; in++)
            window[tap * inMaps + in] = offset + in;
    return window;
}

float *takePadded(const Conv *conv, Arena *arena)
{
    if (!conv->padH && !conv->padW)
        return NULL;
    return takeFloats(arena, conv->images * paddedH(conv) * paddedW(conv) * conv->inMaps);
}

typedef struct {
    const Conv *conv;
    float *padded;
} Padding;

static void padPart(const void *job, Index part, Index worker)
{
    const Conv *conv = ((const Padding *)job)->conv;
    Index rows = conv->images * paddedH(conv), margin = conv->padW * conv->inMaps, inner = conv->inW * conv->inMaps;

    for (Index i = partStart(rows, part, conv->threads); i < partStart(rows, part + 1, conv->threads); i++) {
        float *to = ((const Padding *)job)->padded + i * (inner + 2 * margin);
        Index image = i / paddedH(conv), row = i % paddedH(conv) - conv->padH;
        memset(to, 0, margin * sizeof(float));
        if (row >= 0 && row < conv->inH)
            memcpy(to + margin, conv->x + (image * conv->inH + row) * inner, inner * sizeof(float));
        else
            memset(to + margin, 0, inner * sizeof(float));
        memset(to + margin + inner, 0, margin * sizeof(float));
    }
}

const float *padInput(const Conv *conv, float *room)
{
    if (!room)
        return conv->x;
    parallelFor(padPart, &(Padding){conv, room}, conv->threads, conv->threads);
    return room;
}

/* A large bank of 1x1 filters is a plain matrix, which these products read and write in its own layout. */
static Index backwardByProducts(const Conv *c, char *workspace)
{
    const Index pixels = c->images * c->outH * c->outW;
    const Matmul ofInput = {.matrices = 1, .rows = pixels, .columns = c->inMaps, .depth = c->outMaps,
                            .threads = c->threads, .a = c->dy, .b = c->w, .c = c->dx, .alpha = 1,
                            .bfloat16 = c->bfloat16};
    const Matmul ofFilters = {.matrices = 1, .rows = c->outMaps, .columns = c->inMaps, .depth = pixels,
                              .aTransposed = true, .threads = c->threads, .a = c->dy, .b = c->x, .c = c->dw,
                              .alpha = c->scale, .beta = c->momentum, .bfloat16 = c->bfloat16};
    const Index forInput = c->dx ? matmul(&ofInput, workspace) : 0;
    return greater(forInput, c->dw ? matmul(&ofFilters, workspace) : 0);
}

EXPORT Index directBackward(const Conv *conv, char *workspace)
{
    if (isPointwise(conv) && !conv->relu && !conv->dbias && !isOneSlice(conv) && enoughParts(conv, 1, 1) == 1)
        return backwardByProducts(conv, workspace);
    Index forInput = 0;
    if (conv->dx && !sharesPass(conv))
        forInput = conv->groups > 1 && suitsGathering(conv) ? gatheredInputGradient(conv, workspace, directForward)
                                                            : directInputGradient(conv, workspace);
    if (!conv->dw)
        return forInput;
    return greater(forInput, (suitsSparse(conv) ? sparseFilterGradient : directFilterGradient)(conv, workspace));
}
