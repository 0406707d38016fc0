"""Telling of state that a net uses, but would not train or save as the user expects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from puzzle.core.notices import isFirstTime, warn, warnOnce
from puzzle.modules.forwards import hasIgnoredForward
from puzzle.variable import Variable

if TYPE_CHECKING:
    from puzzle.modules.module import Module

MOST_SEARCHED = 1000  # A longer list holds data, not layers.


def tellOfLooseState(net: Module) -> None:
    """Of variables that the net holds but does not own, and of those that share an array without being tied."""
    table = net.getVarTable()
    for holder, name, held in _heldBy(net):
        isVariable = isinstance(held, Variable)
        if any(var not in table and not var.frozen for var in ([held] if isVariable else held.getVarTable())):
            fault = f"what it keeps in {name!r} is no part of the net, so is neither trained nor saved"
            cure = "append it to a Container, or freeze() it if it is fixed"
            warnOnce(holder, name, f"{fault}; {'register it with setVar' if isVariable else cure}")

    for _, module in net._walk():
        if hasIgnoredForward(type(module)):
            cure = "have it call super().forward, or subclass Container; or rename it, if it has another purpose"
            warnOnce(module, "forward", f"calling it runs its base class's pass, and not its own forward; {cure}")

    owners: dict[int, str] = {}
    for var, (path, *_) in table.items():
        if (first := owners.setdefault(id(var.data), path)) != path:
            cure = "tie them with second.setVar(name, first.getVar(name)), or give one a copy()"
            warnOnce(net, "aliases", f"{first!r} and {path!r} are two variables with one array; {cure}")


def tellOfLooseModes(net: Module) -> None:
    """Of layers that the net's eval mode has not reached."""
    for holder, name, held in _heldBy(net):
        layers = () if isinstance(held, Variable) else held._walk()
        if any(layer._dependsOnMode and layer.train and not layer.frozen for _, layer in layers):
            cure = "append it to a Container, or pass evalMode on to it"
            warnOnce(holder, f"mode of {name}", f"what it keeps in {name!r} has stayed in train mode; {cure}")


def tellOfEvalMode(net: Module) -> None:
    """Before a backward pass that was asked for the variables' gradients. One warning stands for the whole net."""
    idle = [x for _, x in net._walk() if not x.train and any(var._learns for var in x.vars.values())]
    untold = []
    for module in idle:
        if isFirstTime(module, "eval mode"):
            untold.append(module)
            module._droppedGradients = None
        elif module._droppedGradients is not None:
            module._droppedGradients = True
    if untold:
        others = f", nor do those of {len(untold) - 1} more layers" * (len(untold) > 1)
        cure = "call trainMode() to train it; or freeze() it, or give backward updParamGrads=False, if that is meant"
        warn(untold[0], f"it is in eval mode, so its variables get no gradient{others}; {cure}")


def tellOfStepInEvalMode(net: Module) -> None:
    """The one warning of a backward pass in eval mode may have been spent on a harmless one, such as a saliency map."""
    if not net.train and any(module._droppedGradients for _, module in net._walk()):
        warnOnce(net, "step", "it takes a step in eval mode, in which its variables get no gradient; call trainMode()")


def tellOfMissingGradients(module: Module) -> None:
    """After the first backward pass of a user's module that has no `accGradParams`."""
    if isFirstTime(module, "gradients"):
        for name, var in module.vars.items():
            if var._learns and var.grad is not None and not var.grad.get().any():
                warn(module, f"its variable {name} gets no gradient; define accGradParams, or give it withgrad=False")


def _heldBy(net: Module) -> Iterator[tuple[Module, str, Any]]:
    """The variables, and the modules outside the net, that are plain attributes of its own, or items of such."""
    inside = {id(module): module for _, module in net._walk()}
    for holder in inside.values():
        for name, value in list(vars(holder).items()):
            if not (name == "_call" or (holder._builtIn and name.startswith("_"))):
                yield from ((holder, name, item) for item in _partsOf(value, 2) if id(item) not in inside)


def _partsOf(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Variable) or hasattr(type(value), "getVarTable"):
        yield value
    elif depth and isinstance(value, list | tuple | dict) and len(value) <= MOST_SEARCHED:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _partsOf(item, depth - 1)
