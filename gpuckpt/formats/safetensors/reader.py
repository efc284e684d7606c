"""The catalog of one safetensors file, or of shards with or without a Hugging Face index.

PyTorch DCP writes a variant in which each rank saves its own slices, and `__metadata__` gives
their corners in DCP_SHARDING_INFO. No file has the full shape, so it is inferred from the slices.
The format has no checksums.
"""

import hashlib
import itertools
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...catalog import (
    FAULTY,
    PLAIN,
    RAW,
    UNCHECKED,
    Catalog,
    Extent,
    Kind,
    Piece,
    Pieces,
    Places,
    Tensors,
    check_shape,
    gather_shards,
)
from ...catalog.base import merged_metadata
from ...core import geometry, tiling
from ...core.columns import Column, column, filled
from ...core.errors import CheckpointError
from ...storage.files import File
from ...storage.store import Store
from ..names import Location
from ..nibbles import NIBBLES
from .bounded_json import JsonReader
from .header import Header, read_header
from .lost_ranks import Ranks
from .shard_sets import ABSENT, omitted_shards, read_index, with_all_ranks


class _Part(NamedTuple):
    """What one file holds of a tensor."""

    file: File
    kind: Kind | CheckpointError
    corner: Any  # None unless it is a slice


class SafetensorsCatalog(Catalog):
    format = "safetensors"
    has_checksums = False
    _table: Column
    _corners: list[Any]  # of each part, or none at all

    def __init__(
        self, store: Store, path: str, files: Sequence[File], homes: dict[str, str]
    ) -> None:
        """`homes` gives the file that an index names for each tensor."""
        self.path, self.files, self._homes = path, files, homes
        headers, damage = gather_shards(store, path, files, partial(read_header, JsonReader()))
        self.metadata = merged_metadata(
            (os.path.basename(h.file.path), h.metadata) for h in headers
        )
        names = self._tabulate(headers)
        broken = {error.file for error in damage}
        unsaved = {name for header in headers for name in header.unsaved}
        listed = [name for name in homes if homes[name] not in broken and name not in unsaved]
        self.names = dict(zip(sorted(dict.fromkeys(names + listed)), itertools.count()))
        # The parts of row r are `_table[_edges[r] : _edges[r + 1]]`.
        rows = self.rows(names)
        order = rows.argsort(kind="stable")
        self._table = self._table[order]
        self._edges = rows[order].searchsorted(np.arange(len(self.names) + 1))
        self._corners = self._corners and [self._corners[part] for part in order.tolist()]

        self._ranks = Ranks(path, files)
        if self._ranks.files:
            for name, row in self.names.items():
                if parts := self._parts(row):
                    self._ranks.note(name, [part.file for part in parts], parts[0].kind)
        # DCP writes no file for a rank or a group that has no tensors, so its numbers may skip.
        may_skip = all(header.corners for header in headers)
        omitted = omitted_shards(store, path, set(homes.values()), may_skip)
        self.damage = [*damage, *omitted] or self._ranks.lost_from_a_layer()
        if (skipped := list(self._ranks.skipped_numbers())) and (self.damage or self._has_gaps()):
            self.damage = [*self.damage, *skipped]

    def _tabulate(self, headers: Sequence[Header]) -> list[str]:
        """Make a table of each part's file, start, size and kind. Returns the parts' names."""
        numbers = {file: number for number, file in enumerate(self.files)}
        is_sliced = any(header.corners for header in headers)
        names: list[str] = []
        known: dict[object, int] = {}
        self._kinds: list[Kind | CheckpointError] = []
        self._corners = []
        tables = [np.empty((0, 4), np.int64)]
        for header in headers:
            own = []
            for kind in header.kinds:
                key = (kind.shape, kind.dtype) if isinstance(kind, Kind) else kind
                own.append(known.setdefault(key, len(known)))
                if len(known) > len(self._kinds):
                    self._kinds.append(kind)
            file = filled(len(header.start), numbers[header.file])
            table = np.stack([file, header.start, header.size, column(own)[header.kind]], 1)
            here, path = header.names, header.file.path
            if self._homes and header.corners is None:
                counts = [self._homes.get(name, path) == path for name in here]
                here, table = list(itertools.compress(here, counts)), table[np.array(counts, bool)]
            names += here
            tables.append(table)
            if is_sliced:
                self._corners += header.corners or [None] * len(here)
        self._table = np.concatenate(tables)
        return names

    def _parts(self, row: int) -> list[_Part]:
        first, stop = self._edges[row : row + 2].tolist()
        corners = self._corners[first:stop] or itertools.repeat(None)
        return [
            _Part(self.files[file], self._kinds[kind], corner)
            for (file, _, _, kind), corner in zip(self._table[first:stop].tolist(), corners)
        ]

    def describe(self) -> Tensors:
        kinds = [*(kind if isinstance(kind, Kind) else FAULTY for kind in self._kinds), FAULTY]
        faulty = len(kinds) - 1
        kind = np.append(self._table[:, 3], faulty)[self._edges[:-1]]
        is_simple = np.array([each is not FAULTY for each in kinds])[kind]
        is_simple &= (np.diff(self._edges) == 1) & (not self._corners)
        known: dict[object, int] = {}
        faults = {}
        for row in (~is_simple).nonzero()[0].tolist():
            try:
                own = self._assembled(row)
            except CheckpointError as error:
                kind[row], faults[row] = faulty, error.detached()
                continue
            kind[row] = number = known.setdefault((own.shape, own.dtype, own.boxes), len(kinds))
            if number == len(kinds):
                kinds.append(own)
        return Tensors(kinds, kind, faults)

    def _assembled(self, row: int) -> Kind:
        parts, kinds = self._parts(row), []
        if not parts:
            raise CheckpointError(ABSENT, self._homes[self.listing[row]])
        for part in parts:
            if isinstance(part.kind, CheckpointError):
                raise part.kind.copy()
            kinds.append(part.kind)
        if len(parts) == 1 and parts[0].corner is None:
            return kinds[0]
        boxes = []
        for part, kind in zip(parts, kinds):
            corner = check_shape(part.corner or [0] * len(kind.shape))
            ranks = {len(kind.shape), len(corner), len(kinds[0].shape)}
            if kind.dtype is not kinds[0].dtype or len(ranks) > 1:
                cause = f"its dtype or rank is not as in {parts[0].file.path}; are two saves mixed?"
                raise CheckpointError(cause, part.file.path)
            boxes.append(tuple((start, start + size) for start, size in zip(corner, kind.shape)))
        if self.damage:
            raise CheckpointError(f"its shape cannot be inferred, because of {self.damage[0]}")
        self._ranks.check_holders([part.file for part in parts])
        # An empty slice, of a rank that got no rows, may have its corner beyond the tensor.
        bounds = geometry.bounding([box for box in boxes if geometry.volume(box)] or boxes)
        return Kind(check_shape([stop for _, stop in bounds]), kinds[0].dtype, tuple(boxes))

    def piece(self, row: int, index: int) -> Piece:
        number, start, size, _ = self._table[self._edges.item(row) + index].tolist()
        extent, kind = Extent(self.files[number], start, size), self.kind_at(row)
        if not kind.dtype.bits:
            return Piece(extent, 0, size)
        if geometry.volume(kind.boxes[index]) != 2 * size:
            raise CheckpointError(
                f"{size:,} stored bytes cannot be its 4-bit values", extent.file.path
            )
        return Piece(extent, 0, size, NIBBLES)

    def locate(self, rows: Column, indices: Column) -> Pieces:
        if any(kind.dtype.bits for kind in self.tensors.kinds):
            return super().locate(rows, indices)
        file, start, size, _ = self._table[self._edges[rows] + indices].T
        zero = filled(len(rows))
        places = Places(file, start, size, zero + UNCHECKED, zero, zero, size, zero)
        return Pieces(places, self.files, [PLAIN], [RAW], {})

    @property
    def stamp(self) -> bytes:
        return hashlib.sha256(ascii(self.metadata).encode()).digest()

    def holders(self, name: str) -> Sequence[File]:
        return [part.file for part in self._parts(self.names[name])]

    def is_inferred(self, name: str) -> bool:
        # A rank's file has slices, but a file that one process wrote has whole tensors.
        return bool(self._corners) and any(
            part.corner and (any(part.corner) or part.file in self._ranks.files or not self._homes)
            for part in self._parts(self.names[name])
        )

    def _has_gaps(self) -> bool:
        described = self.describe()
        kinds = (kind for kind in described.kinds if kind is not FAULTY)
        faults = (tiling.find_fault(geometry.whole(kind.shape), kind.boxes) for kind in kinds)
        return any(fault and not fault.covers for fault in faults)


def open_catalog(store: Store, location: Location) -> Catalog:
    if location.files:
        return SafetensorsCatalog(store, location.path, store.files(location.files), {})
    index = store.file(location.path)
    homes = read_index(index)
    files = store.files(with_all_ranks(store, set(homes.values())))
    catalog = SafetensorsCatalog(store, location.path, files, homes)
    index.check_unchanged()
    return catalog
