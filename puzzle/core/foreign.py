"""What NumPy, pandas and SciPy hold, as a plain array of numbers; or an error that says how to make one of it."""

import itertools
import numbers
import sys
from typing import Any

import numpy as np

from puzzle.errors import ArrayError

NUMERIC_KINDS = "biuf"
MOST_DIMENSIONS = 64  # NumPy's.
CODES = "turn it into numbers, as pandas' `.astype('category').cat.codes` does"
CURES = {
    "c": "give its `.real` and `.imag` parts as two arrays",
    "f": "use astype(np.float64)",
    "m": "divide it by a unit, such as np.timedelta64(1, 's')",
    "M": "subtract a start, and divide by a unit, such as np.timedelta64(1, 'D')",
    "V": "use numpy.lib.recfunctions.structured_to_unstructured",
    **dict.fromkeys("STU", f"for text, use astype(float) or {CODES}"),
}


def hostArray(source: Any) -> np.ndarray:
    if type(source) is not np.ndarray:
        if isSparse(source):
            raise ArrayError("a sparse matrix must be made dense, with toarray()")
        if "numpy.ma" in sys.modules and _hidesValues(source):
            raise ArrayError("a masked array's hidden values would count; use its filled(value), or drop those samples")
        source = _fromPandas(source) if hasattr(source, "iloc") else np.asarray(source)
    values: np.ndarray = _fromObjects(source) if source.dtype.kind == "O" else source
    numericType(values.dtype)
    return values


def isSparse(source: Any) -> bool:
    return hasattr(source, "nnz") and hasattr(source, "tocsr")


def numericType(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in NUMERIC_KINDS or dtype.itemsize > 8:
        cure = f"; {CURES[dtype.kind]}" if dtype.kind in CURES else ""
        raise ArrayError(f"expected booleans, integers or floats of up to 64 bits, got {dtype}{cure}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _hidesValues(source: Any) -> bool:
    items = [source]
    for _ in range(MOST_DIMENSIONS + 1):
        kinds = set(map(type, items))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) and any(map(_isMasked, items)):
            return True
        if list not in kinds and tuple not in kinds:
            break
        lists = {id(item): item for item in items if isinstance(item, list | tuple)}  # One may contain itself.
        items = list(itertools.chain.from_iterable(lists.values()))
    return False


def _isMasked(item: Any) -> bool:
    return isinstance(item, np.ma.MaskedArray) and not item.dtype.names and bool(np.ma.is_masked(item))


def _fromPandas(table: Any) -> np.ndarray:
    """Columns of mixed or nullable types would come as Python objects. Missing values become NaN."""
    if table.ndim == 1:
        return _fromColumn(table.name, table)
    if all(isinstance(dtype, np.dtype) for dtype in table.dtypes) and len(set(table.dtypes)) < 2:
        values: np.ndarray = table.to_numpy()
        if values.dtype.kind in NUMERIC_KINDS:
            return values
    return np.stack([_fromColumn(name, column) for name, column in table.items()], axis=1)


def _fromColumn(name: object, column: Any) -> np.ndarray:
    try:
        if column.dtype.kind in "cmM":
            raise TypeError("it holds " + ("complex numbers" if column.dtype.kind == "c" else "times"))
        if (values := np.asarray(column)).dtype.kind in NUMERIC_KINDS:
            return values
        if len(values) and np.ndim(values[0]):
            raise ArrayError(f"the column {name!r} holds sequences; np.stack them")
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        if isinstance(error, ArrayError):
            raise
        raise ArrayError(f"the column {name!r} is not numeric ({error}); drop it, or {CODES}") from None


def _fromObjects(values: np.ndarray) -> np.ndarray:
    """As `frame.values` gives floats beside booleans."""
    kinds = set(map(type, values.flat))
    for kind in kinds:
        if not issubclass(kind, numbers.Real | np.bool) and kind.__name__ != "Decimal":
            cure = "np.stack its items" if hasattr(kind, "__len__") and kind is not str else "fill or drop those"
            hint = f"; {CODES if kind is str else cure}" * bool(values.ndim)
            raise ArrayError(f"expected booleans, integers or floats, got object, of the class {kind.__name__}{hint}")
    try:
        return values.astype(np.int64 if all(issubclass(x, numbers.Integral | np.bool) for x in kinds) else np.float64)
    except OverflowError:
        raise ArrayError("it holds an integer that overflows 64 bits; use astype(float)") from None
