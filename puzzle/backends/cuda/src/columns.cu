/* Passes over a row-major matrix with a value for each column: a bias, sums, and batch normalisation.
 *
 * `count` is the number of packs in the matrix, and `packs` that in a row. Channels-last, a column is a map. */

/* y += bias, then ReLU if asked. bias may be null. */
KERNEL finishRows(Index count, Index packs, Pack<T> *y, const Pack<T> *bias, Int32 relu)
{
    FOR_EACH(i, count) {
        Pack<T> values = y[i], shift = {};
        if (bias)
            shift = bias[i % packs];
        ACROSS_PACK(k) {
            const float value = (float)values.at[k] + (float)shift.at[k];
            values.at[k] = (T)(relu && value < 0.0f ? 0.0f : value);
        }
        y[i] = values;
    }
}

/* Over each chunk of rows, the sums of a - aShift and of its product with b - bShift: parts is (chunks, 2, columns).
 *
 * blockIdx.y is the chunk, and a block takes `across` packs of a row at a time. b and the shifts may be null. */
KERNEL sumChunks(Index count, Index packs, const Pack<T> *a, const Pack<T> *b, const Pack<float> *aShift,
                 const Pack<float> *bShift, double *parts, Int32 across)
{
    __shared__ float sums[THREADS][2][WIDTH];
    const int down = THREADS / across, line = threadIdx.x / across;
    const Index rows = count / packs;

    FOR_EACH_BY_BLOCK(tile, (packs + across - 1) / across) {
        const Index pack = tile * across + threadIdx.x % across;
        float plain[WIDTH] = {}, product[WIDTH] = {};
        if (pack < packs && line < down) {
            Pack<float> fromA = {}, fromB = {};
            if (aShift)
                fromA = aShift[pack];
            if (bShift)
                fromB = bShift[pack];
            for (Index row = blockIdx.y * (Index)down + line; row < rows; row += gridDim.y * (Index)down) {
                const Pack<T> first = a[row * packs + pack], second = b ? b[row * packs + pack] : first;
                ACROSS_PACK(k) {
                    const float term = (float)first.at[k] - fromA.at[k];
                    plain[k] += term;
                    product[k] += term * ((float)second.at[k] - fromB.at[k]);
                }
            }
        }

        __syncthreads(); /* The last tile may still be read. */
        ACROSS_PACK(k) {
            sums[threadIdx.x][0][k] = plain[k];
            sums[threadIdx.x][1][k] = product[k];
        }
        __syncthreads();
        if (pack < packs && line < 2)
            ACROSS_PACK(k) {
                double sum = 0;
                for (int other = 0; other < down; other++)
                    sum += sums[other * across + threadIdx.x % across][line][k];
                parts[((blockIdx.y * (Index)2 + line) * packs + pack) * WIDTH + k] = sum;
            }
    }
}

/* out = momentum * out + scale * (the plain sums) */
KERNEL blendSums(Index columns, const double *parts, Index chunks, T *out, float scale, float momentum)
{
    FOR_EACH_BY_WARP(c, columns) {
        const float sum = (float)sumParts(parts, chunks, columns, 0, c, 1);
        if (isFirstLane())
            blend(out + c, sum, scale, momentum);
    }
}

/* The means of some rows. Sums are taken about them, so that one pass does not cancel the variance away. */
KERNEL sampleMeans(Index columns, const T *x, Index rows, float *rough)
{
    FOR_EACH_BY_WARP(c, columns) {
        const float sum = warpSum((float)x[threadIdx.x % LANES * rows / LANES * columns + c]);
        if (isFirstLane())
            rough[c] = sum / LANES;
    }
}

KERNEL finishMoments(Index columns, const double *parts, Index chunks, const float *rough, Index rows, float *mean,
                     float *variance)
{
    FOR_EACH_BY_WARP(c, columns) {
        const double excess = sumParts(parts, chunks, columns, 0, c, 1) / rows;
        const double spread = sumParts(parts, chunks, columns, 1, c, 1) / rows - excess * excess;
        if (isFirstLane()) {
            mean[c] = (float)(rough[c] + excess);
            variance[c] = spread < 0 ? 0.0f : (float)spread;
        }
    }
}

/* dbias and dscale from the two halves of parts, where each of `maps` has `run` columns. gain may be null. */
KERNEL finishGradients(Index maps, const double *parts, Index chunks, Index run, const float *gain, float *dscale,
                       float *dbias)
{
    FOR_EACH_BY_WARP(c, maps) {
        const double plain = sumParts(parts, chunks, maps * run, 0, c * run, run);
        const double product = sumParts(parts, chunks, maps * run, 1, c * run, run);
        if (isFirstLane()) {
            dbias[c] = (float)plain;
            dscale[c] = (float)(gain ? product * gain[c] : product);
        }
    }
}

KERNEL normalize(Index count, Index packs, const Pack<T> *x, const Pack<float> *mean, const Pack<float> *invStd,
                 const Pack<float> *scale, const Pack<float> *bias, Pack<T> *y)
{
    FOR_EACH(i, count) {
        const Index c = i % packs;
        const Pack<float> centre = mean[c], unit = invStd[c], gain = scale[c], shift = bias[c];
        Pack<T> values = x[i];
        ACROSS_PACK(k)
            values.at[k] = (T)(((float)values.at[k] - centre.at[k]) * unit.at[k] * gain.at[k] + shift.at[k]);
        y[i] = values;
    }
}

/* `share` is one over the number of rows. */
KERNEL normalizeBackward(Index count, Index packs, const Pack<T> *x, const Pack<T> *dy, const Pack<float> *mean,
                         const Pack<float> *invStd, const Pack<float> *scale, const Pack<float> *dscale,
                         const Pack<float> *dbias, float share, Pack<T> *dx)
{
    FOR_EACH(i, count) {
        const Index c = i % packs;
        const Pack<float> centre = mean[c], unit = invStd[c], gain = scale[c], slope = dscale[c], level = dbias[c];
        Pack<T> values = x[i], gradient = dy[i];
        ACROSS_PACK(k) {
            const float standardized = ((float)values.at[k] - centre.at[k]) * unit.at[k];
            const float throughMoments = (level.at[k] + standardized * slope.at[k]) * share;
            gradient.at[k] = (T)(((float)gradient.at[k] - throughMoments) * gain.at[k] * unit.at[k]);
        }
        dx[i] = gradient;
    }
}

/* Each block's share of the sum of squares. Doubles hold the square of any float. */
KERNEL sumSquares(Index count, Index packs, const Pack<T> *x, double *parts)
{
    double sum = 0;
    FOR_EACH(i, count) {
        const Pack<T> values = x[i];
        ACROSS_PACK(k)
            sum += (double)(float)values.at[k] * (float)values.at[k];
    }
    sum = blockSum(sum);
    if (threadIdx.x == 0)
        parts[blockIdx.x] = sum;
}
