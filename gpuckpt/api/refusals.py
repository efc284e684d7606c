"""The errors for what `convert` cannot write, with remedies that have been checked to work."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence

from ..catalog.sources import Source
from ..core import dtypes
from ..core.errors import MismatchError, listed
from .writing import WRITERS, Writer

_LONGEST_PATTERN = 2000


def of_metadata(writer: Writer, metadata: Mapping[str, str], path: str) -> MismatchError | None:
    reasons = {key: writer.files.metadata_refusal(key, value) for key, value in metadata.items()}
    lost = [key for key, reason in reasons.items() if reason]
    if not lost:
        return None
    remedies = [
        f"write --format {format}"
        for format, other in WRITERS.items()
        if not any(other.metadata_refusal(key, value) for key, value in metadata.items())
    ]
    remedies.append("if the model works without it, give --drop-metadata or metadata={}")
    cause = f"its metadata {listed(lost)} would be lost, as {reasons[lost[0]]}"
    return MismatchError(f"{cause}; {', or '.join(remedies)}", path)


def of_tensors(
    writer: Writer,
    tensors: Sequence[Source],
    cast: Collection[str],
    exclusion: Callable[[list[str]], str | None],
    path: str,
) -> MismatchError | None:
    """`exclusion` gives the pattern that leaves out just those tensors, if there is one."""
    reasons = {tensor.name: writer.files.refusal(tensor) for tensor in tensors}
    refused = [name for name, reason in reasons.items() if reason]
    if not refused:
        return None
    first, *others = refused
    cause = str(reasons[first])
    if first in cast:
        return MismatchError(f"{cause}; choose another dtype or format", path, first)
    if others:
        cause += f" (nor can it hold {listed(others, most=3)})"
    remedies = []
    if wide := _wide_enough(writer, tensors):
        remedies.append(f"give --dtype {wide}")
    holders = [format for format, other in WRITERS.items() if not any(map(other.refusal, tensors))]
    if holders:
        elsewhere = " under another name" if writer.files.suffix else ""
        remedies.append(f"write --format {holders[0]}{elsewhere}")
    # With nothing else to write, excluding them would be no remedy.
    if len(refused) < len(tensors):
        pattern = exclusion(refused)
        how = f"give --exclude {shlex.quote(pattern)}" if pattern else "exclude or drop the sources"
        remedies.append(f"if the model works without {'them' if others else 'it'}, {how}")
    hint = f"; {', or '.join(remedies)}" if remedies else ""
    return MismatchError(cause + hint, path, first)


def _wide_enough(writer: Writer, tensors: Sequence[Source]) -> str | None:
    """Return the `dtype=` that rounds no value and lets the format hold all, if one does."""
    has_doubles = any(tensor.dtype.name == "float64" for tensor in tensors)
    wide = dtypes.BY_NAME["float64" if has_doubles else "float32"]
    after = (t._replace(dtype=wide) if t.dtype.name in dtypes.FLOATS else t for t in tensors)
    return None if any(map(writer.files.refusal, after)) else wide.name


def pattern_for(chosen: Collection[str], names: Collection[str]) -> str | None:
    """Return a pattern that matches `chosen` and no other of `names`, unless it is too long."""
    for spell in (_numbers_left_open, _escaped) if len(chosen) > 3 else (_escaped,):
        pattern = "|".join(sorted(set(map(spell, chosen))))
        if len(pattern) > _LONGEST_PATTERN:
            continue
        if set(filter(re.compile(pattern).fullmatch, names)) == set(chosen):
            return pattern
    return None


def _numbers_left_open(name: str) -> str:
    return "[0-9]+".join(map(_escaped, re.split("[0-9]+", name)))


def _escaped(name: str) -> str:
    # A message would respell what is not printable, in a way that patterns do not know.
    return "".join(re.escape(c) if c.isprintable() else f"\\U{ord(c):08x}" for c in name)
