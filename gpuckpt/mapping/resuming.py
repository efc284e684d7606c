"""Tells a warm start, which needs no optimizer state, from a resumed run, which needs it all."""

from collections.abc import Iterable, Mapping
from functools import cache, partial

from ..catalog import Catalog
from ..catalog.training_state import KERAS_WEIGHTS, is_slot, of_optimizer, optimizer_of


def lost_state(
    catalog: Catalog, left: Mapping[str, str], used: Iterable[str], places: Iterable[str]
) -> dict[str, str]:
    """Return the entries of `left` whose optimizer the destination has.

    `left` maps the optimizer state without a destination to the names that the rules give it.
    `used` names the sources that have one, and `places` the destination's arrays and subtrees.
    """
    resumed = set()
    for name in filter(partial(of_optimizer, catalog), used):
        optimizer = optimizer_of(name)
        # One TF1 slot may be wanted for its own sake, but a counter only with the slots.
        if optimizer or not is_slot(name, catalog.names):
            resumed.add(optimizer)
    paths = [_dotted(place) for place in places if KERAS_WEIGHTS not in place]

    @cache
    def is_subtree(root: str) -> bool:
        prefix = _dotted(root)
        return any(path.startswith(prefix) for path in paths)

    lost = {}
    for name, target in left.items():
        optimizer = optimizer_of(name)
        # A rule may have renamed the optimizer, and kept the names within it.
        within = name.removeprefix(optimizer)
        root = target.removesuffix(within) if within != name else optimizer
        if optimizer in resumed or (
            optimizer and is_subtree(optimizer if root == target else root)
        ):
            lost[name] = target
    return lost


def _dotted(path: str) -> str:
    return path.replace("/", ".") + "."
