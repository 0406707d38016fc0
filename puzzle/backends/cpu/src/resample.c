/* Resampling of channels-last volumes by a sparse matrix for each axis. Its adjoint is the same, with their transposes.
 *
 * Each output row first blends whole input rows, for its depth and height, and then pixels of that one row in cache. */
#include "threads.h"

#define PARTS_PER_THREAD 8

/* Output i is the sum of weights[k] * input[sources[k]], for k from starts[i] up to starts[i + 1]. It may be empty. */
typedef struct {
    Index inputs, outputs;
    const Index *starts, *sources;
    const float *weights;
} Axis;

/* x: (samples, inputs of the three axes, maps). y: (samples, their outputs, maps). */
typedef struct {
    Index samples, maps, threads;
    const float *x;
    float *y;
    const Axis *axes;
} Resampling;

typedef struct {
    Resampling call;
    float *rows; /* One for each thread. */
} Job;

/* The input row that output row (d, h) reads: one of the sample's own, or else a blend of them in `room`. */
static const float *blendRows(const Axis *axes, const float *sample, Index d, Index h, Index floats, float *room)
{
    const Axis depth = axes[0], height = axes[1];
    Index terms = (depth.starts[d + 1] - depth.starts[d]) * (height.starts[h + 1] - height.starts[h]), done = 0;
    for (Index i = depth.starts[d]; i < depth.starts[d + 1]; i++)
        for (Index j = height.starts[h]; j < height.starts[h + 1]; j++, done++) {
            const float *row = sample + (depth.sources[i] * height.inputs + height.sources[j]) * floats;
            float weight = depth.weights[i] * height.weights[j];
            if (terms == 1 && weight == 1.0f)
                return row;
            FOR_VECTORS(at, count, 0, floats, {
                Vec term = weight * load(row + at, count);
                store(room + at, done ? load(room + at, count) + term : term, count);
            });
        }
    return terms ? room : memset(room, 0, floats * sizeof(float));
}

static void blendPixels(const Axis width, const float *row, Index maps, float *out)
{
    for (Index w = 0; w < width.outputs; w++, out += maps) {
        Index first = width.starts[w], end = width.starts[w + 1];
        FOR_VECTORS(map, count, 0, maps, {
            Vec sum = splat(first < end ? -0.0f : 0.0f); /* Adding to -0 keeps the sign of a zero that is copied. */
            for (Index k = first; k < end; k++)
                sum += width.weights[k] * load(row + width.sources[k] * maps + map, count);
            store(out + map, sum, count);
        });
    }
}

static void resamplePart(const void *shared, Index part, Index worker)
{
    const Job *job = shared;
    const Resampling r = job->call;
    const Axis depth = r.axes[0], height = r.axes[1], width = r.axes[2];
    Index perSample = depth.outputs * height.outputs, rows = r.samples * perSample, floats = width.inputs * r.maps;
    Index parts = PARTS_PER_THREAD * r.threads;
    float *room = job->rows + worker * apart(floats);
    for (Index i = partStart(rows, part, parts); i < partStart(rows, part + 1, parts); i++) {
        const float *sample = r.x + i / perSample * depth.inputs * height.inputs * floats;
        const float *row = blendRows(r.axes, sample, i % perSample / height.outputs, i % height.outputs, floats, room);
        blendPixels(width, row, r.maps, r.y + i * width.outputs * r.maps);
    }
}

EXPORT Index resample(const Resampling *call, void *workspace)
{
    Job job = {*call};
    double cells = (double)call->samples * call->maps;
    for (int axis = 0; axis < 3; axis++)
        cells *= greater(call->axes[axis].inputs, call->axes[axis].outputs);
    job.call.threads = usefulThreads(cells / 2, call->threads);

    Arena arena = {workspace};
    job.rows = takeFloats(&arena, call->threads * apart(call->axes[2].inputs * call->maps));
    if (workspace)
        parallelFor(resamplePart, &job, PARTS_PER_THREAD * job.call.threads, job.call.threads);
    return arena.used;
}
