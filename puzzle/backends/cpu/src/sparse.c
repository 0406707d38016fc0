#include "sparse.h"

#define BLOCK_FLOATS (6 * 1024)
#define FEWEST_BLOCK_CELLS 32
#define MOST_BLOCK_CELLS 128

WindowVectors takeWindowVectors(const Conv *conv, Arena *arena)
{
    Index length = windowRowFloats(conv), perRow = windowRowVectors(conv), count = windowChunks(conv) * CHUNK;
    WindowVectors vectors = {takeIndices(arena, count), takeIndices(arena, windowSize(conv))};
    if (!arena->base)
        return vectors;

    memset(vectors.vectorOffsets, 0, count * sizeof(Index));
    for (Index row = 0; row < conv->sizeH; row++)
        for (Index column = 0, i = 0; column < conv->sizeW; column++)
            for (Index in = 0; in < conv->inMaps; in++, i++) {
                Index vector = row * perRow + i / LANES, start = lesser(i / LANES * LANES, length - LANES);
                vectors.vectorOffsets[vector] = row * conv->dilationH * paddedW(conv) * conv->inMaps + start;
                vectors.filterPlaces[(in * conv->sizeH + row) * conv->sizeW + column] =
                    vector / CHUNK * conv->outMaps * CHUNK_FLOATS + vector % CHUNK * LANES + i - start;
            }
    return vectors;
}

void packSparseFilters(const Conv *conv, const WindowVectors *vectors, float *packed)
{
    const Index size = windowSize(conv);
    memset(packed, 0, windowChunks(conv) * conv->outMaps * CHUNK_FLOATS * sizeof(float));
    for (Index map = 0; map < conv->outMaps; map++)
        for (Index i = 0; i < size; i++)
            packed[vectors->filterPlaces[i] + map * CHUNK_FLOATS] = conv->w[map * size + i];
}

Term *listPixelTerms(const Conv *conv, Index image, Index row, Index column, Term *terms)
{
    const Index offset = resultOffset(conv, image, row, column), maps = conv->outMaps;
    const uint8_t *winners = conv->winners + offset, position = (row & 1) * 2 + (column & 1);
    const float *dy = conv->dy + offset;
    for (Index map = 0; map < maps; map++) { /* A branch here could not be predicted. */
        *terms = (Term){map * CHUNK_FLOATS, dy[map]};
        terms += winners[map] == position;
    }
    return terms;
}

void addSparseWindows(const Conv *conv, const WindowVectors *vectors, const float *packed, Term *const *starts,
                      const Index *corners, Index pixels, float *canvas)
{
    const Index count = conv->sizeH * windowRowVectors(conv), chunkFloats = conv->outMaps * CHUNK_FLOATS;
    for (Index first = 0; first < count; first += CHUNK, packed += chunkFloats) {
        const float *bases[CHUNK];
        UNROLL for (int v = 0; v < CHUNK; v++)
            bases[v] = packed + v * LANES;

        for (Index i = 0; i < pixels; i++) {
            Vec sums[CHUNK] = {{0}};
            addTerms(sums, bases, starts[i], starts[i + 1]);
            float *window = canvas + corners[i];
            UNROLL for (int v = 0; v < CHUNK; v++)
                if (first + v < count) {
                    float *to = window + vectors->vectorOffsets[first + v];
                    store(to, load(to, LANES) + sums[v], LANES);
                }
        }
    }
}

typedef struct {
    Conv conv;
    const float *x;
    WindowVectors vectors;
    Index parts, cells, blockCells, listTerms, sumFloats, biasRow;
    Term *terms;
    Index *counts;
    float *sums;
    double *biasSums;
} Plan;

/* For each map, the winners among some pooling windows, as offsets in x. */
static void listMapTerms(const Plan *plan, Index firstCell, Index cells, Term *terms, Index *counts, double *biasSums)
{
    const Conv conv = plan->conv;
    const Index maps = conv.outMaps, right = windowOffset(&conv, 0, 0, 0, 1), down = windowOffset(&conv, 0, 0, 1, 0);
    const int32_t steps[8] = {0, right, down, down + right};
    int32_t corners[MOST_BLOCK_CELLS];
    Cursor at = cursorAt(firstCell, conv.outH / 2, conv.outW / 2);
    for (Index i = 0; i < cells; i++, advance(&at))
        corners[i] = windowOffset(&conv, paddedH(&conv), at.image, 2 * at.row, 2 * at.column);

    const uint8_t *winners = conv.winners + firstCell * maps;
    const float *dy = conv.dy + firstCell * maps;
    for (Index map = 0; map < maps; map++, terms += plan->listTerms) {
        Index count = 0;
        for (Index i = 0; i < cells; i++) {
            uint8_t winner = winners[i * maps + map];
            terms[count] = (Term){corners[i] + steps[winner & 7], dy[i * maps + map]};
            count += winner < NO_WINNER;
        }
        counts[map] = count;
    }
    FOR_VECTORS(map, count, 0, maps, {
        Vec sum = {0};
        for (Index at = map; at < cells * maps; at += maps)
            sum += keepWhere(loadWinners(winners + at, count) < NO_WINNER, load(dy + at, count));
        addToDoubles(biasSums + map, sum);
    });
}

