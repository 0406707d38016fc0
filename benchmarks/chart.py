"""The ratios as a bar chart."""

from pathlib import Path
from typing import Any

import matplotlib  # type: ignore[import-not-found, unused-ignore]
from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

# Middle tones on no background, which show on both white and black.
INK, AHEAD, SHORT, MARK = "#7d8590", "#3b8eea", "#9aa4af", "#e8710a"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "puzzle",  # The same figures give the same file.
    "font.size": 11,
    "ytick.left": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    **{f"axes.spines.{side}": False for side in ("left", "top", "right")},
}


def draw(bars: dict[str, tuple[float, float | None]], path: Path) -> None:
    """`bars` has each name's ratio, and the ratio that it must reach."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((7.5, 1.1 + 0.36 * len(bars)), layout="constrained")
        axes = figure.subplots()
        for row, (ratio, target) in enumerate(bars.values()):
            axes.barh(row, ratio, 0.6, color=AHEAD if ratio >= (target or 1) else SHORT)
            end = max(ratio, target or 0, 1), row
            label = f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
            axes.annotate(label, end, (6, 0), textcoords="offset points", va="center", weight="bold")
        axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="PyTorch")
        if marks := [(target, row) for row, (_, target) in enumerate(bars.values()) if target]:
            axes.plot(
                *zip(*marks, strict=True), "|", color=MARK, markersize=21, markeredgewidth=2.5, label="must reach"
            )

        axes.set_yticks(range(len(bars)), list(bars))
        axes.set(ylim=(len(bars) - 0.4, -0.6), xlabel="Speed of a training step, relative to PyTorch", xmargin=0.12)
        figure.legend(loc="outside upper right", ncols=2, frameon=False, markerscale=0.6)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})
