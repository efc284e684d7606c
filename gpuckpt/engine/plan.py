"""Decide what to read and where it goes.

`select` checks a request against the catalog, before anything is allocated. `Plan` then turns
requests into jobs without any I/O. It makes them on demand, so its memory does not grow with
the number of bytes.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

from ..catalog import Catalog, Entry, Extent, Piece
from ..core import geometry
from ..core.dtypes import Array, NumpyDType
from ..core.errors import CheckpointError
from ..core.geometry import Box, Shape
from ..storage.files import MAX_BUFFERS, File

# Reading through a gap of this size costs less than a second system call.
JOIN_GAP = 1 << 14
_REMOTE_JOIN_GAP = 1 << 20  # or than a second request
SEGMENT_ALIGNMENT = 16  # the widest item, and the widest access of the kernel


class Selection(NamedTuple):
    """A region of a tensor, with the pieces that cover each of its elements once."""

    entry: Entry
    region: Box
    pieces: list[Piece]


# A selection and the array of the region's shape that receives it, or None to only verify it.
# The array is any strided view, so a permutation or a placement needs no more than a view.
Request: TypeAlias = tuple[Selection, Array | None]


class Remapped:
    """A destination in which index i along `axis` is `array`'s index `rows[i]`, or none if < 0.

    `rows` holds int64 on the array's device.
    """

    def __init__(self, array: Array, axis: int, rows: Array) -> None:
        self.array, self.axis, self.rows, self.dtype = array, axis, rows, array.dtype
        self.shape = (*array.shape[:axis], len(rows), *array.shape[axis + 1 :])
        self.size = math.prod(self.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> "Remapped":
        others = (*index[: self.axis], slice(None), *index[self.axis + 1 :])
        return Remapped(self.array[others], self.axis, self.rows[index[self.axis]])


class Copy(NamedTuple):
    """Fill `target` from the items of `dtype` at `offset` in a buffer."""

    target: Array
    dtype: NumpyDType
    offset: int
    strides: Shape | None  # None if the items are contiguous and fill the buffer


class Segment(NamedTuple):
    """A run of file bytes that is read into a buffer of its own, which aligns it."""

    position: int
    size: int
    extent: Extent | None  # the checksum that it counts towards
    tensor: str | None
    copies: Sequence[Copy]


class Chunk(NamedTuple):
    """A job of one read: consecutive segments of a file."""

    file: File
    size: int
    segments: list[Segment]


class Wanted(NamedTuple):
    """A piece and the requests that take from it."""

    piece: Piece
    entry: Entry
    requests: list[Request]


class Decoding(NamedTuple):
    """A job for an extent that can only be read from front to back."""

    extent: Extent
    wanted: list[Wanted]

    @property
    def size(self) -> int:
        return self.extent.size


Job: TypeAlias = Chunk | Decoding


def select(catalog: Catalog, entry: Entry, region: Box | None = None) -> Selection:
    """Find the pieces of a region (by default all of the tensor), or say why there are none."""
    full = geometry.whole(entry.shape)
    region = full if region is None else region
    try:
        if 0 in geometry.shape_of(region):
            indices: Sequence[int] = ()
        elif entry.boxes == (full,):
            indices = (0,)
        else:
            indices = _covering(entry.shape, entry.boxes, region)
        pieces = catalog.store.map(partial(catalog.locate, entry), indices)
        for piece in pieces:
            _check_size(piece, entry)
    except CheckpointError as error:
        raise error.at(catalog.path, entry.name) from None
    return Selection(entry, region, pieces)


@lru_cache(maxsize=32)  # a model's layers are cut alike
def _covering(shape: Shape, boxes: tuple[Box, ...], region: Box) -> list[int]:
    """Return the indices of the boxes that touch `region`, if they cover it exactly."""
    full = geometry.whole(shape)
    fault = geometry.find_fault(full, boxes)
    if fault and not fault[1] and region != full:
        # One worker's shard holds only part of a tensor, and that part is sound.
        fault = geometry.find_fault(region, boxes)
    if fault:
        where = f"{geometry.describe(fault[0])} of shape {list(shape)}"
        if fault[1]:
            raise CheckpointError(f"{fault[1]} slices overlap at {where}; are two saves mixed?")
        raise CheckpointError(f"no slice covers {where}; a shard is missing or was never saved")
    return [i for i, box in enumerate(boxes) if geometry.intersect(box, region) is not None]


def _check_size(piece: Piece, entry: Entry) -> None:
    file, offset, size = piece.extent[:3]
    if offset < 0 or size < 0:
        raise CheckpointError(f"its offset ({offset}) or size ({size}) is negative")
    if offset + size > file.size:
        raise file.too_short(offset + size)
    if piece.strides or piece.fills:  # only its format can tell what size it should have
        return
    count = geometry.volume(piece.box)
    # An encoded value takes at least a byte, which bounds what a small file can make us allocate.
    if piece.size < count if piece.decoder else piece.size != count * entry.dtype.numpy.itemsize:
        kind = f"{entry.dtype.name} {list(geometry.shape_of(piece.box))}"
        raise CheckpointError(f"the {piece.size:,} stored bytes cannot be {kind}", file.path)


def copies_of(part: Box, offset: int, strides: Shape, wanted: Wanted) -> list[Copy]:
    """Return the copies out of `part` of the tensor, whose first item is at `offset`."""
    copies = []
    for (_, region, _), out in wanted.requests:
        if out is not None and (shared := geometry.intersect(part, region)) is not None:
            if shared != region:
                out = out[geometry.as_slices(geometry.relative(shared, region))]
            start = offset + geometry.offset_of(geometry.relative(shared, part), strides)
            copies.append(Copy(out, wanted.entry.dtype.numpy, start, strides))
    return copies


class Plan:
    """The jobs that serve some requests, in file order."""

    def __init__(self, requests: Sequence[Request], verify: bool) -> None:
        self.verify = verify
        self.size = 0  # the bytes to read, not counting joined gaps
        self.begun: set[str | None] = set()  # the tensors of the jobs that have been handed out
        self.partial_checksums: dict[int, int] = {}  # by id, for the extents that ask for it
        self._files: dict[File, dict[int, list[Wanted]]] = {}
        for request in requests:
            entry, region, pieces = request[0]
            for piece in pieces:
                extent = piece.extent
                group = self._files.setdefault(extent.file, {}).setdefault(id(extent), [])
                if not (verify and extent.checksum is not None):
                    share = geometry.volume(geometry.intersect(piece.box, region) or ())
                    self.size += piece.size * share // geometry.volume(piece.box)
                elif not group:
                    self.size += extent.size
                group.append(Wanted(piece, entry, [request]))

    @property
    def files(self) -> list[File]:
        return list(self._files)

    def jobs(self, limit: int) -> Iterator[Job]:
        """Yield the jobs. No segment is longer than `limit` bytes."""
        longest = _longest_chunk(limit)
        for file, extents in self._files.items():
            segments: list[Segment] = []
            start, end, gap = 0, 0, _REMOTE_JOIN_GAP if file.remote else JOIN_GAP
            for group in sorted(extents.values(), key=lambda group: group[0].piece.extent.offset):
                group = _by_piece(group) if len(group) > 1 else group
                extent = group[0].piece.extent
                if extent.inflate or any(wanted.piece.decoder for wanted in group):
                    self.begun.update(wanted.entry.name for wanted in group)
                    yield Decoding(extent, group)
                    continue
                if segments and extent.size <= longest < extent.offset + extent.size - start:
                    # In a chunk of its own, the extent has no partial checksums to combine.
                    yield self._chunk(file, end - start, segments)
                    segments = []
                for segment in self._segments(extent, group, limit, gap):
                    position, size = segment[:2]
                    if segments and not (
                        0 <= position - end <= gap
                        and position + size - start <= longest
                        and len(segments) + 2 <= MAX_BUFFERS
                    ):
                        yield self._chunk(file, end - start, segments)
                        segments = []
                    if not segments:
                        start = position
                    elif position > end:
                        segments.append(Segment(end, position - end, None, None, ()))
                    segments.append(segment)
                    end = position + size
            if segments:
                yield self._chunk(file, end - start, segments)

    def _chunk(self, file: File, size: int, segments: list[Segment]) -> Chunk:
        self.begun.update(segment.tensor for segment in segments)
        return Chunk(file, size, segments)

    def _segments(
        self, extent: Extent, group: list[Wanted], limit: int, gap: int
    ) -> Iterator[Segment]:
        """Yield what the requests need of an extent, and the rest of it if it is verified."""
        checked = extent if self.verify and extent.checksum is not None else None
        cursor = extent.offset
        for wanted in group:
            name = wanted.entry.name
            for position, size, copies in _parts(wanted, limit, math.inf if checked else gap):
                if checked and cursor < position:
                    yield from _hash_only(checked, name, cursor, position, limit)
                yield Segment(position, size, checked, name, copies)
                cursor = position + size
        if checked and cursor < (end := extent.offset + extent.size):
            yield from _hash_only(checked, name, cursor, end, limit)


def _longest_chunk(limit: int) -> int:
    # The slack lets a full segment take along the few header bytes that share its checksum.
    return limit + limit // 64


def room_for(limit: int) -> int:
    """Return the bytes that hold any chunk of `Plan.jobs(limit)`, with its segments aligned."""
    return _longest_chunk(limit) + MAX_BUFFERS * SEGMENT_ALIGNMENT


def _by_piece(group: list[Wanted]) -> list[Wanted]:
    """Order an extent's pieces, and merge the requests for each so that it is read once."""
    merged: dict[int, Wanted] = {}
    for piece, entry, requests in sorted(group, key=lambda wanted: wanted.piece.offset):
        merged.setdefault(piece.offset, Wanted(piece, entry, [])).requests.extend(requests)
    return list(merged.values())


