"""Reads a graph's edges from a text file, for graph_distances.py."""

import re
import sys
from decimal import Decimal
from pathlib import Path

import webencodings

COMMENT = r"#(?!N/A|[A-Z/0]+[!?])|%|//"  # A spreadsheet's #N/A or #REF! is a bad cell.
NUMBER = r"-?(\d{1,18}(\.0)?|\d\.\d{18}e\+[01]\d)"  # Also as pandas and NumPy save whole floats.


def read_edges(path):
    """Two node numbers a line, after at most one header row. Any further columns are ignored."""
    text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8")  # A byte-order mark wins.
    if "\0" in text:
        raise ValueError(f"{path} is not text. Save it as UTF-8, or UTF-16 with a byte-order mark")
    edges, header, width = [], None, None
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        row = re.split(COMMENT, line)[0].replace('"', "").strip().rstrip(",; \t")
        if not row:
            continue
        cells = re.split(r"\s*[,;]\s*|\s+", row)
        if header is None and not edges and not any(re.match(r"-?\d", cell) for cell in cells):
            header = line
            continue
        width = width or len(cells)
        # pandas saves its row numbers first, under an empty heading.
        ends = cells[1:3] if re.match('("")?[,;\t]', header or "") and width > 2 else cells[:2]
        ids = [Decimal(end) for end in ends if re.fullmatch(NUMBER, end)]
        if len(ids) < 2 or any(node != int(node) for node in ids):
            raise ValueError(f"{path}, line {number}: expected two node numbers, not {line[:60]!r}")
        if len(cells) != width:
            raise ValueError(f"{path}, line {number}: {len(cells)} columns, after rows of {width}")
        edges.append([int(node) for node in ids])
    if not edges:
        raise ValueError(f"{path} has no edges")
    if width > 2:
        print(f"{path} has {width} columns; using two, and no weights", file=sys.stderr)
    return edges
