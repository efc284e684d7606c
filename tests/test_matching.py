"""Matching many rules at once gives what trying each rule on each name does."""

import random
import re
from types import SimpleNamespace

import pytest

from gpuckpt import Rule
from gpuckpt.mapping.matching import Matches
from gpuckpt.mapping.name_index import NameIndex

ATOMS = [
    "a",
    "b",
    "1",
    r"\.",
    ".",
    ".",
    "[ab]",
    r"\d+",
    ".*",
    "(a)",
    "(a|b1)",
    "a?",
    "(?i:A)",
    "$",
    "|",
]


def random_names(rng):
    return sorted({"".join(rng.choices("ab1.", k=rng.randint(0, 6))) for _ in range(400)})


@pytest.mark.parametrize("seed", range(20))
def test_the_index_misses_no_name(seed):
    rng = random.Random(seed)
    names = random_names(rng)
    index, offered = NameIndex(names), 0
    for _ in range(100):
        pattern = re.compile(rng.choice(["", "", "^", "(?i)"]) + "".join(rng.choices(ATOMS, k=4)))
        near = index.candidates(pattern)
        offered += len(near)
        assert {row for row, name in enumerate(names) if pattern.fullmatch(name)} <= set(near)
    assert offered < 70 * len(names)


@pytest.mark.parametrize("source", ["layers.{}.w", r"layers\.{}\.w", r"(.*)\.{}\.w"])
def test_a_rule_for_one_tensor_tries_few(source):
    index = NameIndex([f"layers.{i}.w" for i in range(3000)])
    assert len(index.candidates(re.compile(source.format(2345)))) < 10


@pytest.mark.parametrize("target", [r"\1{x}\2", r"\g<0>/\g<tail>", r"\g<2>0\\", "plain"])
def test_targets_expand_as_re_does(target):
    names = [f"layer{i}" + "{b}" * (i % 2) for i in range(40)]
    rule = Rule(r"layer(\d+)(?P<tail>\{b\})?", target)
    matches = Matches(SimpleNamespace(listing=names), [rule])
    assert matches.target == [rule.pattern.fullmatch(name).expand(target) for name in names]
