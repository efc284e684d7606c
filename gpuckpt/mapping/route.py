"""The way from one stored tensor to one destination, as a rule describes it.

A route runs backwards: it turns a window of the destination into views whose axes are the
source's. Filling those views is an ordinary request, so no rule needs a temporary.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import devices
from ..core import geometry, regions
from ..core.dtypes import Array, HostArray
from ..core.errors import MismatchError
from ..core.geometry import Box, Shape
from ..engine.plan import Remapped
from . import partitions
from .misfits import misfit
from .rules import Rule


class Route(NamedTuple):
    """It depends on shapes alone, so a model's layers share their routes."""

    rule: Rule
    region: Box  # of the source, with its rows in the order of their ids
    order: tuple[int, ...]  # the region's axes after `permute`, those of a single index last
    shape: Shape  # after `reshape`, with the destination's rank
    place: Box  # of the destination; it takes the elements from the first corner of `shape` on
    back: tuple[int, ...] | None = None  # undoes `order`, if a transpose is all that it takes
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

    def views(self, window: Box, out: Array) -> Iterator[tuple[Box, Array]]:
        """Yield (box of the source, view of `out`), where `out` holds `window` of the target."""
        if self.back is not None and window == self.place:
            yield from self._stored(self.region, out.transpose(self.back) if self.back[1:] else out)
            return
        shared = geometry.intersect(self.place, window)
        if shared is None:
            return
        if shared != window:
            out = out[geometry.as_slices(geometry.relative(shared, window))]
        box, rows = geometry.relative(shared, self.place), None
        if self.rows is not None:
            start, stop = shared[self.axis]
            (kept,) = np.nonzero((self.rows >= start) & (self.rows < stop))
            if not kept.size:
                return
            bounds = int(kept[0]), int(kept[-1]) + 1
            box = (*box[: self.axis], bounds, *box[self.axis + 1 :])
            rows = self.rows[slice(*bounds)]
            rows = np.where(rows < stop, rows - start, -1)
        sizes = geometry.shape_of(self.region)
        moved = tuple(sizes[axis] for axis in self.order)
        groups = _groups(moved, self.shape)
        back = geometry.inverse(self.order)
        remap = None
        if rows is not None:
            (first,) = (ours.start for ours, theirs in groups if self.axis in theirs)
            remap = _Remap(self.order[first], rows)
        for found, view in _unreshape(groups, moved, self.shape, box, out, ()):
            source = tuple(
                (a + found[i][0], a + found[i][1]) for i, (a, _) in zip(back, self.region)
            )
            yield from self._stored(source, view.transpose(back) if back else view, remap)

    def _stored(
        self, box: Box, view: Array, remap: "_Remap | None" = None
    ) -> Iterator[tuple[Box, Array]]:
        """Turn a box of the source, whose rows are ids, into boxes of the stored tensor."""
        if not self.dealt:
            yield box, remap.over(view) if remap else view
            return
        # A partition holds every nth id, so its share of the destination is a strided view.
        for stored_rows, ids in partitions.dealt_out(self.dealt, *box[0]):
            if remap and remap.axis == 0:
                share = _Remap(0, remap.rows[ids].copy()).over(view)
            else:
                share = remap.over(view[ids]) if remap else view[ids]
            yield (stored_rows, *box[1:]), share


class _Remap:
    """A vocabulary's rows along an axis of the source. Views share one copy on the device."""

    def __init__(self, axis: int, rows: HostArray) -> None:
        self.axis, self.rows = axis, rows
        self._uploaded: Array | None = None

    def over(self, view: Array) -> Remapped:
        if self._uploaded is None:
            self._uploaded = devices.owner(view).upload(self.rows)
        return Remapped(view, self.axis, self._uploaded)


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
    shape, sizes = geometry.shape_of(place), geometry.shape_of(region)
    is_transpose = 0 not in shape and shape == tuple(sizes[axis] for axis in order)
    return Route(
        rule, region, order, shape, place, geometry.inverse(order) if is_transpose else None
    )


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
        theirs == range(axis, axis + 1) and len(ours) == 1 for ours, theirs in _groups(moved, shape)
    ):
        raise MismatchError("reshape may not split or merge the vocabulary's axis")
    return route._replace(axis=axis, rows=rows)


def _groups(ours: Shape, theirs: Shape) -> list[tuple[range, range]]:
    """Pair the shortest runs of axes that hold the same elements before and after a reshape."""
    groups, i, j = [], 0, 0
    while i < len(ours) or j < len(theirs):
        a, b = ours[i : i + 1], theirs[j : j + 1]
        stop_i, stop_j = i + (a == b or b != (1,)), j + (a == b or a != (1,))
        while (left := math.prod(ours[i:stop_i])) != (right := math.prod(theirs[j:stop_j])):
            stop_i, stop_j = stop_i + (left < right), stop_j + (left > right)
        groups.append((range(i, stop_i), range(j, stop_j)))
        i, j = stop_i, stop_j
    return groups


def _unreshape(
    groups: list[tuple[range, range]], ours: Shape, theirs: Shape, box: Box, view: Array, done: Box
) -> Iterator[tuple[Box, Array]]:
    """Undo a reshape from `ours` to `theirs` on `box` of the result, which `view` holds.

    The leading axes of `view` are already undone, and hold `done`. Only slicing, and reshapes
    that need no copy, are applied to it.
    """
    if not groups:
        yield done, view
        return
    (source_axes, axes), rest = groups[0], groups[1:]
    part, sizes = box[axes.start : axes.stop], theirs[axes.start : axes.stop]
    if len(source_axes) == len(axes) == 1:
        yield from _unreshape(rest, ours, theirs, box, view, done + part)
        return
    lead, inner = len(done), ours[source_axes.start : source_axes.stop]
    before, after = view.shape[:lead], view.shape[lead + len(axes) :]
    lengths, strides = geometry.shape_of(part), view.strides[lead : lead + len(axes)]
    # The axes from `first` on form runs that are even in the view and unbroken in the source.
    first, length, stride = len(axes), 1, 0
    while first and length == math.prod(sizes[first:]):
        if length > 1 and lengths[first - 1] > 1 and strides[first - 1] != stride * length:
            break
        first -= 1
        length, stride = length * lengths[first], stride if length > 1 else strides[first]
    steps, whole = geometry.row_major(sizes, 1), (slice(None),) * lead
    for index in itertools.product(*map(range, lengths[:first])):
        run = view[(*whole, *index, ...)].reshape((*before, length, *after))
        start = geometry.offset_of(part, steps) + sum(i * step for i, step in zip(index, steps))
        used = 0
        for found in geometry.boxes_between(inner, start, start + length):
            count = geometry.volume(found)
            piece = run[(*whole, slice(used, used + count))]
            piece = piece.reshape((*before, *geometry.shape_of(found), *after))
            yield from _unreshape(rest, ours, theirs, box, piece, done + found)
            used += count
