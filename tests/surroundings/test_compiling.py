"""The first compile, with a library of one function and a compiler that the tests control."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

from puzzle.backends.cpu import cache, compiler, library
from puzzle.backends.cpu.compiler import Compiler, CompilerError, describeCpu, findCompiler
from tests.helpers import environment, runPython
from tests.kernels.test_cache import ANSWER

pytestmark = [pytest.mark.cpuOnly, pytest.mark.skipif(not describeCpu() or not shutil.which("cc"), reason="needs cc")]

TINY = f"""
import sys
from puzzle.backends.cpu import fused, library
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.fused import elementwise
sys.modules["ziglang"] = None
library._sources = lambda: {ANSWER!r}
def compiles(formula):
    traced = elementwise(formula)._trace
    return fused._compiledLoop(traced, fused.overFloats(traced)) is not None
"""
FIT = """
import numpy as np, puzzle
from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.modules import Linear
from puzzle.optimizers import SGD
def fit(onBatchFinish, **options):
    (net := Linear(1, 1)).calcMode(np.float64)  # Which needs no tuned kernel.
    (optimizer := SGD()).setupOn(net)
    Trainer(net, MSE(), optimizer, onBatchFinish).fit(np.ones((2, 1)), np.ones((2, 1)), epochs=2, **options)
