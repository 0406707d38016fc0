"""Finding a published model's files, in a folder or on Hugging Face."""

import json
import os
import re
from pathlib import Path
from typing import Any

from puzzle.core.extras import importExtra
from puzzle.errors import CheckpointError

OWNER = "pretrained"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def fileOf(source: str | os.PathLike[str], file: str, revision: str | None) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(f"{OWNER}: expected a model's name or a folder, got {source!r}")
    if (folder := Path(source).expanduser()).is_dir():
        return folder / file
    if folder.is_file():
        raise CheckpointError(f"{OWNER}: {os.fspath(source)!r} is a file; give the folder with {CONFIG} and {WEIGHTS}")
    if not isinstance(source, str) or not HUB_NAME.fullmatch(source):
        raise CheckpointError(
            f"{OWNER}: {os.fspath(source)!r} is neither a folder nor a name such as 'timm/resnet18.a1_in1k'"
        )

    hub = importExtra("huggingface_hub", OWNER)
    try:
        return Path(hub.hf_hub_download(source, file, revision=revision))
    except MemoryError:
        raise
    except Exception as error:  # Its own, and those of whichever HTTP client it has.
        cure = f"Check the name and the network; or copy {CONFIG} and {WEIGHTS} from the model's page into a folder"
        reason = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
        raise CheckpointError(
            f"{OWNER}: cannot get {file} of {source!r} from Hugging Face or its cache ({reason}). {cure}, and give that"
        ) from error


def readConfig(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{OWNER}: cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise CheckpointError(f"{OWNER}: {path} names no 'architecture', so it is not of one of timm's models")
    return config
