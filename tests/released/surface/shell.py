"""The surface outside Python: commands and their flags, console scripts, extras and environment variables."""

import argparse
import os
import runpy
import subprocess
import sys
import tomllib
from unittest import mock

from tests.released import HERE
from tests.released.surface.listing import Item

ROOT = HERE.parent.parent
SHELL_KINDS = ("command", "flag", "operand", "script", "extra", "environment")

NOTE_VARIABLES = """
import os, runpy, sys
read = type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: print("reads", name) or read(self, name)
sys.argv[1:] = ["info"]
runpy.run_module("puzzle", run_name="__main__")
"""


class ParserFound(BaseException):
    pass


def parserOf(program):
    def interrupt(parser, *args, **kwargs):
        raise ParserFound(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", interrupt):
            runpy.run_module(program, run_name="__main__")
    except ParserFound as found:
        return found.args[0]


def argumentsOf(parser, command):
    yield Item("command", command)
    position = 0
    for action in parser._actions:  # argparse has no public way to list them.
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from argumentsOf(subparser, f"{command}/{name}")
            continue
        behaviour = type(action).__name__.strip("_").removesuffix("Action")
        default = None if action.default == argparse.SUPPRESS else action.default
        detail = f"{behaviour} nargs={action.nargs} default={default}" + " required" * action.required
        yield from (Item("flag", f"{command}/{flag}", detail) for flag in action.option_strings)
        if not action.option_strings:
            position += 1
            yield Item("operand", f"{command}/{position}", detail)


def variablesRead():
    """By `puzzle info`, in a process of its own, as each is read once. The portable kernels spare it a compilation."""
    environment = os.environ | {"PUZZLE_DEVICE": "cpu", "PUZZLE_KERNELS": "portable", "PUZZLE_NUM_THREADS": ""}
    command = [sys.executable, "-c", NOTE_VARIABLES]
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True).stdout
    return sorted({line.removeprefix("reads ") for line in output.splitlines() if line.startswith("reads ")})


def shellItems():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [
        *(item for program in ("puzzle", "puzzle.compat") for item in argumentsOf(parserOf(program), program)),
        *(Item("script", name, target) for name, target in project["scripts"].items()),
        *(Item("extra", name) for name in project["optional-dependencies"]),
        *(Item("environment", name) for name in variablesRead()),
    ]
