"""Hashes chunks as they are read, and joins the checksums of an extent that spans several."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..catalog import Extent
from ..core.errors import CheckpointError, listed
from .moves import Draft
from .plan import CONTINUES, UNHASHED, Chunk, Plan


class Hashed(NamedTuple):
    """The checksum of a run of a file's bytes."""

    position: int
    size: int
    crc: int


def joined(extent: Extent, parts: Sequence[Hashed]) -> Hashed:
    """Return the checksum of runs that follow one another in an extent."""
    (position, size, crc), *rest = sorted(parts)
    for part in rest:
        size, crc = size + part.size, extent.codec.crc.combine(crc, part.crc, part.size)
    return Hashed(position, size, crc)


def blame(error: CheckpointError, names: Sequence[str]) -> CheckpointError:
    if len(names) > 1:
        error.cause += f" (the same block also holds {listed(names[1:])})"
    return error.at(tensor=names[0]).detached()


def judge_parts(draft: Draft, number: int, parts: Sequence[Hashed]) -> None:
    """Raise unless what several ranks have hashed makes up the checksum of an extent."""
    extent = draft.extent(number)
    try:
        extent.judge(joined(extent, parts).crc)
    except CheckpointError as error:
        raise blame(error, draft.names_in(number)) from None


class Checksums:
    """What the workers of one run have hashed."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock = plan, threading.Lock()
        self._unfinished: dict[int, tuple[int, list[Hashed]]] = {}  # bytes so far, and the parts
        self.shares: dict[int, Hashed] = {}  # of the extents that the plan hashes only in part

    def faults_in(self, chunk: Chunk, buffers: Sequence[memoryview]) -> Iterator[CheckpointError]:
        """Hash a chunk, and yield an error for each extent that it shows to be damaged."""
        draft = self._plan.draft
        codec = draft.selection.pieces.codecs[draft.extents.codec[chunk.extents.start]]
        update, expectations = (
            codec.crc.update,
            self._plan.segments.expected[chunk.segments].tolist(),
        )
        crc = 0
        for index, expected in enumerate(expectations):
            if expected == UNHASHED:
                continue
            crc = update(buffers[index], crc)
            if expected == CONTINUES:
                continue
            if crc != expected:
                first = index
                while first and expectations[first - 1] == CONTINUES:
                    first -= 1
                yield from self._account(
                    chunk.segments.start + first, chunk.segments.start + index, crc
                )
            crc = 0

    def _account(self, first: int, last: int, crc: int) -> Iterator[CheckpointError]:
        """Note the checksum of some segments, and judge their extent if that completes it."""
        plan, segments = self._plan, self._plan.segments
        number, position = segments.extent.item(first), segments.position.item(first)
        size = segments.position.item(last) + segments.size.item(last) - position
        with self._lock:
            done, parts = self._unfinished.pop(number, (0, []))
            parts.append(Hashed(position, size, crc))
            if done + size < plan.hashed_bytes[number]:
                self._unfinished[number] = done + size, parts
                return
        extent = plan.draft.extent(number)
        found = joined(extent, parts)
        if found.size < extent.size:
            self.shares[number] = found
            return
        try:
            extent.judge(found.crc)
        except CheckpointError as error:
            yield blame(error, plan.draft.names_in(number))
