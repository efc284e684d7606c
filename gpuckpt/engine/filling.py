"""Sets parts of targets to constants, as a copy from a source whose strides are 0."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..catalog import Catalog, Extent, Form, Kind, Piece, Tensors
from ..core import geometry
from ..core.columns import column
from ..core.dtypes import HostArray, from_numpy
from ..storage.files import MemoryFile
from . import execute
from .requests import Requests, View
from .select import select
from .targets import Targets


class Constant(NamedTuple):
    target: int
    view: View  # its region starts at the origin
    item: HostArray  # one, of the target's dtype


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


def fill(targets: Targets, constants: Sequence[Constant]) -> None:
    """No two of the constants may write the same element."""
    if not constants:
        return
    views, items = [each.view for each in constants], [each.item for each in constants]
    kinds = [
        Kind.whole(geometry.shape_of(view.region), from_numpy(item.dtype))
        for view, item in zip(views, items)
    ]
    rows = np.arange(len(constants))
    requests = Requests(rows, column(each.target for each in constants), rows, views)
    execute(select(_Constants(kinds, items), rows), requests, targets, False)
