/* Softmax over rows, its gradient, and its fusion with cross-entropy. */
#include "functions.h"
#include "reductions.h"
#include "threads.h"

/* x, y, dy, dx: (rows, classes), row-major. labels, losses: (rows,). Or NULL: weights (classes,), factors (rows,). */
typedef struct {
    Index rows, classes, threads;
    const float *x, *dy, *weights, *factors;
    const int32_t *labels;
    float *y, *dx, *losses;
    float scale, smoothing;
} Softmax;

/* Sets y = exp(x - peak), and returns its sum. A NaN shows in the sum. */
static float exponentiate(const float *x, float *y, Index classes, float peak)
{
    const Index whole = classes / LANES * LANES;
    for (Index i = 0; i < whole; i++)
        y[i] = floatExp(x[i] - peak);
    float rest[LANES] = {0};
    if (whole < classes) { /* With few classes that is all there is, so it too goes as a vector. */
        store(rest, load(x + whole, classes - whole) - peak, LANES);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)
            rest[lane] = floatExp(rest[lane]);
        store(y + whole, load(rest, LANES), classes - whole);
    }
    return sumOfProducts(y, NULL, whole) + sumOfLanes(keepFirst(load(rest, LANES), classes - whole));
}

static void softmaxOfRow(const float *x, float *y, Index length)
{
    float inverse = 1.0f / exponentiate(x, y, length, largestOf(x, length, 1));
    FOR_VECTORS(i, count, 0, length, store(y + i, load(y + i, count) * inverse, count));
}

static void softmaxGradientOfRow(const float *y, const float *dy, float *dx, Index length, float gain)
{
    float mean = sumOfProducts(y, dy, length);
    FOR_VECTORS(i, count, 0, length, store(dx + i, gain * load(y + i, count) * (load(dy + i, count) - mean), count));
}

static void softmaxRow(const Softmax *s, Index row)
{
    softmaxOfRow(s->x + row * s->classes, s->y + row * s->classes, s->classes);
}

static void gradientRow(const Softmax *s, Index row)
{
    softmaxGradientOfRow(s->y + row * s->classes, s->dy + row * s->classes, s->dx + row * s->classes, s->classes, 1);
}

static void crossEntropyRow(const Softmax *s, Index row)
{
    const Index classes = s->classes;
    const float *x = s->x + row * classes, *weights = s->weights;
    float *dx = s->dx + row * classes, scale = s->scale;
    if (s->factors && s->factors[row] == 0) {
        memset(dx, 0, classes * sizeof(float));
        s->losses[row] = 0;
        return;
    }
    if (s->factors)
        scale *= s->factors[row];

    const bool isValid = s->labels[row] >= 0 && s->labels[row] < classes;
    const int32_t label = isValid ? s->labels[row] : 0;
    const float onLabel = (1 - s->smoothing) * (!isValid ? __builtin_nanf("") : weights ? weights[label] : 1.0f);
    const float peak = largestOf(x, classes, 1), onEach = s->smoothing / classes;
    float onAll = 0, gaps = 0;
    if (s->smoothing) {
        for (Index i = 0; i < classes; i++)
            dx[i] = peak - x[i];
        gaps = onEach * sumOfProducts(dx, weights, classes);
        onAll = weights ? onEach * sumOfProducts(weights, NULL, classes) : s->smoothing;
    }
    const float sum = exponentiate(x, dx, classes, peak), logSum = floatLog(sum);
    s->losses[row] = onLabel * (peak - x[label] + logSum) + (gaps + onAll * logSum);

    const float chance = dx[label] / sum, factor = -scale * (onLabel + onAll) / sum, even = scale * onEach;
    FOR_VECTORS(i, count, 0, classes,
                store(dx + i, load(dx + i, count) * factor + even * (weights ? load(weights + i, count) : splat(1)), count));
    dx[label] = scale * onLabel * (1.0f - chance) + (even * (weights ? weights[label] : 1.0f) - scale * onAll * chance);
}

typedef struct {
    Softmax s;
    void (*doRow)(const Softmax *, Index);
} Rows;

static void rowsPart(const void *job, Index part, Index worker)
{
    const Softmax *s = &((const Rows *)job)->s;
    for (Index row = partStart(s->rows, part, s->threads); row < partStart(s->rows, part + 1, s->threads); row++)
        ((const Rows *)job)->doRow(s, row);
}

static void forEachRow(Rows job)
{
    job.s.threads = usefulThreads(2.0 * job.s.rows * (job.s.classes + 40), job.s.threads);
    parallelFor(rowsPart, &job, job.s.threads, job.s.threads);
}

/* y = softmax(x) */
EXPORT void softmax(const Softmax *s) { forEachRow((Rows){*s, softmaxRow}); }

/* dx = y * (dy - sum(y * dy)) */
EXPORT void softmaxBackward(const Softmax *s) { forEachRow((Rows){*s, gradientRow}); }

/* With t = weights * ((1 - smoothing) * onehot + smoothing / classes): losses = -sum(t * log softmax(x)), and
 * dx = scale * factor * (t - sum(t) * softmax(x)). A factor of 0 makes both 0. A label out of range gives NaN. */
EXPORT void crossEntropy(const Softmax *s) { forEachRow((Rows){*s, crossEntropyRow}); }
