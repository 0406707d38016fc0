"""What every module promises."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle import modules
from puzzle.gpuarray import to_gpu
from puzzle.kernels import portableKernels
from puzzle.modules import (
    Activation,
    ActivationType,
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
)
from puzzle.seeding import seed
from tests.helpers import assertClose, laidOut, normal, numericGradient

IMAGES = (2, 4, 5, 6)
CASES = {
    "Linear": (lambda: Linear(5, 3), (4, 5)),
    "Linear transposed": (lambda: Linear(5, 17, transpose=True), (4, 5)),
    "Linear unbiased": (lambda: Linear(5, 3, useBias=False), (1, 5)),
    "Conv2D": (lambda: Conv2D(4, 3, 3, pad=1), IMAGES),
    "Conv2D general": (lambda: Conv2D(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2, useBias=False), IMAGES),
    "MaxPool2D": (lambda: MaxPool2D((3, 2), 2, (1, 0)), IMAGES),
    "AvgPool2D": (lambda: AvgPool2D(3, 1, 1), IMAGES),
    "AvgPool2D without pad": (lambda: AvgPool2D(3, 1, 1, includePad=False), IMAGES),
    "BatchNorm2D": (lambda: BatchNorm2D(4, sscale=0.5), IMAGES),
    "SoftMax": (SoftMax, IMAGES),
    "Dropout": (lambda: Dropout(0.3), IMAGES),
    "Dropout sliced": (lambda: Dropout(slicing=slice(7, 90, 2)), IMAGES),
    "Flatten": (Flatten, IMAGES),
    "Activation sliced": (lambda: Activation("tanh", slc=slice(3, 50)), IMAGES),
    **{f"Activation {kind}": (lambda kind=kind: Activation(kind), IMAGES) for kind in ActivationType},
}


@pytest.fixture(params=CASES)
def case(request, rng):
    """A module, an input and an output gradient."""
    build, shape = CASES[request.param]
    module = build()
    return module, normal(rng, *shape), normal(rng, *module.dataShapeFrom(shape))


def run(module, x, g, **options):
    seed(1)
    y = module(x)
    module.backward(g, **options)
    return [y, module.grad, *(var.grad for var in module.vars.values())]


def test_no_module_skips_this_contract():
    exported = {getattr(modules, name) for name in modules.__all__}
    classes = {item for item in exported if isinstance(item, type) and issubclass(item, Module)}

    assert classes - {Module} == {type(build()) for build, _ in CASES.values()}


def test_gradients_match_finite_differences(case):
    module, x, g = case
    module.calcMode(np.float64)
    _, dx, *gradients = (array.get() for array in run(module, x, g))

    def loss(data):
        seed(1)
        return np.sum(module(data).get() * g)

    assertClose(dx, numericGradient(loss, x), 1e-7)
    for var, gradient in zip(module.vars.values(), gradients, strict=True):
        start = var.data.get()
        assertClose(gradient, numericGradient(lambda moved, var=var: var.data.set(moved) or loss(x), start), 1e-7)
        var.data.set(start)


@pytest.mark.parametrize("layout", ["contiguous", "channelsLast", "strided"])
def test_float32_in_any_layout_matches_float64_and_leaves_its_arguments(case, layout):
    module, x, g = case
    wide = copy.deepcopy(module)
    wide.calcMode(np.float64)
    arguments = laidOut(x, layout), laidOut(g, layout)

    for actual, expected in zip(run(module, *arguments), run(wide, x, g), strict=True):
        assert actual.dtype == np.float32
        assertClose(actual, expected)
    assert_array_equal(arguments[0].get(), x)
    assert_array_equal(arguments[1].get(), g)


def test_float16_is_stored_as_such_on_both_paths(case):
    module, x, g = case
    module.calcMode(np.float16)
    tuned = [array.get() for array in run(module, x, g)]

    assert tuned[0].dtype == tuned[1].dtype == np.float16
    with portableKernels():
        for actual, expected in zip(tuned, run(module, x, g), strict=True):
            assertClose(actual, expected.get().astype(float), 2e-3)


def test_inferred_shapes_are_the_real_ones(case):
    module, x, g = case

    assert module(x).shape == g.shape
    assert module.gradShapeFrom(g.shape) == x.shape


def test_scale_and_momentum_blend_the_parameter_gradients_alone(case):
    module, x, g = case
    for var in module.vars.values():
        var.grad.fill(np.nan)
    plain = [array.get() for array in run(module, x, g)]
    blended = run(module, x, g, scale=3.0, momentum=0.5)

    assertClose(blended[1], plain[1])
    for actual, single in zip(blended[2:], plain[2:], strict=True):
        assert np.isfinite(single).all()
        assertClose(actual, 3.5 * single)


def test_each_half_of_backward_works_without_the_other(case):
    module, x, g = case
    _, dx, *idle = run(module, x, g, updParamGrads=False)
    assert not any(gradient.get().any() for gradient in idle)

    _, missing, *gradients = run(module, x, g, updGrad=False)
    gradients = [gradient.get() for gradient in gradients]
    assert missing is None
    for alone, together in zip([dx, *gradients], run(module, x, g)[1:], strict=True):
        assertClose(alone, together)


def test_a_later_pass_leaves_earlier_results_alone(case):
    module, x, g = case
    held = run(module, x, g)[:2]
    before = [array.get() for array in held]
    run(module, x + 1, g + 1)

    for array, values in zip(held, before, strict=True):
        assert_array_equal(array.get(), values)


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

    with pytest.raises(ModuleError, match=r"expected a gradient of shape \(.*\), like its output, got \(7,\)"):
        module.backward(np.ones(7))
    with pytest.raises(ModuleError, match=r"expected data of type float32, got float64; use astype"):
        module(to_gpu(x.astype(float)))
    with pytest.raises(ModuleError, match="expected one array, got a list of 2"):
        module([x, x])
    with pytest.raises(ModuleError, match="expected an array of numbers, got str"):
        module("image.png")
    with pytest.raises(ModuleError, match="needs a forward pass"):
        module.backward(g)


def test_an_empty_batch_gives_an_empty_result(case):
    module, x, g = case
    module.evalMode()

    assert [array.shape for array in run(module, x[:0], g[:0])[:2]] == [g[:0].shape, x[:0].shape]
