"""Turns a group's conversion into views for the engine, once for each kind of group."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import core_model_loading
from transformers.core_model_loading import build_glob_alternation

from ..catalog import Catalog, Kind
from ..core import geometry
from ..core.columns import Column, column
from ..core.geometry import Shape
from ..engine import NO_SCALE, View
from ..torch.tensors import torch_type
from . import tracing
from .names import Group
from .placements import NotACopyError
from .tracing import Traced

_DEQUANTISE = "transformers.integrations.finegrained_fp8", "Fp8Dequantize"


class Recipe(NamedTuple):
    """How to make one parameter. Sources are counted through the group's rows."""

    shape: Shape
    dtype: torch.dtype
    source: Column
    scale: Column
    view: Column  # in `Recipes.views`

    def scale_rows(self, rows: Column) -> Column:
        return np.where(self.scale == NO_SCALE, NO_SCALE, rows[self.scale])


class Recipes:
    def __init__(self, catalog: Catalog, model: Any, state: Mapping[str, Any], config: Any) -> None:
        self._catalog, self._model, self._state = catalog, model, state
        self._quantiser = config.hf_quantizer
        self._kept_dtypes = config.dtype_plan or {}
        self._kept, self._glob_of, _ = build_glob_alternation(list(self._kept_dtypes))
        self._known: dict[Hashable, Recipe] = {}
        self.views: list[View] = []

    def dtype_for(self, group: Group, kind: Kind) -> torch.dtype | None:
        """Return what transformers casts a tensor to before it converts it."""
        dtype: torch.dtype | None = self._state[group.name].dtype
        if self._kept_dtypes and (match := self._kept.search(group.name)):
            dtype = self._kept_dtypes[self._glob_of[str(match.lastgroup)]]
        if self._quantiser:
            example = torch.empty(0, dtype=torch_type(kind.dtype.numpy))
            dtype = self._quantiser.get_new_dtype(group.converter, example, dtype)
        return dtype

    def of(self, group: Group, rows: Column) -> dict[str, Recipe]:
        """Return a recipe for each of a group's parameters, or raise NotACopyError."""
        converter, empty = group.converter, self._state[group.name]
        tensors = self._catalog.tensors
        numbers = tensors.kind[rows].tolist()
        dtypes = {each: self.dtype_for(group, tensors.kinds[each]) for each in set(numbers)}
        # All that an operation of transformers' core can know, if it makes a single parameter.
        key: tuple[Hashable, ...] = (*numbers, *dtypes.items(), empty.shape, empty.dtype)
        if converter:
            counts = zip(group.rows, map(len, group.rows.values()))
            key += (converter, converter.target_patterns[0] in group.name, *counts)
        if key in self._known:
            return {group.name: self._known[key]}
        sources = [
            tracing.cast(_traced(source, tensors.kinds[number]), dtypes[number])
            for source, number in enumerate(numbers)
        ]
        recipes = {name: self._recipe(each) for name, each in self._trace(group, sources).items()}
        if list(recipes) == [group.name]:
            self._known[key] = recipes[group.name]
        return recipes

    def _trace(self, group: Group, sources: list[Traced]) -> dict[str, Traced]:
        if group.converter is None:
            return {group.name: sources[0]}
        converter = copy.copy(group.converter)
        converter.operations = [_traceable(each) for each in converter.operations]
        try:
            results = group._replace(converter=converter).convert(sources, self._model)
        except Exception as error:
            # If the checkpoint is at fault, the same happens with values, and is reported then.
            names = ", ".join(type(each).__name__ for each in converter.operations)
            raise NotACopyError(f"{names} is not a copy: {error}") from None
        if not all(isinstance(result, Traced) for result in results.values()):
            raise NotACopyError("its conversion makes values of its own")
        return results

    def _recipe(self, result: Traced) -> Recipe:
        shape, placements = tuple(result.shape), result.placements
        strides = geometry.row_major(shape, result.dtype.itemsize)
        views = [each.view(strides) for each in placements]
        self.views += views
        return Recipe(
            shape,
            result.dtype,
            column(each.source for each in placements),
            column(NO_SCALE if each.scale is None else each.scale for each in placements),
            column(range(len(self.views) - len(views), len(self.views))),
        )


def _traced(source: int, kind: Kind) -> Traced:
    dtype = torch_type(kind.dtype.numpy)
    if dtype is None:
        raise NotACopyError(f"torch has no {kind.dtype.name}")
    return tracing.stored(source, kind.shape, dtype)


def _traceable(operation: Any) -> Any:
    """Only the core's operations are traced, since those of quantisers may change the model."""
    kind = type(operation)
    if kind.__module__ == core_model_loading.__name__:
        return operation
    if (kind.__module__, kind.__name__) == _DEQUANTISE:
        # It still pairs the weights with their scales, and leaves the arithmetic to the engine.
        operation = copy.copy(operation)
        operation._dequantize_one = tracing.dequantised
        return operation
    raise NotACopyError(f"{kind.__name__} needs the values")
