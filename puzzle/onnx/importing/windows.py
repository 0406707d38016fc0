"""Rules for convolution and pooling."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from puzzle.kernels.conv import Convolution
from puzzle.kernels.window import Window
from puzzle.onnx.importing.values import Integers, Rules, Value, filled, require, traced
from puzzle.ops.arrange import Pad
from puzzle.ops.conv import Conv, Deconv
from puzzle.ops.pool import AvgPool, MaxPool

Margins = tuple[tuple[int, int], ...]


def _geometry(
    x: Value,
    kernel_shape: Integers,
    strides: Integers = (),
    dilations: Integers = (),
    pads: Integers = (),
    auto_pad: str = "NOTSET",
) -> tuple[Window, Margins]:
    """The window without padding, and what to add before and after each axis."""
    rank = len(kernel_shape)
    require(1 <= rank == x.ndim - 2 <= 3, f"a window of {tuple(kernel_shape)} cannot slide over shape {x.shape}")
    require(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad cannot be {auto_pad!r}")
    window = Window(tuple(kernel_shape), tuple(strides or [1] * rank), (0,) * rank, tuple(dilations or [1] * rank))
    if auto_pad.startswith("SAME"):
        margins = replace(window, same=True).margins(x.shape[2:])
        return window, margins if auto_pad == "SAME_UPPER" else tuple((after, before) for before, after in margins)
    pads = pads or [0] * 2 * rank
    return window, tuple(zip(pads[:rank], pads[rank:], strict=True))


def _isEven(margins: Margins) -> bool:
    return all(before == after for before, after in margins)


def _padded(x: Value, fill: float, **attributes: Any) -> tuple[Value, Window]:
    """The kernels pad both ends alike, so any other margins are added first."""
    window, margins = _geometry(x := traced(x), **attributes)
    if attributes.get("auto_pad") == "SAME_UPPER" and x.trace.servesAnySize:
        return x, replace(window, same=True)
    if _isEven(margins):
        return x, replace(window, pad=tuple(before for before, _ in margins))
    return Pad(margins, fill)(x), window


def _filters(x: Value, w: Value, b: Value, maps: tuple[int, int], attributes: dict[str, Any]) -> tuple[Value, Value]:
    """`maps` are those of the input and the output. The kernels take a line's filters as images of height one."""
    size = w.shape[2:]
    require(
        tuple(attributes.setdefault("kernel_shape", size)) == size, f"kernel_shape is not that of its filters, {size}"
    )
    require(x.shape[1] == maps[0], f"expected data with {maps[0]} maps, got shape {x.shape}")
    require(b is None or b.shape == (maps[1],), f"expected a bias of shape ({maps[1]},)")
    return traced(w.reshape(*w.shape[:2], 1, -1) if w.ndim == 3 else w), traced(b)


def convolve(x: Value, w: Value, b: Value = None, *, group: int = 1, cache: Any, **attributes: Any) -> Value:
    cache = cache if getattr(w, "values", None) is not None and w.ndim > 3 else None  # Others are new at each step.
    w, b = _filters(x, w, b, (w.shape[1] * group, len(w)), attributes)
    x, window = _padded(x, 0.0, **attributes)
    return Conv(Convolution(window, group), group > 1 and w.shape[1] == 1)(x, w, b, cache)


def deconvolve(
    x: Value,
    w: Value,
    b: Value = None,
    *,
    group: int = 1,
    output_padding: Integers = (),
    output_shape: Integers = (),
    **attributes: Any,
) -> Value:
    w, b = _filters(x, w, b, (len(w), w.shape[1] * group), attributes)
    window, margins = _geometry(x := traced(x), **attributes)
    postpad, rule = tuple(output_padding or [0] * len(margins)), attributes.get("auto_pad", "")
    if output_shape or rule.startswith("SAME"):
        wanted = output_shape or [size * stride for size, stride in zip(x.shape[2:], window.stride, strict=True)]
        excess = [a + b - c for a, b, c in zip(window.inputSize(x.shape[2:]), postpad, wanted, strict=True)]
        starts = [max(total, 0) // 2 if rule == "SAME_UPPER" else -(-max(total, 0) // 2) for total in excess]
        margins = tuple((start, total - start) for start, total in zip(starts, excess, strict=True))
    require(min(postpad) >= 0, f"output_padding cannot be {postpad}")
    # The op takes as much from both ends. What the far end should have kept, its postpad gives back.
    postpad = tuple(extra + before - after for extra, (before, after) in zip(postpad, margins, strict=True))
    window = replace(window, pad=tuple(before for before, _ in margins))
    y = Deconv(Convolution(window, group), tuple(max(extra, 0) for extra in postpad))(x, w, b)
    return y[(..., *(slice(min(extra, 0) or None) for extra in postpad))] if min(postpad) < 0 else y


def _pooling(x: Value, fill: float, ceil: int, attributes: dict[str, Any]) -> tuple[Value, Window]:
    padded, window = _padded(x, fill, **attributes)
    if ceil and attributes.get("auto_pad", "NOTSET") == "NOTSET":
        require(padded.shape == x.shape, "ceil_mode is not supported with pads that differ between the ends")
        window = replace(window, ceil=True)
    return padded, window if padded.trace.servesAnySize else window.simplified(padded.shape[2:])


def maxPool(x: Value, *, ceil_mode: int = 0, storage_order: int = 0, outputs: int, **attributes: Any) -> Value:
    require(outputs == 1, "its output Indices is not supported")
    x, window = _pooling(x, -math.inf, ceil_mode, attributes)
    return MaxPool(window)(x)


def averagePool(x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any) -> Value:
    padded, window = _pooling(x, 0.0, ceil_mode, attributes)
    op = AvgPool(window, bool(count_include_pad))
    if count_include_pad or padded.shape == x.shape:
        return op(padded)
    return np.divide(op(padded), op(_padded(filled((1, 1, *x.shape[2:]), 1, x.dtype), 0.0, **attributes)[0]))


RULES: Rules = {"Conv": convolve, "ConvTranspose": deconvolve, "MaxPool": maxPool, "AveragePool": averagePool}
