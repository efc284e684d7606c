"""Decides which rank reads each byte that any rank needs, and in which round.

    extent   |--------------------- one checksum ---------------------|
    takes      |-- rank 0 --|   |-- rank 0 --|    |-- rank 2 --|
                 |-- rank 1 --|   |-- rank 1 --|
    cells      |--------------| |--------------|  |------------|
    lots     |------------ rank 0 or 1 -----------|------ rank 2 -----|

A cell is read by a rank that needs it, so only what ranks share is sent. Lots reach to one
another, so that together they can be checked against the checksum.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.columns import Column, Table, changes, column, numbered
from ...core.limits import Limits
from .needs import Pool, sets_of


@dataclass(eq=False, repr=False)
class Lots(Table):
    """A row for each range of an extent that one rank reads in one round, in the pool's order."""

    extent: Column
    low: Column
    high: Column
    reader: Column
    round: Column  # it never falls among one reader's lots


class Schedule(NamedTuple):
    lots: Lots
    lot: Column  # of each take
    rounds: int


def schedule(pool: Pool, limits: Limits, window: int | None) -> Schedule:
    """A `window` bounds the bytes that a rank gets in a round, and keeps them in order."""
    cells, cell = _cells(pool)
    size = cells.high - cells.low
    candidates, group = numbered(_candidates(pool, cells, cell, limits.join_gap).tolist())

    # Readers take turns by stripes that are long enough for a disk, if there are enough for all.
    length = min(limits.round // 4, int(size.sum()) // (4 * pool.ranks))
    length = max(limits.chunk, min(length, window // pool.ranks if window else length))
    position = size.cumsum() - size
    position -= np.maximum.accumulate(position * changes(group))
    begins = changes(group, position // length)
    stripe, firsts = begins.cumsum() - 1, begins.nonzero()[0]
    members = [[rank for rank in range(pool.ranks) if bits >> rank & 1] for bits in candidates]
    reader, turn = _deal(
        [members[number] for number in group[firsts].tolist()],
        np.add.reduceat(size, firsts).tolist(),
        pool.ranks,
        limits.round,
        window,
    )
    cells.reader = reader[stripe]
    if window or (cells.reader[cell] != pool.taker).any():  # else no rank waits for another
        cells.round = np.unique(turn, return_inverse=True)[1][stripe]

    begins = changes(cells.extent, cells.reader, cells.round)
    lots = cells.take(begins)
    lots.high = np.maximum.reduceat(cells.high, begins.nonzero()[0])
    return Schedule(lots, (begins.cumsum() - 1)[cell], int(lots.round.max(initial=0)) + 1)


def _cells(pool: Pool) -> tuple[Lots, Column]:
    """Join the takes that overlap, none of which crosses a chunk's edge. Returns each one's too."""
    extents, extent = pool.extents, pool.takes.extent
    start, stop = pool.ranges()
    base = (extents.length.cumsum() - extents.length)[extent]
    order = (base + start).argsort(kind="stable")
    begins = changes(extent[order])
    begins[1:] |= (base + start)[order][1:] >= np.maximum.accumulate((base + stop)[order])[:-1]
    cell = np.empty(len(order), np.int64)
    cell[order] = begins.cumsum() - 1
    extent, low = extent[order][begins], start[order][begins]
    high = np.maximum.reduceat(stop[order], begins.nonzero()[0])

    is_first, is_hashed = changes(extent), extents.hashed[extent]
    following = np.where(np.roll(is_first, -1), extents.length[extent], np.roll(low, -1))
    low, high = np.where(is_hashed & is_first, 0, low), np.where(is_hashed, following, high)
    return Lots(extent, low, high, np.zeros_like(low), np.zeros_like(low)), cell


def _candidates(pool: Pool, cells: Lots, cell: Column, smallest: int) -> Column:
    """Return the set of ranks that may read each cell: usually those that need it.

    Cells that are not worth a read go with a larger neighbour in their extent. If it has none,
    they go to any rank that uses the extent, and so join up with one another.
    """
    takers, extent, count = sets_of(cell, pool.taker, len(cells)), cells.extent, len(cells)
    run = changes(extent, takers).cumsum() - 1
    is_large = np.bincount(run, cells.high - cells.low)[run] >= smallest
    before = np.maximum.accumulate(np.where(is_large, np.arange(count), 0))
    after = np.minimum.accumulate(np.where(is_large, np.arange(count), count - 1)[::-1])[::-1]
    candidates = sets_of(pool.takes.extent, pool.taker, len(pool.extents))[extent]
    for neighbour in (after, before):
        is_near = is_large[neighbour] & (extent[neighbour] == extent)
        candidates[is_near] = takers[neighbour[is_near]]
    return candidates


def _deal(
    stripes: list[list[int]], sizes: list[int], ranks: int, per_round: int, window: int | None
) -> tuple[Column, Column]:
    """Give each stripe to the least busy of its candidates. Returns the readers and the rounds."""
    # Time is counted in rounds: until when each rank reads, and until when it receives.
    reading, receiving = [0.0] * ranks, [0.0] * ranks
    readers, times = [], []
    for candidates, size in zip(stripes, sizes):
        reader = min(candidates, key=reading.__getitem__)
        time = reading[reader]
        if window:
            time = max(time, *map(receiving.__getitem__, candidates))
            for rank in candidates:
                receiving[rank] = time + size / window
        reading[reader] = time + size / per_round
        readers.append(reader)
        times.append(time)
    return column(readers), column(map(math.floor, times))
