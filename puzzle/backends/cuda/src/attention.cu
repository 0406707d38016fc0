/* Attention in float32, on tiles of SIDE queries by SIDE keys. No array holds the scores: the forward pass keeps a
 * running softmax, and backward works the weights out again from two numbers for each query and head.
 *
 * q, y: (queryRows, heads * size). k, v: (keyRows, keyHeads * size). softmaxes: (queryRows, heads, 2).
 * The grid's x strides over the sequences' heads, and its y over their tiles. A block holds WIDTH * SIDE features of
 * its results, and goes round again if a head has more. Every result has one writer, so runs repeat. */

enum { SIDE = 64, OWN = 4, ACROSS = SIDE / OWN };

struct Sizes {
    Index sequences, queryRows, keyRows, heads, keyHeads, size, causal;
    Index hiddenSequence, hiddenHead, hiddenQuery; /* The mask's steps, which are 0 where it is broadcast. */
    Index partition, firstWord;                    /* Of dropout. */
};

struct Problem : Sizes {
    const float *q, *k, *v;
    const Int32 *spans;
    const Bool *hidden;
    float keptGain; /* 0 if there is no dropout. */
    Uint64 key, draw;
};
#define PROBLEM {sizes, q, k, v, spans, hidden, keptGain, key, drawAt ? (Uint64)*drawAt : draw}

/* Query t sees the keys before t + future. */
struct Sequence {
    Index number, query, queries, key, keys, future;
};

/* A head's part of some rows. */
struct Rows {
    const float *first;
    Index count, step;
};

/* A thread's square of a tile. The ACROSS threads that share its rows lie in one warp. */
struct Square {
    float at[OWN][OWN];
};
#define FOR_OWN(i) for (int i = 0; i < OWN; i++)
#define FOR_TILES(first, count) for (Index first = blockIdx.y * SIDE; first < (count); first += gridDim.y * SIDE)
#define FOR_FEATURES(first, size) for (Index first = 0; first < (size); first += WIDTH * SIDE)
#define INLINE __device__ __forceinline__

struct alignas(16) Strip {
    float at[OWN];
};
typedef Strip Operand[SIDE][ACROSS + 1]; /* By depth. The spare strip spreads a column over the banks. */
__shared__ Operand left, right;

INLINE int ownRow(int i) { return threadIdx.x / ACROSS * OWN + i; }
INLINE int ownColumn(int j) { return threadIdx.x % ACROSS * OWN + j; }
INLINE void put(Operand &to, int depth, int place, float value) { to[depth][place / OWN].at[place % OWN] = value; }
INLINE float scaleOf(const Problem &p) { return 1.0f / sqrtf((float)p.size); }

INLINE Sequence sequenceOf(const Problem &p, Index n)
{
    if (!p.spans) {
        const Index queries = p.queryRows / p.sequences, keys = p.keyRows / p.sequences;
        return {n, n * queries, queries, n * keys, keys, p.causal ? 1 : keys};
    }
    const Int32 *span = p.spans + 4 * n;
    return {n, span[0], span[1], span[2], span[3], p.causal ? 1 + span[3] - span[1] : span[3]};
}

INLINE Rows queryRows(const Problem &p, const Sequence &s, const float *x, Index head, Index query)
{
    return {x + ((s.query + query) * p.heads + head) * p.size, least(s.queries - query, SIDE), p.heads * p.size};
}

/* Those that serve this head of the queries. */
INLINE Rows keyRows(const Problem &p, const Sequence &s, const float *x, Index head, Index key)
{
    const Index keyHead = head / (p.heads / p.keyHeads);
    return {x + ((s.key + key) * p.keyHeads + keyHead) * p.size, least(s.keys - key, SIDE), p.keyHeads * p.size};
}

/* Where the keys end that a tile of queries may see. */
INLINE Index endOfKeys(const Sequence &s, Index query) { return least(s.keys, query + SIDE - 1 + s.future); }

INLINE void stage(Operand &to, Rows rows, Index firstFeature, Index size, bool featuresAreDepth)
{
    for (int i = threadIdx.x; i < SIDE * SIDE; i += THREADS) {
        const int row = i / SIDE, feature = i % SIDE;
        const bool isInside = row < rows.count && firstFeature + feature < size;
        const float value = isInside ? rows.first[row * rows.step + firstFeature + feature] : 0.0f;
        put(to, featuresAreDepth ? feature : row, featuresAreDepth ? row : feature, value);
    }
}

INLINE void addStagedProduct(Square &sum, int depth)
{
    __syncthreads();
    for (int d = 0; d < depth; d++) {
        const Strip a = left[d][threadIdx.x / ACROSS], b = right[d][threadIdx.x % ACROSS];
        FOR_OWN(i) FOR_OWN(j)
            sum.at[i][j] += a.at[i] * b.at[j];
    }
    __syncthreads();
}

