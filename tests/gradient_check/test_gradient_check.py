import pickle
import random
import threading
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import puzzle
from puzzle import Variable, gradientCheck
from puzzle.containers import Sequential
from puzzle.cost import BCE, MSE, CostError, CrossEntropy
from puzzle.datasets import loadDigits
from puzzle.gpuarray import globalRng, to_gpu, zeros
from puzzle.gradient_check import Verdict
from puzzle.modules import (
    Activation,
    AvgPool2D,
    BatchNorm2D,
    Conv2D,
    Dropout,
    Flatten,
    Linear,
    MaxPool2D,
    Module,
    ModuleError,
    SoftMax,
    relu,
)
from tests.helpers import chain, normal, stateOf

SCRIPT_GENERATOR = np.random.default_rng(1)


class Gate(Module):
    """A user's module with a kink and a curve: y = W * leaky(x) + sin(x). Its gradients can be put off."""

    def __init__(self, size, inputFactor=1.0, weightFactor=1.0):
        super().__init__()
        self.setVar("W", Variable(to_gpu(np.random.normal(size=size).astype(np.float32))))
        self.inputFactor, self.weightFactor = inputFactor, weightFactor

    def read(self, array):
        return array.get()

    def updateData(self, data):
        x = self.read(data)
        self.data = self.write(self.read(self.W) * np.maximum(x, x / 4) + np.sin(x))

    def updateGrad(self, grad):
        x = self.read(self.inData)
        slope = self.read(self.W) * np.where(x > 0, 1, 0.25).astype(x.dtype) + np.cos(x)
        self.grad = self.write(self.read(grad) * slope * self.inputFactor)

    def accGradParams(self, grad, scale=1.0, momentum=0.0):
        x, total = self.read(self.inData), self.vars["W"].grad
        total.set(momentum * total.get() + scale * self.weightFactor * (grad.get() * np.maximum(x, x / 4)).sum(axis=0))

    def write(self, values):
        return to_gpu(values)


class RefusesDouble(Gate):
    def calcMode(self, T):
        if np.float32 != T:
            raise ModuleError("float32 only")


class AssertsSingle(Gate):
    def read(self, array):
        assert array.dtype == np.float32
        return array.get()


class ReturnsSingle(Gate):
    def read(self, array):
        return array.get().astype(np.float32)


class RoundsSilently(ReturnsSingle):
    def write(self, values):
        return to_gpu(values.astype(self.calctype))


GATES = [Gate, RefusesDouble, AssertsSingle, ReturnsSingle, RoundsSilently]


def around(module):
    front = chain(Conv2D(1, 3, 3), MaxPool2D(), Activation(relu), Flatten())
    return chain(front, chain(module), Dropout(), Linear(12, 3))


def check(net, rng, samples=4):
    return gradientCheck(net, normal(rng, samples, 1, 6, 6), rng.integers(3, size=samples), CrossEntropy())


@pytest.mark.parametrize("seed", range(10))
def test_the_classic_net_passes(seed):
    puzzle.seed(seed)
    layers = Conv2D(1, 2, 3, initscheme="gaussian"), AvgPool2D(2, 2), BatchNorm2D(2), Activation(relu)
    net = chain(*layers, Conv2D(2, 1, 2, initscheme="gaussian"), Flatten())
    data, label = to_gpu(np.random.randn(1, 1, 6, 6).astype(np.float32)), to_gpu(np.int64([seed % 2]))
    report = gradientCheck(net, data, label, BCE())

    assert report
    assert report.culprit is None
    assert {(row.verdict, row.precision) for row in report.rows} == {(Verdict.ok, "float64")}


