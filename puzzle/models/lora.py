"""Low-rank adaptation (Hu et al., 2022): training a small change to each of some frozen layers."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np

from puzzle.checkpoint.tensors import listed
from puzzle.containers import Model
from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.errors import ModuleError
from puzzle.modules import Linear, Module
from puzzle.plan.trace import Array

M = TypeVar("M", bound=Module)


class LoRA(Model):
    """y = base(x) + up(down(x)) * alpha / rank, where `down` has `rank` outputs. `up` starts at zero."""

    def __init__(self, base: Linear, rank: int = 8, alpha: float = 16.0) -> None:
        super().__init__()
        insize, outsize = base._currentSizes()
        self.rank, self.alpha = wholeNumber("LoRA", "rank", rank), realNumber("LoRA", "alpha", alpha)
        self.base = base
        self.down = Linear(insize, rank, wscale=insize**-0.5, useBias=False, initscheme="uniform")
        self.up = Linear(rank, outsize, wscale=0.0, useBias=False, initscheme="uniform")
        self.calcMode(base.calctype)

    def forward(self, x: Array) -> Any:
        return self.base(x) + self.up(self.down(x) * (self.alpha / self.rank))

    def mergedWeights(self) -> np.ndarray:
        """The W with which `base` alone would give the same."""
        change: np.ndarray = self.down.W.get().astype(np.float64) @ self.up.W.get() * (self.alpha / self.rank)
        merged: np.ndarray = self.base.W.get() + (change.T if self.base.transpose else change)
        return merged.astype(self.base.W.dtype)


def addLora(net: M, layers: str | Iterable[str] = ("query", "value"), rank: int = 8, alpha: float = 16.0) -> M:
    """Freeze a net, and give some of its Linears a trainable change of low rank, which starts at nothing.

    `layers` are the ends of their paths, and may have wildcards: "query", "feedForward.*" or "blocks.5.*". A head that
    `pretrained` has just made stays trainable. Call this before the optimizer's `setupOn`. It returns the net.
    """
    wholeNumber("addLora", "rank", rank), realNumber("addLora", "alpha", alpha)
    if any(isinstance(layer, LoRA) for _, layer in net._walk()):
        raise ModuleError(f"addLora: {net} has LoRA already; call mergeLora first")
    linears = {path: layer for path, layer in net._walk() if isinstance(layer, Linear) and path}
    chosen: dict[str, Linear] = {}
    for pattern in [layers] if isinstance(layers, str) else list(layers) or [""]:
        if not (found := {path: x for path, x in linears.items() if fnmatchcase(f".{path}", f"*.{pattern}")}):
            raise ModuleError(
                f"addLora: {pattern!r} ends the path of no Linear; the net has {listed([*linears]) or 'none'}"
            )
        chosen |= found
    holders = net.getVarTable()
    if tied := [path for path, layer in chosen.items() if len(holders[layer.getVar("W")]) > 1]:
        raise ModuleError(
            f"addLora: the W of {tied[0]!r} is tied to another layer's, so its change could not be merged"
        )

    newLayers = [layer for path, layer in net._walk() if path in getattr(net, "newLayers", ())]
    net.freeze()
    for layer in newLayers:
        layer.unfreeze()
    adapters = {id(layer): LoRA(layer, rank, alpha) for layer in chosen.values()}
    for adapter in adapters.values():
        adapter.trainMode() if adapter.base.train else adapter.evalMode()
    _replace(net, adapters)
    return net


def mergeLora(net: M) -> M:
    """Add each change that `addLora` began to its Linear, which takes its old place. It returns the net, unfrozen."""
    if not (adapters := [layer for path, layer in net._walk() if isinstance(layer, LoRA) and path]):
        raise ModuleError(f"mergeLora: {net} has no LoRA in it")
    merged = [adapter.mergedWeights() for adapter in adapters]
    _replace(net, {id(adapter): adapter.base for adapter in adapters})
    for adapter, weights in zip(adapters, merged, strict=True):
        adapter.base.W.set(weights)
    return net.unfreeze()


def _replace(net: Module, replacements: dict[int, Any]) -> None:
    """Of the layers with these ids, wherever the net holds them."""

    def replaced(held: Any) -> Any:
        if isinstance(held, dict):
            return {key: replaced(item) for key, item in held.items()}
        return type(held)(map(replaced, held)) if type(held) in (list, tuple) else replacements.get(id(held), held)

    for _, parent in list(net._walk()):
        children: Any = parent._children() or {}
        names = [name for name, child in children.items() if id(child) in replacements]
        if names and isinstance(parent, Model):
            for name, places in dict(parent._heldLayers).items():
                if any(id(layer) in replacements for _, layer in places):
                    setattr(parent, name, replaced(getattr(parent, name)))
        else:
            for name in names:
                children[name] = replacements[id(children[name])]
