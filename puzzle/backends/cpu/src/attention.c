/* Scaled dot-product attention in blocks (Dao et al., 2022), which never holds more than a tile of the scores.
 *
 * A tile has a row for each key and a column for each query. So the softmax runs down the columns, with no sum across
 * a vector, and the products read the keys and the values where they lie. Scores are kept as powers of two. */
#include <float.h>
#include <math.h>

#include "functions.h"
#include "philox.h"
#include "product.h"
#include "reductions.h"
#include "threads.h"
#include "transpose.h"

#define QUERY_BLOCK 64
#define KEY_BLOCK 96
#define TILE_ROW (QUERY_BLOCK + LINE_FLOATS)

/* q, y, dq, dy: (queryRows, heads * size). k, v, dk, dv: (keyRows, keyHeads * size). No size is zero.
 *
 * The rows make up `sequences`: of equal lengths, or as `spans` (sequences, 4) says by the first query, the number of
 * queries, the first key and the number of keys. In a backward pass each row lies in exactly one span.
 * `hidden` has a byte for each key, set where a query may not see it, and these steps; or is NULL.
 * Given the number of a `draw`, it drops the weights whose word is not below `partition`: see `Dropping` for which.
 * `softmaxes` (2, heads, queryRows) has each query's largest score, and the inverse of its sum. */
typedef struct {
    Index sequences, queryRows, keyRows, heads, keyHeads, size, causal;
    Index hiddenSequence, hiddenHead, hiddenQuery, partition, key, firstWord, bfloat16, threads;
    const float *q, *k, *v, *dy;
    const int32_t *spans;
    const uint8_t *hidden;
    const double *draw;
    float *softmaxes, *y, *dq, *dk, *dv;
    float keptGain;
} Attention;

/* A worker's own memory. Queries and their gradients are packed both ways: (size, queries) and (queries, size). */
typedef struct {
    Panels qAcross, dyAcross, qDown, dyDown;
    float *weights, *gradients, *sums; /* Two tiles, and the block's rows of y or dq, transposed. */
    uint32_t *words;                   /* Dropout's, as a tile with some more rows. */
} Scratch;

typedef struct {
    Attention a;
    Index queryBlocks, keyBlocks, workerBytes;
    Index *ones, *tileRows, *keyRows;
    char *scratch;
} Plan;

/* One head's block of queries from `first` on, within a sequence that starts at these rows. */
typedef struct {
    const Plan *plan;
    Scratch own;
    Index head, first, queries, columns, queryStart, keyStart, keys, future;
    Index ofQueries, ofKeys; /* Where its part of each kind of array starts. */
    const uint8_t *hidden;
    uint32_t lowBlocks[QUERY_BLOCK], highBlocks[QUERY_BLOCK], skipped[QUERY_BLOCK]; /* Of each query's first word. */
} Block;

typedef struct {
    Index queryStart, queries, keyStart, keys;
} Span;

static Scratch takeScratch(Arena *arena, Index size)
{
    Scratch s = {takePanels(arena, size, QUERY_BLOCK, 1), takePanels(arena, size, QUERY_BLOCK, 1),
                 takePanels(arena, QUERY_BLOCK, size, 1), takePanels(arena, QUERY_BLOCK, size, 1)};
    s.weights = takeFloats(arena, KEY_BLOCK * TILE_ROW);
    s.gradients = takeFloats(arena, KEY_BLOCK * TILE_ROW);
    s.words = take(arena, (KEY_BLOCK + 4) * TILE_ROW * sizeof(uint32_t));
    s.sums = takeFloats(arena, apart(size * TILE_ROW));
    return s;
}

/* A replay changes the spans with no check in Python, so they are cut to the arrays here. */
static Span spanOf(const Attention *a, Index sequence)
{
    Index queries = a->queryRows / a->sequences, keys = a->keyRows / a->sequences;
    if (!a->spans)
        return (Span){sequence * queries, queries, sequence * keys, keys};
    const int32_t *given = a->spans + 4 * sequence;
    Index queryStart = clamp(given[0], 0, a->queryRows), keyStart = clamp(given[2], 0, a->keyRows);
    return (Span){queryStart, clamp(given[1], 0, a->queryRows - queryStart), keyStart,
                  clamp(given[3], 0, a->keyRows - keyStart)};
}

