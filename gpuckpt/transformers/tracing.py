"""A tensor without values, which records where torch's operations put the stored elements.

transformers' own conversions run on it, so that what they mean is not written down again here.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..core.geometry import Shape
from ..torch.tensors import FLOATS
from .placements import NotACopyError, Placement

_HALVES = {torch.float16, torch.bfloat16}
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}


class Traced(torch.Tensor):
    placements: list[Placement]
    is_cast: bool  # the engine rounds once, so a second cast is beyond it

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        shape: Sequence[int], dtype: torch.dtype, placements: Iterable[Placement], is_cast: bool
    ) -> "Traced":
        traced: Traced = torch.Tensor._make_wrapper_subclass(Traced, shape, dtype=dtype)
        traced.placements, traced.is_cast = [] if 0 in shape else list(placements), is_cast
        return traced

    def with_layout(self, shape: Sequence[int], placements: Iterable[Placement]) -> "Traced":
        return Traced.of(shape, self.dtype, placements, self.is_cast)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        if name not in _OPERATIONS:
            raise NotACopyError(f"it calls torch's {name}")
        return _OPERATIONS[name](*args, **(kwargs or {}))


def stored(source: int, shape: Shape, dtype: torch.dtype) -> Traced:
    return Traced.of(shape, dtype, [Placement.whole(source, shape)], False)


def cast(tensor: Traced, dtype: torch.dtype | None = None, **layout: Any) -> Traced:
    if dtype is None or dtype == tensor.dtype:
        return _same(tensor)
    # torch takes float64 to 16 bits by way of float32, which now and then gives other bits.
    rounds_twice = tensor.is_cast or (tensor.dtype == torch.float64 and dtype in _HALVES)
    if rounds_twice or not {tensor.dtype, dtype} <= FLOATS:
        raise NotACopyError(f"it casts {tensor.dtype} to {dtype}")
    return Traced.of(tensor.shape, dtype, tensor.placements, True)


def dequantised(weight: Traced, scale: Traced, output_dtype: torch.dtype) -> Traced:
    """Multiply a matrix, as it is stored, by a scale for each of its blocks."""
    if weight.dtype not in _FLOAT8 or scale.dtype not in FLOATS or scale.is_cast:
        raise NotACopyError(f"it scales {weight.dtype} by {scale.dtype}")
    grid = tuple(scale.shape) if scale.numel() > 1 else (1,) * weight.ndim
    is_grid = weight.ndim == len(grid) >= 2 and grid[:-2] == weight.shape[:-2]
    if not is_grid or any(size % count for size, count in zip(weight.shape, grid)):
        raise NotACopyError(f"it scales {list(weight.shape)} by {list(scale.shape)}")
    block = tuple(size // count for size, count in zip(weight.shape, grid))
    scaled = _untouched(weight)._replace(scale=_untouched(scale).source, block=block)
    return Traced.of(weight.shape, output_dtype, [scaled], True)


def _untouched(tensor: Traced) -> Placement:
    whole = Placement.whole(tensor.placements[0].source, tuple(tensor.shape))
    if tensor.placements != [whole]:
        raise NotACopyError("it dequantises what has been rearranged")
    return whole


def _same(tensor: Traced, **layout: Any) -> Traced:
    return tensor.with_layout(tensor.shape, tensor.placements)


def _view(tensor: Traced, sizes: Sequence[int] | torch.dtype) -> Traced:
    if isinstance(sizes, torch.dtype):
        raise NotACopyError(f"it takes the bits of {tensor.dtype} for {sizes}")
    old = tuple(tensor.shape)
    new = tuple(torch.empty(old, device="meta").view(sizes).shape)
    return tensor.with_layout(new, (each.reshaped(old, new) for each in tensor.placements))


def _permute(tensor: Traced, axes: Sequence[int]) -> Traced:
    order = [_axis(axis, tensor.ndim) for axis in axes]
    shape = [tensor.shape[axis] for axis in order]
    return tensor.with_layout(shape, (each.permuted(order) for each in tensor.placements))


def _transpose(tensor: Traced, one: int, other: int) -> Traced:
    order = list(range(tensor.ndim))
    order[one], order[other] = order[other], order[one]
    return _permute(tensor, order)


def _slice(
    tensor: Traced, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Traced:
    if step != 1:
        raise NotACopyError("it slices in steps")
    axis, shape = _axis(axis, tensor.ndim), list(tensor.shape)
    kept = range(shape[axis])[start:stop]
    shape[axis] = len(kept)
    parts = (each.sliced(axis, kept.start, kept.stop) for each in tensor.placements)
    return tensor.with_layout(shape, filter(None, parts))


def _split_with_sizes(tensor: Traced, sizes: Sequence[int], axis: int = 0) -> list[Traced]:
    if sum(sizes) != tensor.shape[axis]:
        raise NotACopyError("its parts do not add up")
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_slice(tensor, axis, start, stop) for start, stop in edges]


def _split(tensor: Traced, size: int, axis: int = 0) -> list[Traced]:
    starts = range(0, tensor.shape[axis], size)
    return [_slice(tensor, axis, start, start + size) for start in starts]


def _squeeze(tensor: Traced, axis: int) -> Traced:
    shape = list(tensor.shape)
    if shape[axis] == 1:
        del shape[axis]
    return _view(tensor, shape)


def _cat(tensors: Sequence[Traced], axis: int = 0) -> Traced:
    first = tensors[0]
    axis = _axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    placements, length = [], 0
    for tensor in tensors:
        if (tensor.dtype, tensor.shape) != (first.dtype, (*before, tensor.shape[axis], *after)):
            raise NotACopyError("it joins tensors that are not alike")
        placements += [each.shifted(axis, length) for each in tensor.placements]
        length += tensor.shape[axis]
    is_cast = any(tensor.is_cast for tensor in tensors)
    return Traced.of((*before, length, *after), first.dtype, placements, is_cast)


def _stack(tensors: Sequence[Traced], axis: int = 0) -> Traced:
    first = tensors[0]
    axis = _axis(axis, first.ndim + 1)
    if len({(tensor.dtype, tensor.shape) for tensor in tensors}) > 1:
        raise NotACopyError("it stacks tensors that are not alike")
    placements = [
        each.stacked(axis, index)
        for index, tensor in enumerate(tensors)
        for each in tensor.placements
    ]
    shape = (*first.shape[:axis], len(tensors), *first.shape[axis:])
    return Traced.of(shape, first.dtype, placements, any(tensor.is_cast for tensor in tensors))


def _axis(axis: int, rank: int) -> int:
    return range(rank)[axis]


# A traced tensor always claims to be contiguous, so torch turns each reshape into a view.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "_to_copy": cast,
    "alias": _same,
    "cat": _cat,
    "clone": _same,
    "permute": _permute,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "unsqueeze": lambda tensor, axis: _stack([tensor], axis),
    "view": _view,
}
