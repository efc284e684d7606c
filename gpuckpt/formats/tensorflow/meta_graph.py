"""Finds and reads the graph beside a TensorFlow checkpoint: a `.meta` file or `saved_model.pb`."""

import os
import re
from collections.abc import Iterator

from ...catalog import MAX_METADATA
from ...core.errors import CheckpointError
from ...pb.graph_pb2 import MetaGraphDef, SavedModel
from ...storage.store import Store
from ..names import SHARD
from . import wire
from .graph import VARIABLE_OPS as VARIABLE_OPS
from .graph import saved_model_of


def graph_path(store: Store, path: str) -> str | None:
    """Return the graph of the checkpoint at `path`, if it has one."""
    prefix = match[1] if (match := SHARD.fullmatch(path)) else path.removesuffix(".index")
    return next((each for each in _candidates(store, prefix) if store.kind(each) == "file"), None)


def _candidates(store: Store, prefix: str) -> Iterator[str]:
    yield prefix + ".meta"
    folder, name = os.path.split(prefix)
    if model := saved_model_of(store, prefix + ".index"):
        yield model
    elif step := re.fullmatch(r"(.+)-[0-9]+", name):
        # A training loop often writes the graph with its first step alone.
        of_this_run = re.compile(re.escape(step[1]) + r"(-[0-9]+)?\.meta")
        for other in filter(of_this_run.fullmatch, store.names_in(folder)):
            yield os.path.join(folder, other)


def read_graphs(store: Store, path: str) -> list[MetaGraphDef]:
    """Read the file that `graph_path` gave. A SavedModel has a graph for each set of tags."""
    file = store.file(path)
    if file.size > 2 * MAX_METADATA:
        raise file.error("it is larger than a graph can be")
    if file.fault:
        raise file.error(file.fault)
    try:
        data = file.read(0, file.size)
        if path.endswith(".meta"):
            return [wire.parse(MetaGraphDef, data)]
        return list(wire.parse(SavedModel, data).meta_graphs)
    except CheckpointError as error:
        raise file.error(error.cause) from None