/* Query i of the block sees the keys before i + future, and none of the block sees more than `keys`. */
static bool findBlock(Block *b, const Plan *plan, Index worker, Index sequence, Index head, Index first)
{
    const Attention *a = &plan->a;
    const Span span = spanOf(a, sequence);
    if (first >= span.queries)
        return false;
    b->plan = plan, b->head = head, b->first = first, b->queryStart = span.queryStart, b->keyStart = span.keyStart;
    b->own = takeScratch(&(Arena){plan->scratch + worker * plan->workerBytes, 0}, a->size);
    b->queries = lesser(QUERY_BLOCK, span.queries - first), b->columns = roundUp(b->queries, LANES);
    b->future = !a->causal ? span.keys : first + 1 + (a->spans ? span.keys - span.queries : 0);
    b->keys = clamp(b->future + b->queries - 1, 0, span.keys);
    b->ofQueries = ((span.queryStart + first) * a->heads + head) * a->size;
    b->ofKeys = (span.keyStart * a->keyHeads + head / (a->heads / a->keyHeads)) * a->size;
    b->hidden = a->hidden ? a->hidden + sequence * a->hiddenSequence + head * a->hiddenHead : NULL;
    while (b->hidden && !a->hiddenQuery && b->keys && b->hidden[b->keys - 1])
        b->keys--;
    for (Index i = 0; a->draw && i < b->columns; i++) {
        uint64_t word = a->firstWord + span.queryStart * a->heads * (a->spans ? a->keyRows : span.keys)
                        + (head * span.queries + first + i) * span.keys;
        b->lowBlocks[i] = word / 4, b->highBlocks[i] = word / 4 >> 32, b->skipped[i] = word % 4;
    }
    return true;
}

static float *softmaxesOf(const Block *b, Index part)
{
    const Attention *a = &b->plan->a;
    return a->softmaxes + (part * a->heads + b->head) * a->queryRows + b->queryStart + b->first;
}

static void packAcross(const Block *b, Panels panels, const float *from, float gain)
{
    const Attention *a = &b->plan->a;
    packPanels(panels, from + b->ofQueries, a->heads * a->size, true, a->size, b->queries);
    for (Index j = 0; gain != 1 && j < b->columns; j += LANES)
        for (Index i = 0; i < a->size; i++) {
            float *place = panels.data + j / PANEL * panels.panelFloats + i * panels.width + j % PANEL;
            store(place, gain * load(place, LANES), LANES);
        }
}

/* tile = `keys` rows of `left`, from `key` on, times the packed queries. */
static void compare(const Block *b, float *tile, const float *left, Panels right, Index key, Index keys)
{
    const Plan *plan = b->plan;
    multiply(&(Product){
        .rows = keys, .columns = b->columns, .depth = plan->a.size,
        .a = left + b->ofKeys + key * plan->keyRows[1], .aRows = plan->keyRows, .aDepth = plan->ones,
        .b = right.data, .bRow = right.width, .bPanel = right.panelFloats,
        .c = tile, .cRows = plan->tileRows, .cPanel = PANEL, .bfloat16 = plan->a.bfloat16,
    });
}

/* The block's sums += those rows of `from`, transposed, times the tile. The first tile sets them. */
static void sumOverKeys(const Block *b, const float *from, const float *tile, Index key, Index keys)
{
    const Plan *plan = b->plan;
    multiply(&(Product){
        .rows = plan->a.size, .columns = b->columns, .depth = keys,
        .a = from + b->ofKeys + key * plan->keyRows[1], .aRows = plan->ones, .aDepth = plan->keyRows,
        .b = tile, .bRow = TILE_ROW, .bPanel = PANEL, .bfloat16 = plan->a.bfloat16,
        .c = b->own.sums, .cRows = plan->tileRows, .cPanel = PANEL, .accumulate = key > 0,
    });
}

/* Those rows of `to` += the tile times the packed queries. */
static void sumOverQueries(const Block *b, float *to, const float *tile, Panels right, Index key, Index keys)
{
    const Plan *plan = b->plan;
    multiply(&(Product){
        .rows = keys, .columns = plan->a.size, .depth = b->queries, .a = tile, .aRows = plan->tileRows,
        .aDepth = plan->ones, .b = right.data, .bRow = right.width, .bPanel = right.panelFloats,
        .c = to + b->ofKeys + key * plan->keyRows[1], .cRows = plan->keyRows, .cPanel = PANEL, .accumulate = true,
        .bfloat16 = plan->a.bfloat16,
    });
}

