"""Takes the place of the one step of `from_pretrained` that reads the weights."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel
from transformers.core_model_loading import SkipParameters, set_param_for_module
from transformers.integrations.accelerate import expand_device_map
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.utils.loading_report import LoadStateDictInfo

from .. import engine
from ..api import checkpoint as checkpoints
from ..api.checkpoint import Checkpoint, catalog_of
from ..catalog import Catalog
from ..core import dtypes
from ..core.columns import Column, column, filled, numbered
from ..engine import Layout, Progress, Requests, Targets, View
from ..torch import tensors
from .names import Group, Names
from .placements import NotACopyError
from .recipes import Recipe, Recipes
from .streaming import StoredTensor

# The grouping and the choice of dtypes here follow this release's loader, which is private.
TESTED = "5.27"


class Order(NamedTuple):
    """A parameter for the engine to make."""

    recipe: Recipe
    rows: Column  # of the recipe's sources


class Loader:
    def __init__(self, allow_overflow: bool, progress: Progress | None) -> None:
        self._allow_overflow, self._progress = allow_overflow, progress
        self.was_called = False
        self.streamed: dict[str, str] = {}  # why each parameter took the slower path

    def load(self, model: Any, state_dict: None, files: list[str], config: Any) -> Any:
        """Do the work of `PreTrainedModel._load_pretrained_model`."""
        self.was_called = True
        if is_deepspeed_zero3_enabled():  # type: ignore[no-untyped-call]
            raise ValueError("gpuckpt does not load under DeepSpeed's ZeRO 3")
        with checkpoints.open(files) as checkpoint:
            if not (reason := _why_all_is_streamed(model, config)):
                return self._load(model, checkpoint, config), None
            self.streamed = dict.fromkeys(model.state_dict(), reason)
            stored = {
                name: StoredTensor(checkpoint, row, self._allow_overflow)
                for row, name in enumerate(checkpoint)
            }
            return type(model)._load_pretrained_model(model, stored, files, config)

    def _load(self, model: Any, checkpoint: Checkpoint, config: Any) -> LoadStateDictInfo:
        catalog, state = catalog_of(checkpoint), model.state_dict(keep_vars=True)
        transforms = config.weight_mapping or []
        names = Names(list(checkpoint), transforms, model.base_model_prefix, state)
        recipes = Recipes(catalog, model, state, config)
        orders: dict[str, Order] = {}
        made_by: dict[str, list[str]] = {}
        for group in names.groups.values():
            rows = column(group.sources())
            try:
                found = recipes.of(group, rows)
            except NotACopyError as error:
                self.streamed[group.name] = str(error)
            else:
                orders.update({name: Order(recipe, rows) for name, recipe in found.items()})
                made_by[group.name] = list(found)
        places = expand_device_map(config.device_map, [*orders, *self.streamed])
        made = self._make(catalog, orders, recipes.views, places)

        info = LoadStateDictInfo(
            missing_keys=set(state),
            unexpected_keys=names.unexpected,
            mismatched_keys=set(),
            conversion_errors={},
            error_msgs=[],
            skipped_pp_keys=set(),
        )
        quantiser = config.hf_quantizer
        for group in names.groups.values():
            # Why a conversion was skipped is in `info`, and transformers raises it later.
            with contextlib.suppress(SkipParameters):
                if group.name in made_by:
                    results = {name: made[name] for name in made_by[group.name]}
                else:
                    place = places[group.name]
                    sources = self._read(checkpoint, group, recipes, place)
                    converted = group.convert(sources, model, quantiser, info)
                    results = {name: tensor.to(place) for name, tensor in converted.items()}
                for name, tensor in results.items():
                    set_param_for_module(model, name, tensor, info, quantiser)
        # `save_pretrained` undoes these.
        model._weight_conversions = [each for each in transforms if each.was_used()]
        return info

    def _read(
        self, checkpoint: Checkpoint, group: Group, recipes: Recipes, place: Any
    ) -> Iterator[torch.Tensor]:
        if group.converter and group.converter.force_cpu:
            place = "cpu"
        for row in group.sources():
            dtype = recipes.dtype_for(group, catalog_of(checkpoint).kind_at(row))
            yield StoredTensor(checkpoint, row, self._allow_overflow)[...].to(place, dtype)

    def _make(
        self,
        catalog: Catalog,
        orders: Mapping[str, Order],
        views: Sequence[View],
        places: Mapping[str, Any],
    ) -> dict[str, torch.Tensor]:
        """Read everything that is a strided copy, in one pass over the files."""
        if not orders:
            return {}
        each = orders.values()
        tensor = np.concatenate([rows[recipe.source] for recipe, rows in each])
        scale = np.concatenate([recipe.scale_rows(rows) for recipe, rows in each])
        view = np.concatenate([recipe.view for recipe, _ in each])
        counts = column(len(recipe.view) for recipe, _ in each)
        selection = engine.select(catalog, tensor).sound()

        # Targets that come in file order are allocated while the first ones are being read.
        firsts = filled(len(orders))
        firsts[np.arange(len(orders)).repeat(counts)] = selection.position
        in_file_order = firsts.argsort(kind="stable")
        chosen = {place: tensors.choose_device(place) for place in set(places.values())}
        kinds, kind = numbered(
            (places[name], recipe.shape, recipe.dtype) for name, (recipe, _) in orders.items()
        )
        layouts = [
            Layout.dense(tensors.engine_device(chosen[place]), shape, _numpy_type(dtype))
            for place, shape, dtype in kinds
        ]
        allocators = tensors.allocators(list(chosen.values()))
        targets = Targets(layouts, kind[in_file_order], None, allocators)
        target = in_file_order.argsort()
        requests = Requests(tensor, target.repeat(counts), view, views, scale)
        engine.execute(selection, requests, targets, True, self._progress, self._allow_overflow)
        return dict(zip(orders, map(tensors.wrapped, targets.results(target))))


def _numpy_type(dtype: torch.dtype) -> dtypes.NumpyDType:
    return dtypes.BY_NAME[tensors.NAMES[dtype]].numpy


def _why_all_is_streamed(model: Any, config: Any) -> str | None:
    if not transformers.__version__.startswith(f"{TESTED}."):
        return f"transformers is {transformers.__version__}, and not the tested {TESTED}"
    if type(model)._load_pretrained_model is not PreTrainedModel._load_pretrained_model:
        return f"{type(model).__name__} has a loader of its own"
    if config.hf_quantizer and not config.hf_quantizer.pre_quantized:
        return "they are quantised while they load"
    for place in (config.device_map or {}).values():
        if not isinstance(place, int) and str(place).partition(":")[0] not in ("cpu", "cuda"):
            return f"device_map has {place}"
    return None
