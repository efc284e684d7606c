"""Looks for signs that one of the files of DCP's ranks is lost.

A file is shard-RANK-model-GROUP-of-GROUPS.safetensors. DCP writes none for a rank or a group that
has no tensors, and none has the full shapes, so a loss could pass for a smaller model.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ...catalog import Kind
from ...core.errors import CheckpointError
from ...storage.files import File
from ..names import RANKED, ranked_name

_NUMBER = re.compile(r"[0-9]+")
_COPY_ALL = "copy all of the checkpoint's files"

_Team: TypeAlias = frozenset[int]  # the ranks that hold a tensor


class _Name(NamedTuple):
    rank: int
    group: int
    groups: int


class Ranks:
    """Those of a checkpoint's files that are named for a rank. `note` each tensor, then ask."""

    def __init__(self, path: str, files: Sequence[File]) -> None:
        self._path = path
        self.files = {
            file: _Name(*map(int, match.groups()))
            for file in files
            if (match := RANKED.fullmatch(os.path.basename(file.path)))
        }
        self._written = {(name.rank, name.group) for name in self.files.values()}
        self._teams: set[_Team] = set()
        # Tensors whose names differ only in numbers, and whose slices are alike, are cut alike.
        self._families: dict[object, set[tuple[_Team, _Name]]] = {}

    def note(self, tensor: str, holders: Sequence[File], kind: Kind | CheckpointError) -> None:
        """`kind` is that of the first holder's slice."""
        self._teams.add(team := self._team(holders))
        if holders[0] in self.files and isinstance(kind, Kind):
            family = _NUMBER.sub("", tensor), kind.shape, kind.dtype
            self._families.setdefault(family, set()).add((team, self.files[holders[0]]))

    def lost_from_a_layer(self) -> list[CheckpointError]:
        """Return the fault of the first family in which some tensors lack a rank's file."""
        for family in self._families.values():
            widest = max((team for team, _ in family), key=len)
            lost = [
                name
                for team, first in family
                if team < widest
                for name in self._unwritten(widest - team, first)
            ]
            if lost:
                return [CheckpointError(f"{min(lost)} is missing; {_COPY_ALL}", self._path)]
        return []

    def skipped_numbers(self) -> Iterator[CheckpointError]:
        """Yield the first rank and the first group with no file, which may have had no tensors."""
        if not self.files:
            return
        ranks, groups, counts = map(set, zip(*self.files.values()))
        for pattern, present, last in [
            ("shard-{:05}-*", ranks, max(ranks)),
            ("shard-*-model-{:05}-of-*", groups, max(counts)),
        ]:
            if lost := set(range(1, last + 1)) - present:
                where = os.path.join(os.path.dirname(self._path), pattern.format(min(lost)))
                yield CheckpointError(f"the file is missing; {_COPY_ALL}", where)

    def check_holders(self, holders: Sequence[File]) -> None:
        """Refuse a tensor that may have had a slice in a lost file, as it would look smaller."""
        if holders[0] not in self.files:
            return
        team = self._team(holders)
        # A tensor on some of another's ranks lies on a part of their mesh, whose size divides the
        # mesh's. With any other number of ranks, those that wrote no file for its group had slices.
        for mesh in self._teams:
            is_uneven = team < mesh and len(mesh) % len(team)
            if is_uneven and (lost := self._unwritten(mesh, self.files[holders[0]])):
                cause = f"its shape cannot be inferred, because {min(lost)} is missing"
                raise CheckpointError(cause)

    def _team(self, holders: Sequence[File]) -> _Team:
        return frozenset(self.files[file].rank for file in holders if file in self.files)

    def _unwritten(self, ranks: _Team, like: _Name) -> list[str]:
        """Name the files that these ranks do not have in a file's group."""
        absent = (rank for rank in ranks if (rank, like.group) not in self._written)
        return [ranked_name(rank, like.group, like.groups) for rank in absent]
