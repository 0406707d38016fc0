"""The limits of docs/limits.md on arrays and nets. Those on files are tested in tests/fuzz."""

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.core.array import wrap
from puzzle.errors import ArrayError, ContainerError, ModuleError
from puzzle.gpuarray import empty, zeros
from puzzle.kernels.indexing import topK
from puzzle.kernels.pool import pool
from puzzle.kernels.vector import bestClasses
from puzzle.kernels.window import Window
from tests.helpers import chain, gain, side


def nested(depth, inner, around):
    for _ in range(depth):
        inner = around(inner)
    return inner


@pytest.mark.cpuOnly
def test_an_array_has_up_to_64_dimensions():
    assert m.Activation("relu")(zeros((1,) * 64).fill(2)).get().item() == 2
    with pytest.raises(ArrayError, match="at most 64 dimensions, got 65"):
        empty((1,) * 65)


@pytest.mark.parametrize("shape", [(2**40, 2**40), 10**30])
def test_an_array_too_large_to_address_is_refused(shape):
    with pytest.raises(ArrayError, match=r"past the limit of 2\*\*62 bytes"):
        empty(shape)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: m.Linear(2**21, 2**20), r"\(2097152, 1048576\) are past the limit of 2\*\*40"),
        (lambda: m.BatchNorm(10**30), r"past the limit of 2\*\*40"),
        (lambda: m.RNN(1, 1, layers=10**9), "layers must be at most 4096, got 1000000000"),
        (lambda: m.Conv2D(1, 1, 1, pad=2**20 + 1)(np.ones((1, 1, 1, 1))), "from 0 to 1048576"),
    ],
)
def test_an_absurd_layer_is_refused(build, message):
    with pytest.raises(ModuleError, match=message):
        build()


@pytest.mark.cpuOnly
@pytest.mark.parametrize(
    ("pick", "shape"),
    [
        (bestClasses, (1, 2**31 + 1)),
        (lambda x: topK(x, 1, 1), (1, 2**31 + 1)),
        (lambda x: pool(x, Window((1, 1)), "max"), (1, 1, 2**16, 2**15)),
    ],
)
def test_positions_that_int32_cannot_hold_are_refused(pick, shape):
    one = zeros(1)
    with pytest.raises(ArrayError, match=r"at most 2\*\*31 long|H \* W below 2\*\*31"):
        pick(wrap(np.broadcast_to(one._data, shape), one._storage))


def test_containers_and_their_data_nest_a_hundred_deep():
    net, data = nested(100, gain(3), side), nested(100, np.ones((1, 1)), lambda item: [item])
    twin = puzzle.load(net.save())
    twin.backward(twin(data))

    assert [var.grad.get().item() for var in twin.getVarTable()] == [3]


def test_containers_nested_past_the_recursion_limit_are_refused():
    with pytest.raises(ContainerError, match="nested deeper than Python's recursion limit"):
        nested(5000, m.Identity(), chain)


@pytest.mark.parametrize("start", [[], [np.ones((1, 1))]])
def test_a_list_that_contains_itself_is_refused(start):
    (data := [*start]).append(data)

    with pytest.raises(ModuleError, match="at most 256 deep"):
        m.Identity()(data)
