"""Makes a checkpoint's object graph follow the filters and rules that its tensors go through."""

import dataclasses
from collections.abc import Collection

from ..catalog import Catalog
from ..catalog.sources import Source
from ..core.errors import CheckpointError
from ..formats.tensorflow import object_graph_writer
from ..formats.tensorflow.object_graph import ATTRIBUTES, KEY
from ..mapping.matching import Matches
from ..mapping.rules import Rule
from .checkpoint import Checkpoint
from .saving import source_of


def has_graph(catalog: Catalog) -> bool:
    kind = catalog.kind(KEY) if KEY in catalog.names else None
    return kind is not None and (kind.shape, kind.dtype.name) == ((), "string")


def describes_objects(tensor: Source) -> bool:
    """Say whether a tensor is TensorFlow's note on Python objects, and so no part of the model."""
    is_note = tensor.name == KEY or tensor.name.endswith(ATTRIBUTES + "OBJECT_CONFIG_JSON")
    return is_note and tensor.dtype.name == "string"


def graph_for(matches: Matches, kept: Collection[str], verify: bool = True) -> Source | None:
    """Return the graph for the `kept` ones of the tensors that the rules make, if it has any."""
    ckpt = Checkpoint(matches.catalog)
    before, after = set(ckpt) - {KEY}, set(kept) - {KEY}
    stored = ckpt.read(KEY, device="cpu", verify=verify)[()]
    if before == after:
        return source_of(KEY, stored)
    renamed = {}
    for name in before - after:
        for rule, target in matches.of(name):
            # A name that was there before still belongs to the variable that had it.
            if target in after and target not in before and _only_renames(rule):
                renamed[name] = target
    try:
        graph = object_graph_writer.rewritten(stored, before, after, renamed)
    except CheckpointError as error:
        raise error.at(ckpt.path, KEY) from None
    return None if graph is None else source_of(KEY, graph)


def _only_renames(rule: Rule) -> bool:
    names = "source", "variable", "target"
    steps = (field for field in dataclasses.fields(rule) if field.name not in names)
    return all(getattr(rule, step.name) is step.default for step in steps)
