"""What every module and container promises."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle import containers, modules
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf
from puzzle.gpuarray import to_gpu
from puzzle.kernels import portableKernels
from puzzle.modules import Module, ModuleError, Penalty
from puzzle.modules.passes import capture
from puzzle.plan.reverse import Reverse
from puzzle.plan.trace import Trace
from tests.helpers import assertClose, flat, laidOut, normal, numericGradient, stateOf
from tests.modules.cases import CASES, draw


@pytest.fixture(params=CASES)
def spec(request):
    return CASES[request.param]


@pytest.fixture
def case(spec, rng):
    """A module, an input and an output gradient."""
    module, x = spec.build(), draw(spec.data, rng)
    for var in module.getVarTable():  # A bias of zero or a scale of one would hide a missing term.
        var.data += normal(rng, *var.data.shape) / 4
    return module, x, draw(module.dataShapeFrom(shapesOf(x)), rng)


def run(module, x, g, momentum=0.0, **options):
    """The outputs, the input gradients and the variables' gradients, each as a list on the host."""
    puzzle.seed(1)
    y = module(x)
    module.backward(g, momentum=momentum, **options)
    return flat(y), flat(module.grad), [var.grad.get() for var in module.getVarTable()]


def pairs(actual, expected):
    return [pair for ours, theirs in zip(actual, expected, strict=True) for pair in zip(ours, theirs, strict=True)]


def withFloats(function, data):
    return mapArrays(lambda array: function(array) if array.dtype.kind == "f" else array, data)


def test_no_module_skips_this_contract():
    exported = [getattr(package, name) for package in (modules, containers) for name in package.__all__]
    classes = {item for item in exported if isinstance(item, type) and issubclass(item, Module)}
    covered = {
        module._builtInBase if module._isModel else type(module)
        for case in CASES.values()
        for _, module in case.build()._walk()
    }

    assert classes - {Module, containers.Container} == covered


def test_gradients_match_finite_differences(case):
    module, x, g = case
    module.calcMode(np.float64)
    x = withFloats(np.float64, x)
    _, dx, gradients = run(module, x, g)

    def loss(moved, target):
        target[...] = moved
        puzzle.seed(1)
        total = sum(np.sum(y * weights) for y, weights in zip(flat(module(x)), flat(g), strict=True))
        if isinstance(module, Penalty):  # Gradients are descent directions, so its charge counts against.
            total -= module.weight / len(x) * np.sum(abs(x) if module.mode == "l1" else x * x / 2)
        return total

    checks = [(array, gradient) for array, gradient in zip(arraysIn(x), dx, strict=False) if array.dtype.kind == "f"]
    checks += [(var.data, gradient) for var, gradient in zip(module.getVarTable(), gradients, strict=True)]
    assert checks
    for target, gradient in checks:
        start = np.array(target)
        expected = numericGradient(lambda moved, target=target: loss(moved, target), start)
        target[...] = start
        np.testing.assert_allclose(gradient, expected, rtol=0, atol=2e-7 * max(1, abs(expected).max()))


@pytest.mark.parametrize("layout", ["contiguous", "channelsLast", "strided"])
def test_float32_in_any_layout_matches_float64_and_leaves_its_arguments(case, layout):
    module, x, g = case
    wide = copy.deepcopy(module)
    wide.calcMode(np.float64)
    arguments = mapArrays(lambda array: laidOut(array, layout), [x, g])

    for actual, expected in pairs(run(module, *arguments), run(wide, x, g)):
        assert actual.dtype == (np.float32 if expected.dtype == np.float64 else expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * max(1, abs(expected).max()))
    for after, before in zip(flat(arguments), flat([x, g]), strict=True):
        assert_array_equal(after, before)


