"""Compare two checkpoints of any formats and partitionings."""

import argparse
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..api import checkpoint
from ..api.comparing import compare
from ..api.plain_entries import Plain, plain_of
from ..catalog.sources import Source, reporting
from ..core.errors import listed, printable
from ..core.text import counted
from ..engine import Progress
from ..formats.metadata import significant
from .terminal import (
    FOUND,
    OK,
    add_filters,
    add_path,
    opened,
    progress_bar,
    shortened,
    without_secrets,
)

_WIDEST = 60  # characters of a metadata value


class _Finding(NamedTuple):
    name: str
    text: str
    counts: bool = True  # as a difference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser, "a")
    add_path(parser, "b", suffix="-b")
    add_filters(parser, rules_apply_to="a")
    parser.add_argument("--atol", type=_tolerance, default=0.0, help="absolute tolerance")
    parser.add_argument("--rtol", type=_tolerance, default=0.0, help="tolerance relative to b")
    parser.add_argument("--ignore-dtype", action="store_true", help="compare only the values")
    parser.add_argument("--ignore-metadata", action="store_true", help="compare only the tensors")


def _tolerance(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("a tolerance is a finite number, and not negative")
    return value


def run(arguments: argparse.Namespace) -> int:
    from ..api.graph_following import graph_for, has_graph
    from ..catalog.training_state import of_optimizer
    from ..formats.tensorflow.object_graph import KEY
    from ..mapping.contents import Contents
    from ..mapping.filters import check_patterns, name_filter
    from ..mapping.matching import Matches
    from ..mapping.rules import as_rules

    patterns = arguments.include, arguments.exclude
    with opened(arguments, "a") as one, opened(arguments, "b") as another:
        first, second = checkpoint.catalog_of(one), checkpoint.catalog_of(another)
        made = Contents(Matches(first, as_rules(arguments.rules)))
        other = Contents(Matches(second, ()))
        a, b = made.sources, other.sources
        if KEY in b:  # `convert` keeps the graph's name, whatever the rules say
            a = {KEY if made.report.restored.get(n) == (KEY,) else n: a[n] for n in a}
        check_patterns([*a, *b], first.path, *patterns)

        def is_state(name: str) -> bool:
            described = [c for c in (first, second) if c.variable(name).node is not None]
            return any(of_optimizer(c, name) for c in described or (first, second))

        skip = name_filter(*patterns, is_state if arguments.drop_optimizer else None)
        names = [name for name in sorted({*a, *b}) if not (skip and skip(name))]
        if KEY in names and KEY in a and KEY in b and has_graph(first) and has_graph(second):
            # The graphs are compared for what they say of these tensors, as `convert` edits them.
            a[KEY] = graph_for(made.matches, a.keys() & names) or a[KEY]
            b[KEY] = graph_for(other.matches, b.keys() & names) or b[KEY]
        compared = [n for n in names if n in a and n in b and a[n].shape == b[n].shape]
        made.expect(compared)
        other.expect(compared)
        with progress_bar("diff") as progress:
            findings = list(_findings(names, a, b, arguments, progress))
    for finding in findings:
        print(printable(f"{finding.name}: {finding.text}"))
    changes = []
    if not (arguments.ignore_metadata or arguments.include):
        changes = list(_changes(significant(first.metadata), significant(second.metadata)))
    for change in changes:
        print(printable(change))
    if objects := sorted({*first.unread_objects(), *second.unread_objects()}):
        print(printable(f"Not compared, as only torch.load can rebuild them: {listed(objects)}"))
    different = len({finding.name for finding in findings if finding.counts})
    also = f"; the metadata differs in {counted(len(changes), 'key')}" if changes else ""
    print(f"{different:,} of {counted(len(names), 'tensor')} differ{also}")
    return FOUND if different or changes else OK


def _changes(a: Mapping[str, str], b: Mapping[str, str]) -> Iterator[str]:
    for key in sorted({*a, *b}):
        if a.get(key) != b.get(key):
            old, new = _shown(a.get(key)), _shown(b.get(key))
            yield f"metadata {key}: {old} became {new}"


def _shown(value: str | None) -> str:
    if value is None:
        return "nothing"
    return f"'{shortened(value, _WIDEST)}'"


def _findings(
    names: list[str],
    a: dict[str, Source],
    b: dict[str, Source],
    arguments: argparse.Namespace,
    progress: Progress | None,
) -> Iterator[_Finding]:
    own = [name for name in names if name in a]
    a = dict(zip(own, reporting([a[name] for name in own], progress)))
    for name in names:
        if name not in a or name not in b:
            where = without_secrets(arguments.a if name in a else arguments.b)
            yield _Finding(name, f"only in {where}")
            continue
        left, right = a[name], b[name]
        if left.dtype.numpy != right.dtype.numpy and not arguments.ignore_dtype:
            yield _Finding(name, f"dtype {left.dtype.name} became {right.dtype.name}")
        if left.shape != right.shape:
            yield _Finding(name, f"shape {list(left.shape)} became {list(right.shape)}")
        elif (old := _plain(left)) and (new := _plain(right)):
            yield from _of_plain(name, old, new, arguments.atol, arguments.rtol)
        else:
            yield from _of_values(name, left, right, arguments.atol, arguments.rtol)


def _plain(source: Source) -> Plain | None:
    """Return the value of one of DCP's entries, if it is only data."""
    is_entry = source.dtype.numpy.hasobject and not source.shape
    return plain_of(source.fetch(()).item()) if is_entry else None


def _of_plain(name: str, old: Plain, new: Plain, atol: float, rtol: float) -> Iterator[_Finding]:
    if str(old) == str(new):
        return
    text = f"{shortened(str(old), _WIDEST)} became {shortened(str(new), _WIDEST)}"
    are_floats = type(old.value) is type(new.value) is float
    gap = abs(old.value - new.value) if are_floats else math.inf
    if math.isfinite(gap) and gap <= atol + rtol * abs(new.value):
        yield _Finding(name, f"within tolerance; {text}", counts=False)
    else:
        yield _Finding(name, text)


def _of_values(name: str, a: Source, b: Source, atol: float, rtol: float) -> Iterator[_Finding]:
    found = compare(a, b, atol, rtol)
    parts = ["within tolerance"]
    if found.count:
        parts = [f"{found.count:,} of {counted(math.prod(a.shape), 'value')} differ"]
    if found.nans:
        parts.append(f"{found.nans:,} NaN on one side only")
    if found.largest:
        parts.append(
            f"largest difference {found.largest:.6g}, relative {found.largest_relative:.6g}"
        )
    if found.count or found.largest:
        yield _Finding(name, "; ".join(parts), counts=bool(found.count))
