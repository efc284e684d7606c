"""Sets every element of some targets, as a copy from a source whose strides are 0."""

from collections.abc import Mapping

import numpy as np

from ..catalog import Catalog, Extent, Form, Kind, Piece, Tensors
from ..core.columns import column
from ..core.dtypes import HostArray, from_numpy
from ..storage.files import MemoryFile
from . import execute
from .requests import Requests, View
from .select import select
from .targets import Targets


class _Constants(Catalog):
    format = path = "fill"

    def __init__(self, kinds: list[Kind], items: list[HostArray]) -> None:
        self._kinds, self._starts = kinds, np.cumsum([0, *(item.nbytes for item in items)]).tolist()
        self.files = [MemoryFile(self.path, b"".join(item.tobytes() for item in items))]
        self.names = {str(row): row for row in range(len(items))}

    def describe(self) -> Tensors:
        return Tensors.of(self._kinds)

    def piece(self, row: int, index: int) -> Piece:
        start, stop = self._starts[row : row + 2]
        still = Form(strides=(0,) * len(self._kinds[row].shape))
        return Piece(Extent(self.files[0], start, stop - start), 0, stop - start, still)


def fill(targets: Targets, items: Mapping[int, HostArray]) -> None:
    """`items` has one item of its own dtype for each target that is to be filled."""
    filled = column(items)
    layouts = [targets.layouts[kind] for kind in targets.kind[filled].tolist()]
    kinds = [Kind.whole(layout.shape, from_numpy(layout.dtype)) for layout in layouts]
    rows = np.arange(len(items))
    requests = Requests(rows, filled, rows, list(map(View.filling, layouts)))
    execute(select(_Constants(kinds, list(items.values())), rows), requests, targets, False)
