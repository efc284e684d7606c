"""Notices when one prefix, such as a wrapper's `_orig_mod.`, is why names do not match."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_BOUNDARY = re.compile(r"(?<=[./])")
_TRIED = 5  # names from which prefixes are guessed


class Prefix(NamedTuple):
    message: str
    sources: Collection[str]  # that it explains
    targets: Collection[str]


def explain(strays: Sequence[str], missing: Sequence[str], fed: Sequence[str]) -> Prefix | None:
    """Given the unused, the unfilled and the used names, find a prefix that explains most."""
    if extra := _extra_prefix(strays, missing):
        prefix, pairs = extra
        if not any(name.startswith(prefix) for name in fed):
            rule = f'Rule({_raw(re.escape(prefix) + "(.*)")}, r"\\1")'
            what = f"have the prefix '{prefix}', which the destination's lack"
            return Prefix(_message(len(pairs), what, rule), pairs.keys(), set(pairs.values()))
    if extra := _extra_prefix(missing, strays):
        prefix, pairs = extra
        heads = sorted({_BOUNDARY.split(name, 1)[0] for name in pairs.values()})
        # The rule must spare the names that match as they are, such as a model's head.
        if not any(name.startswith(tuple(heads)) for name in fed):
            source = f"((?:{'|'.join(map(re.escape, heads))}).*)" if fed else "(.*)"
            target = prefix.replace("\\", "\\\\") + "\\1"
            what = f"lack the prefix '{prefix}', which the destination's have"
            rule = f"Rule({_raw(source)}, {_raw(target)})"
            return Prefix(_message(len(pairs), what, rule), set(pairs.values()), pairs.keys())
    return None


def _extra_prefix(long: Sequence[str], short: Sequence[str]) -> tuple[str, dict[str, str]] | None:
    """Return the prefix that turns most of some names into others, and those pairs of names."""
    known, found = set(short), {}
    guesses = collections.Counter(
        name[: cut.start()]
        for name in long
        for cut in _BOUNDARY.finditer(name)
        if name[cut.start() :] in known
    )
    for prefix, _ in guesses.most_common(_TRIED):
        stems = ((name, name[len(prefix) :]) for name in long if name.startswith(prefix))
        found[prefix] = {name: stem for name, stem in stems if stem in known}
    # With two candidates, such as a model and its moving average, the choice is the user's.
    good = [(p, pairs) for p, pairs in found.items() if len(pairs) > max(1, len(short) // 2)]
    return good[0] if len(good) == 1 else None


def _message(count: int, what: str, rule: str) -> str:
    return f"{count:,} names in the checkpoint {what}; add {rule}"


def _raw(text: str) -> str:
    return repr(text) if '"' in text else f'r"{text}"'
