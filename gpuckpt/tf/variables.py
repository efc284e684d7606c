"""What the graph beside a checkpoint, a `.meta` file or `saved_model.pb`, says of its variables."""

import os
from typing import NamedTuple

from ..checkpoint import Checkpoint
from ..errors import CheckpointError
from ..formats import wire
from ..formats.names import SHARD
from ..formats.table import MAX_METADATA
from ..pb.graph_pb2 import MetaGraphDef, NodeDef, SavedModel, VariableDef
from ..store import Store
from .attr_slice import AttrSlice, summarize

_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")


class GraphVariable(NamedTuple):
    trainable: bool | None
    devices: list[str]
    partitions: int
    attributes: dict[str, str]  # of its first partition


def graph_variables(checkpoint: Checkpoint) -> dict[str, GraphVariable]:
    """Describe the tensors that the graph knows, by their names in the checkpoint."""
    if checkpoint.format == "tf-graph":
        return {}  # it has only constants
    graph = _read_graph(checkpoint.catalog.store, checkpoint.path)
    nodes = {node.name: node for node in graph.graph_def.node if node.op in _VARIABLE_OPS}
    if graph.object_graph_def.nodes:
        return _from_objects(graph, nodes, checkpoint)
    return _from_collections(graph, nodes)


def _read_graph(store: Store, path: str) -> MetaGraphDef:
    prefix = match[1] if (match := SHARD.fullmatch(path)) else path.removesuffix(".index")
    saved_model = os.path.join(os.path.dirname(os.path.dirname(path)), "saved_model.pb")
    if os.path.basename(os.path.dirname(path)) in ("", "."):
        saved_model = os.path.join(os.path.dirname(path), "..", "saved_model.pb")
    file = store.file(prefix + ".meta")
    if file.fault and os.path.basename(prefix) == "variables":
        file = store.file(saved_model)
    if file.fault:
        raise CheckpointError("the checkpoint has no graph: this file is missing", file.path)
    if file.size > 2 * MAX_METADATA:
        raise file.error("it is larger than a graph can be")
    try:
        data = file.read(0, file.size)
        if file.path != saved_model:
            return wire.parse(MetaGraphDef, data)
        return next(iter(wire.parse(SavedModel, data).meta_graphs), MetaGraphDef())
    except CheckpointError as error:
        raise file.error(error.cause) from None


def _describe(trainable: bool | None, nodes: list[NodeDef], device: str = "") -> GraphVariable:
    devices = sorted({device, *(node.device for node in nodes)} - {""})
    attrs = AttrSlice(nodes[0] if nodes else None)
    attributes = {name: summarize(value) for name, value in attrs.items()}
    return GraphVariable(trainable, devices, max(1, len(nodes)), attributes)


def _from_objects(
    graph: MetaGraphDef, nodes: dict[str, NodeDef], checkpoint: Checkpoint
) -> dict[str, GraphVariable]:
    objects = graph.object_graph_def.nodes
    shared = {
        node.attr["shared_name"].s: node for node in nodes.values() if "shared_name" in node.attr
    }
    found = {}
    for name in checkpoint.catalog.names:
        number = checkpoint.catalog.variable(name).node
        if number is not None and number < len(objects) and objects[number].HasField("variable"):
            variable = objects[number].variable
            node = shared.get(variable.name.encode())
            found[name] = _describe(variable.trainable, [node] if node else [], variable.device)
    return found


def _from_collections(graph: MetaGraphDef, nodes: dict[str, NodeDef]) -> dict[str, GraphVariable]:
    def collection(name: str) -> dict[str, VariableDef]:
        stored = graph.collection_def[name].bytes_list.value
        variables = (wire.parse(VariableDef, value) for value in stored)
        return {variable.variable_name.removesuffix(":0"): variable for variable in variables}

    known, trainable = collection("variables"), collection("trainable_variables")
    groups: dict[str, list[NodeDef]] = {}
    for name, node in nodes.items():
        full_name = known[name].save_slice_info_def.full_name if name in known else ""
        groups.setdefault(full_name or name, []).append(node)
    return {
        name: _describe(parts[0].name in trainable if parts[0].name in known else None, parts)
        for name, parts in groups.items()
    }