def _hash_only(extent: Extent, name: str, start: int, stop: int, limit: int) -> Iterator[Segment]:
    for position in range(start, stop, limit):
        yield Segment(position, min(limit, stop - position), extent, name, ())


def _parts(wanted: Wanted, limit: int, gap: float) -> Iterator[tuple[int, int, list[Copy]]]:
    """Cut the needed part of a raw piece into runs of bytes: (position, size, copies)."""
    piece, entry, requests = wanted
    base, dtype = piece.extent.offset + piece.offset, entry.dtype.numpy
    (_, region, _), out = requests[0]
    if (
        piece.size <= limit
        and not piece.strides
        and len(requests) == 1
        and region in (piece.box, geometry.whole(entry.shape))
    ):
        # Most pieces are wanted whole and fit a segment, which takes little geometry.
        if out is not None and region != piece.box:
            out = out[geometry.as_slices(piece.box)]
        yield base, piece.size, [] if out is None else [Copy(out, dtype, 0, None)]
        return
    needed = geometry.intersect(geometry.bounding([r.region for r, _ in requests]), piece.box)
    assert needed is not None
    strides = piece.strides or geometry.row_major(geometry.shape_of(piece.box), dtype.itemsize)
    for part in geometry.split_stored(needed, strides, dtype.itemsize, limit, gap):
        size = geometry.span(geometry.shape_of(part), strides, dtype.itemsize)
        copies = copies_of(part, 0, strides, wanted)
        if (
            len(copies) == 1
            and not piece.strides
            and copies[0].target.size * dtype.itemsize == size
        ):
            copies = [copies[0]._replace(strides=None)]
        yield base + geometry.offset_of(geometry.relative(part, piece.box), strides), size, copies
