"""Puts a match's groups into the texts of a rule."""

import re
from collections.abc import Sequence

_GROUP = re.compile(r"\\(?:([1-9][0-9]?)|g<(\w+)>)")


def has_groups(text: object) -> bool:
    return isinstance(text, str) and _GROUP.search(text) is not None


def with_groups_as(text: str, value: str) -> str:
    return _GROUP.sub(value, text)


def spare_axis(pattern: re.Pattern[str], region: object) -> int | None:
    """Return where a region is indexed by the group after the pattern's last, if it is.

    That group stands for every index of its axis in turn. A negative axis counts from the end.
    """
    if not isinstance(region, str):
        return None
    items = [item.strip() for item in region.strip().removeprefix("[").removesuffix("]").split(",")]
    for place, item in enumerate(items):
        if item in (f"\\{pattern.groups + 1}", f"\\g<{pattern.groups + 1}>"):
            return place - len(items) if "..." in items[:place] else place
    return None


class Template:
    """Gives what `match.expand` does, which parses its text anew for each match."""

    def __init__(self, pattern: re.Pattern[str], text: str, spare: bool = False) -> None:
        """With `spare`, the text may use one group more than the pattern has."""
        # Expanding it once, with a mark for each group, shows where the groups go. No name or rule
        # holds a high surrogate.
        marks = [chr(0xD800 + number) for number in range(pattern.groups + 1 + spare)]
        labels = {number: f"?P<{name}>" for name, number in pattern.groupindex.items()}
        groups = "".join(f"({labels.get(number, '')}.)" for number in range(1, len(marks)))
        probe = re.fullmatch("." + groups, "".join(marks))
        assert probe
        form = probe.expand(text).replace("{", "{{").replace("}", "}}").replace(probe[0], "{0}")
        for number, mark in enumerate(marks):
            form = form.replace(mark, f"{{{number}}}")
        self._format = form.format

    def expanded(self, groups: Sequence[Sequence[object]]) -> list[str]:
        """Each item has the whole match, and then its groups."""
        return [self._format(*each) for each in groups]
