/* Data is (samples, groups, maps of a group, positions). A block takes one of `count` = samples * groups at a time,
 * which has `size` = maps * positions elements. scale and bias have a value for each map of each group.
 * Unless it is `centred`, the mean is taken to be 0, as in RMS normalisation. */

KERNEL groupNorm(Index count, Index groups, Index size, Index positions, const T *x, const float *scale,
                 const float *bias, float epsilon, Index centred, float *mean, float *invStd, T *y)
{
    FOR_EACH_BY_BLOCK(group, count) {
        const Index start = group * size, firstMap = group % groups * (size / positions);
        double sum = 0, squares = 0;
        if (centred)
            ACROSS_BLOCK(i, size)
                sum += (float)x[start + i];
        const double centre = blockSum(sum) / size;
        ACROSS_BLOCK(i, size)
            squares += ((float)x[start + i] - centre) * ((float)x[start + i] - centre);
        const float unit = (float)(1 / sqrt(blockSum(squares) / size + epsilon));

        ACROSS_BLOCK(i, size) {
            const Index map = firstMap + i / positions;
            y[start + i] = (T)(((float)x[start + i] - (float)centre) * unit * scale[map] + bias[map]);
        }
        if (threadIdx.x == 0) {
            mean[group] = (float)centre;
            invStd[group] = unit;
        }
    }
}

KERNEL groupNormBackward(Index count, Index groups, Index size, Index positions, const T *x, const T *dy,
                         const float *scale, const float *mean, const float *invStd, Index centred, T *dx)
{
    FOR_EACH_BY_BLOCK(group, count) {
        const Index start = group * size, firstMap = group % groups * (size / positions);
        const float centre = mean[group], unit = invStd[group];
        double plain = 0, product = 0;
        ACROSS_BLOCK(i, size) {
            const float scaled = (float)dy[start + i] * scale[firstMap + i / positions];
            plain += scaled;
            product += scaled * (((float)x[start + i] - centre) * unit);
        }
        const float level = centred ? (float)(blockSum(plain) / size) : 0;
        const float slope = (float)(blockSum(product) / size);

        ACROSS_BLOCK(i, size) {
            const float scaled = (float)dy[start + i] * scale[firstMap + i / positions];
            dx[start + i] = (T)((scaled - level - ((float)x[start + i] - centre) * unit * slope) * unit);
        }
    }
}

/* For each element of a sample, the sums of dy and of dy times the standardised x over a chunk of the samples.
 * blockIdx.y is the chunk, and parts is (chunks, 2, groups * size). */
KERNEL sumOverSamples(Index samples, Index groups, Index size, const T *x, const T *dy, const float *mean,
                      const float *invStd, double *parts)
{
    const Index columns = groups * size;
    FOR_EACH(column, columns) {
        double plain = 0, product = 0;
        for (Index sample = blockIdx.y; sample < samples; sample += gridDim.y) {
            const Index i = sample * columns + column, group = sample * groups + column / size;
            plain += (float)dy[i];
            product += (float)dy[i] * (((float)x[i] - mean[group]) * invStd[group]);
        }
        parts[blockIdx.y * 2 * columns + column] = plain;
        parts[(blockIdx.y * 2 + 1) * columns + column] = product;
    }
}
