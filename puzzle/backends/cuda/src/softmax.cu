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

/* Each row's loss, and -scale times its gradient. weights may be null. A label out of range gives NaN. */
KERNEL crossEntropy(Index rows, Index classes, const T *x, const Int32 *labels, const T *weights, float scale,
                    T *losses, T *dx)
{
    FOR_EACH_BY_WARP(row, rows) {
        const Index start = row * classes;
        const bool isValid = labels[row] >= 0 && labels[row] < classes;
        const Index label = isValid ? labels[row] : 0;
        const float weight = !isValid ? NOT_A_NUMBER : weights ? (float)weights[label] : 1.0f;
        const Normalizer n = normalizerOf(x + start, classes);

        if (isFirstLane())
            losses[row] = (T)(weight * (logf(n.total) - ((float)x[start + label] - n.peak)));
        ACROSS_WARP(c, classes)
            dx[start + c] = (T)(scale * weight * ((c == label) - expf((float)x[start + c] - n.peak) / n.total));
    }
}
