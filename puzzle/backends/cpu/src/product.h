/* The one matrix product under Linear and every convolution. */
#pragma once

#include "common.h"

/* The micro-kernel keeps STRIP x PANEL_VECTORS sums in registers: 24 of 32, or 12 of 16. */
#define STRIP 6
#if LANES == 16 || defined(__aarch64__) || defined(THIRTY_TWO_REGISTERS) /* The last is for tests. */
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2
#endif
#define PANEL (PANEL_VECTORS * LANES)

/* Block sizes. A strip of A stays in the first-level cache, a block of B in the second. */
#define DEPTH_BLOCK (LANES == 16 ? 1024 : 256)
#define B_BLOCK_FLOATS (LANES == 16 ? 96 * 1024 : 64 * 1024)
#define PAIRED_DEPTH 256 /* The same two in bfloat16, whose block of B lies on the stack, in 96 kB. */
#define PAIRED_BLOCK_FLOATS (48 * 1024)

/* Where zeros are skipped, a tile of the dense operand stays in the first-level cache, and a block of C in the second. */
#define TILE_VECTORS 13
#define TILE_DEPTH (LANES == 16 ? 32 : 64)
#define SKIPPING_LINES 256
#define SKIPPING_COLUMNS 512
#define SKIPPING_FLOATS (TILE_DEPTH * TILE_VECTORS * LANES + SKIPPING_LINES * (TILE_DEPTH + SKIPPING_COLUMNS + LINE_FLOATS))

/* C = A B, or C += A B. A is (rows, depth), B is (depth, columns), and
 *
 *   A[i, k] = a[aRows[i] + aDepth[k]]
 *   B[k, j] = b[j / PANEL * bPanel + k * bRow + j % PANEL]
 *   C[i, j] = c[j / PANEL * cPanel + cRows[i] + j % PANEL]
 *
 * The offset tables let A be a transpose or the windows of an image, with no copy. Rows of B must be
 * readable up to a whole vector. Rows of C may overlap when accumulating. depth > 0.
 * `bias`, unless it is NULL, is added to each row; `relu` then rectifies C.
 * With `bfloat16`, A and B are rounded to it as they are read; the sums stay floats. `aDepth` must then rise.
 * With `room`, which has SKIPPING_FLOATS and is not for bfloat16, an operand's zeros are skipped if there are many.
 * `bNext` is a hint: how far from this B lies the one of the caller's next product, or 0. */
typedef struct {
    Index rows, columns, depth;
    const float *a;
    const Index *aRows, *aDepth;
    const float *b;
    Index bRow, bPanel, bNext;
    float *c;
    const Index *cRows;
    Index cPanel;
    const float *bias;
    bool accumulate, relu, bfloat16;
    float *room;
    Index pace, aPace; /* multiply()'s own. */
} Product;

/* Runs on the calling thread. */
void multiply(const Product *product);

/* Work of fewer multiply-adds would lose by skipping zeros, and so needs no room for that. */
INLINE bool maySkip(double multiplyAdds, bool bfloat16) { return multiplyAdds >= (1 << 19) && !bfloat16; }
INLINE float *roomOf(float *rooms, Index worker) { return rooms ? rooms + worker * apart(SKIPPING_FLOATS) : NULL; }

/* The row length of a matrix stored as panels: narrow matrices are not padded to a whole one. */
INLINE Index panelWidth(Index columns) { return lesser(PANEL, roundUp(columns, LANES)); }

/* B as multiply() reads it fastest. */
typedef struct {
    float *data;
    Index width, panelFloats;
} Panels;

INLINE Panels takePanels(Arena *arena, Index depth, Index columns, Index sets)
{
    Panels panels = {.width = panelWidth(columns), .panelFloats = staggered(depth * panelWidth(columns))};
    panels.data = takeFloats(arena, sets * ceilDiv(columns, PANEL) * panels.panelFloats);
    return panels;
}

/* b is (depth, columns), or if `transposed` its transpose, with rows `bRow` apart. Ragged vectors get zeros. */
void packPanels(Panels panels, const float *b, Index bRow, bool transposed, Index depth, Index columns);

/* The table 0, step, 2 * step, ... */
INLINE Index *takeMultiples(Arena *arena, Index count, Index step)
{
    Index *table = takeIndices(arena, count);
    for (Index i = 0; table && i < count; i++)
        table[i] = i * step;
    return table;
}
