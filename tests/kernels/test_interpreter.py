"""Formulas where nothing can be compiled, against their portable version."""

import contextlib
import ctypes
import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.backends.cpu import bindings, fused, interpreter
from puzzle.backends.cpu.compiler import CompilerError
from puzzle.gpuarray import to_gpu
from puzzle.kernels import fused as portable
from puzzle.kernels import log, portableKernels, where
from puzzle.kernels.formula import OPERATIONS, Value
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.kernels.updates import adamKer, nesterovMomSGDKer
from puzzle.kernels.vector import keepBelow
from puzzle.modules import RNN, RNNMode
from tests.helpers import assertClose, generators, laidOut, layouts, normal, onThreads, stateOf, threadCounts
from tests.plan.test_replay import bothWays, table, tabular, trainerOf

pytestmark = pytest.mark.cpuOnly

TYPES = ["float32", "bool", *interpreter.TYPES[1:]]
ARITIES = {name: max(n + 1 for n in range(3) if f"{{{n}}}" in operation.c) for name, operation in OPERATIONS.items()}
ROUNDED_OTHERWISE = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "power")
EXACT = [name for name in OPERATIONS if name not in ROUNDED_OTHERWISE]
SPECIAL = [0, -0.0, 1, -1, 0.5, 2, np.inf, -np.inf, np.nan]


@contextlib.contextmanager
def withoutLoops():
    with (
        mock.patch.object(fused, "compiler", side_effect=CompilerError("there is none")),
        mock.patch.object(fused, "_prebuiltLoop", return_value=None),
    ):
        yield


def tuned(kernel, *args, **options):
    with mock.patch.object(portable, "_runPortable", side_effect=AssertionError("it ran in NumPy")):
        return kernel(*args, **options)


def valuesOf(dtype, shape, rng):
    """Integers lie close together at both ends of their range, where floats cannot tell them apart."""
    if dtype == "float32":
        return np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), rng.normal(size=shape)).astype(dtype)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(rng.choice(np.array([low, low + 1, 0, 1, 3, high - 1, high], dtype), shape))


@st.composite
def formulas(draw, arity):
    """Of operations that round as NumPy's do. Operands are counted back, so that most steps are used."""
    back = st.integers(0, 7)
    steps = draw(st.lists(st.tuples(st.sampled_from(EXACT), back, back, back), max_size=25))
    constant, results = draw(st.sampled_from([*SPECIAL, 1e300])), draw(st.lists(back, min_size=1, max_size=3))

    def formula(*args):
        values = [Value("constant", literal=constant), *args]
        for name, *operands in steps:
            values.append(Value(name, *(values[~(n % len(values))] for n in operands[: ARITIES[name]])))
        return tuple(values[~(n % len(values))] for n in results)

    return ElementwiseKernel(formula, arity)


@given(st.data(), st.lists(st.integers(1, 17), min_size=1, max_size=3), threadCounts, generators)
def test_any_formula_on_any_types_and_layouts_agrees_with_numpy(data, shape, threads, rng):
    args = [laidOut(valuesOf(data.draw(st.sampled_from(TYPES)), shape, rng), data.draw(layouts))]
    for _ in range(data.draw(st.integers(0, 3))):
        dtype = data.draw(st.sampled_from([args[0].dtype.name, *TYPES]))
        if "64" in dtype or data.draw(st.booleans()):
            args.append(laidOut(valuesOf(dtype, shape, rng), data.draw(layouts)))
        else:
            number = valuesOf(dtype, (), rng)
            args.append(to_gpu(number) if dtype == "bool" or data.draw(st.booleans()) else number[()])
    kernel = data.draw(formulas(len(args)))

    with withoutLoops(), onThreads(threads):
        results = tuned(kernel, *args)
    with portableKernels():
        for result, expected in zip(results, kernel(*args), strict=True):
            assert_allclose(result.get(), expected.get(), rtol=0, atol=2e-38)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_agrees_with_numpy(name, rng):
    kernel = ElementwiseKernel(lambda *args: Value(name, *args), ARITIES[name])
    args = [to_gpu(valuesOf("float32", 5003, rng)) for _ in range(ARITIES[name])]

    with withoutLoops():
        result = tuned(kernel, *args)
    with portableKernels():
        assert_allclose(result.get(), kernel(*args).get(), rtol=1e-6)


@pytest.mark.parametrize("dtype", TYPES[2:])
def test_integers_are_compared_exactly(dtype, rng):
    kernel = ElementwiseKernel(lambda a, b: (a < b, a >= b, a == b, a != b, a - b))
    a, b = valuesOf(dtype, (2, 1500), rng)

    for other in (b, b[0])[: 1 if "64" in dtype else 2]:
        with withoutLoops():
            results = tuned(kernel, to_gpu(a), to_gpu(other) if other.ndim else other)
        difference = a.astype(np.float32) - other.astype(np.float32)
        assert_array_equal([x.get() for x in results], [a < other, a >= other, a == other, a != other, difference])


def test_all_inputs_are_read_before_any_is_written(rng):
    x, y = normal(rng, 2, 3000)
    arrays = to_gpu(x), to_gpu(y)
    with withoutLoops():
        tuned(ElementwiseKernel(lambda x, y: (y, x)), *arrays, out=arrays)

    assert_array_equal([array.get() for array in arrays], [y, x])


