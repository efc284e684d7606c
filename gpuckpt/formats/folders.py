"""Says which checkpoint a file belongs to, and so which checkpoints a folder holds."""

import os
import re

from ..store import Store
from . import names
from .graph import may_be_graph
from .names import DATA, NUMBERED, RANKED, SHARD, Location
from .table import is_table

_V1_NAME = re.compile(r".*\.ckpt(-[0-9]+)?(-[0-9]{5}-of-[0-9]{5})?", re.DOTALL)
_RANKS_ASKED = 8


def v1_shards(prefix: str, count: int) -> Location:
    pattern = f"{prefix}-?????-of-{count:05}"
    return Location("tf-v1", pattern, tuple(names.shard_paths(prefix, count)))


def saved_model(folder: str) -> Location:
    return Location("tf", os.path.join(folder, "variables", "variables"))


def owner(store: Store, path: str) -> Location | None:
    """Return the checkpoint of a file whose name tells it."""
    folder, name = os.path.split(path)
    if name.endswith(".index"):
        return Location("tf", path.removesuffix(".index"))
    if match := DATA.fullmatch(path):
        return Location("tf", match[1])
    if match := SHARD.fullmatch(path):
        return v1_shards(match[1], int(match[2]))
    if name == names.DCP_METADATA or name.endswith(".distcp"):
        return Location("dcp", os.path.join(folder, names.DCP_METADATA))
    if re.search(r"\.safetensors\.index(\.\w+)?\.json$", name):
        return Location("safetensors", path)
    if match := RANKED.fullmatch(name):
        known = store.names_in(folder) if store.can_list else _ranks(store, folder, match)
        ranked = (os.path.join(folder, n) for n in known if RANKED.fullmatch(n))
        pattern = os.path.join(folder, "shard-*" + names.SAFETENSORS)
        return Location("safetensors", pattern, tuple(ranked) or (path,))
    if match := NUMBERED.fullmatch(path):
        return _numbered(store, path, match[1], match[3])
    return Location("safetensors", path, (path,)) if name.endswith(names.SAFETENSORS) else None


def _ranks(store: Store, folder: str, given: re.Match[str]) -> list[str]:
    """Find DCP's files by asking for each, since one that is missed would shrink the tensors."""
    found: list[str] = []
    count = int(given[3])
    for first in range(1, names.MAX_SHARDS, _RANKS_ASKED):
        ranks = range(first, first + _RANKS_ASKED)
        asked = [names.ranked_name(r, n, count) for r in ranks for n in range(1, count + 1)]
        files = store.files([os.path.join(folder, name) for name in asked])
        found += (present := [name for name, file in zip(asked, files) if not file.fault])
        if not present and first > int(given[1]):
            break
    return found


def _numbered(store: Store, path: str, stem: str, count: str) -> Location:
    # The index of a variant such as model.fp16-00001-of-00002 is model.safetensors.index.fp16.json.
    base, dot, variant = stem.rpartition(".")
    for index in (stem + names.SAFETENSORS_INDEX, f"{base}.safetensors.index{dot}{variant}.json"):
        if store.kind(index) and os.path.basename(path).encode() in _start_of(store, index):
            return Location("safetensors", index)
    numbers = range(1, min(int(count), names.MAX_SHARDS) + 1)
    if store.kind(f"{stem}-00000-of-{count}{names.SAFETENSORS}"):  # some writers count from 0
        numbers = range(len(numbers) + bool(store.kind(f"{stem}-{count}-of-{count}.safetensors")))
    files = tuple(f"{stem}-{number:05}-of-{count}{names.SAFETENSORS}" for number in numbers)
    return Location("safetensors", f"{stem}-?????-of-{count}{names.SAFETENSORS}", files or (path,))


def _start_of(store: Store, path: str) -> bytes:
    file = store.file(path)
    return file.read(0, min(file.size, 1 << 26))


def checkpoints_in(store: Store, folder: str) -> dict[str, Location]:
    found: dict[str, Location] = {}
    claimed: set[str] = set()
    for name in store.names_in(folder):
        path = os.path.join(folder, name)
        numbered = NUMBERED.fullmatch(name)
        # macOS leaves a "._" file beside each one that it copies.
        if name.startswith("._") or path in claimed or name.endswith(".meta"):
            continue
        if numbered and (family := f"{numbered[1]}/{numbered[3]}") in claimed:
            continue
        location = owner(store, path) or Location("tf-v1", path, (path,))
        if location.format == "tf-v1" and not _may_be_v1(store, path):
            continue
        if location.format == "dcp" and store.kind(path) != "file":
            continue
        claimed.update(location.files, [family] if numbered else [])
        if location.format == "tf" or location.path not in found:
            found[location.path] = location
    return found


def graphs_in(store: Store, folder: str) -> dict[str, Location]:
    paths = (os.path.join(folder, name) for name in store.names_in(folder) if name.endswith(".pb"))
    return {path: Location("tf-graph", path) for path in paths if may_be_graph(store.file(path))}


def _may_be_v1(store: Store, path: str) -> bool:
    """Say whether a file is a table, or is named like a checkpoint and so may be a broken one."""
    file = store.file(path)
    return not file.fault and bool(_V1_NAME.fullmatch(path) or is_table(file))
