"""Describes torch tensors as destinations, once for each kind of them."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import aliasing, dtypes, geometry
from ..core.columns import Column, column, numbered
from ..core.dtypes import NumpyDType
from ..core.geometry import Box, Shape
from ..engine import NEW, Layout
from ..engine.arrays import broadcast_message, shares_elements
from ..mapping.feeds import Destinations, Target, Windows
from . import dtensor, float4, tensors
from .tensors import NAMES, Device


class _Kind(NamedTuple):
    shape: Shape  # of this rank's part
    strides: Shape  # in elements
    dtype: torch.dtype
    device: torch.device
    unsaved: bool
    share: dtensor.Share | None


def memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def identity(tensor: torch.Tensor) -> Hashable:
    """Return what is equal for tied tensors, also for meta and empty ones."""
    return memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def plain_parts(state: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return this rank's part of each tensor, or raise if its memory is not simply its elements."""
    parts = list(state.values())
    if any(map(dtensor.is_dtensor, _one_of_each_type(parts).values())):
        parts = list(map(dtensor.local, parts))
    for example in _one_of_each_type(parts).values():
        if not isinstance(example, torch.Tensor) or torch.nn.parameter.is_lazy(example):
            name = next(name for name, part in zip(state, parts) if type(part) is type(example))
            raise TypeError(f"{name!r} must be an initialised tensor, not {type(example).__name__}")
    keys: Iterator[Any] = (
        (type(t), t.layout, t.dtype, t.device, t.is_conj() or t.is_neg()) for t in parts
    )
    traits, each = numbered(keys)
    for number, trait in enumerate(traits):
        kind, layout, dtype, device, is_lazy_view = trait
        if (
            kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or layout != torch.strided
            or (dtype not in NAMES and dtype is not float4.PACKED)
            or device.type not in ("cpu", "cuda", "meta")
            or is_lazy_view
        ):
            name = list(state)[int((each == number).argmax())]
            details = f"{kind.__name__}, {dtype}, {layout}, on {device}"
            raise TypeError(f"{name!r} is not a plain, dense CPU or CUDA tensor ({details})")
    return parts


def _one_of_each_type(values: Sequence[Any]) -> dict[type, Any]:
    return dict(zip(map(type, values), values))


class Described:
    """A state dict as destinations. `parts` are its plain tensors."""

    def __init__(
        self,
        state: Mapping[str, Any],
        parts: list[torch.Tensor],
        unsaved: Collection[str],
        branches: Sequence[str],
    ) -> None:
        self.parts, self._names = parts, list(state)
        keys: Iterator[Any] = (
            (
                part.shape,
                part.stride(),
                part.dtype,
                part.device,
                name in unsaved,
                None if tensor is part else dtensor.share_of(tensor, name),
            )
            for (name, tensor), part in zip(state.items(), parts)
        )
        distinct, self._kind = numbered(keys)
        self._kinds = [_Kind(tuple(shape), *rest) for shape, *rest in distinct]
        self._storages = [part.untyped_storage() for part in parts]
        self._offsets = column(int(part.storage_offset()) for part in parts)
        # Tied names are the same elements, whatever else differs between them.
        _, elements = numbered((kind.shape, kind.strides, kind.dtype) for kind in self._kinds)
        memories = column(storage._cdata for storage in self._storages)
        first = aliasing.first_alike(memories, self._offsets, elements[self._kind])
        targets = list(map(_target, self._kinds))
        self.destinations = Destinations(self._names, targets, self._kind, first, branches)
        self.is_meta = np.array([target.blank for target in targets], bool)[self._kind]

    def windows(
        self, written: Column, device: Device, staging: float4.Staging | None = None
    ) -> tuple[Windows, list[torch.device]]:
        """Return memory for the written tensors and for all meta ones, and its devices.

        Packed float4 is written in place only through a `staging`, which the caller commits.
        """
        is_first = self.destinations.first == np.arange(len(self.parts))
        rows = (written | (self.is_meta & is_first)).nonzero()[0]
        used, kind = numbered(self._kind[rows].tolist())
        kinds = [self._kinds[number] for number in used]
        places = [_place(each, device) for each in kinds]
        layouts = list(map(_layout, kinds, places))
        addresses = column(part.data_ptr() for part in self.parts)[rows]
        addresses[self.is_meta[rows]] = NEW
        self._check(rows, kind, layouts)
        boxes: list[Box] = [k.share.box if k.share else geometry.whole(k.shape) for k in kinds]
        for number, each in enumerate(kinds):
            if each.dtype is float4.PACKED:
                boxes[number] = float4.values_box(boxes[number])
                shape = float4.values_in(each.shape)
                layouts[number] = Layout.dense(layouts[number].device, shape, layouts[number].dtype)
                staged = (kind == number) & (addresses != NEW)
                addresses[staged] = [self._staged(row, staging) for row in rows[staged].tolist()]
        return Windows(rows, kind, addresses, boxes, layouts), list(dict.fromkeys(places))

    def _staged(self, row: int, staging: float4.Staging | None) -> int:
        if staging is None:
            raise TypeError(f"{self._names[row]!r} is packed float4, which this call cannot fill")
        return staging.address_for(self.parts[row])

    def _check(self, rows: Column, kind: Column, layouts: Sequence[Layout]) -> None:
        for number, layout in enumerate(layouts):
            if shares_elements(layout):
                raise ValueError(broadcast_message(self._names[rows[(kind == number).argmax()]]))
        itemsize = column(layout.dtype.itemsize for layout in layouts)[kind]
        span = column(
            0 if 0 in each.shape else geometry.span(each.shape, each.strides, each.dtype.itemsize)
            for each in layouts
        )[kind]
        room = column(storage.nbytes() for storage in self._storages)[rows]
        is_short = (span > 0) & (self._offsets[rows] * itemsize + span > room) & ~self.is_meta[rows]
        if is_short.any():
            name = self._names[rows[is_short.argmax()]]
            raise ValueError(f"the storage of {name!r} has been freed or shrunk")


def _numpy_type(kind: _Kind) -> NumpyDType:
    is_packed = kind.dtype is float4.PACKED
    return (tensors.FLOAT4 if is_packed else dtypes.BY_NAME[NAMES[kind.dtype]]).numpy


def _target(kind: _Kind) -> Target:
    shape = kind.share.shape if kind.share else kind.shape
    if kind.dtype is float4.PACKED:
        shape = float4.values_in(shape)
    return Target(shape, _numpy_type(kind), kind.device.type == "meta", kind.unsaved, kind.unsaved)


def _place(kind: _Kind, device: Device) -> torch.device:
    if kind.device.type != "meta":
        return kind.device
    return tensors.choose_device(kind.share.device_type if kind.share else device)


def _layout(kind: _Kind, place: torch.device) -> Layout:
    device, dtype = tensors.engine_device(place), _numpy_type(kind)
    if kind.device.type == "meta":
        return Layout.dense(device, kind.shape, dtype)
    return Layout(device, kind.shape, tuple(step * dtype.itemsize for step in kind.strides), dtype)
