"""`cupy.RawKernel`. NVRTC compiles the source and tells its signature; g++ compiles it again, to run under the shim."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from tests.cuda.stand_in import machine
from tests.cuda.stand_in.arrays import ndarray

ARCHITECTURES = ("sm_75", "sm_90")
UNUSED_IS_FINE = "-diag-suppress=177"  # A formula need not use an argument as a float.
SHIM = Path(__file__).with_name("shim")
CACHE = Path(__file__).parents[3] / ".cuda_cache"
FLAGS = "-std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing -fsanitize=alignment,bounds"
LARGEST_GRID, LARGEST_BLOCK, MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024


class RawKernel:
    def __init__(self, code, name):
        self.name = name
        with ThreadPoolExecutor() as pool:
            library = pool.submit(underShim, code)
            listings = list(pool.map(functools.partial(ptxOf, code), ARCHITECTURES))
        (self.parameters,) = {parametersOf(ptx, name) for ptx in listings}
        self.entry = getattr(library.result(), f"call_{name}")
        self.synchronizes = bool(re.search(r"\b(bar|shfl)\.sync|\bcall\b", entryOf(listings[0], name)))
        self.isPointer = ["*" in text for text in code.partition(f" {name}(")[2].partition(")")[0].split(",")]

    def __call__(self, grid, block, args):
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (grid, block))
        for sizes, largest in ((grid, LARGEST_GRID), (block, LARGEST_BLOCK)):
            assert all(type(n) is int and 0 < n <= most for n, most in zip(sizes, largest, strict=True)), sizes
        assert block[1:] == (1, 1), "the shim has blocks of one dimension"
        assert block[0] <= MOST_THREADS
        packed = list(map(asBytes, args))
        assert tuple((x.nbytes, x.dtype.kind == "f") for x in packed) == self.parameters, (
            "arguments and signature differ"
        )

        machine.events.update(["launch", self.name])
        owners = [machine.ownerOf(arg.values) for arg in args if isinstance(arg, ndarray)]
        addresses = [int(x) for x, isPointer in zip(args, self.isPointer, strict=True) if isPointer and np.isscalar(x)]
        machine.enqueue(functools.partial(self._run, grid, block, packed, owners, addresses))

    def _run(self, grid, block, packed, owners, addresses):
        owners = owners + [machine.at(address, 0, None, np.uint8) for address in addresses]
        owners = list(map(machine.ownerOf, owners))
        for owner in owners:
            machine.checkHeld(owner)
        pointers = (ctypes.c_void_p * len(packed))(*(x.ctypes.data for x in packed))
        backwards = machine.events[self.name] % 2  # A right kernel gives one result in either order.
        failed = scheduler().runGrid(self.entry, pointers, *grid, block[0], self.synchronizes, backwards)
        assert not failed, f"{self.name}: not every thread reached a barrier"
        assert all(x.isIntact() for x in owners if isinstance(x, machine.Guarded)), f"{self.name} wrote out of bounds"


def asBytes(argument):
    if argument is None:
        return np.zeros(1, np.uint64)
    if isinstance(argument, ndarray):
        assert argument.gpu == machine.current(), "an array is not on the current GPU"
        return np.array([argument.values.ctypes.data], np.uint64)
    isStruct = isinstance(argument, np.ndarray) and argument.size == 1 and argument.dtype.names
    assert isStruct or isinstance(argument, np.generic), f"CuPy would guess the type of {argument!r}"
    return np.array(argument).reshape(1)


def entryOf(ptx, name):
    return ptx.split(f".entry {name}(")[1].split(".entry ")[0]


def parametersOf(ptx, name):
    """The size of each, and whether it is a float."""
    declared = re.findall(
        r"\.param (?:\.align \d+ )?\.([a-z])(\d+) .*?(?:\[(\d+)\])?,?\n", entryOf(ptx, name).split(")")[0]
    )
    return tuple((int(bits) // 8 * int(count or 1), kind == "f") for kind, bits, count in declared)


def cached(suffix, key, make):
    path = CACHE / (hashlib.sha256(key.encode()).hexdigest()[:24] + suffix)
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        make(temporary := path.with_name(f"{path.name}.{os.getpid()}"))
        temporary.replace(path)
    return path


@functools.cache
def ptxOf(code, architecture):
    """Compiled as far as machine code, with CuPy's options. Any warning is a failure."""

    def compileTo(path):
        headers = find_nvidia_header_directory("cudart")
        options = [
            x.encode() for x in (f"-arch={architecture}", "--std=c++17", "-ftz=true", UNUSED_IS_FINE, f"-I{headers}")
        ]
        _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        assert (status, log) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, ""), log
        assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
        path.write_text(fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        nvrtc.nvrtcDestroyProgram(program)

    return cached(".ptx", f"{nvrtc.nvrtcVersion()}{architecture}{code}", compileTo).read_text()


def fetch(program, measure, read):
    buffer = bytearray(measure(program)[1])
    read(program, buffer)
    return buffer.decode().rstrip("\0")


def build(source):
    def compileTo(path):
        command = ["g++", *FLAGS.split(), "-fsanitize-undefined-trap-on-error", f"-I{SHIM}", "-o", path, "-xc++", "-"]
        subprocess.run(command, input=source, text=True, check=True)

    return cached(".so", FLAGS + source + "".join(path.read_text() for path in sorted(SHIM.iterdir())), compileTo)


@functools.cache
def scheduler():
    return ctypes.PyDLL(build('#include "scheduler.cpp"'), ctypes.RTLD_GLOBAL)  # Keeps the GIL: it has one state.


@functools.cache
def underShim(code):
    scheduler()
    names = re.findall(r"^(?:KERNEL|extern \"C\" __global__ void) (\w+)\(", code, re.MULTILINE)
    return ctypes.CDLL(build('#include "shim.h"\n' + code + "".join(f"\nEXPORT_CALL({name})" for name in names)))
