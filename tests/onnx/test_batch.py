"""The batch stays dynamic wherever a net moves it, and inputs and outputs keep their order."""

import numpy as np
import pytest

from puzzle import modules as m
from puzzle.containers import Graph, Sequential
from puzzle.errors import ExportError
from tests.helpers import chain, normal, side
from tests.onnx.runtime import assertAgrees, assertExports, dimensions, exported, onnx, operators, started

MOVERS = {
    "before an RNN": lambda: [m.SwapAxes(0, 1), m.RNN(6, 3, 2, "lstm", "bi"), m.Concat(1)],
    "into time": lambda: [m.RNN(6, 3, mode="gru", direction="bi", getSequences=True)],
    "folded and unfolded": lambda: [m.Reshape((-1, 6), False), m.Linear(6, 2), m.Reshape((-1, 4, 2), False)],
    "into a flattened axis": lambda: [m.MoveAxis(0, 2), m.Flatten(), m.SoftMax()],
    "split and joined": lambda: [m.Split(1, (2, 2)), m.Concat(0), m.Tile(0, 3), m.Flatten()],
    "into positions": lambda: [m.Transpose((1, 2, 0)), m.Conv1D(6, 4, 3, pad=1), m.GroupNorm(2, 4), m.GlobalAvgPool()],
    "into a sequence": lambda: [m.SwapAxes(0, 1), m.MultiHeadAttention(6, 2, causal=True)],
    "into maps": lambda: [m.Slice()[None], m.SwapAxes(1, 3), m.LCN(3), m.Upsample2D(), m.Pad2D(1)],
    "into groups": lambda: [m.SwapAxes(0, 1), m.GroupLinear(None, 6, 2, wmode="one")],
    "summed away": lambda: [m.Sum(0, useWeights=False)],
    "cut short": lambda: [m.Slice()[:4], m.Flatten()],
    "reversed": lambda: [m.Slice()[::-2]],
}
FIXERS = {
    "Reshape": lambda: m.Reshape((4, 12)),
    "Split": lambda: m.Split(0, (1, 3)),
    "RNN": lambda: m.RNN(3, 2, hintBatchSize=4),
    "KMaxPool": lambda: m.KMaxPool(2, 0),
}


@pytest.mark.parametrize("name", MOVERS)
def test_the_batch_survives_being_moved(name):
    assertExports(chain(*MOVERS[name]()), (None, 4, 6), sizes=(1, 4, 6, 7))


@pytest.mark.parametrize("name", FIXERS)
def test_a_net_that_fixes_the_batch_exports_only_when_asked_to(name, rng):
    net, data = chain(m.Gelu(), FIXERS[name]()), normal(rng, 4, 4, 3)
    with pytest.raises(ExportError, match=rf"{name} at '1'.*'batch' to certain sizes.*fixedBatch=True"):
        exported(net, data.shape)

    model = exported(net, data.shape, fixedBatch=True)
    assert dimensions(model.graph.input[0]) == [4, 4, 3]
    assertAgrees(net, model, data)


def test_a_marked_batch_that_no_probe_fits_still_points_to_a_fixed_one():
    with pytest.raises(ExportError, match=r"with batch=1: expected .*\(32, 3\).*fixedBatch=True"):
        exported(m.Reshape((32, 3)), (None, 3))


def test_a_grid_follows_the_batch():
    assertExports(chain(side(m.SwapAxes(0, 3), m.Identity()), m.SpatialTf()), [(None, 1, 4, 2), (2, 2, 3)])


@pytest.mark.parametrize(
    ("front", "shape", "wanted"),
    [
        (lambda: m.Embedder(9, None, 3), (5, 5), [5, "batch"]),
        (lambda: m.Linear(2, 3), (5, 1, 2), [5, "batch", 2]),
        (lambda: m.SwapAxes(0, 1), (5, 5, 3), ["batch", 5, 3]),
        (m.Identity, (None, 5, 3), ["batch", 5, 3]),
    ],
)
def test_the_batch_of_time_major_data_is_its_second_axis_unless_marked(front, shape, wanted):
    assert dimensions(exported(chain(front(), m.RNN(3, 2)), shape).graph.input[0]) == wanted


def test_a_mask_for_all_samples_stays_one(rng):
    net = m.MultiHeadAttention(4, 2, masked=True)
    model = exported(net, [(2, 3, 4), (1, 3, 3)])

    assert [dimensions(value) for value in model.graph.input] == [["batch", 3, 4], [1, 3, 3]]
    assertAgrees(net, model, [normal(rng, 5, 3, 4), np.eye(3, dtype=bool)[None]])


def test_unequal_batches_must_be_marked():
    with pytest.raises(ExportError, match="differ in their batch size; write None"):
        exported(m.Concat(0), [(2, 5), (3, 5)])
    assertExports(m.Concat(0), [(None, 5), (3, 5)])


def test_nested_inputs_and_outputs_are_numbered_depth_first():
    net = side(side(chain(m.Linear(2, 3), m.Replicate(2)), Sequential()), m.Tile(0, 2))
    model = assertExports(net, [[(None, 2), (None, 4)], (None, 5)])

    assert [value.name for value in model.graph.input] == ["input0", "input1", "input2"]
    assert {value.name: dimensions(value) for value in model.graph.output} == {
        "output0": ["batch", 3],
        "output1": ["batch", 3],
        "output2": ["batch", 4],
        "output3": ["output3_axis0", 5],
    }


@pytest.mark.parametrize("nodesOnly", [False, True])
def test_a_graph_follows_slots_and_drops_what_no_output_needs(nodesOnly):
    parts = m.Split(1, (2, 3, 2)).node()
    m.Linear(3, 3).node(m.Select(0).node((parts, 1)))
    model = assertExports(Graph(parts, m.Mul().node((parts, [-1, 0])), nodesOnly=nodesOnly), (None, 7))

    assert operators(model) == ["Split", "Mul"]


def test_an_input_that_is_indices_and_a_mask_is_int64(rng):
    net = chain(m.Replicate(3), side(m.Embedder(2, 3, 4), m.Identity(), m.Gelu()), m.ToList())
    parts = net.node()
    graph = Graph(parts, [m.MultiHeadAttention(4, 2, masked=True).node((parts, [0, 1])), m.Add().node((parts, 2))])
    model = exported(graph, (2, 3))

    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT64
    assertAgrees(graph, model, rng.integers(0, 2, (5, 3)))


def test_indices_are_int64_and_masks_bool():
    net = chain(side(m.Embedder(9, 3, 4), m.Identity()), m.MultiHeadAttention(4, 2, masked=True))

    assert [x.type for x in started(exported(net, [(2, 3), (2, 3)])).get_inputs()] == ["tensor(int64)", "tensor(bool)"]
