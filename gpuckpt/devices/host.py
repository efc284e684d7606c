"""The numpy device, which is also the specification of the CUDA one."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..core import memory, pages
from ..core.columns import Column
from ..core.dtypes import Array, HostArray
from ..core.limits import CORES, Limits
from .base import CastOverflowError, Device, Lane, Move, Session, Spec, Work
from .host_copy import assign, dequantise
from .patterns import Pattern

_SMALL = 1 << 15  # below this, a cast takes less time than the call that makes it
_TOGETHER = 1 << 18  # bytes of small tensors that are cast by one call, and stay in the cache


class _HostLane(Lane, Session):
    """It has no state, so all workers share one."""

    def __init__(self, work: Work) -> None:
        self._work, self._checked = work, not work.allow_overflow

    def lane(self, number: int) -> Lane:
        return self

    def deliver(self, moves: Sequence[Move], slot: int, turn: int) -> None:
        small: list[Move] = []  # casts between the same types, from one stretch of the slot
        start, source_type, target_type = 0, None, None
        for move in moves:
            pattern, source = move[:2]
            if (
                pattern.span >= _SMALL
                or pattern.source_type is pattern.target_type
                or pattern.remap
                or pattern.first_scale is not None
            ):
                self._move(move)
                continue
            is_alike = pattern.source_type is source_type and pattern.target_type is target_type
            if not is_alike or not 0 <= source - start < _TOGETHER:
                self._cast_together(small)
                small, start = [], source
                source_type, target_type = pattern.source_type, pattern.target_type
            small.append(move)
        self._cast_together(small)

    def _move(self, move: Move) -> None:
        pattern, source_address, target_address, _, use = move
        shape = pattern.shape
        source = memory.view(source_address, shape, pattern.source_type, pattern.source_strides)
        try:
            if pattern.remap:
                self._remap(pattern, source, target_address)
                return
            target = memory.view(target_address, shape, pattern.target_type, pattern.target_strides)
            if pattern.first_scale is None:
                assign(target, source, self._checked)
                return
            first = self._work.first_scales.item(use) + pattern.first_scale
            strides = _scaled(pattern.scale_strides, 4, 1)
            scales = np.ndarray(shape, np.float32, self._work.scales, 4 * first, strides)
            dequantise(target, source, scales, self._checked)
        except FloatingPointError:
            raise CastOverflowError(use) from None

    def _remap(self, pattern: Pattern, source: HostArray, address: int) -> None:
        assert pattern.remap
        axis, first = pattern.remap
        rows = self._work.rows[first : first + pattern.shape[axis]]
        (kept,) = np.nonzero(rows >= 0)
        if not kept.size:
            return
        moved = source.take(kept, axis)
        if pattern.source_type != pattern.target_type:
            moved, stored = np.empty(moved.shape, pattern.target_type), moved
            assign(moved, stored, self._checked)
        shape = (*pattern.shape[:axis], int(rows.max()) + 1, *pattern.shape[axis + 1 :])
        target = memory.view(address, shape, pattern.target_type, pattern.target_strides)
        target[(slice(None),) * axis + (rows[kept],)] = moved

    def _cast_together(self, moves: list[Move]) -> None:
        """Cast the stretch of the slot that some small moves come from, and then only copy."""
        cast = self._cast_stretch(moves) if len(moves) > 3 else None
        if cast is None:
            for move in moves:
                self._move(move)
            return
        first, start = moves[0][:2]
        dtype, narrow, wide = cast.dtype, cast.itemsize, first.source_type.itemsize
        data, dense = cast.view(np.uint8).data, ((wide,), (narrow,))
        for pattern, source, target, _, _ in moves:
            offset = (source - start) // wide * narrow
            if (pattern.source_strides, pattern.target_strides) == dense:
                memory.write(target, data[offset : offset + pattern.span // wide * narrow])
                continue
            strides = _scaled(pattern.source_strides, narrow, wide)
            values = np.ndarray(pattern.shape, dtype, data, offset, strides)
            memory.view(target, pattern.shape, dtype, pattern.target_strides)[...] = values

    def _cast_stretch(self, moves: list[Move]) -> HostArray | None:
        first, start = moves[0][:2]
        stop = max([source + pattern.span for pattern, source, _, _, _ in moves])
        stored = memory.view(
            start, ((stop - start) // first.source_type.itemsize,), first.source_type
        )
        cast = np.empty(stored.shape, first.target_type)
        try:
            assign(cast, stored, self._checked)
        except FloatingPointError:
            return None  # the bytes between the moves may be to blame
        return cast


@lru_cache(maxsize=1024)
def _scaled(strides: tuple[int, ...], new: int, old: int) -> tuple[int, ...]:
    return tuple(stride // old * new for stride in strides)


class HostDevice(Device):
    name = "cpu"
    # Two huge pages: smaller chunks make threads fault on the same page, and larger ones leave
    # the cache before they are hashed.
    limits = Limits(chunk=4 << 20, workers=min(CORES, 16), alignment=pages.ALIGNMENT)
    slots = 1

    def empty(self, specs: Sequence[Spec]) -> tuple[list[Any], Column]:
        arrays = [
            np.empty(shape, dtype)
            if dtype.hasobject
            else np.ndarray(shape, dtype, pages.allocate(math.prod(shape) * dtype.itemsize))
            for shape, dtype in specs
        ]
        return arrays, memory.addresses(arrays)

    def views(self, block: Any, specs: Sequence[Spec], offsets: Sequence[int]) -> list[Any]:
        return [np.ndarray(shape, dtype, block, at) for (shape, dtype), at in zip(specs, offsets)]

    def prepare(self, work: Work) -> Session:
        return _HostLane(work)

    def take_slot(self, size: int) -> HostArray:
        return pages.allocate(size)

    def fetch(self, array: Array) -> HostArray:
        return np.asarray(array, order="C")


HOST = HostDevice()
