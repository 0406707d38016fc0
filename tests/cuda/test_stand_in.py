"""The stand-in catches what it is there to catch."""

import cupy
import numpy as np
import pytest

SUM = """extern "C" __global__ void sum(float *out, int past)
{
    __shared__ float terms[64];
    terms[threadIdx.x] = out[threadIdx.x];
    BARRIER
    float total = 0;
    for (int i = 0; i < 64; i++)
        total += terms[i];
    out[threadIdx.x + past] = total + __shfl_xor_sync(0xffffffffu, 0.0f, 1);
}"""


def onGpu(values):
    return cupy.asarray(np.float32(values), order="C")


def summed(barrier="__syncthreads();", grid=(1,), block=(64,), past=None, start=1):
    out = onGpu(np.full(64, start))
    cupy.RawKernel(SUM.replace("BARRIER", barrier), "sum")(grid, block, (out, np.int32(0) if past is None else past))
    return out.get().tolist()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x + np.ones(2), "host array"),
        (lambda x: x.__setitem__(..., np.ones(2)), "host array"),
        (lambda x: np.concatenate([x, np.ones(2)]), "host array"),
        (lambda x: np.asarray(x), "no implicit conversion"),
        (lambda x: x.take([0], mode="clip"), "unexpected keyword argument 'mode'"),
        (lambda x: np.stack([x], like=x), "like"),
        (lambda x: np.unique(x), "not known to work"),
        (lambda x: np.add.reduceat(x, x), "reduceat"),
        (lambda x: (y := onGpu([1, 2, 3])).__setitem__(slice(1, None), y[:-1]), "miss this overlap"),
        (lambda x: np.negative(cupy.from_dlpack(x[::-1]), out=x), "miss this overlap"),
        (lambda x: x.flags.writeable, "writeable"),
        (lambda x: cupy.cudnn, "no attribute 'cudnn'"),
        (lambda x: summed(past=0), "would guess the type"),
        (lambda x: summed(past=np.int64(0)), "arguments and signature differ"),
        (lambda x: summed(past=np.float32(0)), "arguments and signature differ"),
        (lambda x: summed(grid=(0,)), r"\(0, 1, 1\)"),
        (lambda x: summed(grid=(1, 65536)), "65536"),
        (lambda x: summed(block=(2048,)), "2048"),
        (lambda x: summed(past=np.int32(1)), "wrote out of bounds"),
        (lambda x: summed("if (threadIdx.x < 32) __syncthreads();"), "not every thread reached a barrier"),
        (lambda x: summed("undefined;"), "undefined"),
    ],
)
def test_it_refuses(misuse, message):
    with pytest.raises((AssertionError, AttributeError, TypeError), match=message):
        misuse(onGpu([1, 2]))


def test_a_missing_barrier_shows_in_either_order():
    assert [summed(start=start) for start in (1, 2)] == [[64] * 64, [128] * 64]
    assert all(summed("", start=start) != [64 * start] * 64 for start in (3, 4))


def test_waits_are_counted(events):
    x = onGpu([1, 2])
    np.where(x > 1, x, 0).sum()
    assert events["wait"] == 0

    float(x[0]), bool(x[1]), x[x > 1], x.get()
    assert events["wait"] == 4


def captured(work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def test_captured_work_runs_only_at_each_launch_and_with_the_numbers_that_it_had():
    x, step = onGpu([1, 2]), [1]
    graph = captured(lambda: np.add(x, step[0], out=x))
    assert x.get().tolist() == [1, 2]

    step[0] = 10
    graph.launch(), graph.launch()
    assert x.get().tolist() == [3, 4]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.get(), "transfers are disallowed"),
        (lambda x: onGpu([1]), "transfers are disallowed"),
        (lambda x: x[x > 1], "StreamCaptureInvalidated"),
        (lambda x: cupy.cuda.Device().synchronize(), "StreamCaptureInvalidated"),
        (lambda x: x @ x, "cuBLAS API during stream capture"),
        (lambda x: cupy.cuda.cublas.gemmStridedBatchedEx(*range(23)), "cuBLAS API during stream capture"),
    ],
)
def test_capture_refuses(misuse, message):
    x = onGpu([1, 2])
    with pytest.raises(RuntimeError, match=message):
        captured(lambda: misuse(x))


def test_a_graph_holds_no_memory():
    x = onGpu([1, 2])
    graph = captured(lambda: np.add(x, x * 2, out=x))
    with pytest.raises(AssertionError, match="has been freed"):
        graph.launch()


def test_a_pool_reuses_a_block_that_a_graph_writes_to():
    x, pool = onGpu([1, 2]), cupy.cuda.MemoryPool(cupy.get_default_memory_pool().malloc)
    with cupy.cuda.using_allocator(pool.malloc):
        graph = captured(lambda: x * 2)
        later = onGpu([0, 0])
    graph.launch()

    assert later.get().tolist() == [2, 4]
