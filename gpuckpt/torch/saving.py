"""Torch tensors as a writer's sources, and which of them are tied to others."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ..api import saving
from ..catalog.sources import Source
from ..core import dtypes, geometry
from ..core.dtypes import HostArray, NumpyDType
from ..core.geometry import Box
from . import float4
from .describing import identity, memory
from .dtensor import is_dtensor
from .tensors import NAMES, unpacked


def source_of(name: str, value: Any) -> Source:
    if isinstance(value, np.ndarray):  # as `load` gives what torch has no dtype for
        return saving.source_of(name, value)
    if is_dtensor(value):
        raise TypeError(
            f"{name!r} is a DTensor; save it from all its ranks with "
            "torch.distributed.checkpoint.save, whose checkpoints gpuckpt reads"
        )
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        raise TypeError(f"{name!r} must be an initialised tensor, not {type(value).__name__}")
    if value.is_meta:
        raise TypeError(f"{name!r} is on the meta device, so it has no values to save")
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or value.is_nested or value.layout != torch.strided:
        details = f"{type(value).__name__}, {value.layout}"
        raise TypeError(f"{name!r} is not a plain, dense tensor ({details})")
    if value.dtype is float4.PACKED:
        return saving.source_of(name, unpacked(value))
    if value.dtype not in NAMES:
        raise TypeError(f"tensor {name!r}: a checkpoint cannot hold dtype {value.dtype}")
    shape, dtype = tuple(value.shape), dtypes.BY_NAME[NAMES[value.dtype]]
    end = int(value.storage_offset()) + geometry.span(shape, value.stride(), 1)
    if value.numel() and end * value.itemsize > value.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name!r} has been freed or shrunk")
    return Source(name, shape, dtype, partial(host_block, value.detach(), dtype.numpy))


def host_block(tensor: torch.Tensor, dtype: NumpyDType, box: Box) -> HostArray:
    """Return a box of a tensor as a contiguous array, copying no more than that."""
    shape = geometry.shape_of(box)
    block = tensor if shape == tensor.shape else tensor[geometry.as_slices(box)]
    block = block.resolve_conj().resolve_neg().contiguous().cpu()
    # numpy and torch do not exchange bfloat16 or float8, so everything crosses as bytes.
    data = block.as_strided((block.numel(),), (1,)).view(torch.uint8).numpy()
    return data.view(dtype).reshape(shape)


def ties(state: Mapping[str, Any], with_views: bool) -> dict[str, str]:
    """Map each name that need not be written to the first name that holds its values.

    `with_views` also counts any view of a storage that another tensor covers, such as a row.
    """
    dense = {n: t for n, t in state.items() if isinstance(t, torch.Tensor) and t.numel()}
    covers: dict[int, str] = {}
    for name, tensor in dense.items():
        if with_views and _covers_its_storage(tensor):
            covers.setdefault(memory(tensor), name)
    firsts: dict[Hashable, str] = {}
    kept = {}
    for name, tensor in dense.items():
        first = firsts.setdefault((identity(tensor), tensor.is_conj(), tensor.is_neg()), name)
        kept[name] = covers.get(memory(tensor), first)
    return {name: holder for name, holder in kept.items() if name != holder}


def _covers_its_storage(tensor: torch.Tensor) -> bool:
    is_as_large = tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_as_large and not geometry.self_overlapping(tuple(tensor.shape), tensor.stride(), 1)
