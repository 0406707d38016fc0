/* One row of a convolution with one map to a group. A product would fill one lane, so vectors lie across the maps. */
#pragma once

#include "common.h"

#define ABREAST 4 /* The results that are taken at once. */
#define MAPS (2 * LANES)
#define LONGEST_RUN 5

/* Taps of which each reads, for one result, the pixel that the tap before it reads for the next result. So they share
 * their loads. The first reads pixels[place + i] for result i, and lies at `tap` in a block's filters. */
typedef struct {
    Index place, tap, length;
} Run;

/* `count` results, `resultStep` apart, for the maps [firstMap, endMap). `pixels` is readable as if the count were a
 * multiple of ABREAST. The filters have `bankFloats` for each block of MAPS, which end with the bias.
 *
 * The hardware cannot foresee this order of reading. So it fetches as many floats as the results have from
 * `comingResults`, and `pixelPace` times as many from `comingPixels`. */
typedef struct {
    const float *const *pixels;
    const Run *runs, *endOfRuns;
    float *results, *filters;
    const float *comingPixels, *comingResults;
    Index count, resultStep, tapStep, firstMap, endMap, bankFloats, pixelPace;
    bool relu, sumsBias;
} Row;

/* results = bias + the sum of taps * pixels. */
void convolveRow(const Row *row);

/* The adjoint for the filters: taps += the sum of results * pixels. */
void addToFilters(const Row *row);
