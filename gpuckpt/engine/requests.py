"""What every feature comes down to: this box of that tensor, into that strided destination."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core import geometry, lattices
from ..core.columns import Column
from ..core.dtypes import HostArray
from ..core.geometry import Box, Shape
from ..core.lattices import Lattice
from .targets import Layout

NO_SCALE = -1  # in place of a row


@dataclass(frozen=True, eq=False)
class Remap:
    """Index i of a region along `axis` goes to the target's index `rows[i]`, or none if < 0."""

    axis: int
    rows: HostArray


class View(NamedTuple):
    """Where a region of a tensor lies in a target. A permutation or a placement needs no more."""

    region: Box
    offset: int  # in bytes, from the target's first element to the region's
    strides: Shape  # the target's, for each axis of the region
    remap: Remap | None = None
    # To dequantise: the size of a block along each axis of the tensor. Blocks at the ends may be
    # partial, and the request's scale tensor has a value for each, in row-major order.
    block: Shape | None = None
    # To take only every nth index of the region. `strides` and `remap` count those that are taken.
    steps: Shape | None = None

    @classmethod
    def of(
        cls, lattice: Lattice, offset: int, strides: Shape, remap: Remap | None = None
    ) -> "View":
        """Files are read forwards, so an axis that runs backwards does so in the target."""
        region, turned, steps = [], list(strides), []
        for axis, indices in enumerate(lattice):
            if indices.step < 0 and remap and remap.axis == axis:
                remap = Remap(axis, remap.rows[::-1])
            elif indices.step < 0:
                offset += (len(indices) - 1) * strides[axis]
                turned[axis] = -strides[axis]
            rising = lattices.ascending(indices)
            region.append((rising.start, rising.stop))
            steps.append(rising.step)
        has_steps = steps.count(1) < len(steps)
        return cls(
            tuple(region), offset, tuple(turned), remap, steps=tuple(steps) if has_steps else None
        )

    @property
    def lattice(self) -> Lattice:
        """The indices that it takes."""
        steps = self.steps or (1,) * len(self.region)
        return tuple(range(start, stop, step) for (start, stop), step in zip(self.region, steps))

    @property
    def size(self) -> int:
        return lattices.volume(self.lattice) if self.steps else geometry.volume(self.region)

    @classmethod
    def filling(cls, layout: Layout) -> "View":
        """Return the view that copies a whole tensor to a target of the same shape."""
        return cls(geometry.whole(layout.shape), 0, layout.strides)


class Requests(NamedTuple):
    """The columns hold rows of the catalog, indices of targets, and indices in `views`."""

    tensor: Column
    target: Column
    view: Column
    views: Sequence[View]
    scale: Column | None = None  # the row of each one's scale tensor, or NO_SCALE
