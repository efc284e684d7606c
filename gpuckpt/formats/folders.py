"""Says which checkpoint a file belongs to, and so which checkpoints a folder holds."""

import os
import re

from ..storage.signatures import TORCH_SAVES
from ..storage.store import Store
from . import names
from .names import DATA, INDEX, SHARD, Location
from .safetensors.shard_sets import Indexes, numbered_set, ranked_set
from .tensorflow.graph import may_be_graph
from .tensorflow.table import is_table

_V1_NAME = re.compile(r".*\.ckpt(-[0-9]+)?(-[0-9]{5}-of-[0-9]{5})?", re.DOTALL)


def v1_shards(prefix: str, count: int) -> Location:
    pattern = f"{prefix}-?????-of-{count:05}"
    return Location("tf-v1", pattern, tuple(names.shard_paths(prefix, count)))


def saved_model(folder: str) -> Location:
    return Location("tf", os.path.join(folder, "variables", "variables"))


def owner(store: Store, path: str, indexes: Indexes) -> Location | None:
    """Return the checkpoint of a file, if its name or an index tells it."""
    folder, name = os.path.split(path)
    if name.endswith(".index"):
        return Location("tf", path.removesuffix(".index"))
    if match := DATA.fullmatch(path):
        return Location("tf", match[1])
    if re.fullmatch(r"(__[0-9]+)?\.metadata", name) or name.endswith(".distcp"):
        return Location("dcp", os.path.join(folder, names.DCP_METADATA))
    if INDEX.fullmatch(name):
        return Location("safetensors", path)
    if found := indexes.owner(path) or ranked_set(store, path):
        return found
    if name.endswith(names.SAFETENSORS) and (found := numbered_set(store, path)):
        return found
    if match := SHARD.fullmatch(path):
        return v1_shards(match[1], int(match[2]))
    return Location("safetensors", path, (path,)) if name.endswith(names.SAFETENSORS) else None


def checkpoints_in(store: Store, folder: str) -> dict[str, Location]:
    found: dict[str, Location] = {}
    claimed: set[str] = set()
    indexes = Indexes(store)
    for name in store.names_in(folder):
        path = os.path.join(folder, name)
        # macOS leaves a "._" file beside each one that it copies.
        if name.startswith("._") or path in claimed or name.endswith(".meta"):
            continue
        if len(indexes.claiming(path)) > 1:
            continue  # each of those indexes is found by its own name
        location = owner(store, path, indexes) or Location("tf-v1", path, (path,))
        if location.format == "tf-v1" and not _may_be_v1(store, path):
            continue
        if location.format == "dcp" and store.kind(path) != "file":
            continue
        claimed.update(location.files)
        if location.format == "tf" or location.path not in found:
            found[location.path] = location
    return found


def graphs_in(store: Store, folder: str) -> dict[str, Location]:
    paths = (os.path.join(folder, name) for name in store.names_in(folder) if name.endswith(".pb"))
    return {path: Location("tf-graph", path) for path in paths if may_be_graph(store.file(path))}


def _may_be_v1(store: Store, path: str) -> bool:
    """Say whether a file is a table, or is named like a checkpoint and so may be a broken one."""
    file = store.file(path)
    if file.fault or is_table(file):
        return not file.fault
    # Lightning calls its files .ckpt too.
    return bool(_V1_NAME.fullmatch(path)) and file.identify() not in TORCH_SAVES
