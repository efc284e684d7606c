"""Finds the unwritten part of a download that was given its full size in advance.

That part is a hole, and reads as zeros. But sparse and compressing file systems also make holes of
real zeros, so a hole is a fault only if the zeros start where no model's do: real ones fill whole
tensors or whole rows, or lie among sparse values, while a download stops at any byte.
"""

import bisect
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...core.errors import CheckpointError
from ...storage.files import File

_BLOCK = 4096
_LOOK_BACK = 16 << 20  # the largest record of ZFS, whose holes are whole records
_RUN = 16  # values; fewer say nothing about the tensor


class Span(NamedTuple):
    """The bytes of a tensor in its file."""

    start: int
    stop: int
    name: str
    item: int  # bytes of one value
    row: int  # in values; see `row_length`


def row_length(shape: Sequence[int]) -> int:
    """Return the shortest unit of last axes that a download would rarely end with, or 0."""
    length = 1
    for size in reversed(shape[1:]):
        length *= size
        if length >= _RUN:
            return length
    return 0


def may_be_unfinished(file: File, base: int) -> bool:
    """Say, in two system calls, whether the data from `base` on is worth `check_written`."""
    if file.remote or file.size - base < _BLOCK:
        return False
    return bool(file.hole_after(base)) or _is_zero(file, file.size - _BLOCK)


def check_written(file: File, spans: Sequence[Span]) -> None:
    """Raise if a hole cuts a tensor short. `spans` fill the file after its header, in order."""
    _uncover_last_hole(file, spans)
    position = judged = spans[0].start
    while hole := file.hole_after(position):
        start, stop = hole
        zeros = _start_of_zeros(file, max(judged, start - _LOOK_BACK), start)
        judged = stop
        cut = _span_at(spans, zeros)
        if _is_cut_short(file, cut, zeros, start, stop):
            raise CheckpointError(
                f"it is an unfinished download: its values stop at byte {zeros:,}, and nothing is "
                f"stored from there to byte {stop:,}; download the file again",
                file.path,
                cut.name,
            )
        # A sparse tensor may have thousands of holes, so after its first only its last is seen.
        position = max(stop, _span_at(spans, start).stop - 1)
        if position > stop and (last := file.hole_after(position)) and last[0] == position:
            position = _start_of_hole(file, stop, position)


def _span_at(spans: Sequence[Span], offset: int) -> Span:
    return spans[bisect.bisect_right(spans, offset, key=lambda span: span.start) - 1]


def _uncover_last_hole(file: File, spans: Sequence[Span]) -> None:
    """Space from `fallocate` shows as a hole only until something reads it into the cache."""
    if not _is_zero(file, file.size - _BLOCK):
        return
    base = spans[0].start
    blocks = range(base + -base % _BLOCK, file.size, _BLOCK)
    number = bisect.bisect_left(blocks, True, key=partial(_is_zero, file))
    if number < len(blocks):
        start = blocks[number]
        zeros = _start_of_zeros(file, max(base, start - _BLOCK), start)
        if _is_cut_short(file, _span_at(spans, zeros), zeros, start, file.size):
            file.uncache(start)


def _is_zero(file: File, offset: int) -> bool:
    return not file.read(offset, min(_BLOCK, file.size - offset)).strip(b"\0")


def _start_of_hole(file: File, low: int, inside: int) -> int:
    """Return the start of the hole that has the byte `inside`, which is not before `low`."""

    def is_inside(position: int) -> bool:
        hole = file.hole_after(position)
        return hole is not None and hole[0] == position and hole[1] > inside

    return low + bisect.bisect_left(range(low, inside), True, key=is_inside)


def _start_of_zeros(file: File, low: int, stop: int) -> int:
    """Return where the zeros before `stop` begin, as a hole begins only with a whole block."""
    step = _BLOCK
    while stop > low:
        start = max(low, stop - step)
        if kept := len(file.read(start, stop - start).rstrip(b"\0")):
            return start + kept
        stop, step = start, 2 * step
    return low


def _is_cut_short(file: File, span: Span, zeros: int, start: int, stop: int) -> bool:
    """Judge the hole from `start` to `stop`, given that the zeros begin at `zeros`, in `span`."""
    written = -((span.start - zeros) // span.item)  # values, of which the last may end in zeros
    end = span.start + written * span.item
    dense_from = end - _RUN * span.item
    if not written or end >= span.stop or dense_from < 0:
        return False
    if not _is_dense(file, dense_from, span.item):
        return False
    at_block = end >= start  # downloads are written in blocks, which mean nothing to a tensor
    if at_block and stop > span.stop:
        return True
    has_rows = span.row > 0
    if span.stop - end < _RUN * span.item or (has_rows and written % span.row == 0):
        return False
    if stop > span.stop:
        return True
    # A hole within one tensor may be part of a triangle or a band, so it takes more.
    if stop == span.stop:
        return at_block or (has_rows and span.stop - end > span.row * span.item)
    resumed = (stop - span.start) // span.item
    if has_rows and (resumed % span.row == 0 or resumed - written < 2 * span.row):
        return False
    room = span.stop - stop >= _RUN * span.item
    return (
        at_block and room and _is_dense(file, stop, span.item) and any(file.read(stop, span.item))
    )


def _is_dense(file: File, offset: int, item: int) -> bool:
    values = np.frombuffer(file.read(offset, _RUN * item), np.uint8).reshape(_RUN, item)
    return int(values.any(axis=1).sum()) >= _RUN // 2
