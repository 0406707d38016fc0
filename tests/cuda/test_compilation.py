"""Every kernel compiles under NVRTC, without a warning, and takes the arguments that it is given."""

import gc
import itertools
import re

import numpy as np
import pytest

from puzzle.backends.cuda import launch
from puzzle.backends.cuda.fused import writeKernel
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.kernels.formula import OPERATIONS, Value
from puzzle.kernels.fused import ElementwiseKernel
from tests.cuda.stand_in.kernels import ARCHITECTURES, parametersOf, ptxOf

SOURCES = sorted(launch.SOURCE_FOLDER.glob("*.cu"))
FORMULAS = [x for x in gc.get_objects() if type(x) is ElementwiseKernel and x._formula.__module__.startswith("puzzle.")]
STRUCT_FIELDS = {"Window": 12, "Sizes": 12}


def assertCompilesAsDeclared(kernel, dtype, width):
    def sent(parameter):
        if parameter.isPointer:
            return 8, False
        fields = STRUCT_FIELDS.get(parameter.kind)
        value = kernel._packer(parameter, dtype)((0,) * fields if fields else 0)
        return value.nbytes, value.dtype.kind == "f"

    for architecture in ARCHITECTURES:
        ptx = ptxOf(kernel.code(dtype, width), architecture)
        assert parametersOf(ptx, kernel.name) == tuple(map(sent, kernel.parameters))
        assert f".target {architecture}" in ptx


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
@pytest.mark.parametrize(("dtype", "width"), list(itertools.product([SINGLE, HALF], [1, launch.WIDE])))
def test_every_written_kernel(path, dtype, width):
    names = re.findall(r"^KERNEL (\w+)", path.read_text(), re.MULTILINE)

    assert names
    for name in names:
        assertCompilesAsDeclared(launch.kernel(path.stem, name), dtype, width)


@pytest.mark.parametrize("dtype", [SINGLE, HALF])
def test_every_formula_of_the_package(dtype):
    """All in one source, since most of a compilation is the headers."""
    traces = [formula._trace for formula in FORMULAS]
    texts = [
        writeKernel(t, ((True, dtype),) * t.arguments, [True] * t.arguments, [dtype] * len(t.results)) for t in traces
    ]
    source = "".join(text.replace("KERNEL formula(", f"KERNEL formula{n}(") for n, text in enumerate(texts))

    assert len(traces) > 60
    for number, width in itertools.product(range(len(texts)), [1, launch.WIDE]):
        assertCompilesAsDeclared(launch.Kernel(source, f"formula{number}"), SINGLE, width)


@pytest.mark.parametrize("code", "?bhiqBHIQef")
def test_every_operation_on_every_type_of_argument(code):
    def everything(array, number, onDevice):
        arity = {name: len(set(re.findall(r"\{\d\}", operation.c))) for name, operation in OPERATIONS.items()}
        return tuple(
            Value(name, *(array, number, onDevice)[:count]) + np.inf * (name == "abs") for name, count in arity.items()
        )

    formula, dtype = ElementwiseKernel(everything)._trace, np.dtype(code)
    signature = (True, dtype), (False, dtype if dtype.kind in "iu" else SINGLE), (False, dtype)
    source = writeKernel(formula, signature, [True, False, True], [SINGLE] * len(OPERATIONS))

    assertCompilesAsDeclared(launch.Kernel(source, "formula"), SINGLE, launch.WIDE)
