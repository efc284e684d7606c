"""The public way to read: `open`, `join`, `load` and `Checkpoint`."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from .. import devices, engine, formats
from ..catalog import Catalog, attempt_each
from ..catalog.training_state import is_slot
from ..core import geometry, lattices, regions
from ..core.columns import column
from ..core.dtypes import Array, NumpyDType, cast_target
from ..core.errors import CheckpointError, MismatchError, releases_on_error
from ..devices import HOST
from ..engine import Layout, Progress, Requests, Targets, View
from ..engine.arrays import describe
from ..mapping.misfits import check_dtype, misfit
from ..mapping.scales import is_cast
from ..storage.store import LOCAL
from . import loading
from .loading import Home, Names

Path: TypeAlias = str | os.PathLike[str]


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
        self._catalog, self._closed = catalog, False
        self.path = catalog.path
        self.format = catalog.format

    @property
    def has_checksums(self) -> bool:
        """False if the format has none, or if anything read so far was saved without them."""
        return self._catalog.has_checksums

    @property
    def metadata(self) -> dict[str, Any]:
        """What the files hold besides tensors: safetensors' `__metadata__`, or plain values."""
        items = self._catalog.metadata.items()
        return {key: str(value) if isinstance(value, str) else value for key, value in items}

    def __getitem__(self, name: str) -> TensorInfo:
        catalog = self._catalog
        kind, variable = catalog.kind(name), catalog.variable(name)
        return TensorInfo(
            name,
            kind.shape,
            kind.dtype.numpy,
            kind.dtype.name,
            kind.slices,
            variable.name,
            variable.aliases,
            variable.is_slot or is_slot(name, catalog.names),
            catalog.is_inferred(name),
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (a miss looks for near names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._catalog.narrowed([name]).names

    def __iter__(self) -> Iterator[str]:
        self._catalog.check_complete()
        return iter(self._catalog.names)

    def __len__(self) -> int:
        self._catalog.check_complete()
        return len(self._catalog.names)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self._catalog.names)} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the files. The metadata stays available."""
        self._closed = True
        self._catalog.close()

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
        allow_overflow: bool = False,
        progress: Progress | None = None,
    ) -> Array:
        """Read a tensor, or a region of it, into a new array or into `out`.

        >>> ckpt.read("emb", np.s_[1000:2000, :], device="cuda:1", dtype="bfloat16")

        `out` may have any strides. It sets the device and the dtype.
        """
        catalog = catalog_of(self)
        if dtype is None:  # what a cast spares depends on the other tensors
            catalog = catalog.narrowed([name])
        row = catalog.row(name)
        as_stored = region is None and out is None and dtype is None and not progress
        if as_stored and devices.choose(device) is HOST:
            array = engine.read_alone(catalog, row, verify)
            if array is not None:
                return array
        kind, rows, cast = catalog.kind_at(row), column([row]), cast_target(dtype)
        lattice, shape = regions.resolve(region, kind.shape)
        selection = engine.select(catalog, rows, [lattices.bounds(lattice)]).sound()
        result_type = (
            cast if cast is not None and is_cast(catalog, rows, cast)[0] else kind.dtype.numpy
        )
        only = column([0])
        if out is None:
            targets = Targets([Layout.dense(devices.choose(device), shape, result_type)], only)
        else:
            layouts, _, addresses = describe({"out": out})
            wanted_type = None if cast is None else result_type
            _check_out(catalog, name, shape, layouts[0], device, wanted_type)
            targets = Targets(layouts, only, addresses)
        # An axis that the region indexes with an integer has one index, so any stride will do.
        steps = dict(zip(regions.kept_axes(region, kind.shape), targets.layouts[0].strides))
        view = View.of(lattice, 0, tuple(steps.get(axis, 0) for axis in range(len(lattice))))
        requests = Requests(rows, only, only, [view])
        engine.execute(selection, requests, targets, verify, progress, allow_overflow)
        return targets.results()[0] if out is None else out

    @releases_on_error
    def load(
        self,
        names: Names = None,
        device: str = "auto",
        dtype: npt.DTypeLike | None = None,
        verify: bool = True,
        *,
        allow_overflow: bool = False,
        progress: Progress | None = None,
    ) -> dict[str, Array]:
        """Read many tensors in one pass over the files; see `gpuckpt.load`."""
        catalog, chosen, cast = catalog_of(self), devices.choose(device), cast_target(dtype)
        home = Home(lambda dtype: chosen)
        return loading.load(catalog, names, home, cast, verify, progress, allow_overflow)

    def verify(self, *, progress: Progress | None = None) -> None:
        """Check the structure and checksums of everything, in bounded memory.

        Raises one CheckpointError whose `problems` lists all the damage.
        """
        catalog = catalog_of(self)
        problems = [
            *catalog.damage,
            *engine.check(catalog, np.arange(len(catalog.names)), progress),
        ]
        problems += catalog.audit()
        if problems:
            problems.sort(key=lambda problem: problem.tensor or "")
            raise CheckpointError.of(problems, self.path)

    def survey(self) -> tuple[list[TensorInfo], list[CheckpointError]]:
        """List what a damaged checkpoint still describes, and the faults in its metadata."""
        infos, problems = attempt_each(LOCAL, self.__getitem__, self._catalog.listing)
        return infos, [*self._catalog.damage, *problems]


def _check_out(
    catalog: Catalog,
    name: str,
    shape: geometry.Shape,
    out: Layout,
    device: str,
    dtype: NumpyDType | None,
) -> None:
    if device != "auto" and devices.choose(device) is not out.device:
        raise ValueError(f"device is {device!r}, but out is on {out.device.name}")
    if dtype is not None and dtype != out.dtype:
        raise ValueError(f"the result is {dtype}, but out is {out.dtype}")
    try:
        if out.shape != shape:
            raise MismatchError(misfit(shape, out.shape))
        check_dtype(catalog.kind(name).dtype, out.dtype)
    except MismatchError as error:
        raise error.at(catalog.path, name) from None


Files: TypeAlias = Sequence[Path | Checkpoint]
Readable: TypeAlias = Path | Checkpoint | Files


def catalog_of(checkpoint: Checkpoint) -> Catalog:
    """Return what the package's own layers work on."""
    if checkpoint._closed:
        raise ValueError("the checkpoint is closed")
    return checkpoint._catalog


