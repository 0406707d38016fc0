"""The tests of the tuned kernels again, on other builds of them."""

import importlib.util
import platform
import shlex
import shutil
import subprocess
import sys

import pytest

from puzzle.backends.cpu.compiler import FLAGS, SOURCE_FOLDER
from tests.helpers import ROOT, environment, runPython

pytestmark = pytest.mark.slow

KERNEL_TESTS = [
    str(path.relative_to(ROOT))
    for path in sorted(ROOT.glob("tests/kernels/test_*.py"))
    if path.stem not in ("test_cache", "test_huge", "test_threads", "test_twins")  # Those are about the machinery.
]
TUNED_TESTS = [
    *KERNEL_TESTS,
    "tests/modules",
    "tests/cost",
    "tests/handlers/test_fusion.py",
    "tests/handlers/test_branches.py",
    "tests/handlers/test_pooled_norm.py",
    "tests/plan/test_views.py",
]
needsSanitizers = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
x86Only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def sanitized(flags):
    """The settings that build the kernels with AddressSanitizer."""
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    flags = f"{flags} -fsanitize=address"
    return {"CC": "gcc", "PUZZLE_CFLAGS": flags, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}


def runTunedTests(tests=TUNED_TESTS, **settings):
    assert "tuned path:          on" in runPython("from puzzle.cli import main; main(['info'])", **settings).stdout
    command = [sys.executable, "-m", "pytest", "-xq", "--capture=sys", "-p", "no:cacheprovider", *tests]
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
    runTunedTests(**sanitized(f"-O1 -g -DLANES={lanes} -fsanitize=undefined -fno-sanitize-recover=all"))


@pytest.mark.sanitizers
@needsSanitizers
def test_a_few_cases_of_each_kernel_under_the_address_sanitizer():
    # Unoptimised, since compiling takes most of the time.
    kinds = "agree or match_numpy or layout or draws or batch_norm or sweeps or few_rows or tokens or strided"
    chosen = f"({kinds} or rounded) and not (many_blocks or memory_grows)"
    runTunedTests([*KERNEL_TESTS, "-k", chosen], PUZZLE_TEST_EXAMPLES=6, **sanitized("-O0 -g1"))


@pytest.mark.sanitizers
@needsSanitizers
def test_the_thread_pool_under_the_thread_sanitizer(tmp_path):
    sources = [ROOT / "tests/builds/pool_stress.c", SOURCE_FOLDER / "threads.c"]
    flags = ["-std=gnu11", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{SOURCE_FOLDER}"]
    subprocess.run(["gcc", *flags, *sources, "-o", tmp_path / "stress"], check=True)

    def run(*arguments):
        command = [tmp_path / "stress", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        if "FATAL: ThreadSanitizer" in result.stderr or result.returncode < 0:
            # Older runtimes cannot cope with how widely newer kernels scatter addresses.
            command = ["setarch", platform.machine(), "--addr-no-randomize", *command]
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return result

    sound, racy = run(), run("share-scratch")
    assert (sound.returncode, sound.stderr) == (0, "")
    assert "data race" in racy.stderr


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


@x86Only
@pytest.mark.parametrize("compiler", [pytest.param(name, marks=needs(name)) for name in ("gcc", "clang")])
@pytest.mark.parametrize("declares", [True, False])
def test_a_build_for_avx512_has_bfloat16_if_the_compiler_declares_it(compiler, declares, tmp_path):
    """An empty header stands in for that of gcc 9."""
    if not declares:
        (tmp_path / "immintrin.h").touch()
    command = [compiler, *FLAGS, "-O0", "-march=skylake-avx512", f"-I{tmp_path}", "-S", SOURCE_FOLDER / "product.c"]

    assert ("vdpbf16ps" in subprocess.check_output([*command, "-o", "-"], text=True)) == declares