static void storeSums(const Block *b, float *to)
{
    const Attention *a = &b->plan->a;
    if (!b->keys)
        memset(b->own.sums, 0, a->size * TILE_ROW * sizeof(float));
    transposeBlock(to + b->ofQueries, a->heads * a->size, b->own.sums, TILE_ROW, a->size, b->queries);
}

INLINE IntVec loadWords(const uint32_t *from)
{
    IntVec words;
    memcpy(&words, from, sizeof words);
    return words;
}

/* A query's words need not start with a block, so row j + skipped of the words is for key + j. */
static void drawWords(const Block *b, Index key, Index keys)
{
    const uint64_t stream = *b->plan->a.draw, secret = b->plan->a.key;
    const Index columns = b->columns;
    for (Index j = 0; j < keys + 3; j += 4) {
        uint32_t *restrict words = b->own.words + j * TILE_ROW, ahead = (key + j) / 4;
        for (Index i = 0; i < columns; i += LANES) {
            const WordVec low = (WordVec)loadWords(b->lowBlocks + i) + ahead, carries = (WordVec)(low < ahead); /* As -1. */
            philoxBlocks(words + i, TILE_ROW, low, (WordVec)loadWords(b->highBlocks + i) - carries, stream, secret);
        }
    }
}

/* Sets the tile `weights` to the scores, with -infinity for the keys that are not seen, and draws its words. */
static void score(const Block *b, Index key, Index keys)
{
    const Attention *a = &b->plan->a;
    if (a->draw)
        drawWords(b, key, keys);
    compare(b, b->own.weights, a->k, b->own.qAcross, key, keys);
    for (Index j = key; j < key + keys; j++) {
        float *row = b->own.weights + (j - key) * TILE_ROW;
        Index blind = b->hidden && !a->hiddenQuery && b->hidden[j] ? b->queries : j + 1 - b->future;
        for (Index i = 0; i < blind; i++)
            row[i] = -INFINITY;
        for (Index i = 0; a->hiddenQuery && i < b->queries; i++)
            row[i] = b->hidden[(b->first + i) * a->hiddenQuery + j] ? -INFINITY : row[i];
    }
}

/* Dropout's factors for row j of the tile and a vector of queries. */
INLINE Vec keptFactors(const Block *b, Index j, Index column)
{
    const uint32_t *words = b->own.words + j * TILE_ROW + column;
    const IntVec skipped = loadWords(b->skipped + column);
    IntVec word = loadWords(words);
    UNROLL for (int n = 1; n < 4; n++)
        word = chooseInt(skipped == n, loadWords(words + n * TILE_ROW), word);
    return keepWhere((WordVec)word < (uint32_t)b->plan->a.partition, splat(b->plan->a.keptGain));
}

INLINE Vec larger(Vec x, Vec best) { return choose(x > best, x, best); }

/* Turns a vector of columns from scores into weights, and brings what was summed so far to the new peak. */
static void weighColumns(const Block *b, Index column, Index key, Index keys, Vec *peak, Vec *total)
{
    const bool drops = b->plan->a.draw;
    float *tile = b->own.weights + column, *sums = b->own.sums + column;
    Vec peaks[4] = {*peak, *peak, *peak, *peak}, sum = {0};
    for (Index j = 0; j < keys; j += 4)
        UNROLL for (int i = 0; i < 4; i++)
            peaks[i] = larger(load(tile + lesser(j + i, keys - 1) * TILE_ROW, LANES), peaks[i]);
    const Vec top = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])), decay = powerOfTwo(*peak - top);

    for (Index j = 0; j < keys; j++) {
        Vec weight = powerOfTwo(load(tile + j * TILE_ROW, LANES) - top);
        sum += weight;
        store(tile + j * TILE_ROW, drops ? weight * keptFactors(b, j, column) : weight, LANES);
    }
    for (Index i = 0; key && i < b->plan->a.size; i++)
        store(sums + i * TILE_ROW, decay * load(sums + i * TILE_ROW, LANES), LANES);
    *peak = top, *total = *total * decay + sum;
}