@contextlib.contextmanager
def reading(path: Readable, storage_options: Mapping[str, Any] | None = None) -> Iterator[Catalog]:
    """Open a path for a while, or use the caller's checkpoint and leave it open."""
    if not isinstance(path, Checkpoint):
        with open(path, storage_options=storage_options) as checkpoint:
            yield catalog_of(checkpoint)
    elif storage_options:
        raise ValueError("the checkpoint is open already; give storage_options to gpuckpt.open")
    else:
        yield catalog_of(path)


@releases_on_error
def open(
    path: Path | Files, *, constants: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open a checkpoint, reading only its metadata.

    >>> with gpuckpt.open("model.ckpt") as ckpt:
    ...     print(ckpt["emb"].shape)

    `path` is the checkpoint's prefix, any of its files, or its folder, or a list of checkpoints
    that hold different tensors. `constants` adds a SavedModel's constants to its variables. For a
    URL, `storage_options` go to fsspec.
    """
    if isinstance(path, list | tuple):
        from .joining import of_list

        catalog = of_list(_members(path), storage_options)
    else:
        catalog = formats.open_catalog(os.fsdecode(path), storage_options)  # type: ignore[arg-type]
    if constants:
        from .joining import with_constants

        catalog = with_constants(catalog)
    return Checkpoint(catalog)


@releases_on_error
def join(
    files: Path | Files,
    axes: Mapping[str, int] | Path,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    r"""Open the files of tensor-parallel or pipeline ranks as one sliced checkpoint.

    >>> ckpt = gpuckpt.join("consolidated.*.pth", {r".*\.wq\.weight": 0, r".*\.wo\.weight": 1})

    `files` is a list, in the ranks' order, or a pattern, whose matches are taken in numeric order.
    `axes`, or the TOML file that it names, maps regular expressions for whole names to the axis
    that the ranks cut. Every other tensor must be equal in all the files that hold it.
    """
    from .joining import of_ranks

    given = os.fsdecode(files) if isinstance(files, str | os.PathLike) else _members(files)
    return Checkpoint(of_ranks(given, axes, storage_options))


def _members(files: Files) -> list[str | Catalog]:
    if not isinstance(files, Sequence):
        raise TypeError(f"give a pattern or a list in order, not a {type(files).__name__}")
    return [
        catalog_of(each) if isinstance(each, Checkpoint) else os.fsdecode(each) for each in files
    ]


@releases_on_error
def load(
    path: Readable,
    names: Names = None,
    device: str = "auto",
    dtype: npt.DTypeLike | None = None,
    verify: bool = True,
    *,
    allow_overflow: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """Read a checkpoint's tensors, or those in `names`, as CuPy or numpy arrays.

    >>> tensors = gpuckpt.load("model.ckpt", device="cuda", dtype="bfloat16")

    `dtype` casts the float16, bfloat16, float32 and float64 tensors, except for the scales of
    quantised weights. A finite value that becomes infinite is an error unless `allow_overflow`.
    `progress(done, total)` is called with counts of bytes.
    """
    with reading(path, storage_options) as catalog:
        return Checkpoint(catalog).load(
            names, device, dtype, verify, allow_overflow=allow_overflow, progress=progress
        )
