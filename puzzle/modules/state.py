"""`layer.W` and `norm.mean`: views of a module's `vars` and `attrs`, so that each value is kept in one place."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from puzzle.core.array import GPUArray, Shape, numbersIn, upload, wrapForeign
from puzzle.core.notices import warnOnce
from puzzle.core.row_labels import isPandas
from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.kernels.portable import asType
from puzzle.ops.op import currentTrace
from puzzle.variable import Variable

if TYPE_CHECKING:
    from puzzle.modules.module import Module

inUsersPass = ContextVar("inUsersPass", default=False)  # A pass of a module of the user's own is under way.


class StateView:
    """An instance's own attribute of the same name hides it, so modules without such state are not affected.

    A user's `forward` gets a stand-in for a variable, so that `self.W.T` and `2 * self.W` keep its gradient.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Module | None, owner: type | None = None) -> Any:
        if module is not None:
            if (var := module.vars.get(self.name)) is not None:
                trace = currentTrace.get()
                isForUser = trace is not None and trace.owner is not None and trace.owner._hasUsersForward
                return trace.weight(var.data) if isForUser else var.data
            if self.name in module.attrs:
                return module.attrs[self.name]
        raise AttributeError(f"{getattr(owner, '__name__', 'Module')!r} object has no attribute {self.name!r}")


def expose(module: Module, name: str) -> None:
    """Make `module.<name>` give the variable's array, or the attribute, of that name."""
    found = next((vars(cls)[name] for cls in type(module).__mro__ if name in vars(cls)), StateView(name))
    if isinstance(found, StateView):
        setattr(type(module), name, found)
        vars(module).pop(name, None)
    else:  # The class has a default or a property of its own there.
        object.__setattr__(module, name, module.vars[name].data if name in module.vars else module.attrs[name])


def exposeAgain(module: Module) -> None:
    """For a copy, or in a process whose classes have no views yet. What the original had assigned stays assigned."""
    for name in (*module.vars, *(module.attrs if module._holdsArrays else ())):
        isVariable, own = name in module.vars, vars(module).get(name)
        if own is not None and not isVariable:
            module.attrs[name] = own
        expose(module, name)
        if own is not None and isVariable and own is not getattr(module.vars[name], "data", None):
            vars(module)[name] = own


def assignWeight(module: Module, name: str, value: Any) -> None:
    """The variable gets the new array and keeps its ties, rates and optimizer's state. The old array is left alone."""
    var = module.vars[name]
    if value is var.data:
        expose(module, name)
    elif _isStandIn(module, name, value):
        object.__setattr__(module, name, value)
    elif isinstance(value, Variable):
        module.setVar(name, value)
    elif value is None:
        module._removeVar(name)
    elif not isinstance(value, GPUArray) or _isAlike(value.shape, var.data.shape):
        var.data = fitted(module, name, value, var.data)
        module.setVar(name, var)  # A subclass may keep views of it.
    else:
        fresh = Variable(value, withgrad=var.grad is not None, updater=var.updater, postUpdater=var.postUpdater)
        fresh.learnRate, fresh.momRate, fresh._wc, fresh.frozen = var.learnRate, var.momRate, var._wc, var.frozen
        module._resizeVar(name, fresh)
        warnOnce(module, name, f"{name} goes from shape {var.data.shape} to {value.shape}, as a new variable")


def _isStandIn(module: Module, name: str, value: Any) -> bool:
    """A user's own code may run on a view, or on a rounded or normalised form, and go on training the variable."""
    if inUsersPass.get():
        return True
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("puzzle."):
        frame = frame.f_back
    if module._builtIn or frame.f_locals.get("self") is not module or value is None:
        return False
    if isinstance(value, Variable):
        return value is module.vars[name]
    if not hasattr(value, "shape") or getattr(value, "_storage", None) is module.vars[name].data._storage:
        return True
    if not module._isBuilding:
        cure = f"if they should, call self.{name}.set(values) instead"
        warnOnce(module, name, f"its own code has assigned {name}, which training and saving do not follow; {cure}")
    return not module._isBuilding


def fittedStatistic(module: Module, name: str, value: Any, like: GPUArray) -> GPUArray:
    """A device array may have another size, as a pruned one does."""
    if isinstance(value, GPUArray) and value.ndim == like.ndim and value.shape != like.shape:
        warnOnce(module, name, f"{name} goes from shape {like.shape} to {value.shape}")
        return value
    return fitted(module, name, value, like)


def fitted(module: Module, name: str, value: Any, like: GPUArray) -> GPUArray:
    """The value as a device array that can stand for `like`; the very same array, if it can."""
    if isPandas(value):  # Its index may name the columns that the layer was trained on.
        order = module._trainedColumns.names.get("data 0", [])
        value = value.rename(index=str).loc[order] if sorted(order) == sorted(map(str, value.index)) else value
    if not isinstance(value := wrapForeign(value), GPUArray) or value.device is not like.device:
        value = upload(numbersIn(module, value, ModuleError), like.dtype, device=like.device)
    if not _isAlike(value.shape, like.shape):
        raise ModuleError(f"{module}: expected {name} of shape {like.shape}, got {value.shape}")
    array = contiguous(asType(value, like.dtype))
    return array if array.shape == like.shape else array.reshape(like.shape)


def _isAlike(first: Shape, second: Shape) -> bool:
    """Other toolkits keep a bias as (maps,), without our axes of one. A row is still not a column."""
    return first == second or (len(first) != len(second) and _squeezed(first) == _squeezed(second))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
