"""Says which files belong together: those of an index, a numbered set, or DCP's ranks.

Hugging Face's libraries shard safetensors and `torch.save` files alike.

index  {"weight_map": {tensor: file}}; its "total_size" is often wrong, and is not used
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...core.errors import CheckpointError, NotFoundError, listed
from ...storage.files import File
from ...storage.store import Store
from ..names import (
    INDEX,
    MAX_SHARDS,
    RANKED,
    SAFETENSORS,
    TORCH_INDEX,
    Location,
    check_inside,
    index_paths,
    ranked_name,
)
from .bounded_json import JsonReader

ABSENT = "the index puts it here, but it is absent"
_NUMBERED = re.compile(
    r"(?P<before>.*[-_.])(?P<number>[0-9]{1,6})"
    r"(?P<after>[-_]of[-_](?P<count>[0-9]{1,6})(\.\w+)?\.(safetensors|bin))",
    re.DOTALL,
)
_PART = re.compile(r"(model|weights|shard|part)(\.\w+)*[-_.]$")
_NEIGHBOURS = 100
_RANKS_ASKED = 8


class _Family(NamedTuple):
    index_name: re.Pattern[str]
    stem: str  # of the usual name
    suffix: str


_FAMILIES = {
    "safetensors": _Family(INDEX, "model", SAFETENSORS),
    "torch": _Family(TORCH_INDEX, "pytorch_model", ".bin"),
}


def read_index(file: File) -> dict[str, str]:
    """Return the path of the file that an index gives for each tensor."""
    weights = JsonReader().read(file, 0, file.size).get("weight_map")
    if not isinstance(weights, dict) or not all(isinstance(f, str) for f in weights.values()):
        raise CheckpointError("the index has no weight_map from names to files")
    if len(names := set(weights.values())) > MAX_SHARDS:
        raise CheckpointError(f"the index names {len(names):,} files; the limit is {MAX_SHARDS:,}")
    folder = os.path.dirname(file.path)
    # Without "./" in it, a path is spelled as a listing of the folder spells it.
    paths = {name: os.path.join(folder, os.path.normpath(check_inside(name))) for name in names}
    return {tensor: paths[name] for tensor, name in weights.items()}


def _set_of(path: str) -> str | None:
    """Return the pattern of the set, numbered or of ranks, that a file's name puts it in."""
    if _is_ranked(path):
        return os.path.join(os.path.dirname(path), "shard-*" + SAFETENSORS)
    match = _NUMBERED.fullmatch(path)
    return f"{match['before']}*{match['after']}" if match else None


def _is_ranked(path: str) -> bool:
    return bool(RANKED.fullmatch(os.path.basename(path)))


def with_all_ranks(store: Store, named: Collection[str]) -> list[str]:
    """Complete an index's files. It gives one for each tensor, but DCP's ranks each hold a part."""
    ranked = min(filter(_is_ranked, named), default=None)
    ranks = ranked_set(store, ranked) if ranked else None
    return sorted({*named, *(ranks.files if ranks else ())})


def numbered_set(store: Store, path: str) -> Location | None:
    """Return the set that a file without an index is in, if its name says that it is in one."""
    whole, match = _whole_set(store, path), _NUMBERED.fullmatch(path)
    if not whole or not match or len(match["number"]) >= 5:
        return whole
    # Whole models are numbered like this too, as in epoch-3-of-10, and have the same tensors.
    others = (file for file in whole.files[:_NEIGHBOURS] if file != path)
    if whole.format == "safetensors" and (other := next(filter(store.kind, others), None)):
        return None if _tensors_in(store, path) & _tensors_in(store, other) else whole
    return whole if _PART.search(match["before"]) else None


def _tensors_in(store: Store, path: str) -> set[str]:
    file = store.file(path)
    try:
        header = JsonReader().read(file, 8, int.from_bytes(file.read(0, 8), "little"))
    except CheckpointError:  # which opening the set reports
        return set()
    return set(header) - {"__metadata__"}


def _whole_set(store: Store, path: str) -> Location | None:
    """Return all the files of the set that one like `model-00001-of-00002.safetensors` is in."""
    if not (match := _NUMBERED.fullmatch(path)):
        return None
    count, width = min(int(match["count"]), MAX_SHARDS), len(match["number"])

    def member(number: int) -> str:
        return f"{match['before']}{number:0{width}}{match['after']}"

    if match["number"][0] != "0" and not store.kind(member(1)):
        width = 1  # 10-of-12 does not show whether the first is 01 or 1
    numbers = range(1, count + 1)
    if store.kind(member(0)):  # some writers count from 0, and of those some end at the count
        numbers = range(count + bool(store.kind(member(count))))
    files = tuple(map(member, numbers))
    if path not in files:
        return None
    digits = "?" * width if width >= len(str(count)) else "*"
    format = "safetensors" if path.endswith(SAFETENSORS) else "torch"
    return Location(format, f"{match['before']}{digits}{match['after']}", files)


