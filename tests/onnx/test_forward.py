"""The wiring comes from a container's `forward`, whoever wrote it."""

import pytest

from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.errors import ExportError
from tests.onnx.runtime import assertExports, exported
from tests.plan.support import BLOCKS


class OwnBackward(Sequential):
    def backward(self, grad, *args, **kwargs):
        super().backward(-grad, *args, **kwargs)

    def checkDataShape(self, shape):
        assert shape[0] > 0


@pytest.mark.parametrize(
    "build",
    [
        *map(BLOCKS.get, ("twice", "norm and dropout twice", "subclass of Sequential")),
        lambda: OwnBackward([m.Linear(4, 4)]),
    ],
)
def test_a_container_that_only_calls_modules_is_exported(build):
    assertExports(Sequential([m.Linear(3, 4), build()]), (None, 3))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("branching", "Branching at '1': its forward reads values"),
        ("numpy op", "Scale at '1' has a forward pass in Python"),
        ("subclass of Linear", "CubedLinear at '1' replaces Linear.forward"),
    ],
)
def test_any_other_forward_is_refused_by_name(name, message):
    with pytest.raises(ExportError, match=message):
        exported(Sequential([m.Linear(3, 4), BLOCKS[name]()]), (None, 3))


def test_an_op_in_a_container_is_refused_by_name():
    block = BLOCKS["borrowing"]()
    block.modules["inner"] = m.Linear(4, 4)
    with pytest.raises(ExportError, match=r"Borrowing.*it applies Gain"):
        exported(block, (None, 4))