def test_float16_is_stored_as_such_and_follows_float64_on_both_paths(case):
    module, x, g = case
    module.calcMode(np.float16)
    wide, (x, g) = copy.deepcopy(module), withFloats(np.float16, [x, g])
    wide.calcMode(np.float64)
    tuned = run(module, x, g)
    with portableKernels():
        portable = run(module, x, g)
    drawsHalfWords = isinstance(module, modules.Dropout)

    assert {array.dtype for array in tuned[0] + tuned[1] if array.dtype.kind == "f"} == {np.dtype(np.float16)}
    for actual, expected in pairs(tuned, portable) + pairs(tuned, run(wide, x, g)) * (not drawsHalfWords):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-3 * max(1, abs(expected).max()))


def test_inferred_shapes_are_the_real_ones(case):
    module, x, g = case

    assert shapesOf(module(x)) == shapesOf(g)
    module.reset()
    assert module.gradShapeFrom(shapesOf(g)) == shapesOf(x)


def test_optimizing_for_a_shape_changes_no_result(case):
    module, x, g = case
    before = run(module, x, g)
    module.optimizeForShape(shapesOf(x))

    for actual, expected in pairs(run(module, x, g), before):
        assertClose(actual, expected, 1e-4)


def test_scale_and_momentum_blend_the_parameter_gradients_alone(case):
    module, x, g = case
    for var in module.getVarTable():
        var.grad.fill(np.nan)
    plain = run(module, x, g)
    blended = run(module, x, g, scale=3.0, momentum=0.5)

    for actual, single in zip(blended[1], plain[1], strict=True):
        assert_array_equal(actual, single)
    for actual, single in zip(blended[2], plain[2], strict=True):
        assert np.isfinite(single).all()
        np.testing.assert_allclose(actual, 3.5 * single, rtol=0, atol=1e-5 * max(1, abs(single).max()))


def test_each_half_of_backward_works_without_the_other(case):
    module, x, g = case
    _, dx, idle = run(module, x, g, updParamGrads=False)
    assert not any(gradient.any() for gradient in idle)

    gradients = run(module, x, g, updGrad=False)[2]
    assert module.grad is None
    for alone, together in pairs([dx, gradients], run(module, x, g)[1:]):
        assert_array_equal(alone, together)


def test_backward_may_be_repeated(case):
    module, x, g = case
    g = mapArrays(to_gpu, g)
    expected = run(module, x, g)[1:]
    module.backward(g, momentum=0.0)

    for again, first in pairs([flat(module.grad), [var.grad for var in module.getVarTable()]], expected):
        assert_array_equal(again, first)


def test_a_frozen_module_passes_gradients_and_learns_nothing(case):
    module, x, g = case
    state = stateOf(module.freeze())
    dx = run(module, x, g)[1]
    module.updateParams(1.0)

    assert stateOf(module) == state
    assert all(gradient.any() for gradient in dx[:1])


def test_a_later_pass_leaves_earlier_results_alone(case):
    module, x, g = case
    before = run(module, x, g)[:2]
    held = [module.data, module.grad]
    run(module, *withFloats(lambda array: array + 1, [x, g]))

    for after, values in pairs(map(flat, held), before):
        assert_array_equal(after, values)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_a_checkpoint_rebuilds_it(case, dtype):
    module, x, g = case
    module.calcMode(dtype)
    run(module, x, g)
    rebuilt = puzzle.load(module.save())

    assert (type(rebuilt), stateOf(rebuilt)) == (type(module), stateOf(module))
    assert rebuilt.getBlueprint() == module.getBlueprint()
    for actual, expected in pairs(run(rebuilt, x, g), run(module, x, g)):
        assert_array_equal(actual, expected, strict=True)


def test_a_checkpoint_fills_a_new_one_and_a_pickle_copies_it(case, spec):
    module, x, g = case
    run(module, x, g)
    fresh = spec.build()
    fresh.load(module.save())
    twins = [fresh, pickle.loads(pickle.dumps(module))]
    expected = run(module, x, g)

    for twin in twins:
        for ours, theirs in pairs(run(twin, x, g), expected):
            assert_array_equal(ours, theirs)


