"""A net's structure as JSON: PuzzleLib's blueprint, and the details that it leaves out."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from puzzle.checkpoint.protocol import Saved
from puzzle.checkpoint.values import Path, encode
from puzzle.core.array import GPUArray
from puzzle.core.configurable import laterOptionsOf
from puzzle.core.notices import warnOnce
from puzzle.registry import originOf, registeredName


def describe(net: Saved, paths: Mapping[int, Path] | None = None) -> dict[str, Any]:
    """`paths` has the whole net's modules, which arguments may refer to."""
    paths = pathsIn(net) if paths is None else paths
    blueprint = describeAlone(net, paths)
    if (children := net._children()) is not None:
        blueprint["modules"] = {name: describe(child, paths) for name, child in children.items()}
    return blueprint


def describeAlone(module: Saved, paths: Mapping[int, Path]) -> dict[str, Any]:
    arguments, exact = _savedArguments(module), not module._builtIn
    inFull = _standalone if module._isModel else None  # It may keep only copies or parts of the layers given to it.
    scheme = arguments and {name: encode(value, paths, exact, inFull=inFull) for name, value in arguments.items()}
    classname = (None if module._builtIn else registeredName(type(module))) or type(module).__name__
    return {"classname": classname, "scheme": scheme, **module._wiring()}


def _standalone(module: Saved) -> list[dict[str, Any]]:
    """Its blueprint, and those of its details that find its classes."""
    return [describe(module), _originsOf(module)]


def _originsOf(module: Saved) -> dict[str, Any]:
    children = {name: _originsOf(child) for name, child in (module._children() or {}).items()}
    return {"origin": None if module._builtIn else originOf(type(module)), "modules": children}


def pathsIn(net: Saved) -> dict[int, Path]:
    paths: dict[int, Path] = {id(net): ()}
    for _, module in net._walk():
        for name, child in (module._children() or {}).items():
            paths[id(child)] = (*paths[id(module)], name)
    return paths


def detailsOf(
    module: Saved, paths: Mapping[int, Path], holders: dict[int, list[Any]], isInUsers: bool = False
) -> dict[str, Any]:
    """A tree like the blueprint's, with the children in order. `holders` has the first place of each shared array."""
    isInUsers = isInUsers or not module._builtIn
    details: dict[str, Any] = {"calctype": np.dtype(module.calctype).name}
    if not module._builtIn:
        details["origin"] = originOf(type(module))
    if module.vars:
        details["variables"] = {name: [var.data.shape, var.data.dtype.name] for name, var in module.vars.items()}
    if (children := module._children()) is not None:
        details["modules"] = {name: detailsOf(child, paths, holders, isInUsers) for name, child in children.items()}
    elif module.attrs:
        details["attrs"] = {name: "device" if isinstance(x, GPUArray) else "host" for name, x in module.attrs.items()}
        for name, attr in module.attrs.items():
            place = [list(paths[id(module)]), name]
            if isinstance(attr, GPUArray) and holders.setdefault(id(attr), place) is not place:
                details.setdefault("sharedAttrs", {})[name] = holders[id(attr)]
    if isInUsers and (options := _changedOptions(module, paths)):
        details["options"] = options
    return details


def _savedArguments(module: Saved) -> dict[str, Any] | None:
    """A layer that uses no later option is saved without them, so that earlier versions can read it."""
    arguments, later = module._arguments(), laterOptionsOf(type(module)) if module._builtIn else {}
    unused = [name for name, usual in later.items() if arguments and np.array_equal(arguments.get(name, usual), usual)]
    return arguments and {name: value for name, value in arguments.items() if name not in unused}


def _changedOptions(module: Saved, paths: Mapping[int, Path]) -> dict[str, Any]:
    """A constructor of the user's own need not take them, or may be the one that makes the module."""
    options = {}
    for name in module._changedOptions:
        value = encode(getattr(module, name, None), paths, exact=True)
        if '"$missing"' not in json.dumps(value):
            options[name] = value
        elif not module._builtIn:  # Ours have it among their arguments, so `puzzle.load` will say so.
            fault = f"a checkpoint cannot hold its new {name}; assign it again after loading"
            warnOnce(module, f"saving {name}", fault)
    return options
