"""Signatures as text, and the ways in which a new one can break the calls of an old one."""

import ast
import enum
import functools
import inspect
from inspect import Parameter

import numpy as np

from puzzle.gpuarray import globalRng

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
UNKNOWN = "(*args, **kwargs)"  # What a wrapper shows.
DUNDERS_WITH_KEYWORDS = ("__call__", "__array__", "__dlpack__")


class Source(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def valueText(value):
    """An expression that does not depend on addresses or on where a class is defined."""
    if value is globalRng:
        return "globalRng"
    if isinstance(value, enum.Enum):
        return repr(value.value) if isinstance(value, str) else f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return value.name
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    return f"{type(value).__name__}()" if repr(value).startswith("<") else repr(value)


def signatureText(function, dropsSelf=False, name=""):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # An exception's, for one.
        return UNKNOWN
    if dropsSelf and parameters and parameters[0].kind in POSITIONAL:
        del parameters[0]
    isOperator = name.startswith("__") and name not in DUNDERS_WITH_KEYWORDS  # Python calls it by position.
    plain = [
        Parameter(
            old.name,
            Parameter.POSITIONAL_ONLY if isOperator and old.kind in POSITIONAL else old.kind,
            default=old.default if old.default is old.empty else Source(valueText(old.default)),
        )
        for old in parameters
    ]
    return str(inspect.Signature(plain))


@functools.cache
def parametersIn(text):
    args = ast.parse(f"def f{text}: ...").body[0].args
    positional = [(arg, Parameter.POSITIONAL_ONLY) for arg in args.posonlyargs]
    positional += [(arg, Parameter.POSITIONAL_OR_KEYWORD) for arg in args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    rows = [(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    rows.append((args.vararg, Parameter.VAR_POSITIONAL, None))
    rows += [(arg, Parameter.KEYWORD_ONLY, value) for arg, value in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    rows.append((args.kwarg, Parameter.VAR_KEYWORD, None))
    return [
        Parameter(arg.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for arg, kind, default in rows
        if arg
    ]


def successorOf(old, position, parameters):
    """The parameter that now takes what callers gave to `old`, in every way that they could give it."""
    if old.kind is Parameter.KEYWORD_ONLY:
        kinds = (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        return next((new for new in parameters if new.name == old.name and new.kind in kinds), None)
    if old.kind is Parameter.VAR_KEYWORD:
        return next((new for new in parameters if new.kind is old.kind), None)
    if position >= len(parameters):
        return None
    new = parameters[position]
    if old.kind is Parameter.POSITIONAL_ONLY:
        return new if new.kind in POSITIONAL else None
    return new if new.kind is old.kind and (new.name == old.name or old.kind in VARIADIC) else None


def breaches(oldText, newText, changedDefaults):
    """`changedDefaults` has, by argument, another default that is allowed."""
    if oldText in (newText, UNKNOWN):
        return
    parameters, successors = parametersIn(newText), set()
    for position, old in enumerate(parametersIn(oldText)):
        if (new := successorOf(old, position, parameters)) is None:
            yield f"the argument {old.name!r} is gone, renamed or moved; it now takes {newText}"
            return
        successors.add(new.name)
        if old.default is not old.empty and new.default not in (old.default, changedDefaults.get(old.name)):
            now = "gone" if new.default is new.empty else new.default
            yield f"the default of {old.name!r} was {old.default}, and is {now}"
    for new in parameters:
        if new.name not in successors and new.default is new.empty and new.kind not in VARIADIC:
            yield f"the new argument {new.name!r} has no default"
