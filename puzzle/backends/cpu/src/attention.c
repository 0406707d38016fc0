/* Scaled dot-product attention. A task takes one head of one sample through every step, in its core's cache, and
 * reads and writes that head's columns where they lie. */
#include <math.h>

#include "product.h"
#include "softmax.h"
#include "threads.h"

/* q, y, dq, dy: (samples, queries, heads * size). k, v, dk, dv: (samples, keys, heads * size).
 * weights, kept: (samples, heads, queries, keys). `kept` has dropout's factors on the weights, or is NULL.
 * `hidden` has a byte for each key, set where a query may not see it, and these steps; or is NULL. No size is zero. */
typedef struct {
    Index samples, heads, queries, keys, size, hiddenSample, hiddenHead, hiddenQuery, threads;
    const float *q, *k, *v, *dy, *kept;
    const uint8_t *hidden;
    float *weights, *y, *dq, *dk, *dv;
} Attention;

typedef struct {
    Attention a;
    Index scoreRow, workerFloats;
    Index *ones, *scoreRows, *tokenRows;
    Panels byKey, byFeature;
    float *scores;
} Plan;

typedef struct {
    const Plan *plan;
    Panels byKey, byFeature;
    float *scores;
    Index ofQueries, ofKeys, ofWeights; /* Where the head starts in each kind of array. */
} Head;

static Head headAt(const Plan *plan, Index task, Index worker)
{
    const Attention *a = &plan->a;
    Index sample = task / a->heads, column = task % a->heads * a->size, width = a->heads * a->size;
    Head head = {plan, plan->byKey, plan->byFeature, plan->scores + worker * plan->workerFloats,
                 sample * a->queries * width + column, sample * a->keys * width + column, task * a->queries * a->keys};
    head.byKey.data += worker * plan->workerFloats;
    head.byFeature.data += worker * plan->workerFloats;
    return head;
}

/* scores = left right^T, for a left of queries and a right of keys. */
static void compare(const Head *h, const float *left, const float *right)
{
    const Attention *a = &h->plan->a;
    packPanels(h->byKey, right + h->ofKeys, a->heads * a->size, true, a->size, a->keys);
    multiply(&(Product){
        .rows = a->queries, .columns = roundUp(a->keys, LANES), .depth = a->size,
        .a = left + h->ofQueries, .aRows = h->plan->tokenRows, .aDepth = h->plan->ones,
        .b = h->byKey.data, .bRow = h->byKey.width, .bPanel = h->byKey.panelFloats,
        .c = h->scores, .cRows = h->plan->scoreRows, .cPanel = PANEL,
    });
}

/* to = scores from, with a row for each query; or if `transposed`, scores^T from, with a row for each key. */
static void mix(const Head *h, bool transposed, const float *from, float *to)
{
    const Plan *plan = h->plan;
    const Attention *a = &plan->a;
    Index depth = transposed ? a->queries : a->keys;
    packPanels(h->byFeature, from + (transposed ? h->ofQueries : h->ofKeys), a->heads * a->size, false, depth, a->size);
    multiply(&(Product){
        .rows = transposed ? a->keys : a->queries, .columns = a->size, .depth = depth, .a = h->scores,
        .aRows = transposed ? plan->ones : plan->scoreRows, .aDepth = transposed ? plan->scoreRows : plan->ones,
        .b = h->byFeature.data, .bRow = h->byFeature.width, .bPanel = h->byFeature.panelFloats,
        .c = to + (transposed ? h->ofKeys : h->ofQueries), .cRows = plan->tokenRows, .cPanel = PANEL,
    });
}

/* One row of the scores = `from` after dropout. */
static void keepRow(const Head *h, Index query, const float *from)
{
    const Attention *a = &h->plan->a;
    const float *kept = a->kept ? a->kept + h->ofWeights + query * a->keys : NULL;
    float *to = h->scores + query * h->plan->scoreRow;
    FOR_VECTORS(j, count, 0, a->keys,
        store(to + j, kept ? load(from + j, count) * load(kept + j, count) : load(from + j, count), LANES));
}

static void forwardHead(const void *job, Index task, Index worker)
{
    const Head h = headAt(job, task, worker);
    const Attention *a = &h.plan->a;
    const Index keys = a->keys, hiddenStart = task / a->heads * a->hiddenSample + task % a->heads * a->hiddenHead;
    const float gain = 1 / sqrtf(a->size);

    compare(&h, a->q, a->k);
    for (Index query = 0; query < a->queries; query++) {
        float *restrict scores = h.scores + query * h.plan->scoreRow;
        float *weights = a->weights + h.ofWeights + query * keys;
        Index seen = keys;
        for (Index j = 0; j < keys; j++)
            scores[j] *= gain;
        if (a->hidden) {
            const uint8_t *restrict hidden = a->hidden + hiddenStart + query * a->hiddenQuery;
            for (Index j = 0; j < keys; j++) {
                scores[j] = hidden[j] ? -INFINITY : scores[j];
                seen -= hidden[j];
            }
        }
        if (seen)
            softmaxOfRow(scores, weights, keys);
        else
            memset(weights, 0, keys * sizeof(float));
        keepRow(&h, query, weights);
    }
    mix(&h, false, a->v, a->y);
}

static void backwardHead(const void *job, Index task, Index worker)
{
    const Head h = headAt(job, task, worker);
    const Attention *a = &h.plan->a;
    const float *weights = a->weights + h.ofWeights;

    for (Index query = 0; query < a->queries; query++)
        keepRow(&h, query, weights + query * a->keys);
    mix(&h, true, a->dy, a->dv);

    compare(&h, a->dy, a->v);
    for (Index query = 0; query < a->queries; query++) {
        float *row = h.scores + query * h.plan->scoreRow;
        if (a->kept)
            keepRow(&h, query, row);
        softmaxGradientOfRow(weights + query * a->keys, row, row, a->keys, 1 / sqrtf(a->size));
    }
    mix(&h, false, a->k, a->dq);
    mix(&h, true, a->q, a->dk);
}

static Index attendBy(Task run, const Attention *a, char *workspace)
{
    Plan plan = {.a = *a, .scoreRow = staggered(a->keys)};
    Index tasks = a->samples * a->heads, tokens = greater(a->queries, a->keys);
    Index threads = usefulThreads((double)tasks * a->queries * a->keys * (a->size + 32) / LANES,
                                  lesser(a->threads, tasks));

    Arena arena = {workspace, 0};
    plan.ones = takeMultiples(&arena, greater(tokens, a->size), 1);
    plan.scoreRows = takeMultiples(&arena, a->queries, plan.scoreRow);
    plan.tokenRows = takeMultiples(&arena, tokens, a->heads * a->size);
    Index shared = arena.used;
    plan.byKey = takePanels(&arena, a->size, a->keys, 1);
    plan.byFeature = takePanels(&arena, tokens, a->size, 1);
    plan.scores = takeFloats(&arena, apart(a->queries * plan.scoreRow));
    plan.workerFloats = (arena.used - shared) / sizeof(float);
    takeFloats(&arena, (threads - 1) * plan.workerFloats);
    if (workspace)
        parallelFor(run, &plan, tasks, threads);
    return arena.used;
}

/* Sets weights and y. */
EXPORT Index attend(const Attention *a, char *workspace) { return attendBy(forwardHead, a, workspace); }

/* Sets dq, dk and dv. */
EXPORT Index attendBackward(const Attention *a, char *workspace) { return attendBy(backwardHead, a, workspace); }
