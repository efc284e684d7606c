"""Finds the tensors of a module or a state dict, and replaces its meta ones."""

from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

import torch

from ..core.errors import listed
from ..core.nesting import flatten, levels
from .describing import identity, memory
from .dtensor import local, with_local

Model: TypeAlias = torch.nn.Module | Mapping[str, Any]


def state_of(model: Model) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module | Mapping):
        raise TypeError(f"expected a module or a state dict, not {type(model).__name__}")
    # DCP also joins nested keys with a dot.
    state = flatten(model, ".") if isinstance(model, Mapping) else model.state_dict(keep_vars=True)
    return {
        name: value
        for name, value in state.items()
        if not name.endswith("_extra_state") or isinstance(value, torch.Tensor)
    }


def unsaved(model: Model, state: Mapping[str, Any]) -> dict[str, Any]:
    """Check that writing `state` changes the model, and return the buffers that it leaves out."""
    if isinstance(model, Mapping):
        frozen = any(not isinstance(level, MutableMapping) for level in levels(model))
        if frozen and any(local(t).is_meta for t in state.values()):
            raise TypeError("meta tensors can only be replaced in a mapping that can be changed")
        return {}
    live = dict(model.named_parameters()) | dict(model.named_buffers())
    dense = {name: local(t) for name, t in live.items() if t.layout == torch.strided}
    memories = set(map(memory, dense.values()))
    for name, tensor in state.items():
        if memory(local(tensor)) not in memories:
            raise TypeError(
                f"the module's state dict has a copy of {name!r}, so it cannot be filled"
            )
    saved = {memory(local(tensor)) for tensor in state.values()}
    _check_replaceable(state, {name: t for name, t in dense.items() if memory(t) in saved})
    return {name: live[name] for name, tensor in dense.items() if memory(tensor) not in saved}


def _check_replaceable(state: Mapping[str, Any], live: Mapping[str, torch.Tensor]) -> None:
    """A meta tensor is replaced and not written, so no view of it would see the new values."""
    shown = {identity(local(t)): name for name, t in state.items() if local(t).is_meta}
    held = {identity(t): name for name, t in live.items() if t.is_meta}
    names = [name for key, name in (held | shown).items() if (key in held) != (key in shown)]
    if names:
        raise TypeError(
            f"{listed(names)} are on the meta device, and the module and its state dict hold "
            "them as different views, so they cannot be filled; build that module on a real device"
        )


def wait_for(places: Iterable[torch.device]) -> None:
    """Wait before writing into a model, as an initialiser may still be running on any stream."""
    for place in places:
        if place.type == "cuda":
            torch.cuda.synchronize(place)


def check_materialised(model: Model) -> None:
    if isinstance(model, Mapping):
        held = state_of(model)
    else:
        held = dict(model.named_parameters()) | dict(model.named_buffers())
    if left := [name for name, tensor in held.items() if local(tensor).is_meta]:
        raise TypeError(
            f"the restore has left {listed(left)} on the meta device; build the model on a real one"
        )


def materialise(model: Any, made: Mapping[Hashable, torch.Tensor]) -> None:
    """Put the new tensors in the places of the meta ones, keeping ties."""
    holders: list[Any]
    if isinstance(model, torch.nn.Module):
        holders = [each for m in model.modules() for each in (m._parameters, m._buffers)]
    else:
        holders = list(levels(model))
    replacements: dict[tuple[Hashable, bool], torch.Tensor] = {}
    for holder in holders:
        for name, old in holder.items():
            is_meta = isinstance(old, torch.Tensor) and local(old).is_meta
            if not is_meta or (key := identity(local(old))) not in made:
                continue
            is_parameter = isinstance(old, torch.nn.Parameter)
            if (key, is_parameter) not in replacements:
                new = with_local(old, made[key])
                if is_parameter and new is made[key]:
                    new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
                elif is_parameter:
                    new = torch.nn.Parameter(new, old.requires_grad)
                new.__dict__.update(old.__dict__)
                replacements[key, is_parameter] = new
            holder[name] = replacements[key, is_parameter]
