#pragma once

#include "common.h"

/* Generated from a formula. `arrays` has its inputs, then its outputs; it runs over elements [begin, end). */
typedef void (*Loop)(void *const *arrays, const double *scalars, Index begin, Index end);
