/* The work on rows around attention. */

/* x, y: (rows, heads, 2, half), of which a thread takes one pair. cosines, sines: (rows, half). */
KERNEL rotate(Index count, Index heads, Index half, const T *x, const T *cosines, const T *sines, float sign, T *y)
{
    FOR_EACH(i, count) {
        const Index angle = i / (heads * half) * half + i % half, first = 2 * i - i % half;
        const float cosine = (float)cosines[angle], sine = sign * (float)sines[angle];
        const float a = (float)x[first], b = (float)x[first + half];
        y[first] = (T)(a * cosine - b * sine);
        y[first + half] = (T)(b * cosine + a * sine);
    }
}

/* padded: (sequences, longest, packs) from the rows that spans (sequences, 4) name, with zeros after each's end. */
KERNEL padSpans(Index count, Index packs, Index longest, const Int32 *spans, const Pack<Uint16> *rows,
                Pack<Uint16> *padded)
{
    FOR_EACH(i, count) {
        const Int32 *span = spans + i / packs / longest * 4;
        const Index place = i % (longest * packs);
        padded[i] = place < span[1] * packs ? rows[span[0] * packs + place] : Pack<Uint16>{};
    }
}

KERNEL packSpans(Index count, Index packs, Index longest, const Int32 *spans, const Pack<Uint16> *padded,
                 Pack<Uint16> *rows)
{
    FOR_EACH(i, count) {
        const Int32 *span = spans + i / packs / longest * 4;
        const Index place = i % (longest * packs);
        if (place < span[1] * packs)
            rows[span[0] * packs + place] = padded[i];
    }
}

/* An empty sequence counts as one row of padding, so that no softmax is over nothing. */
KERNEL spanLengths(Index count, const Int32 *spans, Int32 *lengths)
{
    FOR_EACH(i, count)
        lengths[i] = spans[4 * i + 1] ? spans[4 * i + 1] : 1;
}

KERNEL maskAsBias(Index count, const Bool *hidden, Uint16 bitsIfHidden, Uint16 *bias)
{
    FOR_EACH(i, count)
        bias[i] = hidden[i] ? bitsIfHidden : 0;
}

/* Zeroes the rows of x (sequences, queries, heads, size) whose query sees no key. The steps are those of the mask. */
KERNEL zeroBlindRows(Index count, Index queries, Index heads, Index size, Index keys, Bool causal, Index sequenceStep,
                     Index headStep, Index queryStep, const Bool *hidden, Uint16 *x)
{
    FOR_EACH_BY_WARP(row, count) {
        const Index query = row / heads % queries, end = causal ? least(query + 1, keys) : keys;
        const Bool *mask = hidden + row / heads / queries * sequenceStep + row % heads * headStep + query * queryStep;
        Index key = 0;
        while (key < end && mask[key])
            key++;
        if (key == end)
            ACROSS_WARP(i, size)
                x[row * size + i] = 0;
    }
}
