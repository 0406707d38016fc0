/* Softmax along the rows of a (rows, classes) matrix, a warp to a row. */

struct Normalizer {
    float peak, total; /* The largest score, and the sum of exp(score - peak). */
};

__device__ inline Normalizer normalizerOf(const T *scores, Index classes)
{
    float peak = MINUS_INFINITY;
    double total = 0; /* A float would drift over a long row. */
    ACROSS_WARP(c, classes)
        peak = fmaxf(peak, (float)scores[c]); /* This skips NaN, which then shows in the total. */
    for (int distance = LANES / 2; distance; distance /= 2)
        peak = fmaxf(peak, __shfl_xor_sync(0xffffffffu, peak, distance));
    ACROSS_WARP(c, classes)
        total += expf((float)scores[c] - peak);
    return {peak, warpSum((float)total)};
}

KERNEL softmax(Index rows, Index classes, const T *x, T *y)
{
    FOR_EACH_BY_WARP(row, rows) {
        const Index start = row * classes;
        const Normalizer n = normalizerOf(x + start, classes);
        ACROSS_WARP(c, classes)
            y[start + c] = (T)(expf((float)x[start + c] - n.peak) / n.total);
    }
}

KERNEL softmaxBackward(Index rows, Index classes, const T *y, const T *dy, T *dx)
{
    FOR_EACH_BY_WARP(row, rows) {
        const Index start = row * classes;
        double sum = 0;
        ACROSS_WARP(c, classes)
            sum += (float)y[start + c] * (float)dy[start + c];
        const float mean = warpSum((float)sum);
        ACROSS_WARP(c, classes)
            dx[start + c] = (T)((float)y[start + c] * ((float)dy[start + c] - mean));
    }
}

/* Each row's loss, and -scale * factor times its gradient; a factor of 0 makes both 0. weights and factors may be null.
 * The share `smoothing` of each target is spread evenly over the classes. A label out of range gives NaN. */
KERNEL crossEntropy(Index rows, Index classes, const T *x, const Int32 *labels, const T *weights, const T *factors,
                    float scale, float smoothing, T *losses, T *dx)
{
    FOR_EACH_BY_WARP(row, rows) {
        const Index start = row * classes;
        const float factor = factors ? (float)factors[row] : 1.0f;
        if (factor == 0.0f) {
            if (isFirstLane())
                losses[row] = (T)0.0f;
            ACROSS_WARP(c, classes)
                dx[start + c] = (T)0.0f;
            continue;
        }
        const bool isValid = labels[row] >= 0 && labels[row] < classes;
        const Index label = isValid ? labels[row] : 0;
        const float onLabel = (1.0f - smoothing) * (!isValid ? NOT_A_NUMBER : weights ? (float)weights[label] : 1.0f);
        const float onEach = smoothing / classes;
        const Normalizer n = normalizerOf(x + start, classes);

        float onAll = onLabel, gaps = onLabel * (n.peak - (float)x[start + label]);
        if (smoothing != 0.0f) {
            double sumOfWeights = 0, sumOfGaps = 0;
            ACROSS_WARP(c, classes) {
                const float weight = weights ? (float)weights[c] : 1.0f;
                sumOfWeights += weight;
                sumOfGaps += weight * (n.peak - (float)x[start + c]);
            }
            onAll += onEach * warpSum((float)sumOfWeights);
            gaps += onEach * warpSum((float)sumOfGaps);
        }
        if (isFirstLane())
            losses[row] = (T)(gaps + onAll * logf(n.total));
        ACROSS_WARP(c, classes) {
            const float wanted = (c == label ? onLabel : 0.0f) + onEach * (weights ? (float)weights[c] : 1.0f);
            dx[start + c] = (T)(scale * factor * (wanted - onAll * expf((float)x[start + c] - n.peak) / n.total));
        }
    }
}
