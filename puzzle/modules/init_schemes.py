"""Initial weights, drawn from NumPy's global generator."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import realNumber
from puzzle.core.array import Shape
from puzzle.core.notices import warn
from puzzle.errors import ModuleError
from puzzle.variable import aboutToBeLoaded

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

CHUNK = 1 << 20  # NumPy draws float64; in chunks, a large layer needs no copy of twice its size.


class InitScheme(StrEnum):
    """With f the fan: xavierUniform is U(+-sqrt(3/f)); xavier and xavierNormal N(0, 1/f); he N(0, 2/f);
    gaussian N(0, wscale^2); uniform U(+-wscale). `none` means no preference, never raw memory.
    """

    none = "none"
    xavier = "xavier"
    xavierUniform = "xavier_uniform"
    xavierNormal = "xavier_normal"
    he = "he"
    gaussian = "gaussian"
    uniform = "uniform"


# A name, or a name and the fan that it goes by: "in", "out" or "avg".
Scheme = str | tuple[str | None, str] | None


def createTensorWithScheme(
    scheme: Scheme,
    shape: Shape,
    wscale: float,
    factorShape: Shape | None = None,
    factorTranspose: bool = False,
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Draw an array of `shape`. The fans are those of `factorShape` if given, swapped if `factorTranspose`.

    A matrix is (in, out); a filter bank is (out, in, *size).
    """
    try:
        name, side = scheme if isinstance(scheme, tuple | list) else (scheme, "in")
        kind = InitScheme.none if name is None else InitScheme(name)
        fanIn, fanOut = _fans(factorShape or shape)[:: -1 if factorTranspose else 1]
        fan = {"in": fanIn, "out": fanOut, "avg": (fanIn + fanOut) / 2}[side]
    except (ValueError, KeyError):
        raise ModuleError(
            f"initscheme must be one of {', '.join(InitScheme)}, alone or paired with in, out or avg; got {scheme!r}"
        ) from None

    if kind in (InitScheme.gaussian, InitScheme.uniform):
        realNumber(f"initscheme {kind}", "wscale", wscale)

    if isinstance(wscale, bool) and not aboutToBeLoaded.get():
        warn(
            "initscheme", f"wscale is {wscale}, which looks meant for another argument; name it, as in useBias={wscale}"
        )
    reserveWeights(shape)
    weights = np.zeros(shape, dtype)
    for start in range(0, 0 if aboutToBeLoaded.get() else weights.size, CHUNK):
        chunk = weights.reshape(-1)[start : start + CHUNK]
        chunk[...] = _draw(kind, fan, wscale, chunk.size)
    return weights


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) <= 2:
        return shape[0], shape[-1]
    return shape[1] * math.prod(shape[2:]), shape[0] * math.prod(shape[2:])


def _draw(kind: InitScheme, fan: float, wscale: float, count: int) -> np.ndarray:
    match kind:
        case InitScheme.gaussian:
            return np.random.normal(0.0, wscale, count)
        case InitScheme.uniform:
            return np.random.uniform(-wscale, wscale, count)
        case InitScheme.he:
            return np.random.normal(0.0, math.sqrt(2 / fan), count)
        case InitScheme.xavier | InitScheme.xavierNormal:
            return np.random.normal(0.0, math.sqrt(1 / fan), count)
        case _:
            return np.random.uniform(-math.sqrt(3 / fan), math.sqrt(3 / fan), count)
