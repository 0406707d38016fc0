#pragma once

#include "common.h"

/* to[j * toRow + i] = from[i * fromRow + j] for i < rows, j < columns. Runs on the calling thread. */
void transposeBlock(float *restrict to, Index toRow, const float *restrict from, Index fromRow, Index rows,
                    Index columns);

/* The same, where row i begins at from + fromRows[i]. */
void transposeListed(float *restrict to, Index toRow, const float *restrict from, const Index *fromRows, Index rows,
                     Index columns);

/* As transposeBlock, but it blends into `to` by `scale` and `momentum`. */
void blendTransposed(float *to, Index toRow, const float *from, Index fromRow, Index rows, Index columns, float scale,
                     float momentum);
