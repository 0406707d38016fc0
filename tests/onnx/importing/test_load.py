import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.containers import Parallel, Sequential
from puzzle.cost import MSE, CrossEntropy
from puzzle.errors import CheckpointError, ModuleError
from puzzle.handlers import Trainer
from puzzle.modules.passes import capture
from puzzle.ops.dense import Dense
from puzzle.optimizers import Adam
from puzzle.plan.trace import Trace
from tests.helpers import assertClose, generators
from tests.onnx.importing.files import model, written


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def planOf(net, x):
    trace = Trace(forBackward=net.train)
    result = capture(net, x, trace)  # noqa: F841  What nobody holds is not planned as an output.
    return [step.op for step in trace.plan()]


def kindsIn(net, x):
    return [type(op).__name__ for op in planOf(net, x)]


def runtime(made, x):
    return onnxruntime.InferenceSession(made.SerializeToString()).run(None, {"x": x})[0]


def convNet():
    layers = [m.Conv2D(3, 4, 3), m.Activation("relu"), m.MaxPool2D(2, 2), m.Conv2D(4, 4, 3, pad=1), m.BatchNorm2D(4)]
    layers += [m.Activation("relu"), m.GlobalAvgPool(), m.Linear(4, 6), m.Activation("relu"), m.Linear(6, 3)]
    return Sequential([*layers, m.SoftMax()])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    puzzle.seed(0)
    puzzle.onnx.export(convNet(), ("n", 3, "h", "w"), path := tmp_path_factory.mktemp("onnx") / "net.onnx")
    return path


def attention():
    front = Parallel().append(m.Embedder(10, None, 8)).append(m.Identity())
    return Sequential([front, m.MultiHeadAttention(8, 2, masked=True), m.LayerNorm(8)])


OURS = {
    "conv": (convNet, ("n", 3, "h", "w")),
    "same": (lambda: Sequential([m.Conv2D(3, 2, 2, 2, "same"), m.AvgPool2D(3, 2, "same")]), ("n", 3, "h", "w")),
    "up": (lambda: Sequential([m.Deconv2D(3, 2, 3, 2, 1, postpad=1), m.Upsample2D(2, "linear")]), ("n", 3, "h", "w")),
    "line": (lambda: Sequential([m.Conv1D(3, 4, 3), m.BatchNorm1D(4), m.GroupNorm(2, 4)]), ("n", 3, "w")),
    **{
        mode: (lambda mode=mode: m.RNN(3, 4, 2, mode, "bi", getSequences=True), ("h", "n", 3))
        for mode in ("relu", "lstm", "gru")
    },
    "attention": (attention, [("n", "w"), ("n", "w")]),
}


@pytest.mark.parametrize("name", OURS)
def test_our_own_exports_come_back_and_pass_the_gradient_check(name, rng, tmp_path):
    original, shape = OURS[name][0](), OURS[name][1]
    original.evalMode()
    puzzle.onnx.export(original, shape, tmp_path / "net.onnx")
    if name == "attention":
        x = [ids := rng.integers(-1, 10, (2, 5)), ids >= 0]
    else:
        x = floats(rng, *({"n": 2, "h": 9, "w": 8}.get(size, size) for size in shape))

    net = puzzle.onnx.load(tmp_path / "net.onnx")

    assertClose(y := net(x).get(), original(x).get(), 1e-4)
    assert (report := puzzle.gradientCheck(net, x, y + floats(rng, *y.shape), MSE())), report


@pytest.mark.parametrize("mode", ["trainMode", "evalMode"])
def test_it_gets_the_plan_of_the_net_that_it_came_from(classifier, mode, rng):
    nets, x = [puzzle.onnx.load(classifier), convNet()], floats(rng, 2, 3, 10, 10)
    for net in nets:
        getattr(net, mode)()

    loaded, original = ([op for op in planOf(net, x) if type(op).__name__ != "Expression"] for net in nets)

    def fusions(plan):
        return [(type(op), *(getattr(op, field, None) for field in ("relu", "pool", "clamp"))) for op in plan]

    assert fusions(loaded) == fusions(original)


