"""`TensorSliceReader`, over the engine's V1 catalog."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from ..api.checkpoint import Checkpoint, Path
from ..catalog import Extent, decode_name
from ..core import geometry, tiling
from ..core.dtypes import Array
from ..core.errors import CheckpointError
from ..core.lattices import bounds
from ..core.regions import Region, resolve
from ..formats import paths
from ..formats.one_save import check_disjoint
from ..formats.tensorflow.table import Found
from ..formats.tensorflow.v1 import Shard, V1Catalog, open_shard
from ..storage.files import File, MemoryFile
from ..storage.store import LOCAL
from .dtypes import DType, public_type
from .reader import CheckpointReader
from .shapes import TensorShape
from .tensor_slice import TensorSlice


class Table(ABC):
    """A map from keys to values: what `open_function` makes of a file's name."""

    @abstractmethod
    def get(self, key: bytes) -> bytes | None:
        """Return a key's value, or None."""


class SliceInfo(NamedTuple):
    slice: TensorSlice
    tag: str  # the file that holds it
    num_floats: int


class TensorSliceSet(NamedTuple):
    shape: TensorShape
    type: DType
    slices: dict[str, SliceInfo]


class _FileTable(Table):
    def __init__(self, path: str) -> None:
        self._table = open_shard(File(path))

    def get(self, key: bytes) -> bytes | None:
        return self._table.get(key)


class _ForeignShard:
    """Lets the catalog read from a caller's Table."""

    def __init__(self, file: File, opened: Table) -> None:
        self.file, self._table = file, opened

    def get(self, key: bytes) -> bytes | None:
        return self._table.get(key)

    def find(self, key: bytes) -> Found | None:
        if (value := self.get(key)) is None:
            return None
        return Found(Extent(MemoryFile(self.file.path, value), 0, len(value)), value, 0, len(value))


class TensorSliceReader:
    """Reads a V1 checkpoint, assembling sliced tensors.

    With a `preferred_shard`, only that file is opened until something is not found in it.
    """

    LOAD_ALL_SHARDS = -1
    Table = Table

    def __init__(
        self,
        filepattern: Path,
        open_function: Callable[[str], Table] | None = None,  # type: ignore[valid-type]
        preferred_shard: int = LOAD_ALL_SHARDS,
    ) -> None:
        self._pattern = os.fsdecode(filepattern)
        location = paths.resolve(self._pattern)
        if location.format != "tf-v1":
            raise CheckpointError("it is not a V1 checkpoint; use load_checkpoint", self._pattern)
        self._files = LOCAL.files(location.files)
        self._is_loose = location.is_loose
        self._open_function = open_function
        self._shards: dict[File, Shard] = {}
        self._lock = threading.Lock()
        preferred = 0 <= preferred_shard < len(self._files)
        self._load([self._files[preferred_shard]] if preferred else self._files)
        if error := self.status():
            raise error

    @staticmethod
    def open_table(filename: Path) -> Table:  # type: ignore[valid-type]
        """Open one file as a Table, for an `open_function` to wrap."""
        return _FileTable(os.fsdecode(filename))

    def filepattern(self) -> str:
        return self._pattern

    def num_files(self) -> int:
        return len(self._files)

    def status(self) -> CheckpointError | None:
        """Return the error of a shard that was loaded after the constructor, if there is one."""
        damage = self._catalog.damage
        return CheckpointError.of(damage, self._pattern) if damage else None

    def has_tensor(self, name: str) -> tuple[TensorShape, DType] | None:
        """Return a tensor's full shape and its dtype, or None if there is no such tensor."""
        if name not in self._checkpoint:
            self._load_rest()
        if name not in self._checkpoint:
            return None
        kind = self._catalog.kind(name)
        return TensorShape(kind.shape), public_type(kind.dtype)

    def tensors(self) -> dict[str, TensorSliceSet]:
        """Return the slices of each tensor in the loaded shards."""
        sets, catalog = {}, self._catalog
        for name in self._checkpoint:
            kind = catalog.kind(name)
            infos = [
                SliceInfo(TensorSlice(stored), path, geometry.volume(box))
                for (stored, path), box in zip(catalog.stored_slices(name), kind.boxes)
            ]
            by_text = {str(info.slice): info for info in infos}
            sets[name] = TensorSliceSet(TensorShape(kind.shape), public_type(kind.dtype), by_text)
        return sets

    def get_tensor(self, name: str, device: str = "cpu") -> Array:
        """Return a whole tensor, as an array of any rank."""
        return self.copy_slice_data(name, None, device=device)

    def copy_slice_data(
        self, name: str, region: Region, *, device: str = "cpu", out: Array | None = None
    ) -> Array:
        """Return any slice of a tensor, given as a TensorSlice, its text or a numpy index."""
        if len(self._catalog.files) < len(self._files) and self.has_tensor(name):
            kind = self._catalog.kind(name)
            if tiling.find_fault(bounds(resolve(region, kind.shape)[0]), kind.boxes):
                self._load_rest()
        return self._checkpoint.read(
            name, region, device=device if out is None else "auto", out=out
        )

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return CheckpointReader(self._checkpoint).get_variable_to_shape_map()

    def get_variable_to_data_type_map(self) -> dict[str, DType]:
        return CheckpointReader(self._checkpoint).get_variable_to_dtype_map()

    def debug_string(self) -> str:
        return decode_name(CheckpointReader(self._checkpoint).debug_string())

    def _load_rest(self) -> None:
        with self._lock:
            if len(self._catalog.files) < len(self._files):
                self._load(self._files)

    def _load(self, files: list[File]) -> None:
        catalog = V1Catalog(LOCAL, self._pattern, files, self._shard)
        if self._is_loose:
            check_disjoint(catalog)
        self._checkpoint, self._catalog = Checkpoint(catalog), catalog

    def _shard(self, file: File) -> Shard:
        if file not in self._shards:
            if self._open_function:
                self._shards[file] = _ForeignShard(file, self._open_function(file.path))
            else:
                self._shards[file] = open_shard(file)
        return self._shards[file]
