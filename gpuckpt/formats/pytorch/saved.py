"""The catalog of one `torch.save` file, or of shards with or without a Hugging Face index."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...catalog import Catalog, gather_shards
from ...catalog.base import merged_metadata
from ...core.errors import CheckpointError
from ...storage.files import File
from ...storage.store import Store
from ..names import Location
from ..safetensors.shard_sets import ABSENT, omitted_shards, read_index
from .nests import Contents
from .placed import Placed, PlacedCatalog, placed_whole
from .torch_file import TorchFile


class _Shard(NamedTuple):
    file: File
    tensors: dict[str, Placed]
    values: dict[str, Any]
    has_checksums: bool


def _read_shard(store: Store, numbers: dict[File, int], file: File) -> _Shard:
    saved, number = TorchFile(store, file), numbers[file]
    contents = Contents(saved.root, saved.pickle_size)
    tensors: dict[str, Placed] = {}
    for name, call in contents.tensors.items():
        if call is None:
            cause = "two tensors have this name once their keys are joined"
            tensors[name] = CheckpointError(cause, file.path), ()
        else:
            tensors[name] = placed_whole(saved, number, call)
    return _Shard(file, tensors, contents.values, saved.has_checksums)


class TorchCatalog(PlacedCatalog):
    format = "torch"

    def __init__(
        self, store: Store, path: str, files: Sequence[File], homes: dict[str, str]
    ) -> None:
        """`homes` gives the file that an index names for each tensor."""
        self.path, self.files = path, files
        numbers = {file: number for number, file in enumerate(files)}
        shards, damage = gather_shards(store, path, files, partial(_read_shard, store, numbers))
        self.damage = [*damage, *omitted_shards(store, path, set(homes.values()))]
        self.has_checksums = all(shard.has_checksums for shard in shards)
        self.metadata = merged_metadata(
            (os.path.basename(shard.file.path), shard.values) for shard in shards
        )
        self._repeated: dict[str, list[File]] = {}
        tensors = shards[0].tensors if len(files) == 1 else self._merged(shards, homes)
        broken = {error.file for error in damage}
        for name, home in homes.items():
            if name not in tensors and name not in self.metadata and home not in broken:
                tensors[name] = CheckpointError(ABSENT, home), ()
        self.tabulate(tensors)

    def _merged(self, shards: Sequence[_Shard], homes: dict[str, str]) -> dict[str, Placed]:
        tensors: dict[str, Placed] = {}
        holders: dict[str, File] = {}
        for file, own, _, _ in shards:
            for name, placed in own.items():
                if homes.get(name, file.path) != file.path:
                    continue
                if (first := holders.setdefault(name, file)) is not file:
                    self._repeated.setdefault(name, [first]).append(file)
                    cause = f"{os.path.basename(first.path)} holds it too; are two saves mixed?"
                    placed = CheckpointError(cause, file.path), ()
                tensors[name] = placed
        return tensors

    def holders(self, name: str) -> Sequence[File]:
        return self._repeated.get(name, ())


def open_catalog(store: Store, location: Location) -> Catalog:
    if location.files:
        return TorchCatalog(store, location.path, store.files(location.files), {})
    index = store.file(location.path)
    homes = read_index(index)
    if not homes:
        raise CheckpointError("the index names no tensors")
    catalog = TorchCatalog(store, location.path, store.files(sorted(set(homes.values()))), homes)
    index.check_unchanged()
    return catalog
