"""A catalog of `torch.save` files, in which every piece is found when it is opened."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ...catalog import RAW, Catalog, Extent, Form, Kind, Piece, Pieces, Places, Tensors
from ...core.columns import Column, column, filled, numbered
from ...core.errors import CheckpointError
from .torch_archive import CODEC
from .torch_file import Storage, TorchFile

# The number of the file, the storage in it, and the piece's offset, size and form within that.
Place: TypeAlias = tuple[int, Storage, int, int, Form]
# A place for each of the kind's boxes.
Placed: TypeAlias = tuple[Kind | CheckpointError, Sequence[Place]]


def placed_whole(saved: TorchFile, number: int, call: Any) -> Placed:
    """Place a tensor that lies whole in the file of that number, or give its fault."""
    try:
        (kind, form, size), storage, offset = saved.stored(call)
    except CheckpointError as error:
        return error.at(saved.file.path).detached(), ()
    return kind, ((number, storage, offset, size, form),)


class PlacedCatalog(Catalog):
    def tabulate(self, tensors: Mapping[str, Placed]) -> None:
        self.names = dict(zip(sorted(tensors), itertools.count()))
        rows = list(map(tensors.__getitem__, self.names))
        self._kinds = [kind for kind, _ in rows]
        self._places = [place for _, places in rows for place in places]
        counts = column(len(places) for _, places in rows)
        self._firsts = counts.cumsum() - counts

    def describe(self) -> Tensors:
        return Tensors.of(self._kinds)

    def piece(self, row: int, index: int) -> Piece:
        place = self._places[self._firsts.item(row) + index]
        number, (start, length, checksum), offset, size, form = place
        return Piece(Extent(self.files[number], start, length, checksum, CODEC), offset, size, form)

    def locate(self, rows: Column, indices: Column) -> Pieces:
        if not len(rows):
            return Pieces.of([])
        wanted = map(self._places.__getitem__, (self._firsts[rows] + indices).tolist())
        files, storages, offsets, sizes, forms = zip(*wanted)
        start, length, checksum = column(itertools.chain(*storages)).reshape(-1, 3).T
        known, form = numbered([RAW, *forms])
        extents = column(files), start, length, checksum, filled(len(rows))
        places = Places(*extents, column(offsets), column(sizes), form[1:])
        return Pieces(places, self.files, [CODEC], known, {})
