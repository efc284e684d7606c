"""Chooses tensors by name."""

import re
from collections.abc import Callable, Sequence

from .errors import MismatchError, suggest

Patterns = str | Sequence[str] | None


def name_filter(
    include: Patterns, exclude: Patterns, dropped: Callable[[str], bool] | None
) -> Callable[[str], bool]:
    """Return a test for the names to leave out. Patterns match whole names, as in rules."""
    wanted, unwanted = _compile(include), _compile(exclude)
    if not (wanted or unwanted or dropped):
        return lambda name: False
    return lambda name: (
        (bool(wanted) and not any(pattern.fullmatch(name) for pattern in wanted))
        or any(pattern.fullmatch(name) for pattern in unwanted)
        or (dropped is not None and dropped(name))
    )


def check_patterns(names: Sequence[str], path: str, *given: Patterns) -> None:
    for pattern in (pattern for patterns in given for pattern in _compile(patterns)):
        if not any(map(pattern.fullmatch, names)):
            hint = suggest(pattern.pattern, names) or "; it must match a whole name"
            raise MismatchError(f"the pattern '{pattern.pattern}' matches nothing{hint}", path)


def _compile(patterns: Patterns) -> list[re.Pattern[str]]:
    try:
        return [
            re.compile(p) for p in ([patterns] if isinstance(patterns, str) else patterns or ())
        ]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a regular expression: {error}") from None
