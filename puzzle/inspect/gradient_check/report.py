from dataclasses import dataclass
from enum import StrEnum

from puzzle.modules import Module


class Verdict(StrEnum):
    """What `gradientCheck` made of one gradient."""

    ok = "ok"
    wrong = "WRONG"
    unresolved = "unresolved"  # Rounding or kinks hide the derivative, and no step contradicts the gradient.
    uncheckable = "UNCHECKABLE"  # The output is not finite, or not the same twice.

    @property
    def passes(self) -> bool:
        return self in (Verdict.ok, Verdict.unresolved)


@dataclass(frozen=True)
class ReportRow:
    """One gradient: of `module`, or of the cost if that is None, with respect to `tensor`."""

    module: Module | None
    label: str
    tensor: str
    precision: str
    error: float
    verdict: Verdict
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.verdict.passes


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `gradientCheck`: true if it passed, and a table when printed."""

    rows: tuple[ReportRow, ...]

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    @property
    def culprit(self) -> Module | None:
        """The first module whose backward is wrong; None if there is none, as when only the cost is."""
        return next((row.module for row in self.rows if row.verdict == Verdict.wrong), None)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        table = [("module", "gradient of", "type", "rel. error", "verdict")]
        for row in self.rows:
            verdict = f"{row.verdict}: {row.note}" if row.note else row.verdict
            table.append((row.label, row.tensor, row.precision, f"{row.error:.1e}", verdict))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, self._conclusion()])

    def _conclusion(self) -> str:
        if wrong := dict.fromkeys(row.label for row in self.rows if row.verdict == Verdict.wrong):
            return f"Failed: wrong gradients in {', '.join(wrong)}."
        if not self.passed:
            return "Failed: some gradients could not be checked."
        if remarked := dict.fromkeys(row.label for row in self.rows if row.note):
            return f"Passed, but see the remarks on {', '.join(remarked)}."
        unresolved = any(row.verdict == Verdict.unresolved for row in self.rows)
        return "Passed, as far as finite differences resolve." if unresolved else "Passed."
