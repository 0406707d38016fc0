"""Numbers that follow a free axis, as their values in each of the traces."""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from puzzle.errors import ExportError


class CannotFollowError(ExportError):
    """`values` has an item for each trace. Where they differ tells which axes are to blame."""

    def __init__(self, cause: str, values: Sequence[Any]) -> None:
        super().__init__(cause)
        self.values = values


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda a, b: each(function, a, b), lambda a, b: each(function, b, a)


@dataclasses.dataclass(frozen=True)
class Varying:
    """A rule may compute with it, and give it to the builder as an input. Any use that would fix it is refused."""

    values: tuple[Any, ...]

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)

    def refuse(self) -> NoReturn:
        raise CannotFollowError("ONNX needs a fixed size or setting for it", self.values)

    __bool__ = __index__ = __float__ = refuse


def each(function: Callable[..., Any], *operands: Any) -> Any:
    """The function of plain numbers, in each trace."""
    count = max(len(x.values) if isinstance(x, Varying) else 1 for x in operands)
    return merged(list(map(function, *(x.values if isinstance(x, Varying) else [x] * count for x in operands))))


def merged(items: Sequence[Any]) -> Any:
    """One op, shape or the like from that of each trace, with a `Varying` wherever their numbers differ."""
    first = items[0]
    if all(item is first or item == first or item != item and first != first for item in items):  # noqa: RUF021
        return first
    if all(isinstance(item, numbers.Real) for item in items):
        return Varying(tuple(items))
    if all(type(item) is type(first) for item in items):
        if isinstance(first, slice):
            return slice(*merged([(item.start, item.stop, item.step) for item in items]))
        if isinstance(first, tuple) and len(set(map(len, items))) == 1:
            return tuple.__new__(type(first), map(merged, zip(*items, strict=True)))
        if isinstance(first, dict) and all(item.keys() == first.keys() for item in items):
            return {key: merged([item[key] for item in items]) for key in first}
        if dataclasses.is_dataclass(first):
            result = object.__new__(type(first))  # Its constructor would check the fields, and intern an op.
            for field in dataclasses.fields(first):
                object.__setattr__(result, field.name, merged([getattr(item, field.name) for item in items]))
            return result
    raise CannotFollowError("it does one thing at some sizes and another at others", list(map(repr, items)))


def varyingIn(item: Any) -> list[Varying]:
    if isinstance(item, list | tuple):
        return [found for part in item for found in varyingIn(part)]
    return [item] if isinstance(item, Varying) else []
