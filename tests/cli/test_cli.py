import re

import pytest

from puzzle.cli import main
from tests.datasets.idx_files import writeDigits
from tests.helpers import runPython
from tests.systems import NO_SUCH_FILE, WITHOUT_PREBUILT

COMMAND = "import sys; from puzzle.cli import main; sys.exit(main())"


def accuracyIn(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


def test_the_demo_learns_the_digits_behind_a_progress_bar(capsys):
    assert main(["demo"]) == 0
    output, progress = capsys.readouterr()
    assert accuracyIn(output) >= 97
    assert "100%" in progress


@pytest.mark.cpuOnly
def test_the_demo_runs_without_a_compiler():
    result = runPython(WITHOUT_PREBUILT + COMMAND, "demo", "--epochs", 4, CC="/no/such/cc")

    assert accuracyIn(result.stdout) >= 90
    assert result.stderr.count("RuntimeWarning: puzzle is using") == 1


def test_the_demo_reads_a_folder_and_writes_nothing_to_it(tmp_path, capsys):
    writeDigits(tmp_path, "{}-{}.idx{}-ubyte.gz", zipped=True)

    assert main(["demo", "--data", str(tmp_path), "--epochs", "4"]) == 0
    assert accuracyIn(capsys.readouterr().out) >= 85
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(("folder", "message"), [("absent", NO_SUCH_FILE), (".", "is truncated")])
def test_bad_data_is_one_line_and_a_failure(folder, message, tmp_path, capsys):
    writeDigits(tmp_path)
    images = tmp_path / "train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:1000])

    assert main(["demo", "--data", str(tmp_path / folder)]) == 1
    assert re.fullmatch(f"puzzle: error: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.cpuOnly
def test_info_describes_the_set_up():
    facts = dict(re.findall(r"(.+?): +(.+)", runPython(COMMAND, "info", PUZZLE_NUM_THREADS=3).stdout))

    assert list(facts) == [
        "puzzle",
        "device",
        "kernels",
        "formulas",
        "vector instructions",
        "threads",
        "compiler",
        "cache",
        "GPUs",
        "tuned path",
    ]
    assert (facts["threads"], facts["tuned path"]) == ("3", "on")


@pytest.mark.parametrize("setting", [{"CC": "/no/such/cc"}, {"PUZZLE_KERNELS": "portable"}])
def test_info_says_why_the_tuned_path_is_off(setting):
    facts = runPython(WITHOUT_PREBUILT + COMMAND, "info", **setting).stdout

    assert re.search(f"tuned path: +off, because .*{next(iter(setting.values()))}", facts)
