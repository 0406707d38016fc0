"""What some systems lack. A test that is skipped for it says what, and whether it is Windows or wine that lacks it."""

import ctypes
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from puzzle.backends.cpu.compiler import CompilerError, findCompiler

ON_WINDOWS = sys.platform == "win32"
ON_WINE = ON_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")

# The signal that asks a process to stop, and the status with which Python ends after a Ctrl-C.
STOP_SIGNAL = signal.SIGBREAK if ON_WINDOWS else signal.SIGTERM
INTERRUPTED = 0xC000013A if ON_WINDOWS else -signal.SIGINT

# For a child that signals all of its terminal's processes, among which the tests must not be.
OWN_TERMINAL = {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {"start_new_session": True}

# What the system says of a path that does not exist.
NO_SUCH_FILE = "(No such file or directory|The system cannot find the (file|path) specified|(File|Path) not found)"

# The start of a program that is to do without the kernels that a wheel brings.
WITHOUT_PREBUILT = "from puzzle.backends.cpu import prebuilt; prebuilt.FOLDER /= 'absent'\n"


def windowsLacks(what):
    return pytest.mark.skipif(ON_WINDOWS, reason=f"Windows lacks {what}")


def wineLacks(what):
    return pytest.mark.skipif(ON_WINE, reason=f"wine lacks {what}")


@functools.cache
def canLink():
    """Windows allows it only in developer mode. Wine 8 reports success, and does nothing."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink(folder, link := Path(folder, "link"))
        except OSError:
            return False
        return link.is_symlink()


@functools.cache
def hasCompiler():
    try:
        return bool(findCompiler())
    except CompilerError:
        return False


windowsOnly = pytest.mark.skipif(not ON_WINDOWS, reason="is about Windows")
needsLinks = pytest.mark.skipif(not canLink(), reason=f"{'wine' if ON_WINE else 'this account'} lacks symbolic links")
needsCompiler = pytest.mark.skipif(not hasCompiler(), reason="needs a C compiler")