def test_backward_needs_a_forward_pass(case):
    module, x, g = case
    for forget in (lambda: None, module.reset, module.evalMode, module.trainMode):
        forget()
        with pytest.raises(ModuleError, match=f"{type(module).__name__}.*needs a forward pass"):
            module.backward(g)
        module(x)


def test_wrong_arguments_are_named(case):
    module, x, g = case
    module(x)

    with pytest.raises(ModuleError, match=r"expected a gradient of shape .*, like its output, got \(77,\)"):
        module.backward(np.ones(77))
    doubles = mapArrays(lambda array: to_gpu(array.astype(float)), x)
    if isinstance(module, modules.Identity | modules.Replicate | modules.Select | modules.ToList):
        assert all(array.dtype == np.float64 for array in arraysIn(module(doubles)))
    else:
        with pytest.raises(ModuleError, match=r"expected (data of type float32|indices.*), got float64; use astype"):
            module(doubles)
    with pytest.raises(ModuleError, match="expected an array of numbers, got str"):
        module("image.png")
    with pytest.raises(ModuleError, match="needs a forward pass"):
        module.backward(g)


def test_a_wrong_shape_is_a_clear_error(spec, rng):
    module = spec.build()
    wrong = [draw(spec.wrong, rng)] if spec.wrong is not None else []
    if not module._takesLists:
        wrong.append([draw(spec.data, rng)] * 2)

    for data in wrong:
        with pytest.raises(
            ModuleError, match=rf"{type(module).__name__} \(name: None\).*(expected .* got|out of range)"
        ):
            module(data)
    assert wrong or type(module) in (modules.Identity, modules.ToList, modules.Glue)


@pytest.mark.warned
def test_an_empty_batch_gives_an_empty_result(case, spec):
    module, x, _ = case
    module.evalMode()
    x = mapArrays(lambda array: array.take([], spec.batchAxis), x)
    g = mapArrays(np.array, module(x))
    module.backward(g)

    assert shapesOf(g) == module.dataShapeFrom(shapesOf(x))
    assert [array.shape for array in flat(module._inputGradient())] == [array.shape for array in flat(x)]


def test_a_trace_gives_what_a_plain_call_does(case):
    module, x, g = case
    twin, (x, g) = copy.deepcopy(module), mapArrays(to_gpu, [x, g])
    y, dx, gradients = run(twin, x, g)

    puzzle.seed(1)
    trace = Trace()
    inputs = mapArrays(lambda array: trace.input(array, isTracked=True), x)
    outputs = capture(module, inputs, trace)
    traced = flat(trace.valuesOf(outputs))
    slots = [array.slot for array in arraysIn(inputs)]
    reverse = Reverse(trace.tape, slots, True, 1.0, 0.0)
    for output, gradient in zip(arraysIn(outputs), arraysIn(g), strict=True):
        reverse.seed(output.slot, gradient)
    reverse.run()
    found = [reverse.gradientOf(slot).get() for slot in slots[: len(dx)]]

    learned = [var.grad.get() for var in module.getVarTable()]
    for actual, expected in pairs([traced, found, learned], [y, dx, gradients]):
        assertClose(actual, expected)


def test_a_subclass_may_call_each_pass_of_its_base(case):
    module, x, g = case
    base, twin = type(module), copy.deepcopy(module)

    class Doubling(base):
        def updateData(self, data):
            super().updateData(data)

        def updateGrad(self, grad):
            super().updateGrad(grad)

        def accGradParams(self, grad, scale=1.0, momentum=0.0):
            super().accGradParams(grad, 2 * scale, momentum)

    object.__setattr__(twin, "__class__", Doubling)
    scale = 1.0 if module._hasStockWiring() else 2.0  # A wired container's backward goes straight to its children.

    for actual, expected in pairs(run(twin, x, g), run(module, x, g, scale=scale)):
        assert_array_equal(actual, expected)
