"""Rules that say where each tensor of a checkpoint goes, as objects or in a TOML file."""

import copy
import dataclasses
import numbers
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, TypeAlias

from ..core import regions
from ..core.errors import CheckpointError, suggest
from ..core.toml import read_toml
from .filters import compile_pattern
from .templates import Template, has_groups, spare_axis, with_groups_as
from .vocabulary import Vocabulary

# References to groups that `re` would copy as text: other languages' $1, ${1} and $<name>, sed's
# \0, and the control character that Python makes of "\1" without an r before it.
_FOREIGN_GROUP = re.compile(r"\$(?:[0-9]+|\{\w+\}|<\w+>)|\\0(?![0-7])|[\x01-\x07]")
_WITHOUT_SOURCE = ({"target"}, {"target", "fill"}, {"target", "into", "fill"})


@dataclass(frozen=True, eq=False)
class Rule:
    """Sends the tensors whose whole name matches `source` to `target`, which may use its groups.

    >>> Rule(r"(.*)/kernel", r"\\1.weight", permute=(1, 0))

    `variable`, in place of `source`, matches the variables' own names in a TF2 checkpoint.

    The steps are `partition_strategy` or `scale`, `region`, `unflatten`, `permute`, `reshape`, then
    one of `into`, `resize` and `vocab`. Elements that `resize` or `vocab` leave uncovered keep
    their values, or take `fill`. Without a source, `target` is a pattern for destinations that are
    meant to have none, in whole or in part; with `into`, that region of them takes `fill`.

    `scale`, `region` and `into` may use groups too. In `region`, the group after the pattern's
    last stands for each index of its axis in turn.
    """

    source: str | None = None
    target: str | None = None
    _: KW_ONLY
    variable: str | None = None
    drop: bool = False
    partition_strategy: str | None = None  # "mod" or "div", as in TensorFlow's embedding_lookup
    scale: str | None = None  # the name of the tensor that dequantises the source
    block: Sequence[int] | None = None  # the elements that share a scale, along the last axes
    region: regions.Region = None
    unflatten: Sequence[int] | None = None  # a shape that splits some of the axes
    permute: Sequence[int] | None = None
    reshape: Sequence[int] | bool | None = None  # True takes the destination's shape
    into: regions.Region = None
    resize: bool = False
    vocab: Any = None
    fill: complex | None = None

    def __post_init__(self) -> None:
        self._check_types()
        given = {key for key in _KEYS if _is_set(getattr(self, key))} - {"source", "variable"}
        given |= {"fill"} if self.fill is False else set()  # a value, for a mask
        if self.source is not None and self.variable is not None:
            raise ValueError("source and variable exclude each other")
        if not self.has_source and given not in _WITHOUT_SOURCE:
            raise ValueError(
                "a rule without a source takes a target, and a fill or into and a fill"
            )
        if self.drop and len(given) > 1:
            raise ValueError("a rule that drops takes nothing but a source")
        if len(placements := {"into", "resize", "vocab"}.intersection(given)) > 1:
            raise ValueError(f"{' and '.join(sorted(placements))} exclude each other")
        if self.partition_strategy not in (None, "mod", "div"):
            raise ValueError(
                f"partition_strategy is 'mod' or 'div', not {self.partition_strategy!r}"
            )
        if self.scale is not None and {"partition_strategy", "vocab"}.intersection(given):
            raise ValueError("scale excludes partition_strategy and vocab")
        if self.block is not None and (self.scale is None or min(self.block, default=0) < 1):
            raise ValueError("block gives positive sizes, and needs a scale")
        self._check_names()
        for region in (self.region, self.into):
            has_own = self.has_source and has_groups(region)
            regions.parse(with_groups_as(region, "1") if has_own else region)
        if self.vocab is not None:
            object.__setattr__(self, "vocab", Vocabulary.of(self.vocab))

    def _check_names(self) -> None:
        pattern = self.pattern
        for key in ("target", "scale", "region", "into") if self.has_source else ():
            if not isinstance(text := getattr(self, key), str):
                continue
            if foreign := _FOREIGN_GROUP.search(text):
                raise ValueError(
                    f"in the {key} {text!r}, {foreign[0]!r} would be copied as it is; write a "
                    r"group as \1 or \g<name>, in a raw string, and a dollar sign as \044"
                )
            try:
                if "\\" in text:
                    Template(pattern, text, spare_axis(pattern, self.region) is not None)
            except (re.error, IndexError) as error:
                raise ValueError(f"{self} has a {key} that is not valid: {error}") from None

    def _check_types(self) -> None:
        kinds: dict[str, Any] = {"source": str | None, "target": str | None, "drop": bool}
        kinds |= {"variable": str | None}
        kinds |= {"scale": str | None, "resize": bool, "fill": numbers.Number | None}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} cannot be {getattr(self, name)!r}")
        for name in ("unflatten", "permute", "reshape", "block"):
            value = getattr(self, name)
            if value is None or (name == "reshape" and isinstance(value, bool)):
                continue
            try:
                object.__setattr__(self, name, tuple(map(operator.index, value)))
            except TypeError:
                raise TypeError(f"{name} is a list of integers, not {value!r}") from None

    def placed(self, places: Mapping[str, str]) -> "Rule":
        """Return this rule with the groups in its `region` or `into` filled in."""
        rule = copy.copy(self)
        for key, place in places.items():
            regions.parse(place)
            object.__setattr__(rule, key, place)
        return rule

    @property
    def has_source(self) -> bool:
        return self.source is not None or self.variable is not None

    @property
    def fills_region(self) -> bool:
        return self.into is not None and not self.has_source

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        texts = self.source, self.variable, self.target
        return compile_pattern(next(text for text in texts if text is not None))

    def __str__(self) -> str:
        what = "" if self.variable is None else "the variable "
        return f"the rule for {what}'{self.pattern.pattern}'"


Rules: TypeAlias = Iterable[Rule] | Rule | str | os.PathLike[str] | None

_KEYS = [field.name for field in dataclasses.fields(Rule)]


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def as_rules(rules: Rules) -> list[Rule]:
    """Check a `rules=` argument, reading it if it is a path."""
    if isinstance(rules, str | os.PathLike):
        return _read(os.path.expanduser(rules))
    listed = [rules] if isinstance(rules, Rule) else list(rules or ())
    if not all(isinstance(rule, Rule) for rule in listed):
        raise TypeError("rules is a list of gpuckpt.Rule, or the path of a TOML file")
    return listed


def _read(path: str) -> list[Rule]:
    document = read_toml(path, "rules")
    tables = document.pop("rule", [])
    if document or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        found = next(iter(document), "rule")
        raise CheckpointError(f"'{found}' is not understood; each rule starts with [[rule]]", path)
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_from_table(table, os.path.dirname(path)))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"rule {number}: {error}", path) from None
    return rules


def _from_table(table: dict[str, Any], folder: str) -> Rule:
    for key in table:
        if key not in _KEYS:
            raise ValueError(f"there is no key '{key}'{suggest(key, _KEYS)}")
    rule = Rule(**table)
    if rule.vocab is None:
        return rule
    files = {key: getattr(rule.vocab, key) for key in ("old", "new")}
    beside = {
        key: os.path.join(folder, os.path.expanduser(name))
        for key, name in files.items()
        if isinstance(name, str)
    }
    return dataclasses.replace(rule, vocab=dataclasses.replace(rule.vocab, **beside))
