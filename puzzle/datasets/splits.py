"""Splitting, shuffling and balancing samples. All follow NumPy's global generator, and so `puzzle.seed`."""

import copy
from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import GPUArray
from puzzle.datasets.holders import checkConvertible, countSamples
from puzzle.errors import DatasetError


def splitData(
    data: Any,
    labels: Any = None,
    dim: int = 0,
    validation: float = 0.1,
    permutation: bool = True,
    uniformVal: bool = True,
) -> tuple[Any, ...]:
    """Return copies: the training data and the validation data, then the labels of each if there are labels.

    The share `validation` of the samples, rounded down, is set aside: the first ones, unless `permutation`
    shuffles them. With labels, each class gives that share of the smallest class if `uniformVal`, or else of
    itself. `dim`, unless it is 0, is the number of classes, against which the labels are checked.
    """
    share = realNumber("splitData", "validation", validation, 1, DatasetError)
    count = countSamples("splitData", data, labels)
    classes = np.zeros(count, int) if labels is None else classesOf("splitData", labels, dim)
    order = np.random.permutation(count) if permutation else np.arange(count)
    groups = _groups(classes[order])
    smallest = min(map(len, groups))

    aside = np.zeros(count, bool)
    for group in groups:
        aside[group[: int(share * (smallest if uniformVal else len(group)) + 1e-9)]] = True  # 0.29 * 100 < 29
    if share and not aside.any():
        whole = f"{count} samples" if labels is None else f"each class, of which the smallest has {smallest},"
        cure = "; try uniformVal=False" if uniformVal and len(groups) > 1 else ""
        raise DatasetError(f"splitData: a share of {share:g} of {whole} leaves nothing for validation{cure}")
    sources = [_inMemory(source) for source in (data, labels) if source is not None]
    return tuple(_rows(source, rows) for source in sources for rows in (order[~aside], order[aside]))


def permutateData(data: Any, labels: Any = None, constantMemory: bool = False) -> tuple[Any, Any]:
    """Shuffle data and labels alike, in place, and return both.

    `constantMemory` gives the same order without a copy of the data, by moving one sample at a time.
    """
    count = countSamples("permutateData", data, labels)
    targets = [data] if labels is None or labels is data else [data, labels]
    for target in targets:
        if not _isWritable(target):
            raise DatasetError(
                f"permutateData: expected lists or arrays that can be changed in place, got a {type(target).__name__} "
                "that cannot; pass a copy, such as numpy.array(data)"
            )
    targets = [part for target in targets for part in _partsOf(target)]
    order = np.random.permutation(count)
    if constantMemory:
        _moveInCycles(targets, order)
    else:
        for target, shuffled in [(target, _rows(_inMemory(target), order)) for target in targets]:
            target[:] = shuffled
    return data, labels


def replicateData(data: Any, labels: Any, dim: int = 0, permutation: bool = True) -> tuple[Any, Any]:
    """Return copies of the data and labels in which every class is as large as the largest.

    A class's samples are repeated in turn. The repeats follow the originals, unless `permutation` shuffles all.
    """
    count = countSamples("replicateData", data, labels)
    groups = _groups(classesOf("replicateData", labels, dim))
    largest = max(map(len, groups))
    rows = np.concatenate([np.arange(count), *(np.resize(group, largest - len(group)) for group in groups)])
    if permutation:
        np.random.shuffle(rows)
    return _rows(_inMemory(data), rows), _rows(_inMemory(labels), rows)


def classesOf(owner: object, labels: Any, dim: int) -> np.ndarray:
    """The labels as a vector. Only with `dim` must they start at 0, since a hinge's are -1 and 1."""
    wholeNumber(owner, "dim", dim, 0, DatasetError)
    checkConvertible(owner, labels)
    classes = np.asarray(_inMemory(labels))
    if classes.dtype == object:  # As a frame of nullable integers gives.
        classes = np.array(classes.tolist())
    kind = classes.dtype.kind
    whole = kind in "biu" or (kind == "f" and np.isfinite(classes).all() and not (classes % 1).any())
    if not whole or not classes.ndim or classes.size != len(classes):
        raise DatasetError(
            f"{owner}: expected one whole number as each sample's label, got {classes.dtype} of shape {classes.shape}"
        )
    if dim and (stray := classes[(classes < 0) | (classes >= dim)]).size:
        raise DatasetError(f"{owner}: expected labels from 0 to {dim - 1}, got {stray[0]}")
    return classes.ravel().astype(np.int64)


def _groups(classes: np.ndarray) -> list[np.ndarray]:
    """The positions of each class that occurs."""
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)


def _inMemory(source: Any) -> Any:
    if isinstance(source, GPUArray):
        return source.get()
    return source if isinstance(source, list | tuple | np.ma.MaskedArray) else np.asarray(source)


def _rows(source: Any, rows: np.ndarray) -> Any:
    return source[rows] if isinstance(source, np.ndarray) else [source[row] for row in rows]


def _partsOf(target: Any) -> list[Any]:
    """A mask moves with its values. Assigning to the whole would leave a hard one in place."""
    if isinstance(target, np.ma.MaskedArray):
        return [target.data, target.mask] if target.mask.ndim else [target.data]
    return [target]


def _isWritable(target: Any) -> bool:
    if isinstance(target, np.ndarray):
        return target.flags.writeable
    return isinstance(target, list) or getattr(getattr(target, "file", None), "mode", None) == "r+"  # Or in HDF5.


def _moveInCycles(targets: list[Any], order: np.ndarray) -> None:
    done = np.zeros(len(order), bool)
    for start in range(len(order)):
        if done[start]:
            continue
        held = [target[start] if isinstance(target, list) else copy.copy(target[start]) for target in targets]
        row = start
        while not done[row]:
            done[row], source = True, int(order[row])
            for target, first in zip(targets, held, strict=True):
                target[row] = first if source == start else target[source]
            row = source
