"""The public way to read: `open`, `load` and `Checkpoint`."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

import numpy.typing as npt

from .. import devices, formats
from ..catalog import Catalog, Entry, attempt_each
from ..core import geometry, regions
from ..core.dtypes import Array, NumpyDType, after_cast, cast_target
from ..core.errors import (
    CheckpointError,
    MismatchError,
    UnknownTensorError,
    listed,
    releases_on_error,
    suggest,
)
from ..devices.host import HOST
from ..engine import shortcut, targets
from ..engine.execute import Progress, execute
from ..engine.plan import Selection, select
from ..mapping.misfits import misfit
from ..mapping.training_state import is_optimizer_state, is_slot
from ..storage.store import store_of

Path: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's metadata."""

    name: str
    shape: tuple[int, ...]
    dtype: NumpyDType  # of the array that reading gives
    stored_dtype: str  # the file's word, which tells "string" from "variant", "qint8" from "int8"
    slices: tuple[tuple[slice, ...], ...]  # a numpy index for each saved slice
    variable_name: str | None = None  # the variable's own name, where an object graph gives one
    aliases: tuple[str, ...] = ()  # the other paths to a tied variable
    is_optimizer_slot: bool = False
    shape_is_inferred: bool = False  # from the slices found, because the format does not store it

    @property
    def nbytes(self) -> int:
        """The size of the array. For strings and variants, that counts only the references."""
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint(Mapping[str, TensorInfo]):
    """An open checkpoint: a mapping from names to metadata, which any thread may read from."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog  # for the package's own layers; not part of the interface
        self._closed = False
        self._reads = itertools.count()
        self.path = catalog.path
        self.format = catalog.format

    @property
    def has_checksums(self) -> bool:
        """False if the format has none, or if anything read so far was saved without them."""
        return self.catalog.has_checksums

    @property
    def metadata(self) -> dict[str, Any]:
        """What the files say besides their tensors: safetensors' `__metadata__`."""
        return dict(self.catalog.metadata)

    def __getitem__(self, name: str) -> TensorInfo:
        _, shape, dtype, boxes = self.entry(name)
        slices = tuple(map(geometry.as_slices, boxes))
        own_name, aliases, slot, _, _ = self.catalog.variable(name)
        slot = slot or is_slot(name, self.catalog.names)
        about = own_name, aliases, slot, self.catalog.is_inferred(name)
        return TensorInfo(name, shape, dtype.numpy, dtype.name, slices, *about)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (a miss looks for near names)

    def __contains__(self, name: object) -> bool:
        return name in self.catalog.names

    def __iter__(self) -> Iterator[str]:
        self._check_complete()
        return iter(self.catalog.names)

    def __len__(self) -> int:
        self._check_complete()
        return len(self.catalog.names)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self.catalog.names)} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the files. The metadata stays available."""
        self._closed = True
        for file in self.catalog.files:
            file.close()

    @releases_on_error
    def read(
        self,
        name: str,
        region: regions.Region = None,
        *,
        device: str = "auto",
        dtype: npt.DTypeLike | None = None,
        out: Array | None = None,
        verify: bool = True,
        progress: Progress | None = None,
    ) -> Array:
        """Read a tensor, or a region of it, into a new array or into `out`.

        >>> ckpt.read("emb", np.s_[1000:2000, :], device="cuda:1", dtype="bfloat16")

        `out` may have any strides. It sets the device and the dtype.
        """
        self._check_open()
        cast = cast_target(dtype)
        as_stored = region is None and out is None and cast is None and not progress
        # The shortcut first describes every tensor, which a single read does not repay.
        if as_stored and next(self._reads) and devices.choose(device) is HOST:
            array = shortcut.read(self.catalog, name, verify)
            if array is not None:
                return array
        entry = self.entry(name)
        box, shape = regions.resolve(region, entry.shape)
        selection = select(self.catalog, entry, box)
        result_type = after_cast(entry.dtype.numpy, cast)
        if out is None:
            (out,) = targets.allocate(devices.choose(device), [(shape, result_type)])
        else:
            self._check_out(entry, shape, out, device, None if cast is None else result_type)
        # Putting back axes of size 1 never copies.
        view = out if len(shape) == len(box) else out.reshape(geometry.shape_of(box))
        execute(targets.plans([(selection, view)], verify), progress)
        return out

    @releases_on_error
    def load(
        self,
        names: Iterable[str] | None = None,
        device: str = "auto",
        dtype: npt.DTypeLike | None = None,
        verify: bool = True,
        *,
        progress: Progress | None = None,
    ) -> dict[str, Array]:
        """Read many tensors in one pass over the files; see `gpuckpt.load`."""
        self._check_open()
        backend, cast = devices.choose(device), cast_target(dtype)
        results: dict[str, Array] = dict.fromkeys(self.chosen(names))
        slabs, others = shortcut.lay_out(self.catalog, results, backend.alignment, cast)
        selections = self.catalog.store.map(self.select, others)
        specs = [(entry.shape, after_cast(entry.dtype.numpy, cast)) for entry, _, _ in selections]
        arrays = targets.allocate(backend, specs + [slab.result for slab in slabs])
        failed = shortcut.load(self.catalog, slabs, arrays[len(specs) :], backend, verify, results)
        requests = [*zip(selections, arrays), *((self.select(n), results[n]) for n in failed)]
        done = sum(slab.size for slab in slabs)
        execute(targets.plans(requests, verify), progress, done=done)
        results.update(zip(others, arrays))
        return results

    def verify(self, *, progress: Progress | None = None) -> None:
        """Check the structure and checksums of everything, in bounded memory.

        Raises one CheckpointError whose `problems` lists all the damage.
        """
        self._check_open()
        names, done = shortcut.unverified(self.catalog)
        selections, problems = self._each(self.select, names)
        requests = [(selection, None) for selection in selections]
        execute(targets.plans(requests, verify=True), progress, problems, done)
        problems += self.catalog.audit()
        if problems:
            problems.sort(key=lambda problem: problem.tensor or "")
            raise CheckpointError.of(problems, self.path)

    def survey(self) -> tuple[list[TensorInfo], list[CheckpointError]]:
        """List what a damaged checkpoint still describes, and the faults in its metadata."""
        return self._each(self.__getitem__, list(self.catalog.names))

    def _each(
        self, function: Callable[[str], _T], names: list[str]
    ) -> tuple[list[_T], list[CheckpointError]]:
        results, problems = attempt_each(self.catalog.store, function, names)
        return results, [*self.catalog.damage, *problems]

    # The next five methods serve the package's own layers, and are not part of the interface.

    def chosen(self, names: Iterable[str] | None) -> Iterable[str]:
        return [names] if isinstance(names, str) else self if names is None else names

    def is_optimizer_state(self, name: str) -> bool:
        variable = self.catalog.variable(name)
        if variable.node is not None:  # an object graph outranks names
            return variable.of_optimizer
        return is_optimizer_state(name, self.catalog.names)

    def suggest(self, name: str) -> str:
        """Offer the stored names that `name` may have meant, also as a variable's name or path."""
        stem, meant = name.removesuffix(":0"), []
        for stored in self.catalog.names:
            variable = self.catalog.variable(stored)
            meant += [stored] if stem == variable.name or stem in variable.aliases else []
        if meant:
            return f"; that variable is stored as {listed(meant)}"
        return suggest(name, self.catalog.names)

    def select(self, name: str) -> Selection:
        return select(self.catalog, self.entry(name))

    def entry(self, name: str) -> Entry:
        catalog = self.catalog
        if name not in catalog.names:
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
            hint = self.suggest(name)
            if catalog.damage:
                hint += f"; it may be in {catalog.damage[0]}"
            raise UnknownTensorError(f"not in the checkpoint{hint}", self.path, name)
        try:
            return catalog.entry(name)
        except CheckpointError as error:
            raise error.at(self.path, name) from None

    def _check_out(
        self, entry: Entry, shape: geometry.Shape, out: Array, device: str, dtype: NumpyDType | None
    ) -> None:
        targets.check_writable(out, "out")
        if device != "auto" and devices.choose(device) is not devices.owner(out):
            raise ValueError(f"device is {device!r}, but out is on {devices.owner(out).name}")
        if dtype is not None and dtype != out.dtype:
            raise ValueError(f"the result is {dtype}, but out is {out.dtype}")
        try:
            if out.shape != shape:
                raise MismatchError(misfit(shape, out.shape))
            targets.check_dtype(entry, out.dtype)
        except MismatchError as error:
            raise error.at(self.path, entry.name) from None

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the checkpoint is closed")

    def _check_complete(self) -> None:
        # A list of names that silently lacks a lost shard's would pass for the whole model.
        if self.catalog.damage:
            damage = [CheckpointError(e.cause, e.file) for e in self.catalog.damage]
            raise CheckpointError.of(damage, self.path)


@releases_on_error
def open(path: Path, *, storage_options: Mapping[str, Any] | None = None) -> Checkpoint:
    """Open a checkpoint, reading only its metadata.

    >>> with gpuckpt.open("model.ckpt") as ckpt:
    ...     print(ckpt["emb"].shape)

    `path` is the checkpoint's prefix, any of its files, or its folder. For a URL,
    `storage_options` go to fsspec.
    """
    return Checkpoint(formats.open_catalog(*store_of(os.fsdecode(path), storage_options)))


@releases_on_error
def load(
    path: Path,
    names: Iterable[str] | None = None,
    device: str = "auto",
    dtype: npt.DTypeLike | None = None,
    verify: bool = True,
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """Read a checkpoint's tensors, or those in `names`, as CuPy or numpy arrays.

    >>> tensors = gpuckpt.load("model.ckpt", device="cuda", dtype="bfloat16")

    `dtype` casts the float16, bfloat16, float32 and float64 tensors, and no others.
    `progress(done, total)` is called with counts of bytes.
    """
    with open(path, storage_options=storage_options) as checkpoint:
        return checkpoint.load(names, device, dtype, verify, progress=progress)