"""


@pytest.fixture(autouse=True)
def emptyCache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUZZLE_CACHE_DIR", str(tmp_path / "cache"))
    for name in "CC", "PUZZLE_CFLAGS", "PUZZLE_KERNELS":
        monkeypatch.delenv(name, raising=False)


def compilerThatFirst(action, source, folder):
    """It does `action` in place of its first build of `source`."""
    (script := folder / "cc").write_text(
        f'#!/bin/sh\ncase "$*" in *{source}*) if mkdir "$0.once" 2>/dev/null; then {action}; fi;; esac\nexec cc "$@"\n'
    )
    script.chmod(0o700)
    return script


def inOwnGroup(code, *args, **settings):
    command = [sys.executable, "-c", TINY + FIT + textwrap.dedent(code), *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(**settings), start_new_session=True, timeout=60
    )


@pytest.mark.parametrize(
    ("linking", "chosen"),
    [
        ("echo cannot find crti.o >&2; exit 1", "zig"),
        ('until [ "$1" = -o ]; do shift; done; echo for another architecture > "$2"; exit', "zig"),
        (":", "cc"),
    ],
)
def test_a_cc_that_makes_no_usable_library_hides_no_zig(linking, chosen, tmp_path, monkeypatch):
    usual = f'PATH={shlex.quote(os.environ["PATH"])}; exec cc "$@"'
    for name, body in ("cc", f'case "$*" in *-shared*) {linking};; esac; {usual}'), ("zig", usual):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compiler, "ZIG", ("zig",))

    with mock.patch("importlib.util.find_spec", return_value=True):
        found = library._compilerOrAbsence.__wrapped__()
        assert (found.program, cache.loadLibrary(found, ANSWER).answer()) == ((chosen,), 42)

        if chosen == "cc":  # A later start links nothing.
            monkeypatch.delattr(Compiler, "buildLibrary")
            assert library._compilerOrAbsence.__wrapped__() == found


def test_what_macos_puts_beside_the_sources_on_a_foreign_disk_is_not_read(tmp_path, monkeypatch):
    usual = library._sources(), cache._headers()
    folder = shutil.copytree(cache.SOURCE_FOLDER, tmp_path / "src")
    for name in "._matmul.c", "._common.h":
        (folder / name).write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X        \0\2\0\0\0\t\0\0\0002\0\0\16\260")
    monkeypatch.setattr(cache, "SOURCE_FOLDER", folder)

    assert (library._sources(), cache._headers.__wrapped__()) == usual


def test_only_a_terminal_is_told_and_only_of_a_real_compile(tmp_path):
    start = TINY + "tunedPathIsOn(); compiles(lambda x: x + 1)"
    onTerminal = "import sys; sys.stderr.isatty = lambda: True" + start

    assert runPython(onTerminal).stderr.count("compiling the kernels") == 1
    assert runPython(onTerminal).stderr == ""
    assert runPython(start, PUZZLE_CACHE_DIR=tmp_path / "other").stderr == ""


def test_a_warm_cache_serves_without_a_compiler():
    start = TINY + "print(tunedPathIsOn(), compiles(lambda x: x + 1))"
    runPython(start)
    later = runPython(start + "; print(compiles(lambda x: x + 2))", PATH="")

    assert later.stdout.split() == ["True", "True", "False"]
    assert later.stderr == ""


@pytest.mark.parametrize("change", ["cpu", "sources", "flags", "compiler", "note", "owner"])
def test_what_was_built_otherwise_is_not_recalled(change, monkeypatch):
    cache.loadLibrary(usual := findCompiler(), sources := ANSWER)
    cache.rememberCompiler(usual, ANSWER)
    assert cache.loadLibrary(cache.recallCompiler(ANSWER, "gone"), ANSWER).answer() == 42

    (note,) = cache.cacheFolder().glob("*/*.json")
    match change:
        case "cpu":
            monkeypatch.setattr(cache, "describeCpu", lambda: describeCpu() + " amx")
        case "sources":
            sources = {"answer.c": ANSWER["answer.c"] + "\n"}
        case "flags":
            monkeypatch.setenv("PUZZLE_CFLAGS", "-O1")
        case "compiler":
            monkeypatch.setenv("CC", "another")
        case "note":
            note.write_text("[")
        case "owner":
            note.parent.chmod(0o777)

    assert cache.recallCompiler(sources, "gone") is None


@pytest.mark.parametrize(
    ("number", "keeps", "stop"),
    [("INT", False, "KeyboardInterrupt()"), ("INT", True, "KeyboardInterrupt()"), ("TERM", True, "SystemExit(143)")],
)
@pytest.mark.parametrize("source", ["answer.c", "loop.c"])
def test_a_signal_in_a_compile_stops_the_run_and_spoils_nothing(source, number, keeps, stop, tmp_path):
    code = """
        def build(_=None):
            return tunedPathIsOn() and compiles(lambda x: x + 1)
        try:
            fit(build, checkpoint=sys.argv[1] or None)
        except BaseException as error:
            print(repr(error), build())
    """
    compiler = compilerThatFirst(f"kill -{number} 0; sleep 30", source, tmp_path)
    result = inOwnGroup(code, tmp_path / "run.hdf" if keeps else "", CC=compiler)

    assert result.stdout == f"{stop} True\n", result.stderr
    assert "Warning" not in result.stderr


def test_a_program_that_handles_ctrl_c_itself_gets_its_kernels(tmp_path):
    code = "import signal; signal.signal(signal.SIGINT, lambda *_: print('noted')); print(tunedPathIsOn())"

    assert inOwnGroup(code, CC=compilerThatFirst("kill -INT 0", "answer.c", tmp_path)).stdout == "noted\nTrue\n"


def test_a_compiler_that_is_always_killed_is_reported_so():
    with pytest.raises(CompilerError, match=f"ended by signal {int(signal.SIGKILL)}"):
        cache.loadLibrary(Compiler(("sh", "-c", "kill -KILL $$"), (), ""), ANSWER)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_cache_is_passed_over(monkeypatch):
    def build(compiler, sources, output, usual=Compiler.buildLibrary):
        if not output.is_relative_to(cache.cacheFolder()):
            return usual(compiler, sources, output)
        output.symlink_to("/dev/full")
        raise CompilerError("the linker failed")

    monkeypatch.setattr(Compiler, "buildLibrary", build)

    assert cache.loadLibrary(findCompiler(), ANSWER).answer() == 42


def test_no_compiler_and_a_closed_stderr_leave_the_portable_kernels():
    assert runPython(TINY + "sys.stderr.close(); print(tunedPathIsOn())", PATH="").stdout == "False\n"
