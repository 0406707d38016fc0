/* With stride 1, dx is itself a convolution: of dy, by the filters turned half a turn with their sides swapped.
 * Its sums run over all the taps, so it suits groups, whose scattered windows are too short, and Winograd's rows. */
#include "direct.h"

typedef struct {
    Conv conv, turned;
    float *gradient, *filters;
} Plan;

static Index marginOf(Index size, Index dilation, Index pad) { return (size - 1) * dilation - pad; }

bool suitsGathering(const Conv *c)
{
    bool fits = marginOf(c->sizeH, c->dilationH, c->padH) >= 0 && marginOf(c->sizeW, c->dilationW, c->padW) >= 0;
    bool wastesLittle = c->inH * c->inW <= 2 * c->outH * c->outW;
    return c->strideH * c->strideW == 1 && fits && wastesLittle;
}

static void preparePart(const void *job, Index part, Index worker)
{
    const Plan *plan = job;
    const Conv c = plan->conv;
    const Index taps = tapsOf(&c), ins = groupInMaps(&c), outs = groupOutMaps(&c), pixels = c.images * c.outH * c.outW;
    for (Index map = partStart(c.inMaps, part, c.threads); map < partStart(c.inMaps, part + 1, c.threads); map++) {
        const float *from = c.w + (map / ins * outs * ins + map % ins) * taps;
        for (Index out = 0; out < outs; out++)
            for (Index tap = 0; tap < taps; tap++)
                plan->filters[(map * outs + out + 1) * taps - 1 - tap] = from[out * ins * taps + tap];
    }

    Index first = partStart(pixels, part, c.threads), end = partStart(pixels, part + 1, c.threads);
    Cursor at = cursorAt(first, c.outH, c.outW);
    for (Index pixel = first; (c.relu || c.pool) && pixel < end; pixel++, advance(&at)) {
        Index offset = resultOffset(&c, at.image, at.row, at.column);
        FOR_VECTORS(map, count, 0, c.outMaps, {
            int position = at.row % 2 * 2 + at.column % 2;
            Vec gradient = offset < 0 ? (Vec){0} : loadGradient(&c, offset + map, position, count);
            store(plan->gradient + pixel * c.outMaps + map, gradient, count);
        });
    }
}

Index gatheredInputGradient(const Conv *c, char *workspace, Index (*forward)(const Conv *, char *))
{
    Plan plan = {.conv = *c};
    bool masks = c->relu || c->pool;
    Arena arena = {workspace, 0};
    plan.filters = takeFloats(&arena, c->outMaps * windowSize(c));
    plan.gradient = takeFloats(&arena, masks ? c->images * c->outH * c->outW * c->outMaps : 0);
    plan.turned = (Conv){
        c->images, c->outMaps, c->outH, c->outW, c->inMaps, c->inH, c->inW, c->sizeH, c->sizeW, 1, 1,
        marginOf(c->sizeH, c->dilationH, c->padH), marginOf(c->sizeW, c->dilationW, c->padW),
        c->dilationH, c->dilationW, c->groups,
        .bfloat16 = c->bfloat16, .threads = c->threads,
        .x = masks ? plan.gradient : c->dy, .w = plan.filters, .y = c->dx,
    };
    plan.conv.threads = directThreads(c);
    if (workspace)
        parallelFor(preparePart, &plan, plan.conv.threads, plan.conv.threads);
    return arena.used + forward(&plan.turned, workspace ? workspace + arena.used : NULL);
}
