"""Restores into PyTorch modules and state dicts, and loads native tensors."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..api import checkpoint, restoring
from ..api.checkpoint import Path
from ..api.restoring import Window
from ..core import dtypes, geometry
from ..core.errors import releases_on_error
from ..core.nesting import empty_branches
from ..engine import targets
from ..engine.execute import Progress, execute
from ..mapping.assignment import Target
from ..mapping.report import Report
from ..mapping.rules import Rules, as_rules
from . import dtensor, models, tensors
from .extra_state import ExtraState
from .tensors import Device

__all__ = ["load", "restore"]


@releases_on_error
def load(
    path: Path,
    names: Iterable[str] | None = None,
    device: Device = "auto",
    dtype: torch.dtype | str | None = None,
    verify: bool = True,
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Like `gpuckpt.load`, but gives torch tensors.

    >>> state = gpuckpt.torch.load("model.ckpt", device="cuda", dtype=torch.bfloat16)

    What torch has no dtype for, such as strings, stays a numpy array.
    """
    place = tensors.choose_device(device)
    cast = tensors.NAMES.get(dtype, str(dtype)) if isinstance(dtype, torch.dtype) else dtype
    with checkpoint.open(path, storage_options=storage_options) as ckpt:
        if place.type == "cpu":
            arrays = ckpt.load(names, "cpu", cast, verify, progress=progress)
            return {name: tensors.from_host(array) for name, array in arrays.items()}
        results, requests, target = {}, [], dtypes.cast_target(cast)
        for selection in [ckpt.select(name) for name in ckpt.chosen(names)]:
            name, shape, stored, _ = selection.entry
            kind = dtypes.after_cast(stored.numpy, target)
            native = dtypes.from_numpy(kind).name in tensors.TORCH_TYPES
            results[name] = result = (
                tensors.empty(shape, kind, place) if native else np.empty(shape, kind)
            )
            requests.append(
                (selection, tensors.view(result) if isinstance(result, torch.Tensor) else result)
            )
        torch.cuda.synchronize(place)
        execute(targets.plans(requests, verify), progress)
    return results


@releases_on_error
def restore(
    model: models.Model,
    path: Path,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    device: Device = "auto",
    drop_optimizer: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Fill a module's parameters and buffers, or a state dict, in place; see `gpuckpt.restore`.

    >>> print(gpuckpt.torch.restore(model, "bert_model.ckpt", rules="bert.toml"))

    Tensors on the `meta` device are replaced by new ones on `device`. Others stay where they are.
    If there are DTensors, every rank of their mesh must make the call, and restores its own share.
    """
    start = time.perf_counter()
    state = models.state_of(model)
    team = dtensor.team_of(state.values())
    with contextlib.ExitStack() as stack:
        with team.together():
            extra = ExtraState(model, state)
            state = {name: tensor for name, tensor in state.items() if name not in extra.names}
            unsaved = models.unsaved(model, state)
            ckpt = stack.enter_context(checkpoint.open(path, storage_options=storage_options))
            rules = as_rules(rules)
            state |= unsaved | extra.destinations(ckpt, rules)
            parts = {name: dtensor.local(tensor) for name, tensor in state.items()}
            boxes = {name: dtensor.box_of(tensor, name) for name, tensor in state.items()}
            wanted = {n: _target(n, state[n], parts[n], n in unsaved) for n in state}
            branches = empty_branches(model, ".") if isinstance(model, Mapping) else ()
            assignment = restoring.assign(ckpt, wanted, rules, strict, drop_optimizer, branches)
            written = {name: parts[name] for name in assignment.written if not wanted[name].blank}
            windows = [_window(name, boxes[name], part) for name, part in written.items()]
            restoring.check_apart(windows, ckpt.path)
            blank = [group[0] for group in assignment.tied.values() if wanted[group[0]].blank]
            places = {name: _place(state[name], device) for name in blank}
            made = {
                name: tensors.empty(geometry.shape_of(boxes[name]), wanted[name].dtype, place)
                for name, place in ({} if dry_run else places).items()
            }
            windows += [_window(name, boxes[name], part) for name, part in made.items()]
            for used in {part.device for part in (written | made).values() if part.is_cuda}:
                torch.cuda.synchronize(used)  # an initialiser may still be running, on any stream
        if not dry_run:
            torch.autograd.graph.increment_version(
                [t for n in written for t in (state[n], parts[n])]
            )
            restoring.write(assignment, windows, verify, progress, team)
            models.materialise(model, {wanted[name].identity: part for name, part in made.items()})
            extra.hand_over({name: made.get(name, state[name]) for name in assignment.written})
            models.check_materialised(model)
    return assignment.report.finished(start, dry_run)


def _target(name: str, tensor: torch.Tensor, part: torch.Tensor, unsaved: bool) -> Target:
    dtype = tensors.numpy_type(part, name)
    shape, identity = tuple(tensor.shape), tensors.identity(part)
    return Target(shape, dtype, identity, blank=part.is_meta, optional=unsaved, unsaved=unsaved)


def _place(tensor: Any, device: Device) -> torch.device:
    return tensors.choose_device(
        tensor.device_mesh.device_type if dtensor.is_dtensor(tensor) else device
    )


def _window(name: str, box: geometry.Box, part: torch.Tensor) -> Window:
    view = tensors.view(part)
    targets.check_writable(view, name)
    return Window(name, box, view)
