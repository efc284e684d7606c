"""Edits a TF2 object graph so that it describes the tensors that are written with it.

TensorFlow restores by walking the graph beside the program's objects, and fails on a key that is
not stored. The parsed message is edited in place, which keeps the fields that our schema lacks.
No node is removed, as a SavedModel refers to them by their positions.
"""

import bisect
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from ...catalog import decode_name, encode_name
from ...core.errors import CheckpointError
from ...pb.checkpoint_pb2 import TrackableObjectGraph
from . import wire
from .object_graph import ATTRIBUTES, VALUE_SUFFIX

_SLOT = "/.OPTIMIZER_SLOT/"


def rewritten(
    stored: bytes, before: Collection[str], after: Collection[str], renamed: Mapping[str, str]
) -> bytes | None:
    """Return the graph for the tensors named in `after`, or None if it would describe none.

    `renamed` gives the new names of those of `before` that keep their values. A variable under a
    new name is found at the path that the name spells, and if only renamed, at its old one too.
    """
    graph = wire.parse(TrackableObjectGraph, stored)
    nodes = graph.nodes
    if not nodes:
        return None
    if not all(0 <= child.node_id < len(nodes) for node in nodes for child in node.children):
        raise CheckpointError("the object graph refers to a node that it does not have")
    ordered, emptied = sorted(before), set()
    fresh = {name for name in after if name not in before and name.endswith(VALUE_SUFFIX)}
    for number, node in enumerate(nodes):
        for index in reversed(range(len(node.attributes))):
            attribute = node.attributes[index]
            old = decode_name(attribute.checkpoint_key)
            new = _new_key(old, ordered, after, renamed)
            if new is None:
                del node.attributes[index]
                if not node.attributes and not node.children:
                    emptied.add(number)
            elif new != old:
                attribute.checkpoint_key = encode_name(new)
                fresh.add(new)
    _unlink(nodes, emptied)
    _link(nodes, fresh)
    return graph.SerializeToString() if any(node.attributes for node in nodes) else None


def _new_key(
    key: str, ordered: list[str], after: Collection[str], renamed: Mapping[str, str]
) -> str | None:
    """Return the key that an attribute's tensors have now, unless one of them is gone."""
    # A table or an iterator may be saved as a few tensors, whose keys extend the attribute's.
    first = bisect.bisect_left(ordered, key)
    own = list(itertools.takewhile(lambda name: name.startswith(key), ordered[first : first + 16]))
    endings = [""] if key in own else [name.removeprefix(key) for name in own]
    if not endings:
        return None
    if all(key + ending in after for ending in endings):
        return key
    new = renamed.get(key + endings[0], "").removesuffix(endings[0])
    follows = all(renamed.get(key + ending) == new + ending for ending in endings)
    return new if follows and attribute_of(new) == attribute_of(key) else None


def attribute_of(key: str) -> str:
    """Return the end of a key that a renaming must keep for TensorFlow to restore it, or ""."""
    _, mark, name = key.partition(ATTRIBUTES)
    return mark + name


def _unlink(nodes: Any, gone: set[int]) -> None:
    """Cut the links to variables without values, which TensorFlow would count as restored."""
    for node in nodes:
        for index in reversed(range(len(node.children))):
            if node.children[index].node_id in gone:
                del node.children[index]
        for index in reversed(range(len(node.slot_variables))):
            if node.slot_variables[index].slot_variable_node_id in gone:
                del node.slot_variables[index]


def _link(nodes: Any, keys: set[str]) -> None:
    """Make each object reachable by the path in its key."""
    holders = {a.checkpoint_key: i for i, node in enumerate(nodes) for a in node.attributes}
    # A slot's key holds the path of its variable, so the slots come last.
    for key in sorted(keys, key=lambda key: (_SLOT in key, key)):
        number = holders.get(encode_name(key))
        if number is None:
            number = len(nodes)
            name = VALUE_SUFFIX.removeprefix(ATTRIBUTES)
            nodes.add().attributes.add(name=encode_name(name), checkpoint_key=encode_name(key))
        path, is_slot, slot_path = key.removesuffix(attribute_of(key)).partition(_SLOT)
        steps = _steps(path)
        if is_slot:
            *optimizer, slot_name = _steps(slot_path)
            slot = TrackableObjectGraph.Slot(
                original_variable_node_id=_reach(nodes, steps),
                slot_name=slot_name,
                slot_variable_node_id=number,
            )
            slots = nodes[_reach(nodes, optimizer)].slot_variables
            if slot not in slots:
                slots.append(slot)
        else:
            _set_child(nodes[_reach(nodes, steps[:-1])], steps[-1], number)


def _steps(path: str) -> list[bytes]:
    """Split a path, in which ".S" stands for a slash and ".." for a dot."""
    return [
        encode_name(re.sub(r"\.[.S]", lambda match: "/" if match[0] == ".S" else ".", step))
        for step in path.split("/")
    ]


def _reach(nodes: Any, steps: list[bytes]) -> int:
    """Return the node at a path, after adding those that are missing on the way."""
    number = 0
    for step in steps:
        parent = nodes[number]
        number = next((c.node_id for c in parent.children if c.local_name == step), len(nodes))
        if number == len(nodes):
            nodes.add()
            _set_child(parent, step, number)
    return number


def _set_child(parent: Any, name: bytes, number: int) -> None:
    for child in parent.children:
        if child.local_name == name:
            child.node_id = number
            return
    # In front, since TensorFlow gives a value to the first object that it finds for it.
    parent.children.insert(0, TrackableObjectGraph.Child(node_id=number, local_name=name))
