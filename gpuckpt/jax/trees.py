"""Describes a JAX tree's leaves as destinations, and puts new ones together from their shards."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from ..core import geometry, memory
from ..core.columns import column, numbered
from ..core.errors import CheckpointError
from ..core.geometry import Box, Shape
from ..devices import HOST
from ..engine import NEW, Layout
from ..mapping.assignment import Assignment
from ..mapping.feeds import Destinations, Target, Windows
from ..mapping.matching import Matches
from . import arrays


class _Shard(NamedTuple):
    """A distinct box of a leaf that this process holds."""

    leaf: int  # among the destinations
    box: Box
    places: Sequence[Any]


class Tree:
    def __init__(self, tree: Any, matches: Matches) -> None:
        flat, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self._leaves = {_name(keys): leaf for keys, leaf in flat}
        if len(self._leaves) < len(flat):
            raise ValueError("two leaves of the tree have the same name")
        targets = {n: target for n, leaf in self._leaves.items() if (target := _target(n, leaf))}
        _widen(targets, matches)
        kinds, kind = numbered(targets.values())
        self._names = list(targets)
        self.destinations = Destinations(
            self._names, kinds, kind, np.arange(len(kind)), _branches(tree)
        )

    def windows(self, assignment: Assignment, default: Any) -> Windows:
        """Return memory for each shard of each leaf that is written or has no values."""
        destinations, boxes_of = self.destinations, functools.cache(_boxes)
        is_blank = np.array([target.blank for target in destinations.kinds], bool)[
            destinations.kind
        ]
        self._shardings: dict[int, Any] = {}
        self._shards: list[_Shard] = []
        for leaf in (assignment.written | is_blank).nonzero()[0].tolist():
            sharding = getattr(self._leaves[self._names[leaf]], "sharding", None) or default
            self._shardings[leaf] = sharding
            own = boxes_of(sharding, destinations.target(leaf).shape)
            self._shards += [_Shard(leaf, box, places) for box, places in own.items()]
        keys = ((s.box, s.places[0], destinations.target(s.leaf).dtype) for s in self._shards)
        kinds, kind = numbered(keys)
        self.devices = {place: arrays.engine_device(place) for place in {key[1] for key in kinds}}
        layouts = [
            Layout.dense(
                arrays.device_for(self.devices[place], dtype), geometry.shape_of(box), dtype
            )
            for box, place, dtype in kinds
        ]
        addresses = np.full_like(kind, NEW)
        self._started: dict[int, Any] = {}
        partial = assignment.keeping
        for at, shard in enumerate(self._shards if partial else ()):
            if shard.leaf in partial and not is_blank[shard.leaf]:
                self._started[at], addresses[at] = self._own_values(shard, layouts[kind[at]])
        leaves = column(shard.leaf for shard in self._shards)
        return Windows(leaves, kind, addresses, [box for box, _, _ in kinds], layouts)

    def _own_values(self, shard: _Shard, layout: Layout) -> tuple[Any, int]:
        """Return a copy of a leaf's shard, for the elements that keep their values."""
        values, place = self._leaves[self._names[shard.leaf]], shard.places[0]
        if isinstance(values, jax.Array):
            values = next(each.data for each in values.addressable_shards if each.device == place)
        if layout.device is HOST:
            copy = np.array(values, layout.dtype, order="C")
            return copy, memory.addresses([copy]).item()
        copy = arrays.copy_of(values, place)
        return copy, arrays.addresses_of([copy]).item()

    def rebuilt(self, results: Sequence[Any]) -> Any:
        """Return the new tree, given the arrays of the windows that were NEW."""
        made, shards = iter(results), self._shards
        filled = [
            self._started[at] if at in self._started else next(made) for at in range(len(shards))
        ]
        names = [self._names[shard.leaf] for shard in shards]
        firsts = arrays.handed_over(filled, [shard.places[0] for shard in shards], names)
        home_of = functools.cache(make_single_device_sharding)
        parts: dict[int, list[jax.Array]] = {}
        for shard, first in zip(shards, firsts):
            for place in shard.places:
                home = home_of(place, memory_kind=self._shardings[shard.leaf].memory_kind)
                part = first if first.sharding == home else jax.device_put(first, home)
                parts.setdefault(shard.leaf, []).append(part)
        leaves = dict(self._leaves)
        for leaf, own in parts.items():
            sharding, shape = self._shardings[leaf], self.destinations.target(leaf).shape
            is_done = own[0].sharding == sharding
            whole = (
                own[0]
                if is_done
                else jax.make_array_from_single_device_arrays(shape, sharding, own)
            )
            leaves[self._names[leaf]] = whole
        return jax.tree_util.tree_unflatten(self._structure, leaves.values())


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _branches(tree: Any) -> list[str]:
    """Name the subtrees without leaves, such as the state of an optimizer that has none yet."""

    def is_empty(node: Any) -> bool:
        return isinstance(node, dict | list | tuple) and not node

    flat, _ = jax.tree_util.tree_flatten_with_path(tree, is_empty)
    return [_name(keys) for keys, node in flat if is_empty(node)]


def _target(name: str, leaf: Any) -> Target | None:
    """Describe a leaf, unless it is something other than numbers, which is passed through."""
    abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    if isinstance(getattr(leaf, "dtype", None), np.dtype):
        return Target(leaf.shape, leaf.dtype, blank=abstract)
    if isinstance(leaf, int | float | complex):
        return Target((), np.dtype(jax.numpy.result_type(leaf)), optional=True)
    if abstract:
        raise TypeError(f"{name!r} has no values, and no checkpoint holds its type, {leaf.dtype}")
    return None


def _widen(targets: dict[str, Target], matches: Matches) -> None:
    """Give their stored type to the leaves that JAX has narrowed, so as to narrow them again."""
    narrow = {name for name, target in targets.items() if target.dtype.kind in "iuc"}
    for source, _, name in matches.into(narrow):
        with contextlib.suppress(CheckpointError):  # the assignment reports it
            stored = matches.catalog.kind_at(source).dtype.numpy
            if stored.kind in "iuc" and arrays.narrowed(stored) == targets[name].dtype:
                targets[name] = targets[name]._replace(dtype=stored)


def _boxes(sharding: Any, shape: Shape) -> dict[Box, list[Any]]:
    """Return each distinct box that this process holds, with the devices that hold it."""
    boxes: dict[Box, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        box = tuple(part.indices(size)[:2] for part, size in zip(index, shape))
        boxes.setdefault(box, []).append(device)
    return boxes
