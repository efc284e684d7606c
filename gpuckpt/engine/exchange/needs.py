"""What each rank takes from the files, in terms that mean the same on every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from ...core import geometry
from ...core.columns import Column, Table, column, filled, numbered, ranked
from ...devices.patterns import Axis, Pattern, pattern_of
from ..moves import WIDEST_ITEM, Draft

_T = TypeVar("_T", bound=Table)
ANYONE = -1  # in place of a rank


@dataclass(eq=False, repr=False)
class Extents(Table):
    file: Column  # among the catalog's
    start: Column
    length: Column
    # Decoded values cannot be cut up in advance, so such an extent is its rank's alone.
    owner: Column
    checksum: Column
    hashed: Column
    overlapped: Column
    lead: Column  # the extent beside which this one should be read


@dataclass(eq=False, repr=False)
class Takes(Table):
    """A row for each move, without its target."""

    extent: Column
    source: Column
    pack: Column


class Needs(NamedTuple):
    """What one rank tells the others."""

    extents: Extents
    takes: Takes
    packs: list[Pattern]


class Packing(NamedTuple):
    """A move in two halves: into dense bytes on one rank, and out of them on another."""

    pack: Pattern
    unpack: Pattern


@cache
def _bytes_type(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


def size_of(pack: Pattern) -> int:
    return math.prod(pack.shape) * pack.source_type.itemsize


def packing_of(pattern: Pattern) -> Packing:
    """Stored values travel, so that one parcel suits ranks that cast or permute differently."""
    if size_of(pattern) >= pattern.span:
        return Packing(
            pattern_of((Axis(pattern.span, 1, 1),), _bytes_type(1), _bytes_type(1)),
            pattern._replace(slack=None),
        )
    item = _bytes_type(pattern.source_type.itemsize)
    dense = geometry.row_major(pattern.shape, item.itemsize)
    packed = tuple(map(Axis, pattern.shape, pattern.source_strides, dense))
    unpacked = tuple(axis._replace(source=step) for axis, step in zip(pattern.axes(), dense))
    return Packing(
        pattern_of(packed, item, item),
        pattern_of(unpacked, pattern.source_type, pattern.target_type, pattern.first_scale),
    )


def needs_of(draft: Draft, rank: int, streams: bool) -> Needs:
    """If the draft `streams`, the extents of one target are to be read together."""
    places, uses, moves = draft.extents, draft.uses, draft.moves
    lead = np.arange(len(places))
    if streams:
        first_extent = filled(int(uses.target.max(initial=0)) + 1, len(places))
        np.minimum.at(first_extent, uses.target, uses.extent)
        np.minimum.at(lead, uses.extent, first_extent[uses.target])
    extents = Extents(
        draft.file_numbers(),
        places.start,
        places.length,
        np.where(draft.decoded, rank, ANYONE),
        places.checksum,
        draft.hashed,
        draft.selection.overlapped[draft.numbers],
        lead,
    )
    packs, pack = numbered(packing_of(pattern).pack for pattern in draft.patterns)
    return Needs(extents, Takes(uses.extent[moves.use], moves.source, pack[moves.pattern]), packs)


def stacked(tables: Sequence[_T]) -> _T:
    columns = zip(*[vars(table).values() for table in tables])
    return type(tables[0])(*map(np.concatenate, columns))


class Pool:
    """The needs of all ranks. Each extent is here once, in the order of reading."""

    def __init__(self, everyone: Sequence[Needs]) -> None:
        self.ranks = len(everyone)
        listed = stacked([needs.extents for needs in everyone])
        counts = column(len(needs.extents) for needs in everyone)
        listed.lead += (counts.cumsum() - counts).repeat(counts)
        firsts, number = _in_reading_order(listed)
        self.extents = listed.take(firsts)
        self.extents.overlapped[number[listed.overlapped]] = True
        self.numbers = np.split(number, counts.cumsum()[:-1])  # of each rank's own extents

        self.packs, pack = numbered(pack for needs in everyone for pack in needs.packs)
        own_packs = np.split(pack, column(len(needs.packs) for needs in everyone).cumsum()[:-1])
        self.takes = stacked(
            [
                Takes(extents[needs.takes.extent], needs.takes.source, packs[needs.takes.pack])
                for needs, extents, packs in zip(everyone, self.numbers, own_packs)
            ]
        )
        self.taker = np.arange(self.ranks).repeat([len(needs.takes) for needs in everyone])

    def ranges(self) -> tuple[Column, Column]:
        """Return the bytes of its extent that each take needs read, as `Draft.ranges` does."""
        takes, extents = self.takes, self.extents
        start = takes.source - takes.source % WIDEST_ITEM * extents.overlapped[takes.extent]
        stop = takes.source + column(pack.span for pack in self.packs)[takes.pack]
        is_whole = extents.owner[takes.extent] != ANYONE
        return np.where(is_whole, 0, start), np.where(is_whole, extents.length[takes.extent], stop)


def _in_reading_order(listed: Extents) -> tuple[Column, Column]:
    """Return where each distinct extent is first listed, and the number of each listed one."""
    # Files come in the order in which ranks list them, which is that of their targets.
    file_firsts, file = ranked(listed.file)
    firsts, number = ranked(file_firsts[file], listed.start, listed.length, listed.owner)
    lead = np.arange(len(firsts))
    np.minimum.at(lead, number, number[listed.lead])
    order = lead.argsort(kind="stable")
    return firsts[order], order.argsort()[number]


def sets_of(group: Column, ranks: Column, count: int) -> Column:
    """Return the ranks of each of `count` groups, as the bits of a Python integer."""
    firsts, _ = ranked(group, ranks)
    sets = np.zeros(count, object)
    np.add.at(sets, group[firsts], 1 << ranks[firsts].astype(object))
    return sets