/* a b^T */
INLINE Square dots(Rows a, Rows b, Index size)
{
    Square sum = {};
    for (Index feature = 0; feature < size; feature += SIDE) {
        stage(left, a, feature, size, true);
        stage(right, b, feature, size, true);
        addStagedProduct(sum, least(size - feature, SIDE));
    }
    return sum;
}

/* sums += weights rows, or with the weights transposed. */
INLINE void addWeighted(Square *sums, const Square &weights, bool transposed, Rows rows, Index feature, Index size)
{
    FOR_OWN(i) FOR_OWN(j)
        put(left, transposed ? ownRow(i) : ownColumn(j), transposed ? ownColumn(j) : ownRow(i), weights.at[i][j]);
    ACROSS_PACK(slice) {
        stage(right, rows, feature + slice * SIDE, size, false);
        addStagedProduct(sums[slice], rows.count);
    }
}

INLINE void store(Rows rows, const Square *sums, Index firstFeature, Index size)
{
    ACROSS_PACK(slice) FOR_OWN(i) FOR_OWN(j) {
        const Index feature = firstFeature + slice * SIDE + ownColumn(j);
        if (ownRow(i) < rows.count && feature < size)
            const_cast<float *>(rows.first)[ownRow(i) * rows.step + feature] = sums[slice].at[i][j];
    }
}

/* With minus infinity for what is hidden, or lies outside the sequence. */
INLINE Square scoresOf(const Problem &p, const Sequence &s, Index head, Index firstQuery, Index firstKey)
{
    Square scores = dots(queryRows(p, s, p.q, head, firstQuery), keyRows(p, s, p.k, head, firstKey), p.size);
    FOR_OWN(i) FOR_OWN(j) {
        const Index query = firstQuery + ownRow(i), key = firstKey + ownColumn(j);
        const Index place = s.number * p.hiddenSequence + head * p.hiddenHead + query * p.hiddenQuery + key;
        const bool isSeen = query < s.queries && key < least(s.keys, query + s.future) && !(p.hidden && p.hidden[place]);
        scores.at[i][j] = isSeen ? scores.at[i][j] * scaleOf(p) : MINUS_INFINITY;
    }
    return scores;
}

/* What dropout multiplies each weight by. The order of the words is that of `Dropping`, in kernels/attention.py. */
INLINE Square gainsOf(const Problem &p, const Sequence &s, Index head, Index firstQuery, Index firstKey)
{
    const Index ofSequence = p.firstWord + s.query * p.heads * (p.spans ? p.keyRows : s.keys);
    Square gains;
    FOR_OWN(i) {
        const Index first = ofSequence + (head * s.queries + firstQuery + ownRow(i)) * s.keys + firstKey + ownColumn(0);
        Words words = {};
        FOR_OWN(j) {
            const int lane = (first + j) % 4;
            if (p.keptGain != 0.0f && (!j || !lane))
                words = philoxBlock((first + j) / 4, p.draw, p.key);
            const Uint32 word = lane < 2 ? (lane ? words.at[1] : words.at[0]) : (lane == 2 ? words.at[2] : words.at[3]);
            gains.at[i][j] = p.keptGain == 0.0f ? 1.0f : word < p.partition ? p.keptGain : 0.0f;
        }
    }
    return gains;
}

/* What is taken off a row's scores. A row that has seen nothing would get NaN from its own peak. */
INLINE float shiftFor(float peak) { return peak == MINUS_INFINITY ? 0.0f : peak; }

KERNEL attend(Sizes sizes, const float *q, const float *k, const float *v, const Int32 *spans, const Bool *hidden,
              float keptGain, Uint64 key, Uint64 draw, const double *drawAt, float *y, float *softmaxes)
{
    const Problem p = PROBLEM;
    FOR_EACH_BY_BLOCK(task, p.sequences * p.heads) {
        const Sequence s = sequenceOf(p, task / p.heads);
        const Index head = task % p.heads;
        FOR_TILES(query, s.queries) FOR_FEATURES(feature, p.size) {
            Square sums[WIDTH] = {};
            float peaks[OWN], totals[OWN] = {};
            FOR_OWN(i)
                peaks[i] = MINUS_INFINITY;

            for (Index first = 0; first < endOfKeys(s, query); first += SIDE) {
                Square weights = scoresOf(p, s, head, query, first);
                const Square gains = gainsOf(p, s, head, query, first);
                FOR_OWN(i) {
                    float peak = peaks[i];
                    FOR_OWN(j)
                        peak = fmaxf(peak, weights.at[i][j]); /* This skips NaN, which then shows in the total. */
                    for (int distance = ACROSS / 2; distance; distance /= 2)
                        peak = fmaxf(peak, __shfl_xor_sync(0xffffffffu, peak, distance));
                    const float fading = expf(peaks[i] - shiftFor(peak));
                    peaks[i] = peak;
                    totals[i] *= fading;
                    FOR_OWN(j) {
                        const float weight = expf(weights.at[i][j] - shiftFor(peak));
                        totals[i] += weight;
                        weights.at[i][j] = weight * gains.at[i][j];
                        ACROSS_PACK(slice)
                            sums[slice].at[i][j] *= fading;
                    }
                }
                addWeighted(sums, weights, false, keyRows(p, s, v, head, first), feature, p.size);
            }

            FOR_OWN(i) {
                for (int distance = ACROSS / 2; distance; distance /= 2)
                    totals[i] += __shfl_xor_sync(0xffffffffu, totals[i], distance);
                const float inverse = totals[i] == 0.0f ? 0.0f : 1.0f / totals[i];
                ACROSS_PACK(slice) FOR_OWN(j)
                    sums[slice].at[i][j] *= inverse;
                if (!ownColumn(0) && query + ownRow(i) < s.queries) {
                    float *softmax = softmaxes + 2 * ((s.query + query + ownRow(i)) * p.heads + head);
                    softmax[0] = shiftFor(peaks[i]);
                    softmax[1] = inverse;
                }
            }
            store(queryRows(p, s, y, head, query), sums, feature, p.size);
        }
    }
}

