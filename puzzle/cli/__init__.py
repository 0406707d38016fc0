"""The `puzzle` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import puzzle
from puzzle.cli.demo import runDemo
from puzzle.cli.export import addExport
from puzzle.cli.info import printInfo
from puzzle.cli.show import addShow
from puzzle.core.console import STREAM_FAILURES, sayAside
from puzzle.errors import PuzzleError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="puzzle", description="A deep-learning toolkit.")
    parser.add_argument("--version", action="version", version=f"puzzle {puzzle.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "show the device, threads, compiler and cache, and whether the tuned path is on"
    commands.add_parser("info", help=about).set_defaults(run=lambda args: printInfo())
    demo = commands.add_parser("demo", help="train a small convolutional net on handwritten digits")
    demo.add_argument("--data", type=Path, metavar="DIR", help="train on the four MNIST-format files in DIR instead")
    demo.add_argument("--epochs", type=_positive, metavar="N", help="passes over the data (default: by its size)")
    demo.set_defaults(run=lambda args: runDemo(args.data, args.epochs))
    addShow(commands)
    addExport(commands)
    args = parser.parse_args(argv)

    try:
        args.run(args)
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


def _abandonBrokenPipes() -> None:
    """A reader such as `head` may have left. Python would complain of that as it exits, and fail."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(*STREAM_FAILURES):
            try:
                stream.flush()
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)
