#pragma once

#include "common.h"

/* c = alpha * a b + beta * c + bias, then ReLU if asked.
 *
 * a: (rows, depth), b: (depth, columns), each row-major or, if flagged, stored as its transpose.
 * c: (rows, columns), row-major, overlapping neither. bias: (columns,) or NULL. No size is zero.
 * a, b and c each hold `matrices` of them, one after another. With `bfloat16`, a and b are rounded to it. */
typedef struct {
    Index matrices, rows, columns, depth, aTransposed, bTransposed, relu, bfloat16, threads;
    const float *a, *b, *bias;
    float *c;
    float alpha, beta;
} Matmul;

EXPORT Index matmul(const Matmul *m, char *workspace);
