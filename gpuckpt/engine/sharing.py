"""Lets the ranks of one restore fail together, and share the work of verifying.

A checksum covers a whole extent, of which a rank may need little. Where the ranks' byte ranges
in an extent do not interleave, each hashes only its own range, stretched to meet the next. They
then exchange those checksums, and every rank combines them into the stored one.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..catalog import PARTIAL, Catalog, Entry, Extent, Piece
from ..catalog.stream import checksum_error
from ..core import geometry
from ..core.errors import CheckpointError
from ..core.geometry import Box
from .fingerprint import Fingerprint, difference, fingerprint
from .plan import Plan, Request

_Key: TypeAlias = tuple[int, int, int]  # an extent on any rank: file number, offset, size
_Range: TypeAlias = tuple[int, int]  # in the file


class Team(NamedTuple):
    """`gather` sends a value to all ranks, and returns each one's. A lone rank has none."""

    gather: Callable[[Any], Mapping[int, Any]] | None = None

    @contextlib.contextmanager
    def together(self) -> Iterator[list[Any]]:
        """Run a step on every rank, and raise on all of them if it fails on one.

        What the step appends to the list is, afterwards, replaced by what all ranks appended.
        """
        values: list[Any] = []
        try:
            yield values
        except BaseException as error:
            if self.gather:
                self.gather((f"{type(error).__name__}: {error}", []))
            raise
        if self.gather:
            answers = sorted(self.gather((None, values)).items())
            for rank, (failure, _) in answers:
                if failure:
                    raise CheckpointError(f"rank {rank} failed with {' '.join(failure.split())}")
            values[:] = [value for _, (_, theirs) in answers for value in theirs]


class _Needs(NamedTuple):
    """What one rank tells the others before anything is written."""

    path: str
    fingerprint: Fingerprint
    extents: Mapping[_Key, tuple[int, _Range]]  # each one's checksum, and the range that is read


class SharedChecksums:
    """One rank's part in verifying the extents that several ranks read."""

    def __init__(self, catalog: Catalog, requests: Sequence[Request]) -> None:
        self._catalog, self._requests = catalog, requests
        self._fingerprint = fingerprint(catalog)
        self._numbers = {file: number for number, file in enumerate(catalog.files)}
        self._needs: dict[_Key, tuple[int, _Range]] = {}
        self._extents: dict[_Key, tuple[Extent, str]] = {}
        self._parts: dict[_Key, Extent] = {}
        wanted: dict[tuple[_Key, int], tuple[Entry, Piece, list[Box]]] = {}
        for (entry, region, pieces), _ in requests:
            for piece in pieces:
                place = self._key(piece.extent), piece.offset
                wanted.setdefault(place, (entry, piece, []))[2].append(region)
        for (key, _), (entry, piece, regions) in wanted.items():
            if (checksum := piece.extent.checksum) is not None:
                # The plan reads a piece once, as far as the bounds of all its requests.
                start, stop = _range(entry, geometry.bounding(regions), piece)
                _, (low, high) = self._needs.get(key, (0, (start, stop)))
                self._needs[key] = checksum, (min(low, start), max(high, stop))
                self._extents[key] = piece.extent, entry.name

    def needs(self) -> Any:
        """Return what the other ranks must know of this one's reads."""
        return _Needs(self._catalog.path, self._fingerprint, self._needs)

    def narrowed(self, everyone: Sequence[_Needs]) -> list[Request]:
        """Return the requests, with each extent that can be shared cut down to this rank's part.

        Raises if the ranks have opened different checkpoints, even if there are no requests.
        """
        for other in everyone:
            if cause := difference(self._catalog, self._fingerprint, other.fingerprint):
                raise self._different(other, cause)
        for key, (checksum, own) in self._needs.items():
            theirs = set()
            for other in everyone:
                if need := other.extents.get(key):
                    if need[0] != checksum:
                        raise self._different(other, f"tensor '{self._extents[key][1]}' differs")
                    theirs.add(need)
            ranges, (extent, _) = sorted(span for _, span in theirs), self._extents[key]
            if ranges[1:] and all(a[1] <= b[0] for a, b in itertools.pairwise(ranges)):
                edges = [
                    extent.offset,
                    *(start for start, _ in ranges[1:]),
                    extent.offset + extent.size,
                ]
                start, stop = edges[ranges.index(own) :][:2]
                self._parts[key] = extent._replace(
                    offset=start, size=stop - start, checksum=PARTIAL
                )
        return [
            (selection._replace(pieces=list(map(self._narrow, selection.pieces))), out)
            for selection, out in self._requests
        ]

    def findings(self, plans: Sequence[Plan]) -> list[tuple[_Key, int, int, int]]:
        """Return (extent, offset, size, checksum) for each part that this rank has hashed."""
        return [
            (key, part.offset, part.size, plan.partial_checksums[id(part)])
            for key, part in self._parts.items()
            for plan in plans
            if id(part) in plan.partial_checksums
        ]

    def judge(self, findings: Sequence[tuple[_Key, int, int, int]]) -> None:
        """Raise unless the ranks' parts make up each of this rank's extents and its checksum."""
        parts: dict[_Key, set[tuple[int, ...]]] = {}
        for key, *part in findings:
            parts.setdefault(key, set()).add(tuple(part))
        for key in self._parts:
            (extent, name), crc, hashed = self._extents[key], 0, 0
            # Replicas that read different bytes count twice, and so fail too.
            for _, size, part_crc in sorted(parts.get(key, ())):
                crc, hashed = extent.crc.combine(crc, part_crc, size), hashed + size
            if (crc, hashed) != (extent.checksum, extent.size):
                raise checksum_error(extent, crc).at(tensor=name)

    def _different(self, other: _Needs, cause: str) -> CheckpointError:
        return CheckpointError(
            f"the ranks have opened different checkpoints, this one and another rank's "
            f"'{other.path}': {cause}",
            self._catalog.path,
        )

    def _key(self, extent: Extent) -> _Key:
        return self._numbers[extent.file], extent.offset, extent.size

    def _narrow(self, piece: Piece) -> Piece:
        if (part := self._parts.get(self._key(piece.extent))) is None:
            return piece
        return piece._replace(extent=part, offset=piece.offset + piece.extent.offset - part.offset)


def _range(entry: Entry, region: Box, piece: Piece) -> _Range:
    extent, itemsize = piece.extent, entry.dtype.numpy.itemsize
    needed = geometry.intersect(piece.box, region)
    if piece.decoder or extent.inflate or needed is None:
        return extent.offset, extent.offset + extent.size
    strides = piece.strides or geometry.row_major(geometry.shape_of(piece.box), itemsize)
    start = (
        extent.offset
        + piece.offset
        + geometry.offset_of(geometry.relative(needed, piece.box), strides)
    )
    return start, start + geometry.span(geometry.shape_of(needed), strides, itemsize)
