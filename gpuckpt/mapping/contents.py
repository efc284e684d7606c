"""A checkpoint's tensors as rules would leave them, read a bounded batch at a time.

`convert`, `diff` and `show` work on these, so none of them holds a large tensor whole.
"""

from collections.abc import Mapping, Sequence, Sized
from functools import partial

import numpy as np

from .. import engine
from ..catalog.sources import Source
from ..core import geometry
from ..core.columns import Column, column, numbered
from ..core.dtypes import Array, HostArray, NumpyDType
from ..core.geometry import Box, Shape
from ..devices import HOST
from ..engine import Layout, Targets
from .assignment import Assignment
from .feeds import Destinations, Target, Way, Windows, requests_of
from .fills import fill_windows
from .matching import Matches
from .outcomes import outcomes_of
from .partitions import even_cuts, row_cuts


class Contents:
    """`sources` has a Source for each tensor that the rules make. Use one thread at a time."""

    def __init__(
        self,
        matches: Matches,
        cast: NumpyDType | None = None,
        verify: bool = True,
        whole: bool = True,
        *,
        partitions: Mapping[str, Sequence[int]] | None = None,
        allow_overflow: bool = False,
    ) -> None:
        """Unless `whole` is false, a lost shard is an error even if no chosen tensor needs it.

        `partitions` says how the tensors will be cut, if they are to be saved. Other cuts would
        scramble a "mod" table, so it then needs a rule. Without it, rows stay as they are stored.
        """
        outcomes = outcomes_of(matches, cast)
        names = sorted(outcomes)
        kinds, kind = numbered(map(outcomes.__getitem__, names))
        self._targets = [Target(shape, dtype.numpy, blank=True) for shape, dtype in kinds]
        destinations = Destinations(names, self._targets, kind, np.arange(len(names)))
        in_stored_order = partial(_keeps_rows, partitions)
        self._assignment = Assignment(matches, destinations, True, whole, in_stored_order)
        self.matches, self.report = matches, self._assignment.report
        self.sources = {
            name: Source(name, *outcomes[name], partial(self._fetch, index))
            for index, name in enumerate(names)
        }
        self._index = dict(zip(names, range(len(names))))
        self._kind, self._allow_overflow = kind, allow_overflow
        self._layouts = [Layout.dense(HOST, each.shape, each.dtype) for each in self._targets]
        self._sizes = column(layout.nbytes for layout in self._layouts)[kind]
        # An extent is hashed whole when it is first touched, however many batches take from it.
        self._unverified = np.full(len(self._assignment.selection.overlapped), verify)
        self._held: dict[int, Array] = {}
        self._held_box: Box | None = None  # if one window of a large tensor is held
        self.expect(names)

    def expect(self, names: Sequence[str]) -> None:
        """Say in which order tensors will be fetched, so that they can be read in batches."""
        self._upcoming = [self._index[name] for name in names if name in self._index]
        self._ends = self._sizes[self._upcoming].cumsum()
        self._cursor = 0

    def _fetch(self, index: int, box: Box) -> HostArray:
        window = self._held_box
        if index not in self._held or (window and geometry.intersect(window, box) != box):
            self._read(index, box)
        array, window = self._held[index], self._held_box
        if geometry.shape_of(box) == array.shape:
            return array  # type: ignore[no-any-return]
        part = geometry.relative(box, window) if window else box
        return HOST.fetch(array[(*geometry.as_slices(part), ...)])

    def _read(self, index: int, box: Box) -> None:
        self._held, self._held_box = {}, None
        if self._sizes[index] <= HOST.limits.window:
            batch = self._batch_from(index)
            kinds, kind = numbered(self._kind[batch].tolist())
            layouts = [self._layouts[number] for number in kinds]
            boxes = [geometry.whole(layout.shape) for layout in layouts]
        else:
            target, batch, kind = self._targets[self._kind[index]], column([index]), column([0])
            self._held_box = _window(box, target.shape, target.dtype.itemsize)
            boxes = [self._held_box]
            layouts = [Layout.dense(HOST, geometry.shape_of(self._held_box), target.dtype)]
        assignment, targets = self._assignment, Targets(layouts, kind)
        targets.allocate(targets.blocks)
        held = dict(zip(batch.tolist(), targets.results()))
        windows = Windows(batch, kind, np.full_like(batch, engine.NEW), boxes, layouts)
        fill_windows(assignment.fills, windows, targets)
        requests = requests_of(assignment.feeds, assignment.ways, windows)
        plan = engine.execute(
            assignment.selection, requests, targets, self._unverified, None, self._allow_overflow
        )
        self._unverified[plan.draft.numbers] = False
        self.report.bytes_read += plan.size
        self._held = held

    def _batch_from(self, index: int) -> Column:
        """Return a tensor and those that are expected after it, as far as they fit a window."""
        try:
            first = self._cursor = self._upcoming.index(index, self._cursor)
        except ValueError:
            return column([index])
        limit = self._ends[first] - self._sizes[index] + HOST.limits.window
        return column(
            dict.fromkeys(self._upcoming[first : self._ends.searchsorted(limit, "right")])
        )


def _keeps_rows(partitions: Mapping[str, Sequence[int]] | None, name: str, way: Way) -> bool:
    """Say whether each row of a source stays at its place in its partition."""
    if partitions is None:
        return True
    route, kind, shape = way.route, way.kind, way.target.shape
    counts = partitions.get(name, ())
    if not isinstance(counts, Sized) or not len(counts) == len(shape) > 0:
        return False
    return (
        route.cut.region[0] == route.place[0] == range(kind.shape[0])
        and (route.cut.order[0], route.cut.split[0]) == (0, kind.shape[0])
        and (route.rows is None or route.axis != 0)
        and shape[0] == kind.shape[0]
        and counts[0] == len(cuts := row_cuts(kind))
        and cuts == even_cuts(shape[0], len(cuts))
    )


def _window(box: Box, shape: Shape, itemsize: int) -> Box:
    """Return what to read for a block of a large tensor: it, and the blocks that follow."""
    times = max(1, HOST.limits.window // (geometry.volume(box) * itemsize))
    for axis, ((start, stop), size) in reversed(list(enumerate(zip(box, shape)))):
        if stop < size and all(b - a == 1 for a, b in box[:axis]):
            grown = start, min(size, start + (stop - start) * times)
            return (*box[:axis], grown, *box[axis + 1 :])
    return box
