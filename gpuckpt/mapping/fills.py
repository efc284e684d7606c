"""The constants that rules put into destinations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core import geometry, lattices, regions
from ..core.dtypes import HostArray, scalar
from ..core.errors import MismatchError
from ..core.lattices import Lattice
from ..engine import Targets
from ..engine.filling import Constant, fill
from .feeds import Target, Windows
from .route import view_of
from .rules import Rule


class Fill(NamedTuple):
    place: Lattice
    item: HostArray
    is_background: bool  # sources and the other fills then overwrite parts of it


def fill_of(rule: Rule, name: str, target: Target) -> Fill:
    """Return what a rule's `fill` writes, or raise MismatchError."""
    assert rule.fill is not None
    if (item := scalar(rule.fill, target.dtype)) is None:
        raise MismatchError(f"fill={rule.fill} is not a value of '{name}', which is {target.dtype}")
    if not rule.fills_region:
        return Fill(lattices.whole(target.shape), item, True)
    try:
        place, shape = regions.resolve(rule.into, target.shape)
    except ValueError as error:
        raise MismatchError(f"for the fill of '{name}', {error}") from None
    if 0 in shape and 0 not in target.shape:
        what = f"{rule.into} selects nothing of shape {list(target.shape)}"
        raise MismatchError(f"for the fill of '{name}', the region {what}")
    return Fill(place, item, False)


def fill_windows(fills: Mapping[int, Sequence[Fill]], windows: Windows, targets: Targets) -> None:
    """Write the fills of each window's destination. Do this before any source is read."""
    if not fills:
        return
    backgrounds, others = list[Constant](), list[Constant]()
    for at in np.isin(windows.destination, list(fills)).nonzero()[0].tolist():
        box, layout = windows.boxes[windows.kind[at]], windows.layouts[windows.kind[at]]
        for each in fills[windows.destination.item(at)]:
            if (view := view_of(each.place, box, layout.strides)) is not None:
                view = view._replace(region=geometry.relative(view.region, view.region))
                constants = backgrounds if each.is_background else others
                constants.append(Constant(at, view, each.item))
    fill(targets, backgrounds)
    fill(targets, others)
