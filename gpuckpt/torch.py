"""Restores into PyTorch modules and state dicts, and loads native tensors."""

import time
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from . import backends, checkpoint, dtypes, geometry, restoring, targets
from .assignment import Assignment, Target
from .checkpoint import Path
from .dtypes import Array, HostArray, NumpyDType
from .errors import DeviceError, releases_on_error
from .execute import Progress, execute
from .report import Report
from .restoring import Window
from .rules import Rules, as_rules

__all__ = ["load", "restore"]

Device = str | torch.device

# torch has names for the types under 8 bits, but no layout for them that matches.
_TORCH_TYPES: dict[str, torch.dtype] = {
    dtype.name: getattr(torch, dtype.name)
    for dtype in dtypes.TABLE
    if not dtype.bits and not dtype.held_as and hasattr(torch, dtype.name)
}
_NAMES = {torch_type: name for name, torch_type in _TORCH_TYPES.items()}
# numpy and torch do not exchange bfloat16 or float8, so those cross as integers.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@releases_on_error
def load(
    path: Path,
    names: Iterable[str] | None = None,
    device: Device = "auto",
    dtype: torch.dtype | str | None = None,
    verify: bool = True,
    *,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Like `gpuckpt.load`, but gives torch tensors.

    >>> state = gpuckpt.torch.load("model.ckpt", device="cuda", dtype=torch.bfloat16)

    What torch has no dtype for, such as strings, stays a numpy array.
    """
    place = _device(device)
    cast = _NAMES.get(dtype, str(dtype)) if isinstance(dtype, torch.dtype) else dtype
    with checkpoint.open(path) as ckpt:
        if place.type == "cpu":
            arrays = ckpt.load(names, "cpu", cast, verify, progress=progress)
            return {name: _from_host(array) for name, array in arrays.items()}
        results, requests, target = {}, [], dtypes.cast_target(cast)
        for selection in [ckpt.select(name) for name in ckpt.chosen(names)]:
            name, shape, stored, _ = selection.entry
            kind = dtypes.after_cast(stored.numpy, target)
            native = dtypes.from_numpy(kind).name in _TORCH_TYPES
            results[name] = result = _empty(shape, kind, place) if native else np.empty(shape, kind)
            requests.append(
                (selection, _view(result) if isinstance(result, torch.Tensor) else result)
            )
        torch.cuda.synchronize(place)
        execute(targets.plans(requests, verify), progress)
    return results


@releases_on_error
def restore(
    model: torch.nn.Module | Mapping[str, Any],
    path: Path,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    device: Device = "auto",
    drop_optimizer: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Fill a module's parameters and buffers, or a state dict, in place; see `gpuckpt.restore`.

    >>> print(gpuckpt.torch.restore(model, "bert_model.ckpt", rules="bert.toml"))

    Tensors on the `meta` device are replaced by new ones on `device`. Others stay where they are.
    """
    start = time.perf_counter()
    tensors, optional = _tensors(model)
    wanted = {
        name: Target(
            tuple(t.shape), _numpy_type(t, name), _identity(t), t.is_meta, name in optional
        )
        for name, t in tensors.items()
    }
    with checkpoint.open(path) as ckpt:
        assignment = Assignment(ckpt, wanted, as_rules(rules), strict, drop_optimizer)
        written = {name: tensors[name] for name in assignment.written}
        in_place = {name: tensor for name, tensor in written.items() if not tensor.is_meta}
        windows = [_window(name, tensor) for name, tensor in in_place.items()]
        restoring.check_apart(windows, ckpt.path)
        blank = [group[0] for group in assignment.tied.values() if tensors[group[0]].is_meta]
        place = _device(device) if blank else None
        if not dry_run:
            made = {name: _empty(*wanted[name][:2], place) for name in blank if place}
            windows += [_window(name, tensor) for name, tensor in made.items()]
            for used in {t.device for t in [*in_place.values(), *made.values()] if t.is_cuda}:
                torch.cuda.synchronize(used)  # an initialiser may still be running, on any stream
            torch.autograd.graph.increment_version(list(in_place.values()))
            restoring.write(assignment, windows, verify, progress)
            _materialise(model, {wanted[name].identity: tensor for name, tensor in made.items()})
    return restoring.finished(assignment.report, start, dry_run)


def _device(device: Device) -> torch.device:
    name = backends.forced() if device == "auto" else str(device)
    if name == "auto":
        usable = torch.cuda.is_available() and backends.choose(name).name != "cpu"
        name = "cuda" if usable else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} has no usable CUDA device")
    name = f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name
    return torch.device(backends.choose(name).name)


