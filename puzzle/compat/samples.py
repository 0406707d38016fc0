"""`Converter.Examples.Common`: pictures and labels, as the converted nets for ImageNet take and give them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.compat.visual import loadImage
from puzzle.containers import Container
from puzzle.core.array import numbersIn
from puzzle.core.console import say
from puzzle.core.plotting import PathLike
from puzzle.datasets.reading import readAll, reading
from puzzle.errors import DatasetError, PuzzleError

VGG_MEANS = np.array([103.939, 116.779, 123.68], np.float32).reshape(1, 3, 1, 1)
MOST_LABEL_BYTES = 1 << 26


def loadSample(filename: PathLike, shape: Any = None) -> np.ndarray:
    """float32 (1, 3, H, W) from 0 to 255, in the order blue, green, red. `shape` is (width, height)."""
    pixels = loadImage(filename, shape, normalize=False)
    return np.array(np.broadcast_to(pixels[:, ::-1], (1, 3, *pixels.shape[2:])), np.float32, order="C")


def loadVGGSample(filename: PathLike, shape: Any = None, normalize: bool = False) -> np.ndarray:
    sample: np.ndarray = loadSample(filename, shape) - VGG_MEANS
    return sample * 2 / 255 - 1 if normalize else sample


def loadResNetSample(net: Container, filename: PathLike, shape: Any = None) -> np.ndarray:
    sample, mean = loadSample(filename, shape), np.asarray(net.getAttr("mean"), np.float32)
    try:
        sample -= mean
    except ValueError:
        fault = f"the net's mean has the shape {mean.shape}, and the picture {sample.shape}"
        raise PuzzleError(f"loadResNetSample: {fault}; give shape=(width, height)") from None
    return sample


def loadV3Labels(filename: PathLike) -> dict[int, str]:
    """Each line by its number, from 0."""
    return dict(enumerate(_linesOf(filename)))


def loadLabels(synpath: PathLike, wordpath: PathLike) -> dict[int, str]:
    """The first file has each class's id on a line. In the second, a line is an id and its text."""
    texts = {key: "".join(text) for key, *text in (line.split(None, 1) for line in _linesOf(wordpath) if line)}
    ids = ["".join(line.split()[:1]) for line in _linesOf(synpath)]
    for number, key in enumerate(ids, 1):
        if key not in texts:
            fault = f"has the id {key!r:.80}, which starts no line of {wordpath}" if key else "is empty"
            raise DatasetError(f"line {number} of {synpath} {fault}")
    return {number: texts[key] for number, key in enumerate(ids)}


def showLabelResults(res: Any, labels: Mapping[int, str] | Sequence[str], limit: int = 5, header: str = "") -> None:
    """Print the labels with the highest scores. A class that has none is shown by its number."""
    if (scores := np.squeeze(numbersIn("showLabelResults", res, PuzzleError))).ndim > 1:
        raise PuzzleError(f"showLabelResults: expected the scores of one sample, got the shape {scores.shape}")
    names, scores = labels if isinstance(labels, Mapping) else dict(enumerate(labels)), scores.ravel().astype(float)
    best = np.argsort(-scores, kind="stable")[:limit].tolist()
    say(f"{header} top {len(best)}:".lstrip())
    for rank, index in enumerate(best, 1):
        say(f"#{rank} {names.get(index, f'class {index}')} ({scores[index]:g})")


def _linesOf(path: PathLike) -> list[str]:
    """Stripped, and without the empty ones at the end."""
    with reading(path, "UTF-8 text"), Path(path).expanduser().open("rb") as file:
        lines = [line.decode("utf-8-sig").strip() for line in readAll(file, path, MOST_LABEL_BYTES).splitlines()]
    while lines and not lines[-1]:
        lines.pop()
    if not lines:
        raise DatasetError(f"{path} has no labels")
    return lines
