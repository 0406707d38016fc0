"""Runs a PuzzleLib program as Python would, on puzzle."""

import argparse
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
    if not options.isModule and not Path(program).exists():
        parser.error(f"there is no file {program!r}")

    install()
    sys.argv = options.program
    if options.isModule:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
