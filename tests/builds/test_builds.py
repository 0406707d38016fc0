"""The tests of the tuned kernels again, on other builds of them."""

import importlib.util
import platform
import shlex
import shutil
import subprocess
import sys

import pytest

from puzzle.kernels.cpu.compiler import FLAGS, SOURCE_FOLDER
from tests.helpers import ROOT, environment, runPython

pytestmark = pytest.mark.slow

TUNED_TESTS = [
    *(
        f"tests/kernels/test_{name}.py"
        for name in ("blocks", "conv", "elementwise", "matrix", "norm_softmax", "pool", "random")
    ),
    "tests/modules",
    "tests/cost",
    "tests/handlers/test_fusion.py",
    "tests/handlers/test_branches.py",
]
x86Only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def runTunedTests(**settings):
    assert "tuned path:          on" in runPython("from puzzle.cli import main; main(['info'])", **settings).stdout
    command = [sys.executable, "-m", "pytest", "-xq", "--capture=sys", "-p", "no:cacheprovider", *TUNED_TESTS]
    result = subprocess.run(command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("-march=haswell", id="AVX2 only", marks=x86Only),
        pytest.param("-march=x86-64", id="SSE2 only", marks=x86Only),
        pytest.param("-DLANES=16", id="the geometry of AVX-512"),
        pytest.param("-DLANES=4 -DTHIRTY_TWO_REGISTERS", id="the geometry of NEON"),
    ],
)
def test_other_vector_widths(flags):
    runTunedTests(PUZZLE_CFLAGS=flags)


@needs("gcc")
@pytest.mark.parametrize("lanes", [8, 16])
def test_under_the_sanitizers(lanes):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    flags = f"-O1 -g -DLANES={lanes} -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all"
    runTunedTests(CC="gcc", PUZZLE_CFLAGS=flags, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


@needs("clang")
def test_with_clang():
    runTunedTests(CC="clang")


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the extra `zig`")
def test_with_ziglang_on_a_machine_without_cc():
    runTunedTests(CC=None, PATH="")


@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("gcc -march=skylake-avx512", marks=[x86Only, needs("gcc")]),
        pytest.param("clang -march=skylake-avx512", marks=[x86Only, needs("clang")]),
        pytest.param("aarch64-linux-gnu-gcc", marks=needs("aarch64-linux-gnu-gcc")),
    ],
)
def test_the_sources_compile_without_warnings_for_other_machines(compiler, tmp_path):
    warnings = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-missing-field-initializers", "-Werror"]
    command = [*shlex.split(compiler), *FLAGS, *warnings, "-c", *SOURCE_FOLDER.glob("*.c")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