@pytest.mark.parametrize("kind", GATES)
@settings(max_examples=max(1, settings().max_examples // 6))
@given(st.integers(0, 10**6), st.integers(1, 8))
def test_a_module_one_percent_off_is_blamed_and_a_right_one_is_not(kind, seed, samples):
    puzzle.seed(seed)
    rng = np.random.default_rng(seed)
    report = check(around(kind(12)), rng, samples)
    assert report, report

    for fault, tensor in (("inputFactor", "input"), ("weightFactor", "W")):
        planted = kind(12, **{fault: 1.01})
        report = check(around(planted), rng, samples)
        assert not report, report
        assert report.culprit is planted
        assert [row.tensor for row in report.rows if not row.passed] == [tensor]


def test_float64_sees_far_smaller_faults_and_single_elements(rng):
    faint, local = Gate(12, inputFactor=1.0002), Gate(12, weightFactor=np.r_[1.01, np.ones(11)])

    assert check(around(faint), rng).culprit is faint
    assert check(around(local), rng).culprit is local


def test_a_faulty_subclass_is_blamed_behind_dead_units(rng):
    class Doubled(Conv2D):
        def accGradParams(self, grad, scale=1.0, momentum=0.0):
            super().accGradParams(grad, 1.01 * scale, momentum)

    conv = Doubled(1, 3, 6)
    conv.b.fill(-100)

    assert check(chain(conv, Activation(relu), Flatten()), rng).culprit is conv


def test_blank_backgrounds_and_ties_fool_nothing():
    images, labels = loadDigits()
    layers = Activation(relu), MaxPool2D(2, 1), Conv2D(1, 4, 1), Activation(relu), MaxPool2D(), Activation("clip")
    net = chain(*layers, BatchNorm2D(4, affine=False), Flatten(), Linear(36, 10), SoftMax())
    for data in (images[:16], np.zeros_like(images[:16])):
        report = gradientCheck(net, data, labels[:16], CrossEntropy())
        assert {row.verdict for row in report.rows} == {Verdict.ok}, report


@pytest.mark.parametrize("source", ["numpy", "own", "script", "python"])
def test_users_random_masks_are_held_fixed(source, rng):
    class Noise(Module):
        def __init__(self):
            super().__init__()
            self.generator, self.lock = np.random.default_rng(), threading.Lock()

        def updateData(self, data):
            draws = {"numpy": np.random, "own": self.generator, "script": SCRIPT_GENERATOR, "python": random}[source]
            self.gain = draws.random()
            self.data = data * self.gain

        def updateGrad(self, grad):
            self.grad = grad * self.gain

    assert {row.verdict for row in check(around(Noise()), rng).rows} == {Verdict.ok}


def test_a_module_that_cannot_be_checked_does_not_pass(rng):
    class Wild(Gate):
        def write(self, values):
            return to_gpu(values * np.random.default_rng().random())

    report = check(around(Wild(12)), rng)

    assert (bool(report), report.culprit) == (False, None)
    assert "UNCHECKABLE: two runs on one input differ" in str(report)


@pytest.mark.parametrize(
    ("updateGrad", "note"),
    [
        (lambda self, grad: None, "got None"),
        (lambda self, grad: setattr(self, "grad", grad[0]), r"got (12,)"),
        (lambda self, grad: 1 / 0, "ZeroDivisionError"),
        (lambda self, grad: setattr(self, "grad", grad * np.nan), "nan"),
        (lambda self, grad: setattr(self, "grad", grad * 0), "WRONG"),
    ],
)
def test_a_broken_backward_is_blamed(updateGrad, note, rng):
    broken = type("Broken", (Gate,), {"updateGrad": updateGrad})(12)
    report = check(around(broken), rng)

    assert report.culprit is broken
    assert note in str(report)


def test_a_container_that_wires_backward_wrongly_is_blamed(rng):
    class Residual(Sequential):
        def updateData(self, data):
            super().updateData(data)
            self.data = self.data + data

    block = Residual().append(Linear(12, 12))

    assert check(around(block), rng).culprit is block


def test_a_wrong_cost_fails_with_no_module_to_blame(rng):
    class Uphill(MSE):
        def calcGrad(self, pred, target):
            return -super().calcGrad(pred, target)

    report = gradientCheck(Linear(2, 3), normal(rng, 4, 2), normal(rng, 4, 3), Uphill())

    assert (bool(report), report.culprit) == (False, None)
    assert str(report).endswith("Failed: wrong gradients in cost (Uphill).")


@pytest.mark.parametrize("gap", [16, 25, 35, 100])
def test_confident_predictions_fool_nothing(gap):
    scores = np.float32([[0, gap, 1]])

    assert gradientCheck(Flatten(), scores, [1], CrossEntropy())
    assert gradientCheck(Flatten(), scores[:, 1:2], [1], BCE())
    assert gradientCheck(SoftMax(), scores, np.zeros((1, 3)), MSE())


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_inputs_at_the_edge_of_a_domain_are_still_checked(factor, rng):
    class Log(Module):
        def updateData(self, data):
            self.data = to_gpu(np.log(data.get()))

        def updateGrad(self, grad):
            self.grad = factor * grad / self.inData

    net = chain(SoftMax(), Log())
    report = gradientCheck(net, 5 * normal(rng, 8, 10), np.zeros((8, 10)), MSE())

    assert report.culprit is (None if factor == 1 else net[1])
    assert report.rows[1].verdict == (Verdict.ok if factor == 1 else Verdict.wrong)


def test_a_module_may_read_another_keep_views_or_count_its_calls(rng):
    class Masked(Module):
        def __init__(self, other):
            super().__init__()
            self.other = other
            self.setAttr("calls", zeros(()))

        def updateData(self, data):
            self.calls += 1
            self.data = data * (self.other.data.get() > 0) * float(self.calls)

        def updateGrad(self, grad):
            self.grad = grad * (self.other.data.get() > 0) * float(self.calls)

    class Viewing(Gate):
        def __init__(self):
            super().__init__(4)
            self.view = self.W[:]

        def read(self, array):
            return (self.view if array is self.W else array).get()

    first = Linear(4, 4)
    report = gradientCheck(chain(first, Viewing(), Masked(first)), normal(rng, 3, 4), normal(rng, 3, 4), MSE())

    assert {row.verdict for row in report.rows} == {Verdict.ok}, report


def test_attributes_that_cannot_be_copied_are_shared(rng):
    class Logging(Gate):
        def __init__(self):
            super().__init__(12)
            self.first = self.second = types.SimpleNamespace(lock=threading.Lock())

        def write(self, values):
            with self.second.lock:
                return to_gpu(values)

    assert check(around(Logging()), rng)


def test_ignoring_scale_and_momentum_earns_a_remark(rng):
    class Overwriting(Gate):
        def accGradParams(self, grad, scale=1.0, momentum=0.0):
            super().accGradParams(grad)

    report = check(around(Overwriting(12)), rng)

    assert report
    assert "ok: but it does not follow scale, momentum" in str(report)
    assert str(report).endswith("see the remarks on 1.0 (Overwriting).")


def test_everything_is_left_as_it_was(rng):
    net, cost = chain(BatchNorm2D(1), around(Gate(12))), CrossEntropy()
    x, labels = to_gpu(normal(rng, 4, 1, 6, 6)), np.int64([0, 1, 2, 0])
    net.backward(cost(net(x), labels)[1])
    net[0].train = False

    def snapshot():
        objects = [cost, *(module for _, module in net._walk()), *net.getVarTable()]
        identities = [{name: id(value) for name, value in vars(item).items()} for item in objects]
        arrays = [x, cost.accumErr, net.data, net.grad, *(var.grad for var in net.getVarTable())]
        values = [array.get() for array in arrays], np.random.get_state(), vars(globalRng)
        return identities, pickle.dumps(values), stateOf(net)

    before = snapshot()
    assert gradientCheck(net, x, labels, cost)
    with pytest.raises(CostError, match="got 7"):
        gradientCheck(net, x, labels + 7, cost)
    assert snapshot() == before


def test_the_report_prints_as_a_table(rng):
    net = chain(Linear(2, 3, name="fc"))
    lines = [
        line.split() for line in str(gradientCheck(net, normal(rng, 4, 2), [0, 1, 2, 0], CrossEntropy())).splitlines()
    ]

    assert lines[0] == ["module", "gradient", "of", "type", "rel.", "error", "verdict"]
    assert [line[:3] for line in lines[1:4]] == [["fc", "(Linear)", name] for name in ("input", "W", "b")]
    assert lines[-1] == ["Passed."]


def test_the_work_does_not_grow_with_the_parameters(rng):
    class Counted(Linear):
        calls = 0

        def updateData(self, data):
            Counted.calls += 1
            super().updateData(data)

    assert gradientCheck(Counted(500, 400), normal(rng, 2, 500), normal(rng, 2, 400), MSE())
    assert Counted.calls < 100


def test_a_zero_bias_behind_dead_units_is_no_fault(rng):
    net = chain(Linear(1, 1), Activation(relu), Linear(1, 1), Activation(relu), Linear(1, 1))
    before = stateOf(net)
    report = gradientCheck(net, normal(rng, 8, 1), normal(rng, 8, 1), MSE())

    assert {row.verdict for row in report.rows} == {Verdict.ok}
    assert stateOf(net) == before
