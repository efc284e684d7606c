"""A storage reader for `torch.distributed.checkpoint.load`: its metadata, and the ranks' plans."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ..api import loading
from ..api.checkpoint import Readable, reading
from ..catalog import Catalog, Kind, StandIn
from ..core.errors import CheckpointError, MismatchError, releases_on_error
from ..devices import HOST
from ..engine.fingerprint import difference, fingerprint
from ..engine.sharing import Choice, check_choice
from . import float4, ranks, tensors
from .read_items import TensorReads

_Id = str | os.PathLike[str]


class Reader(StorageReader):
    """Reads for `dcp.load`, from any format that gpuckpt opens.

    >>> dcp.load({"model": model, "optimizer": optimizer}, storage_reader=Reader("step-500"))

    The options are those of `gpuckpt.load`. A `checkpoint_id` given to `dcp.load` replaces `path`.
    A reader cannot see which ranks load together. Give them as `group`, or `exchange=True` for all,
    and they share the reading as in `restore`.
    """

    _catalog: Catalog

    def __init__(
        self,
        path: Readable,
        *,
        exchange: Choice = "auto",
        group: ranks.Group = None,
        verify: bool = True,
        allow_overflow: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice(exchange)
        self._exchange, self._group = exchange, group
        self._path, self._storage_options = path, storage_options
        self._verify, self._allow_overflow = verify, allow_overflow
        self._opened = contextlib.ExitStack()

    def reset(self, checkpoint_id: _Id | None = None) -> None:
        self._opened.close()
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _Id) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    # After a failure, DCP would call a method that takes `**kwargs` again, and then go on without
    # collectives while the other ranks wait in one.
    def read_metadata(self) -> dcp.Metadata:
        self._opened.close()
        catalog = self._opened.enter_context(reading(self._path, self._storage_options))
        catalog.check_complete()
        self._catalog = catalog
        kinds = list(map(_described, catalog.tensors.kinds))
        entries = dict.fromkeys(catalog.settings(), _NOT_A_TENSOR)
        entries.update(zip(catalog.names, map(kinds.__getitem__, catalog.tensors.kind.tolist())))
        # Any other entry would have the planner blame the shape, or ask for nothing.
        entries.update((catalog.listing[row], _NOT_A_TENSOR) for row in catalog.tensors.faults)
        # A planner that builds a state dict from nothing nests it by these paths.
        return dcp.Metadata(entries, catalog.key_paths() or None, storage_meta=dcp.StorageMeta())

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return plan
        opened = self._catalog.path, fingerprint(self._catalog)
        return dataclasses.replace(plan, storage_data=opened)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Raise, before any rank writes, unless all have opened the same save."""
        if len(plans) == 1:
            return plans
        if any(plan.storage_data is None for plan in plans):
            raise ValueError(
                "the planner's create_global_plan has dropped each plan's storage_data, which says "
                "what its rank has opened; change plans with dataclasses.replace"
            )
        own = fingerprint(self._catalog)
        for rank, (path, theirs) in enumerate(plan.storage_data for plan in plans):
            if cause := difference(self._catalog, own, theirs):
                raise CheckpointError(
                    "the ranks have opened different checkpoints, this one and "
                    f"rank {rank}'s '{path}': {cause}",
                    self._catalog.path,
                )
        return [dataclasses.replace(plan, storage_data=None) for plan in plans]

    @releases_on_error
    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        boxes = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        team = ranks.team_of(self._group, or_all=self._exchange is True)
        with team or contextlib.nullcontext(), self._opened:
            pickles = self._pickles(objects)
            reads = TensorReads(self._catalog, boxes, self._verify, self._allow_overflow)
            reads.serve(planner, team, self._exchange)
        for item in objects:
            planner.load_bytes(item, io.BytesIO(pickles[item.storage_index.fqn]))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _pickles(self, items: list[ReadItem]) -> dict[str, bytes]:
        """Return each entry that is not a tensor as the `torch.save` archive that planners take."""
        catalog, settings = self._catalog, self._catalog.settings()
        pickles, stored = {}, []
        for name in (item.storage_index.fqn for item in items):
            if name in settings and name not in catalog.names:
                if type(value := settings[name]) is StandIn:
                    cause = f"it is {value}, an object that only torch.load can rebuild"
                    raise MismatchError(cause, catalog.path, name)
                torch.save(value, archive := io.BytesIO())
                pickles[name] = archive.getvalue()
                continue
            dtype = catalog.kind(name).dtype
            if not catalog.is_pickled(name):  # other strings must never be unpickled
                raise MismatchError(f"torch has no dtype for {dtype.name}", catalog.path, name)
            stored.append(name)
        home = loading.Home(lambda dtype: HOST)
        arrays = loading.load(catalog, stored, home, None, self._verify, None, False)
        return pickles | {name: array.item() for name, array in arrays.items()}


_NOT_A_TENSOR: dcp.STORAGE_TYPES = dcp.BytesStorageMetadata()


def _described(kind: Kind) -> dcp.STORAGE_TYPES:
    """Show a tensor as one chunk. The planner would pass over a gap between the saved ones."""
    if (dtype := tensors.torch_type(kind.dtype.numpy)) is None:
        return _NOT_A_TENSOR
    size = torch.Size(kind.shape)
    if dtype is float4.UNPACKED:
        if not float4.can_pack(kind.shape):
            return _NOT_A_TENSOR
        dtype, size = float4.PACKED, torch.Size([*size[:-1], size[-1] // 2])
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), size, [whole])
