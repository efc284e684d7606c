"""Notices when a prefix, or a wrapper's `_orig_mod.` further in, is why names do not match."""

import collections
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..core.errors import listed

_BOUNDARY = re.compile(r"(?<=[./])")
_TRIED = 5  # names from which prefixes are guessed
# What torch.compile, activation checkpointing, FSDP and DataParallel put into names.
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "module.")
_WRAPPER = f"(?:{'|'.join(map(re.escape, _WRAPPERS))})"
_WRAPPING = re.compile(rf"(?:^|(?<=\.)){_WRAPPER}+")


class Prefix(NamedTuple):
    message: str
    sources: Collection[str]  # that it explains
    targets: Collection[str]


def explain(strays: Sequence[str], missing: Sequence[str], fed: Sequence[str]) -> Prefix | None:
    """Given the unused, the unfilled and the used names, find rules that would explain most."""
    return (
        _with_prefix(strays, missing, fed)
        or _without_prefix(strays, missing, fed)
        or _wrapped(strays, missing, fed)
    )


def _with_prefix(
    strays: Sequence[str], missing: Sequence[str], fed: Sequence[str]
) -> Prefix | None:
    found = _extra_prefixes(strays, missing)
    if not found or any(name.startswith(tuple(found)) for name in fed):
        return None
    rules = {prefix: _rule(re.escape(prefix) + "(.*)", r"\1") for prefix in sorted(found)}
    sources = {name for pairs in found.values() for name in pairs}
    targets = {name for pairs in found.values() for name in pairs.values()}
    if len(found) == 1:
        ((prefix, rule),) = rules.items()
        what = f"have the prefix '{prefix}', which the destination's lack"
        return Prefix(_message(len(sources), what, rule), sources, targets)
    # Such as a model and its moving average: the choice is the user's.
    choices = [_choice(prefix, rules) for prefix in rules]
    message = (
        f"the checkpoint has the destination's names under each of the prefixes {listed(rules)}; "
        f"choose one, with {' or '.join(choices)}"
    )
    return Prefix(message, sources, targets)


def _choice(chosen: str, rules: Mapping[str, str]) -> str:
    """The longer prefixes go first, since `model.` also matches the names under `model.ema.`."""
    own = (
        rules[prefix] if prefix == chosen else f"Rule({_raw(re.escape(prefix) + '.*')}, drop=True)"
        for prefix in sorted(rules, key=len, reverse=True)
    )
    return f"[{', '.join(own)}]"


def _without_prefix(
    strays: Sequence[str], missing: Sequence[str], fed: Sequence[str]
) -> Prefix | None:
    found = _extra_prefixes(missing, strays)
    if len(found) != 1:
        return None
    ((prefix, pairs),) = found.items()
    heads = sorted({_BOUNDARY.split(name, 1)[0] for name in pairs.values()})
    # The rule must spare the names that match as they are, such as a model's head.
    if any(name.startswith(tuple(heads)) for name in fed):
        return None
    source = f"((?:{'|'.join(map(re.escape, heads))}).*)" if fed else "(.*)"
    rule = _rule(source, prefix.replace("\\", "\\\\") + "\\1")
    what = f"lack the prefix '{prefix}', which the destination's have"
    return Prefix(_message(len(pairs), what, rule), set(pairs.values()), pairs.keys())


def _extra_prefixes(long: Sequence[str], short: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return each prefix that turns most of some names into others, with those pairs of names."""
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
    return {p: pairs for p, pairs in found.items() if len(pairs) > max(1, len(short) // 2)}


def _wrapped(strays: Sequence[str], missing: Sequence[str], fed: Sequence[str]) -> Prefix | None:
    """Pair the names that differ only in wrappers, on either side and at any depth."""
    bare = {_WRAPPING.sub("", name): name for name in missing}
    pairs = {name: bare[key] for name in strays if (key := _WRAPPING.sub("", name)) in bare}
    if len(pairs) < 2 or len(set(pairs.values())) < len(pairs):
        return None
    # A wrapper within a wrapper makes a longer pattern, which has to come first.
    renamings = sorted({_renaming(*pair) for pair in pairs.items()}, key=lambda r: (-len(r[0]), r))
    if len(renamings) > _TRIED:
        return None
    for name, wanted in (dict(zip(fed, fed)) | pairs).items():
        matches = ((re.fullmatch(source, name), target) for source, target in renamings)
        if next((match.expand(target) for match, target in matches if match), name) != wanted:
            return None
    wrappers = [
        each for each in _WRAPPERS if any(f".{each}" in f".{a}.{b}" for a, b in pairs.items())
    ]
    what = f"differ from the destination's only by a wrapper's {listed(wrappers)}"
    rules = ", ".join(itertools.starmap(_rule, renamings))
    return Prefix(_message(len(pairs), what, rules), pairs.keys(), set(pairs.values()))


def _renaming(stored: str, wanted: str) -> tuple[str, str]:
    """Return a pattern and a target for all names that are wrapped alike, in any layer."""
    ours, theirs = _wrappers_in(stored), _wrappers_in(wanted)
    bare, source, target = _WRAPPING.sub("", stored), "", ""
    start, group = 0, 1
    for at in sorted(ours.keys() | theirs.keys()):
        if at > start:
            parts = bare[start:at].split(".")
            path = r"\.".join(r"\d+" if part.isdecimal() else re.escape(part) for part in parts)
            source += f"({path})"
            target += f"\\{group}"
            start, group = at, group + 1
        source += re.escape(ours.get(at, ""))
        target += theirs.get(at, "")
    return f"{source}(.*)", f"{target}\\{group}"


def _wrappers_in(name: str) -> dict[int, str]:
    """Return the wrappers by where they would go in the name without them."""
    found: dict[int, str] = {}
    for match in _WRAPPING.finditer(name):
        found[match.start() - sum(map(len, found.values()))] = match[0]
    return found


def _rule(source: str, target: str) -> str:
    return f"Rule({_raw(source)}, {_raw(target)})"


def _message(count: int, what: str, rule: str) -> str:
    return f"{count:,} names in the checkpoint {what}; add {rule}"


def _raw(text: str) -> str:
    return repr(text) if '"' in text else f'r"{text}"'
