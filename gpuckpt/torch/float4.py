"""torch packs two float4 values into a byte along the last axis; the engine gives each a byte."""

from typing import Any

import torch

from ..core.geometry import Box, Shape

PACKED: Any = getattr(torch, "float4_e2m1fn_x2", None)  # since torch 2.8
# Marks the engine's results that torch allocated, until they are packed. It takes a byte a value.
UNPACKED: Any = PACKED and getattr(torch, "uint4", None)


def values_in(shape: Shape) -> Shape:
    if not shape:
        raise TypeError("a float4_e2m1fn_x2 tensor needs an axis for its pair of values")
    return (*shape[:-1], 2 * shape[-1])


def values_box(box: Box) -> Box:
    *outer, (start, stop) = box
    return (*outer, (2 * start, 2 * stop))


def can_pack(shape: Shape) -> bool:
    return len(shape) > 0 and shape[-1] % 2 == 0


def pack(values: torch.Tensor) -> torch.Tensor:
    """Take uint8 codes, and put the first of each two into the low bits."""
    return (values[..., 1::2] << 4).bitwise_or_(values[..., ::2]).view(PACKED)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Return the uint8 code of each value, contiguous and on the same device."""
    pairs = packed.detach().view(torch.uint8)
    values = pairs.new_empty(values_in(tuple(pairs.shape)))
    values[..., ::2], values[..., 1::2] = pairs & 15, pairs >> 4
    return values


class Staging:
    """Stands in for packed tensors that are restored in place. Call `commit` after the write."""

    def __init__(self) -> None:
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def address_for(self, packed: torch.Tensor) -> int:
        """The old values are there, since a restore may cover only some of them."""
        values = unpack(packed)
        self._staged.append((packed, values))
        return int(values.data_ptr())

    @torch.inference_mode()  # which may change tensors that were made in it, and all others
    def commit(self) -> None:
        for packed, values in self._staged:
            packed.detach().view(torch.uint8).copy_(pack(values).view(torch.uint8))
        self._staged = []
