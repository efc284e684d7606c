"""The values of DCP's entries that are no tensors, such as the step and the learning rate."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..catalog import Catalog
from ..core.columns import filled
from ..core.errors import CheckpointError
from ..devices import HOST
from ..storage.signatures import ZIP
from . import loading

_LARGEST = 1 << 16  # bytes of an entry; a larger one is no setting


class Plain(NamedTuple):
    """Tells the value None from no value."""

    value: Any

    def __str__(self) -> str:
        return repr(self.value)


def plain_of(stored: bytes) -> Plain | None:
    """Return what a `torch.save` archive holds, if that is only data."""
    if len(stored) > _LARGEST or not stored.startswith(ZIP):
        return None
    from ..formats.pytorch import inert_pickle
    from ..formats.pytorch.malformed import MALFORMED
    from ..formats.pytorch.plain_values import plain
    from ..formats.pytorch.torch_archive import Archive

    try:
        return Plain(plain(inert_pickle.loads(Archive(stored).pickled())))
    except (CheckpointError, *MALFORMED):
        return None


def plain_entries(catalog: Catalog, names: Iterable[str]) -> dict[str, Plain]:
    """Read those of some sound tensors that hold plain values, unless they are damaged."""
    pickled = list(filter(catalog.is_pickled, names))
    if not pickled:
        return {}
    rows = catalog.rows(pickled)
    pieces = catalog.locate(rows, filled(len(rows)))
    small = [
        name
        for at, name in enumerate(pickled)
        if at not in pieces.faults and pieces.places.size[at] <= _LARGEST
    ]
    try:
        stored = loading.load(catalog, small, loading.Home(lambda _: HOST), None, True, None, False)
    except CheckpointError:  # `verify` says what is wrong
        return {}
    return {name: found for name, array in stored.items() if (found := plain_of(array.item()))}
