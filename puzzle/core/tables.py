"""Tables for a terminal, and users' text made fit to show."""

import unicodedata
from collections.abc import Iterable, Sequence

Row = Sequence[str]

UNSHOWN = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")  # Unicode's categories of what moves the cursor, or is no text at all.
JOINERS = "\u200c\u200d"  # Persian and Indic spelling needs these.


def plain(text: object, limit: int | None = None) -> str:
    """One line, with control characters spelt out. If it is longer than `limit`, it loses its middle."""
    line = str(text)
    if not line.isprintable():
        line = "".join(ascii(x)[1:-1] if unicodedata.category(x) in UNSHOWN and x not in JOINERS else x for x in line)
    if limit is None or len(line) <= limit:
        return line
    tail = (limit - 3) // 2
    return f"{line[: limit - 3 - tail]}...{line[len(line) - tail :]}"


def table(headings: Row, rows: Iterable[Row], totals: Iterable[Row] = (), textColumns: int = 1) -> str:
    """The first `textColumns` are set to the left and the rest to the right, with a rule between the three parts."""
    parts = [[list(map(plain, row)) for row in part] for part in ([headings], rows, totals)]
    widths = [max(map(_width, column)) for column in zip(*(row for part in parts for row in part), strict=True)]

    def line(row: Row) -> str:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (x + gap if i < textColumns else gap + x for i, (x, gap) in enumerate(zip(row, gaps, strict=True)))
        return "  ".join(cells)

    rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
    return f"\n{rule}\n".join("\n".join(map(line, part)) for part in parts if part)


def _width(text: str) -> int:
    """In a terminal's cells: an accent takes none, and a Chinese character two."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
