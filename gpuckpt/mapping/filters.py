"""Chooses tensors by name."""

import re
from collections.abc import Callable, Sequence

from ..catalog.training_state import mistaken_drop
from ..core.errors import MismatchError, suggest

Patterns = str | Sequence[str] | None


def name_filter(
    include: Patterns, exclude: Patterns, dropped: Callable[[str], bool] | None
) -> Callable[[str], bool] | None:
    """Return a test for the names to leave out, if any are. Patterns match whole names."""
    wanted, unwanted = _compile(include), _compile(exclude)
    if not (wanted or unwanted or dropped):
        return None
    return lambda name: (
        (bool(wanted) and not any(pattern.fullmatch(name) for pattern in wanted))
        or any(pattern.fullmatch(name) for pattern in unwanted)
        or (dropped is not None and dropped(name))
    )


def check_patterns(names: Sequence[str], path: str, include: Patterns, exclude: Patterns) -> None:
    for pattern in _compile(include) + _compile(exclude):
        if not any(map(pattern.fullmatch, names)):
            hint = suggest(pattern.pattern, names) or "; it must match a whole name"
            raise MismatchError(f"the pattern '{pattern.pattern}' matches nothing{hint}", path)
    for pattern in _compile(exclude):
        for name in filter(pattern.fullmatch, names):
            if cause := mistaken_drop(pattern.pattern, name):
                raise MismatchError(cause, path, name)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a user's regular expression, or raise ValueError."""
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    except RecursionError:
        raise ValueError(f"the pattern {pattern!r} is nested too deeply") from None


def _compile(patterns: Patterns) -> list[re.Pattern[str]]:
    return list(map(compile_pattern, [patterns] if isinstance(patterns, str) else patterns or ()))