static void forwardBlock(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Attention *a = &plan->a;
    const Index whole = task / plan->queryBlocks;
    Block b;
    if (!findBlock(&b, plan, worker, whole / a->heads, whole % a->heads, task % plan->queryBlocks * QUERY_BLOCK))
        return;

    Vec peaks[QUERY_BLOCK / LANES], totals[QUERY_BLOCK / LANES] = {0};
    for (Index v = 0; v < QUERY_BLOCK / LANES; v++)
        peaks[v] = splat(-FLT_MAX); /* Not infinite, or a query that sees nothing would get NaN. */
    packAcross(&b, b.own.qAcross, a->q, LOG2_E / sqrtf(a->size));
    for (Index key = 0; key < b.keys; key += KEY_BLOCK) {
        Index keys = lesser(KEY_BLOCK, b.keys - key);
        score(&b, key, keys);
        for (Index v = 0; v < b.columns / LANES; v++)
            weighColumns(&b, v * LANES, key, keys, peaks + v, totals + v);
        sumOverKeys(&b, a->v, b.own.weights, key, keys);
    }

    FOR_VECTORS(column, count, 0, b.queries, {
        Vec total = totals[column / LANES], inverse = keepWhere(total != 0, 1 / total);
        store(softmaxesOf(&b, 0) + column, peaks[column / LANES], count);
        store(softmaxesOf(&b, 1) + column, inverse, count);
        for (float *sums = b.own.sums + column; sums < b.own.sums + a->size * TILE_ROW; sums += TILE_ROW)
            store(sums, inverse * load(sums, LANES), LANES);
    });
    storeSums(&b, a->y);
}

/* What a block of queries gives to dq, and to dk and dv of the keys in [firstKey, endKey). */
static void backwardBlock(const Block *b, Index firstKey, Index endKey, bool forQueries, bool forKeys)
{
    const Attention *a = &b->plan->a;
    const Index width = a->heads * a->size;
    const float gain = 1 / sqrtf(a->size);
    const bool drops = a->draw;
    float means[QUERY_BLOCK]; /* Of each query's gradients of its weights, which is dy . y */
    for (Index i = 0; i < b->queries; i++)
        means[i] = sumOfProducts(a->dy + b->ofQueries + i * width, a->y + b->ofQueries + i * width, a->size);
    packAcross(b, b->own.qAcross, a->q, LOG2_E / sqrtf(a->size));
    packAcross(b, b->own.dyAcross, a->dy, 1);
    if (forKeys) {
        packPanels(b->own.qDown, a->q + b->ofQueries, width, false, b->queries, a->size);
        packPanels(b->own.dyDown, a->dy + b->ofQueries, width, false, b->queries, a->size);
    }

    for (Index key = firstKey; key < lesser(endKey, b->keys); key += KEY_BLOCK) {
        Index keys = lesser(KEY_BLOCK, b->keys - key);
        float *weights = b->own.weights, *gradients = b->own.gradients;
        score(b, key, keys);
        compare(b, gradients, a->v, b->own.dyAcross, key, keys);
        FOR_VECTORS(column, count, 0, b->queries, {
            const Vec peak = load(softmaxesOf(b, 0) + column, count), inverse = load(softmaxesOf(b, 1) + column, count);
            const Vec mean = load(means + column, count);
            for (Index j = 0, at = column; j < keys; j++, at += TILE_ROW) {
                Vec weight = powerOfTwo(load(weights + at, LANES) - peak) * inverse;
                Vec kept = drops ? keptFactors(b, j, column) : splat(1);
                store(gradients + at, gain * weight * (kept * load(gradients + at, LANES) - mean), LANES);
                store(weights + at, kept * weight, LANES);
            }
        });
        if (forKeys) {
            sumOverQueries(b, a->dv, weights, b->own.dyDown, key, keys);
            sumOverQueries(b, a->dk, gradients, b->own.qDown, key, keys);
        }
        if (forQueries)
            sumOverKeys(b, a->k, gradients, key, keys);
    }
    if (forQueries)
        storeSums(b, a->dq);
}

