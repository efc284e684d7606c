"""Sends each matched tensor to its destination, and accounts for the tensors that have none."""

import functools
import itertools
from collections.abc import Collection

import numpy as np

from .. import engine
from ..catalog.training_state import is_bookkeeping, mistaken_drop, of_optimizer
from ..core import lattices
from ..core.columns import Column, changes, column, distinct
from ..core.errors import CheckpointError, MismatchError, listed, suggest
from . import coverage, partitions, prefixes, resuming
from .feeds import Destinations, Feeds, Way
from .matching import Matches
from .misfits import check_dtype
from .report import Report
from .route import make_route
from .scales import block_of

_HINTED = 20  # problems of a kind that get near names, which are slow to find


class Routing:
    """The sources' side of an assignment. `feeds` is in the order of the sources."""

    def __init__(self, matches: Matches, destinations: Destinations, report: Report) -> None:
        self._matches, self._destinations, self._report = matches, destinations, report
        self._catalog = matches.catalog
        self.problems: list[CheckpointError] = []
        self.lapses: list[CheckpointError] = []  # errors only under `strict`
        self.failed: set[int] = set()  # the destinations that the problems are about
        self.explained: Collection[str] = ()  # the destinations that a prefix keeps unfilled
        self.hint = ""  # about that prefix
        self._dropped = list(matches.skipped)
        self._strays: list[tuple[str, str]] = []  # a source, and the target that it lacks
        self._left_behind: dict[str, str] = {}  # the same, for optimizer state

        index = dict(zip(destinations.names, itertools.count()))
        destination = column(map(index.get, matches.target, itertools.repeat(-1)))
        destination[np.array([rule.drop for rule in matches.rules])[matches.rule]] = -1
        is_sent = destination >= 0
        if not is_sent.all():
            self._set_aside(is_sent)
        self._send(is_sent.nonzero()[0], destination)
        if len(scales := np.unique(matches.scale[is_sent & (matches.scale >= 0)])):
            self.problems += engine.select(self._catalog, scales).faults.values()
        if any(rule.region is not None for rule in matches.rules):
            self._account_for_rests()

    def _set_aside(self, is_sent: Column) -> None:
        matches, catalog = self._matches, self._catalog
        has_destination = set(matches.source[is_sent].tolist())
        seen = -1
        for at in (~is_sent).nonzero()[0].tolist():
            row, rule, target = (
                matches.source.item(at),
                matches.rules[matches.rule[at]],
                matches.target[at],
            )
            name, is_alone = catalog.listing[row], row not in has_destination
            if rule.drop or (is_alone and (is_bookkeeping(name) or row in matches.vocabularies)):
                if rule.drop and (cause := mistaken_drop(rule.source or "", name)):
                    self.lapses.append(MismatchError(cause, tensor=name))
                self._dropped += [row] if row != seen else []
            elif is_alone and of_optimizer(catalog, name):
                self._left_behind.setdefault(name, target)
            else:
                self._strays.append((name, target))
            seen = row

    def _send(self, sent: Column, destination: Column) -> None:
        matches, described = self._matches, self._catalog.tensors
        source, destination = matches.source[sent], destination[sent]
        columns = described.kind[source], matches.rule[sent], self._destinations.kind[destination]
        scale = matches.scale[sent]
        groups, group = distinct(*columns, np.where(scale < 0, scale, described.kind[scale]))
        self.ways: list[Way] = []
        numbers, misfits = [], {}
        route = functools.cache(make_route)  # kinds that differ only in their slices share one
        for number, (kind_number, rule_number, target_number, scale_number) in enumerate(groups):
            kind, rule = described.kinds[kind_number], matches.rules[rule_number]
            target = self._destinations.kinds[target_number]
            try:
                own = route(kind.shape, rule, target.shape)
                block = None
                if scale_number < 0:
                    check_dtype(kind.dtype, target.dtype)
                else:
                    block = block_of(kind, described.kinds[scale_number], rule.block, target.dtype)
                if rule.partition_strategy == "mod":
                    own = own._replace(dealt=partitions.mod_cuts(kind))
            except CheckpointError as error:
                misfits[number] = error.detached()
                numbers.append(-1)
            else:
                numbers.append(len(self.ways))
                self.ways.append(Way(kind, own, target, block))
        way = column(numbers)[group]
        fitting = (way >= 0).nonzero()[0]
        regions = [each.route.stored_region for each in self.ways]
        self.selection = engine.select(self._catalog, source[fitting], regions, way[fitting])
        faults = {fitting.item(at): fault for at, fault in self.selection.faults.items()}
        for at in (way < 0).nonzero()[0].tolist():
            faults[at] = described.faults.get(source.item(at)) or misfits[group[at]]
        for at in sorted(faults):
            self._fail(source.item(at), destination.item(at), faults[at].copy())
        self.feeds = Feeds(
            source[fitting],
            destination[fitting],
            way[fitting],
            scale[fitting],
            self.selection.position,
        )
        if self.selection.faults:
            self.feeds = self.feeds.take(
                np.setdiff1d(np.arange(len(fitting)), list(self.selection.faults))
            )

    def _fail(self, source: int, destination: int, error: CheckpointError) -> None:
        name = self._catalog.listing[source]
        if isinstance(error, MismatchError):
            error.cause = f"for '{self._destinations.names[destination]}', {error.cause}"
            if self._catalog.is_inferred(name):
                error.cause += "; or a shard is lost, as its shape is inferred"
        self.problems.append(error.at(self._catalog.path, name))
        self.failed.add(destination)

    def _account_for_rests(self) -> None:
        """One region is a crop, but several are a split, which should use all of the source."""
        is_cut = np.array([way.route.rule.region is not None for way in self.ways], bool)
        feeds = self.feeds.take(is_cut[self.feeds.way])
        wanted = np.bincount(self._matches.source)
        edges = [*changes(feeds.source).nonzero()[0].tolist(), len(feeds)]
        for first, stop in itertools.pairwise(edges):
            row, ways = (
                feeds.source.item(first),
                [self.ways[w] for w in feeds.way[first:stop].tolist()],
            )
            name, shape = self._catalog.listing[row], ways[0].kind.shape
            if len(ways) < wanted[row]:  # another part has failed, and is reported
                continue
            rest = coverage.gap(shape, tuple(way.route.cut.region for way in ways))
            if rest is not None and self._matches.drops_rest(row):
                self._dropped.append(row)
            elif rest is not None and len(ways) > 1:
                self._report.unused.append(name)
                cause = (
                    f"unused in part, as no rule's region takes {lattices.describe(rest)} of shape "
                    f"{list(shape)}; add rules for the rest, or a later one that drops it"
                )
                self.lapses.append(MismatchError(cause, tensor=name))

    def leftovers(self) -> list[CheckpointError]:
        """Report the sources that go nowhere, once the destinations without any are known."""
        report, listing, lapses = self._report, self._catalog.listing, list[CheckpointError]()
        report.unused += dict.fromkeys(name for name, _ in self._strays)
        free = report.missing or self._destinations.names
        unnamed = [name for name, target in self._strays if name == target]
        explained: Collection[str] = ()
        if len(unnamed) > 1 and report.missing:
            fed = [listing[row] for row in self.feeds.source.tolist()]
            if prefix := prefixes.explain(unnamed, report.missing, fed):
                lapses.append(MismatchError(prefix.message))
                explained, self.explained = prefix.sources, prefix.targets
                self.hint = prefix.message
        strays = [stray for stray in self._strays if stray[0] not in explained]
        for number, (name, target) in enumerate(strays):
            cause = "no destination has its name" if name == target else f"there is no '{target}'"
            # A name that only ends alike is another layer's, which may fit and be wrong.
            hint = suggest(target, free, 0.8) if number < _HINTED else ""
            if name == target and (variable := self._catalog.variable(name).name):
                hint = f"; it is the variable '{variable}'{hint}"
            lapses.append(MismatchError(f"unused, as {cause}{hint}", tensor=name))
        if self._left_behind:
            used = (listing[row] for row in self.feeds.source.tolist())
            places = [*self._destinations.names, *self._destinations.branches]
            lost = resuming.lost_state(self._catalog, self._left_behind, used, places)
            self._dropped += [self._catalog.names[n] for n in self._left_behind if n not in lost]
            report.unused += lost
            if lost:
                cause = (
                    f"the destination has an optimizer, but no place for its state {listed(lost)}; "
                    "make the optimizer create its state before the restore, or drop that by a rule"
                )
                lapses.append(MismatchError(cause))
        report.dropped = [listing[row] for row in sorted(self._dropped)]
        return lapses
