"""A checkpoint's tensors as rules would leave them, read a bounded window at a time.

`convert`, `diff` and `show` work on these, so none of them holds a large tensor whole.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cache, partial

from ..api.checkpoint import Checkpoint
from ..catalog.sources import Source
from ..core import geometry, regions
from ..core.dtypes import Array, DType, HostArray, NumpyDType, after_cast, from_numpy
from ..core.errors import CheckpointError, MismatchError
from ..core.geometry import Box, Shape
from ..devices.host import HOST
from ..engine import shortcut, targets
from ..engine.execute import execute
from ..engine.plan import Request
from .assignment import Assignment, Feed, Target
from .fusions import Fusions
from .partitions import even_cuts, row_cuts
from .route import moved_shape, reshaped
from .rules import SAME_NAME, Matcher, Rule

WINDOW_BYTES = 64 << 20


class Contents:
    """`sources` has a Source for each tensor that the rules make. Use one thread at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        rules: Sequence[Rule] = (),
        skip: Callable[[str], bool] = lambda name: False,
        cast: NumpyDType | None = None,
        verify: bool = True,
        whole: bool = True,
        *,
        partitions: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """Unless `whole` is false, a lost shard is an error even if no chosen tensor needs it.

        `partitions` says how the tensors will be cut, if they are to be saved. Other cuts would
        scramble a "mod" table, so it then needs a rule. Without it, rows stay as they are stored.
        """
        kinds = _targets_of(checkpoint, rules, skip, cast)
        wanted = {
            name: Target(shape, dtype.numpy, name, True) for name, (shape, dtype) in kinds.items()
        }
        in_stored_order = partial(_keeps_rows, wanted, partitions)
        self._assignment = Assignment(
            checkpoint, wanted, rules, True, skip, whole, in_stored_order=in_stored_order
        )
        self.report = self._assignment.report
        self.sources = {
            name: Source(name, shape, dtype, partial(self._fetch, name))
            for name, (shape, dtype) in kinds.items()
        }
        self._unverified = set(kinds if verify else ())
        self._held: tuple[str, Box, Array] | None = None

    def _fetch(self, name: str, box: Box) -> HostArray:
        if not self._held or self._held[0] != name or geometry.intersect(self._held[1], box) != box:
            self._held = None
            self._held = name, *self._read(name, box)
        _, window, array = self._held
        return (
            array
            if box == window
            else HOST.fetch(array[(*geometry.as_slices(geometry.relative(box, window)), ...)])
        )

    def _read(self, name: str, box: Box) -> tuple[Box, Array]:
        shape, dtype = self._assignment.targets[name][:2]
        window, feeds = _window(box, shape, dtype.itemsize), self._assignment.feeds.get(name, [])
        verify = name in self._unverified
        if len(feeds) == 1 and feeds[0].route.rule is SAME_NAME:
            catalog = self._assignment.checkpoint.catalog
            if feeds[0].selection.entry.dtype.numpy == dtype and (
                (array := shortcut.read(catalog, name, verify)) is not None
            ):
                self.report.bytes_read += array.nbytes
                return geometry.whole(shape), array
        if verify and window != geometry.whole(shape):
            # A checksum may cover many windows, so it is checked once, in a pass of its own.
            self._run([(feed.selection, None) for feed in feeds], verify)
            verify = False
        (array,) = HOST.allocate([(geometry.shape_of(window), dtype)])
        if name in self._assignment.fills:
            array[...] = self._assignment.fills[name][0]
        self._run([request for feed in feeds for request in feed.requests(window, array)], verify)
        self._unverified.discard(name)
        return window, array

    def _run(self, requests: Sequence[Request], verify: bool) -> None:
        plans = targets.plans(requests, verify)
        self.report.bytes_read += sum(plan.size for _, plan in plans)
        execute(plans)


def _keeps_rows(
    wanted: Mapping[str, Target],
    partitions: Mapping[str, Sequence[int]] | None,
    name: str,
    feed: Feed,
) -> bool:
    """Say whether each row of a source stays at its place in its partition."""
    if partitions is None:
        return True
    route, entry, shape = feed.route, feed.selection.entry, wanted[name].shape
    counts = partitions.get(name, ())
    if not isinstance(counts, Sized) or not len(counts) == len(shape) > 0:
        return False
    all_rows = (0, entry.shape[0])
    return (
        route.region[0] == route.place[0] == all_rows
        and route.order[0] == 0
        and (route.rows is None or route.axis != 0)
        and shape[0] == entry.shape[0]
        and counts[0] == len(cuts := row_cuts(entry))
        and cuts == even_cuts(shape[0], len(cuts))
    )


def _window(box: Box, shape: Shape, itemsize: int) -> Box:
    """Return what to read for a block: all of a small tensor, or else the blocks that follow."""
    if math.prod(shape) * itemsize <= WINDOW_BYTES:
        return geometry.whole(shape)
    times = max(1, WINDOW_BYTES // (geometry.volume(box) * itemsize))
    for axis, ((start, stop), size) in reversed(list(enumerate(zip(box, shape)))):
        if stop < size and all(b - a == 1 for a, b in box[:axis]):
            grown = start, min(size, start + (stop - start) * times)
            return (*box[:axis], grown, *box[axis + 1 :])
    return box


def _targets_of(
    checkpoint: Checkpoint,
    rules: Sequence[Rule],
    skip: Callable[[str], bool],
    cast: NumpyDType | None,
) -> dict[str, tuple[Shape, DType]]:
    """Work out the shape and dtype of each tensor that the rules make."""
    found: dict[str, tuple[Shape, DType]] = {}
    fusions = Fusions()
    matcher, shape_after = Matcher(rules), cache(_shape_after)
    for name in (name for name in checkpoint.catalog.names if not skip(name)):
        for rule, target in matcher.for_source(name):
            if rule.drop:
                continue
            entry = checkpoint.entry(name)
            try:
                shape = shape_after(entry.shape, rule)
            except ValueError as error:
                raise MismatchError(f"for '{target}', {error}", checkpoint.path, name) from None
            if rule.into is not None:
                fusions.add(target, rule, shape)
            result = after_cast(entry.dtype.numpy, cast)
            dtype = entry.dtype if result == entry.dtype.numpy else from_numpy(result)
            other, other_dtype = found.setdefault(target, (shape, dtype))
            if other_dtype is not dtype:
                cause = f"the sources of '{target}' are {other_dtype.name} and {dtype.name}"
                raise CheckpointError(cause, checkpoint.path, name)
            if other != shape:
                found[target] = tuple(map(max, shape, other)), dtype
    return {
        name: (fusions.full_shape(name, shape), dtype)
        for name, (shape, dtype) in sorted(found.items())
    }


def _shape_after(source: Shape, rule: Rule) -> Shape:
    shape = reshaped(moved_shape(source, rule)[2], rule, ())
    if rule.resize or rule.reshape is True:
        raise ValueError("resize=True and reshape=True need a destination to take the shape from")
    if rule.vocab is not None and -len(shape) <= rule.vocab.axis < len(shape):
        axis = rule.vocab.axis % len(shape)
        return (*shape[:axis], rule.vocab.new_rows, *shape[axis + 1 :])
    return regions.smallest_shape(rule.into, shape)
