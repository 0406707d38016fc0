/* Max and average pooling of channels-last images. */
#include <math.h>

#include "threads.h"

#define PARTS_PER_THREAD 8
#define AHEAD_FLOATS 512
#define STARTED_FLOATS 1024
#define EXACT_PIXELS 1024 /* A larger window is summed as doubles. */

/* in: (images, inH, inW, maps). out, mask: (images, outH, outW, maps). Each window holds some of the image.
 * padH and padW come before it, and the padding after it stops at row endH and column endW.
 *
 * Forward passes read `in` and write `out`; backward passes read the gradient in `out` and write `in`.
 * mask holds row * inW + column of each window's first maximum.
 *
 * The rest lets a batch norm run after the pooling that follows it. Each is NULL or (maps,), but x, which is as `in`.
 * With `gains`, the maximum is that of the values times their signs. With x, backward adds to (x - mean) * tilt + offset. */
typedef struct {
    Index images, maps, inH, inW, outH, outW, sizeH, sizeW, strideH, strideW, padH, padW, endH, endW;
    Index includePad, threads;
    float *in, *out;
    int32_t *mask;
    const float *gains, *x, *mean, *tilt, *offset;
} Pool;

typedef struct {
    Index top, bottom, left, right, cellsWithPad;
} Window;

INLINE Window windowAt(const Pool *p, Index row, Index column)
{
    Index top = row * p->strideH - p->padH, left = column * p->strideW - p->padW;
    Index bottom = lesser(top + p->sizeH, p->inH), right = lesser(left + p->sizeW, p->inW);
    Index cellsWithPad = lesser(p->sizeH, p->endH - top) * lesser(p->sizeW, p->endW - left);
    return (Window){greater(top, 0), bottom, greater(left, 0), right, cellsWithPad};
}

INLINE float divisorOf(const Pool *p, Window w)
{
    return p->includePad ? w.cellsWithPad : (w.bottom - w.top) * (w.right - w.left);
}

INLINE void maxVector(const Pool *p, const float *image, Window w, Index offset, Index map, Index count)
{
    Vec sign = p->gains ? load(p->gains + map, count) : splat(1);
    sign = choose(sign > 0.0f, splat(1), choose(sign < 0.0f, splat(-1), sign));
    Vec best = splat(-INFINITY), winner = load(image + (w.top * p->inW + w.left) * p->maps, count);
    IntVec where = splatInt(w.top * p->inW + w.left);
    for (Index row = w.top; row < w.bottom; row++)
        for (Index pixel = row * p->inW + w.left; pixel < row * p->inW + w.right; pixel++) {
            Vec x = load(image + pixel * p->maps, count);
            prefetchL1(image, pixel * p->maps + AHEAD_FLOATS); /* The hardware does not see a run in these jumps. */
            IntVec better = beats(x * sign, best);
            best = choose(better, x * sign, best), winner = choose(better, x, winner);
            where = chooseInt(better, splatInt(pixel), where);
        }
    store(p->out + offset, winner, count);
    store((float *)p->mask + offset, (Vec)where, count);
}

INLINE void averageVector(const Pool *p, const float *image, Window w, Index offset, Index count)
{
    Vec sum = {0};
    for (Index row = w.top; row < w.bottom; row++)
        for (Index pixel = row * p->inW + w.left; pixel < row * p->inW + w.right; pixel++)
            sum += load(image + pixel * p->maps, count);
    store(p->out + offset, sum / divisorOf(p, w), count);
}

static void averageLargeVector(const Pool *p, const float *image, Window w, Index offset, Index count)
{
    double sums[LANES] = {0};
    for (Index row = w.top; row < w.bottom; row++)
        for (Index pixel = row * p->inW + w.left; pixel < row * p->inW + w.right; pixel++)
            addToDoubles(sums, load(image + pixel * p->maps, count));
    for (Index lane = 0; lane < count; lane++)
        p->out[offset + lane] = sums[lane] / divisorOf(p, w);
}

/* `index` counts the rows of all images. */
static void forwardRow(const Pool *shared, Index index)
{
    const Pool p = *shared;
    const float *image = p.in + index / p.outH * p.inH * p.inW * p.maps;
    for (Index column = 0, row = index % p.outH; column < p.outW; column++) {
        Window w = windowAt(&p, row, column);
        Index offset = (index * p.outW + column) * p.maps;
        if (p.mask)
            FOR_VECTORS(map, count, 0, p.maps, maxVector(&p, image + map, w, offset + map, map, count));
        else if (p.sizeH * p.sizeW > EXACT_PIXELS)
            FOR_VECTORS(map, count, 0, p.maps, averageLargeVector(shared, image + map, w, offset + map, count));
        else
            FOR_VECTORS(map, count, 0, p.maps, averageVector(&p, image + map, w, offset + map, count));
    }
}

