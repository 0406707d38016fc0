"""The files of a published model, in a folder or on Hugging Face."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from puzzle.checkpoint.hdf import openRegular
from puzzle.core.extras import importExtra
from puzzle.errors import CheckpointError, ModuleError
from puzzle.models.config import Config

CONFIG, WEIGHTS = "config.json", "model.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
LARGEST_TEXT = 1 << 27


class Source:
    """`user` is the function that errors name."""

    def __init__(self, user: str, nameOrFolder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(nameOrFolder, str | os.PathLike):
            raise CheckpointError(f"{user}: expected a model's name or a folder, got {nameOrFolder!r}")
        self.user, self.name, self._revision = user, os.fspath(nameOrFolder), revision
        path = Path(nameOrFolder).expanduser()
        self._folder = path if path.is_dir() else None
        if path.is_file():
            raise CheckpointError(f"{user}: {self.name!r} is a file; give the folder with {CONFIG} and {WEIGHTS}")
        if self._folder is None and not (isinstance(nameOrFolder, str) and HUB_NAME.fullmatch(nameOrFolder)):
            examples = "'timm/resnet18.a1_in1k' or 'google-bert/bert-base-uncased'"
            raise CheckpointError(f"{user}: {self.name!r} is neither a folder nor a name such as {examples}")

    def path(self, file: str) -> Path:
        if self._folder is not None:
            return self._folder / file
        hub = importExtra("huggingface_hub", self.user)
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self._revision))
        except MemoryError:
            raise
        except Exception as error:  # Its own, and those of whichever HTTP client it has.
            cure = f"Check the name and the network; or copy {CONFIG} and {WEIGHTS} from the model's page into a folder"
            reason = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.user}: cannot get {file} of {self.name!r} from Hugging Face or its cache ({reason}). "
                f"{cure}, and give that"
            ) from error

    def has(self, file: str) -> bool:
        try:
            return os.path.lexists(self.path(file))
        except CheckpointError as error:
            if isinstance(error.__cause__, importExtra("huggingface_hub.errors", self.user).EntryNotFoundError):
                return False
            raise

    def text(self, file: str) -> str:
        """In whichever form of Unicode an editor has left it."""
        path = self.path(file)
        try:
            with openRegular(path) as stream:
                if os.fstat(stream.fileno()).st_size > LARGEST_TEXT:
                    raise ValueError(f"it is past the limit of {LARGEST_TEXT >> 20} MiB")
                content = stream.read()
            return content.decode(json.detect_encoding(content))
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.user}: cannot read {path}: {getattr(error, 'strerror', error)}") from error

    def json(self, file: str) -> Any:
        text = self.text(file)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.user}: cannot read {self.path(file)}: {error}") from error

    def config(self, file: str = CONFIG) -> Config:
        if not isinstance(values := self.json(file), dict):
            raise CheckpointError(f"{self.user}: {self.path(file)} must hold an object, got {values!r:.80}")
        return Config(values, file)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Errors in the block get the name of the model."""
        try:
            yield
        except ModuleError as error:
            if str(error).startswith(f"{self.user}: "):
                raise
            raise CheckpointError(f"{self.user}: cannot load {self.name!r}: {error}") from error
