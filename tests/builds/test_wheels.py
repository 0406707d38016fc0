"""The platform wheels. They are built here, unless PUZZLE_TEST_WHEELS names a folder that has them."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from puzzle.backends.cpu.compiler import architecture
from puzzle.backends.cpu.prebuilt import INSTRUCTION_SETS
from tests.builds.test_builds import KERNEL_TESTS, needs, x86Only
from tests.cli.test_cli import accuracyIn
from tests.helpers import ROOT, environment
from tools.wheels.platforms import PLATFORMS, ownPlatform

pytestmark = [pytest.mark.slow, pytest.mark.cpuOnly]

# How each system's libraries begin, and where they name their architecture.
SIGNATURES = {
    "linux-x86_64": rb"\x7fELF.{14}\x3e\x00",
    "linux-arm64": rb"\x7fELF.{14}\xb7\x00",
    "macos-x86_64": rb"\xcf\xfa\xed\xfe\x07\x00\x00\x01",
    "macos-arm64": rb"\xcf\xfa\xed\xfe\x0c\x00\x00\x01",
    "windows-x86_64": rb"MZ.{0,512}PE\x00\x00\x64\x86",
}
ONLY_PREBUILT = """
from puzzle.backends.cpu import fused
fused._compiledLoop = fused.interpreting = None
"""


@pytest.fixture(scope="module")
def wheelFor(tmp_path_factory):
    @functools.cache
    def find(name):
        if not (folder := os.environ.get("PUZZLE_TEST_WHEELS")):
            if not all(map(importlib.util.find_spec, ("ziglang", "hatchling", "wheel"))):
                pytest.skip("needs the extra `wheels`")
            folder = tmp_path_factory.mktemp("dist")
            subprocess.run([sys.executable, "-m", "tools.wheels", name, "--out", folder], cwd=ROOT, check=True)
        (wheel,) = Path(folder).resolve().glob(f"*-py3-none-{PLATFORMS[name].tag}.whl")
        return wheel

    return find


class Installation:
    """A new environment without pip, whose programs find no compiler, no cache and not the checkout."""

    def __init__(self, wheel, folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        paths = sysconfig.get_paths("venv", vars=dict.fromkeys(("base", "platbase"), folder / "venv"))
        self.folder, self.packages, self._scripts = folder, Path(paths["platlib"]), paths["scripts"]
        self.python = shutil.which("python", path=self._scripts)
        self.install(wheel)
        self.size = sum(path.stat().st_size for path in self.packages.rglob("*") if path.is_file())
        for name in "benchmarks", "tests":
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)

    def install(self, *requirements):
        command = [sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet", *requirements]
        subprocess.run(command, env=environment(PYTHONPATH=None), check=True)

    def run(self, program, *arguments, **changes):
        unset = dict.fromkeys(("PYTHONPATH", "CC", "PUZZLE_CFLAGS", "PUZZLE_KERNELS"))
        settings = environment(**unset | {"PATH": self._scripts, "PUZZLE_CACHE_DIR": self.folder / "cache"} | changes)
        command = [shutil.which(program, path=self._scripts), *arguments]
        result = subprocess.run(command, cwd=self.folder, env=settings, capture_output=True, errors="replace")
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
        return result

    def facts(self, **changes):
        return dict(re.findall(r"(.+?): +(.+)", self.run("puzzle", "info", **changes).stdout))


@pytest.fixture(scope="module")
def installed(wheelFor, tmp_path_factory):
    try:
        name = ownPlatform()
    except LookupError as error:
        pytest.skip(str(error))
    return Installation(wheelFor(name), tmp_path_factory.mktemp("installed"))


@pytest.mark.parametrize("name", PLATFORMS)
def test_a_wheel_is_small_and_has_what_its_tag_promises(wheelFor, name):
    with zipfile.ZipFile(wheel := wheelFor(name)) as archive:
        files = {member: archive.read(member) for member in archive.namelist()}
    (description,) = (content.decode() for member, content in files.items() if member.endswith("/WHEEL"))
    libraries = [content for member, content in files.items() if member.endswith((".so", ".dll"))]

    assert wheel.stat().st_size < 5e6
    assert re.findall(r"Tag: (\S+)", description) == [f"py3-none-{PLATFORMS[name].tag}"]
    assert len(set(libraries)) == len(PLATFORMS[name].instructionSets)
    for library in libraries:
        assert re.match(SIGNATURES[name], library, re.DOTALL)
        if name.startswith("linux"):
            assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library))) <= 17
            assert set(re.findall(rb"lib(\w+)\.so\.\d", library)) <= {b"c", b"m", b"pthread"}


@pytest.mark.skipif(sys.platform != "linux", reason="the dependencies' sizes differ between systems")
def test_the_base_install_is_under_100_mb(installed):
    assert installed.size < 100e6


def test_the_demo_runs_at_once_and_silently_with_no_compiler(installed):
    result = installed.run("puzzle", "demo")

    assert accuracyIn(result.stdout) >= 97
    assert [line for line in result.stderr.splitlines() if line.strip() and "batch" not in line] == []
    assert not list(installed.folder.glob("cache/**/*.so"))


def test_info_says_what_runs(installed):
    facts = installed.facts()

    assert (facts["kernels"], facts["compiler"], facts["tuned path"]) == ("prebuilt", "none", "on")
    assert facts["formulas"] == "the built-in ones are prebuilt, and others interpreted in C"
    assert facts["vector instructions"] in PLATFORMS[ownPlatform()].instructionSets
    assert installed.facts(PUZZLE_KERNELS="portable")["kernels"] == "portable, in NumPy"


@needs("cc")
def test_with_a_compiler_only_other_formulas_are_compiled(installed, tmp_path):
    facts = installed.facts(PATH=os.environ["PATH"], PUZZLE_CACHE_DIR=tmp_path)

    assert (facts["kernels"], facts["formulas"].split(", ")[1]) == ("prebuilt", "and others compiled at first use")


def test_the_demo_and_the_benchmarks_main_nets_need_only_prebuilt_formulas(installed):
    program = """