/* Sets dk and dv of some keys of one head, from all the queries that use it; and their dq too, if asked. */
static void backwardKeys(const Plan *plan, Index worker, Index whole, Index firstKey, Index endKey, bool forQueries)
{
    const Attention *a = &plan->a;
    const Index sequence = whole / a->keyHeads, keyHead = whole % a->keyHeads, group = a->heads / a->keyHeads;
    const Span span = spanOf(a, sequence);
    for (Index key = firstKey; key < lesser(endKey, span.keys); key++) {
        Index start = ((span.keyStart + key) * a->keyHeads + keyHead) * a->size;
        memset(a->dk + start, 0, a->size * sizeof(float));
        memset(a->dv + start, 0, a->size * sizeof(float));
    }
    Block b;
    for (Index head = keyHead * group; head < (keyHead + 1) * group; head++)
        for (Index first = 0; findBlock(&b, plan, worker, sequence, head, first); first += QUERY_BLOCK)
            if (forQueries || firstKey < b.keys)
                backwardBlock(&b, firstKey, endKey, forQueries, true);
}

static void backwardHead(const void *job, Index task, Index worker)
{
    backwardKeys(job, worker, task, 0, ((const Plan *)job)->a.keyRows, true);
}

/* Blocks of keys, and then blocks of queries. Each works out its weights anew, but sums in the same order. */
static void backwardPart(const void *job, Index task, Index worker)
{
    const Plan *plan = job;
    const Attention *a = &plan->a;
    const Index later = task - a->sequences * a->keyHeads * plan->keyBlocks, whole = later / plan->queryBlocks;
    const Index firstKey = task % plan->keyBlocks * KEY_BLOCK;
    Block b;
    if (later < 0)
        backwardKeys(plan, worker, task / plan->keyBlocks, firstKey, firstKey + KEY_BLOCK, false);
    else if (findBlock(&b, plan, worker, whole / a->heads, whole % a->heads, later % plan->queryBlocks * QUERY_BLOCK))
        backwardBlock(&b, 0, b.keys, true, false);
}

/* The workspace's size does not depend on the spans' values, which a replay changes. */
static Index makePlan(Plan *plan, const Attention *a, char *workspace)
{
    Arena arena = {workspace, 0}, one = {0};
    takeScratch(&one, a->size);
    *plan = (Plan){.a = *a, .queryBlocks = 1, .keyBlocks = 1, .workerBytes = one.used};
    plan->ones = takeMultiples(&arena, greater(QUERY_BLOCK, a->size), 1);
    plan->tileRows = takeMultiples(&arena, greater(KEY_BLOCK, a->size), TILE_ROW);
    plan->keyRows = takeMultiples(&arena, KEY_BLOCK, a->keyHeads * a->size);
    plan->scratch = take(&arena, a->threads * one.used);

    double scores = 0;
    for (Index sequence = 0; workspace && sequence < a->sequences; sequence++) {
        Span span = spanOf(a, sequence);
        plan->queryBlocks = greater(plan->queryBlocks, ceilDiv(span.queries, QUERY_BLOCK));
        plan->keyBlocks = greater(plan->keyBlocks, ceilDiv(span.keys, KEY_BLOCK));
        scores += (double)roundUp(span.queries, LANES) * span.keys;
    }
    plan->a.threads = usefulThreads(scores * a->heads * (a->size + 32) / LANES, a->threads);
    return arena.used;
}

/* Sets y and softmaxes. */
EXPORT Index attend(const Attention *a, char *workspace)
{
    Plan plan;
    Index bytes = makePlan(&plan, a, workspace);
    if (workspace)
        parallelFor(forwardBlock, &plan, a->sequences * a->heads * plan.queryBlocks, plan.a.threads);
    return bytes;
}

/* Sets dq, dk and dv. A whole head takes five products. Its parts take seven, but can keep more threads busy. */
EXPORT Index attendBackward(const Attention *a, char *workspace)
{
    Plan plan;
    const Index bytes = makePlan(&plan, a, workspace), heads = a->sequences * a->keyHeads, threads = plan.a.threads;
    const Index parts = heads * plan.keyBlocks + a->sequences * a->heads * plan.queryBlocks;
    const bool inParts = 5 * roundUp(heads, threads) > 7 * heads;
    if (workspace)
        parallelFor(inParts ? backwardPart : backwardHead, &plan, inParts ? parts : heads, threads);
    return bytes;
}
