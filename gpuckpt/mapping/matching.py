"""Applies rules to a checkpoint's names. This is the only place where they are matched."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from ..catalog import Catalog
from ..core.columns import Column, column, filled, numbered
from ..core.errors import CheckpointError, MismatchError, listed, suggest
from ..engine import NO_SCALE
from . import stored_tokens
from .name_index import NameIndex
from .rules import Rule
from .templates import Template, has_groups, spare_axis

SAME_NAME = Rule(".*")  # for the names that no rule matches
_FEW_RULES = 8  # with more, sorting the names costs less than trying each rule on all
_HINTED = 20  # rules that get a hint, which takes a pass over the names


class _Search:
    def __init__(self, names: Sequence[str], rules: int) -> None:
        self._names, self._index = names, NameIndex(names) if rules > _FEW_RULES else None

    def matches(
        self, rule: Rule, is_open: Callable[[int], object]
    ) -> tuple[list[int], list[re.Match[str]]]:
        pattern, names = rule.pattern, self._names
        near = self._index.candidates(pattern) if self._index else range(len(names))
        rows = list(filter(is_open, near))
        found = list(map(pattern.fullmatch, map(names.__getitem__, rows)))
        return list(itertools.compress(rows, found)), list(filter(None, found))


class Matches:
    """A row for each stored tensor and rule that applies to it, in the order of both.

    `source` and `scale` hold rows of the catalog, `rule` indices in `rules`, and `target` names.
    """

    def __init__(
        self, catalog: Catalog, rules: Sequence[Rule], skip: Callable[[str], bool] | None = None
    ) -> None:
        self.catalog, self.rules = catalog, [SAME_NAME]
        names = catalog.listing
        self.skipped = [row for row, name in enumerate(names) if skip(name)] if skip else []
        self._idle = dict.fromkeys(rules)
        self.sourceless = [rule for rule in rules if not rule.has_source]
        self.vocabularies: set[int] = set()  # the rows of the tensors that rules take tokens from
        self._rest_dropped: dict[int, Rule] = {}
        is_free, is_open = bytearray(b"\1") * len(names), bytearray(b"\1") * len(names)
        for row in self.skipped:
            is_free[row] = is_open[row] = False
        self.target: list[str] = []
        self._sources: list[int] = []
        self._numbers: list[int] = []
        self._scales: dict[int, str] = {}  # by match
        by_name, by_variable = _Search(names, len(rules)), None
        for rule in filter(attrgetter("has_source"), rules):
            search = by_name
            if rule.variable is not None:
                search = by_variable = by_variable or _Search(self._variables, len(rules))
            # A name that region rules have cut stays open to more of them, and to one that drops.
            takes_cut = rule.region is not None or rule.drop
            rows, found = search.matches(rule, (is_open if takes_cut else is_free).__getitem__)
            if rule.drop:
                for row in rows:
                    if not is_free[row]:
                        self._rest_dropped.setdefault(row, rule)
                rows = [row for row in rows if is_free[row]]
            elif rule.variable is not None:
                self._check_unshared(rule, rows)
            if not rows:
                continue
            self._idle.pop(rule, None)
            if rule.vocab is not None and rule.vocab.is_stored:
                # Beside rows that have moved, their old tokens would be wrong.
                for row in stored_tokens.rows_of(catalog, rule.vocab.old):
                    self.skipped += [row] if is_free[row] else []
                    is_free[row] = is_open[row] = False
                rule, rows, found = self._with_tokens(rule, rows, found)
            for row in rows:
                is_free[row], is_open[row] = False, rule.region is not None
            self._add(rule, rows, found)
        rest = np.frombuffer(is_free, bool).nonzero()[0]
        self.source = np.concatenate([column(self._sources), rest])
        self.rule = np.concatenate([column(self._numbers), filled(len(rest))])
        self.target += itertools.compress(names, is_free)
        self.scale = filled(len(self.source), NO_SCALE)
        if self._sources:
            order = self.source.argsort(kind="stable")
            if self._scales:  # a scale that is used goes nowhere itself
                order = order[~np.isin(self.source[order], self._find_scales())]
            self.source, self.rule, self.scale = (
                self.source[order],
                self.rule[order],
                self.scale[order],
            )
            self.target = [self.target[at] for at in order.tolist()]

    @cached_property
    def _variables(self) -> list[str]:
        """Each row's variable. Only an object graph gives it another name than the stored one."""
        return [self.catalog.variable(name).name or name for name in self.catalog.listing]

    def _check_unshared(self, rule: Rule, rows: list[int]) -> None:
        holders: dict[str, list[str]] = {}
        for row in rows:
            holders.setdefault(self._variables[row], []).append(self.catalog.listing[row])
        shared = [name for name, stored in holders.items() if len(stored) > 1]
        if shared:
            name, more = shared[0], len(shared) - 1
            others = f" (and so for {more:,} more names)" if more else ""
            raise MismatchError(
                f"{rule} is ambiguous, as {listed(holders[name])} are each called '{name}'"
                f"{others}; drop or take all but one by an earlier rule with a source",
                self.catalog.path,
            )

    def _with_tokens(
        self, rule: Rule, rows: list[int], found: list[re.Match[str]]
    ) -> tuple[Rule, list[int], list[re.Match[str]]]:
        """Read the tensors that a rule's vocabulary names. The rule does not apply to those."""
        catalog = self.catalog
        own = stored_tokens.rows_of(catalog, rule.vocab.old, rule.vocab.new)
        self.vocabularies |= own
        is_kept = [row not in own for row in rows]
        rows = list(itertools.compress(rows, is_kept))
        found = list(itertools.compress(found, is_kept))
        vocab = stored_tokens.read(catalog, rule.vocab, [catalog.listing[row] for row in rows])
        return dataclasses.replace(rule, vocab=vocab), rows, found

    def _add(self, rule: Rule, rows: list[int], found: list[re.Match[str]]) -> None:
        texts = rule.target, rule.scale, rule.region, rule.into
        uses_groups = any(isinstance(text, str) and "\\" in text for text in texts)
        groups: list[Any] = [(match[0], *match.groups("")) for match in found if uses_groups]
        if (axis := spare_axis(rule.pattern, rule.region)) is not None:
            counts = [self._size_along(row, axis, rule) for row in rows]
            groups = [(*own, index) for own, count in zip(groups, counts) for index in range(count)]
            rows = [row for row, count in zip(rows, counts) for _ in range(count)]

        def expanded(text: Any) -> list[Any]:
            if isinstance(text, str) and "\\" in text:
                return Template(rule.pattern, text, axis is not None).expanded(groups)
            return [text] * len(rows)

        if rule.scale is not None:
            self._scales |= enumerate(expanded(rule.scale), len(self._sources))
        self._sources += rows
        listing = self.catalog.listing
        own = listing if rule.variable is None else self._variables
        self.target += [own[row] for row in rows] if rule.target is None else expanded(rule.target)
        if not has_groups(rule.region) and not has_groups(rule.into):
            self._numbers += [len(self.rules)] * len(rows)
            self.rules.append(rule)
            return
        # Each expert has a place of its own, and shares it with those of the other layers.
        keys = [key for key in ("region", "into") if has_groups(getattr(rule, key))]
        places, place = numbered(zip(*(expanded(getattr(rule, key)) for key in keys)))
        self._numbers += (place + len(self.rules)).tolist()
        for number, texts_of_place in enumerate(places):
            try:
                self.rules.append(rule.placed(dict(zip(keys, texts_of_place))))
            except ValueError as error:
                name = listing[rows[int((place == number).argmax())]]
                raise MismatchError(f"for {rule}, {error}", self.catalog.path, name) from None

    def _size_along(self, row: int, axis: int, rule: Rule) -> int:
        shape = self.catalog.kind_at(row).shape
        if not -len(shape) <= axis < len(shape):
            cause = f"{rule} has a region with too many axes for shape {list(shape)}"
            raise MismatchError(cause, self.catalog.path, self.catalog.listing[row])
        return shape[axis]

    def _find_scales(self) -> Column:
        """Fill `scale`, and return the rows of the scales.

        One rule may serve all of a model's weights, so those that are not quantised need none.
        """
        catalog, tensors = self.catalog, self.catalog.tensors
        matches = column(self._scales)
        found = column(catalog.names.get(name, NO_SCALE) for name in self._scales.values())
        is_narrow = [
            kind.dtype.numpy.itemsize == 1 and kind.dtype.name != "bool" for kind in tensors.kinds
        ]
        sources = self.source[matches]
        lacks = (found < 0) & np.array(is_narrow)[tensors.kind[sources]] & ~np.isin(sources, found)
        problems = [
            MismatchError(
                f"its scale, '{self._scales[at]}', is absent", tensor=catalog.listing[row]
            )
            for at, row in zip(matches[lacks].tolist(), sources[lacks].tolist())
            if row not in tensors.faults
        ]
        if problems:
            raise CheckpointError.of(problems, catalog.path)
        self.scale[matches] = found
        scales: Column = found[found >= 0]
        return scales

    @cached_property
    def _edges(self) -> list[int]:
        edges: list[int] = self.source.searchsorted(np.arange(len(self.catalog.names) + 1)).tolist()
        return edges

    def of(self, name: str) -> list[tuple[Rule, str]]:
        """Return the rules that apply to one stored tensor, each with the name of its target."""
        row = self.catalog.names[name]
        own = range(self._edges[row], self._edges[row + 1])
        return [(self.rules[self.rule[at]], self.target[at]) for at in own]

    def into(self, targets: Collection[str]) -> Iterator[tuple[int, Rule, str]]:
        """Yield the source, the rule and the target of each match with one of some targets."""
        for at, target in enumerate(self.target if targets else ()):
            if target in targets and not (rule := self.rules[self.rule[at]]).drop:
                yield self.source.item(at), rule, target

    def drops_rest(self, row: int) -> bool:
        """Say whether a rule drops what the regions of earlier ones leave of a stored tensor."""
        if rule := self._rest_dropped.get(row):
            self._idle.pop(rule, None)
        return rule is not None

    def without_source(self, targets: Sequence[str]) -> dict[str, Rule]:
        """Return the rule, where there is one, that lets each target go without a source."""
        found: dict[str, Rule] = {}
        search = _Search(targets, len(self.sourceless))

        def is_open(row: int) -> bool:
            return targets[row] not in found

        for rule in (rule for rule in self.sourceless if not rule.fills_region):
            rows, _ = search.matches(rule, is_open)
            found |= {targets[row]: rule for row in rows}
            if rows:
                self._idle.pop(rule, None)
        return found

    def region_fills(self, targets: Sequence[str]) -> dict[str, list[Rule]]:
        """Return the rules that fill a region, for each target that has any."""
        found: dict[str, list[Rule]] = {}
        rules = [rule for rule in self.sourceless if rule.fills_region]
        search = _Search(targets, len(rules))
        for rule in rules:
            for row in search.matches(rule, lambda row: True)[0]:
                found.setdefault(targets[row], []).append(rule)
                self._idle.pop(rule, None)
        return found

    def idle(self) -> list[CheckpointError]:
        """Return an error for each rule that has applied to nothing."""
        return [
            CheckpointError(f"{rule} matches nothing{self._hint(rule) if number < _HINTED else ''}")
            for number, rule in enumerate(self._idle)
        ]

    def _hint(self, rule: Rule) -> str:
        pattern = rule.pattern
        names = self.catalog.listing if rule.variable is None else self._variables
        if rule.fills_region:
            return "; it fills a destination that exists, and makes none"
        if not rule.has_source:
            return " that lacks a source; it applies to a destination that exists, and makes none"
        if shadowed := next(filter(pattern.fullmatch, names), None):
            return f" that is still free: '{shadowed}' is dropped or taken before it"
        if partly := next(filter(pattern.search, names), None):
            return f"; it must match a whole name, and is only a part of '{partly}'"
        if rule.variable is not None:
            return suggest(rule.variable, names)
        if variable := next(filter(pattern.fullmatch, self._variables), None):
            return f"; '{variable}' is a variable's own name, so give variable in place of source"
        return self.catalog.suggest(pattern.pattern)
