"""Drawn windows, slices and options agree with ONNX Runtime."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from puzzle import modules as m
from puzzle.errors import ModuleError
from tests.helpers import chain, generators, normal
from tests.onnx.runtime import assertAgrees, assertExports, exported, shaken, withBatch

ranks, flags, small = st.integers(1, 3), st.booleans(), st.integers(1, 3)
bounds = st.none() | st.integers(-9, 9)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -3]))


def each(data, rank, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * rank))


def assertExportsIfItFits(net, shape):
    try:
        net.dataShapeFrom(withBatch(shape, 1))
    except ModuleError:
        assume(False)
    assertExports(net, shape, sizes=(1, 3))


@given(st.data(), ranks, small, flags, flags)
def test_convolutions(data, rank, groups, useBias, transposed):
    size, stride, dilation, pad = (each(data, rank, *span) for span in [(1, 3), (1, 3), (1, 3), (0, 3)])
    options = {"groups": groups, "useBias": useBias}
    if transposed:
        options["postpad"] = [data.draw(st.integers(0, max(steps) - 1)) for steps in zip(stride, dilation, strict=True)]
    cls = getattr(m, f"{'Deconv' if transposed else 'Conv'}{rank}D")

    net = cls(2 * groups, groups, size, stride, pad, dilation, **options)
    assertExportsIfItFits(net, (None, 2 * groups, *each(data, rank, 1, 7)))


@given(st.data(), ranks, st.sampled_from([None, True, False]), st.sampled_from([3, 16]))
def test_pools(data, rank, includePad, maps):
    size, stride = each(data, rank, 1, 4), each(data, rank, 1, 3)
    pad = [data.draw(st.integers(0, extent - 1)) for extent in size]
    options = {} if includePad is None else {"includePad": includePad}

    net = getattr(m, f"{'Avg' if options else 'Max'}Pool{rank}D")(size, stride, pad, **options)
    assertExportsIfItFits(net, (None, maps, *each(data, rank, 1, 7)))


@given(st.data())
def test_unpooling(data):
    size = each(data, 2, 1, 3)
    pool = m.MaxPool2D(size, each(data, 2, 1, 3), [data.draw(st.integers(0, extent - 1)) for extent in size])

    assertExports(chain(pool, m.Conv2D(2, 2, 1), m.MaxUnpool2D(pool)), (None, 2, *each(data, 2, 3, 7)))


@given(st.data(), st.integers(1, 6), flags, st.sampled_from([0, 0.6]))
def test_local_norms(data, size, includePad, alpha):
    odd = max(size | 1, 3)
    nets = [m.CrossMapLRN(size, alpha), m.MapLRN(size, alpha), m.LCN(odd, alpha, includePad=includePad)]

    assertExports(data.draw(st.sampled_from([*nets, m.SubtractMean(odd, includePad)])), (None, *each(data, 3, 1, 6)))


@given(st.data(), st.integers(2, 3), st.integers(1, 7), st.sampled_from(m.UpsampleMode))
def test_upsampling(data, rank, scale, mode):
    assertExports(getattr(m, f"Upsample{rank}D")(scale, mode), (None, 2, *each(data, rank, 1, 4)))


@given(st.data(), flags)
def test_warps(data, resizes):
    net = m.SpatialTf((2, *each(data, 2, 1, 5)) if resizes else None)

    assertExports(net, [(None, 2, *each(data, 2, 1, 5)), (None, 2, 3)])


@given(st.lists(slices | st.sampled_from([0, -1, None, ...]), min_size=1, max_size=4))
def test_slices(parts):
    assertExportsIfItFits(m.Slice(parts), (None, 4, 5))


@given(slices)
def test_activations_of_a_flat_slice(part):
    assertExports(m.Activation("sigmoid", slc=part), (None, 3))


@given(st.sampled_from(m.GroupMode), st.sampled_from(m.GroupMode), st.integers(0, 1), flags, flags, small)
def test_grouped_products(inmode, wmode, batchDim, useW, transpW, groups):
    net = m.GroupLinear(groups, 4, 2, useW=useW, inmode=inmode, wmode=wmode, batchDim=batchDim, transpW=transpW)
    axes = (None, 1 if inmode == "one" else groups)

    assertExports(net, (*axes[:: -1 if batchDim else 1], 4))


@given(st.sampled_from(m.RNNMode), st.sampled_from(m.DirectionMode), small, flags, small, small)
def test_recurrent_stacks(mode, direction, layers, getSequences, steps, hsize):
    assertExports(m.RNN(2, hsize, layers, mode, direction, 0.5, getSequences), (steps, None, 2))


@given(small, small, small, small, flags, st.sampled_from([None, "", "T", "1", "HT", "H1"]), generators)
def test_attention(heads, inputs, length, memory, causal, maskAxes, rng):
    net = shaken(m.MultiHeadAttention(2 * heads, heads, causal, masked=maskAxes is not None), rng)
    lengths = [length, memory, memory][:inputs]

    def batch(size):
        data = [normal(rng, size, steps, 2 * heads) for steps in lengths]
        middle = [{"H": heads, "T": length, "1": 1}[axis] for axis in maskAxes or ""]
        return data + [rng.random((size, *middle, lengths[-1])) < 0.6] * net.masked

    assertAgrees(net, exported(net, [np.shape(x) for x in batch(2)]), batch(1), batch(4))
