"""Undoes `region` and `unflatten`: a box of the split axes becomes a few stepped ranges.

stored rows    0 1 2 3 4 5 6 7      unflatten=(4, 2)
first column   0   2   4   6        one range, with a stride of its own in the target
second column    1   3   5   7
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..core import geometry, lattices
from ..core.geometry import Shape
from ..core.lattices import Lattice
from ..devices.patterns import Axis, joined
from ..engine import View
from .reshaping import groups_of

# The innermost axis keeps a view's elements near each other in the file, so it is the one to vary,
# unless it has fewer indices or makes more views than this.
_SHORTEST, _MOST_VIEWS = 32, 1024


class _Run(NamedTuple):
    """Indices of one stored axis that are evenly spaced in the target too."""

    indices: range
    offset: int
    stride: int


def unsplit(view: View, region: Lattice, split: Shape) -> Iterator[View]:
    """Turn a view with the axes of `split` into views of the tensor that `region` is part of.

    Any remap already names the tensor's axis.
    """
    lengths = lattices.shape_of(region)
    if lengths == split:
        taken = tuple([indices[start:stop] for indices, (start, stop) in zip(region, view.region)])
        yield View.of(taken, view.offset, view.strides, view.remap)
        return
    axes = [group.target for group in groups_of(lengths, split) if group.source]
    choices = [_runs(view, indices, split, own) for indices, own in zip(region, axes)]
    for runs in itertools.product(*choices):
        taken, offsets, strides = zip(*runs) if runs else ((), (), ())
        yield View.of(taken, view.offset + sum(offsets), strides, view.remap)


def _runs(view: View, indices: range, split: Shape, axes: range) -> Iterator[_Run]:
    """Let one of the axes that a stored one was split into vary, for each index of the others."""
    if not axes:
        yield _Run(indices, 0, 0)
        return
    if len(axes) == 1:
        yield _Run(indices[slice(*view.region[axes.start])], 0, view.strides[axes.start])
        return
    own = slice(axes.start, axes.stop)
    box, steps = view.region[own], geometry.row_major(split[own], 1)
    others = joined(map(Axis, geometry.shape_of(box), steps, view.strides[own]))
    shortest = max(_SHORTEST, geometry.volume(box) // _MOST_VIEWS)
    varying = max(reversed(others), key=lambda axis: min(axis.size, shortest))
    others.remove(varying)
    corner = geometry.offset_of(box, steps)
    for index in itertools.product(*(range(axis.size) for axis in others)):
        first = corner + sum(i * axis.source for i, axis in zip(index, others))
        offset = sum(i * axis.target for i, axis in zip(index, others))
        yield _Run(indices[first :: varying.source][: varying.size], offset, varying.target)
