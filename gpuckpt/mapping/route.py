"""The way from one stored tensor to one destination, as a rule describes it.

A route runs backwards: it turns a window of the destination into strided views whose axes are the
source's. Filling those views is an ordinary request, so no rule needs a temporary.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core import geometry, lattices, regions
from ..core.dtypes import HostArray
from ..core.errors import MismatchError
from ..core.geometry import Box, Shape
from ..core.lattices import Lattice
from ..engine import Remap, View
from . import partitions
from .misfits import misfit
from .reshaping import Reshape, groups_of
from .rules import Rule
from .splitting import unsplit


class Cut(NamedTuple):
    """What `region`, `unflatten` and `permute` make of a source."""

    region: Lattice  # of the source, with its rows in the order of their ids
    split: Shape  # after `unflatten`
    order: tuple[int, ...]  # the axes of `split` after `permute`

    @property
    def shape(self) -> Shape:
        return tuple(map(self.split.__getitem__, self.order))


class Route(NamedTuple):
    """It depends on shapes alone, so a model's layers share their routes."""

    rule: Rule
    cut: Cut
    shape: Shape  # after `reshape`, with the destination's rank
    place: Lattice  # of the destination; it takes the elements from the first corner of `shape` on
    axis: int = 0
    rows: HostArray | None = None  # for a vocabulary: where each index along `axis` goes, or -1
    dealt: partitions.Cuts = ()  # for "mod": the partitions over which the source's rows are dealt

    @property
    def stored_region(self) -> Box:
        """The box of the stored tensor that holds the region."""
        box = lattices.bounds(self.cut.region)
        return ((0, self.dealt[-1][1]), *box[1:]) if self.dealt else box

    @property
    def size(self) -> int:
        """The number of elements that it writes."""
        size = lattices.volume(self.place)
        if self.rows is None or not size:
            return size
        return size // len(self.place[self.axis]) * int(np.count_nonzero(self.rows >= 0))

    def views(self, window: Box, strides: Shape) -> Iterator[View]:
        """Yield the views that fill `window` of the target, whose memory has these strides."""
        if (placed := view_of(self.place, window, strides)) is None:
            return
        (region, split, order), moved = self.cut, self.cut.shape
        box, remap = placed.region, None
        if self.rows is not None:
            bounds, rows = _rows_between(self.rows, *window[self.axis])
            if not rows.size:
                return
            box = (*box[: self.axis], bounds, *box[self.axis + 1 :])
            remap = Remap(_stored_axis(self), rows)
        back = geometry.inverse(order)
        for view in Reshape(moved, self.shape, box, placed.strides).undone(placed.offset):
            found = tuple([view.region[axis] for axis in back])
            steps = tuple([view.strides[axis] for axis in back])
            for part in unsplit(View(found, view.offset, steps, remap), region, split):
                yield from self._stored(part) if self.dealt else (part,)

    def _stored(self, view: View) -> Iterator[View]:
        """Turn a view whose rows are ids into views of the stored tensor."""
        (ids, *columns), (stride, *others) = view.lattice, view.strides
        # A partition holds every nth id, so its share of the destination is a strided view.
        for stored_rows, held in partitions.dealt_out(self.dealt, ids):
            share = (stored_rows, *columns)
            if view.remap and view.remap.axis == 0:
                yield View.of(share, view.offset, view.strides, Remap(0, view.remap.rows[held]))
            else:
                offset = view.offset + held.start * stride
                yield View.of(share, offset, (held.step * stride, *others), view.remap)


def view_of(place: Lattice, window: Box, strides: Shape) -> View | None:
    """Return the box of a place's own elements that lies in a window, and where it lies there."""
    box, offset, steps = [], 0, []
    for indices, (start, stop), stride in zip(place, window, strides):
        if not (inside := lattices.between(indices, start, stop)):
            return None
        box.append((inside.start, inside.stop))
        offset += (indices[inside.start] - start) * stride
        steps.append(indices.step * stride)
    return View(tuple(box), offset, tuple(steps))


def _rows_between(rows: HostArray, start: int, stop: int) -> tuple[tuple[int, int], HostArray]:
    """Return the run of old rows that reaches these new ones, and where each goes among them."""
    is_inside = (rows >= start) & (rows < stop)
    if not is_inside.any():
        return (0, 0), rows[:0]
    first, last = int(is_inside.argmax()), len(rows) - int(is_inside[::-1].argmax())
    own = rows[first:last]
    if start or own.max() >= stop:  # else millions of rows need no copy
        own = np.where(is_inside[first:last], own - start, -1)
    return (first, last), own


