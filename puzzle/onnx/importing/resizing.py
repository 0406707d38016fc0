"""The rule for Resize: the tuned op where it does the same, and else one axis at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.onnx.importing.values import Integers, Rules, Value, axesOf, integers, require, traced
from puzzle.ops.resample import Resample

# Where in the input an output lies, from its position, the scale and the two sizes.
PLACES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda x, scale, size, out: x / scale,
    "half_pixel": lambda x, scale, size, out: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, scale, size, out: (size - out / scale) / 2 + (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, size, out: ((x + 0.5) / scale - 0.5) * (out > 1),
    "tf_half_pixel_for_nn": lambda x, scale, size, out: (x + 0.5) / scale,
    "align_corners": lambda x, scale, size, out: x * (size - 1) / max(out - 1, 1),
}
ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# By the mode or the rounding, and the coordinates, those of the op.
TUNED = {
    ("linear", "asymmetric"): "asymmetric",
    ("linear", "half_pixel"): "halfPixel",
    ("linear", "pytorch_half_pixel"): "halfPixel",
    ("linear", "align_corners"): "alignCorners",
    ("floor", "asymmetric"): "asymmetric",
    ("round_prefer_ceil", "half_pixel"): "halfPixel",
}


def resize(
    x: Value,
    roi: Value = None,
    scales: Value = None,
    sizes: Value = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Integers = (),
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    coordinates, x = coordinate_transformation_mode, traced(x)
    require(
        coordinates in PLACES and mode in ("nearest", "linear", "cubic"), f"{mode} by {coordinates} is not supported"
    )
    factors, shape = _resized(x.shape, axesOf(axes, x.ndim), scales, integers(sizes), keep_aspect_ratio_policy)
    steps = [step for step in zip(range(x.ndim), factors, x.shape, shape, strict=True) if step[1] != 1]
    if coordinates == "align_corners" and not x.trace.servesAnySize:
        isWhole = all(math.isclose(scale * size, out, rel_tol=1e-6) for _, scale, size, out in steps)
        require(
            isWhole, "runtimes disagree on align_corners with a scale that gives no whole size; export it with sizes"
        )

    tuned = TUNED.get((nearest_mode if mode == "nearest" else mode, coordinates))
    isPlain = all(out != size and (out > 1 or coordinates != "pytorch_half_pixel") for _, _, size, out in steps)
    suits = 3 <= x.ndim <= 5 and factors[:2] == [1, 1] and x.dtype.kind == "f" and not antialias
    if tuned and suits and (isPlain or x.trace.servesAnySize):
        isSized = integers(sizes) and keep_aspect_ratio_policy == "stretch"
        return (Resample(mode, tuned, size=shape[2:]) if isSized else Resample(mode, tuned, scale=tuple(factors[2:])))(
            x
        )

    for axis, scale, size, out in steps:
        places = PLACES[coordinates](np.arange(out), scale, size, out)
        if mode == "nearest":
            x = np.take(x, ROUNDINGS[nearest_mode](places.round(9)).clip(0, size - 1).astype(np.int64), axis)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            matrix = _blending(places, size, min(scale, 1) if antialias else 1, cubic, bool(exclude_outside))
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis).astype(x.dtype)
    return x


def _resized(
    shape: tuple[int, ...], axes: Integers, scales: Value, sizes: Integers, policy: str
) -> tuple[list[float], tuple[int, ...]]:
    """The scale and the new size of each axis."""
    axes = axes or range(len(shape))
    if sizes:
        given = [wanted / shape[axis] for axis, wanted in zip(axes, sizes, strict=True)]
        if policy != "stretch":
            given = [{"not_larger": min(given), "not_smaller": max(given)}[policy]] * len(given)
    else:
        given = np.asarray(scales, np.float32).tolist()
    require(min(given) > 0, f"expected scales above zero, got {given}")
    byAxis = dict(zip(axes, given, strict=True))
    factors = [byAxis.get(axis, 1.0) for axis in range(len(shape))]
    whole = (lambda size: math.floor(size + 0.5)) if sizes else math.floor
    return factors, tuple(whole(size * scale) for size, scale in zip(shape, factors, strict=True))


def _blending(places: np.ndarray, size: int, squeeze: float, cubic: float | None, excludesOutside: bool) -> np.ndarray:
    """The matrix (in, out). A `squeeze` below one widens the filter, and `cubic` is Keys' coefficient."""
    reach = math.ceil((1 if cubic is None else 2) / squeeze)
    sources = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    gap = abs(sources - places[:, None]) * squeeze
    if cubic is None:
        weights = np.maximum(1 - gap, 0)
    else:
        near, far = ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1, cubic * (((gap - 5) * gap + 8) * gap - 4)
        weights = np.where(gap <= 1, near, far * (gap < 2))
    if excludesOutside:
        weights *= (sources >= 0) & (sources < size)
    matrix = np.zeros((size, len(places)))
    np.add.at(matrix, (sources.clip(0, size - 1), np.arange(len(places))[:, None]), weights / weights.sum(1)[:, None])
    return matrix


RULES: Rules = {"Resize": resize}
