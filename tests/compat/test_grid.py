import pytest

from puzzle.distributed.grid import findMpiexec
from tests.distributed.test_jobs import ON_THIS_HOST
from tests.helpers import runPython

PROGRAM = """
    import pathlib, sys, puzzle.compat
    puzzle.compat.install()

    from PuzzleLib import Config, Modules
    from PuzzleLib.Grid import runGrid
    Config.backend, Config.showWarnings = Config.Backend.cpu, False

    def node(nodeinfo, folder):
        from PuzzleLib.Backend import gpuarray

        wc = Modules.Linear(1, 1).vars["W"].wc
        seen = nodeinfo.gridsize, nodeinfo.meanValue(nodeinfo.index), wc, Config.showWarnings, gpuarray.zeros(3).size
        (folder / str(nodeinfo.index)).write_text(repr([float(value) for value in seen]))

    runGrid(node, 2, pathlib.Path(sys.argv[1]))
"""


@pytest.mark.skipif(findMpiexec() is None, reason="needs mpiexec")
def test_each_node_has_puzzlelibs_names_habits_and_config(tmp_path, monkeypatch):
    pytest.importorskip("mpi4py")
    for name, value in ON_THIS_HOST.items():
        monkeypatch.setenv(name, value)
    runPython(PROGRAM, tmp_path)

    assert [(tmp_path / name).read_text() for name in "01"] == ["[2.0, 0.5, 0.0, 0.0, 3.0]"] * 2
