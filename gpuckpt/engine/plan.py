"""The second half of planning: from moves to jobs in file order. None of it reads a file.

    extent    |------------ one checksum -------------|    |--- another ---|
    segments  | hashed only | moves' bytes | hashed   |gap | moves' bytes  |
    chunk     |------ one read, or several: one slot's worth of work ------|

Each segment is read into a buffer of its own: straight into its target if that is on the host and
has the same layout, and else into an aligned place in the worker's slot.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from ..core.columns import Column, Table, changes, column, counting, filled
from ..core.dtypes import HostArray
from ..devices import HOST
from ..devices.patterns import Pattern
from ..storage.files import MAX_BUFFERS
from .moves import Draft, Moves

# What follows the hashing of a segment, where it is not a comparison with the extent's checksum.
UNHASHED, CONTINUES, PARTIAL = -1, -2, -3
SLOT = -1  # in place of a block


@dataclass(eq=False, repr=False)
class Segments(Table):
    position: Column  # in the file
    size: Column
    extent: Column
    expected: Column  # the checksum of the segments up to here, or one of the three constants
    block: Column
    offset: Column  # within the block


@dataclass(eq=False, repr=False)
class _Runs(Table):
    """Segments, before they are put into chunks."""

    position: Column
    size: Column
    extent: Column
    moves: Column  # how many take from it; -1 for a gap that is only read to save a call


class Read(NamedTuple):
    position: int
    size: int
    segments: slice  # counted from the chunk's first


class Chunk(NamedTuple):
    """A job that fills one slot from one file."""

    extents: range
    size: int
    blocks: int  # how many of the targets' blocks must be ready
    file: int  # among the selection's
    reads: Sequence[Read]
    segments: slice
    moves: slice


class Decoding(NamedTuple):
    """A job for an extent that can only be read from front to back."""

    extents: range
    size: int
    blocks: int
    pieces: Sequence[tuple[int, slice]]  # of the selection, each with its rows of `Plan.decoded`


Job: TypeAlias = Chunk | Decoding


@dataclass
class Plan:
    """What to read and where it goes. It holds no destination, only blocks and offsets."""

    jobs: list[Job]
    segments: Segments
    moves: Moves  # out of slots
    decoded: Moves  # out of decoders' values
    patterns: list[Pattern]
    slot_bytes: int
    size: int  # the bytes to read, not counting gaps
    rows: HostArray = field(compare=False)  # for the patterns' remapped axes
    hashed_bytes: Column = field(compare=False)  # of each extent
    draft: Draft = field(compare=False, repr=False)


def make_plan(
    draft: Draft,
    shares: tuple[Column, Column] | None = None,
    streams: bool = False,
    turns: Column | None = None,
) -> Plan:
    """`shares` narrows the range that is hashed of each extent, as offsets within it.

    In a plan that `streams`, a job fills only neighbouring targets, so that they can be allocated,
    finished and let go in their order. No job reads extents that have different `turns`.
    """
    extents, uses = draft.extents, draft.uses
    low, high = shares or (filled(len(extents.length)), extents.length)
    moves, decoded = draft.moves, draft.moves.take(slice(0))
    jobs: list[Job] = []
    if draft.decoded.any():
        is_decoded = draft.decoded[uses.extent[moves.use]]
        decoded, jobs = _decodings(draft, moves.take(is_decoded))
        moves = moves.take(~is_decoded)
    size = sum(job.size for job in jobs)

    moves, runs = _needed_runs(draft, moves)
    # What is only verified is read whole, even where the format has no checksums.
    covered = (draft.hashed | draft.only_checks) & ~draft.decoded
    runs = _with_gaps(draft, runs, covered, low, high)
    edges = _chunk_edges(draft, runs, streams, turns)
    segments, moves, slot_bytes = _placed(draft, runs, moves, edges)
    chunks = _chunks(draft, runs, segments, moves, edges)
    jobs = sorted([*jobs, *chunks], key=lambda job: job.extents.start) if jobs else [*chunks]
    if len(decoded) and draft.devices != [HOST]:  # values gather in the slot on their way
        slot_bytes = max(slot_bytes, draft.limits.chunk)
    size += int(runs.size[runs.moves >= 0].sum())
    rows = np.concatenate([column(()), *(remap.rows for remap in draft.remaps)])
    patterns = list(draft.patterns)
    return Plan(jobs, segments, moves, decoded, patterns, slot_bytes, size, rows, high - low, draft)


def _decodings(draft: Draft, moves: Moves) -> tuple[Moves, list[Job]]:
    uses = draft.uses
    decoded = uses.take(draft.decoded[uses.extent])
    pieces, firsts = np.unique(decoded.piece, return_index=True)
    extent = decoded.extent[firsts]
    order = np.lexsort((draft.selection.pieces.places.offset[pieces], extent))
    rank = order.argsort()[pieces.searchsorted(uses.piece[moves.use])]
    moves = moves.take(rank.argsort(kind="stable"))
    edges = np.sort(rank).searchsorted(np.arange(len(pieces) + 1))
    rows = zip(pieces[order].tolist(), _slices(edges))
    blocks, jobs = moves.block.tolist(), list[Job]()
    for number, group in itertools.groupby(zip(extent[order].tolist(), rows), lambda row: row[0]):
        own = [piece for _, piece in group]
        needed = max(blocks[own[0][1].start : own[-1][1].stop], default=-1) + 1
        jobs.append(
            Decoding(range(number, number + 1), draft.extents.length.item(number), needed, own)
        )
    return moves, jobs


def _needed_runs(draft: Draft, moves: Moves) -> tuple[Moves, _Runs]:
    """Sort the moves, and join the ranges of those that overlap. Sources become file positions."""
    extents, extent = draft.extents, draft.uses.extent[moves.use]
    start, stop = draft.ranges(moves)
    # On this line, the extents follow one another whatever their files say.
    base = (extents.length.cumsum() - extents.length)[extent]
    order = (base + start).argsort(kind="stable")
    moves, extent, start, stop = moves.take(order), extent[order], start[order], stop[order]
    base = base[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (base + start)[1:] >= np.maximum.accumulate(base + stop)[:-1]
    firsts = is_first.nonzero()[0]
    origin = extents.start[extent]
    moves.source = moves.source + origin
    size = np.maximum.reduceat(stop, firsts) - start[firsts]
    counts = np.add.reduceat(filled(len(order), 1), firsts)
    return moves, _Runs((origin + start)[firsts], size, extent[firsts], counts)


def _with_gaps(draft: Draft, runs: _Runs, covered: Column, low: Column, high: Column) -> _Runs:
    """Add the rest of what is `covered`, and the gaps that are cheaper to read than to skip."""
    extents, limits = draft.extents, draft.limits
    have = np.bincount(runs.extent, runs.size, len(extents))
    lacking = (covered & (have < high - low)).nonzero()[0]
    if len(lacking):  # empty runs at both ends turn those into gaps like the others
        ends = np.concatenate([(extents.start + low)[lacking], (extents.start + high)[lacking]])
        nothing = filled(len(ends))
        added = _Runs(ends, nothing, np.concatenate([lacking, lacking]), nothing)
        runs = _Runs(*map(np.concatenate, zip(vars(runs).values(), vars(added).values())))
        runs = runs.take(np.lexsort((runs.size, runs.position, runs.extent)))
    stop = runs.position + runs.size
    gap = filled(len(stop))
    gap[:-1] = runs.position[1:] - stop[:-1]
    if not len(lacking) and not (gap > 0).any():
        return runs
    is_wanted = covered[runs.extent] & np.append(runs.extent[1:] == runs.extent[:-1], False)
    file = extents.file[runs.extent]
    is_cheap = (gap > 0) & (gap <= limits.join_gap) & np.append(file[1:] == file[:-1], False)
    row, turn = counting(1 + -(-gap // limits.chunk) * (is_wanted | is_cheap))
    skipped = (turn - 1) * limits.chunk
    runs = _Runs(
        np.where(turn, stop[row] + skipped, runs.position[row]),
        np.where(turn, np.minimum(gap[row] - skipped, limits.chunk), runs.size[row]),
        runs.extent[row],
        np.where(turn, is_wanted[row] - 1, runs.moves[row]),
    )
    return runs.take(runs.size > 0)


def _chunk_edges(draft: Draft, runs: _Runs, streams: bool, turns: Column | None) -> Column:
    """Return the first run of each chunk, and then the number of runs."""
    limits, count = draft.limits, len(runs)
    if count < 2:
        return np.arange(count + 1)
    padded = runs.size + -runs.size % limits.alignment
    ends = padded.cumsum()
    # The slack lets a full segment take along the few header bytes that share its checksum.
    reach = ends.searchsorted(ends - padded + limits.chunk + limits.chunk // 64, "right")
    must_begin = changes(draft.extents.file[runs.extent])
    if turns is not None:
        must_begin |= changes(turns[runs.extent])
    if draft.is_remote:  # its reads should not wait for one another
        must_begin[1:] |= runs.position[1:] != (runs.position + runs.size)[:-1]
    if streams:
        lowest, highest = (bound[runs.extent] for bound in draft.target_ranges())
        must_begin[1:] |= (lowest[1:] > highest[:-1] + 1) | (highest[1:] < lowest[:-1] - 1)
    reach = np.minimum(reach, np.append(must_begin.nonzero()[0], count)[must_begin.cumsum()])
    edges = [0]
    while (first := edges[-1]) < count:
        stop = max(reach.item(first), first + 1)
        if stop < count and (extent := runs.extent.item(stop)) != runs.extent.item(first):
            # An extent that fits a chunk of its own has no partial checksums to combine.
            stop = int(runs.extent.searchsorted(extent))
        edges.append(stop)
    return column(edges)


def _placed(draft: Draft, runs: _Runs, moves: Moves, edges: Column) -> tuple[Segments, Moves, int]:
    """Give each run its buffer. Returns the moves that are then left, and the size of a slot."""
    counts, firsts = np.maximum(runs.moves, 0), edges[:-1]
    run = np.arange(len(runs)).repeat(counts)  # of each move
    is_direct = np.zeros(len(moves), bool)
    if HOST in draft.devices:
        flat_bytes = column(pattern.span * pattern.flat for pattern in draft.patterns)
        is_direct = (counts == 1)[run] & (flat_bytes[moves.pattern] == runs.size[run])
        is_direct &= moves.device == draft.devices.index(HOST)
    direct = run[is_direct]
    room = runs.size + -runs.size % draft.limits.alignment
    room[direct] = 0
    offset = room.cumsum() - room
    offset -= offset[firsts].repeat(edges[1:] - firsts)
    slot_bytes = int((offset + room).max(initial=0))
    moves.source = moves.source + (offset - runs.position)[run]
    block = filled(len(offset), SLOT)
    block[direct], offset[direct] = moves.block[is_direct], moves.offset[is_direct]
    runs.moves[direct] = 0
    segments = Segments(
        runs.position, runs.size, runs.extent, _expected(draft, runs, firsts), block, offset
    )
    return segments, moves.take(~is_direct), slot_bytes


def _expected(draft: Draft, runs: _Runs, chunk_firsts: Column) -> Column:
    extents, is_hashed = draft.extents, draft.hashed[runs.extent] & (runs.moves >= 0)
    begins = changes(runs.extent, is_hashed)
    begins[chunk_firsts] = True
    firsts = begins.nonzero()[0]
    extent = runs.extent[firsts]
    is_whole = np.add.reduceat(runs.size, firsts) == extents.length[extent]
    expected = filled(len(runs.size), CONTINUES)
    lasts = np.append(firsts, len(runs))[1:] - 1
    expected[lasts] = np.where(is_whole, extents.checksum[extent], PARTIAL)
    expected[~is_hashed] = UNHASHED
    return expected


def _chunks(
    draft: Draft, runs: _Runs, segments: Segments, moves: Moves, edges: Column
) -> list[Chunk]:
    firsts, stop = edges[:-1], runs.position + runs.size
    begins = np.zeros(len(runs) + 1, bool)  # of reads
    begins[1:-1] = runs.position[1:] != stop[:-1]
    begins[edges] = True
    if not draft.is_remote:
        begins[::MAX_BUFFERS] = True
    read_edges = begins.nonzero()[0]
    starts, stops = read_edges[:-1], read_edges[1:]
    own_reads = read_edges.searchsorted(edges)
    origin = firsts.repeat(own_reads[1:] - own_reads[:-1])
    position = runs.position[starts]
    slices = map(slice, (starts - origin).tolist(), (stops - origin).tolist())
    reads = list(map(Read, position.tolist(), (stop[stops - 1] - position).tolist(), slices))

    counts = np.maximum(runs.moves, 0)
    own_moves = np.append(0, counts.cumsum())[edges]
    highest = segments.block.copy()
    np.maximum.at(highest, np.arange(len(runs)).repeat(counts), moves.block)
    extent = runs.extent[firsts]
    columns = (
        map(range, extent.tolist(), (runs.extent[edges[1:] - 1] + 1).tolist()),
        np.add.reduceat(runs.size * (runs.moves >= 0), firsts).tolist(),
        (np.maximum.reduceat(highest, firsts) + 1).tolist(),
        draft.extents.file[extent].tolist(),
        [reads[own] for own in _slices(own_reads)],
        _slices(edges),
        _slices(own_moves),
    )
    return list(map(Chunk, *columns))


def _slices(edges: Column) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))