def _tensors(model: torch.nn.Module | Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the tensors by name, and the names of those that no checkpoint is expected to have."""
    if isinstance(model, Mapping):
        tensors = {name: t for name, t in model.items() if not name.endswith("_extra_state")}
        if not isinstance(model, MutableMapping) and any(t.is_meta for t in tensors.values()):
            raise TypeError("meta tensors can only be replaced in a mapping that can be changed")
        return tensors, set()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a module or a state dict, not {type(model).__name__}")
    live = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, tensor in live.items():
        _numpy_type(tensor, name)
    memories = {_memory(tensor) for tensor in live.values()}
    tensors, _ = _tensors(model.state_dict(keep_vars=True))
    for name, tensor in tensors.items():
        _numpy_type(tensor, name)
        if _memory(tensor) not in memories:
            raise TypeError(
                f"the module's state dict has a copy of {name!r}, so it cannot be filled"
            )
    saved = {_memory(tensor) for tensor in tensors.values()}
    others = {name: tensor for name, tensor in live.items() if _memory(tensor) not in saved}
    return tensors | others, set(others)


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _identity(tensor: torch.Tensor) -> Hashable:
    start = (_memory(tensor), tensor.storage_offset()) if tensor.is_meta else tensor.data_ptr()
    where = (tensor.device, start) if tensor.numel() else id(tensor)
    return where, tensor.shape, tensor.stride(), tensor.dtype


def _numpy_type(tensor: Any, name: str) -> NumpyDType:
    """Return a tensor's dtype, or raise if its memory is not simply its elements."""
    kind = type(tensor)
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        raise TypeError(f"{name!r} must be an initialised tensor, not {kind.__name__}")
    if (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or tensor.dtype not in _NAMES
        or tensor.device.type not in ("cpu", "cuda", "meta")
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        details = f"{kind.__name__}, {tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise TypeError(f"{name!r} is not a plain, dense CPU or CUDA tensor ({details})")
    return dtypes.BY_NAME[_NAMES[tensor.dtype]].numpy


def _window(name: str, tensor: torch.Tensor) -> Window:
    view = _view(tensor)
    targets.check_writable(view, name)
    return Window(name, geometry.whole(view.shape), view)


def _view(tensor: torch.Tensor) -> Array:
    """Return a numpy or CuPy array over a tensor's memory."""
    dtype = dtypes.BY_NAME[_NAMES[tensor.dtype]].numpy
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    span = geometry.span(tuple(tensor.shape), strides, dtype.itemsize) if tensor.numel() else 0
    if span and tensor.storage_offset() * dtype.itemsize + span > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor's storage has been freed or shrunk")
    if not tensor.is_cuda:
        return tensor.detach().view(_CARRIERS[dtype.itemsize]).numpy().view(dtype)
    backends.choose(str(tensor.device))  # says why, if CuPy cannot use it
    from .backends.cuda import borrow

    return borrow(
        tensor, tensor.device.index, tensor.data_ptr(), tuple(tensor.shape), dtype, strides
    )


def _from_host(array: HostArray) -> Any:
    torch_type = _TORCH_TYPES.get(dtypes.from_numpy(array.dtype).name)
    if torch_type is None:
        return array
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_type)


def _empty(shape: geometry.Shape, dtype: NumpyDType, device: torch.device) -> Any:
    if device.type == "cpu":  # on huge pages, which torch's allocator does not ask for
        return _from_host(*backends.choose("cpu").allocate([(shape, dtype)]))
    return torch.empty(shape, dtype=_TORCH_TYPES[dtypes.from_numpy(dtype).name], device=device)


def _materialise(model: Any, made: Mapping[Hashable, torch.Tensor]) -> None:
    """Put the new tensors in the places of the meta ones, keeping ties."""
    holders = [model]
    if isinstance(model, torch.nn.Module):
        holders = [each for m in model.modules() for each in (m._parameters, m._buffers)]
    replacements: dict[tuple[Hashable, bool], torch.Tensor] = {}
    for holder in holders if made else ():
        for name, old in holder.items():
            if not isinstance(old, torch.Tensor) or (key := _identity(old)) not in made:
                continue
            is_parameter = isinstance(old, torch.nn.Parameter)
            if (key, is_parameter) not in replacements:
                new = made[key]
                if is_parameter:
                    new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
                new.__dict__.update(old.__dict__)
                replacements[key, is_parameter] = new
            holder[name] = replacements[key, is_parameter]
