"""Names the formats that are not read, as files and as folders."""

import os

from ..core.errors import UnsupportedError, listed
from ..storage import signatures
from ..storage.store import Store

_OF_ORBAX = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "_sharding"}
_MOST_LOOKED_AT = 100


def check_file(store: Store, path: str) -> None:
    """Raise if a file that could not be opened is of another format, and so not damaged."""
    found = store.file(path).identify()
    folder, name = os.path.split(path)
    if name in _OF_ORBAX or (found and found.is_foreign and is_orbax(store, folder)):
        found = signatures.ORBAX
    if found and found.is_foreign:
        raise UnsupportedError(f"it is {found.description}", path) from None


def in_folder(store: Store, folder: str) -> str:
    """Return clauses that say what a folder with no checkpoint of ours has, or nothing."""
    names = store.names_in(folder)[:_MOST_LOOKED_AT]
    if is_orbax(store, folder):
        return f"; it is {signatures.ORBAX.description}"
    kinds: dict[str, list[str]] = {}
    for name in names:
        path = os.path.join(folder, name)
        found = signatures.ORBAX if is_orbax(store, path) else store.file(path).identify()
        if found and found.is_foreign:
            kinds.setdefault(found.description, []).append(name)
    return "".join(f"; in {listed(names, most=3)} it has {what}" for what, names in kinds.items())


def is_orbax(store: Store, folder: str) -> bool:
    return not _OF_ORBAX.isdisjoint(store.names_in(folder))
