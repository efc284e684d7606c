"""One catalog over several of any formats. Their tensors become its slices, and nothing moves."""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .. import engine
from ..catalog import (
    RAW,
    Catalog,
    Codec,
    Form,
    Kind,
    Piece,
    Pieces,
    Places,
    Tensors,
    Variable,
    check_shape,
)
from ..catalog.base import merged_metadata
from ..core.columns import Column, column, filled
from ..core.errors import CheckpointError
from ..core.geometry import Box
from ..formats.rank_files import Numbers
from ..storage.files import File
from .replicas import differing

_GIVE_AXIS = (
    "if each rank holds a part of it, give its axis to gpuckpt.join or --axes; if each holds its "
    "own, leave it out; otherwise a file is damaged or from another save"
)


class _Assembly(NamedTuple):
    """How tensors of some kinds, in some members, make one."""

    kind: Kind
    origins: list[tuple[int, int]]  # of each slice: the member, and the slice's index there


class _Described(NamedTuple):
    tensors: Tensors
    first: Column  # of each tensor: where its slices begin in `origins`
    origins: Column  # rows of (member, index)


class JoinedCatalog(Catalog):
    """A tensor with an axis is its parts end to end. Any other is equal wherever it is."""

    format = "joined"

    def __init__(
        self,
        path: str,
        members: Sequence[Catalog],
        axes: Mapping[str, int],
        numbers: Sequence[Numbers] | None = None,
        borrowed: Sequence[Catalog] = (),
    ) -> None:
        """`axes` is by name. `numbers` are those in the members' paths. `borrowed` stay open."""
        self.path, self._members, self._axes, self._numbers = path, members, axes, numbers
        self._borrowed = borrowed
        self.files = [file for member in members for file in member.files]
        self.damage = [error for member in members for error in member.damage]
        self.store = members[0].store
        self.stamp_covers_data = all(member.stamp_covers_data for member in members)
        self._holders: dict[str, list[int]] = {}
        for number, member in enumerate(members):
            for name in member.names:
                self._holders.setdefault(name, []).append(number)
        self.names = dict(zip(sorted(self._holders), itertools.count()))
        # Ranks may have a folder each, and files of one name in them.
        labels = [os.path.basename(member.path) for member in members]
        if len(set(labels)) < len(labels):
            labels = ["/".join(member.path.split("/")[-2:]) for member in members]
        self.metadata = merged_metadata(zip(labels, (member.metadata for member in members)))

    @property
    def has_checksums(self) -> bool:  # type: ignore[override]
        return all(member.has_checksums for member in self._members)

    @property
    def stamp(self) -> bytes:
        # The order of the members and the axes decide the values as much as the files do.
        members = [(member.stamp, len(member.files)) for member in self._members]
        return hashlib.sha256(ascii((members, sorted(self._axes.items()))).encode()).digest()

    @property
    def may_mix_saves(self) -> bool:
        return len(self._members) > 1 or self._members[0].may_mix_saves

    def close(self) -> None:
        for member in self._members:
            if member not in self._borrowed:
                member.close()

    def settings(self) -> Mapping[str, Any]:
        """Leave out those on which the members disagree."""
        every = [item for member in self._members for item in member.settings().items()]
        last = dict(every)
        disputed = {key for key, value in every if ascii(value) != ascii(last[key])}
        return {key: value for key, value in last.items() if key not in disputed}

    def origin(self, name: str) -> Catalog:
        return self._members[self._holders[name][0]].origin(name)

    def variable(self, name: str) -> Variable:
        return self.origin(name).variable(name) if name in self.names else Variable()

    def is_pickled(self, name: str) -> bool:
        return self.origin(name).is_pickled(name)

    def is_inferred(self, name: str) -> bool:
        return name in self._axes or self._members[self._holders[name][0]].is_inferred(name)

    def describe(self) -> Tensors:
        return self._described.tensors

    def piece(self, row: int, index: int) -> Piece:
        _, first, origins = self._described
        number, own = origins[first[row] + index].tolist()
        member: Catalog = self._members[number]
        return member.piece(member.names[self.listing[row]], own)

    def locate(self, rows: Column, indices: Column) -> Pieces:
        _, first, origins = self._described
        holder, own = origins[first[rows] + indices].T
        places = Places(*(filled(len(rows)) for _ in dataclasses.fields(Places)))
        files: dict[File, int] = {}
        codecs: dict[Codec, int] = {}
        forms: dict[Form, int] = {RAW: 0}
        faults: dict[int, CheckpointError] = {}
        for number in self._reading_order:
            if not len(asked := (holder == number).nonzero()[0]):
                continue
            found = self._members[number].locate(self._own_rows[number][rows[asked]], own[asked])
            renumbered = dataclasses.replace(
                found.places,
                file=_renumbered(found.places.file, found.files, files),
                codec=_renumbered(found.places.codec, found.codecs, codecs),
                form=_renumbered(found.places.form, found.forms, forms),
            )
            for field, values in vars(renumbered).items():
                getattr(places, field)[asked] = values
            faults |= {asked.item(at): fault for at, fault in found.faults.items()}
        return Pieces(places, list(files), list(codecs), list(forms), faults)

    def audit(self) -> list[CheckpointError]:
        """Also verify the copies of replicated tensors, which a load does not read."""
        problems: list[CheckpointError] = []
        for number, member in enumerate(self._members):
            copies = [
                name
                for name in member.names
                if name not in self._axes
                and self._holders[name][0] != number
                and self.names[name] not in self.tensors.faults
            ]
            if copies:
                problems += engine.check(member, member.rows(copies))
            problems += member.audit()
        return problems

    @cached_property
    def _reading_order(self) -> list[int]:
        """A plan suits its reads to its first file, and only a local file's suit every store."""
        is_remote = [any(file.remote for file in member.files) for member in self._members]
        return sorted(range(len(self._members)), key=is_remote.__getitem__)

    @cached_property
    def _own_rows(self) -> list[Column]:
        """For each member, its row of each of the tensors that it holds."""
        tables = [filled(len(self.names)) for _ in self._members]
        for table, member in zip(tables, self._members):
            table[self.rows(member.names)] = np.arange(len(member.names))
        return tables

    @cached_property
    def _described(self) -> _Described:
        kinds = [member.tensors.kind.tolist() for member in self._members]
        known: dict[object, tuple[Kind, int]] = {}
        origins: list[tuple[int, int]] = []
        described: dict[str, Kind | CheckpointError] = {}
        first = filled(len(self.names))
        for name, row in self.names.items():
            holders = self._holders[name]
            own = [(number, kinds[number][self._members[number].names[name]]) for number in holders]
            if (key := (self._axes.get(name), *own)) not in known:
                try:
                    assembly = self._assembled(name)
                except CheckpointError as error:
                    described[name] = error.detached()
                    continue
                known[key] = assembly.kind, len(origins)
                origins += assembly.origins
            described[name], first[row] = known[key]
        described |= self._unequal([name for name in described if type(described[name]) is Kind])
        table = np.array(origins, np.int64).reshape(-1, 2)
        return _Described(Tensors.of(list(described.values())), first, table)

    def _assembled(self, name: str) -> _Assembly:
        holders, axis = self._holders[name], self._axes.get(name)
        members = [self._members[number] for number in holders]
        kinds = [member.kind(name) for member in members]
        shape, dtype = kinds[0].shape, kinds[0].dtype
        if axis is not None:
            self._check_axis(axis, len(shape), holders)
            axis %= len(shape)
        for member, kind in zip(members, kinds):
            sizes = enumerate(zip(kind.shape, shape))
            fits = all(size == other or at == axis for at, (size, other) in sizes)
            if not fits or (kind.dtype, len(kind.shape)) != (dtype, len(shape)):
                raise CheckpointError(
                    f"it is {kind.dtype.name} {list(kind.shape)} here and {dtype.name} "
                    f"{list(shape)} in {members[0].path}; "
                    + (_GIVE_AXIS if axis is None else f"those do not join along axis {axis}"),
                    member.path,
                )
        if axis is None:
            return _Assembly(kinds[0], [(holders[0], at) for at in range(len(kinds[0].boxes))])
        boxes: list[Box] = []
        origins, size = [], 0
        for number, kind in zip(holders, kinds):
            for index, box in enumerate(kind.boxes):
                start, stop = box[axis]
                boxes.append((*box[:axis], (size + start, size + stop), *box[axis + 1 :]))
                origins.append((number, index))
            size += kind.shape[axis]
        whole = check_shape((*shape[:axis], size, *shape[axis + 1 :]))
        return _Assembly(Kind(whole, dtype, tuple(boxes)), origins)

    def _check_axis(self, axis: int, rank: int, holders: Sequence[int]) -> None:
        if not -rank <= axis < rank:
            raise CheckpointError(f"it cannot be joined along axis {axis}, as its rank is {rank}")
        if self.damage:
            raise CheckpointError(f"its shape cannot be inferred, because of {self.damage[0]}")
        if self._numbers and len(holders) > 1:
            fields = zip(*(self._numbers[number] for number in holders))
            if not any(len(set(field)) == len(holders) for field in fields):
                raise CheckpointError(
                    "the files that hold it differ in two numbers, as when pipeline stages each "
                    "count their layers from 0; join the files of one stage at a time"
                )
            counts_ranks = len({field for field in zip(*self._numbers) if len(set(field)) > 1}) == 1
            if counts_ranks and holders[-1] - holders[0] >= len(holders):
                lacking = min(set(range(holders[0], holders[-1])).difference(holders))
                raise CheckpointError(
                    "it is absent here, but the ranks on both sides have a part of it; if that is "
                    "meant, join a list of open checkpoints",
                    self._members[lacking].path,
                )

    def _unequal(self, sound: Sequence[str]) -> dict[str, CheckpointError]:
        """Compare each tensor that has no axis with its first copy."""
        pairs: dict[tuple[int, int], list[str]] = {}
        for name in sound:
            if name not in self._axes:
                first, *others = self._holders[name]
                for other in others:
                    pairs.setdefault((first, other), []).append(name)
        faults: dict[str, CheckpointError] = {}
        for (first, other), names in sorted(pairs.items()):
            undecided = [name for name in names if name not in faults]
            ours, theirs = self._members[first], self._members[other]
            for name, fault in differing(ours, theirs, undecided).items():
                cause = f"it differs from the one in {ours.path}; {_GIVE_AXIS}"
                faults[name] = fault or CheckpointError(cause, theirs.path)
        return faults


def _renumbered(numbers: Column, own: Sequence[Any], shared: dict[Any, int]) -> Column:
    """Turn indices in a member's list into indices in the shared one. A fault's are all 0."""
    table = column([*(shared.setdefault(item, len(shared)) for item in own), 0])
    result: Column = table[numbers]
    return result
