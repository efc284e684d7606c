"""Finds what some boxes leave uncovered, and words that for a destination."""

from collections.abc import Sequence
from functools import lru_cache

from ..core import geometry
from ..core.geometry import Box, Shape


@lru_cache(maxsize=256)  # a model's layers are cut alike
def gap(region: Box, boxes: tuple[Box, ...]) -> Box | None:
    """Return a part of `region` that none of the boxes touches. They may overlap."""
    pending = [(region, list(boxes))] if geometry.volume(region) else []
    while pending:
        part, near = pending.pop()
        inside = [shared for box in near if (shared := geometry.intersect(box, part)) is not None]
        if not inside:
            return part
        if part not in inside:
            pending += [(half, inside) for half in reversed(_halves(part, inside))]
    return None


def _halves(region: Box, boxes: Sequence[Box]) -> list[Box]:
    """Cut a region at the middle one of the boxes' edges, on the first axis that has any."""
    for axis, (start, stop) in enumerate(region):
        if edges := sorted({edge for box in boxes for edge in box[axis]} - {start, stop}):
            middle = edges[len(edges) // 2]
            before, after = region[:axis], region[axis + 1 :]
            return [(*before, half, *after) for half in [(start, middle), (middle, stop)]]
    return []


def partly_filled(name: str, shape: Shape, places: Sequence[Box]) -> str:
    return (
        f"'{name}' is filled only in part: {_lack(shape, places)}; if that part is new, say so "
        "with a rule without a source, or with fill="
    )


def valueless(name: str, shape: Shape, places: Sequence[Box], is_meant: bool) -> str:
    """For a destination with no values to keep. `is_meant` says that a rule leaves the gap."""
    cover = "its sources cover only a part" if places else "it has no source"
    if is_meant:
        remedy = "; fill= gives the new elements a constant"
    elif places:
        remedy = f": {_lack(shape, places)}"
    else:
        remedy = "; add a rule that names its source, or initialise it first if it is new"
    return f"'{name}' has no values of its own, and {cover}{remedy}"


def uncomputed(name: str) -> str:
    return (
        f"'{name}' is never saved, as its module's constructor computes it, and on the meta "
        "device that gave no values; build that module on a real device, or put only the "
        "parameters on meta"
    )


def _lack(shape: Shape, places: Sequence[Box]) -> str:
    where = geometry.describe(gap(geometry.whole(shape), tuple(places)) or ())
    return f"nothing fills {where} of shape {list(shape)}, so a tensor or a rule is lacking"
