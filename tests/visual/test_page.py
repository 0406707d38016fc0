import re
from pathlib import Path

import pytest

from tests.visual.support import needsDot


@needsDot
def test_the_manual_page_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    for extra in ("PIL", "graphviz", "matplotlib"):
        pytest.importorskip(extra)
    page = (Path(__file__).parents[2] / "docs" / "inspecting.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)

    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})

    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()] == shown.splitlines()
    assert len(list(tmp_path.iterdir())) == 6
