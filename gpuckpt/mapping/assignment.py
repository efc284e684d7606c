"""Matches a checkpoint's tensors to named destinations, and finds every problem beforehand."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..api.checkpoint import Checkpoint
from ..catalog import Piece
from ..core import geometry
from ..core.dtypes import Array, HostArray, NumpyDType, from_numpy
from ..core.errors import CheckpointError, MismatchError, listed, suggest
from ..core.geometry import Box, Shape
from ..engine import targets
from ..engine.execute import execute
from ..engine.plan import Request, Selection, select
from . import coverage, partitions, resuming
from .report import Report
from .route import Route, make_route
from .rules import Matcher, Rule
from .training_state import is_bookkeeping, mistaken_drop

_COMPARED = 32 << 20  # bytes of each of two tied sources that are held at a time
_HINTED = 20  # problems of a kind that get near names, which are slow to find


class Target(NamedTuple):
    """A destination, as far as it is known before it has memory."""

    shape: Shape
    dtype: NumpyDType
    identity: Hashable  # equal for tied weights
    blank: bool = False  # it has no values to keep
    optional: bool = False  # it needs no source, even when strict
    unsaved: bool = False  # checkpoints omit it, as its module computes it


class Feed(NamedTuple):
    """A route, and the checked pieces of its region."""

    route: Route
    selection: Selection

    def requests(self, window: Box, out: Array) -> Iterator[Request]:
        entry, region, pieces = self.selection
        for box, view in self.route.views(window, out):
            if box == region:
                yield self.selection, view
            else:
                near = [p for p in pieces if geometry.intersect(p.box, box) is not None]
                yield Selection(entry, box, near), view


class Assignment:
    """Which sources feed each target. Making one raises unless the whole restore can go ahead.

    Tied targets are represented by the first of their names.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        wanted: Mapping[str, Target],
        rules: Sequence[Rule],
        strict: bool,
        skip: Callable[[str], bool],
        whole: bool = True,
        *,
        branches: Iterable[str] = (),
        in_stored_order: Callable[[str, Feed], bool] = lambda target, feed: False,
    ) -> None:
        """`branches` names the destination's empty subtrees. `in_stored_order` says where the
        rows of a partitioned table may stay as they are stored, however the graph looks them up.
        """
        self.checkpoint, self.targets = checkpoint, wanted
        self.feeds: dict[str, list[Feed]] = {}
        self.fills: dict[str, HostArray] = {}
        self.report = Report()
        self._problems: list[CheckpointError] = list(checkpoint.catalog.damage) if whole else []
        self._lapses: list[CheckpointError] = []  # errors only under `strict`
        self._matcher = Matcher(rules)
        self._route = functools.cache(make_route)
        self._failed: set[str] = set()
        self._left_behind: dict[str, str] = {}  # optimizer state, and the target that it lacks

        names = list(checkpoint.catalog.names)
        by_name: dict[str, list[Feed]] = {}
        strays = [stray for name in names for stray in self._send(name, by_name, skip)]
        self.tied: dict[Hashable, list[str]] = {}
        for name, target in wanted.items():
            self.tied.setdefault(target.identity, []).append(name)
        for group in self.tied.values():
            if self._failed.isdisjoint(group):
                self._settle(group, by_name)
        self._explain(strays)
        self._problems += partitions.check_order(
            checkpoint.catalog,
            (
                feed.selection.entry
                for target, feeds in by_name.items()
                for feed in feeds
                if feed.route.rule.partition_strategy is None
                and feed.selection.entry.boxes[1:]
                and not in_stored_order(target, feed)
            ),
        )
        if self._left_behind:
            self._check_optimizers(by_name, branches)
        self.written = dict.fromkeys([*self.feeds, *self.fills])
        if problems := self._problems + (
            self._lapses + self._matcher.idle(names, checkpoint.suggest) if strict else []
        ):
            raise CheckpointError.of(problems, checkpoint.path)

    def _send(
        self, name: str, by_name: dict[str, list[Feed]], skip: Callable[[str], bool]
    ) -> Iterator[tuple[str, str]]:
        """Route one source. Yields (source, target) where it has no such target and needs one."""
        catalog = self.checkpoint.catalog
        if skip(name):
            self.report.dropped.append(name)
            return
        matches = self._matcher.for_source(name)
        first = matches[0][0]
        if first.drop:
            if cause := mistaken_drop(first.source or "", name):
                self._lapses.append(MismatchError(cause, tensor=name))
            self.report.dropped.append(name)
            return
        if self.targets.keys().isdisjoint([target for _, target in matches]):
            if is_bookkeeping(name):
                self.report.dropped.append(name)
                return
            if self.checkpoint.is_optimizer_state(name):
                self._left_behind[name] = matches[0][1]
                return
        taken: list[Box] = []
        located: dict[Box, Piece] = {}
        for rule, target in matches:
            if target not in self.targets:
                yield name, target
                continue
            try:
                entry = self.checkpoint.entry(name)
                route = self._route(entry.shape, rule, self.targets[target].shape)
                targets.check_dtype(entry, self.targets[target].dtype)
                if rule.partition_strategy == "mod":
                    route = route._replace(dealt=partitions.mod_cuts(entry))
                selection = select(catalog, entry, route.stored_region)
            except CheckpointError as error:
                if isinstance(error, MismatchError):
                    error.cause = f"for '{target}', {error.cause}"
                    if catalog.is_inferred(name):
                        error.cause += "; or a shard is lost, as its shape is inferred"
                self._problems.append(error.at(self.checkpoint.path, name).detached())
                self._failed.add(target)
                continue
            if matches[1:]:  # routes share their pieces, so that the plan reads each once
                selection.pieces[:] = [located.setdefault(p.box, p) for p in selection.pieces]
            by_name.setdefault(target, []).append(Feed(route, selection))
            taken.append(route.region)
        if first.region is not None and len(taken) == len(matches):
            self._account_for_rest(name, entry.shape, taken)

    def _account_for_rest(self, name: str, shape: Shape, taken: list[Box]) -> None:
        """One region is a crop, but several are a split, which should use all of the source."""
        rest = coverage.gap(geometry.whole(shape), tuple(taken))
        if rest is None:
            return
        if self._matcher.drops_rest(name):
            self.report.dropped.append(name)
        elif taken[1:]:
            self.report.unused.append(name)
            cause = (
                f"unused in part, as no rule's region takes {geometry.describe(rest)} of shape "
                f"{list(shape)}; add rules for the rest, or a later one that drops it"
            )
            self._lapses.append(MismatchError(cause, tensor=name))

    def _check_optimizers(self, by_name: Mapping[str, list[Feed]], branches: Iterable[str]) -> None:
        used = (feed.selection.entry.name for feeds in by_name.values() for feed in feeds)
        places = [*self.targets, *branches]
        lost = resuming.lost_state(self.checkpoint, self._left_behind, used, places)
        self.report.dropped += [name for name in self._left_behind if name not in lost]
        self.report.dropped.sort()
        self.report.unused += lost
        if lost:
            cause = (
                f"the destination has an optimizer, but no place for its state {listed(lost)}; "
                "make the optimizer create its state before the restore, or drop that by a rule"
            )
            self._lapses.append(MismatchError(cause))

    def _settle(self, group: list[str], by_name: Mapping[str, list[Feed]]) -> None:
        """Decide what one destination, known under the names in `group`, receives."""
        name, target = group[0], self.targets[group[0]]
        spellings = [by_name[alias] for alias in group if alias in by_name]
        feeds = spellings[0] if spellings else []
        for other in spellings[1:]:
            if not self._same_values(target, feeds, other):
                feeds = feeds + other
        if feeds[1:] and (clash := _clash(feeds)):
            differ = " (tied weights, with different values)" if len(spellings) > 1 else ""
            self._problem(f"{clash} go to the same place in '{name}'{differ}")
            return
        if feeds and self._record(group, feeds):
            return
        rules = [feed.route.rule for each in spellings for feed in each]
        self._leave_uncovered(group, feeds, rules)

    def _leave_uncovered(self, group: list[str], feeds: list[Feed], rules: list[Rule]) -> None:
        """Decide about the elements of a destination that its feeds, if any, do not write."""
        name, target = group[0], self.targets[group[0]]
        if not any(rule.resize or rule.vocab or rule.fill is not None for rule in rules):
            rules = [rule for rule in map(self._matcher.for_target, group) if rule]
        is_meant = bool(rules)
        uncovered = 0 not in target.shape
        fills = {repr(rule.fill): rule.fill for rule in rules if rule.fill is not None}
        places = [feed.route.place for feed in feeds]
        if uncovered and fills:
            self._set_fill(name, list(fills.values()))
        elif uncovered and target.blank and target.unsaved and not feeds:
            self._problem(coverage.uncomputed(name))
        elif uncovered and target.blank:
            self._problem(coverage.valueless(name, target.shape, places, is_meant))
        elif feeds and not is_meant:
            self._lapses.append(MismatchError(coverage.partly_filled(name, target.shape, places)))
        elif not is_meant and not target.optional:
            self._lapses.append(MismatchError(f"nothing fills '{name}'"))
        if not feeds and (fills or not target.optional):
            self.report.missing += group
        elif not feeds and target.unsaved:
            self.report.unsaved += group

    def _record(self, group: list[str], feeds: list[Feed]) -> bool:
        """Accept a destination's feeds, and say whether they cover all of it."""
        target, report = self.targets[group[0]], self.report
        self.feeds[group[0]] = feeds
        left, cropped, sources = math.prod(target.shape), False, []
        for route, (entry, _, _) in feeds:
            size, stored = route.size, entry.dtype
            left, cropped = left - size, cropped or size != math.prod(route.shape)
            sources.append(entry.name)
            report.bytes += size * stored.numpy.itemsize
            if vocab := route.rule.vocab:
                report.tokens |= dict.fromkeys(
                    group, (vocab.matches.matched, vocab.matches.new_used)
                )
            if stored.numpy != target.dtype:
                report.cast |= dict.fromkeys(group, (stored.name, from_numpy(target.dtype).name))
        report.restored |= dict.fromkeys(group, tuple(sources))
        if left or cropped:
            report.resized += group
        return not left

    def _set_fill(self, name: str, fills: list[complex]) -> None:
        dtype = self.targets[name].dtype
        if any(fill != fills[0] for fill in fills[1:]):
            self._problem(f"the rules for '{name}' give different fills")
        elif (value := targets.scalar(fills[0], dtype)) is None:
            self._problem(f"fill={fills[0]} is not a value of '{name}', which is {dtype}")
        else:
            self.fills[name] = value

    def _same_values(self, target: Target, first: list[Feed], second: list[Feed]) -> bool:
        """Say whether two spellings of tied weights would write the same bits."""
        places = [sorted((f.route.place, f.route.size) for f in each) for each in (first, second)]
        if places[0] != places[1] or _clash(second):
            return False
        whole = geometry.whole(target.shape)
        for window in geometry.blocks(whole, target.dtype.itemsize, _COMPARED):
            a, b = (np.zeros(geometry.shape_of(window), target.dtype) for _ in range(2))
            pairs = [(feed, a) for feed in first] + [(feed, b) for feed in second]
            requests = [request for feed, out in pairs for request in feed.requests(window, out)]
            # The spelling that is restored is verified then, and the other has to equal it.
            execute(targets.plans(requests, verify=False))
            bits = object if target.dtype.hasobject else np.uint8
            if not np.array_equal(a.reshape(-1).view(bits), b.reshape(-1).view(bits)):
                # If damage is why they differ, that is the error to give.
                execute(targets.plans([(f.selection, None) for f in first + second], verify=True))
                return False
        return True

    def _explain(self, strays: list[tuple[str, str]]) -> None:
        self.report.unused += dict.fromkeys(name for name, _ in strays)
        free = self.report.missing or list(self.targets)
        for number, (name, target) in enumerate(strays):
            cause = "no destination has its name" if name == target else f"there is no '{target}'"
            hint = suggest(target, free) if number < _HINTED else ""
            self._lapses.append(MismatchError(f"unused, as {cause}{hint}", tensor=name))

    def _problem(self, cause: str) -> None:
        self._problems.append(MismatchError(cause))


def _clash(feeds: Sequence[Feed]) -> str:
    """Name two sources that write the same element, if there are any."""
    for (a, first), (b, second) in itertools.combinations(feeds, 2):
        if (shared := geometry.intersect(a.place, b.place)) is None:
            continue
        taken = [(route.axis, route.rows) for route in (a, b) if route.rows is not None]
        common: dict[int, HostArray] = {}
        for axis, rows in taken:
            common[axis] = np.intersect1d(rows, common.get(axis, np.arange(*shared[axis])))
        if all(rows.size for rows in common.values()):
            return f"'{first.entry.name}' and '{second.entry.name}'"
    return ""
