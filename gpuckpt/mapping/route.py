"""The way from one stored tensor to one destination, as a rule describes it.

A route runs backwards: it turns a window of the destination into strided views whose axes are the
source's. Filling those views is an ordinary request, so no rule needs a temporary.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core import geometry, regions
from ..core.dtypes import HostArray
from ..core.errors import MismatchError
from ..core.geometry import Box, Shape
from ..engine import Remap, View
from . import partitions
from .misfits import misfit
from .reshaping import Reshape, groups_of
from .rules import Rule


class Route(NamedTuple):
    """It depends on shapes alone, so a model's layers share their routes."""

    rule: Rule
    region: Box  # of the source, with its rows in the order of their ids
    order: tuple[int, ...]  # the region's axes after `permute`, those of a single index last
    shape: Shape  # after `reshape`, with the destination's rank
    place: Box  # of the destination; it takes the elements from the first corner of `shape` on
    axis: int = 0
    rows: HostArray | None = None  # for a vocabulary: where each index along `axis` goes, or -1
    dealt: partitions.Cuts = ()  # for "mod": the partitions over which the source's rows are dealt

    @property
    def stored_region(self) -> Box:
        """The box of the stored tensor that holds `region`."""
        return ((0, self.dealt[-1][1]), *self.region[1:]) if self.dealt else self.region

    @property
    def size(self) -> int:
        """The number of elements that it writes."""
        size = geometry.volume(self.place)
        if self.rows is None or not size:
            return size
        return size // self.place[self.axis][1] * int((self.rows >= 0).sum())

    def views(self, window: Box, strides: Shape) -> Iterator[View]:
        """Yield the views that fill `window` of the target, whose memory has these strides."""
        shared = geometry.intersect(self.place, window)
        if shared is None:
            return
        offset = geometry.offset_of(geometry.relative(shared, window), strides)
        sizes = geometry.shape_of(self.region)
        moved = tuple(sizes[axis] for axis in self.order)
        groups = groups_of(moved, self.shape)
        box, remap = geometry.relative(shared, self.place), None
        if self.rows is not None:
            start, stop = shared[self.axis]
            (kept,) = np.nonzero((self.rows >= start) & (self.rows < stop))
            if not kept.size:
                return
            bounds = int(kept[0]), int(kept[-1]) + 1
            box = (*box[: self.axis], bounds, *box[self.axis + 1 :])
            rows = self.rows[slice(*bounds)]
            (axis,) = (group.source.start for group in groups if self.axis in group.target)
            remap = Remap(self.order[axis], np.where(rows < stop, rows - start, -1))
        back = geometry.inverse(self.order)
        for view in Reshape(moved, self.shape, box, strides).undone(groups, View((), offset, ())):
            found = (view.region[axis] for axis in back)
            region = tuple((base + a, base + b) for (a, b), (base, _) in zip(found, self.region))
            steps = tuple(view.strides[axis] for axis in back)
            yield from self._stored(View(region, view.offset, steps, remap))

    def _stored(self, view: View) -> Iterator[View]:
        """Turn a view whose rows are ids into views of the stored tensor."""
        if not self.dealt:
            yield view
            return
        # A partition holds every nth id, so its share of the destination is a strided view.
        for stored_rows, ids in partitions.dealt_out(self.dealt, *view.region[0]):
            share = view._replace(region=(stored_rows, *view.region[1:]))
            if view.remap and view.remap.axis == 0:
                yield share._replace(remap=Remap(0, view.remap.rows[ids]))
            else:
                stride, *others = view.strides
                offset = view.offset + ids.start * stride
                yield share._replace(offset=offset, strides=(ids.step * stride, *others))


def moved_shape(source: Shape, rule: Rule) -> tuple[Box, tuple[int, ...], Shape]:
    """Apply `region` and `permute`. Returns the region, the order of its axes, and the shape."""
    region, shape = regions.resolve(rule.region, source)
    if 0 in shape and 0 not in source:
        raise ValueError(f"the region {rule.region} selects nothing of shape {list(source)}")
    kept = regions.kept_axes(rule.region, source)
    permute = range(len(shape)) if rule.permute is None else rule.permute
    if sorted(axis + len(shape) * (axis < 0) for axis in permute) != list(range(len(shape))):
        raise ValueError(f"permute={list(permute)} does not order the axes of {list(shape)}")
    order = [kept[axis] for axis in permute] + [a for a in range(len(region)) if a not in kept]
    return region, tuple(order), tuple(shape[axis] for axis in permute)


def reshaped(shape: Shape, rule: Rule, wanted: Shape) -> Shape:
    sizes = wanted if rule.reshape is True else rule.reshape
    if sizes is None or isinstance(sizes, bool):
        return shape
    known = math.prod(size for size in sizes if size != -1)
    result = tuple(math.prod(shape) // (known or 1) if size == -1 else size for size in sizes)
    if math.prod(result) != math.prod(shape) or sizes.count(-1) > 1 or min(result, default=0) < 0:
        raise ValueError(f"shape {list(shape)} cannot be reshaped to {list(sizes)}")
    return result


def make_route(source: Shape, rule: Rule, target: Shape) -> Route:
    """Fit a tensor of shape `source` to a destination of shape `target`, or raise MismatchError."""
    try:
        region, order, shape = moved_shape(source, rule)
        place, room = regions.resolve(rule.into, target)
        shape = reshaped(shape, rule, room)
    except ValueError as error:
        raise MismatchError(str(error)) from None
    if rule.vocab is not None and len(shape) == len(room):
        return _remapping(Route(rule, region, order, shape, place), target)
    if rule.resize and len(shape) == len(room):
        place = geometry.whole(tuple(map(min, shape, room)))
        return Route(rule, region, order, shape, place)
    if shape != room:
        # Advice about the shape that these steps have made would not apply to the stored one.
        as_stored = rule.permute is None and not rule.reshape and rule.vocab is None
        raise MismatchError(misfit(shape, room, advise=as_stored))
    return Route(rule, region, order, geometry.shape_of(place), place)


def _remapping(route: Route, target: Shape) -> Route:
    shape, axis = route.shape, route.rule.vocab.axis
    if not -len(shape) <= axis < len(shape):
        raise MismatchError(f"shape {list(shape)} has no axis {axis} for the vocabulary")
    axis %= len(shape)
    if target != (wanted := (*shape[:axis], target[axis], *shape[axis + 1 :])):
        raise MismatchError(misfit(wanted, target, advise=False))
    rows = route.rule.vocab.rows(shape[axis], target[axis])
    moved = tuple(geometry.shape_of(route.region)[index] for index in route.order)
    if 0 not in shape and not any(
        group.target == range(axis, axis + 1) and len(group.source) == 1
        for group in groups_of(moved, shape)
    ):
        raise MismatchError("reshape may not split or merge the vocabulary's axis")
    return route._replace(axis=axis, rows=rows)
