"""What the graph beside a checkpoint, a `.meta` file or `saved_model.pb`, says of its variables."""

from typing import NamedTuple

from ..catalog import Catalog
from ..core.errors import CheckpointError
from ..formats.tensorflow import wire
from ..formats.tensorflow.lookups import partition_strategies
from ..formats.tensorflow.meta_graph import VARIABLE_OPS, graph_path, read_graphs
from ..pb.graph_pb2 import MetaGraphDef, NodeDef, VariableDef
from .attr_slice import AttrSlice, summarize


class GraphVariable(NamedTuple):
    trainable: bool | None
    devices: list[str]
    partitions: int
    attributes: dict[str, str]  # of its first partition
    partition_strategy: str | None = None  # "mod" or "div", if the graph looks its rows up


def graph_variables(catalog: Catalog) -> dict[str, GraphVariable]:
    """Describe the tensors that the graph knows, by their names in the checkpoint."""
    if catalog.format == "tf-graph":
        return {}  # it has only constants
    store = catalog.store
    if (path := graph_path(store, catalog.path)) is None:
        cause = "the checkpoint has no graph: its .meta file or saved_model.pb is missing"
        raise CheckpointError(cause, catalog.path)
    graphs = read_graphs(store, path)
    graph = graphs[0] if graphs else MetaGraphDef()
    nodes = {node.name: node for node in graph.graph_def.node if node.op in VARIABLE_OPS}
    if graph.object_graph_def.nodes:
        found = _from_objects(graph, nodes, catalog)
    else:
        found = _from_collections(graph, nodes)
    for name, strategy in partition_strategies(graphs).items():
        variable = found.get(name) or _describe(None, [])  # a Saver may have renamed it
        found[name] = variable._replace(partition_strategy=strategy)
    return found


def _describe(trainable: bool | None, nodes: list[NodeDef], device: str = "") -> GraphVariable:
    devices = sorted({device, *(node.device for node in nodes)} - {""})
    attrs = AttrSlice(nodes[0] if nodes else None)
    attributes = {name: summarize(value) for name, value in attrs.items()}
    return GraphVariable(trainable, devices, max(1, len(nodes)), attributes)


def _from_objects(
    graph: MetaGraphDef, nodes: dict[str, NodeDef], catalog: Catalog
) -> dict[str, GraphVariable]:
    objects = graph.object_graph_def.nodes
    shared = {
        node.attr["shared_name"].s: node for node in nodes.values() if "shared_name" in node.attr
    }
    found = {}
    for name in catalog.names:
        number = catalog.variable(name).node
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
