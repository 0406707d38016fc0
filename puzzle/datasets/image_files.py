"""Finding the pictures in a folder with a subfolder for each class."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from puzzle.datasets.bundles import filesUnder
from puzzle.errors import DatasetError

OWNER = "ImageFolder"
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".mpo"}
UNREADABLE = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
UNREADABLE |= {".jp2", ".tga", ".psd", ".dcm"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def picturesByClass(root: Path, classes: Sequence[str] | None) -> dict[str, list[Path]]:
    """In the order of `classes`, or else of their names."""
    found: dict[str, list[Path]] = {}
    try:
        for entry in _entries(root):
            if entry.is_dir():
                found.setdefault(composed(entry.name), []).extend(_pictures(entry, root))
            elif entry.suffix.lower() in SUFFIXES:
                raise DatasetError(f"{OWNER}: {entry} has no class; put it in a subfolder that names one")
    except OSError as error:
        raise DatasetError(f"{OWNER}: cannot read the folder {error.filename}: {error.strerror}") from error

    if not any(found.values()):
        raise DatasetError(f"{OWNER}: {root} has no pictures; expected a subfolder of them for each class")
    if classes is None:
        if len(found) > 1 and SPLITS.issuperset(name.lower() for name in found):
            raise DatasetError(f"{OWNER}: {root} holds {' and '.join(found)}, which look like splits; give one of them")
        if empty := [name for name, files in found.items() if not files]:
            raise DatasetError(f"{OWNER}: {root / empty[0]} has no pictures; remove it, or give `classes`")
        return found
    names = [] if isinstance(classes, str) else [composed(str(name)) for name in _inOrder(classes)]
    if not names or len(set(names)) < len(names):
        raise DatasetError(f"{OWNER}: classes must be a list of different names, got {classes!r}")
    if strangers := [name for name, files in found.items() if files and name not in names]:
        raise DatasetError(f"{OWNER}: the folder {root / strangers[0]} is not among the classes that were given")
    return {name: found.get(name, []) for name in names}


def picturesByName(owner: object, root: Path) -> dict[str, Path]:
    """Those at any depth, by their paths from `root` without suffixes."""
    found: dict[str, Path] = {}
    try:
        for file in _pictures(root, root.parent):
            if (twin := found.setdefault(composed(str(file.relative_to(root).with_suffix(""))), file)) != file:
                raise DatasetError(f"{owner}: {twin} and {file} differ only in their suffixes; remove one")
    except OSError as error:
        raise DatasetError(f"{owner}: cannot read the folder {error.filename}: {error.strerror}") from error
    return found


def _inOrder(classes: Any) -> Any:
    """A set's order differs from run to run, and a dict of labels has its order in its values."""
    if isinstance(classes, Mapping) and set(classes.values()) == set(range(len(classes))):
        return sorted(classes, key=classes.__getitem__)
    return sorted(classes) if isinstance(classes, set | frozenset) else classes


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and the same folder must give the same labels everywhere."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: Path) -> list[Path]:
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name not in SYSTEM_FOLDERS)
    return [folder / name for name in sorted(names, key=composed)]


def _pictures(folder: Path, root: Path) -> list[Path]:
    files = list(filesUnder(folder, _entries, above=(os.path.realpath(root),)))
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    if unreadable := [file for file in files if file.suffix.lower() in UNREADABLE]:
        twins = {file.with_suffix("") for file in pictures}  # Cameras save a JPEG beside a raw.
        if alone := [file for file in unreadable if file.with_suffix("") not in twins]:
            raise DatasetError(f"{OWNER}: {alone[0]} is in a format that is not read; convert it to JPEG")
    return pictures
