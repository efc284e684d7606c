"""Where requests end: the caller's own memory, or new arrays that are allocated as needed."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..core import geometry
from ..core.columns import Column, changes, column, filled
from ..core.dtypes import NumpyDType
from ..core.geometry import Shape
from ..core.pages import ask_for_huge_pages
from ..devices import HOST
from ..devices.base import Allocator, Device, Packer, Spec

NEW = -1  # in place of an address
_BYTE = np.dtype(np.uint8)


class Layout(NamedTuple):
    """A kind of destination."""

    device: Device
    shape: Shape
    strides: Shape  # in bytes
    dtype: NumpyDType

    @classmethod
    def dense(cls, device: Device, shape: Shape, dtype: NumpyDType) -> "Layout":
        """Describe a contiguous array. Strings and variants stay on the host."""
        strides = geometry.row_major(shape, dtype.itemsize)
        return cls(HOST if dtype.hasobject else device, shape, strides, dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Targets:
    """Destinations as columns. Each lies at an `offset` in a `block` of memory.

    The caller's own are a block each, and the caller keeps them alive. New blocks come after
    those, in the order of their first targets, and the first `ready` blocks have addresses. So
    reading can start before all are allocated, if the targets come in file order.
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        kind: Column,
        addresses: Column | None = None,
        allocators: Mapping[Device, Allocator] | None = None,
        largest_slab: int | None = None,
    ) -> None:
        """By default every target is NEW, and each device is its own allocator."""
        self.layouts, self.kind = layouts, kind
        self._allocators = allocators or {}
        addresses = filled(len(kind), NEW) if addresses is None else addresses
        is_new = addresses == NEW
        own, new = addresses[~is_new], is_new.nonzero()[0]
        self.block, self.offset = (~is_new).cumsum() - 1, filled(len(kind))
        self.ready = self._first_new = len(own)
        self._orders: list[tuple[Device, Spec]] = []  # for each new block
        self._owners: list[Any] = []
        self._passed = 0  # targets whose results have been taken
        self._specs = [(layout.shape, layout.dtype) for layout in layouts]
        self._ends = np.zeros(1, np.int64)  # the bytes of the new blocks before each one
        if len(new):
            self._lay_out(new, largest_slab)
        self.addresses = np.concatenate([own, filled(len(self._orders))])

    def add_spare(self) -> None:
        """Before any planning, add the block `spare`, for memory that is no target's."""
        self.spare = self._first_new
        self.block[self.block >= self.spare] += 1
        self.addresses = np.insert(self.addresses, self.spare, 0)
        self.ready = self._first_new = self.spare + 1

    def allocator(self, device: Device) -> Allocator:
        return self._allocators.get(device, device)

    def is_packed(self, layout: Layout) -> bool:
        """Say whether new targets of this layout share their blocks, with slack between them."""
        return (
            isinstance(self.allocator(layout.device), Packer)
            and layout.nbytes < layout.device.limits.alone
            and not layout.dtype.hasobject
        )

    def is_new(self, targets: Column) -> Column:
        is_new: Column = self.block[targets] >= self._first_new
        return is_new

    def _lay_out(self, new: Column, largest_slab: int | None) -> None:
        kind = self.kind[new]
        size = column(layout.nbytes for layout in self.layouts)[kind]
        leader = np.arange(len(new))  # the first target of the same block
        packed = [self.is_packed(layout) for layout in self.layouts]
        for device in {layout.device for layout in itertools.compress(self.layouts, packed)}:
            here = [
                small and layout.device is device for layout, small in zip(self.layouts, packed)
            ]
            members = np.array(here)[kind].nonzero()[0]
            if not len(members):
                continue
            padded = size[members] + -size[members] % device.limits.alignment
            starts = (ends := padded.cumsum()) - padded
            # Memory comes in pages of 2 MiB, so a slab must not pass its round size by a little.
            edges, slab = [0], device.limits.slab
            slab = slab if largest_slab is None else min(slab, largest_slab)
            while edges[-1] < len(members):
                stop = int(ends.searchsorted(starts[edges[-1]] + slab, "right"))
                edges.append(max(stop, edges[-1] + 1))
            firsts = column(edges[:-1])
            first = firsts.repeat(np.diff(edges))
            leader[members] = members[first]
            self.offset[new[members]] = starts - starts[first]
            size[members[firsts]] = np.add.reduceat(padded, firsts)
        leads = leader == np.arange(len(new))
        self.block[new] = self._first_new + leads.cumsum()[leader] - 1
        self._ends = np.concatenate([self._ends, size[leads].cumsum()])
        self._slabs = [packed[number] for number in kind[leads].tolist()]
        self._orders = [
            (self.layouts[number].device, ((nbytes,), _BYTE) if slab else self._specs[number])
            for number, nbytes, slab in zip(kind[leads].tolist(), size[leads].tolist(), self._slabs)
        ]

    @property
    def blocks(self) -> int:
        return self._first_new + len(self._orders)

    def blocks_within(self, first: int, size: int) -> int:
        """Return the end of the run of blocks from `first` that has at most `size` bytes."""
        start = self._ends[max(0, first - self._first_new)]
        return self._first_new + int(self._ends.searchsorted(start + size, "right")) - 1

    def prepare_own(self) -> None:
        """Get the caller's large host arrays ready to be written."""
        is_large = [layout.device is HOST and layout.nbytes >> 22 > 0 for layout in self.layouts]
        if not self._first_new or not any(is_large):
            return
        for target in (np.array(is_large)[self.kind] & (self.block < self._first_new)).nonzero()[0]:
            layout = self.layouts[self.kind[target]]
            if layout == Layout.dense(HOST, layout.shape, layout.dtype):
                ask_for_huge_pages(self.addresses.item(self.block[target]), layout.nbytes)

    def allocate(self, blocks: int) -> None:
        """Give addresses to the first `blocks` blocks."""
        orders = self._orders[len(self._owners) : max(0, blocks - self._first_new)]
        for device, alike in itertools.groupby(orders, lambda order: order[0]):
            try:
                owners, addresses = self.allocator(device).empty([spec for _, spec in alike])
            except MemoryError:
                raise device.shortage(int(self._ends[-1] - self._ends[len(self._owners)])) from None
            self._owners += owners
            self.addresses[self.ready : self.ready + len(owners)] = addresses
            self.ready += len(owners)

    def release(self, stop: int) -> None:
        """Let go of the blocks that only targets before `stop` use. Their results then own them."""
        for block in np.unique(self.block[self._passed : stop]).tolist():
            if self._last_users[block] < stop:
                self._owners[block - self._first_new] = None
        self._passed = stop

    @cached_property
    def _last_users(self) -> Column:
        last = filled(self.blocks)
        last[self.block] = np.arange(len(self.block))
        return last

    def results(self, targets: Column | slice = slice(None)) -> list[Any]:
        """Return the arrays of some new targets, whose blocks are ready."""
        block = self.block[targets] - self._first_new
        order = block.argsort(kind="stable")
        block = block[order]
        specs = [self._specs[number] for number in self.kind[targets][order].tolist()]
        offsets = self.offset[targets][order].tolist()
        edges = [*changes(block).nonzero()[0].tolist(), len(block)]
        arrays = []
        for (first, stop), number in zip(itertools.pairwise(edges), block[edges[:-1]].tolist()):
            if self._slabs[number]:
                packer = self.allocator(self._orders[number][0])
                assert isinstance(packer, Packer)
                arrays += packer.views(self._owners[number], specs[first:stop], offsets[first:stop])
            else:
                arrays.append(self._owners[number])
        return [arrays[place] for place in order.argsort().tolist()]
