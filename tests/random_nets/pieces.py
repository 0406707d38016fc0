"""A piece is a pair: a module of ours, and the same as a function of PyTorch's tensors."""

import functools
from dataclasses import dataclass, field

from puzzle import modules as m
from puzzle.containers import Parallel, Sequential
from tests.random_nets.oracle import torch


@dataclass(eq=False)
class Weight:
    """PyTorch's side of a Variable."""

    value: torch.Tensor
    spread: float
    frozen: bool = False
    learnRate: float = 1.0
    steps: int = 0
    state: dict = field(default_factory=dict)


@dataclass(eq=False)
class Layer:
    """PyTorch's side of a module that has a state."""

    name: str
    weights: dict
    options: dict = field(default_factory=dict)
    statistics: dict = field(default_factory=dict)
    batches: int = 0
    frozen: bool = False

    def __getitem__(self, key):
        return self.weights[key].value if key in self.weights else None


def chain(pieces):
    net = Sequential()
    net.extend([module for module, _ in pieces])
    return net, lambda x: functools.reduce(lambda y, piece: piece[1](y), pieces, x)


def sideBySide(pieces):
    net = Parallel()
    net.extend([module for module, _ in pieces])
    return net, lambda xs: [function(x) for (_, function), x in zip(pieces, xs, strict=True)]


def fork(pieces):
    return [(m.Replicate(len(pieces)), lambda x: [x] * len(pieces)), sideBySide(pieces)]


def swap(first, second):
    return m.SwapAxes(first, second), lambda x: x.transpose(first, second)
