"""Lets the ranks of one restore fail together, and share the work of verifying.

A checksum covers a whole extent, of which a rank may need little. Where the ranks' byte ranges
in an extent do not interleave, each hashes only its own range, stretched to meet the next. They
then exchange those checksums, and every rank combines them into the stored one.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..core.columns import Column, filled
from ..core.errors import CheckpointError
from .checksums import Hashed, joined
from .fingerprint import Fingerprint, difference, fingerprint
from .moves import Draft

_Key: TypeAlias = tuple[int, int, int]  # an extent on any rank: file number, offset, size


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


class _Need(NamedTuple):
    """The range that a rank reads of an extent."""

    start: int
    stop: int
    checksum: int


class _Needs(NamedTuple):
    """What one rank tells the others before anything is written."""

    path: str
    fingerprint: Fingerprint
    extents: Mapping[_Key, _Need]


class SharedChecksums:
    """One rank's part in verifying the extents that several ranks read."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._catalog = draft, draft.selection.catalog
        self._fingerprint = fingerprint(self._catalog)
        extents, files = draft.extents, draft.selection.pieces.files
        numbers = {file: number for number, file in enumerate(self._catalog.files)}
        file = [numbers[files[number]] for number in extents.file.tolist()]
        self._keys = list(zip(file, extents.start.tolist(), extents.length.tolist()))
        needs = map(_Need, *(each.tolist() for each in (*draft.reaches(), extents.checksum)))
        self._needs = dict(itertools.compress(zip(self._keys, needs), draft.hashed))
        self._shared: list[int] = []

    def needs(self) -> Any:
        """Return what the other ranks must know of this one's reads."""
        return _Needs(self._catalog.path, self._fingerprint, self._needs)

    def shares(self, everyone: Sequence[_Needs]) -> tuple[Column, Column]:
        """Return the range that this rank is to hash of each extent.

        Raises if the ranks have opened different checkpoints, even if it reads nothing.
        """
        for other in everyone:
            if cause := difference(self._catalog, self._fingerprint, other.fingerprint):
                raise self._different(other, cause)
        high = self._draft.extents.length.copy()
        low = filled(len(high))
        for number in self._draft.hashed.nonzero()[0].tolist():
            key = self._keys[number]
            own, theirs = self._needs[key], set()
            for other in everyone:
                need = other.extents.get(key, own)
                if need.checksum != own.checksum:
                    raise self._different(other, f"tensor '{self._name(number)}' differs")
                theirs.add(need)
            ranges = sorted(theirs)
            if len(ranges) > 1 and all(a.stop <= b.start for a, b in itertools.pairwise(ranges)):
                edges = [0, *(need.start for need in ranges[1:]), high[number]]
                place = ranges.index(own)
                low[number], high[number] = edges[place], edges[place + 1]
                self._shared.append(number)
        return low, high

    def findings(self, shares: Mapping[int, Hashed]) -> list[tuple[_Key, Hashed]]:
        """Name this rank's partial checksums as every rank does."""
        return [(self._keys[number], hashed) for number, hashed in shares.items()]

    def judge(self, findings: Sequence[tuple[_Key, Hashed]]) -> None:
        """Raise unless the ranks' parts make up each of this rank's extents and its checksum."""
        parts: dict[_Key, set[Hashed]] = {}
        for key, hashed in findings:
            parts.setdefault(key, set()).add(hashed)
        for number in self._shared:
            extent = self._draft.extent(number)
            found = joined(extent, list(parts[self._keys[number]]))
            try:
                # Replicas that read different bytes count twice, and so fail too.
                extent.judge(found.crc)
            except CheckpointError as error:
                raise error.at(tensor=self._name(number)) from None

    def _name(self, extent: int) -> str:
        return self._draft.names_in(extent)[0]

    def _different(self, other: _Needs, cause: str) -> CheckpointError:
        return CheckpointError(
            f"the ranks have opened different checkpoints, this one and another rank's "
            f"'{other.path}': {cause}",
            self._catalog.path,
        )
