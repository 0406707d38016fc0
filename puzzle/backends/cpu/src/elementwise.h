/* The two forms in which an elementwise formula reaches C. */
#pragma once

#include "common.h"

/* Generated from a formula. `arrays` has its inputs, then its outputs; it runs over elements [begin, end). */
typedef void (*Loop)(void *const *arrays, const double *scalars, Index begin, Index end);

/* Written by interpreter.py: a compiled loop, instructions to interpret, or instructions that feed a loop. */
typedef struct Program Program;

/* Takes what a Loop does. */
void runProgram(const Program *program, void *const *arrays, const double *scalars, Index begin, Index end);
