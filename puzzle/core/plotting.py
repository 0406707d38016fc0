"""Making and saving pictures, with no display and none of pyplot's global state."""

import io
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.errors import PuzzleError

PathLike = str | os.PathLike[str]

AS_TEXT = {"parse_math": False, "usetex": False}  # For matplotlib's text, so that a user's dollar sign stays one.
FIGURE_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp", "tif", "tiff", "eps")


def newFigure(user: object, **kwargs: Any) -> Any:
    """A matplotlib Figure, made with these arguments; by default with constrained layout and 120 dots an inch."""
    figure = importExtra("matplotlib.figure", user).Figure(**{"layout": "constrained", "dpi": 120, **kwargs})
    importExtra("matplotlib.backends.backend_agg", user).FigureCanvasAgg(figure)
    return figure


def saveFigure(user: object, figure: Any, path: PathLike) -> None:
    """Write it in the format that the path's suffix names."""
    content = io.BytesIO()
    figure.savefig(content, format=formatOf(user, path, FIGURE_FORMATS))
    savePicture(user, path, content.getvalue())


def formatOf(user: object, path: PathLike, formats: Collection[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise PuzzleError(f"{user}: expected a path, got {type(path).__name__}")
    if (suffix := Path(path).suffix[1:].lower()) not in formats:
        raise PuzzleError(f"{user}: the path must end in one of .{', .'.join(formats)}, got {os.fspath(path)!r}")
    return suffix


def savePicture(user: object, path: PathLike, content: bytes) -> None:
    """Write a file whole or not at all, making its folder if need be."""
    try:
        writeAtomically(Path(path), content)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PuzzleError(f"{user}: cannot write {os.fspath(path)!r}: {cause}") from error
