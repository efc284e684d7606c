"""Restores into PyTorch modules and state dicts, and loads and saves native tensors."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..api import iterating, loading, restoring
from ..api.checkpoint import Path, Readable, reading
from ..api.loading import Names
from ..api.writing import Writer
from ..core.errors import releases_on_error
from ..core.nesting import empty_branches, flatten
from ..engine import NEW, Progress
from ..engine.sharing import Choice, check_choice
from ..formats.metadata import checked
from ..mapping.assignment import Assignment
from ..mapping.report import Report
from ..mapping.rules import Rules
from . import dtensor, float4, models, ranks, saving, tensors
from .describing import Described, identity, plain_parts
from .extra_state import ExtraState
from .tensors import Device

if TYPE_CHECKING:
    from .reader import Reader

__all__ = ["Reader", "iterate", "load", "restore", "save"]


def __getattr__(name: str) -> Any:
    if name == "Reader":  # its base class takes a second to import
        from .reader import Reader

        return Reader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@releases_on_error
def load(
    path: Readable,
    names: Names = None,
    device: Device = "auto",
    dtype: torch.dtype | str | None = None,
    verify: bool = True,
    *,
    allow_overflow: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Like `gpuckpt.load`, but gives torch tensors.

    >>> state = gpuckpt.torch.load("model.ckpt", device="cuda", dtype=torch.bfloat16)

    What torch has no dtype for, such as strings, stays a numpy array.
    """
    home, cast = tensors.home_of(device), tensors.cast_of(dtype)
    with reading(path, storage_options) as catalog:
        results = loading.load(catalog, names, home, cast, verify, progress, allow_overflow)
    return dict(zip(results, map(tensors.wrapped, results.values())))


def iterate(
    path: Readable,
    names: iterating.Choice = None,
    device: Device = "auto",
    dtype: torch.dtype | str | None = None,
    max_bytes: int = iterating.MAX_BYTES,
    *,
    group: ranks.Group = None,
    verify: bool = True,
    allow_overflow: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Like `gpuckpt.iterate`, but gives torch tensors.

    >>> model.load_weights(gpuckpt.torch.iterate("model.safetensors", device=0))

    With a process `group`, all its ranks must make the call and finish the loop. Each reads a share
    of the tensors, and is sent the rest of those that it has named.
    """
    team = ranks.team_of(group)
    with team or contextlib.nullcontext():
        home, cast = tensors.home_of(device), tensors.cast_of(dtype)
        options = max_bytes, verify, allow_overflow, storage_options
        return iterating.stream(path, names, home, cast, *options, tensors.wrapped, team)


def save(
    path: Path,
    model: models.Model,
    format: str | None = None,
    *,
    partitions: Mapping[str, Sequence[int]] | None = None,
    shards: int = 1,
    overwrite: bool = False,
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write a module or a state dict, from any device; see `gpuckpt.save`.

    >>> gpuckpt.torch.save("out/model.safetensors", model)

    Nested keys are joined by ".". In safetensors, tied weights are written under their first name,
    and the metadata maps each other name to that one.
    """
    if isinstance(path, torch.nn.Module | Mapping):
        raise TypeError("unlike torch.save, this takes the path first and then the model")
    writer = Writer(path, format, shards, overwrite)
    is_module = isinstance(model, torch.nn.Module)
    state = model.state_dict() if isinstance(model, torch.nn.Module) else flatten(model, ".")
    sources = [saving.source_of(name, value) for name, value in state.items()]
    # A module makes its views again, but whoever loads a plain dict expects each of its entries.
    tied = saving.ties(state, is_module) if writer.files.format == "safetensors" else {}
    metadata = tied | ({} if metadata is None else checked(metadata))
    written = [source for source in sources if source.name not in tied]
    writer.write(written, partitions or {}, metadata, progress)


@releases_on_error
def restore(
    model: models.Model,
    path: Readable,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    device: Device = "auto",
    exchange: Choice = "auto",
    group: ranks.Group = None,
    drop_optimizer: bool = False,
    verify: bool = True,
    allow_overflow: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Fill a module's parameters and buffers, or a state dict, in place; see `gpuckpt.restore`.

    >>> print(gpuckpt.torch.restore(model, "bert_model.ckpt", rules="bert.toml"))

    Tensors on the `meta` device are replaced by new ones on `device`. Others stay where they are.

    Every rank of `group` must make the call. By default those are the ranks of the DTensors' mesh,
    or without DTensors this rank alone, or all if `exchange` is True. In an exchange each rank
    reads a part, and sends the others what they need of it. "auto" chooses that for a remote store,
    for NCCL, and for ranks on several hosts.
    """
    start = time.perf_counter()
    state = models.state_of(model)
    team = ranks.team_of(group, dtensor.groups_of(state.values()), exchange is True)
    with team or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        check_choice(exchange)
        extra = ExtraState(model, state)
        for name in extra.names:
            state.pop(name, None)
        parts = plain_parts(state)
        unsaved = models.unsaved(model, dict(zip(state, parts)))
        catalog = stack.enter_context(reading(path, storage_options))
        matches = restoring.match(catalog, rules, drop_optimizer)
        added = unsaved | extra.destinations(matches)
        branches = list(empty_branches(model, ".")) if isinstance(model, Mapping) else []
        described = Described(state := state | added, parts + plain_parts(added), unsaved, branches)
        assignment = Assignment(matches, described.destinations, strict)
        staging = float4.Staging()
        windows, places = described.windows(assignment.written, device, staging)
        restoring.check_apart(assignment, windows)
        models.wait_for(places)
        if dry_run:
            if team:
                team.end()
            return assignment.report.finished(start, dry_run)
        parts, values = described.parts, list(state.values())
        changed = windows.destination[windows.addresses != NEW].tolist()
        wrappers = [values[index] for index in changed if values[index] is not parts[index]]
        torch.autograd.graph.increment_version([parts[index] for index in changed] + wrappers)
        allocators = tensors.allocators(places)
        results = restoring.write(
            assignment, windows, verify, allow_overflow, progress, allocators, team, exchange
        )
    staging.commit()
    made = dict(
        zip(windows.destination[windows.addresses == NEW].tolist(), map(tensors.wrapped, results))
    )
    if made:
        models.materialise(model, {identity(parts[index]): part for index, part in made.items()})
    # What was added comes last.
    extra.hand_over(
        {
            name: made.get(index, values[index])
            for index, name in enumerate(added, len(state) - len(added))
            if assignment.written[index]
        }
    )
    if made or extra.names:
        models.check_materialised(model)
    return assignment.report.finished(start, dry_run)
