"""Finds the stored pieces of some regions, and all that is wrong with them, before any is read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..catalog import Catalog, Kind, Piece, Pieces
from ..core import geometry
from ..core.columns import Column, changes, column, distinct, filled, ranked, spread
from ..core.errors import CheckpointError
from ..core.geometry import Box

_SLICE_BITS = 32


def code_of(tensors: Column, slices: Column) -> Column:
    """Return one number for each pair of a tensor's row and the index of one of its slices."""
    codes: Column = tensors << _SLICE_BITS | slices
    return codes


class Selection(NamedTuple):
    """Each piece that the wanted regions touch, once."""

    catalog: Catalog
    pieces: Pieces
    codes: Column  # of each piece, ascending
    extent: Column  # of each piece; extents are numbered in file order
    overlapped: Column  # of each extent: whether some of its pieces share bytes or interleave
    position: Column  # of each wanted region: where its first piece comes in file order
    faults: Mapping[int, CheckpointError]  # by wanted region

    def sound(self) -> "Selection":
        """Return this selection, or raise its first fault."""
        if self.faults:
            raise self.faults[min(self.faults)].copy()
        return self

    def slice_of(self, piece: int) -> tuple[int, Box]:
        """Return a piece's tensor, and the box of it that the piece holds."""
        tensor, index = divmod(self.codes.item(piece), 1 << _SLICE_BITS)
        tensors = self.catalog.tensors
        return tensor, tensors.kinds[tensors.kind[tensor]].boxes[index]


def select(
    catalog: Catalog,
    tensors: Column,
    regions: Sequence[Box | None] = (None,),
    region: Column | None = None,
) -> Selection:
    """Select `regions[region[i]]` of the tensor in row `tensors[i]`. None is all of a tensor."""
    described = catalog.tensors
    region = filled(len(tensors)) if region is None else region
    groups, group = distinct(described.kind[tensors], region)
    cells: list[int] = []  # for each slice of each group: its index, its elements and their size
    counts, uncovered = [], {}
    for number, (kind_number, region_number) in enumerate(groups):
        kind, box = described.kinds[kind_number], regions[region_number]
        try:
            found = kind.tiling.covering(geometry.whole(kind.shape) if box is None else box)
        except CheckpointError as error:
            found, uncovered[number] = [], error.detached()
        counts.append(len(found))
        for index in found:
            cells += index, geometry.volume(kind.boxes[index]), kind.dtype.numpy.itemsize
    wanted, cut = spread(group, counts)
    index, elements, itemsize = column(cells).reshape(-1, 3)[cut].T

    codes = code_of(tensors[wanted], index)
    firsts, piece = ranked(codes)
    pieces = catalog.locate(tensors[wanted[firsts]], index[firsts])
    rank, extent, overlapped = _in_file_order(pieces)
    position = filled(len(tensors))
    position[wanted[::-1]] = rank[piece[::-1]]

    faults: dict[int, CheckpointError] = {}
    if described.faults or uncovered:
        for at, (tensor, number) in enumerate(zip(tensors.tolist(), group.tolist())):
            if fault := described.faults.get(tensor) or uncovered.get(number):
                faults[at] = fault
    unsound = _unsound(pieces, elements[firsts], itemsize[firsts])
    for use in unsound[piece].nonzero()[0].tolist():
        at, row = wanted.item(use), piece.item(use)
        if at not in faults:
            kind = described.kinds[described.kind[tensors[at]]]
            faults[at] = pieces.faults.get(row) or _explain(pieces.piece(row), kind, index[use])
    for at, fault in faults.items():
        faults[at] = fault.copy().at(catalog.path, catalog.listing[tensors[at]])
    return Selection(catalog, pieces, codes[firsts], extent, overlapped, position, faults)


def _in_file_order(pieces: Pieces) -> tuple[Column, Column, Column]:
    """Return each piece's rank and its extent's, and whether each extent's pieces overlap."""
    places = pieces.places
    firsts, extent = ranked(places.file, places.start, places.length, places.checksum)
    overlapped = np.zeros(len(firsts), bool)
    if len(firsts) == len(places):
        return extent, extent, overlapped
    order = np.lexsort((places.offset, extent))
    starts, stops = places.offset[order], (places.offset + places.size)[order]
    # If any two pieces overlap, two neighbours do.
    clashes = ~changes(extent[order])[1:] & (starts[1:] < stops[:-1])
    overlapped[extent[order][1:][clashes]] = True
    return order.argsort(), extent, overlapped


def _unsound(pieces: Pieces, elements: Column, itemsize: Column) -> Column:
    """Say of each piece whether it is faulty, lies outside its file or has the wrong size."""
    places, forms = pieces.places, pieces.forms
    room = column([*(file.size for file in pieces.files), 0])[places.file] - places.start
    misfit = places.size != elements * itemsize
    if len(forms) > 1:
        # An encoded value takes at least a byte, which bounds what a small file can make us
        # allocate. Of the other forms, only the format can tell what size they should have.
        encoded = np.array([form.decoder is not None for form in forms])[places.form]
        free = np.array([form.fills or form.strides is not None for form in forms])[places.form]
        misfit = np.where(encoded, places.size < elements, misfit) & ~free
    unsound: Column = misfit | (places.start | places.length < 0) | (places.length > room)
    if pieces.faults:
        unsound[list(pieces.faults)] = True
    return unsound


def _explain(piece: Piece, kind: Kind, index: int) -> CheckpointError:
    extent = piece.extent
    if extent.offset < 0 or extent.size < 0:
        return CheckpointError(f"its offset ({extent.offset}) or size ({extent.size}) is negative")
    if extent.offset + extent.size > extent.file.size:
        return extent.file.too_short(extent.offset + extent.size)
    what = f"{kind.dtype.name} {list(geometry.shape_of(kind.boxes[index]))}"
    return CheckpointError(f"the {piece.size:,} stored bytes cannot be {what}", extent.file.path)
