"""A user's ops and `forward`, wherever a net can go."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle.containers import Container, Sequential
from puzzle.cost import MSE
from puzzle.gradient_check import Verdict
from puzzle.handlers import Calculator, Validator
from puzzle.modules import Dropout, Linear, Module, ModuleError, Tile
from puzzle.ops import Op, Spec
from tests.helpers import assertClose, flat, normal
from tests.mistakes.support import ONE, column, stepByHand, toldOnce, trainerOf, weighing
from tests.modules.cases import CASES, draw
from tests.plan.support import BLOCKS, Branching, Cube, Gain, Residual, Scale, Twice


@pytest.fixture(params=BLOCKS)
def net(request):
    return Sequential([Linear(3, 4), BLOCKS[request.param](), Linear(4, 2)])


@pytest.fixture
def batch(rng):
    return normal(rng, 6, 3), normal(rng, 6, 2)


def weightsOf(net):
    return np.concatenate([var.data.get().ravel() for var in net.getVarTable()])


def test_gradients_match_finite_differences(net, batch):
    report = puzzle.gradientCheck(net, *batch, MSE())
    assert {(row.verdict, row.precision, row.note) for row in report.rows} == {(Verdict.ok, "float64", "")}, report


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"mixedPrecision": True}])
def test_a_trainer_takes_the_steps_that_are_taken_by_hand(net, batch, options):
    for layer in net.getAllByType(Dropout) if "mixedPrecision" in options else ():
        layer.p = 0.0  # Its masks are others in float16.
    twin, before = copy.deepcopy(net), weightsOf(net)
    trainer, (x, target) = trainerOf(net, **options), batch
    for step in range(6):
        puzzle.seed(step)
        trainer.train(x * (-1) ** step, target, random=False)
        puzzle.seed(step)
        stepByHand(twin, x * (-1) ** step, target)
    assert_allclose(weightsOf(net), weightsOf(twin), atol=2e-2 if "mixedPrecision" in options else 1e-5)
    assert np.abs(weightsOf(net) - before).max() > 0.01


def test_handlers_give_what_a_plain_call_does(net, batch):
    x, target = batch
    net.evalMode()
    expected = net(x).get()
    assert_allclose(Calculator(net).calcFromHost(x), expected, atol=1e-5)
    assert Validator(net, MSE()).validate(x, target) == pytest.approx(MSE().validate(expected, target), rel=1e-4)


def test_summary_and_profile_know_the_shapes(net, batch):
    summary, before = net.summary((6, 3)), weightsOf(net)
    assert (summary.outputShape, summary.parameters) == ((6, 2), net.numOfParams())
    assert [layer.shape for layer in summary.layers[:2]] == [(6, 4), (6, 4)]
    for fuse in (True, False):
        assert puzzle.profile(net, batch[0], fuse=fuse, rounds=1).layers[-1].shape == (6, 2)
    assert_array_equal(weightsOf(net), before)


def reloaded(net):
    twin = copy.deepcopy(net)
    for var in twin.getVarTable():
        var.data.fill(0)
    twin.load(net.save())
    return twin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), reloaded])
def test_a_copy_of_a_net_that_has_run_is_its_equal(net, batch, duplicate):
    stepByHand(net, *batch)
    twin = duplicate(net)
    for each in (net, twin):
        each.evalMode()
    assert_array_equal(twin(batch[0]).get(), net(batch[0]).get())


@pytest.mark.parametrize("name", ["numpy op", "twice", "branching", "borrowing", "subclass of Sequential"])
def test_a_checkpoint_rebuilds_it(name, rng):
    block, x = BLOCKS[name](), normal(rng, 3, 4)
    assert_array_equal(puzzle.load(block.save())(x).get(), block(x).get())


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_it_computes_in_another_type(net, batch, dtype):
    net.evalMode()
    expected = net(batch[0]).get()
    net.calcMode(dtype)
    assert net(batch[0]).dtype == dtype
    assert_allclose(Calculator(net).calcFromHost(batch[0]), expected, rtol=3e-2, atol=1e-2)


def test_a_layer_used_twice_gets_the_sum_of_both_gradients():
    net = Twice(layer := weighing(3))
    assert net(column(2)).get().item() == 18
    for momentum, expected in ((0.0, 12), (1.0, 24), (0.5, 24)):
        net.backward(ONE, momentum=momentum)
        assert (layer.vars["W"].grad.get().item(), net.grad.get().item()) == (expected, 9)


def test_a_plain_call_fills_the_arrays_of_the_children():
    net = Residual([layer := weighing(3)])
    assert net(column(2)).get().item() == 8
    net.backward(ONE)
    assert [x.get().item() for x in (layer.inData, layer.data, layer.grad, net.grad)] == [2, 6, 3, 4]


def test_a_branch_that_is_not_taken_learns_nothing():
    trainer = trainerOf(net := Branching())
    trainer.train(np.ones((2, 4)), np.zeros((2, 4)))
    before = net["up"].W.get()
    trainer.train(-np.ones((2, 4)), np.zeros((2, 4)))
    assert_array_equal(net["up"].W.get(), before)


def test_shapes_follow_from_forward_unless_it_reads_values():
    assert Twice(Scale()).dataShapeFrom((5, 4)) == (5, 4)
    with pytest.raises(ModuleError, match="reads values"):
        Branching().dataShapeFrom((5, 4))


def test_a_forward_that_applies_an_op_replaces_that_of_a_layer():
    class Cubing(Dropout):
        def forward(self, x):
            return Cube()(x, 1.0)

    assert Cubing()(column(2)).get().item() == 8


def test_an_older_method_named_forward_is_left_alone():
    class Net(Sequential):
        def forward(self, x):
            return self(x).get()

    class Louder(Net):
        def forward(self, x):
            return 2 * super().forward(x)

    net = Louder([weighing(3)])
    assert (net.forward(ONE).item(), Calculator(net).calcFromHost(ONE).item()) == (6, 3)


def test_an_op_called_outside_a_net_gives_its_result():
    x = puzzle.gpuarray.to_gpu(column(2))
    assert (Cube()(x, 0.5).get().item(), Cube() is Cube(), Gain(2.0) is Gain(fault=2.0)) == (4, True, True)


class Bare(Op):
    pass


class NoBackward(Op):
    def forward(self, x):
        return x.get(), None


class NoSaved(Op):
    def forward(self, x):
        return x.get()


class Longer(NoBackward):
    def infer(self, x):
        return Spec((2, 7), x.dtype)


class BareShape(NoBackward):
    def infer(self, x):
        return x.shape


class Forgetful(NoBackward):
    def backward(self, saved, dy, dx):
        return dy


class Shorter(NoBackward):
    def backward(self, saved, dy, dx):
        dx.put(dy.get()[:1])


class Applying(Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("isPlain", [True, False])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (NoSaved(), "NoSaved.forward must return"),
        (Longer(), r"Longer.forward gave the shapes \[\(2, 4\)\], but its infer says \[\(2, 7\)\]"),
        (BareShape(), "BareShape.infer must return"),
        (Forgetful(), r"Forgetful.backward must put a gradient of shape \(2, 4\) for operand 0, got None"),
        (Shorter(), r"Shorter.backward must put a gradient of shape \(2, 4\) for operand 0, got \(1, 4\)"),
        (lambda x: None, "forward must return its output"),
        (lambda x: {"y": x}, "forward must return its output"),
    ],
)
def test_a_mistake_is_named_with_its_module(function, message, isPlain):
    net, x = Sequential([Linear(4, 4), Applying(function)]), np.ones((2, 4))
    target = np.ones((2, 7)) if isinstance(function, Longer) else x  # A cost checks it before anything has run.
    with pytest.raises(ModuleError, match=f"Applying.*{message}"):
        stepByHand(net, x, target) if isPlain else trainerOf(net).train(x, target)


@pytest.mark.parametrize(("op", "method"), [(Bare(), "forward"), (NoBackward(), "backward")])
def test_a_missing_method_is_named(op, method):
    with pytest.raises((NotImplementedError, ValueError), match=f"{type(op).__name__} does not define {method}"):
        trainerOf(Sequential([Linear(1, 1), Applying(op)])).train(ONE, ONE)


def test_a_layer_made_inside_forward_takes_the_mode_and_the_type_of_its_maker():
    net = Applying(lambda x: Dropout()(x))
    net.calcMode(np.float64)
    assert set(net(np.ones((8, 8))).get().ravel()) == {0, 2}
    assert_array_equal(Calculator(net).calcFromHost(np.ones((8, 8))), np.ones((8, 8)))


def test_a_variables_gradient_of_the_wrong_shape_is_named():
    class Summed(Gain):
        def backward(self, saved, dy, dx, dw):
            dw.put(dy.get().sum())

    class Scaled(Scale):
        def forward(self, x):
            return Summed()(x, self.W)

    with pytest.raises(ModuleError, match=r"Scaled.*shape \(4,\)"):
        trainerOf(Scaled()).train(np.ones((2, 4)), np.ones((2, 4)))


def test_a_container_with_no_passes_says_so():
    with pytest.raises(NotImplementedError, match="does not define"):
        type("Empty", (Container,), {})()(ONE)


def test_a_summary_follows_a_forward_that_changes_the_shape_and_runs_nothing():
    class Unrunnable(Op):
        def infer(self, x):
            return Spec((x.shape[0], 7), x.dtype)

    class Widening(Sequential):
        def forward(self, x):
            return Unrunnable()(super().forward(x))

    net = Sequential([Widening([Linear(3, 4)]), Linear(7, 2)])
    assert [layer.shape for layer in net.summary((5, 3)).layers] == [(5, 7), (5, 4), (5, 2)]
    assert net.dataShapeFrom((5, 3)) == (5, 2)


def test_an_optimizer_step_skips_a_frozen_child_whose_variable_an_op_reads(rng):
    net = BLOCKS["borrowing"]()
    before = net["inner"].freeze().W.get(), net.G.get()
    trainerOf(net).train(normal(rng, 4, 4), normal(rng, 4, 4))
    assert_array_equal(net["inner"].W.get(), before[0])
    assert not np.array_equal(net.G.get(), before[1])


def test_views_of_a_variable_and_arithmetic_on_it_keep_its_gradient(rng):
    class Viewing(Scale):
        def forward(self, x):
            return Gain()(x, self.W[::-1]) + Gain()(x, 2 * self.W) + Gain()(x, self.W)

    layer, x = Viewing(), normal(rng, 1, 4)
    layer.backward(np.ones_like(layer(x).get()))

    assertClose(layer.vars["W"].grad, 3 * x[0] + x[0, ::-1])


def test_a_variable_that_is_only_read_is_told_to_have_no_gradient(caplog):
    class Reading(Scale):
        def forward(self, x):
            return Gain()(x, self.W.get())

    trainerOf(Reading(), batchsize=1).train(np.ones((2, 4)), np.zeros((2, 4)))
    assert toldOnce(caplog, "Reading", "W gets no gradient", "read from it")


@pytest.mark.parametrize("name", [name for name in CASES if name != "Model" and CASES[name].build()._hasPlainPass])
def test_a_subclass_of_any_layer_may_build_on_its_forward(name, rng):
    layer, x = CASES[name].build(), draw(CASES[name].data, rng)

    class Subclass(type(layer)):
        def forward(self, x):
            return super().forward(x)

    def passesOf(module):
        puzzle.seed(1)
        module.backward(y := module(x))
        return [*flat(y), *flat(module.grad), *(var.grad.get() for var in module.getVarTable())]

    (twin := copy.deepcopy(layer)).__class__ = Subclass
    np.testing.assert_equal(passesOf(twin), passesOf(layer))


def test_a_forward_that_calls_would_pass_over_is_told_of_unless_it_is_an_old_shorthand(caplog):
    class Skipping(Sequential):
        def forward(self, x):
            return x + self[0](x)

    class Old(Sequential):
        def forward(self, x):
            return self(x).get()

    for kind in Old, Skipping:
        trainerOf(kind([Linear(4, 4)]))
    assert toldOnce(caplog, "Skipping", "not its own forward", "Container")


def test_a_variable_that_is_two_operands_of_one_op_gets_both_gradients():
    class Tiled(Scale):
        def forward(self, x):
            return x * Tile(0, 2)(self.W)

    net = Tiled(1)
    net.W.fill(1)
    trainerOf(net).train(np.ones((1, 2)), np.zeros((1, 2)))
    assert net.W.get().item() == pytest.approx(0.9)
