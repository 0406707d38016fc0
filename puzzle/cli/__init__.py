"""The `puzzle` command."""

import argparse
import contextlib
import errno
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import puzzle
from puzzle.cli.checkpoints import runExport, showCheckpoint
from puzzle.cli.demo import runDemo
from puzzle.cli.info import printInfo
from puzzle.core.console import STREAM_FAILURES, sayAside
from puzzle.errors import PuzzleError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    commands: dict[str, Any] = {"info": printInfo, "demo": runDemo, "show": showCheckpoint, "export": runExport}
    try:
        commands[options.pop("command")](**options)
    except PuzzleError as error:
        sayAside(f"puzzle: error: {error}")
        return 1
    except MemoryError as error:
        sayAside("puzzle: error: out of memory" + f": {error}" * bool(str(error)))
        return 1
    except KeyboardInterrupt:
        sayAside("puzzle: interrupted")
        return 130
    finally:
        _abandonBrokenPipes()
    return 0


def _parser() -> argparse.ArgumentParser:
    """A command's options are named as its function's arguments are."""
    parser = argparse.ArgumentParser(prog="puzzle", description="A deep-learning toolkit.")
    parser.add_argument("--version", action="version", version=f"puzzle {puzzle.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the device, threads, compiler and cache, and whether the tuned path is on")

    add = commands.add_parser("demo", help="train a small convolutional net on handwritten digits").add_argument
    add("--data", type=Path, metavar="DIR", help="train on the four MNIST-format files in DIR instead")
    add("--epochs", type=_positive, metavar="N", help="passes over the data (default: by its size)")

    add = commands.add_parser("show", help="print the net in a checkpoint, and summarise or draw it").add_argument
    add("checkpoint", type=Path, help="a file that a net's save() wrote")
    about = "print each layer's output shape and arithmetic for an input such as 1,3,224,224; repeat for several inputs"
    add("--shape", "--input-shape", type=_sizes, action="append", metavar="N,C,H,W", help=about)
    add("--draw", type=Path, metavar="FILE", help="draw the net into a .svg, .png, .pdf or .dot file")
    add("--depth", type=int, metavar="N", help="draw the containers N levels down as one box each")

    add = commands.add_parser("export", help="write a saved net as an ONNX model").add_argument
    add("checkpoint", type=Path, metavar="MODEL", help="a checkpoint, as net.save writes it")
    about = "as in N,3,h,w, with N for the batch and a name for any other free axis; once for each input"
    add("--input-shape", "--shape", dest="shape", type=_shape, action="append", required=True, help=about)
    add("-o", "--output", type=Path, metavar="FILE", help="default: MODEL with the suffix .onnx")
    add("--fixed-batch", dest="fixedBatch", action="store_true", help="take only the batch size that SHAPE has")
    return parser


def _abandonBrokenPipes() -> None:
    """A reader such as `head` may have left. Python would complain of that as it exits, and fail."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(*STREAM_FAILURES):
            try:
                stream.flush()
            except OSError as error:
                if error.errno in (errno.EPIPE, errno.EINVAL):  # The latter is how Windows reports it.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _shape(text: str) -> Any:
    """N and None are the batch, and any other word names a free axis."""

    def quoted(word: re.Match[str]) -> str:
        return "null" if word[0] in ("N", "None") else json.dumps(word[0])

    sizes = re.sub(r"\b(None|\d+|\w)(\s*x\s*(None|\d+|\w))+\b", lambda crossed: crossed[0].replace("x", ","), text)
    listed = re.sub(r"\b[^\W\d]\w*", quoted, re.sub("['\"]", "", sizes)).translate(str.maketrans("()", "[]"))
    try:
        if not re.search(r"[\d,]|^(N|n|None)$", sizes):  # One word is more likely a mistake than a shape.
            raise ValueError
        items = json.loads(f"[{re.sub(r', *]', ']', listed).rstrip(', ')}]")
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a shape such as N,3,224,224, got {text!r}") from None
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _sizes(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*", re.sub(r"^(None|N|n)", "1", text.strip("()[], ")))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes of at least 1, as in 1,3,224,224; got {text!r}")
    return tuple(map(int, sizes))
