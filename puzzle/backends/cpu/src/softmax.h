#pragma once

#include "common.h"

/* y = softmax(x) over one row. y may be x. */
void softmaxOfRow(const float *x, float *y, Index length);

/* dx = gain * y * (dy - sum(y * dy)). dx may be dy. */
void softmaxGradientOfRow(const float *y, const float *dy, float *dx, Index length, float gain);
