/* Softmax over rows, its gradient, and its fusion with cross-entropy. */
#include "softmax.h"

#include "functions.h"
#include "threads.h"

/* x, y, dy, dx: (rows, classes), row-major. labels, losses: (rows,). weights: (classes,) or NULL. */
typedef struct {
    Index rows, classes, threads;
    const float *x, *dy, *weights;
    const int32_t *labels;
    float *y, *dx, *losses;
    float scale;
} Softmax;

INLINE float sumOfRun(const float *a, const float *b, Index count)
{
    Vec sums = {0};
    Index i = 0;
    for (; i + LANES <= count; i += LANES)
        sums += b ? load(a + i, LANES) * load(b + i, LANES) : load(a + i, LANES);
    float sum = 0;
    for (; i < count; i++)
        sum += b ? a[i] * b[i] : a[i];
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    return sum;
}

/* A long sum of floats drifts, so a row is summed in runs. */
INLINE float sumOfProducts(const float *a, const float *b, Index count)
{
    const Index run = 256 * LANES;
    double sum = 0;
    for (Index i = 0; i < count; i += run)
        sum += sumOfRun(a + i, b ? b + i : NULL, lesser(run, count - i));
    return sum;
}

/* Sets y = exp(x - *peak), where *peak is the largest x, and returns its sum. A NaN shows in the sum. */
static float exponentiate(const float *x, float *y, Index classes, float *peak)
{
    Vec peaks = splat(x[0]);
    Index i = 0;
    for (; i + LANES <= classes; i += LANES)
        peaks = choose(load(x + i, LANES) > peaks, load(x + i, LANES), peaks);
    float largest = x[0];
    for (; i < classes; i++)
        largest = x[i] > largest ? x[i] : largest;
    for (int lane = 0; lane < LANES; lane++)
        largest = peaks[lane] > largest ? peaks[lane] : largest;

    for (i = 0; i < classes; i++)
        y[i] = floatExp(x[i] - largest);
    *peak = largest;
    return sumOfProducts(y, NULL, classes);
}

void softmaxOfRow(const float *x, float *y, Index length)
{
    float peak, inverse = 1.0f / exponentiate(x, y, length, &peak);
    for (Index i = 0; i < length; i++)
        y[i] *= inverse;
}

void softmaxGradientOfRow(const float *y, const float *dy, float *dx, Index length, float gain)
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
    const float *x = s->x + row * s->classes;
    float peak, *dx = s->dx + row * s->classes, sum = exponentiate(x, dx, s->classes, &peak);
    const bool isValid = s->labels[row] >= 0 && s->labels[row] < s->classes;
    int32_t label = isValid ? s->labels[row] : 0;
    float weight = !isValid ? __builtin_nanf("") : s->weights ? s->weights[label] : 1.0f, scale = s->scale * weight;
    s->losses[row] = weight * (peak - x[label] + floatLog(sum));

    float own = scale * (1.0f - dx[label] / sum), factor = -scale / sum;
    for (Index i = 0; i < s->classes; i++)
        dx[i] *= factor;
    dx[label] = own;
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

/* losses = -weight * log softmax(x)[label]; dx = scale * weight * (onehot - softmax(x)). A label out of range gives NaN. */
EXPORT void crossEntropy(const Softmax *s) { forEachRow((Rows){*s, crossEntropyRow}); }
