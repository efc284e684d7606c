"""Which box of a DTensor a rank holds, and which ranks restore together."""

import math
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..core.geometry import Box, Shape, shape_of


def is_dtensor(value: object) -> bool:
    # Nobody can hold a DTensor before its module is imported, which takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def with_local(old: Any, new: torch.Tensor) -> Any:
    """Return `new` as the local part of a tensor that is laid out like `old`."""
    if not is_dtensor(old):
        return new
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        new, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
    )


class Share(NamedTuple):
    """The part of a DTensor that this rank holds."""

    shape: Shape  # of the whole
    box: Box
    device_type: str


def share_of(tensor: Any, name: str) -> Share:
    box = [(0, int(size)) for size in tensor.shape]
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        raise TypeError(f"{name!r} is a DTensor on a mesh that this rank is not part of")
    for axis, mesh_dims in _cuts(tensor, name).items():
        # As torch.chunk does: equal parts rounded up, so the last may be empty.
        for dim in mesh_dims:
            start, stop = box[axis]
            size = -(-(stop - start) // mesh.size(dim))
            first = start + coordinate[dim] * size
            box[axis] = min(first, stop), min(first + size, stop)
    if shape_of(tuple(box)) != tuple(local(tensor).shape):
        raise TypeError(
            f"{name!r} has a local shape {list(local(tensor).shape)} that does not follow from "
            f"its placements {tensor.placements}"
        )
    return Share(tuple(tensor.shape), tuple(box), mesh.device_type)


def _cuts(tensor: Any, name: str) -> dict[int, list[int]]:
    """For each sharded axis, return the mesh dimensions in the order in which they cut it."""
    cuts: dict[int, list[int]] = {}
    for dim, placement in reversed(list(enumerate(tensor.placements))):
        kind = type(placement).__name__
        known = type(placement).__module__.startswith("torch.")
        if known and kind == "Replicate":
            continue
        refusal = TypeError(f"{name!r} has the placement {placement!r}, which is not supported")
        if not known or kind not in ("Shard", "_StridedShard"):
            raise refusal
        # FSDP2 cuts what tensor parallelism has cut already; its split factor counts those parts.
        order = cuts.setdefault(placement.dim % tensor.ndim, [])
        parts = [math.prod(map(tensor.device_mesh.size, order[:n])) for n in range(len(order) + 1)]
        if (factor := getattr(placement, "split_factor", 1)) not in parts:
            raise refusal
        order.insert(parts.index(factor), dim)
    return cuts


def groups_of(tensors: Collection[Any]) -> list[dist.ProcessGroup]:
    """Return this rank's process groups along the dimensions of the DTensors' meshes."""
    if not any(map(is_dtensor, dict(zip(map(type, tensors), tensors)).values())):
        return []
    meshes = {
        id(tensor.device_mesh): tensor.device_mesh for tensor in tensors if is_dtensor(tensor)
    }
    groups = {
        tuple(dist.get_process_group_ranks(group)): group
        for mesh in meshes.values()
        if mesh.get_coordinate() is not None
        for group in mesh.get_all_groups()
    }
    return list(groups.values())
