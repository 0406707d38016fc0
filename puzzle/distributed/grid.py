"""PuzzleLib's way to start several processes, on top of MPI."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from puzzle.core.arguments import integers, wholeNumber
from puzzle.core.console import Outlet
from puzzle.core.devices import chooseDefault, currentDevice, gpu
from puzzle.core.extras import importExtra
from puzzle.distributed.joining import world
from puzzle.errors import DistributedError, MissingExtraError
from puzzle.optimizers.ranks import NodeInfo
from puzzle.training.interrupts import Interrupts

OWNER = "runGrid"

# What each new process runs. The file is private to this call, which has only just written it.
NODE = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    sys.path[:], sys.argv[:] = pickle.load(file)
    from puzzle.distributed import world
    world()
    pickle.load(file)()
    pickle.load(file)()
"""


def runGrid(
    target: Callable[..., object], size: int, *args: Any, devices: Sequence[int] | None = None, **kwargs: Any
) -> None:
    """Call target(nodeinfo, *args, **kwargs) in each of `size` processes, and wait for them all.

    They are started on this host, unless `mpiexec` has started as many already. `devices` has each one's GPU. An
    optimizer that is given the `NodeInfo` takes node 0's weights in `setupOn`, and the nodes' mean gradient each step.
    """
    launch(lambda: None, target, size, args, kwargs, devices)


def launch(
    prepare: Callable[[], object], target: Any, size: int, args: Any, kwargs: Any, devices: Sequence[int] | None
) -> None:
    """A new process calls `prepare` before it unpacks the target."""
    size = wholeNumber(OWNER, "size", size, error=DistributedError)
    if not callable(target):
        raise DistributedError(f"{OWNER}: expected a function as the target, got {target!r}")
    if devices is not None and len(devices := integers(OWNER, "devices", devices)) != size:
        raise DistributedError(f"{OWNER}: expected one device for each of {size} nodes, got {len(devices)}")

    def runNode() -> None:
        device = None if devices is None else devices[world().rank]
        if device is not None and currentDevice().kind == "cuda":
            chooseDefault(gpu(device))
        target(NodeInfo(world(), device), *args, **kwargs)

    if world().size == size:
        runNode()
    elif world().size == 1:
        _spawn(size, [(sys.path, sys.argv), prepare, runNode])
    else:
        raise DistributedError(f"{OWNER}: asked for {size} nodes, but mpiexec has started {world().size}")


def findMpiexec() -> str | None:
    """The one beside this Python comes first, as it belongs to the library that mpi4py loads."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def _optionsFor(mpiexec: str) -> list[str]:
    """Open MPI would refuse more nodes than cores, and bind each of a few nodes to one core."""
    import subprocess

    version = subprocess.run([mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    return ["--oversubscribe", "--bind-to", "none"] if b"Open MPI" in version or b"OpenRTE" in version else []


def _spawn(size: int, messages: list[Any]) -> None:
    import subprocess
    import tempfile

    importExtra("mpi4py", OWNER)
    pickler = importExtra("cloudpickle", OWNER)  # It sends a script's functions whole, so the script is not run again.
    if (mpiexec := findMpiexec()) is None:
        cure = "install Microsoft's or Intel's MPI" if sys.platform == "win32" else "run `pip install mpich`"
        raise MissingExtraError(f"{OWNER} needs mpiexec, which is not on the PATH; {cure}")
    try:
        content = b"".join(map(pickler.dumps, messages))
    except (TypeError, pickler.pickle.PicklingError) as error:
        raise DistributedError(f"{OWNER}: the target and its arguments cannot be sent to a process: {error}") from error

    Outlet(sys.stdout).flush()
    with tempfile.TemporaryDirectory(prefix="puzzle-grid-") as folder:
        (job := Path(folder, "job")).write_bytes(content)
        command = [mpiexec, *_optionsFor(mpiexec), "-n", str(size), sys.executable, "-c", NODE, str(job)]
        # A signal is passed on, and then waits for the nodes, which may have to save.
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as nodes, Interrupts(nodes.terminate).held():
            status = nodes.wait()
    if status:
        raise DistributedError(f"{OWNER}: a node failed, and mpiexec ended with status {status}; see its output")
