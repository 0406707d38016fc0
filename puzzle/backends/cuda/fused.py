"""Writes the CUDA kernel for an elementwise formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.backends.cuda.launch import Kernel, typeName
from puzzle.core.array import GPUArray
from puzzle.kernels.formula import Formula
from puzzle.kernels.fused import Argument, Launcher
from puzzle.kernels.loops import Signature, arrangerFor, signatureOf, statements

# Every input is read before any output is written, since they may be the same array.
KERNEL = """
KERNEL formula({parameters})
{{
    FOR_EACH(i, count) {{
{loads}
        ACROSS_PACK(k) {{
{body}
        }}
{stores}
    }}
}}
"""


def prepareLoop(
    formula: Formula, kernels: dict[Any, Any], args: Sequence[Argument], outs: Sequence[GPUArray]
) -> Launcher | None:
    """A function that runs the formula on arguments of this form; None if they need the portable version."""
    if (arrange := arrangerFor(outs)) is None:
        return None
    signature, size = signatureOf(args, outs[0]), outs[0].size
    key = signature, tuple(isinstance(arg, GPUArray) for arg in args), tuple(out.dtype for out in outs)
    if key not in kernels:
        kernels[key] = Kernel(writeKernel(formula, *key), "formula")
    kernel = kernels[key]

    def launch(args: Sequence[Any], outs: Sequence[GPUArray]) -> None:
        inputs = [arrange(arg) if isArray else arg for arg, (isArray, _) in zip(args, signature, strict=True)]
        kernel.overPacks(size, size, *inputs, *outs)

    return launch


def writeKernel(formula: Formula, signature: Signature, onDevice: Sequence[bool], outTypes: Sequence[np.dtype]) -> str:
    parameters, loads, body, stores = ["Index count", "Index packs"], [], [], []
    for n, ((isArray, dtype), isOnDevice) in enumerate(zip(signature, onDevice, strict=True)):
        kind = typeName(dtype)
        if isArray:
            parameters.append(f"const Pack<{kind}> *in{n}")
            loads.append(f"const Pack<{kind}> pack{n} = in{n}[i];")
            body.append(f"const {kind} raw{n} = pack{n}.at[k];")
        elif isOnDevice:
            parameters.append(f"const {kind} *in{n}")
            loads.append(f"const {kind} raw{n} = *in{n};")
        else:
            parameters.append(f"{kind} raw{n}")

    body += statements(formula, signature, lambda operation: operation.cuda or operation.c, _literal)
    for n, (number, kind) in enumerate(zip(formula.results, map(typeName, outTypes), strict=True)):
        parameters.append(f"Pack<{kind}> *out{n}")
        loads.append(f"Pack<{kind}> result{n};")
        body.append(f"result{n}.at[k] = ({kind})v{number};")
        stores.append(f"out{n}[i] = result{n};")
    parts = {"loads": _indented(loads, 8), "body": _indented(body, 12), "stores": _indented(stores, 8)}
    return KERNEL.format(parameters=", ".join(parameters), **parts)


@np.errstate(over="ignore")
def _literal(value: float) -> str:
    """By its bits, since NVRTC has no names for infinity and NaN."""
    return f"__uint_as_float({np.float32(value).view(np.uint32):#x}u)"


def _indented(lines: list[str], spaces: int) -> str:
    return "\n".join(" " * spaces + line for line in lines)
