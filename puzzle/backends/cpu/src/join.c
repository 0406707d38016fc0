/* Joining matrices side by side, and cutting one up again. */
#include "threads.h"

#define TASK_FLOATS (16 * 1024)

/* parts[i]: (rows, widths[i]). whole: (rows, width), the sum of the widths. All are row-major, and none is empty. */
typedef struct {
    Index rows, width, count, splits, threads;
    float *whole, *const *parts;
    const Index *widths;
} Join;

static Index taskRows(const Join *join) { return ceilDiv(TASK_FLOATS, join->width); }

static void copyRows(const void *job, Index task, Index worker)
{
    const Join j = *(const Join *)job;
    for (Index row = task * taskRows(&j), end = lesser(row + taskRows(&j), j.rows); row < end; row++) {
        float *whole = j.whole + row * j.width;
        for (Index i = 0; i < j.count; whole += j.widths[i++]) {
            float *part = j.parts[i] + row * j.widths[i];
            float *to = j.splits ? part : whole, *from = j.splits ? whole : part;
            FOR_VECTORS(at, count, 0, j.widths[i], store(to + at, load(from + at, count), count));
        }
    }
}

/* Copies the parts into the whole; or, if `splits`, the other way. */
EXPORT void joinOrSplit(const Join *join)
{
    Index threads = usefulThreads(join->rows * join->width / 4.0, join->threads);
    parallelFor(copyRows, join, ceilDiv(join->rows, taskRows(join)), threads);
}
