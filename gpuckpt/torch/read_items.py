"""Serves the boxes of tensors that a DCP planner asks for, as requests to the engine."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from .. import engine
from ..catalog import Catalog
from ..core import aliasing, geometry
from ..core.columns import Column, column, distinct, numbered
from ..core.errors import MismatchError
from ..core.geometry import Box
from ..devices import HOST
from ..engine import Draft, Layout, Requests, Targets, View
from ..engine.sharing import Choice, Sharing
from ..engine.team import Team
from ..mapping.misfits import check_dtype, misfit
from . import float4, models, tensors
from .describing import Described, plain_parts
from .saving import host_block

_READ_AHEAD = 128 << 20
_COMPARED = 32 << 20  # bytes of a tied tensor that are held at a time


class TensorReads:
    """Making one checks that every box is stored. Items are then known by their indices."""

    def __init__(
        self, catalog: Catalog, items: Sequence[ReadItem], verify: bool, allow_overflow: bool
    ) -> None:
        self._catalog, self._items = catalog, items
        self._verify, self._allow_overflow = verify, allow_overflow
        self._rows = catalog.rows([item.storage_index.fqn for item in items])
        self._kind = catalog.tensors.kind[self._rows]
        packed = [kind.dtype is tensors.FLOAT4 for kind in catalog.tensors.kinds]
        self._is_packed = np.array(packed, bool)[self._kind]
        self._boxes, self._box = numbered(map(_box_of, items, self._is_packed.tolist()))
        groups, group = distinct(self._kind, self._box)
        for number, (kind, box) in enumerate(groups):
            shape, wanted = catalog.tensors.kinds[kind].shape, self._boxes[box]
            inside = all(0 <= a <= b <= size for (a, b), size in zip(wanted, shape))
            if len(wanted) != len(shape) or not inside:
                cause = f"the planner asks for {geometry.describe(wanted)} of shape {list(shape)}"
                raise self._mismatch(int((group == number).argmax()), cause)
        self._selection = engine.select(catalog, self._rows, self._boxes, self._box).sound()

    def serve(self, planner: LoadPlanner, team: Team | None, exchange: Choice) -> None:
        """A `team` shares the reading of what goes straight into place, and is then ended."""
        every = np.arange(len(self._items))
        if getattr(planner.commit_tensor, "__func__", None) is not DefaultLoadPlanner.commit_tensor:
            # Its tensors may be temporary, or all the same one, so only one is asked for at a time.
            if team:
                team.end()
            self._copy(every, planner)
            return
        resolved = [self._resolved(index, planner) for index in every.tolist()]
        is_plain = [type(t) is torch.Tensor and (t.is_cpu or t.is_cuda) for t in resolved]
        plain = every[np.array(is_plain, bool) & ~self._is_packed]
        self._fill(plain, [resolved[index] for index in plain.tolist()], team, exchange)
        self._copy(np.delete(every, plain), planner)

    def _resolved(self, index: int, planner: LoadPlanner) -> torch.Tensor:
        item = self._items[index]
        tensor = planner.resolve_tensor(item).detach()
        if tensor.shape != tuple(item.lengths):
            raise self._mismatch(index, misfit(tuple(item.lengths), tuple(tensor.shape), False))
        if tensor.is_meta:
            raise self._mismatch(index, "its destination is on the meta device")
        return tensor

    def _fill(
        self, indices: Column, resolved: list[torch.Tensor], team: Team | None, exchange: Choice
    ) -> None:
        """Read straight into the planner's tensors."""
        state: dict[str, torch.Tensor] = {}
        for index, tensor in zip(indices.tolist(), resolved):
            name = self._items[index].dest_index.fqn
            state[f"{name}, part {index}" if name in state else name] = tensor
        described = Described(state, plain_parts(state), (), ())
        windows, places = described.windows(np.ones(len(state), bool), "cpu")
        self._check_dtypes(indices, windows.layouts, windows.kind)
        is_first = described.destinations.first == np.arange(len(state))
        own = windows.take(is_first)
        outlines = [aliasing.Outline(e.shape, e.strides, e.dtype.itemsize) for e in own.layouts]
        pairs = aliasing.overlapping(own.addresses, own.kind, outlines)
        sharing = own.destination[column(member for pair in pairs for member in pair)]

        models.wait_for(places)
        torch.autograd.graph.increment_version(resolved)
        targets = Targets(own.layouts, own.kind, own.addresses, tensors.allocators(places))
        requests = self._requests(indices[is_first], targets)
        work = self._selection, requests, targets
        if team:
            Sharing(team, *work, exchange, self._verify).run(self._allow_overflow).finish()
        else:
            engine.execute(*work, self._verify, None, self._allow_overflow)
        for at in np.union1d(sharing, (~is_first).nonzero()[0]).tolist():
            self._check_holds(indices.item(at), resolved[at], windows.layouts[windows.kind[at]])

    def _check_dtypes(self, indices: Column, layouts: Sequence[Layout], layout: Column) -> None:
        groups, group = distinct(self._kind[indices], layout)
        for number, (kind, room) in enumerate(groups):
            try:
                check_dtype(self._catalog.tensors.kinds[kind].dtype, layouts[room].dtype)
            except MismatchError as error:
                raise self._mismatch(indices[group == number].item(0), error.cause) from None

    def _check_holds(self, index: int, tensor: torch.Tensor, layout: Layout) -> None:
        """Raise unless a tensor that shares its memory has ended up with its own stored values."""
        box, only = self._boxes[self._box[index]], column([0])
        for part in geometry.blocks(box, layout.dtype.itemsize, _COMPARED):
            dense = Layout.dense(HOST, geometry.shape_of(part), layout.dtype)
            targets = Targets([dense], only)
            requests = Requests(self._rows[[index]], only, only, [View(part, 0, dense.strides)])
            # What the tensor holds was verified, and this has to equal it.
            engine.execute(self._selection, requests, targets, False, None, True)
            held = host_block(tensor, layout.dtype, geometry.relative(part, box))
            stored = targets.results()[0]
            if not np.array_equal(held.reshape(-1).view("u1"), stored.reshape(-1).view("u1")):
                cause = "its destination is tied to another, whose stored values are different"
                raise self._mismatch(index, cause)

    def _copy(self, indices: Column, planner: LoadPlanner) -> None:
        """Read ahead into the host's memory, and take the planner through the items one by one."""
        if not len(indices):
            return
        indices = indices[self._selection.position[indices].argsort(kind="stable")]
        groups, group = distinct(self._kind[indices], self._box[indices])
        kinds = self._catalog.tensors.kinds
        layouts = [
            Layout.dense(HOST, geometry.shape_of(self._boxes[box]), kinds[kind].dtype.numpy)
            for kind, box in groups
        ]
        targets = Targets(layouts, group, largest_slab=_READ_AHEAD // 8)
        draft = Draft(self._selection, self._requests(indices, targets), targets, self._verify)
        arrays = engine.streamed(engine.make_plan(draft, streams=True), targets, _READ_AHEAD)
        with contextlib.closing(arrays):
            for index in indices.tolist():
                tensor = self._resolved(index, planner)
                tensor.copy_(self._cast(index, tensors.wrapped(next(arrays)), tensor.dtype))
                planner.commit_tensor(self._items[index], tensor)

    def _cast(self, index: int, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Refuse what the engine would."""
        if dtype == stored.dtype:
            return stored
        if not {stored.dtype, dtype} <= tensors.FLOATS:
            raise self._mismatch(index, f"{stored.dtype} is not cast to the destination's {dtype}")
        result = stored.to(dtype)
        if not self._allow_overflow:
            name = self._items[index].storage_index.fqn
            tensors.check_cast(stored, result, self._catalog.path, name)
        return result

    def _requests(self, indices: Column, targets: Targets) -> Requests:
        groups, view = distinct(self._box[indices], targets.kind)
        views = [View(self._boxes[box], 0, targets.layouts[kind].strides) for box, kind in groups]
        return Requests(self._rows[indices], np.arange(len(indices)), view, views)

    def _mismatch(self, index: int, cause: str) -> MismatchError:
        return MismatchError(cause, self._catalog.path, self._items[index].storage_index.fqn)


def _box_of(item: ReadItem, is_packed: bool) -> Box:
    """An item counts from the corner of a chunk, which only a custom planner makes other than 0."""
    corner = item.storage_index.offset or [0] * len(item.lengths)
    starts = [first + offset for first, offset in zip(corner, item.storage_offsets)]
    box = tuple((start, start + length) for start, length in zip(starts, item.lengths))
    return float4.values_box(box) if is_packed else box
