/* Connectionist temporal classification (Graves et al., 2006). A task takes one sample forward and back through time.
 *
 * The logarithms of a long path grow too large for floats to keep their differences, so they are doubles. Only what is
 * added to the largest of some is worked out in floats, which vectorise. */
#include <math.h>

#include "functions.h"
#include "reductions.h"
#include "threads.h"

#define MARGIN 2 /* A state follows itself and the two before it, so rows of states have impossible ones at both ends. */

/* scores, descent: (steps, samples, classes). labels: (samples, width). lengths, counts, losses: (samples,).
 * The arguments mean what they do in kernels/ctc.py. Integers out of range are cut to it. No size is zero. */
typedef struct {
    Index steps, samples, classes, width, blank, normalized, ofLogits, threads;
    const float *scores;
    const int64_t *lengths, *labels, *counts;
    float *descent;
    double *losses;
    float scale;
} Ctc;

typedef struct {
    Ctc c;
    Index workerBytes;
    char *scratch;
} Plan;

/* The logarithm of a softmax's divisor. It is kept in two parts, since a huge peak would swallow the other. */
typedef struct {
    float peak, logTotal;
} Divisor;

/* A path runs through the labels with a blank before and after each: those are its states. */
typedef struct {
    Index *symbols;
    double *skips;  /* 0 where a state may follow the second before it, and else -infinity. */
    double *before; /* (steps, states): the logarithm of reaching a state, before it emits. */
    double *emitted, *after, *neighbours;
    Divisor *divisors;
    float *shares;
} Scratch;

static Scratch takeScratch(const Ctc *c, Arena *arena)
{
    const Index states = 2 * c->width + 1, row = states + 2 * MARGIN;
    return (Scratch){.symbols = takeIndices(arena, states), .skips = takeDoubles(arena, row),
                     .before = takeDoubles(arena, c->steps * states), .emitted = takeDoubles(arena, states),
                     .after = takeDoubles(arena, states), .neighbours = takeDoubles(arena, row),
                     .divisors = take(arena, c->steps * sizeof(Divisor)), .shares = takeFloats(arena, apart(states))};
}

INLINE double logSum(double a, double b, double c)
{
    double peak = a > b ? a : b;
    peak = peak > c ? peak : c;
    peak = peak > -INFINITY ? peak : 0;
    return peak + floatLog(floatExp(a - peak) + floatExp(b - peak) + floatExp(c - peak));
}

/* From the logarithms of reaching each state at one step to those at the next; with a `way` of -1, at the step before. */
INLINE void advance(const Scratch *s, double *to, const double *from, Index states, const int way)
{
    double *restrict emitting = s->neighbours + MARGIN;
    const double *skips = s->skips + (way > 0 ? 0 : 2);
    for (Index i = 0; i < states; i++)
        emitting[i] = from[i] + s->emitted[i];
    for (Index i = 0; i < states; i++)
        to[i] = logSum(emitting[i], emitting[i - way], emitting[i - 2 * way] + skips[i]);
}

/* Sets the part of a step's descent that the labels have no share in. */
static Divisor startDescent(const Ctc *c, const float *restrict scores, float *restrict descent)
{
    const Index classes = c->classes;
    if (c->normalized) {
        for (Index i = 0; i < classes; i++)
            descent[i] = c->ofLogits ? -c->scale * scores[i] : 0;
        return (Divisor){0};
    }
    const float peak = largestOf(scores, classes, 1);
    for (Index i = 0; i < classes; i++)
        descent[i] = floatExp(scores[i] - peak);
    const float total = sumOfProducts(descent, NULL, classes), factor = c->ofLogits ? -c->scale / total : 0;
    for (Index i = 0; i < classes; i++)
        descent[i] *= factor;
    return (Divisor){peak, floatLog(total)};
}

static void findEmitted(const Ctc *c, const Scratch *s, const float *scores, Divisor divisor, Index states)
{
    for (Index i = 0; i < states; i++)
        s->shares[i] = scores[s->symbols[i]];
    for (Index i = 0; c->normalized && i < states; i++)
        s->shares[i] = floatLogOfAny(s->shares[i]);
    for (Index i = 0; i < states; i++)
        s->emitted[i] = (double)s->shares[i] - divisor.peak - divisor.logTotal;
}

static void alignSample(const void *job, Index sample, Index worker)
{
    const Plan *plan = job;
    const Ctc c = plan->c;
    const Scratch s = takeScratch(&c, &(Arena){plan->scratch + worker * plan->workerBytes, 0});
    const Index steps = clamp(c.lengths[sample], 0, c.steps), states = 2 * clamp(c.counts[sample], 0, c.width) + 1;
    const Index stride = c.samples * c.classes;
    const float *scores = c.scores + sample * c.classes;
    float *descent = c.descent + sample * c.classes;

    for (Index i = 0; i < states; i++) {
        s.symbols[i] = clamp(i % 2 ? c.labels[sample * c.width + i / 2] : c.blank, 0, c.classes - 1);
        s.before[i] = i < 2 ? 0 : -INFINITY, s.after[i] = i >= states - 2 ? 0 : -INFINITY;
    }
    for (Index i = 0; i < states + 2 * MARGIN; i++) {
        s.skips[i] = i >= 2 && i < states && s.symbols[i] != s.symbols[i - 2] ? 0 : -INFINITY;
        s.neighbours[i] = -INFINITY;
    }
    for (Index t = steps; t < c.steps; t++)
        memset(descent + t * stride, 0, c.classes * sizeof(float));

    for (Index t = 0; t < steps; t++) {
        s.divisors[t] = startDescent(&c, scores + t * stride, descent + t * stride);
        findEmitted(&c, &s, scores + t * stride, s.divisors[t], states);
        if (t + 1 < steps)
            advance(&s, s.before + (t + 1) * states, s.before + t * states, states, 1);
    }
    double likelihood = steps ? -INFINITY : 0;
    for (Index i = greater(0, states - 2); steps && i < states; i++)
        likelihood = logSum(likelihood, s.before[(steps - 1) * states + i] + s.emitted[i], -INFINITY);
    c.losses[sample] = -likelihood;

    for (Index t = steps - 1; t >= 0; t--) {
        const double *before = s.before + t * states;
        findEmitted(&c, &s, scores + t * stride, s.divisors[t], states);
        for (Index i = 0; i < states; i++)
            s.shares[i] = c.scale * floatExp(before[i] + s.after[i] - likelihood + (c.ofLogits ? s.emitted[i] : 0));
        for (Index i = 0; i < states; i++)
            descent[t * stride + s.symbols[i]] += s.shares[i];
        advance(&s, s.after, s.after, states, -1);
    }
}

EXPORT Index alignLabels(const Ctc *c, char *workspace)
{
    Arena one = {0};
    takeScratch(c, &one);
    const double cycles = (double)c->steps * c->samples * (c->classes + 60 * c->width);
    const Index threads = lesser(c->samples, usefulThreads(cycles, c->threads));
    if (workspace)
        parallelFor(alignSample, &(Plan){*c, one.used, workspace}, c->samples, threads);
    return threads * one.used;
}