/* For each query and head, dy . y: the mean under the softmax of the weights' gradients. */
KERNEL meanGradients(Index count, Index size, const float *y, const float *dy, float *means)
{
    FOR_EACH_BY_WARP(row, count) {
        float sum = 0;
        ACROSS_WARP(i, size)
            sum += y[row * size + i] * dy[row * size + i];
        sum = warpSum(sum);
        if (isFirstLane())
            means[row] = sum;
    }
}

struct Gradients {
    Square keptWeights, ofProducts;
};

INLINE Gradients gradientsOf(const Problem &p, const Sequence &s, Index head, Index query, Index key,
                             const float *softmaxes, const float *means, const float *dy)
{
    const Square scores = scoresOf(p, s, head, query, key), gains = gainsOf(p, s, head, query, key);
    const Square ofWeights = dots(queryRows(p, s, dy, head, query), keyRows(p, s, p.v, head, key), p.size);
    Gradients found = {};
    FOR_OWN(i) FOR_OWN(j) {
        if (scores.at[i][j] == MINUS_INFINITY)
            continue;
        const Index row = (s.query + query + ownRow(i)) * p.heads + head;
        const float weight = expf(scores.at[i][j] - softmaxes[2 * row]) * softmaxes[2 * row + 1];
        found.keptWeights.at[i][j] = weight * gains.at[i][j];
        found.ofProducts.at[i][j] = weight * (ofWeights.at[i][j] * gains.at[i][j] - means[row]) * scaleOf(p);
    }
    return found;
}

KERNEL queryGradients(Sizes sizes, const float *q, const float *k, const float *v, const Int32 *spans,
                      const Bool *hidden, float keptGain, Uint64 key, Uint64 draw, const double *drawAt,
                      const float *softmaxes, const float *means, const float *dy, float *dq)
{
    const Problem p = PROBLEM;
    FOR_EACH_BY_BLOCK(task, p.sequences * p.heads) {
        const Sequence s = sequenceOf(p, task / p.heads);
        const Index head = task % p.heads;
        FOR_TILES(query, s.queries) FOR_FEATURES(feature, p.size) {
            Square sums[WIDTH] = {};
            for (Index first = 0; first < endOfKeys(s, query); first += SIDE) {
                const Gradients found = gradientsOf(p, s, head, query, first, softmaxes, means, dy);
                addWeighted(sums, found.ofProducts, false, keyRows(p, s, k, head, first), feature, p.size);
            }
            store(queryRows(p, s, dq, head, query), sums, feature, p.size);
        }
    }
}

KERNEL keyGradients(Sizes sizes, const float *q, const float *k, const float *v, const Int32 *spans,
                    const Bool *hidden, float keptGain, Uint64 key, Uint64 draw, const double *drawAt,
                    const float *softmaxes, const float *means, const float *dy, float *dk, float *dv)
{
    const Problem p = PROBLEM;
    FOR_EACH_BY_BLOCK(task, p.sequences * p.keyHeads) {
        const Sequence s = sequenceOf(p, task / p.keyHeads);
        const Index group = p.heads / p.keyHeads, firstHead = task % p.keyHeads * group;
        FOR_TILES(first, s.keys) FOR_FEATURES(feature, p.size) {
            Square ofKeys[WIDTH] = {}, ofValues[WIDTH] = {};
            for (Index head = firstHead; head < firstHead + group; head++)
                for (Index query = 0; query < s.queries; query += SIDE) {
                    if (first >= endOfKeys(s, query))
                        continue;
                    const Gradients found = gradientsOf(p, s, head, query, first, softmaxes, means, dy);
                    addWeighted(ofKeys, found.ofProducts, true, queryRows(p, s, q, head, query), feature, p.size);
                    addWeighted(ofValues, found.keptWeights, true, queryRows(p, s, dy, head, query), feature, p.size);
                }
            store(keyRows(p, s, dk, firstHead, first), ofKeys, feature, p.size);
            store(keyRows(p, s, dv, firstHead, first), ofValues, feature, p.size);
        }
    }
}
