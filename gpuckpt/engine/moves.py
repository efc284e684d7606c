"""The first half of planning: from requests to the extents to read, and the moves out of them.

Geometry is worked out once for each distinct kind of tensor, view and target. All that varies
between tensors stays in columns.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..catalog import UNCHECKED, Extent, Form, Kind, Places
from ..core import geometry, lattices
from ..core.columns import Column, Table, column, distinct, filled, ranked, spread
from ..core.geometry import Box
from ..devices import HOST, patterns
from ..devices.base import Device
from ..devices.patterns import Axis, Part, Pattern
from .requests import Remap, Requests, View
from .scaling import Scales, in_blocks
from .select import Selection, code_of
from .targets import Layout, Targets

_RAW, _HASHED, _DECODED = range(3)
WIDEST_ITEM = 16


@dataclass(eq=False, repr=False)
class Uses(Table):
    """A row for each piece that a request touches."""

    piece: Column  # in the selection
    extent: Column  # in `Draft.extents`
    tensor: Column
    target: Column
    first_scale: Column


@dataclass(eq=False, repr=False)
class Moves(Table):
    """A row for each strided copy."""

    use: Column
    source: Column  # in bytes: within the extent, and once it is planned, within the slot
    pattern: Column
    device: Column
    block: Column
    offset: Column  # within the block


class Draft:
    """Moves that are no longer than a chunk, and not yet in any order.

    Without targets, the pieces are only read and verified. `verify` is for all extents, or has a
    value for each extent of the selection. Ranks that exchange give all their drafts one `chunk`.
    """

    def __init__(
        self,
        selection: Selection,
        requests: Requests,
        targets: Targets | None,
        verify: bool | Column,
        scales: Scales | None = None,
        chunk: int | None = None,
    ) -> None:
        self.scales = scales or Scales.none(len(requests.tensor))
        self.selection, self.only_checks = selection, targets is None
        self.devices: list[Device] = [HOST]
        if targets and targets.layouts:
            # The first device decides the limits and provides the slots, so a GPU goes first.
            used = dict.fromkeys(layout.device for layout in targets.layouts)
            self.devices = sorted(used, key=lambda device: -device.slots)
        self.patterns: dict[Pattern, int] = {}
        self.remaps: dict[Remap, int] = {}  # where each one's rows begin among all of them
        self._rows = 0

        cut = self._find_uses(requests)
        pieces, places = selection.pieces, selection.pieces.places
        firsts, self.uses.extent = ranked(self.uses.extent)
        self.first_piece = self.uses.piece[firsts]
        self.extents: Places = places.take(self.first_piece)
        self.numbers = selection.extent[self.first_piece]  # of the extents, in the selection
        verified = verify if isinstance(verify, bool) else verify[self.numbers]
        self.hashed = (self.extents.checksum != UNCHECKED) & verified
        self.verify = verified if isinstance(verified, bool) else bool(verified.any())
        self.decoded = np.zeros(len(firsts), bool)
        if len(pieces.forms) > 1 or any(codec.inflate for codec in pieces.codecs):
            self.decoded = np.array([bool(c.inflate) for c in pieces.codecs])[self.extents.codec]
            encoded = np.array([bool(form.decoder) for form in pieces.forms])
            self.decoded[self.uses.extent[encoded[places.form[self.uses.piece]]]] = True
        self._size_chunks(chunk)
        self.moves = self._find_moves(cut, targets) if targets else Moves.of([])

    def _find_uses(self, requests: Requests) -> Column:
        """Set `uses`, and return the index in `_cuts` of each."""
        described = self.selection.catalog.tensors
        groups, group = distinct(described.kind[requests.tensor], requests.view)
        self._cuts: list[tuple[Kind, Box, View]] = []
        indices, counts = [], []
        for kind_number, view_number in groups:
            kind, view = described.kinds[kind_number], requests.views[view_number]
            touched = kind.tiling.touching(view.region)
            if view.steps:  # they may pass over a whole slice
                touched = [index for index in touched if _takes_from(view, kind.boxes[index])]
            self._cuts += [(kind, kind.boxes[index], view) for index in touched]
            indices += touched
            counts.append(len(touched))
        request, cut = spread(group, counts)
        tensor = requests.tensor[request]
        piece = self.selection.codes.searchsorted(code_of(tensor, column(indices)[cut]))
        self.uses = Uses(
            piece,
            self.selection.extent[piece],
            tensor,
            requests.target[request],
            self.scales.start[request],
        )
        return cut

    def _size_chunks(self, agreed: int | None) -> None:
        limits, files = self.devices[0].limits, self.selection.pieces.files
        self.is_remote = len(self.extents) > 0 and files[self.extents.file[0]].remote
        if self.is_remote:
            request = files[self.extents.file[0]].request_bytes // self.devices[0].slots
            limits = limits._replace(
                chunk=max(limits.chunk, request),
                workers=limits.remote_workers,
                join_gap=limits.remote_join_gap,
            )
        # Small loads get small slots, since pinning memory is slow, and still use every lane.
        # A few header bytes over a round size must not double the chunks.
        size = int(self.extents.length.sum())
        padded = size + len(self.uses) * limits.alignment
        share = 1 << (padded // limits.lanes_for(size) * 63 // 64).bit_length()
        self.limits = limits._replace(chunk=min(limits.chunk, max(share, limits.smallest_chunk)))
        if agreed:  # the gaps in one rank's moves are read for the others
            self.limits = limits._replace(chunk=agreed, join_gap=agreed)

    def _find_moves(self, cut: Column, targets: Targets) -> Moves:
        uses, places = self.uses, self.selection.pieces.places
        offset = places.offset[uses.piece]
        # Pieces that overlap are cut at the same bytes, so that each byte is read once.
        phase = offset % self.limits.chunk * self.selection.overlapped[self.numbers][uses.extent]
        mode = np.where(self.decoded, _DECODED, self.hashed)[uses.extent]
        kind, form = targets.kind[uses.target], places.form[uses.piece]
        groups, group = distinct(cut, kind, targets.is_new(uses.target), form, phase, mode)
        cells: list[int] = []
        counts = []
        for cut_number, kind_number, is_new, form_number, shift, how in groups:
            layout = targets.layouts[kind_number]
            stored = self.selection.pieces.forms[form_number]
            parts, device = [], self.devices.index(layout.device)
            for whole in self._wholes(*self._cuts[cut_number], stored, layout):
                fills = whole.pattern.flat and whole.pattern.span == layout.nbytes
                if fills and is_new and targets.is_packed(layout):
                    slack = -layout.nbytes % layout.device.limits.alignment
                    whole = whole._replace(pattern=whole.pattern._replace(slack=slack))
                parts += self._parts(whole, shift, how)
            counts.append(len(parts))
            for each in parts:
                number = self.patterns.setdefault(each.pattern, len(self.patterns))
                cells += each.source, each.target, number, device
        use, part = spread(group, counts)
        source, within, pattern_numbers, devices = column(cells).reshape(-1, 4)[part].T
        # A decoder's values are counted from the start of its piece.
        source = source + (offset * (mode != _DECODED))[use]
        target = uses.target[use]
        block, within = targets.block[target], targets.offset[target] + within
        return Moves(use, source, pattern_numbers, devices, block, within)

    def _wholes(self, kind: Kind, box: Box, view: View, form: Form, layout: Layout) -> list[Part]:
        """Return the copy that a view takes from the slice at `box`, or the few if it scales."""
        stored = kind.dtype.numpy
        strides = form.strides or geometry.row_major(geometry.shape_of(box), stored.itemsize)
        source, target, axes, taken = 0, view.offset, [], []
        for index, ((first, last), (low, high)) in enumerate(zip(box, view.region)):
            step, first_row = view.steps[index] if view.steps else 1, None
            skipped = -((low - first) // step) if first > low else 0
            indices = range(low + skipped * step, min(last, high), step)
            taken.append(indices)
            source += (indices.start - first) * strides[index]
            if view.remap and view.remap.axis == index:
                first_row = self._first_row(view.remap) + skipped
            else:
                target += skipped * view.strides[index]
            axes.append(Axis(len(indices), step * strides[index], view.strides[index], first_row))
        if view.block is None:
            return [Part(source, target, patterns.pattern_of(tuple(axes), stored, layout.dtype))]
        parts = []
        for run in in_blocks(axes, tuple(taken), kind.shape, view.block):
            pattern = patterns.pattern_of(run.axes, stored, layout.dtype, run.scale)
            parts.append(Part(source + run.source, target + run.target, pattern))
        return parts

    def _parts(self, whole: Part, phase: int, mode: int) -> list[Part]:
        if mode == _DECODED:  # it is cut as its values arrive
            return [whole]
        pattern, chunk = whole.pattern, self.limits.chunk
        # What a checksum covers has to be read anyway.
        gap = math.inf if mode == _HASHED else self.limits.join_gap
        is_plain = pattern.flat or (gap > pattern.span and 0 not in pattern.source_strides)
        if is_plain and (whole.source + phase) % chunk + pattern.span <= chunk:
            return [whole]
        windows = patterns.windowed(whole, chunk, phase)
        return [part for window in windows for part in patterns.apart(window, gap)]

    def _first_row(self, remap: Remap) -> int:
        if remap not in self.remaps:
            self.remaps[remap] = self._rows
            self._rows += len(remap.rows)
        return self.remaps[remap]

    def target_ranges(self) -> tuple[Column, Column]:
        """Return the lowest and the highest target that each extent serves."""
        uses, count = self.uses, len(self.extents)
        lowest, highest = filled(count, uses.target.max(initial=0)), filled(count)
        np.minimum.at(lowest, uses.extent, uses.target)
        np.maximum.at(highest, uses.extent, uses.target)
        return lowest, highest

    def ranges(self, moves: Moves) -> tuple[Column, Column]:
        """Return where the bytes start and stop that must be read for each of some raw moves."""
        spans = column(pattern.span for pattern in self.patterns)[moves.pattern]
        is_shared = self.selection.overlapped[self.numbers][self.uses.extent[moves.use]]
        # Pieces of several types that share a segment must all stay aligned in it.
        return moves.source - moves.source % WIDEST_ITEM * is_shared, moves.source + spans

    def reaches(self) -> tuple[Column, Column]:
        """Return the bounds of what must be read of each extent."""
        length, extent = self.extents.length, self.uses.extent[self.moves.use]
        low, high = length.copy(), filled(len(length))
        start, stop = self.ranges(self.moves)
        np.minimum.at(low, extent, start)
        np.maximum.at(high, extent, stop)
        return np.where(self.decoded, 0, low), np.where(self.decoded, length, high)

    def file_numbers(self) -> Column:
        """Return the index of each extent's file in the catalog, which is the same on any rank."""
        numbers = {file: number for number, file in enumerate(self.selection.catalog.files)}
        return column(numbers[file] for file in self.selection.pieces.files)[self.extents.file]

    def extent(self, number: int) -> Extent:
        return self.selection.pieces.piece(self.first_piece.item(number)).extent

    def names_in(self, extent: int) -> list[str]:
        """Return the names of the tensors that take from an extent."""
        uses, listing = self.uses, self.selection.catalog.listing
        return sorted({listing[row] for row in uses.tensor[uses.extent == extent].tolist()})


def _takes_from(view: View, box: Box) -> bool:
    return all(lattices.between(indices, *bounds) for indices, bounds in zip(view.lattice, box))