@pytest.mark.parametrize("keeps", [False, True])
def test_denormals_are_kept_only_if_the_formula_asks(keeps):
    kernel = ElementwiseKernel(lambda x, tiny: (x * tiny, log(x * tiny)), keepsDenormals=keeps)
    with withoutLoops():
        results = tuned(kernel, to_gpu(np.ones(1, np.float32)), 2.0**-130)

    assert_allclose([x.get()[0] for x in results], [2.0**-130, -130 * np.log(2)] if keeps else [0, -np.inf], rtol=1e-6)


@pytest.mark.parametrize("terms", [100, 500, 600])
def test_a_formula_of_many_values_is_interpreted_or_warned_of(terms):
    kernel = ElementwiseKernel(lambda x: sum(x * (n + 1) for n in reversed(range(terms))))
    expectation = pytest.warns(RuntimeWarning, match="over 1024 values") if terms > 500 else contextlib.nullcontext()
    with withoutLoops(), expectation:
        result = kernel(to_gpu(np.arange(3, dtype=np.float32).repeat(50)))

    assert_array_equal(result.get(), np.arange(3).repeat(50) * terms * (terms + 1) // 2)


def test_an_interpreted_rule_is_replayed_with_each_steps_numbers():
    def program(rng):
        trainerOf(net := tabular()).train(*table(rng))
        return stateOf(net)

    with withoutLoops(), mock.patch.object(adamKer, "_kernel", ElementwiseKernel(adamKer._kernel._formula)) as kernel:
        assert bothWays(program) > 0
    assert all(interpreter.HEADER.unpack_from(program)[0] == 0 for program in kernel._loops.values())
    assert kernel._loops


@pytest.mark.parametrize("mode", RNNMode)
def test_a_cell_is_interpreted_inside_the_recurrent_loop(mode, rng):
    layer = RNN(3, 300, mode=mode, getSequences=True, useLengths=True)  # Wider than a block.
    data, gradient = [normal(rng, 4, 3, 3), np.array([4, 2, 0])], normal(rng, 4, 3, 300)

    def passes():
        output = layer(data).get()
        layer.backward(gradient)
        return output, layer.grad[0].get(), layer.dw.get()

    def interpreted(kernel):
        return interpreter.interpreting(kernel._trace, fused.overFloats(kernel._trace))

    with (
        mock.patch.object(bindings, "loopOverFloats", functools.cache(interpreted)),
        mock.patch.object(bindings, "RECURRENCE", wraps=bindings.RECURRENCE) as native,
        onThreads(3),
    ):
        results = passes()
    with portableKernels():
        for result, expected in zip(results, passes(), strict=True):
            assertClose(result, expected)
    assert native.call_count == 2


def test_a_compiler_that_fails_is_warned_of():
    with (
        mock.patch.object(fused, "compiler", return_value=mock.Mock(absence=None)),
        mock.patch.object(fused, "loadLibrary", side_effect=CompilerError("the linker failed")),
        pytest.warns(RuntimeWarning, match="interpreting a formula, because the linker failed"),
    ):
        assert tuned(ElementwiseKernel(lambda x: 7 * x), to_gpu(np.ones(1, np.float32))).get() == 7


@contextlib.contextmanager
def asInAWheel(kernel):
    """A copy of the kernel that has a loop over floats and no other."""
    loop = fused._prebuiltLoop(kernel._trace) or fused._compiledLoop(kernel._trace, fused.overFloats(kernel._trace))
    if not isinstance(loop, ctypes._CFuncPtr):
        pytest.skip("needs a compiler")
    with (
        withoutLoops(),
        mock.patch.object(fused, "_prebuiltLoop", return_value=loop),
        mock.patch.object(fused, "interpreting", wraps=fused.interpreting) as interpreting,
    ):
        yield ElementwiseKernel(kernel._formula), interpreting


@given(
    st.integers(1, 3000), st.lists(st.sampled_from(["array", "number", "bytes"]), min_size=4, max_size=4), generators
)
def test_a_loop_over_floats_serves_any_signature(size, forms, rng):
    makers = {"array": lambda: to_gpu(rng.random(size, np.float32)), "number": rng.random}
    makers["bytes"] = lambda: to_gpu(rng.integers(0, 2, size, np.uint8))
    args = [makers[form]() for form in ("array", *forms)]

    with asInAWheel(nesterovMomSGDKer._kernel) as (kernel, interpreting):
        results = tuned(kernel, *args)
    with portableKernels():
        for result, expected in zip(results, kernel(*args), strict=True):
            assert_allclose(result.get(), expected.get(), rtol=1e-6)
    assert not interpreting.called


def test_a_loop_over_floats_serves_dropouts_exact_comparison(rng):
    x, words = normal(rng, 3000), valuesOf("uint32", 3000, rng)
    with asInAWheel(keepBelow) as (kernel, interpreting):
        result = tuned(kernel, to_gpu(x), to_gpu(words), np.uint32(2**32 - 1), 2.0)

    assert_array_equal(result.get(), 2 * x * (words < 2**32 - 1))
    assert not interpreting.called


def test_integers_that_are_compared_and_also_used_are_interpreted():
    with asInAWheel(ElementwiseKernel(lambda a, b: where(a < b, a, 0))) as (kernel, interpreting):
        result = tuned(kernel, to_gpu(np.array([2**30, 2**30 + 1], np.int32)), np.int32(2**30 + 1))

    assert_array_equal(result.get(), [2**30, 0])
    assert interpreting.called
