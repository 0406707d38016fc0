"""Tables in Markdown."""

from collections.abc import Sequence


def printTable(title: str, rows: Sequence[dict[str, str]]) -> None:
    """Each row maps the headings to its cells."""
    print(f"\n{title}\n\n| {' | '.join(rows[0])} |\n|---|{'--:|' * (len(rows[0]) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row.values())} |", flush=True)


def milliseconds(time: float | None) -> str:
    """None is the time of a peer that was asked for and did not start."""
    return "failed" if time is None else f"{time:,.{2 if time < 10 else 1 if time < 100 else 0}f}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"
