"""Matches a checkpoint's tensors to named destinations, and finds every problem beforehand.

A destination that one source fills exactly needs no thought of its own, and nearly all are such.
"""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..core import lattices
from ..core.columns import Column, changes, column
from ..core.dtypes import from_numpy
from ..core.errors import CheckpointError, MismatchError, listed, printable
from . import coverage, partitions, ties
from .feeds import Destinations, Feeds, Way
from .fills import Fill, fill_of
from .matching import Matches
from .report import Report
from .routing import Routing
from .rules import Rule


class Assignment:
    """Which sources feed each destination. Making one raises unless the restore can go ahead.

    Tied destinations are represented by the first of their names. `feeds` is in their order.
    """

    def __init__(
        self,
        matches: Matches,
        destinations: Destinations,
        strict: bool,
        whole: bool = True,
        in_stored_order: Callable[[str, Way], bool] = lambda target, way: False,
    ) -> None:
        """Unless `whole` is false, a lost shard is an error even if no chosen tensor needs it.

        `in_stored_order` says where the rows of a partitioned table may stay as they are stored,
        however the graph looks them up.
        """
        self.catalog, self.destinations, self.report = matches.catalog, destinations, Report()
        self.fills: dict[int, list[Fill]] = {}
        self.keeping: set[int] = set()  # the destinations that keep some of their values
        self._uncovered: set[int] = set()  # those that their sources do not fill
        routing = Routing(matches, destinations, self.report)
        self.selection, self.ways = routing.selection, routing.ways
        self._problems = [*(self.catalog.damage if whole else ()), *routing.problems]
        self._lapses = routing.lapses  # errors only under `strict`
        self._unfilled: dict[int, CheckpointError] = {}  # the errors that say so, by destination
        self._ties: dict[int, list[int]] = {}
        for index in (
            (destinations.first != np.arange(len(destinations.names))).nonzero()[0].tolist()
        ):
            first = destinations.first.item(index)
            self._ties.setdefault(first, [first]).append(index)

        failed = {destinations.first.item(index) for index in routing.failed}
        self.feeds = self._settled(routing.feeds, failed, matches)
        self._record()
        self._lapses += routing.leftovers()
        if routing.explained:
            self._fold(routing.explained, strict)
        self._check_row_order(routing.feeds, in_stored_order)
        if problems := self._problems + (self._lapses + matches.idle() if strict else []):
            raise CheckpointError.of(problems, self.catalog.path)
        if not strict:
            self._warn_of_names(routing.hint)

    def _warn_of_names(self, hint: str) -> None:
        """`strict=False` promises to go on, but is seldom meant to excuse most of a model."""
        report = self.report
        if hint:
            cause = f"{len(report.missing):,} destinations are not restored, as {hint}"
        elif report.missing and report.unused and not report.restored:
            cause = (
                f"nothing is restored, as none of its names ({listed(report.unused, most=3)}) "
                f"is one of the destination's ({listed(report.missing, most=3)})"
            )
        else:
            return
        warnings.warn(printable(f"{self.catalog.path}: {cause}"), stacklevel=1)

    @functools.cached_property
    def written(self) -> Column:
        """Whether each destination is written. Of tied ones, only the first is."""
        written = np.zeros(len(self.destinations.names), bool)
        written[self.feeds.destination] = written[list(self.fills)] = True
        return written

    def names_of(self, index: int) -> list[str]:
        """Return every name of a destination."""
        return [self.destinations.names[alias] for alias in self._ties.get(index, [index])]

    def _settled(self, feeds: Feeds, failed: set[int], matches: Matches) -> Feeds:
        """Decide what each destination receives, and return the feeds that are to be written."""
        first, count = self.destinations.first, len(self.destinations.names)
        feeds = feeds.take(np.lexsort((feeds.destination, first[feeds.destination])))
        spelling, feeds.destination = feeds.destination, first[feeds.destination]
        edges = feeds.destination.searchsorted(np.arange(count + 1))
        is_exact = np.array(
            [way.route.size == math.prod(way.target.shape) for way in self.ways] + [False]
        )
        is_simple = (np.diff(edges) == 1) & is_exact[np.append(feeds.way, -1)[edges[:-1]]]
        self._fill_regions(matches, failed)
        if self.fills:
            is_simple[list(self.fills)] = False
        is_kept = np.ones(len(feeds), bool)
        judge = functools.cache(self._judge)
        gaps: dict[int, tuple[list[Way], list[Rule]]] = {}
        for index in (~is_simple & (first == np.arange(count))).nonzero()[0].tolist():
            own = np.arange(edges[index], edges[index + 1])
            if index in failed:
                is_kept[own] = False
                continue
            spellings = (
                np.split(own, changes(spelling[own]).nonzero()[0][1:])
                if index in self._ties
                else [own]
            )
            for other in spellings[1:]:
                kept = feeds.take(own[(own < other[0]) & is_kept[own]])
                is_kept[other] = not ties.same_values(
                    self.selection, self.ways, kept, feeds.take(other)
                )
            kept_rows = own[is_kept[own]]
            numbers = tuple(feeds.way[kept_rows].tolist())
            clash, size = judge(numbers)
            if clash:
                a, b = (self.catalog.listing[feeds.source[kept_rows[at]]] for at in clash)
                differ = " (tied weights, with different values)" if len(spellings) > 1 else ""
                name = self.destinations.names[index]
                self._problem(f"'{a}' and '{b}' go to the same place in '{name}'{differ}")
            elif self._fills_clash(index, feeds.take(kept_rows)):
                continue
            elif not numbers or size < math.prod(self.destinations.target(index).shape):
                rules = [self.ways[way].route.rule for way in feeds.way[own].tolist()]
                gaps[index] = [self.ways[way] for way in numbers], rules
        self._leave_uncovered(gaps, matches)
        return feeds.take(is_kept)

    def _fill_regions(self, matches: Matches, failed: set[int]) -> None:
        """Apply the rules that fill a region, and add to `failed` where they do not fit."""
        names = self.destinations.names
        by_name, rules = matches.region_fills(names), dict[int, list[Rule]]()
        for index, name in enumerate(names if by_name else ()):
            if name in by_name:
                rules.setdefault(self.destinations.first.item(index), []).extend(by_name[name])
        for index, own in rules.items():
            if not all(self._add_fill(index, rule) for rule in dict.fromkeys(own)):
                failed.add(index)

    def _add_fill(self, index: int, rule: Rule) -> bool:
        try:
            fill = fill_of(rule, self.destinations.names[index], self.destinations.target(index))
        except MismatchError as error:
            self._problems.append(error.detached())
            return False
        self.fills.setdefault(index, []).append(fill)
        return True

    def _fills_clash(self, index: int, feeds: Feeds) -> bool:
        """Report a filled region that something else writes too. The feeds do not clash."""
        if index not in self.fills:
            return False
        writers = [*(self.ways[way].route for way in feeds.way.tolist()), *self.fills[index]]
        if (clash := ties.clash(writers)) is None:
            return False
        first, second = clash
        other = "another fill"
        if first < len(feeds):
            other = f"'{self.catalog.listing[feeds.source[first]]}'"
        where, name = lattices.describe(writers[second].place), self.destinations.names[index]
        self._problem(f"{other} and the fill of {where} go to the same place in '{name}'")
        return True

    def _judge(self, ways: Sequence[int]) -> tuple[tuple[int, int] | None, int]:
        """Return two of a destination's feeds that clash, and how many elements they all write."""
        routes = [self.ways[way].route for way in ways]
        return ties.clash(routes), sum(route.size for route in routes)

    def _leave_uncovered(
        self, gaps: dict[int, tuple[list[Way], list[Rule]]], matches: Matches
    ) -> None:
        """Decide about the elements that feeds do not write, given those feeds and their rules."""
        self._uncovered = set(gaps)
        for index in sorted(gaps.keys() & self.fills.keys()):
            ways, _ = gaps[index]
            size = sum(way.route.size for way in ways)
            size += sum(lattices.volume(fill.place) for fill in self.fills[index])
            if size == math.prod(self.destinations.target(index).shape):
                del gaps[index]
                self.report.missing += () if ways else self.names_of(index)
        unexplained = [
            index
            for index, (_, rules) in gaps.items()
            if not any(rule.resize or rule.vocab or rule.fill is not None for rule in rules)
        ]
        meant = matches.without_source(
            [name for index in unexplained for name in self.names_of(index)]
        )
        for index in unexplained:
            gaps[index] = (
                gaps[index][0],
                [meant[name] for name in self.names_of(index) if name in meant],
            )
        for index, (ways, rules) in gaps.items():
            self._leave(index, ways, rules)

    def _leave(self, index: int, ways: list[Way], rules: list[Rule]) -> None:
        name, target = self.destinations.names[index], self.destinations.target(index)
        is_meant, has_elements = bool(rules), 0 not in target.shape
        fills = {repr(rule.fill): rule for rule in rules if rule.fill is not None}
        places = [way.route.place for way in ways]
        places += (fill.place for fill in self.fills.get(index, ()))
        if not fills:
            self.keeping.add(index)
        if has_elements and fills:
            self._set_background(index, list(fills.values()))
        elif has_elements and target.blank and target.unsaved and not ways:
            self._problem(coverage.uncomputed(name))
        elif has_elements and target.blank:
            self._problem(coverage.valueless(name, target.shape, places, is_meant))
            self._unfilled[index] = self._problems[-1]
        elif places and not is_meant:
            self._lapses.append(MismatchError(coverage.partly_filled(name, target.shape, places)))
        elif not is_meant and not target.optional:
            self._lapses.append(MismatchError(f"nothing fills '{name}'"))
            self._unfilled[index] = self._lapses[-1]
        if not ways and (fills or places or not target.optional):
            self.report.missing += self.names_of(index)
        elif not ways and target.unsaved:
            self.report.unsaved += self.names_of(index)

    def _fold(self, explained: Collection[str], strict: bool) -> None:
        """Drop the errors about destinations that one line about a prefix accounts for."""
        covered = {
            error
            for index, error in self._unfilled.items()
            if any(name in explained for name in self.names_of(index))
        }
        self._lapses = [error for error in self._lapses if error not in covered]
        if strict:  # else that line is not raised
            self._problems = [error for error in self._problems if error not in covered]

    def _set_background(self, index: int, rules: list[Rule]) -> None:
        if any(rule.fill != rules[0].fill for rule in rules[1:]):
            self._problem(f"the rules for '{self.destinations.names[index]}' give different fills")
        else:
            self._add_fill(index, rules[0])

    def _record(self) -> None:
        """Put the feeds into the report."""
        report, feeds, ways = self.report, self.feeds, self.ways
        names, listing = self.destinations.names, self.catalog.listing
        targets = [names[index] for index in feeds.destination.tolist()]
        sources = [listing[row] for row in feeds.source.tolist()]
        report.restored = dict(zip(targets, zip(sources)))
        edges = np.append(changes(feeds.destination).nonzero()[0], len(feeds))
        for at in (np.diff(edges) > 1).nonzero()[0].tolist():
            report.restored[targets[edges[at]]] = tuple(sources[edges[at] : edges[at + 1]])
        report.bytes = int(
            column(w.route.size * w.kind.dtype.numpy.itemsize for w in ways)[feeds.way].sum()
        )

        def noted(notes: list[Any]) -> dict[str, Any]:
            each = map(notes.__getitem__, feeds.way.tolist()) if any(notes) else ()
            return {name: note for name, note in zip(targets, each) if note}

        report.cast = noted(list(map(_cast_of, ways)))
        report.tokens = noted(list(map(_tokens_of, ways)))
        resized = noted([way.route.size != math.prod(way.route.shape) for way in ways])
        resized |= {
            names[index]: True for index in self._uncovered if names[index] in report.restored
        }
        for first, *others in map(self.names_of, self._ties):
            for field in (report.restored, report.cast, report.tokens, resized):
                field |= dict.fromkeys(others, field[first]) if first in field else {}
        report.resized = [name for name in names if name in resized] if resized else []

    def _check_row_order(self, feeds: Feeds, in_stored_order: Callable[[str, Way], bool]) -> None:
        at_risk = [
            way.route.rule.partition_strategy is None and len(partitions.row_cuts(way.kind)) > 1
            for way in self.ways
        ]
        risky = feeds.take(np.array(at_risk, bool)[feeds.way])
        tables = {
            self.catalog.listing[source]: self.ways[way].kind
            for source, destination, way in zip(risky.source, risky.destination, risky.way)
            if not in_stored_order(self.destinations.names[destination], self.ways[way])
        }
        self._problems += partitions.check_order(self.catalog, tables)

    def _problem(self, cause: str) -> None:
        self._problems.append(MismatchError(cause))


def _cast_of(way: Way) -> tuple[str, str] | None:
    if way.kind.dtype.numpy == way.target.dtype:
        return None
    return way.kind.dtype.name, from_numpy(way.target.dtype).name


def _tokens_of(way: Way) -> tuple[int, int] | None:
    vocab = way.route.rule.vocab
    return None if vocab is None else (vocab.matches.matched, vocab.matches.new_used)
