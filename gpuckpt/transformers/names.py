"""Sorts the stored tensors into groups, one for each conversion, as transformers' loader does."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

_LAST_NUMBER = re.compile(r"(.*\.)(0|[1-9][0-9]{0,8})(\..*)")
# A digit that follows a letter, as in `w1`, cannot match in a number that stands between dots.
_PICKS_NUMBERS = re.compile(r"(?<!\w)\d|\\\w+\d|\[[^]]*\d")
_MARKER = "\N{FULLWIDTH DIGIT ZERO}"  # a digit to any pattern, and in no parameter's name


class Group(NamedTuple):
    """The stored tensors that make a parameter, or several."""

    name: str  # of the first parameter
    converter: WeightConverter | None
    rows: dict[str, list[int]]  # in the catalog, for each of the converter's source patterns

    def sources(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.rows.values())

    def convert(
        self, tensors: Iterable[Any], model: Any, quantiser: Any = None, info: Any = None
    ) -> dict[str, Any]:
        """Run transformers' conversion on a tensor for each row, and return the parameters."""
        rest = iter(tensors)
        if self.converter is None:
            return {self.name: next(rest)}
        converter = copy.copy(self.converter)
        converter.collected_tensors = {
            pattern: list(itertools.islice(rest, len(rows))) for pattern, rows in self.rows.items()
        }
        results = converter.convert(self.name, model, model.config, quantiser, info)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


class Renamed(NamedTuple):
    name: str
    pattern: str | None  # of the converter that has matched


class Names:
    """Finds `groups`, and the `unexpected` names that the model has no place for."""

    def __init__(
        self,
        stored: Sequence[str],
        transforms: Sequence[WeightTransform],
        prefix: str,
        state: dict[str, Any],
    ) -> None:
        self._stored, self._prefix, self._state = stored, prefix, state
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converter_of: Mapping[str | None, WeightConverter] = {
            pattern: each for each in self._converters for pattern in each.source_patterns
        }
        self.groups: dict[str, Group] = {}
        self.unexpected: set[str] = set()
        if self._converters and all(map(_is_blind_to_numbers, transforms)):
            batches = list(self._batches())
        else:
            batches = [[row] for row in range(len(stored))]
        # Some renamings depend on those before them, and of two rivals the first one wins.
        for rows in sorted(batches, key=lambda rows: self._order(rows[0])):
            self._add(rows)

    def _order(self, row: int) -> Any:
        return dot_natural_key(self._stored[row])

    def _rename(self, name: str) -> Renamed:
        return Renamed(
            *rename_source_key(name, self._renamings, self._converters, self._prefix, self._state)
        )

    def _batches(self) -> Iterator[list[int]]:
        """Yield rows that are renamed alike, such as one matrix of each of a layer's experts."""
        families: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        for row, match in enumerate(map(_LAST_NUMBER.fullmatch, self._stored)):
            if match:
                head, number, tail = match.groups()
                families[head, tail][number] = row
            else:
                yield [row]
        for (head, tail), rows in families.items():
            if self._drops_number(head, list(rows), tail):
                yield [rows[number] for number in sorted(rows, key=int)]
            else:
                yield from ([row] for row in rows.values())

    def _drops_number(self, head: str, numbers: Sequence[str], tail: str) -> bool:
        """Say whether all these names go to one parameter.

        Patterns that are blind to numbers match all those of one length at the same places. So if
        no marker reaches the result from a number's place, neither does any digit.
        """
        first = self._rename(head + numbers[0] + tail)
        if first.pattern is None or first.name not in self._state:
            return False
        lengths = set(map(len, numbers))
        return all(self._rename(head + _MARKER * length + tail) == first for length in lengths)

    def _add(self, rows: list[int]) -> None:
        stored = self._stored[rows[0]]
        name, pattern = self._rename(stored)
        if name not in self._state and stored in self._state:
            name, pattern = rename_source_key(stored, [], [], self._prefix, self._state)
        converter = self._converter_of.get(pattern)
        if name in self._state:
            group = self.groups.setdefault(name, Group(name, converter, {}))
            collected = group.rows.setdefault(stored if pattern is None else pattern, rows)
            if collected is not rows:
                self._merge(collected, rows)
        elif converter:
            targets = converter.target_patterns
            self.unexpected.update(name.replace(targets[0], target) for target in targets)
        else:
            self.unexpected.add(name)

    def _merge(self, collected: list[int], rows: list[int]) -> None:
        interleaves = self._order(rows[0]) < self._order(collected[-1])
        collected += rows
        if interleaves:
            collected.sort(key=self._order)


def _is_blind_to_numbers(transform: WeightTransform) -> bool:
    if type(transform).rename_source_key is not WeightTransform.rename_source_key:
        return False
    texts = [*transform.source_patterns, transform.scope_prefix or ""]
    return not any(map(_PICKS_NUMBERS.search, texts))
