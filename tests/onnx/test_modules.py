"""Every module either agrees with ONNX Runtime or is known to be refused."""

import inspect

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.errors import ExportError
from tests.helpers import chain, normal, side
from tests.modules.cases import CASES, draw
from tests.onnx.runtime import (
    assertAgrees,
    assertExports,
    dimensions,
    exported,
    exportedFor,
    onnx,
    operators,
    resampled,
    shaken,
)

REFUSED = {"Glue"}


def test_every_public_module_is_among_the_cases():
    classes = {name: cls for name in m.__all__ if inspect.isclass(cls := getattr(m, name))}
    layers = {name for name, cls in classes.items() if issubclass(cls, m.Module)} - {"Module"}

    built = {type(module).__name__ for case in CASES.values() for _, module in case.build()._walk()}
    assert layers <= built


@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED))
def test_a_module_agrees_at_the_exported_batch_size_and_at_others(name, rng):
    case = CASES[name]
    net, data = shaken(case.build(), rng), draw(case.data, rng)
    model = exportedFor(net, data)

    assert {dimensions(value).index("batch") for value in model.graph.input} == {case.batchAxis}
    assertAgrees(net, model, data, *(resampled(data, size, case.batchAxis, rng) for size in (1, 9)))


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_refused_module_is_named(name, rng):
    with pytest.raises(ExportError, match=name):
        exportedFor(CASES[name].build(), draw(CASES[name].data, rng))


@pytest.mark.parametrize("pool", [m.MaxPool2D, m.AvgPool2D, lambda: m.AvgPool2D(3, 1, 1, includePad=False)])
@pytest.mark.parametrize("margin", [1, 3])
def test_zero_padding_is_not_mistaken_for_that_of_the_pool_after_it(pool, margin):
    assertExports(chain(m.MulAddConst(1, -5), m.Pad2D(margin), pool()), (None, 2, 4, 5))


def test_unpooling_picks_the_same_of_equal_maxima():
    pool = m.MaxPool2D(3, 2, 1)
    flat = m.Activation("clip", args=(0, 0.1))

    assertExports(chain(flat, pool, m.Conv2D(2, 2, 1), m.MaxUnpool2D(pool)), (None, 2, 6, 7))


@pytest.mark.parametrize("includePad", [True, False])
def test_local_contrast_keeps_its_digits_beside_a_large_offset(includePad):
    assertExports(chain(m.MulAddConst(1, 200), m.LCN(3, alpha=1, includePad=includePad)), (None, 2, 6, 7))


@pytest.mark.parametrize(
    ("kind", "args"), [("leakyRelu", [0.3]), ("elu", [2]), ("clip", [-0.5, np.inf]), ("softPlus", [])]
)
def test_activations_keep_their_arguments_and_do_not_overflow(kind, args):
    assertExports(chain(m.MulAddConst(60), m.Activation(kind, args=args)), (None, 20))


def test_a_position_that_sees_nothing_gives_the_bias(rng):
    net = shaken(m.MultiHeadAttention(4, 2, causal=True, masked=True), rng)
    data = [normal(rng, 2, 3, 4), np.array([[0, 0, 0], [0, 1, 1]], bool)]

    assertAgrees(net, exportedFor(net, data), data)


def test_a_mask_that_layers_compute_is_thresholded():
    mask = chain(m.MulAddConst(3), m.Activation("sigmoid"))

    assertExports(chain(side(m.Identity(), mask), m.MultiHeadAttention(4, 2, masked=True)), [(None, 3, 4), (None, 3)])


def test_resnet_50_is_made_of_operators_that_runtimes_fuse(rng):
    whole = puzzle.models.loadResNet(None, 50)
    net = chain(*whole.graph[:6], m.GlobalAvgPool(), m.Linear(256, 10))
    model = exported(net, (1, 3, 32, 32))

    plain = {"Conv", "BatchNormalization", "Relu", "Add", "MaxPool", "GlobalAveragePool", "Flatten", "Gemm"}
    assert set(operators(model)) == plain
    assert (model.ir_version, [(x.domain, x.version) for x in model.opset_import]) == (8, [("", 17)])
    assertAgrees(net, model, normal(rng, 3, 3, 32, 32))


def test_tied_variables_are_stored_once(rng):
    table, first, second = m.Embedder(50, 4, 6), m.RNN(6, 6, getSequences=True), m.RNN(6, 6)
    head = m.Linear(6, 50, transpose=True)
    head.setVar("W", table.getVar("W"))
    second.setVar("W", first.getVar("W"))
    net = shaken(chain(table, m.SwapAxes(0, 1), first, second, head), rng)
    model = exported(net, (2, 4))

    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    assert sum(array.size for array in arrays if array.size > 1) == net.numOfParams()
    assertAgrees(net, model, rng.integers(-1, 50, (3, 4)))


def test_a_variable_is_stored_once_though_two_operators_want_other_shapes():
    slopes, layer = m.PRelu(3), m.Linear(3, 3)
    layer.setVar("b", slopes.getVar("slopes"))
    model = assertExports(chain(slopes, layer), (None, 3, 3))

    assert sum(tensor.data_type == onnx.TensorProto.FLOAT for tensor in model.graph.initializer) == 2
