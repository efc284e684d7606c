"""Applies rules to a checkpoint's names. This is the only place where they are matched."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

import numpy as np

from ..catalog import Catalog
from ..core.columns import column
from ..core.errors import CheckpointError
from .name_index import NameIndex
from .rules import Rule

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

    `source` holds rows of the catalog, `rule` indices in `rules`, and `target` names.
    """

    def __init__(
        self, catalog: Catalog, rules: Sequence[Rule], skip: Callable[[str], bool] | None = None
    ) -> None:
        self.catalog, self.rules = catalog, [SAME_NAME]
        names = catalog.listing
        self.skipped = [row for row, name in enumerate(names) if skip(name)] if skip else []
        self._idle = dict.fromkeys(rules)
        self._sourceless = [rule for rule in rules if rule.source is None]
        self._rest_dropped: dict[int, Rule] = {}
        is_free, is_open = bytearray(b"\1") * len(names), bytearray(b"\1") * len(names)
        for row in self.skipped:
            is_free[row] = is_open[row] = False
        sources: list[int] = []
        numbers: list[int] = []
        targets: list[str] = []
        search = _Search(names, len(rules))
        for rule in (rule for rule in rules if rule.source is not None):
            # A name that region rules have cut stays open to more of them, and to one that drops.
            takes_cut = rule.region is not None or rule.drop
            rows, found = search.matches(rule, (is_open if takes_cut else is_free).__getitem__)
            if rule.drop:
                for row in rows:
                    if not is_free[row]:
                        self._rest_dropped.setdefault(row, rule)
                rows = [row for row in rows if is_free[row]]
            for row in rows:
                is_free[row], is_open[row] = False, rule.region is not None
            if rows:
                self._idle.pop(rule, None)
                sources += rows
                numbers += [len(self.rules)] * len(rows)
                self.rules.append(rule)
                targets += (
                    _expanded(rule.pattern, rule.target, found)
                    if rule.target is not None
                    else [names[row] for row in rows]
                )
        rest = np.frombuffer(is_free, bool).nonzero()[0]
        self.source = np.concatenate([column(sources), rest])
        self.rule = np.concatenate([column(numbers), np.zeros_like(rest)])
        self.target = targets + list(itertools.compress(names, is_free))
        if sources:
            order = self.source.argsort(kind="stable")
            self.source, self.rule = self.source[order], self.rule[order]
            self.target = [self.target[at] for at in order.tolist()]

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
        search = _Search(targets, len(self._sourceless))

        def is_open(row: int) -> bool:
            return targets[row] not in found

        for rule in self._sourceless:
            rows, _ = search.matches(rule, is_open)
            found |= {targets[row]: rule for row in rows}
            if rows:
                self._idle.pop(rule, None)
        return found

    def idle(self) -> list[CheckpointError]:
        """Return an error for each rule that has applied to nothing."""
        return [
            CheckpointError(f"{rule} matches nothing{self._hint(rule) if number < _HINTED else ''}")
            for number, rule in enumerate(self._idle)
        ]

    def _hint(self, rule: Rule) -> str:
        pattern, names = rule.pattern, self.catalog.names
        if rule.source is None:
            return " that lacks a source"
        if shadowed := next(filter(pattern.fullmatch, names), None):
            return f" that is still free: '{shadowed}' is dropped or taken before it"
        if partly := next(filter(pattern.search, names), None):
            return f"; it must match a whole name, and is only a part of '{partly}'"
        return self.catalog.suggest(rule.source)


def _expanded(pattern: re.Pattern[str], template: str, matches: list[re.Match[str]]) -> list[str]:
    """Give what `match.expand(template)` does for each match, which parses the template anew."""
    if len(matches) < 16:
        return [match.expand(template) for match in matches]
    # Expanding it once, with a mark for each group, shows where the groups go. No name or rule
    # holds a high surrogate.
    marks = [chr(0xD800 + number) for number in range(pattern.groups + 1)]
    labels = {number: f"?P<{name}>" for name, number in pattern.groupindex.items()}
    groups = "".join(f"({labels.get(number, '')}.)" for number in range(1, len(marks)))
    probe = re.fullmatch("." + groups, "".join(marks))
    assert probe
    form = probe.expand(template).replace("{", "{{").replace("}", "}}").replace(probe[0], "{0}")
    for number, mark in enumerate(marks):
        form = form.replace(mark, f"{{{number}}}")
    return [form.format(match[0], *match.groups("")) for match in matches]
