"""What a TF2 checkpoint's object graph says about its tensors.

A tensor's key is the first path from the root to its variable, then `/.ATTRIBUTES/` and the name
of an attribute. A variable that several objects share is stored once.
"""

import bisect
import collections
from collections.abc import Collection, Iterator
from typing import Any

from ..catalog import Variable, decode_name
from ..errors import CheckpointError
from ..pb.checkpoint_pb2 import TrackableObjectGraph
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
    """Return the optimizers' own variables, and the slots that Keras 3 does not list as such."""
    settings: set[int] = set()
    lists: dict[str, set[int]] = {"_variables": set(), "_trainable_variables": set()}
    for node, own in zip(nodes, children):
        named = {name: child for child, name in own}
        is_keras = {"_iterations", *lists} <= named.keys()
        if is_keras or node.slot_variables:
            settings.update(named.values())
        for name in lists if is_keras else ():
            lists[name].add(named[name])
    state, weights = (
        {i for holder in each for i, _ in children[holder]} for each in lists.values()
    )
    weights.update(s.original_variable_node_id for node in nodes for s in node.slot_variables)
    return settings - weights, state - settings - weights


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
