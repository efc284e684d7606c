"""The interface that each format fills."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from ..core.columns import Column, column
from ..core.errors import CheckpointError, UnknownTensorError, listed, suggest
from ..storage import hub_cache
from ..storage.files import File
from ..storage.store import LOCAL, Store
from .extent import UNCHECKED
from .records import UNDESCRIBED, Kind, Piece, StandIn, Variable
from .tables import Pieces, Tensors

_T = TypeVar("_T")
_R = TypeVar("_R")
_MOST_REPORTED = 100


class Catalog(ABC):
    """An open checkpoint of some format. Its methods may be called from several threads."""

    format: str
    path: str
    files: Sequence[File]
    names: Mapping[str, int]  # each tensor's row, counted from 0 in this order
    # Faults that hide some of the names, such as a lost shard. The rest can still be read.
    damage: Sequence[CheckpointError] = ()
    has_checksums = True
    store: Store = LOCAL
    metadata: Mapping[str, Any] = {}
    # Whether the metadata has a checksum of all the data, which ties the files to one save.
    stamp_covers_data = False

    @cached_property
    def tensors(self) -> Tensors:
        return self.describe()

    @abstractmethod
    def describe(self) -> Tensors:
        """Give every tensor's kind. This is asked once, through `tensors`."""

    @abstractmethod
    def piece(self, row: int, index: int) -> Piece:
        """Find the bytes of a sound tensor's slice, which is not empty. This may read a little."""

    def locate(self, rows: Column, indices: Column) -> Pieces:
        """Do the same for many slices. A format that has them in columns does it in one step."""
        pairs = list(zip(rows.tolist(), indices.tolist()))
        return Pieces.of(self.store.map(partial(_attempt, lambda pair: self.piece(*pair)), pairs))

    def narrowed(self, names: Collection[str]) -> "Catalog":
        """Return a catalog to read these tensors from, which may know nothing of the others.

        It shares this one's files. A format can so spare a few reads the cost of its listing.
        """
        return self

    def variable(self, name: str) -> Variable:
        return UNDESCRIBED

    def is_inferred(self, name: str) -> bool:
        """Say whether a tensor's shape is only the bounds of the slices that were found."""
        return False

    def is_pickled(self, name: str) -> bool:
        """Say whether a sound tensor is the bytes of an object that `torch.save` wrote."""
        return False

    def settings(self) -> Mapping[str, Any]:
        """Return the plain values that were saved among the tensors, such as a step's number."""
        # The metadata of safetensors is about the file, and may have a tied tensor's name as a key.
        return {} if "safetensors" in self.format else self.metadata

    def unread_objects(self) -> list[str]:
        return [key for key, value in self.metadata.items() if type(value) is StandIn]

    def key_paths(self) -> Mapping[str, tuple[str | int, ...]]:
        """Return the nested keys and list indices that were joined into each name, if known."""
        return {}

    def origin(self, name: str) -> "Catalog":
        """Return the catalog of the files that hold a tensor, where this one joins several."""
        return self

    def close(self) -> None:
        for file in self.files:
            file.close()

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

    # The rest is the same for every format.

    @cached_property
    def listing(self) -> list[str]:
        """The name in each row."""
        return list(self.names)

    def row(self, name: str) -> int:
        if (row := self.names.get(name)) is not None:
            return row
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
        hint = self.suggest(name)
        if self.damage:
            hint += f"; it may be in {self.damage[0]}"
        raise UnknownTensorError(f"not in the checkpoint{hint}", self.path, name)

    def rows(self, names: Collection[str]) -> Column:
        try:
            return column(map(self.names.__getitem__, names))
        except KeyError:
            return column(map(self.row, names))

    def kind(self, name: str) -> Kind:
        return self.kind_at(self.row(name))

    def kind_at(self, row: int) -> Kind:
        """Return a tensor's kind, or raise if its metadata is faulty."""
        tensors = self.tensors
        if row in tensors.faults:
            raise tensors.faults[row].copy().at(self.path, self.listing[row])
        return tensors.kinds[int(tensors.kind.item(row))]

    def check_complete(self) -> None:
        """Raise if names are hidden, as the rest would pass for the whole model."""
        if self.damage:
            raise CheckpointError.of([error.copy() for error in self.damage], self.path)

    def suggest(self, name: str) -> str:
        """Offer the stored names that `name` may have meant, also as a variable's name or path."""
        stem, meant = name.removesuffix(":0"), []
        for stored in self.names:
            variable = self.variable(stored)
            if stem == variable.name or stem in variable.aliases:
                meant.append(stored)
        if meant:
            return f"; that variable is stored as {listed(meant)}"
        return suggest(name, self.names)


class SlicewiseCatalog(Catalog):
    """For a format whose metadata has to be walked one tensor at a time."""

    @abstractmethod
    def kind_of(self, name: str) -> Kind:
        """Describe one of `names`, or raise if its metadata is faulty."""

    def describe(self) -> Tensors:
        known: dict[object, Kind] = {}

        def shared(name: str) -> Kind:
            kind = self.kind_of(name)
            return known.setdefault((kind.shape, kind.dtype, kind.boxes), kind)

        return Tensors.of([_attempt(shared, name) for name in self.names])


def merged_metadata(parts: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Merge the metadata of named files. A value that differs from the first is "FILE:KEY"."""
    merged: dict[str, Any] = {}
    for file, metadata in parts:
        for key, value in metadata.items():
            first = merged.setdefault(key, value)
            if first is not value and first != value:  # NaN differs from itself
                merged[f"{file}:{key}"] = value
    return merged


def checksums_prove_equal(a: Piece, b: Piece) -> bool:
    """Say whether two pieces lie alike in extents that have the same stored checksum."""
    ours, theirs = a.extent, b.extent
    return (
        ours.checksum == theirs.checksum != UNCHECKED
        and (ours.size, ours.codec) == (theirs.size, theirs.codec)
        and (a.offset, a.size, a.form) == (b.offset, b.size, b.form)
    )


def _attempt(function: Callable[[_T], _R], item: _T) -> _R | CheckpointError:
    try:
        return function(item)
    except CheckpointError as error:
        return error.at(item.path if isinstance(item, File) else None).detached()


def attempt_each(
    store: Store, function: Callable[[_T], _R], items: Sequence[_T]
) -> tuple[list[_R], list[CheckpointError]]:
    """Return the results for the items that are sound, and the faults of the others."""
    results = store.map(partial(_attempt, function), items)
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
