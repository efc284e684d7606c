"""Follows the elements of a stored tensor through reshapes, slices and transpositions."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..core import geometry
from ..core.columns import Column, column, filled
from ..core.geometry import Shape
from ..engine import Remap, View


class NotACopyError(Exception):
    """A conversion is more than the strided copies that the engine makes."""


class Run(NamedTuple):
    """`size` steps along an axis of the stored tensor, and the same along one of the result."""

    size: int
    stored_axis: int
    stored_step: int
    axis: int
    step: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.step


class Placement(NamedTuple):
    """Where some elements of a source lie in a result: a first element, and runs from there."""

    source: int
    origin: Shape  # the first element's index in the source
    at: Shape  # and in the result
    runs: tuple[Run, ...]
    scale: int | None = None  # the source that it is multiplied by
    block: Shape | None = None

    @classmethod
    def whole(cls, source: int, shape: Shape) -> "Placement":
        runs = tuple(Run(size, axis, 1, axis, 1) for axis, size in enumerate(shape) if size > 1)
        return cls(source, (0,) * len(shape), (0,) * len(shape), runs)

    def shifted(self, axis: int, distance: int) -> "Placement":
        return self._replace(at=_added(self.at, axis, distance))

    def stacked(self, axis: int, index: int) -> "Placement":
        """Lie at `index` of a new axis."""
        runs = tuple(run._replace(axis=run.axis + (run.axis >= axis)) for run in self.runs)
        return self._replace(at=(*self.at[:axis], index, *self.at[axis:]), runs=runs)

    def permuted(self, order: Sequence[int]) -> "Placement":
        runs = tuple(run._replace(axis=order.index(run.axis)) for run in self.runs)
        return self._replace(at=tuple(self.at[axis] for axis in order), runs=runs)

    def sliced(self, axis: int, start: int, stop: int) -> "Placement | None":
        along = sorted((run for run in self.runs if run.axis == axis), key=lambda run: run.step)
        low = self.at[axis]
        high = low + sum(run.reach for run in along)
        if high < start or low >= stop:
            return None
        if start <= low and high < stop:
            return self.shifted(axis, -start)
        # Each step of the outermost run has to be kept whole, or dropped whole.
        outer = along[-1]
        inner_reach = high - low - outer.reach
        firsts = low + outer.step * np.arange(outer.size)
        kept = ((firsts >= start) & (firsts + inner_reach < stop)).nonzero()[0]
        if len(kept) != ((firsts + inner_reach >= start) & (firsts < stop)).sum():
            raise NotACopyError("it cuts across axes that were joined")
        if not len(kept):
            return None
        skipped, shorter = int(kept[0]), outer._replace(size=len(kept))
        runs = [shorter if run is outer else run for run in self.runs]
        return self._replace(
            origin=_added(self.origin, outer.stored_axis, skipped * outer.stored_step),
            at=_added(self.at, axis, skipped * outer.step - start),
            runs=tuple(run for run in runs if run.size > 1),
        )

    def reshaped(self, old: Shape, new: Shape) -> "Placement":
        before, after = geometry.row_major(old, 1), geometry.row_major(new, 1)
        first = _dot(self.at, before)
        at = tuple(first // stride % size for stride, size in zip(after, new))
        runs = [
            part for run in self.runs for part in _spread(run, run.step * before[run.axis], new)
        ]
        last = list(at)
        for run in runs:
            last[run.axis] += run.reach
        if any(index >= size for index, size in zip(last, new)):
            raise NotACopyError("it reshapes across the edges of its parts")
        return self._replace(at=at, runs=tuple(runs))

    def view(self, strides: Shape) -> View:
        """Say the same to the engine, for a result with these strides."""
        view = _view(self.origin, self.runs, strides)
        if view.remap and self.block:
            raise NotACopyError("it reorders the rows that it dequantises")
        return view._replace(offset=_dot(self.at, strides), block=self.block)


@lru_cache(maxsize=64)  # experts differ only in where they lie
def _view(origin: Shape, all_runs: tuple[Run, ...], strides: Shape) -> View:
    region, steps, remap = [], [], None
    for axis, start in enumerate(origin):
        runs = [run for run in all_runs if run.stored_axis == axis]
        runs.sort(key=lambda run: run.stored_step)
        length = 1 + sum((run.size - 1) * run.stored_step for run in runs)
        jumps = [run.step * strides[run.axis] for run in runs]
        step = math.gcd(*jumps)
        is_dense = length == math.prod(run.size for run in runs)
        if not is_dense or jumps != [step * run.stored_step for run in runs]:
            if remap:
                raise NotACopyError("it reorders the indices of several axes")
            remap = Remap(axis, _rows(runs, [jump // step for jump in jumps], length))
        region.append((start, start + length))
        steps.append(step)
    return View(tuple(region), 0, tuple(steps), remap)


def _added(index: Shape, axis: int, distance: int) -> Shape:
    return (*index[:axis], index[axis] + distance, *index[axis + 1 :])


def _dot(index: Shape, strides: Shape) -> int:
    return sum(each * stride for each, stride in zip(index, strides))


def _spread(run: Run, jump: int, shape: Shape) -> Iterator[Run]:
    """Cut a run, whose steps are `jump` elements apart, into runs along the axes of `shape`."""
    size, stored_step = run.size, run.stored_step
    for axis in reversed(range(len(shape))):
        if size == 1:
            return
        length = shape[axis]
        if jump % length == 0:
            jump //= length
            continue
        if (size - 1) * jump < length:
            yield Run(size, run.stored_axis, stored_step, axis, jump)
            return
        if length % jump or size % (fits := length // jump):
            break
        yield Run(fits, run.stored_axis, stored_step, axis, jump)
        size, stored_step, jump = size // fits, stored_step * fits, 1
    if size > 1:
        raise NotACopyError("it reshapes across the edges of its axes")


def _rows(runs: Sequence[Run], jumps: Sequence[int], length: int) -> Column:
    indices = np.indices([run.size for run in runs]).reshape(len(runs), -1)
    rows = filled(length, -1)
    rows[column(run.stored_step for run in runs) @ indices] = column(jumps) @ indices
    return rows
