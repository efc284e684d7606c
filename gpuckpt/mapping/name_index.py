"""Narrows down the names that a pattern may match, so that many rules need not each try all."""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_ANY, _OTHER = "any", "other"  # one character of any kind; something of unknown length
_FEW = 8


class _Sorted:
    def __init__(self, texts: Sequence[str]) -> None:
        self.rows = sorted(range(len(texts)), key=texts.__getitem__)
        self._texts = [texts[row] for row in self.rows]

    def starting_with(self, items: Iterable[str]) -> list[range]:
        """Return the places of the texts that may start with some characters and wildcards."""
        runs, at, literal = [range(len(self._texts))], 0, ""
        for item in [*items, _OTHER]:
            if len(item) == 1:
                literal += item
                continue
            runs = [self._continuing(run, at, literal) for run in runs if run]
            at, literal = at + len(literal) + 1, ""
            if item == _OTHER or sum(map(len, runs)) <= _FEW:
                break
            runs = [part for run in runs for part in self._branches(run, at - 1)]
        return runs

    def _continuing(self, run: range, at: int, literal: str) -> range:
        """Of texts that agree up to `at`, keep those that have `literal` there."""

        def part(text: str) -> str:
            return text[at : at + len(literal)]

        start = bisect.bisect_left(self._texts, literal, run.start, run.stop, key=part)
        return range(start, bisect.bisect_right(self._texts, literal, start, run.stop, key=part))

    def _branches(self, run: range, at: int) -> Iterator[range]:
        """Part texts that agree up to `at` by their character there."""
        while run:
            character = self._texts[run.start][at : at + 1]
            branch = self._continuing(run, at, character) if character else run[:1]
            yield branch
            run = range(branch.stop, run.stop)


class NameIndex:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    @cached_property
    def _forwards(self) -> _Sorted:
        return _Sorted(self._names)

    @cached_property
    def _backwards(self) -> _Sorted:
        return _Sorted([name[::-1] for name in self._names])

    def candidates(self, pattern: re.Pattern[str]) -> Sequence[int]:
        """Return, in order, at least the rows of the names that the pattern matches whole."""
        if pattern.flags & re.IGNORECASE:
            return range(len(self._names))
        items = list(_items(_parser.parse(pattern.pattern)))
        index, runs = self._forwards, self._forwards.starting_with(items)
        if (count := sum(map(len, runs))) > _FEW:
            others = self._backwards.starting_with(reversed(items))
            if sum(map(len, others)) < count:
                index, runs = self._backwards, others
        return sorted(row for run in runs for row in index.rows[run.start : run.stop])


def _items(parsed: Any) -> Iterator[str]:
    for operation, value in parsed:
        if operation is _parser.LITERAL:
            yield chr(value)
        elif operation is _parser.SUBPATTERN and not value[1]:  # a group that adds no flags
            yield from _items(value[3])
        elif operation is not _parser.AT:
            yield _ANY if operation in (_parser.ANY, _parser.IN) else _OTHER
