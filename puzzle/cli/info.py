"""`puzzle info`"""

import platform

import numpy as np

import puzzle
from puzzle.kernels.cpu.cache import cacheFolder
from puzzle.kernels.cpu.compiler import CompilerError
from puzzle.kernels.cpu.library import compiler
from puzzle.kernels.cpu.threads import threadCount
from puzzle.kernels.dispatch import tunedPathObstacle


def printInfo() -> None:
    try:
        vectors, program = compiler().vectorInstructions, compiler().description
        cache = cacheFolder() or "none usable, so every run compiles anew; set PUZZLE_CACHE_DIR to a private folder"
    except CompilerError:
        vectors, program, cache = "unknown without a compiler", "none", "unused"

    obstacle = tunedPathObstacle()
    facts = {
        "puzzle": f"{puzzle.__version__} (Python {platform.python_version()}, NumPy {np.__version__})",
        "device": f"cpu ({platform.machine()})",
        "vector instructions": vectors,
        "threads": threadCount(),
        "compiler": program,
        "cache": cache,
        "tuned path": "on" if obstacle is None else f"off, because {obstacle}",
    }
    for name, value in facts.items():
        print(f"{name + ':':21}{value}")
