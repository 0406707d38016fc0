/* A matrix product that skips the zeros of one operand. A ReLU leaves half of its outputs zero, or more, and as many of
 * the gradients that it passes back. */
#pragma once

#include "product.h"

/* Where the elements lie along one side of a matrix: at table[i], or else at i / PANEL * panel + i % PANEL * step. */
typedef struct {
    const Index *table;
    Index step, panel;
} Side;

INLINE Side evenSide(Index step) { return (Side){NULL, step, PANEL * step}; }

/* A's lines are its rows, and B's its columns. */
typedef struct {
    const float *data;
    Side lines, depth;
    Index count; /* Of lines. */
} Operand;

/* C = alpha A B, with the options of a Product. The columns of C adjoin within a panel. */
typedef struct {
    Operand a, b;
    Index depth;
    float *c;
    Side cRows, cColumns;
    const float *bias;
    float alpha;
    bool accumulate, relu;
} Skipping;

typedef enum { SKIP_NOTHING, SKIP_IN_A, SKIP_IN_B } Skipped;

/* For a product that is shared out in blocks of that size. It reads a sample of the values, and always the same one, so
 * that runs repeat. */
Skipped worthSkipping(const Skipping *product, Index taskRows, Index taskColumns);

/* Runs on the calling thread. `room` has SKIPPING_FLOATS. */
void multiplySkipping(const Skipping *product, Skipped skipped, float *room);
