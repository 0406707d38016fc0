"""A formula follows what it reads from outside."""

import functools
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from puzzle.errors import ArrayError
from puzzle.kernels import elementwise, exp
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.ops.activation import RULES
from tests.helpers import tensor

GAIN = 2


def gained(x):
    return x * GAIN


def test_a_closure_and_a_global(monkeypatch, eitherPath):
    scale, x = 2, tensor([1])
    kernels = [elementwise(f) for f in (lambda x: x * scale, gained, lambda x: gained(x) + 0)]
    assert [float(kernel(x)) for kernel in kernels] == [2] * 3

    scale = 3
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert [float(kernel(x)) for kernel in kernels] == [3] * 3


def test_attributes_and_items():
    options, x = types.SimpleNamespace(gains={"a": np.array([2.0])}), tensor([1])
    kernel = elementwise(functools.partial(lambda held, x: x * held.gains["a"][0], options))
    kernel(x)
    options.gains["a"][0] = 3

    assert float(kernel(x, out=x)) == 3
    with pytest.raises(ArrayError, match="expected 1 arguments, got 2"):
        kernel(x, 1)


@given(st.lists(st.tuples(*[st.sampled_from([0.0, -0.0, 2.0, np.nan])] * 2, st.integers(1, 2)), max_size=5))
def test_any_run_of_changes(changes):
    now, x = [], np.array([1, -2], "f")

    def formula(x):
        return x ** now[2] / now[0] + 1, now[1] - x, x

    kernel = elementwise(formula)
    for now[:] in changes:
        with np.errstate(all="ignore"):
            assert_array_equal([y.get() for y in kernel(tensor(x))], formula(x))


def test_a_number_that_keeps_changing_is_compiled_for_once():
    now, loops = [0], set()
    kernel = elementwise(lambda x: x * now[0])
    for now[0] in range(6):
        assert float(kernel(tensor([1]))) == now[0]
        loops |= {variant.kernel for variant in kernel._variants.values()}

    assert len(loops) == 2


def test_formulas_that_cannot_change_are_traced_once():
    assert type(RULES["gelu"].forward) is type(elementwise(lambda x: exp(-abs(x)))) is ElementwiseKernel
