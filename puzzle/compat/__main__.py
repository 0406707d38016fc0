"""Runs a program for PuzzleLib, MinPy, Aurora or neon as Python would, on puzzle."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from puzzle.compat import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m puzzle.compat", description=__doc__)
    parser.add_argument("-m", dest="isModule", action="store_true", help="the program is a module's name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script and its arguments")
    options = parser.parse_args()
    if not options.program:
        parser.error("name a script to run")
    program = options.program[0]

    install()
    sys.argv = options.program
    if options.isModule:
        if not _isModule(program):
            parser.error(f"there is no module {program!r}")
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        script = Path(program).absolute()  # Python's own `__file__` is absolute too.
        if not script.exists():
            parser.error(f"there is no file {program!r}")
        if not sys.flags.safe_path:  # With -P or -I, the first entry is the standard library's.
            sys.path[0] = str(script.resolve().parent)
        runpy.run_path(str(script), run_name="__main__")


def _isModule(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise  # Its package exists, but needs something else that does not.


if __name__ == "__main__":
    main()
