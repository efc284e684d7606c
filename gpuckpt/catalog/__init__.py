"""What a format says about a checkpoint: which tensors it has, and where their bytes lie.

The records are named tuples, since a checkpoint may need hundreds of thousands of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..core.crc import CRC32C, Crc
from ..core.dtypes import DType, HostArray
from ..core.errors import CheckpointError
from ..core.geometry import Box, Shape
from ..storage import hub_cache
from ..storage.files import File
from ..storage.store import LOCAL, Store

if TYPE_CHECKING:
    from .stream import Stream

_T = TypeVar("_T")
_R = TypeVar("_R")
_MOST_REPORTED = 100

# As a checksum: the extent is part of a larger one, so its checksum is noted and not judged.
PARTIAL = -1

# Reads a piece's stored bytes from the stream and yields its elements, in flat batches.
Decoder: TypeAlias = Callable[["Stream", DType, int], Iterator[HostArray]]


class Entry(NamedTuple):
    """A tensor. Each of its boxes lies within its shape, but they may overlap or leave gaps."""

    name: str
    shape: Shape
    dtype: DType
    boxes: tuple[Box, ...]


class Extent(NamedTuple):
    """A range of a file under one checksum: the unit that is read and verified."""

    file: File
    offset: int
    size: int
    checksum: int | None  # unmasked
    inflate: Callable[[bytes], bytes] | None = None
    crc: Crc = CRC32C


class Piece(NamedTuple):
    """One stored box of a tensor: the unit that is copied.

    `offset` and `size` count bytes within the extent, after inflation. Without a decoder they
    hold the row-major little-endian items. Pieces that share an Extent object never overlap.
    """

    box: Box
    extent: Extent
    offset: int
    size: int
    decoder: Decoder | None = None
    fills: bool = False  # whether the decoder may make many values from few bytes
    strides: Shape | None = None  # in bytes, for raw items that are not row-major


class Variable(NamedTuple):
    """What a checkpoint says about the variable behind a tensor."""

    name: str | None = None
    aliases: tuple[str, ...] = ()
    is_slot: bool = False
    node: int | None = None  # its number in the object graph
    of_optimizer: bool = False  # a slot, a counter or a setting


KIND, FILE, OFFSET, SIZE, CHECKSUM = range(5)


class Plains(NamedTuple):
    """The tensors that are one raw extent each, within their files, as a table of int64.

    Its columns are the index in `kinds`, the index in `Catalog.files`, the offset, the size and
    the masked CRC32C (or -1). A row of size 0 says nothing, and neither does a missing one.
    """

    rows: Mapping[str, int]
    kinds: Sequence[tuple[Shape, DType]]
    table: HostArray


class Catalog(ABC):
    """An open checkpoint of some format. Its methods may be called from several threads."""

    format: str
    path: str
    files: Sequence[File]
    names: Collection[str]
    # Faults that hide some of the names, such as a lost shard. The rest can still be read.
    damage: Sequence[CheckpointError] = ()
    has_checksums = True
    store: Store = LOCAL
    metadata: Mapping[str, Any] = {}
    # Whether the metadata has a checksum of all the data, which ties the files to one save.
    stamp_covers_data = False

    @abstractmethod
    def entry(self, name: str) -> Entry:
        """Describe one of `names`, or raise if its metadata is faulty."""

    @abstractmethod
    def locate(self, entry: Entry, index: int) -> Piece:
        """Find the bytes of `entry.boxes[index]`, which is not empty. This may read a little."""

    @cached_property
    def plains(self) -> Plains:
        """Say the same of many tensors in one cheap step. This is optional."""
        return Plains({}, (), np.empty((0, 5), np.int64))

    def variable(self, name: str) -> Variable:
        return Variable()

    def audit(self) -> list[CheckpointError]:
        """Make the checks of whole files that are too slow for a load. Returns the faults."""
        return attempt_each(self.store, hub_cache.check_digest, self.files)[1]

    @property
    def stamp(self) -> bytes:
        """A digest of the stored metadata, or nothing. Copies of a checkpoint have the same."""
        return b""

    @property
    def may_mix_saves(self) -> bool:
        """Whether a file from another save of the same model would pass every check."""
        return len(self.files) > 1 and not self.stamp_covers_data

    def holders(self, name: str) -> Sequence[File]:
        """Return the files that list a tensor, in a format whose files each have their own list."""
        return ()

    def is_inferred(self, name: str) -> bool:
        """Say whether a tensor's shape is only the bounds of the slices that were found."""
        return False


def attempt_each(
    store: Store, function: Callable[[_T], _R], items: Sequence[_T]
) -> tuple[list[_R], list[CheckpointError]]:
    """Return the results for the items that are sound, and the faults of the others."""

    def attempt(item: _T) -> _R | CheckpointError:
        try:
            return function(item)
        except CheckpointError as error:
            return error.at(item.path if isinstance(item, File) else None).detached()

    results = store.map(attempt, items)
    sound = [result for result in results if not isinstance(result, CheckpointError)]
    return sound, [result for result in results if isinstance(result, CheckpointError)]


def gather_shards(
    store: Store, path: str, files: Sequence[File], read: Callable[[File], _R]
) -> tuple[list[_R], list[CheckpointError]]:
    """Read each shard's metadata, and raise only if no shard can be read."""
    sound, damage = attempt_each(store, read, files)
    if (more := len(damage) - _MOST_REPORTED) > 0:
        cause = f"{more:,} more of its {len(files):,} shards cannot be read"
        damage[_MOST_REPORTED:] = [CheckpointError(cause, path)]
    if damage and not sound:
        raise CheckpointError.of(damage, path)
    return sound, damage


def decode_name(stored: bytes) -> str:
    return stored.decode("utf-8", "surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")