def omitted_shards(
    store: Store, index: str, named: Collection[str], may_skip: bool = False
) -> Iterator[CheckpointError]:
    """Yield a fault for the first numbered set of which an index names only a part.

    If its writer `may_skip` numbers, only the files that exist count.
    """
    members = {_set_of(path): path for path in sorted(named) if not _is_ranked(path)}
    for path in members.values():
        whole = _whole_set(store, path)
        omitted = [file for file in whole.files if file not in named] if whole else []
        if omitted := list(filter(store.kind, omitted)) if may_skip else omitted:
            yield CheckpointError(
                f"the index omits {listed(map(os.path.basename, omitted))} of its numbered "
                "shards; copy or download the index and every shard of the same save",
                index,
            )
            return


class _Index(NamedTuple):
    path: str
    claimed: frozenset[str] | None  # files and patterns of sets; None if it cannot be read


class Indexes:
    """Finds the index that claims a file. Each folder's indexes are read once."""

    def __init__(self, store: Store, format: str = "safetensors") -> None:
        self._store, self._format, self._family = store, format, _FAMILIES[format]
        self._listed: dict[str, list[str]] = {}
        self._read: dict[str, _Index] = {}

    def claiming(self, path: str) -> list[str]:
        """Return the indexes that name a file, or another file of its numbered set."""
        expected = _expected_indexes(path, self._family.suffix)
        nearby = self._in_folder(os.path.dirname(path), expected)
        indexes = [self._index(index) for index in nearby]
        marks = {path, _set_of(path)}
        found = [index.path for index in indexes if index.claimed and index.claimed & marks]
        if not found and path.endswith(self._family.suffix):
            # An index that cannot be read may have named the file. Opening it reports the cause.
            found = [index.path for index in indexes if index.claimed is None][:1]
        return [index for index in expected if index in found][:1] or found

    def owner(self, path: str) -> Location | None:
        found = self.claiming(path)
        if len(found) > 1:
            choices = listed(map(os.path.basename, found))
            raise NotFoundError(f"several indexes name it; open one of {choices}", path)
        return Location(self._format, found[0]) if found else None

    def _in_folder(self, folder: str, expected: list[str]) -> list[str]:
        store = self._store
        if store.can_list and folder not in self._listed:
            # A caller may be allowed to read files in a folder that it may not list.
            with contextlib.suppress(CheckpointError):
                names = filter(self._family.index_name.fullmatch, store.names_in(folder))
                self._listed[folder] = [os.path.join(folder, name) for name in names]
        if folder in self._listed:
            return self._listed[folder]
        usual = os.path.join(folder, f"{self._family.stem}{self._family.suffix}.index.json")
        return [index for index in dict.fromkeys([*expected, usual]) if self._is_there(index)]

    def _is_there(self, path: str) -> bool:
        return self._store.kind(path) == "file"

    def _index(self, path: str) -> _Index:
        if path not in self._read:
            try:
                files = set(read_index(self._store.file(path)).values())
                claimed = frozenset([*files, *filter(None, map(_set_of, files))])
            except CheckpointError:
                claimed = None
            self._read[path] = _Index(path, claimed)
        return self._read[path]


def _expected_indexes(path: str, suffix: str) -> list[str]:
    match = _NUMBERED.fullmatch(path)
    stem = (match["before"][:-1] if match else path).removesuffix(suffix)
    return index_paths(stem, suffix)


def ranked_set(store: Store, path: str) -> Location | None:
    """Return the files of all DCP's ranks, given one of them."""
    folder, name = os.path.split(path)
    if not (match := RANKED.fullmatch(name)):
        return None
    known = store.names_in(folder) if store.can_list else _ask_for_ranks(store, folder, match)
    ranked = tuple(os.path.join(folder, other) for other in known if RANKED.fullmatch(other))
    return Location("safetensors", os.path.join(folder, "shard-*" + SAFETENSORS), ranked or (path,))


def _ask_for_ranks(store: Store, folder: str, given: re.Match[str]) -> list[str]:
    """Find DCP's files by asking for each, since one that is missed would shrink the tensors."""
    found: list[str] = []
    count = int(given[3])
    for first in range(1, MAX_SHARDS, _RANKS_ASKED):
        ranks = range(first, first + _RANKS_ASKED)
        asked = [ranked_name(rank, n, count) for rank in ranks for n in range(1, count + 1)]
        files = store.files([os.path.join(folder, name) for name in asked])
        for file in files:
            store.check_rank_is_known(file.path)
        present = [name for name, file in zip(asked, files) if not file.fault]
        found += present
        if not present and first > int(given[1]):
            break
    return found
