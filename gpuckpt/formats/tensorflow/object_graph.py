"""What a TF2 checkpoint's object graph says about its tensors.

A tensor's key is the first path from the root to its variable, then `/.ATTRIBUTES/` and the name
of an attribute. A variable that several objects share is stored once.
"""

import bisect
import collections
from collections.abc import Collection, Iterator
from typing import Any

from ...catalog import Variable, decode_name
from ...catalog.training_state import KERAS_WEIGHTS, SETTINGS
from ...core.errors import CheckpointError
from ...pb.checkpoint_pb2 import TrackableObjectGraph
from . import wire

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
VALUE_SUFFIX = ATTRIBUTES + "VARIABLE_VALUE"
# Paths multiply at every shared object, so only the shortest few are kept.
MAX_PATHS = 16
_MAX_DEPTH = 64
_MAX_PATH_LENGTH = 1024


def variables(stored: bytes, names: Collection[str]) -> dict[str, Variable]:
    """Describe those of `names` that the graph knows."""
    nodes = wire.parse(TrackableObjectGraph, stored).nodes
    slots = {slot.slot_variable_node_id for node in nodes for slot in node.slot_variables}
    children = [[(c.node_id, decode_name(c.local_name)) for c in node.children] for node in nodes]
    if not all(0 <= i < len(nodes) for i in [*slots, *(i for each in children for i, _ in each)]):
        raise CheckpointError("the object graph refers to a node that it does not have")
    settings, unlisted = _of_optimizers(nodes, children)
    slots |= unlisted
    paths, ordered, found = _paths(children), sorted(names), {}
    for number, node in enumerate(nodes):
        for attribute in node.attributes:
            key = decode_name(attribute.checkpoint_key)
            own_path = key.rpartition(ATTRIBUTES)[0]
            aliases = tuple(path for path in paths[number] if path != own_path)
            name = decode_name(attribute.full_name) or None
            for stored_key in [key] if key in names else _starting_with(key, ordered):
                slot = number in slots
                found[stored_key] = Variable(
                    name, aliases, slot, number, slot or number in settings
                )
    return found


def _of_optimizers(nodes: Any, children: list[list[tuple[int, str]]]) -> tuple[set[int], set[int]]:
    """Return the optimizers' own variables, and the slots that Keras does not list as such."""
    settings: set[int] = set()
    scalers: set[int] = set()
    state_lists: set[int] = set()
    weight_lists: set[int] = set()
    for node, own in zip(nodes, children):
        if not node.slot_variables and not _is_optimizer({name for _, name in own}):
            continue
        for child, name in own:
            settings.add(child)
            if name == KERAS_WEIGHTS:
                weight_lists.add(child)
            elif name == "loss_scale":
                scalers.add(child)
            elif name.startswith("_"):  # `_variables`, `_momentums` and the like
                state_lists.add(child)
    settings.update(child for holder in scalers for child, _ in children[holder])
    state = {child for holder in state_lists for child, name in children[holder] if name.isdigit()}
    weights = {child for holder in weight_lists for child, _ in children[holder]}
    weights.update(s.original_variable_node_id for node in nodes for s in node.slot_variables)
    return settings - weights, state - settings - weights


def _is_optimizer(attributes: set[str]) -> bool:
    """Recognise an optimizer that lists no slots, as the graph does not record classes."""
    if "_iterations" in attributes:  # tf_keras, and Keras 3
        return not attributes.isdisjoint(["_variables", "_index_dict"])
    if "iterations" in attributes:  # early Keras 3
        return "_trainable_variables_indices" in attributes
    # The legacy ones, such as SGD without momentum, perhaps within a LossScaleOptimizer.
    return {"iter", "decay"} <= attributes <= SETTINGS | {"loss_scale", "base_optimizer"}


def _starting_with(key: str, ordered: list[str]) -> Iterator[str]:
    """A table or an iterator is saved as a few tensors, whose keys extend the attribute's."""
    first = bisect.bisect_left(ordered, key)
    return (n for n in ordered[first : first + 16] if ATTRIBUTES in key and n.startswith(key))


def _paths(children: list[list[tuple[int, str]]]) -> dict[int, list[str]]:
    paths: dict[int, list[str]] = collections.defaultdict(list)
    queue: collections.deque[tuple[tuple[int, ...], str]] = collections.deque([((0,), "")])
    while queue and children:
        route, prefix = queue.popleft()
        for child, name in children[route[-1]]:
            if child not in route and len(paths[child]) < MAX_PATHS:
                path = prefix + name.replace(".", "..").replace("/", ".S")
                paths[child].append(path)
                if len(route) < _MAX_DEPTH and len(path) < _MAX_PATH_LENGTH:
                    queue.append(((*route, child), path + "/"))
    return paths
