"""`puzzle info`"""

import platform

import numpy as np

import puzzle
from puzzle.backends.cpu.cache import cacheFolder
from puzzle.backends.cpu.compiler import NONE_INSTALLED, CompilerError, isBuildAskedFor
from puzzle.backends.cpu.fused import compilesFormulas
from puzzle.backends.cpu.library import compiler, native, vectorInstructions
from puzzle.backends.cpu.prebuilt import Prebuilt
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.console import say
from puzzle.core.devices import CPU, Device, visibleGpus
from puzzle.kernels.dispatch import tunedPathObstacle


def printInfo() -> None:
    device = puzzle.currentDevice()
    obstacle = tunedPathObstacle(device)
    facts = {
        "puzzle": f"{puzzle.__version__} (Python {platform.python_version()}, NumPy {np.__version__})",
        **(_cpuFacts() if device is CPU else _gpuFacts(device)),
        "GPUs": visibleGpus()[0] or f"none, as {visibleGpus()[1]}",
        "tuned path": "on" if obstacle is None else f"off, because {obstacle}",
    }
    for name, value in facts.items():
        say(f"{name + ':':21}{value}")


def _cpuFacts() -> dict[str, object]:
    try:
        program = compiler().description
        cache = cacheFolder() or "none usable, so every run compiles anew; set PUZZLE_CACHE_DIR to a private folder"
    except CompilerError as error:
        isExpected = str(error) == NONE_INSTALLED and not isBuildAskedFor()
        program, cache = "none" if isExpected else f"none, because {' '.join(str(error).split())}", "unused"
    facts = {"threads": threadCount(), "compiler": program, "cache": cache}
    return {"device": f"cpu ({platform.machine()})", **_kernelFacts(), **facts}


def _kernelFacts() -> dict[str, str]:
    if tunedPathObstacle(CPU) is not None:
        return {"kernels": "portable, in NumPy", "formulas": "unfused, in NumPy", "vector instructions": "NumPy's own"}
    formulas = "compiled at first use" if compilesFormulas() else "interpreted in C"
    if isinstance(native(), Prebuilt):
        kernels = "prebuilt"
        formulas = f"the built-in ones are prebuilt, and others {formulas}"
    else:
        kernels = "compiled for this CPU"
        formulas += ", unless they are cached" * bool(compiler().absence)
    return {"kernels": kernels, "formulas": formulas, "vector instructions": vectorInstructions()}


def _gpuFacts(device: Device) -> dict[str, object]:
    import cupy

    from puzzle.backends.cuda.cudnn_plan import cudnnVersion

    return {"device": f"{device} ({device._model()})", "CuPy": cupy.__version__, "cuDNN": cudnnVersion() or "none"}
