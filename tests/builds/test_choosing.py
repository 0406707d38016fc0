"""Which library and which compiler are taken. The libraries here have two functions."""

import re
import shutil
import sys
from unittest import mock

import pytest

from puzzle.backends.cpu import cache, compiler, library, prebuilt
from puzzle.backends.cpu.compiler import Compiler, CompilerError, findCompiler
from tests.helpers import runPython
from tests.systems import needsCompiler, windowsLacks

pytestmark = pytest.mark.cpuOnly

SOURCES = {"answer.c": '#include "common.h"\nEXPORT int answer(void) { return 42; }'}
ALL_SETS = prebuilt.INSTRUCTION_SETS["x86_64"]


@pytest.fixture(autouse=True)
def plainSettings(tmp_path, monkeypatch):
    monkeypatch.setenv("PUZZLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("PUZZLE_CFLAGS", raising=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the package a wheel's libraries, which find the processor to be of some level."""
    monkeypatch.setattr(prebuilt, "FOLDER", tmp_path / "lib")
    monkeypatch.setattr(prebuilt, "architecture", lambda: "x86_64")
    monkeypatch.setattr(library, "_sources", lambda: SOURCES)
    monkeypatch.setattr(library, "compiler", findCompiler)

    def install(level=0, names=ALL_SETS):
        source, stamp = tmp_path / "level.c", cache.digestOfSources(SOURCES)
        source.write_text(f'#include "common.h"\nEXPORT int vectorLevel(void) {{ return {level}; }}')
        findCompiler().buildLibrary([source], tmp_path / "level.dll")
        paths = [prebuilt.FOLDER / prebuilt.libraryPath(sys.platform, "x86_64", stamp, name) for name in names]
        paths[0].parent.mkdir(parents=True)
        return [shutil.copy(tmp_path / "level.dll", path) for path in paths]

    return install


def chosen():
    return getattr(library.native.__wrapped__(), "vectorInstructions", "compiled")


@needsCompiler
@pytest.mark.parametrize(
    ("level", "held", "expected"), [(0, 3, "SSE2"), (1, 3, "AVX2"), (2, 3, "AVX-512"), (2, 2, "AVX2")]
)
def test_the_widest_library_that_the_processor_can_run_is_taken(install, level, held, expected):
    install(level, ALL_SETS[:held])

    assert chosen() == expected


@needsCompiler
@pytest.mark.parametrize("change", ["source", "header", "CC", "PUZZLE_CFLAGS"])
def test_after_a_change_the_kernels_are_compiled(install, change, monkeypatch):
    install()
    match change:
        case "source":
            monkeypatch.setattr(library, "_sources", lambda: {"answer.c": SOURCES["answer.c"] + "\n"})
        case "header":
            monkeypatch.setattr(cache, "_headers", lambda: {"common.h": ""})
        case "CC":
            monkeypatch.setenv("CC", " ".join(f'"{word}"' for word in findCompiler().program))
        case "PUZZLE_CFLAGS":
            monkeypatch.setenv("PUZZLE_CFLAGS", "-O1")

    assert chosen() == "compiled"


@needsCompiler
@pytest.mark.parametrize("damaged", [0, 2])
def test_a_library_that_does_not_load_is_named(install, damaged):
    install(2)[damaged].write_bytes(b"")

    with pytest.warns(RuntimeWarning, match="without its prebuilt kernels, because they do not load: ."):
        assert chosen() == "compiled"


@needsCompiler
def test_if_the_named_compiler_is_missing_the_prebuilt_kernels_run_with_a_warning(install, monkeypatch):
    install()
    monkeypatch.setenv("CC", "/no/such/cc")

    with pytest.warns(RuntimeWarning, match="prebuilt kernels in spite of CC.*/no/such/cc"):
        assert chosen() == "SSE2"


@windowsLacks("shell scripts")
def test_a_cc_that_fails_hides_no_other_compiler(tmp_path, monkeypatch):
    for name, body in ("cc", "echo no developer tools >&2; exit 1"), ("zig", "echo '#define __VERSION__ 7'"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compiler, "ZIG", ("zig",))

    with mock.patch("importlib.util.find_spec", return_value=True):
        assert findCompiler().description == "zig (7)"
    with mock.patch("importlib.util.find_spec", return_value=None), pytest.raises(CompilerError, match="no developer"):
        findCompiler()


@windowsLacks("shell scripts")
def test_a_broken_compiler_is_tried_once_and_info_gives_its_complaint(tmp_path):
    (tmp_path / "cc").write_text('#!/bin/sh\necho >> "$0.runs"; echo "string.h:\n  not found" >&2; exit 1\n')
    (tmp_path / "cc").chmod(0o700)
    program = "import sys; sys.modules['ziglang'] = None; from puzzle.cli import main; main(['info']); main(['info'])"

    facts = runPython(program, PATH=tmp_path).stdout

    assert re.search("compiler: +none, because the C compiler 'cc' failed: string.h: not found\n", facts)
    assert (tmp_path / "cc.runs").read_text() == "\n"


@pytest.mark.parametrize(("status", "expected"), [(2, []), (0, [("cc",), ("gcc",), ("clang",)])])
def test_apples_compilers_are_run_only_if_the_developer_tools_are_there(status, expected):
    with (
        mock.patch("sys.platform", "darwin"),
        mock.patch("shutil.which", "/usr/bin/{}".format),
        mock.patch("importlib.util.find_spec", return_value=None),
        mock.patch("subprocess.run", return_value=mock.Mock(returncode=status)),
    ):
        assert compiler._installedCompilers() == expected


@pytest.mark.parametrize(
    ("system", "processor", "python", "expected"),
    [
        ("win32", "AMD64", "win-amd64", "-march=native"),
        ("win32", "ARM64", "win-amd64", "-march=native"),
        ("win32", "ARM64", "win-arm64", "-mcpu=native"),
        ("linux", "aarch64", "linux-aarch64", "-mcpu=native"),
        ("darwin", "x86_64", "macosx-10.9-universal2", "-march=native"),
        ("darwin", "arm64", "macosx-10.9-universal2", None),
    ],
)
def test_each_platform_gets_its_flag_for_the_processor(system, processor, python, expected):
    with (
        mock.patch("sys.platform", system),
        mock.patch("platform.machine", return_value=processor),
        mock.patch("sysconfig.get_platform", return_value=python),
    ):
        assert next((flag for flag in compiler._flagsFor(("cc",)) if flag.endswith("native")), None) == expected


def test_a_path_on_windows_keeps_its_backslashes(monkeypatch):
    monkeypatch.setenv("CC", r'"C:\Program Files\LLVM\clang.exe" -IC:\include')

    with mock.patch("sys.platform", "win32"):
        assert compiler._words("CC") == [r"C:\Program Files\LLVM\clang.exe", r"-IC:\include"]


def test_microsofts_targets_get_no_flags_of_posix():
    assert Compiler(("clang",), (), "#define _WIN32 1\n#define __clang__ 1").libraryFlags == ("-shared",)
