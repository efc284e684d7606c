"""Draws how saved slices tile a tensor, and which file holds each."""

import bisect
import itertools
import os
from collections.abc import Sequence

from ..catalog import Catalog
from ..core import geometry
from ..core.errors import CheckpointError
from ..core.geometry import Box
from ..core.text import counted, table

_MOST = 12  # bands along an axis, and slices in the legend


def draw(catalog: Catalog, row: int) -> str:
    kind = catalog.kind_at(row)
    numbered = sorted((box, index) for index, box in enumerate(kind.boxes) if geometry.volume(box))
    boxes = [box for box, _ in numbered]
    parts = [counted(len(boxes), "slice")]
    if kind.shape and 0 not in kind.shape and boxes != [geometry.whole(kind.shape)]:
        parts.append(_picture(kind.shape, boxes))
    legend = [
        (number, geometry.describe(box), _home(catalog, row, index))
        for number, (box, index) in enumerate(numbered[: 2 * _MOST])
    ]
    parts.append(table(legend, right=[0]))
    if len(boxes) > len(legend):
        parts.append(f"and {len(boxes) - len(legend):,} more; `gpuckpt ls --json` lists them")
    return "\n".join(filter(None, parts))


def _home(catalog: Catalog, row: int, index: int) -> str:
    try:
        return os.path.basename(catalog.piece(row, index).extent.file.path)
    except CheckpointError as error:
        return f"{os.path.basename(error.file or '')} (unreadable)"


def _picture(shape: geometry.Shape, boxes: Sequence[Box]) -> str:
    edges = [
        sorted({0, size, *(e for box in boxes for e in box[axis])})
        for axis, size in enumerate(shape)
    ]
    axes = sorted(sorted(range(len(shape)), key=lambda axis: -len(edges[axis]))[:2])
    down, across = ([None, *axes])[-2:]
    rows = [0, 1] if down is None else edges[down][: _MOST + 1]
    columns = edges[across][: _MOST + 1] if across is not None else [0, 1]
    cells: list[list[list[int]]] = [[[] for _ in columns[1:]] for _ in rows[1:]]
    for number, box in enumerate(boxes):
        if not any(start for axis, (start, _) in enumerate(box) if axis not in axes):
            spans = [(0, 1) if axis is None else box[axis] for axis in (down, across)]
            for row, column in itertools.product(_bands(rows, spans[0]), _bands(columns, spans[1])):
                cells[row][column].append(number)
    labels = [[str(c[0]) if len(c) == 1 else "!!" if c else "??" for c in row] for row in cells]
    width = 2 + max(3, *(len(str(edge)) for edge in columns), len(str(len(boxes))))
    margin = 1 + len(str(rows[-1]))
    lines = [" " * margin + "".join(str(edge).ljust(width + 1) for edge in columns).rstrip()]
    for index, edge in enumerate(rows):
        above, below = (labels[i] if 0 <= i < len(labels) else None for i in (index - 1, index))
        joined = [bool(above and below and above[c] == below[c]) for c in range(len(columns) - 1)]
        rule = "+" + "".join((" " if same else "-") * width + "+" for same in joined)
        lines.append(("" if down is None else str(edge)).rjust(margin - 1) + " " + rule)
        if below:
            walls = ["|" if a != b else " " for a, b in zip(below, [*below[1:], None])]
            lines.append(
                " " * margin + "|" + "".join(c.center(width) + w for c, w in zip(below, walls))
            )
    notes = [f"axis {across} across"] + ([] if down is None else [f"axis {down} down"])
    notes += ["other axes at index 0"] * (len(shape) > 2) + ["not to scale"]
    notes += ["first part only"] * any(len(edges[axis]) > _MOST + 1 for axis in axes)
    marks = {"??": "?? is a gap", "!!": "!! is an overlap"}
    notes += [text for mark, text in marks.items() if any(mark in row for row in labels)]
    return "\n".join([*lines, ", ".join(notes)])


def _bands(edges: list[int], span: tuple[int, int]) -> range:
    return range(
        bisect.bisect_left(edges, span[0]), min(bisect.bisect_left(edges, span[1]), len(edges) - 1)
    )
