#include "depthwise_row.h"

typedef enum { CONVOLVE, ADD_TO_FILTERS } Pass;

/* The two vectors of a block's maps, for each of the results abreast. */
typedef Vec Results[2][ABREAST];

INLINE Vec loadHalf(const float *from, int half, Index maps)
{
    return maps > half * LANES ? load(from + half * LANES, maps - half * LANES) : (Vec){0};
}

INLINE void takeRun(const Pass pass, Results results, const float *const *pixels, Index map, Index maps, float *taps,
                    Index tapStep, const int length)
{
    UNROLL for (int half = 0; half < 2; half++) {
        Vec x[ABREAST + LONGEST_RUN - 1];
        UNROLL for (int i = 0; i < ABREAST - 1; i++)
            x[i] = loadedOnce(loadHalf(pixels[i] + map, half, maps));
        UNROLL for (int k = 0; k < LONGEST_RUN; k++)
            if (k < length) {
                x[k + ABREAST - 1] = loadedOnce(loadHalf(pixels[k + ABREAST - 1] + map, half, maps));
                Vec tap = loadedOnce(loadHalf(taps + k * tapStep, half, MAPS));
                UNROLL for (int i = 0; i < ABREAST; i++)
                    if (pass == CONVOLVE)
                        results[half][i] += x[k + i] * tap;
                    else
                        tap += x[k + i] * results[half][i];
                if (pass == ADD_TO_FILTERS)
                    store(taps + k * tapStep + half * LANES, tap, LANES);
            }
    }
}

/* The micro-kernel: the results from `first` on, for `maps` maps from `map` on. */
INLINE void takeBlock(const Pass pass, const Row *row, Index first, Index map, Index maps, float *filters)
{
    float *at = row->results + first * row->resultStep + map, *bias = filters + row->bankFloats - MAPS;
    const Index count = row->count - first;
    Results results;
    UNROLL for (int i = 0; i < ABREAST; i++)
        UNROLL for (int half = 0; half < 2; half++)
            if (pass == CONVOLVE)
                results[half][i] = loadHalf(bias, half, MAPS);
            else
                results[half][i] = i < count ? loadHalf(at + i * row->resultStep, half, maps) : (Vec){0};

    for (const Run *run = row->runs; run != row->endOfRuns; run++) {
        const float *const *pixels = row->pixels + first + run->place;
        float *taps = filters + run->tap;
        switch (run->length) {
        case 1: takeRun(pass, results, pixels, map, maps, taps, row->tapStep, 1); break;
        case 2: takeRun(pass, results, pixels, map, maps, taps, row->tapStep, 2); break;
        case 3: takeRun(pass, results, pixels, map, maps, taps, row->tapStep, 3); break;
        case 4: takeRun(pass, results, pixels, map, maps, taps, row->tapStep, 4); break;
        default: takeRun(pass, results, pixels, map, maps, taps, row->tapStep, LONGEST_RUN);
        }
    }

    if (pass == ADD_TO_FILTERS && row->sumsBias)
        UNROLL for (int half = 0; half < 2; half++) {
            Vec sum = loadHalf(bias, half, MAPS);
            UNROLL for (int i = 0; i < ABREAST; i++)
                sum += results[half][i];
            store(bias + half * LANES, sum, LANES);
        }
    if (pass == CONVOLVE && row->relu)
        UNROLL for (int i = 0; i < ABREAST; i++)
            results[0][i] = rectify(results[0][i]), results[1][i] = rectify(results[1][i]);
    UNROLL for (int i = 0; i < ABREAST; i++)
        UNROLL for (int half = 0; half < 2; half++)
            if (pass == CONVOLVE && i < count && half * LANES < maps)
                store(at + i * row->resultStep + half * LANES, results[half][i], maps - half * LANES);
}

/* Returns where it has come to. */
INLINE const float *fetchBlocks(const float *from, Index blocks)
{
    for (; blocks; blocks--, from = shifted(from, ABREAST * MAPS))
        UNROLL for (int at = 0; at < ABREAST * MAPS; at += LINE_FLOATS)
            prefetchL2(from, at);
    return from;
}

INLINE void takeRow(const Pass pass, Row row)
{
    for (Index first = 0; first < row.count; first += ABREAST) {
        float *filters = row.filters;
        for (Index map = row.firstMap; map < row.endMap; map += MAPS, filters += row.bankFloats) {
            row.comingPixels = fetchBlocks(row.comingPixels, row.pixelPace);
            row.comingResults = fetchBlocks(row.comingResults, 1);
            if (map + MAPS <= row.endMap)
                takeBlock(pass, &row, first, map, MAPS, filters);
            else
                takeBlock(pass, &row, first, map, row.endMap - map, filters);
        }
    }
}

void convolveRow(const Row *row) { takeRow(CONVOLVE, *row); }
void addToFilters(const Row *row) { takeRow(ADD_TO_FILTERS, *row); }
