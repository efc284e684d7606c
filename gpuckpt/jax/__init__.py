"""Restores JAX trees, and loads native arrays.

JAX arrays must not be written, so results are filled as numpy or CuPy arrays and handed over.
"""

import contextlib
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
from jax.sharding import make_single_device_sharding

from .. import devices
from ..api import checkpoint, restoring
from ..api.checkpoint import Checkpoint, Path
from ..api.restoring import Window
from ..core import geometry
from ..core.dtypes import Array, HostArray, after_cast, cast_target
from ..core.errors import CheckpointError, DeviceError, MismatchError, releases_on_error
from ..core.geometry import Box
from ..devices.base import Backend
from ..devices.host import HOST
from ..engine import targets
from ..engine.execute import Progress
from ..mapping.assignment import Target
from ..mapping.rules import Matcher, Rule, Rules, as_rules

__all__ = ["load", "restore"]


@releases_on_error
def load(
    path: Path,
    names: Iterable[str] | None = None,
    device: Any = "auto",
    dtype: npt.DTypeLike | None = None,
    verify: bool = True,
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Like `gpuckpt.load`, but gives JAX arrays. Strings stay numpy arrays.

    >>> params = gpuckpt.jax.load("model.ckpt", dtype="bfloat16")

    Unless JAX's 64-bit mode is on, a 64-bit tensor is narrowed if every value survives that,
    and is an error if not.
    """
    place, cast = _device(device), cast_target(dtype)
    with checkpoint.open(path, storage_options=storage_options) as ckpt:
        results: dict[str, Any] = dict.fromkeys(ckpt.chosen(names))
        backend = _backend(place, np.dtype(np.float32))
        direct = [
            name
            for name in results
            if backend is HOST
            or _backend(place, after_cast(ckpt.entry(name).dtype.numpy, cast)) is backend
        ]
        arrays = ckpt.load(results.keys() - direct, "cpu", dtype, verify)
        arrays |= ckpt.load(direct, backend.name, dtype, verify, progress=progress)
    for name in results:
        array = arrays.pop(name)
        results[name] = array if array.dtype.hasobject else _hand_over(array, place, name)
    return results


@releases_on_error
def restore(
    tree: Any,
    path: Path,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    device: Any = "auto",
    drop_optimizer: bool = False,
    return_report: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return a new tree like `tree`, with a checkpoint's values; see `gpuckpt.restore`.

    >>> params = gpuckpt.jax.restore(jax.eval_shape(init), "model.ckpt", rules="rules.toml")

    Leaves are arrays or ShapeDtypeStructs, named by their keys joined with "/". Each keeps its
    sharding; one without any goes to `device`. With `return_report`, the result is
    (tree, report). A dry run returns the report alone.
    """
    start = time.perf_counter()
    flat, structure = jax.tree_util.tree_flatten_with_path(tree)
    names = [jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in flat]
    leaves = dict(zip(names, (leaf for _, leaf in flat)))
    if len(leaves) < len(names):
        raise ValueError("two leaves of the tree have the same name")
    wanted = {name: target for name, leaf in leaves.items() if (target := _target(name, leaf))}
    default = make_single_device_sharding(_device(device))
    with checkpoint.open(path, storage_options=storage_options) as ckpt:
        rules = as_rules(rules)
        wanted |= _widened(ckpt, wanted, rules)
        assignment = restoring.assign(ckpt, wanted, rules, strict, drop_optimizer)
        if dry_run:
            return assignment.report.finished(start, dry_run)
        fresh = [n for n in wanted if n in assignment.written or wanted[n].blank]
        shardings = {name: getattr(leaves[name], "sharding", None) or default for name in fresh}
        shares = [
            (name, box, devices)
            for name in fresh
            for box, devices in _boxes(shardings[name], wanted[name].shape).items()
        ]
        windows = _allocate(shares, wanted)
        partial = set(assignment.report.resized) - assignment.fills.keys()
        for window, (name, _, devices) in zip(windows, shares):
            if name in partial and not wanted[name].blank:
                _copy_values(leaves[name], window, devices[0])
        restoring.write(assignment, windows, verify, progress, in_place=False)
    shards: dict[str, list[jax.Array]] = {}
    for name, _, devices in shares:
        first = _hand_over(windows.pop(0).array, devices[0], name)
        for place in devices:
            home = make_single_device_sharding(place, memory_kind=shardings[name].memory_kind)
            part = first if first.sharding == home else jax.device_put(first, home)
            shards.setdefault(name, []).append(part)
    for name, parts in shards.items():
        shape = wanted[name].shape
        leaves[name] = jax.make_array_from_single_device_arrays(shape, shardings[name], parts)
    result = jax.tree_util.tree_unflatten(structure, leaves.values())
    report = assignment.report.finished(start, dry_run)
    return (result, report) if return_report else result


def _target(name: str, leaf: Any) -> Target | None:
    """Describe a leaf, unless it is something other than numbers, which is passed through."""
    abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    if isinstance(getattr(leaf, "dtype", None), np.dtype):
        return Target(leaf.shape, np.dtype(leaf.dtype), name, abstract)
    if isinstance(leaf, int | float | complex):
        return Target((), np.dtype(jax.numpy.result_type(leaf)), name, optional=True)
    if abstract:
        raise TypeError(f"{name!r} has no values, and no checkpoint holds its type, {leaf.dtype}")
    return None


def _widened(ckpt: Checkpoint, wanted: dict[str, Target], rules: list[Rule]) -> dict[str, Target]:
    """Give their stored type to the leaves that JAX has narrowed, so as to narrow them again."""
    found: dict[str, Target] = {}
    narrow = {n for n, t in wanted.items() if t.dtype.kind in "iuc"}
    matcher = Matcher(rules)
    for source in ckpt.catalog.names if narrow else ():
        for name in narrow.intersection(target for _, target in matcher.for_source(source)):
            with contextlib.suppress(CheckpointError):  # the assignment reports it
                stored = ckpt.entry(source).dtype.numpy
                if stored.kind in "iuc" and _narrowed(stored) == wanted[name].dtype:
                    found[name] = wanted[name]._replace(dtype=stored)
    return found


def _device(device: Any) -> Any:
    if not isinstance(device, str):
        return device
    name = devices.forced() if device == "auto" else device
    if name == "auto":
        chosen = jax.default_device.value
        if chosen is None or isinstance(chosen, str):
            return jax.local_devices(backend=chosen)[0]
        return chosen
    if name == "cpu":
        return jax.local_devices(backend="cpu")[0]
    index = int(devices.choose(name).name.partition(":")[2])
    for candidate in jax.local_devices():
        if candidate.platform == "gpu" and candidate.local_hardware_id == index:
            return candidate
    raise DeviceError(f"JAX does not use cuda:{index}; it has {jax.local_devices()}")


def _backend(device: Any, dtype: np.dtype[Any]) -> Backend:
    """Return where to fill an array that is meant for `device`."""
    if device.platform != "gpu" or dtype.hasobject or _narrowed(dtype) != dtype:
        return HOST
    # DLPack carries neither these types nor a way to reinterpret a byte as one of them.
    if dtype.isbuiltin != 1 and not dtype.name.startswith(("bfloat", "float8")):
        return HOST
    try:
        return devices.choose(f"cuda:{device.local_hardware_id}")
    except DeviceError as error:
        warnings.warn(f"gpuckpt is loading through host memory: {error}", stacklevel=1)
        return HOST


def _narrowed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _boxes(sharding: Any, shape: geometry.Shape) -> dict[Box, list[Any]]:
    """Return each distinct box that this process holds, with the devices that hold it."""
    boxes: dict[Box, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        box = tuple(part.indices(size)[:2] for part, size in zip(index, shape))
        boxes.setdefault(box, []).append(device)
    return boxes


def _allocate(shares: list[tuple[str, Box, list[Any]]], wanted: dict[str, Target]) -> list[Window]:
    homes = [_backend(devices[0], wanted[name].dtype) for name, _, devices in shares]
    arrays = {}
    for backend in set(homes):
        here = [share for share, home in zip(shares, homes) if home is backend]
        specs = [(geometry.shape_of(box), wanted[name].dtype) for name, box, _ in here]
        arrays[backend] = iter(targets.allocate(backend, specs))
    return [Window(name, box, next(arrays[home])) for (name, box, _), home in zip(shares, homes)]


def _copy_values(leaf: Any, window: Window, device: Any) -> None:
    """Start a window from the leaf's own values."""
    if isinstance(leaf, jax.Array):
        leaf = next(shard.data for shard in leaf.addressable_shards if shard.device == device)
    if isinstance(window.array, np.ndarray):
        window.array[...] = leaf
        return
    import cupy

    # `jnp.array` gives JAX's default layout, which is row-major, on the window's device.
    source = jax.numpy.array(leaf, device=device).block_until_ready()
    with window.array.device:
        runtime, size = cupy.cuda.runtime, window.array.nbytes
        runtime.memcpy(
            window.array.data.ptr,
            source.unsafe_buffer_pointer(),
            size,
            runtime.memcpyDeviceToDevice,
        )
        runtime.deviceSynchronize()


def _hand_over(array: Array, device: Any, name: str) -> Any:
    if isinstance(array, np.ndarray):
        return jax.device_put(_without_loss(array, name), device, may_alias=True)
    if not array.size:
        return jax.numpy.zeros(array.shape, array.dtype, device=device)
    with array.device:
        if not array.dtype.name.startswith("float8"):
            return jax.dlpack.from_dlpack(array)
        # CuPy refuses to export float8, or mislabels it.
        return jax.dlpack.from_dlpack(array.view(np.uint8)).view(array.dtype)


def _without_loss(array: HostArray, name: str) -> HostArray:
    dtype = _narrowed(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
        if np.array_equal(narrow, array, equal_nan=True):
            return narrow
    ask = ", or ask for float32" if array.dtype == np.float64 else ""
    raise MismatchError(
        f"JAX would narrow its {array.dtype} values to {dtype} and lose some; turn on "
        f"jax_enable_x64{ask}",
        tensor=name,
    )