static void forwardPart(const void *job, Index part, Index worker)
{
    const Pool *p = job;
    Index rows = p->images * p->outH, parts = PARTS_PER_THREAD * p->threads;
    for (Index i = partStart(rows, part, parts); i < partStart(rows, part + 1, parts); i++)
        forwardRow(p, i);
}

/* Comparing with the mask, rather than indexing by it, is safe whatever it holds. */
INLINE void spreadVector(const Pool *p, float *image, Window w, Index top, Index bottom, Index offset, Index count)
{
    Vec gradient = load(p->out + offset, count);
    IntVec where = {0};
    if (p->mask)
        where = (IntVec)load((const float *)p->mask + offset, count);
    else
        gradient /= divisorOf(p, w);
    for (Index row = greater(w.top, top); row < lesser(w.bottom, bottom); row++)
        for (Index pixel = row * p->inW + w.left; pixel < row * p->inW + w.right; pixel++) {
            Vec share = p->mask ? keepWhere(where == (int32_t)pixel, gradient) : gradient;
            store(image + pixel * p->maps, load(image + pixel * p->maps, count) + share, count);
        }
}

/* Sets columns [left, right) of some rows, among those of all images, to what the windows add to. */
static void startPixels(const Pool *shared, Index top, Index bottom, Index left, Index right)
{
    const Pool p = *shared;
    for (Index row = top; row < bottom; row++) {
        const Index first = (row * p.inW + left) * p.maps, end = (row * p.inW + right) * p.maps;
        if (!p.x)
            memset(p.in + first, 0, (end - first) * sizeof(float));
        for (Index at = first; p.x && at < end; at += p.maps)
            FOR_VECTORS(map, count, 0, p.maps, {
                const Vec centred = load(p.x + at + map, count) - load(p.mean + map, count);
                store(p.in + at + map, centred * load(p.tilt + map, count) + load(p.offset + map, count), count);
            });
    }
}

static Index bandsOf(const Pool *p) { return lesser(p->inH, ceilDiv(PARTS_PER_THREAD / 2 * p->threads, p->images)); }

/* A task owns a band of an image's rows, and takes from each window the part that lies there. */
static void backwardBand(const void *job, Index task, Index worker)
{
    const Pool p = *(const Pool *)job;
    const Index bands = bandsOf(&p), index = task / bands, firstRow = index * p.inH;
    const Index top = partStart(p.inH, task % bands, bands), bottom = partStart(p.inH, task % bands + 1, bands);
    float *image = p.in + firstRow * p.inW * p.maps;
    Index started = top;
    for (Index row = greater(0, top + p.padH - p.sizeH) / p.strideH; row < p.outH; row++) {
        if (windowAt(&p, row, 0).top >= bottom)
            break;
        /* Pixels are started just before they are needed, so that they are added to in cache. */
        Index needed = clamp(windowAt(&p, row, 0).bottom, started, bottom), ready = 0;
        for (Index column = 0; column < p.outW; column++) {
            Window w = windowAt(&p, row, column);
            if (ready < w.right) {
                const Index right = lesser(w.right + STARTED_FLOATS / p.maps, p.inW);
                startPixels(job, firstRow + started, firstRow + needed, ready, right);
                ready = right;
            }
            Index offset = ((index * p.outH + row) * p.outW + column) * p.maps;
            FOR_VECTORS(map, count, 0, p.maps, spreadVector(&p, image + map, w, top, bottom, offset + map, count));
        }
        startPixels(job, firstRow + started, firstRow + needed, ready, p.inW);
        started = needed;
    }
    startPixels(job, firstRow + started, firstRow + bottom, 0, p.inW);
}

static Index poolThreads(const Pool *p)
{
    return usefulThreads((double)p->images * p->outH * p->outW * p->maps * p->sizeH * p->sizeW / 2, p->threads);
}

/* The maximum if there is a mask, else the average. */
EXPORT void poolForward(const Pool *pool)
{
    Pool p = *pool;
    p.threads = poolThreads(pool);
    parallelFor(forwardPart, &p, PARTS_PER_THREAD * p.threads, p.threads);
}

EXPORT void poolBackward(const Pool *pool)
{
    Pool p = *pool;
    p.threads = poolThreads(pool);
    parallelFor(backwardBand, &p, p.images * bandsOf(&p), p.threads);
}
