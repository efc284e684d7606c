"""Finds what some lattices leave uncovered, and words that for a destination."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from ..core import lattices
from ..core.geometry import Shape
from ..core.lattices import Lattice


@lru_cache(maxsize=256)  # a model's layers are cut alike
def gap(shape: Shape, covers: tuple[Lattice, ...]) -> Lattice | None:
    """Return some elements of a shape that none of the covers has. They may overlap."""
    return None if 0 in shape else _gap_in(lattices.whole(shape), covers)


def _gap_in(part: Lattice, near: Sequence[Lattice]) -> Lattice | None:
    inside = [shared for each in near if (shared := lattices.intersect(each, part)) is not None]
    if not inside:
        return part
    if part not in inside:
        for axis, indices in _pieces(part, inside):
            if (found := _gap_in((*part[:axis], indices, *part[axis + 1 :]), inside)) is not None:
                return found
    return None


def _pieces(part: Lattice, inside: Sequence[Lattice]) -> Iterator[tuple[int, range]]:
    """Cut one axis: at the middle one of the covers' edges, or if there are none, by a step."""
    for axis, indices in enumerate(part):
        if edges := sorted({edge for each in inside for edge in _edges(each[axis], indices)}):
            middle = edges[len(edges) // 2]
            yield from [(axis, indices[:middle]), (axis, indices[middle:])]
            return
    count, axis = min(
        (own.step // part[axis].step, axis)
        for each in inside
        for axis, own in enumerate(each)
        if own != part[axis]
    )
    for first in range(count):
        yield axis, part[axis][first::count]


def _edges(own: range, indices: range) -> Iterator[int]:
    """Yield the positions in `indices` where `own` begins and ends, if it could have gone on."""
    step = own.step if len(own) > 1 else indices.step
    if own[0] - step >= indices[0]:
        yield indices.index(own[0])
    if own[-1] + step <= indices[-1]:
        yield indices.index(own[-1]) + 1


def partly_filled(name: str, shape: Shape, places: Sequence[Lattice]) -> str:
    return (
        f"'{name}' is filled only in part: {_lack(shape, places)}; if that part is new, say so "
        "with a rule without a source, or with fill="
    )


def valueless(name: str, shape: Shape, places: Sequence[Lattice], is_meant: bool) -> str:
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


def _lack(shape: Shape, places: Sequence[Lattice]) -> str:
    where = lattices.describe(gap(shape, tuple(places)) or ())
    return f"nothing fills {where} of shape {list(shape)}, so a tensor or a rule is lacking"
