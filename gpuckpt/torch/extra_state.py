"""Tensors that a module gives out by `get_extra_state`, and takes back by `set_extra_state`."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..mapping.matching import Matches
from .models import Model

# Activation checkpointing and FSDP keep their wrappers out of the state dict's names.
_WRAPPER = re.compile(r"_(?:checkpoint|fsdp)_wrapped_module\.")


class ExtraState:
    """Such a tensor is often made for the occasion, so writing into it would change nothing."""

    def __init__(self, model: Model, state: Mapping[str, Any]) -> None:
        self._owners: dict[str, torch.nn.Module] = {}
        self._current: dict[str, torch.Tensor] = {}
        self.names: set[str] = set()
        modules = () if isinstance(model, Mapping) else model.named_modules(remove_duplicate=False)
        for path, module in modules:
            if type(module).get_extra_state is torch.nn.Module.get_extra_state:
                continue
            name = f"{path}._extra_state".removeprefix(".")
            name = name if name in state else _WRAPPER.sub("", name)
            self.names.add(name)
            takes_it = type(module).set_extra_state is not torch.nn.Module.set_extra_state
            if takes_it and name in state:
                self._owners[name], self._current[name] = module, state[name]

    def destinations(self, matches: Matches) -> dict[str, Any]:
        """Return a tensor to restore into for each name. A shared module's names share one."""
        shapes = self._stored_shapes(matches)
        made: dict[torch.nn.Module, torch.Tensor] = {}
        for name, module in self._owners.items():
            current = self._current[name].detach()
            shape = shapes.get(module, current.shape)
            if module not in made:
                fits = shape == current.shape
                made[module] = current.clone() if fits else current.new_empty(shape)
        return {name: made[module] for name, module in self._owners.items()}

    def hand_over(self, written: Mapping[str, torch.Tensor]) -> None:
        for name, module in self._owners.items():
            if name in written:
                module.set_extra_state(written[name])

    def _stored_shapes(self, matches: Matches) -> dict[torch.nn.Module, tuple[int, ...]]:
        """State that is only renamed keeps its stored shape, as a history may have any length."""
        shapes = {}
        for source, rule, target in matches.into(self._owners):
            steps = rule.region, rule.unflatten, rule.permute, rule.reshape, rule.into, rule.vocab
            if not rule.resize and all(step is None for step in steps):
                shapes[self._owners[target]] = matches.catalog.kind_at(source).shape
        return shapes
