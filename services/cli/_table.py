"""Tables. Every cell is rich's `Text`, so nothing in one is markup or a control code."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from ._text import printable

Cell = str | tuple[str, str] | Text
"""Text, or text and its style."""

_GAP = 2


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    return [line.plain for line in styled_table(rows)]


def styled_table(rows: Sequence[Sequence[Cell]], heading: str = "") -> list[Text]:
    """A line for each row. `heading` is the style of the first."""
    cells = [[styled(cell).copy() for cell in row] for row in rows]
    # The last column is not padded, or one long command would cost its length on every row.
    for column in list(zip(*cells, strict=True))[:-1]:
        width = max(cell.cell_len for cell in column) + _GAP
        for cell in column:
            cell.pad_right(width - cell.cell_len)
    lines = [Text().join(row) for row in cells]
    for line in lines:
        line.rstrip()
    lines[0].stylize(heading)
    return lines


def styled(cell: Cell) -> Text:
    if isinstance(cell, Text):
        return cell
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(text), style)
