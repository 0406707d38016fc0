"""docs/datasets.md."""

import re
import subprocess
import sys

from tests.helpers import ROOT, environment


def test_the_examples_print_what_their_comments_say(tmp_path):
    """As a script, since the workers must be able to find its transformer."""
    page = (ROOT / "docs/datasets.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (script := tmp_path / "page.py").write_text(code, encoding="utf-8")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment(), timeout=120)

    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == set(re.findall(r"print\(.*\)  # (.*)", code))  # Spawned workers repeat.