import numpy as np
from benchmarks.cases import MAIN
from puzzle.cli import main
from puzzle.cost import CrossEntropy
from puzzle.handlers import Trainer

assert main(["demo", "--epochs", "1"]) == 0
for name, case in MAIN.items():
    (optimizer := case.optimizer()).setupOn(net := case.build())
    size = 1 if name == "vgg16" else 2
    Trainer(net, CrossEntropy(), optimizer, batchsize=size).train(case.randomData(3 * size), np.zeros(3 * size, int))
    print(name)
"""
    assert installed.run("python", "-W", "error", "-c", ONLY_PREBUILT + program).stdout.split()[-1] == "transformer"


def test_every_optimizer_activation_and_cell_needs_only_prebuilt_formulas(installed):
    program = """
import numpy as np
from puzzle import cost, modules as m, optimizers
from puzzle.containers import Sequential
from puzzle.handlers import Trainer

x, lengths = np.ones((6, 5, 4), np.float32), np.arange(6)
classes = [item for item in vars(optimizers).values() if isinstance(item, type) and item is not optimizers.Optimizer]
rules = [item for item in classes if issubclass(item, optimizers.Optimizer)]
for mode, rule in zip([*m.RNNMode] * len(rules), rules):
    cell = m.RNN(4, 4, mode=mode, batchFirst=True, useLengths=True)
    net = Sequential([cell, *map(m.Activation, m.ActivationType), m.Dropout(), m.BatchNorm(4)])
    (optimizer := rule()).setupOn(net)
    Trainer(net, cost.MSE(), optimizer, batchsize=2).train([x, lengths], x[:, 0])
print(len(rules))
"""
    assert int(installed.run("python", "-W", "error", "-c", ONLY_PREBUILT + program).stdout) >= 10


def test_the_formulas_of_parts_that_are_imported_late_are_prebuilt(installed):
    program = """
from puzzle.backends.cpu.fused import _prebuiltLoop
from puzzle.compat.backend import l1Penalty
from puzzle.models.rbm import sampleUnits

assert _prebuiltLoop(l1Penalty._trace) and _prebuiltLoop(sampleUnits._trace)
"""
    installed.run("python", "-c", program)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS.get(architecture(), ()))
def test_the_kernel_tests_pass_on_each_library_that_runs_here(installed, instructions):
    installed.install("pytest", "hypothesis")
    names = PLATFORMS[ownPlatform()].instructionSets
    if instructions not in names[: names.index(installed.facts()["vector instructions"]) + 1]:
        pytest.skip(f"this machine lacks {instructions}")
    wider = [
        path for name in names[names.index(instructions) + 1 :] for path in installed.packages.rglob(f"*-{name}.*")
    ]
    hidden = {path: path.rename(f"{path}.hidden") for path in wider}
    try:
        assert installed.facts()["vector instructions"] == instructions
        examples = os.environ.get("PUZZLE_TEST_EXAMPLES", "20")
        installed.run("pytest", "-xq", *KERNEL_TESTS, "tests/modules/test_sequences.py", PUZZLE_TEST_EXAMPLES=examples)
    finally:
        for path, moved in hidden.items():
            moved.rename(path)


@x86Only
@needs("qemu-x86_64")
@pytest.mark.parametrize(
    ("processor", "level"),
    [("qemu64", 0), ("Nehalem", 0), ("SandyBridge", 0), ("Haswell,-xsave", 0), ("Haswell,-fma", 0), ("Haswell", 1)],
)
def test_an_old_processor_gets_a_library_that_it_can_run(installed, processor, level):
    """Without XSAVE it has AVX2, and the system does not save the registers."""
    (baseline,) = installed.packages.rglob("*-SSE2.so")
    program = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).vectorLevel())"
    command = ["qemu-x86_64", "-cpu", processor, os.path.realpath(sys.executable), "-IS", "-c", program, baseline]

    assert int(subprocess.check_output(command, stderr=subprocess.DEVNULL)) == level