def cut_of(source: Shape, rule: Rule) -> Cut:
    region, shape = regions.resolve(rule.region, source)
    if 0 in shape and 0 not in source:
        raise ValueError(f"the region {rule.region} selects nothing of shape {list(source)}")
    if rule.unflatten is not None:
        shape = _unflattened(shape, rule.unflatten)
    rank = len(shape)
    permute = range(rank) if rule.permute is None else rule.permute
    order = tuple(axis + rank * (axis < 0) for axis in permute)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"permute={list(permute)} does not order the axes of {list(shape)}")
    return Cut(region, shape, order)


def _unflattened(shape: Shape, sizes: Sequence[int]) -> Shape:
    """Only splits are allowed, since a wrong size would often pass for a reshape."""
    split = _with_sizes(shape, sizes)
    if split is None or (0 not in shape and any(g.source[1:] for g in groups_of(shape, split))):
        raise ValueError(f"unflatten={list(sizes)} does not split the axes of {list(shape)}")
    return split


def reshaped(shape: Shape, rule: Rule, wanted: Shape) -> Shape:
    sizes = wanted if rule.reshape is True else rule.reshape
    if sizes is None or isinstance(sizes, bool):
        return shape
    if (result := _with_sizes(shape, sizes)) is None:
        raise ValueError(f"shape {list(shape)} cannot be reshaped to {list(sizes)}")
    return result


def _with_sizes(shape: Shape, sizes: Sequence[int]) -> Shape | None:
    """Work out any size of -1. Returns None if the sizes do not hold the shape's elements."""
    known = math.prod(size for size in sizes if size != -1)
    result = tuple(math.prod(shape) // (known or 1) if size == -1 else size for size in sizes)
    if math.prod(result) != math.prod(shape) or sizes.count(-1) > 1 or min(result, default=0) < 0:
        return None
    return result


def make_route(source: Shape, rule: Rule, target: Shape) -> Route:
    """Fit a tensor of shape `source` to a destination of shape `target`, or raise MismatchError."""
    try:
        cut = cut_of(source, rule)
        place, room = regions.resolve(rule.into, target)
        shape = reshaped(cut.shape, rule, room)
    except ValueError as error:
        raise MismatchError(str(error)) from None
    if rule.vocab is not None and len(shape) == len(room):
        return _remapping(Route(rule, cut, shape, place), target)
    if rule.resize and len(shape) == len(room):
        return Route(rule, cut, shape, lattices.whole(tuple(map(min, shape, room))))
    if shape != room:
        # Advice about the shape that these steps have made would not apply to the stored one.
        steps = rule.unflatten, rule.permute, rule.reshape or None, rule.vocab
        raise MismatchError(misfit(shape, room, advise=all(step is None for step in steps)))
    return Route(rule, cut, lattices.shape_of(place), place)


def _remapping(route: Route, target: Shape) -> Route:
    shape, axis = route.shape, route.rule.vocab.axis
    if not -len(shape) <= axis < len(shape):
        raise MismatchError(f"shape {list(shape)} has no axis {axis} for the vocabulary")
    axis %= len(shape)
    if target != (wanted := (*shape[:axis], target[axis], *shape[axis + 1 :])):
        raise MismatchError(misfit(wanted, target, advise=False))
    route = route._replace(axis=axis, rows=route.rule.vocab.rows(shape[axis], target[axis]))
    if 0 not in shape:
        _stored_axis(route)
    return route


def _stored_axis(route: Route) -> int:
    """Return the source's axis that the vocabulary indexes, or raise MismatchError."""
    cut = route.cut
    moved = _axis_before("reshape", cut.shape, route.shape, route.axis)
    return _axis_before("unflatten", lattices.shape_of(cut.region), cut.split, cut.order[moved])


def _axis_before(step: str, before: Shape, after: Shape, axis: int) -> int:
    for group in groups_of(before, after):
        if group.target == range(axis, axis + 1) and len(group.source) == 1:
            return group.source.start
    raise MismatchError(f"{step} may not split or merge the vocabulary's axis")
