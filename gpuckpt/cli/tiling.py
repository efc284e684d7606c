"""Draws how saved slices tile a tensor, and which file holds each."""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence

from ..catalog import Catalog
from ..core import geometry
from ..core.errors import CheckpointError
from ..core.geometry import Box
from ..core.text import counted, table

_MOST = 12  # bands along an axis; the legend has twice as many slices
_GAP, _OVERLAP = "??", "!!"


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
    """Draw the two axes that are cut most often. A vector lies across."""
    edges = [
        sorted({0, size, *(e for box in boxes for e in box[axis])})
        for axis, size in enumerate(shape)
    ]
    axes = sorted(sorted(range(len(shape)), key=lambda axis: -len(edges[axis]))[:2])
    down, across = axes[0] if len(axes) == 2 else None, axes[-1]
    rows = [0, 1] if down is None else edges[down][: _MOST + 1]
    columns = edges[across][: _MOST + 1]
    cells: list[list[list[int]]] = [[[] for _ in columns[1:]] for _ in rows[1:]]
    for number, box in enumerate(boxes):
        if not any(start for axis, (start, _) in enumerate(box) if axis not in axes):
            own_rows = [0] if down is None else _bands(rows, box[down])
            for row, column in itertools.product(own_rows, _bands(columns, box[across])):
                cells[row][column].append(number)
    labels = [list(map(_label, row)) for row in cells]

    notes = [f"axis {across} across"]
    if down is not None:
        notes.append(f"axis {down} down")
    if len(shape) > 2:
        notes.append("other axes at index 0")
    notes.append("not to scale")
    if any(len(edges[axis]) > _MOST + 1 for axis in axes):
        notes.append("first part only")
    for mark, meaning in [(_GAP, "a gap"), (_OVERLAP, "an overlap")]:
        if any(mark in row for row in labels):
            notes.append(f"{mark} is {meaning}")
    lefts = [" ", " "] if down is None else list(map(str, rows))
    width = 2 + max(3, len(str(columns[-1])), len(str(len(boxes))))
    return "\n".join([*_grid(labels, lefts, columns, width), ", ".join(notes)])


def _label(slices: Sequence[int]) -> str:
    if not slices:
        return _GAP
    return _OVERLAP if len(slices) > 1 else str(slices[0])


def _grid(
    labels: Sequence[Sequence[str]], lefts: Sequence[str], tops: Sequence[int], width: int
) -> Iterator[str]:
    """Yield lines with walls between the cells that differ. `lefts` and `tops` name the edges."""
    margin = " " * (len(lefts[-1]) + 1)
    yield margin + "".join(str(top).ljust(width + 1) for top in tops).rstrip()
    outside = [""] * len(labels[0])
    for left, (above, below) in zip(lefts, itertools.pairwise([outside, *labels, outside])):
        rules = [(" " if a == b else "-") * width for a, b in zip(above, below)]
        yield f"{left} ".rjust(len(margin)) + f"+{'+'.join(rules)}+"
        if below is not outside:
            walls = [" " if a == b else "|" for a, b in itertools.pairwise([*below, ""])]
            cells = [label.center(width) + wall for label, wall in zip(below, walls)]
            yield f"{margin}|{''.join(cells)}"


def _bands(edges: list[int], span: tuple[int, int]) -> range:
    return range(
        bisect.bisect_left(edges, span[0]), min(bisect.bisect_left(edges, span[1]), len(edges) - 1)
    )