static __attribute__((noinline)) void addChunk(const Plan *plan, Index chunk, const Term *terms, const Index *counts,
                                               float *to)
{
    const float *bases[CHUNK];
    UNROLL for (int v = 0; v < CHUNK; v++)
        bases[v] = plan->x + plan->vectors.vectorOffsets[chunk * CHUNK + v];

    for (Index map = 0; map < plan->conv.outMaps; map++, terms += plan->listTerms, to += CHUNK_FLOATS) {
        Vec sums[CHUNK] = {{0}};
        addTerms(sums, bases, terms, terms + counts[map]);
        UNROLL for (int v = 0; v < CHUNK; v++)
            store(to + v * LANES, load(to + v * LANES, LANES) + sums[v], LANES);
    }
}

static void sumPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Index maps = plan->conv.outMaps, parts = plan->parts, end = partStart(plan->cells, part + 1, parts);
    Term *terms = plan->terms + worker * apart(maps * plan->listTerms);
    Index *counts = plan->counts + worker * apart(maps);
    float *sums = plan->sums + part * apart(plan->sumFloats);
    double *biasSums = plan->biasSums + part * plan->biasRow;
    memset(sums, 0, plan->sumFloats * sizeof(float));
    memset(biasSums, 0, plan->biasRow * sizeof(double));

    for (Index first = partStart(plan->cells, part, parts); first < end; first += plan->blockCells) {
        listMapTerms(plan, first, lesser(plan->blockCells, end - first), terms, counts, biasSums);
        for (Index chunk = 0; chunk < windowChunks(&plan->conv); chunk++)
            addChunk(plan, chunk, terms, counts, sums + chunk * maps * CHUNK_FLOATS);
    }
}

static void blendPart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Conv conv = plan->conv;
    const Index size = windowSize(&conv), parts = conv.threads;
    for (Index map = partStart(conv.outMaps, part, parts); map < partStart(conv.outMaps, part + 1, parts); map++)
        for (Index i = 0; i < size; i++) {
            const float *sums = plan->sums + plan->vectors.filterPlaces[i] + map * CHUNK_FLOATS;
            float total = sums[0];
            for (Index other = 1; other < plan->parts; other++)
                total += sums[other * apart(plan->sumFloats)];
            conv.dw[map * size + i] = blend(conv.dw[map * size + i], total, conv.scale, conv.momentum);
        }
    if (part == 0)
        blendBiasGradient(&conv, plan->biasSums, plan->parts, plan->biasRow);
}

Index sparseFilterGradient(const Conv *conv, char *workspace)
{
    Plan plan = {.conv = *conv, .biasRow = staggered(conv->outMaps)};
    Index threads = plan.conv.threads = directThreads(conv);
    Index parts = balancedParts(directCycles(conv) / 2, conv->outMaps * windowSize(conv), threads);
    plan.parts = parts = enoughParts(conv, parts, threads);
    plan.cells = conv->images * (conv->outH / 2) * (conv->outW / 2);
    /* Every map passes over the pixels of a block, which should stay in the first-level cache. */
    plan.blockCells = clamp(BLOCK_FLOATS / (4 * conv->inMaps), FEWEST_BLOCK_CELLS, MOST_BLOCK_CELLS);
    plan.listTerms = staggered(2 * plan.blockCells) / 2;
    plan.sumFloats = windowChunks(conv) * conv->outMaps * CHUNK_FLOATS;

    Arena arena = {workspace, 0};
    float *padded = takePadded(conv, &arena);
    plan.vectors = takeWindowVectors(conv, &arena);
    plan.terms = take(&arena, threads * apart(conv->outMaps * plan.listTerms) * sizeof(Term));
    plan.counts = takeIndices(&arena, threads * apart(conv->outMaps));
    plan.sums = takeFloats(&arena, parts * apart(plan.sumFloats));
    plan.biasSums = takeDoubles(&arena, parts * plan.biasRow);
    if (workspace) {
        plan.x = padInput(&plan.conv, padded);
        parallelFor(sumPart, &plan, parts, threads);
        parallelFor(blendPart, &plan, threads, threads);
    }
    return arena.used;
}