SPELT_OUT = """(float[n, t, 4] x) => (float[n, t, 4] y) {
    a = MatMul(x, w)  h = Add(b, a)
    mean = ReduceMean<axes = [-1]>(h)  d = Sub(h, mean)  q = Pow(d, two)  v = ReduceMean<axes = [-1]>(q)
    e = Add(v, eps)  s = Sqrt(e)  z = Div(d, s)  g = Mul(z, gain)  n = Add(g, shift)
    u = Div(n, root)  r = Erf(u)  p = Add(r, one)  k = Mul(n, p)  y = Mul(k, half)
}"""


def test_layers_that_an_exporter_spelt_out_run_as_single_ops(rng, tmp_path):
    arrays = {"w": floats(rng, 4, 4), **{name: floats(rng, 4) for name in ("b", "gain", "shift")}}
    made = model(SPELT_OUT, 11, **arrays, two=2.0, eps=1e-3, root=2**0.5, one=1.0, half=0.5)
    net, x = puzzle.onnx.load(written(made, tmp_path)), floats(rng, 2, 3, 4)

    assert kindsIn(net, x) == ["Dense", "Standardize", "Activate"]
    assert net.variableNames.keys() == arrays.keys()
    assertClose(net(x).get(), runtime(made, x), 1e-5)


def test_a_near_miss_of_a_pattern_keeps_its_own_meaning(rng, tmp_path):
    arrays = {"w": floats(rng, 4, 4), **{name: floats(rng, 4) for name in ("b", "gain", "shift")}}
    made = model(SPELT_OUT.replace("[-1]>(q)", "[1]>(q)"), 11, **arrays, two=2.0, eps=1e-3, root=1.5, one=1.0, half=0.5)
    net, x = puzzle.onnx.load(written(made, tmp_path)), floats(rng, 2, 3, 4)

    assertClose(net(x).get(), runtime(made, x), 1e-5)
    assert puzzle.gradientCheck(net, x, x, MSE())


def test_scalars_masks_statistics_and_frequencies_do_not_learn(load, rng):
    text = """(float[n, 3, 3] x) => (float[n, 3, 3] y) {
        a = Sub(x, mean)  b = Div(a, std)  c = Mul(b, scale)  d = Add(c, blocked)  e = Mul(d, allowed)
        angles = Mul(x, rates)  waves = Sin(angles)  f = Add(e, waves)  flipped = Transpose(places)
        g = Add(f, flipped)  y = Mul(g, gain)
    }"""
    vectors = {name: floats(rng, 3) for name in ("mean", "std", "rates", "gain")}
    net = load(text, **vectors, scale=[0.3], blocked=-1e9 * np.tri(3), allowed=np.tri(3), places=floats(rng, 3, 3))

    assert net.variableNames.keys() == {"places", "gain"}


def test_a_matrix_stays_tied_but_equal_biases_part(load, rng):
    text = "(float[n, 3] x) => (float[n, 3] y) { h = Gemm(x, w, b)  v = Identity(w)  y = Gemm(h, v, b) }"

    assert load(text, w=floats(rng, 3, 3), b=np.zeros(3)).numOfParams() == 9 + 3 + 3


def test_weights_may_have_any_name(rng, tmp_path):
    made = model("(float[n, 3] x) => (float[n, 3] y) { a = Mul(x, p)  b = Add(a, q)  y = Mul(b, r) }")
    for node, name in zip(made.graph.node, ("forward", "a.b/c", "a_b_c"), strict=True):
        made.graph.initializer.extend(model("() => () {}", **{name: floats(rng, 3)}).graph.initializer)
        node.input[1] = name
    net, x = puzzle.onnx.load(written(made, tmp_path)), floats(rng, 2, 3)

    assert len(net.vars) == 3
    assertClose(puzzle.load(net.save())(x).get(), runtime(made, x), 1e-6)


