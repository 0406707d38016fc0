/* Pooling of channels-last images, and the 2x2 pooling that follows a convolution.
 *
 * A thread takes one pack of one pixel: `count` is their number in the array that is written,
 * `packs` that in a pixel. */

struct Window {
    Index inH, inW, outH, outW, sizeH, sizeW, strideH, strideW, padH, padW;
    Index endH, endW; /* Where the padding after the image stops. */
};

struct Place {
    Index image, h, w, pack;
};

/* From `first` up to, but without, `end`. */
struct Range {
    Index first, end;
};

enum { NO_WINNER = 4 }; /* As in kernels/conv.py. */

__device__ inline Place placeOf(Index i, Index packs, Index height, Index width)
{
    const Index pixel = i / packs, line = pixel / width;
    return {line / height, line % height, pixel % width, i % packs};
}

/* Along one axis, the inputs in a window. */
__device__ inline Range inputsOf(Index out, Index inputs, Index size, Index stride, Index pad)
{
    const Index start = out * stride - pad;
    return {start < 0 ? 0 : start, start + size < inputs ? start + size : inputs};
}

/* Along one axis, the windows that hold an input. */
__device__ inline Range windowsOver(Index in, Index outputs, Index size, Index stride, Index pad)
{
    const Index last = (in + pad) / stride;
    return {in + pad < size ? 0 : (in + pad - size) / stride + 1, last < outputs ? last + 1 : outputs};
}

__device__ inline float divisorOf(const Window &g, Index h, Index w, bool includePad)
{
    const Range rows = inputsOf(h, includePad ? g.padH + g.endH : g.inH, g.sizeH, g.strideH, includePad ? 0 : g.padH);
    const Range across = inputsOf(w, includePad ? g.padW + g.endW : g.inW, g.sizeW, g.strideW, includePad ? 0 : g.padW);
    return (float)((rows.end - rows.first) * (across.end - across.first));
}

/* With a mask, maxima and the h * inW + w of each; with null, means. */
KERNEL poolForward(Index count, Index packs, const Pack<T> *x, Pack<T> *y, Pack<Int32> *mask, Window g,
                   Int32 includePad)
{
    FOR_EACH(i, count) {
        const Place out = placeOf(i, packs, g.outH, g.outW);
        const Range rows = inputsOf(out.h, g.inH, g.sizeH, g.strideH, g.padH);
        const Range columns = inputsOf(out.w, g.inW, g.sizeW, g.strideW, g.padW);
        float result[WIDTH] = {};
        double sums[WIDTH] = {}; /* Floats would drift over a large window. */
        Pack<Int32> winners = {};

        for (Index h = rows.first; h < rows.end; h++)
            for (Index w = columns.first; w < columns.end; w++) {
                const Pack<T> values = x[((out.image * g.inH + h) * g.inW + w) * packs + out.pack];
                const bool isFirst = h == rows.first && w == columns.first;
                ACROSS_PACK(k) {
                    const float value = (float)values.at[k];
                    if (!mask) {
                        sums[k] += value;
                    } else if (isFirst || beats(value, result[k])) {
                        result[k] = value;
                        winners.at[k] = (Int32)(h * g.inW + w);
                    }
                }
            }

        const float divisor = divisorOf(g, out.h, out.w, includePad);
        Pack<T> pooled;
        ACROSS_PACK(k)
            pooled.at[k] = (T)(mask ? result[k] : (float)sums[k] / divisor);
        y[i] = pooled;
        if (mask)
            mask[i] = winners;
    }
}

/* Each input gathers from its windows, so nothing is added atomically. */
KERNEL poolBackward(Index count, Index packs, const Pack<T> *dy, Pack<T> *dx, const Pack<Int32> *mask, Window g,
                    Int32 includePad)
{
    FOR_EACH(i, count) {
        const Place in = placeOf(i, packs, g.inH, g.inW);
        const Range rows = windowsOver(in.h, g.outH, g.sizeH, g.strideH, g.padH);
        const Range columns = windowsOver(in.w, g.outW, g.sizeW, g.strideW, g.padW);
        float sums[WIDTH] = {};

        for (Index h = rows.first; h < rows.end; h++)
            for (Index w = columns.first; w < columns.end; w++) {
                const Index out = ((in.image * g.outH + h) * g.outW + w) * packs + in.pack;
                const Pack<T> gradient = dy[out];
                if (mask) {
                    const Pack<Int32> winners = mask[out];
                    ACROSS_PACK(k)
                        sums[k] += winners.at[k] == in.h * g.inW + in.w ? (float)gradient.at[k] : 0.0f;
                } else {
                    const float divisor = divisorOf(g, h, w, includePad);
                    ACROSS_PACK(k)
                        sums[k] += (float)gradient.at[k] / divisor;
                }
            }

        Pack<T> result;
        ACROSS_PACK(k)
            result.at[k] = (T)sums[k];
        dx[i] = result;
    }
}

/* The bias, ReLU and 2x2 maximum after a convolution, in one pass. A winner is its place in the window. */
KERNEL finishPooled(Index count, Index packs, const Pack<T> *x, const Pack<T> *bias, Pack<T> *y,
                    Pack<Uint8> *winners, Index inH, Index inW, Int32 relu)
{
    FOR_EACH(i, count) {
        const Place out = placeOf(i, packs, inH / 2, inW / 2);
        const Pack<T> *corner = x + ((out.image * inH + 2 * out.h) * inW + 2 * out.w) * packs + out.pack;
        const Pack<T> window[4] = {corner[0], corner[packs], corner[inW * packs], corner[(inW + 1) * packs]};
        Pack<T> shift = {}, pooled;
        Pack<Uint8> won;
        if (bias)
            shift = bias[out.pack];

        ACROSS_PACK(k) {
            float best = 0.0f;
            for (int place = 0; place < 4; place++) {
                /* Rounded as an unfused convolution's output is, so that ties fall the same way. */
                const float value = (float)(T)((float)window[place].at[k] + (float)shift.at[k]);
                if (place == 0 || beats(value, best)) {
                    best = value;
                    won.at[k] = (Uint8)place;
                }
            }
            if (relu && !(best > 0.0f))
                won.at[k] = NO_WINNER;
            pooled.at[k] = (T)(relu && best < 0.0f ? 0.0f : best);
        }
        y[i] = pooled;
        winners[i] = won;
    }
}

/* The adjoint of finishPooled. An odd last row or column is in no window. */
KERNEL spreadToWinners(Index count, Index packs, const Pack<T> *dy, const Pack<Uint8> *winners, Pack<T> *dx,
                       Index inH, Index inW)
{
    FOR_EACH(i, count) {
        const Place in = placeOf(i, packs, inH, inW);
        Pack<T> result = {};
        if (in.h / 2 < inH / 2 && in.w / 2 < inW / 2) {
            const Index out = ((in.image * (inH / 2) + in.h / 2) * (inW / 2) + in.w / 2) * packs + in.pack;
            const Pack<T> gradient = dy[out];
            const Pack<Uint8> won = winners[out];
            ACROSS_PACK(k)
                if (won.at[k] == in.h % 2 * 2 + in.w % 2)
                    result.at[k] = gradient.at[k];
        }
        dx[i] = result;
    }
}
