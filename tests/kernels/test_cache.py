import dataclasses
import os
import subprocess
import sys

import pytest

from puzzle.backends.cpu.cache import cacheFolder, loadLibrary
from puzzle.backends.cpu.compiler import Compiler, CompilerError, findCompiler
from tests.helpers import environment, runPython
from tests.systems import WITHOUT_PREBUILT, needsCompiler, windowsLacks

pytestmark = pytest.mark.cpuOnly
needsModes = windowsLacks("the owners and modes of POSIX")

ANSWER = {"answer.c": '#include "common.h"\nEXPORT int answer(void) { return 42; }'}
LOAD_ANSWER = f"""
from puzzle.backends.cpu.cache import loadLibrary
from puzzle.backends.cpu.compiler import findCompiler
print(loadLibrary(findCompiler(), {ANSWER!r}).answer())
"""
MULTIPLY = """
import numpy as np
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.modules import Linear
layer = Linear(2, 1)
layer.W.fill(3)
print([layer(np.ones((1, 2))).get().item() for _ in range(2)], tunedPathIsOn())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUZZLE_CACHE_DIR", str(tmp_path / "with space"))
    return cacheFolder()


@needsCompiler
def test_eight_processes_start_at_once_on_an_empty_cache(cache):
    command, settings = [sys.executable, "-c", MULTIPLY], environment(PUZZLE_CFLAGS="-O0")
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=settings) for _ in range(8)]

    assert [process.communicate()[0].strip() for process in processes] == ["[6.0, 6.0] True"] * 8


@needsCompiler
def test_a_cached_library_is_not_compiled_again(cache, monkeypatch):
    loadLibrary(findCompiler(), ANSWER)
    monkeypatch.delattr(Compiler, "buildLibrary")

    assert loadLibrary(findCompiler(), ANSWER).answer() == 42


@pytest.mark.parametrize("kept", [0, 0.5])
@needsCompiler
def test_a_truncated_entry_is_rebuilt(cache, kept):
    runPython(LOAD_ANSWER)
    (library,) = cache.glob("*/*.so")
    whole = library.read_bytes()
    library.write_bytes(whole[: int(kept * len(whole))])

    assert runPython(LOAD_ANSWER).stdout.strip() == "42"
    assert len(whole) in [path.stat().st_size for path in cache.glob("*/*.so")]


@needsCompiler
def test_a_process_killed_while_compiling_blocks_nobody(cache):
    die = "import os; from puzzle.backends.cpu.compiler import Compiler; Compiler.buildLibrary = lambda *_: os._exit(0)"
    runPython(die + LOAD_ANSWER)

    assert list(cache.glob("*/*/answer.c"))
    assert runPython(LOAD_ANSWER).stdout.strip() == "42"


@pytest.mark.parametrize("home", [None, "/dev/null/home"])
@needsCompiler
@needsModes
def test_it_runs_without_a_usable_home(home):
    noAccount = "import pwd; pwd.getpwuid = {}.__getitem__"
    result = runPython(noAccount + LOAD_ANSWER, HOME=home, XDG_CACHE_HOME=None, PUZZLE_CACHE_DIR=None)

    assert result.stdout.strip() == "42"


@pytest.mark.parametrize(("levelsUp", "mode"), [(0, 0o777), (0, 0o1777), (0, 0o770), (1, 0o777), (2, 0o777)])
@needsCompiler
@needsModes
def test_a_cache_that_others_can_write_to_or_swap_is_not_used(cache, levelsUp, mode):
    [cache, *cache.parents][levelsUp].chmod(mode)

    assert loadLibrary(findCompiler(), ANSWER).answer() == 42
    assert not list(cache.iterdir())


@pytest.mark.parametrize("mode", [0o755, 0o775, 0o1777])
@needsModes
def test_a_folder_like_a_home_or_tmp_may_hold_the_cache(cache, mode):
    os.chown(cache.parent, -1, os.getgid())
    cache.parent.chmod(mode)

    assert cacheFolder() == cache


@needsModes
def test_another_users_cache_is_not_used(cache, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: cache.stat().st_uid + 1)

    assert cacheFolder() is None


@needsCompiler
@needsModes
def test_the_cache_is_private_whatever_the_umask(tmp_path):
    runPython("import os; os.umask(0)" + LOAD_ANSWER, PUZZLE_CACHE_DIR=tmp_path / "new")

    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")] == [0o700] * 4


@pytest.mark.parametrize("opened", ["entry", "library"])
@needsCompiler
@needsModes
def test_a_library_that_others_could_have_planted_is_not_loaded(cache, opened):
    loadLibrary(findCompiler(), {"answer.c": ANSWER["answer.c"].replace("42", "13")})
    (planted,) = cache.glob("*/*.so")
    runPython(LOAD_ANSWER)
    (honest,) = set(cache.glob("*/*.so")) - {planted}
    honest.unlink()
    planted = planted.rename(honest.with_name(planted.name))
    (planted if opened == "library" else planted.parent).chmod(0o777)

    assert runPython(LOAD_ANSWER).stdout.strip() == "42"


@needsCompiler
def test_the_key_covers_source_flags_compiler_and_cpu(cache):
    usual = findCompiler()
    loadLibrary(usual, ANSWER)
    loadLibrary(usual, {"answer.c": ANSWER["answer.c"].replace("42", "43")})
    loadLibrary(dataclasses.replace(usual, flags=(*usual.flags, "-O1")), ANSWER)
    loadLibrary(dataclasses.replace(usual, program=(*usual.program, "-w")), ANSWER)
    loadLibrary(dataclasses.replace(usual, macros=usual.macros + "\n#define __ANOTHER_CPU__ 1"), ANSWER)

    assert len(list(cache.iterdir())) == 5
    assert usual.macro("__VERSION__")
    assert usual.vectorInstructions != "none"


@needsCompiler
def test_a_failed_build_quotes_the_compiler(cache):
    with pytest.raises(CompilerError, match="no such luck"):
        loadLibrary(findCompiler(), {"broken.c": "#error no such luck"})


@pytest.mark.parametrize("settings", [{"CC": "/no/such/cc"}, {"CC": "false"}, {"CC": 'cc "'}, {"CC": None, "PATH": ""}])
def test_without_a_compiler_the_portable_path_runs_and_says_so_once(settings, cache):
    result = runPython(WITHOUT_PREBUILT + "import sys; sys.modules['ziglang'] = None" + MULTIPLY, **settings)

    assert result.stdout.strip() == "[6.0, 6.0] False"
    assert result.stderr.count("RuntimeWarning: puzzle is using its slower portable kernels") == 1


def test_importing_compiles_nothing_and_loads_nothing_heavy(tmp_path):
    script = "import sys, puzzle; print([name for name in sys.modules if name.startswith(tuple(sys.argv[1:]))])"
    heavy = "puzzle.backends.cpu", "h5py", "tqdm", "subprocess", "numpy.random"

    assert runPython(script, *heavy, PUZZLE_CACHE_DIR=tmp_path).stdout.strip() == "[]"
    assert not list(tmp_path.iterdir())