def test_dropout_and_batch_norm_follow_the_mode(load, rng):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        h = BatchNormalization<momentum = 0.75>(x, one, zero, zero, one)  y = Dropout(h, ratio)
    }"""
    net, x = load(text, one=np.ones(2), zero=np.zeros(2), ratio=0.25), 3 + floats(rng, 2000, 2)
    assertClose(net(x).get(), x, 1e-4)

    net.trainMode()
    y = net(x).get()

    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    assertClose(y[y != 0], ((x - x.mean(0)) / x.std(0) / 0.75)[y != 0], 1e-4)
    assertClose(net.norms[0].mean.get().ravel(), 0.25 * x.mean(0), 1e-5)


def test_a_new_head_replaces_the_last_layer_and_learns(classifier, rng):
    labels = rng.integers(0, 2, 64)
    x, net = (
        floats(rng, 64, 3, 8, 8) + 2 * np.float32(labels)[:, None, None, None],
        puzzle.onnx.load(classifier, classes=2),
    )
    (optimizer := Adam(alpha=0.02)).setupOn(net)
    trainer = Trainer(net, CrossEntropy(), optimizer, batchsize=16)
    for _ in range(15):
        trainer.train(x, labels)

    assert net.numOfParams() == convNet().numOfParams() - 7
    assert (net.predict(x).argmax(1) == labels).mean() > 0.9
    np.testing.assert_array_equal(puzzle.load(net.save()).predict(x), net.predict(x))


def test_it_is_cut_at_named_values_and_what_follows_need_not_be_supported(rng, tmp_path):
    text = "(float[n, 3] x) => (float[n, 3] y) { h = MatMul(x, w)  r = Relu(h)  y = Hardmax(r) }"
    path, x = written(model(text, w=(w := floats(rng, 3, 5))), tmp_path), floats(rng, 2, 3)

    h, r = puzzle.onnx.load(path, ["h", "r"]).predict(x)

    assertClose(h, x @ w, 1e-5)
    assertClose(r, np.maximum(x @ w, 0), 1e-5)
    assert puzzle.onnx.load(path, "r", classes=7).predict(x).shape == (2, 7)
    with pytest.raises(CheckpointError, match=r"no value named 'hidden'.*'h', 'r'"):
        puzzle.onnx.load(path, "hidden")


def test_a_head_needs_a_layer_to_replace_or_a_name(tmp_path):
    with pytest.raises(CheckpointError, match="outputs='y'"):
        puzzle.onnx.load(written(model("(float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }"), tmp_path), classes=2)


@pytest.mark.slow
def test_another_process_loads_its_checkpoint_with_large_constants_and_no_onnx(load, rng, tmp_path):
    net = load("(float[n, 2000] x) => (float[n, 2000] y) { y = Sub(x, mean) }", mean=np.arange(2000.0))
    net.save(tmp_path / "net.hdf")
    program = "import sys, numpy, puzzle; y = puzzle.load(sys.argv[1]).predict(numpy.ones((1, 2000)))"
    program += "; print(y[0, -1], 'onnx' in sys.modules)"

    found = subprocess.run([sys.executable, "-c", program, tmp_path / "net.hdf"], capture_output=True, text=True)

    assert found.stdout.split() == ["-1998.0", "False"], found.stderr


def test_narrow_floats_are_widened(load):
    net = load("(float16[n, 2] x) => (float16[n, 2] y) { y = Mul(x, w) }", w=np.float16([0.5, 3]))

    assert net.numOfParams() == 2
    np.testing.assert_array_equal(net.predict(np.ones((1, 2))), np.float32([[0.5, 3]]), strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([np.zeros((2, 4), int)], r"'ids' of shape \(n, 3\), got \(2, 4\)"),
        ([np.zeros((2, 3))], "'ids' of type int64, got float32"),
        ([np.zeros((2, 3), int)] * 2, r"the inputs \['ids'\], got 2"),
        ([np.full((2, 3), 5)], "in the Gather that gives 'y': index 5 is out of bounds"),
        ([np.full((2, 3), -6)], "index -6 is out of bounds"),
    ],
)
def test_wrong_inputs_are_named(load, data, message):
    net = load("(int64[n, 3] ids) => (float[n, 3, 2] y) { y = Gather(table, ids) }", table=np.ones((5, 2)))

    with pytest.raises(ModuleError, match=message):
        net(data)


def test_a_table_is_looked_up_and_minus_one_is_its_last_row(load, rng):
    net = load("(int64[n] ids) => (float[n, 2] y) { y = Gather(table, ids) }", table=(table := floats(rng, 5, 2)))

    assert kindsIn(net, np.array([1, 4])) == ["LookUp"]
    np.testing.assert_array_equal(net(np.array([-1, 0])).get(), table[[-1, 0]])


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_its_opset(opset, rng, tmp_path):
    made, x = (
        model("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }", opset),
        floats(rng, 2, 3, 4),
    )

    assertClose(puzzle.onnx.load(written(made, tmp_path))(x).get(), runtime(made, x), 1e-6)


@settings(max_examples=40)
@given(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]), st.integers(1, 3), generators)
def test_any_window_is_onnx_runtimes(tmp_path_factory, operator, rank, rng):
    size = rng.integers(1, 4, rank)
    pads, groups = rng.integers(0, np.tile(size, 2)), int(rng.integers(1, 3))
    options = {"kernel_shape": size.tolist(), "strides": rng.integers(1, 3, rank).tolist(), "pads": pads.tolist()}
    arrays = {}
    if "Conv" in operator:
        options |= {"group": groups, "dilations": rng.integers(1, 3, rank).tolist()}
        arrays = {"w": floats(rng, 2, 2 // groups, *size), "b": floats(rng, 2)}
    elif operator == "AveragePool":
        options["count_include_pad"] = int(rng.integers(2))
    attributes = ", ".join(f"{name} = {value}" for name, value in options.items())
    text = f"(float[] x) => (float[] y) {{ y = {operator}<{attributes}>({', '.join(['x', *arrays])}) }}"
    made, x = model(text, **arrays), floats(rng, 2, 2, *rng.integers(5, 8, rank))

    assertClose(puzzle.onnx.load(written(made, tmp_path_factory.getbasetemp()))(x).get(), runtime(made, x), 1e-4)


@settings(max_examples=40)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "round_prefer_ceil", "round_prefer_floor"]),
    generators,
)
def test_any_resizing_is_onnx_runtimes(tmp_path_factory, mode, coordinates, rounding, rng):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    text = f"(float[] x) => (float[] y) {{ y = Resize<{attributes}>(x, , , sizes) }}"
    # From a power of two, no position is rounded, so no tie between two neighbours depends on the precision.
    made, x = model(text, sizes=[1, 2, *rng.choice([2, 3, 5, 9, 17], 2)]), floats(rng, 1, 2, 4, 8)

    assertClose(puzzle.onnx.load(written(made, tmp_path_factory.getbasetemp()))(x).get(), runtime(made, x), 1e-4)


def test_only_the_branch_that_is_taken_runs_and_its_weights_learn(rng, tmp_path):
    text = """(float[n, t] x) => (float[] y) {
        width = Shape<start = 1>(x)  isNarrow = Equal(width, one)
        y = If(isNarrow) <
            then_branch = narrow () => (float[] z) { z = Squeeze(x, one) },
            else_branch = wide () => (float[] z) { h = MatMul(x, w)  z = Tanh(h) }
        >
    }"""
    made = model(text, one=[1], w=floats(rng, 3, 2))
    net = puzzle.onnx.load(written(made, tmp_path))

    for x in (floats(rng, 4, 1), floats(rng, 4, 3)):
        assertClose(puzzle.load(net.save())(x).get(), runtime(made, x), 1e-5)
    assert net.numOfParams() == 6
    assert repr(net) == "OnnxNet([('x', 'float32', ['n', 't'])], ['y'])"
    assert puzzle.gradientCheck(net, x, floats(rng, 4, 2), MSE())


def test_copies_of_a_maximum_share_one_gradient(load, rng):
    net = load("(float[n, 3] x) => (float[n, 1] y) { z = Concat<axis = 1>(x, x)  y = ReduceMax<axes = [1]>(z) }")

    assert (report := puzzle.gradientCheck(net, floats(rng, 2, 3), floats(rng, 2, 1), MSE())), report


@pytest.mark.cpuOnly
def test_a_step_that_recurs_is_replayed(classifier, rng, monkeypatch):
    net, passes, forward = puzzle.onnx.load(classifier), [], Dense.forward
    monkeypatch.setattr(Dense, "forward", lambda *args: passes.append(1) or forward(*args))
    (optimizer := Adam()).setupOn(net)

    Trainer(net, MSE(), optimizer, batchsize=2).train(floats(rng, 20, 3, 8, 8), floats(rng, 20, 3))

    assert 2 <= len(passes) <= 6  # Of 20 without replay.
