"""List a checkpoint's tensors, reading only its metadata."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..api import checkpoint
from ..api.checkpoint import TensorInfo
from ..api.plain_entries import Plain, plain_entries
from ..catalog import Catalog
from ..core.errors import CheckpointError, printable
from ..core.text import counted, size_text, table
from ..formats.tensorflow.graph import weights_beside
from ..formats.tensorflow.object_graph import VALUE_SUFFIX
from .terminal import FOUND, OK, add_path, complain, opened, shortened

if TYPE_CHECKING:
    from ..tf.variables import GraphVariable

_DEEPEST = 32
_WIDEST = 100  # characters of a metadata value; the JSON has all of it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print JSON, with every slice")
    style.add_argument("--tree", action="store_true", help="show the hierarchy, with sizes")
    parser.add_argument(
        "--graph", action="store_true", help="add what the .meta file or saved_model.pb says"
    )


def run(arguments: argparse.Namespace) -> int:
    variables: dict[str, GraphVariable] = {}
    with opened(arguments) as ckpt:
        infos, problems = ckpt.survey()
        catalog = checkpoint.catalog_of(ckpt)
        values = plain_entries(catalog, [info.name for info in infos])
        constants = _constants(catalog, problems)
        if arguments.graph:
            from ..tf.variables import graph_variables

            variables = graph_variables(catalog)
    if arguments.json:
        tensors = [_record(info, values.get(info.name)) for info in infos]
        for record in tensors if arguments.graph else ():
            variable = variables.get(record["name"])
            record["graph"] = variable and variable._asdict()
        metadata = {key: _as_json(Plain(value)) for key, value in ckpt.metadata.items()}
        about = {"path": ckpt.path, "format": ckpt.format, "metadata": metadata}
        beside = {"constants": constants} if constants else {}
        print(json.dumps({**about, **beside, "tensors": tensors}))
    else:
        cells = [_cells(info, variables.get(info.name), values.get(info.name)) for info in infos]
        rows = (
            _tree(infos, cells) if arguments.tree else [(i.name, *c) for i, c in zip(infos, cells)]
        )
        notes = "notes" if any(row[-1] for row in cells) else ""
        print(table([("name", "dtype", "shape", "size", "slices", notes), *rows], right=(3, 4)))
        for key, value in ckpt.metadata.items():
            print(printable(f"metadata {key} = {shortened(str(value), _WIDEST)}"))
        for name in constants:
            print(printable(f"constant {name}"))
        if constants:
            count = counted(len(constants), "large constant")
            print(f"{count} in saved_model.pb, which --constants adds to the tensors")
        size = size_text(sum(_size(info) or 0 for info in infos))
        print(f"{counted(len(infos), 'tensor')}, {size}, in {printable(ckpt.path)} ({ckpt.format})")
    for problem in problems:
        complain(problem)
    return FOUND if problems else OK


def _constants(catalog: Catalog, problems: list[CheckpointError]) -> list[str]:
    try:
        return weights_beside(catalog)
    except CheckpointError as error:  # the variables can still be listed
        problems.append(error)
        return []


def _as_json(plain: Plain) -> Any:
    try:
        return json.loads(json.dumps(plain.value, allow_nan=False))
    except (TypeError, ValueError):  # JSON has no bytes and no infinity
        return str(plain)


def _size(info: TensorInfo) -> int | None:
    return None if info.dtype.hasobject else info.nbytes


def _record(info: TensorInfo, plain: Plain | None) -> dict[str, Any]:
    return {
        "name": info.name,
        "dtype": info.stored_dtype,
        "shape": info.shape,
        "nbytes": _size(info),
        "slices": [[[axis.start, axis.stop] for axis in region] for region in info.slices],
        "variable_name": info.variable_name,
        "aliases": info.aliases,
        "is_optimizer_slot": info.is_optimizer_slot,
        "shape_is_inferred": info.shape_is_inferred,
        **({"value": _as_json(plain)} if plain else {}),
    }


def _cells(
    info: TensorInfo, variable: "GraphVariable | None", plain: Plain | None
) -> tuple[object, ...]:
    size = _size(info)
    shown = "-" if size is None else size_text(size)
    notes = (
        f"value {shortened(str(plain), _WIDEST)}" if plain else "; ".join(_notes(info, variable))
    )
    return info.stored_dtype, list(info.shape), shown, len(info.slices), notes


def _notes(info: TensorInfo, variable: "GraphVariable | None") -> Iterator[str]:
    if info.shape_is_inferred:
        yield "shape inferred"
    if info.is_optimizer_slot:
        yield "optimizer slot"
    if info.variable_name:
        yield f"variable {info.variable_name}"
    if info.aliases:
        more = f" and {len(info.aliases) - 1} more" if info.aliases[1:] else ""
        yield f"also at {info.aliases[0]}{more}"
    if variable:
        if variable.trainable is not None:
            yield "trainable" if variable.trainable else "not trainable"
        if variable.devices:
            yield f"on {', '.join(variable.devices)}"
        if variable.partitions > 1:
            yield counted(variable.partitions, "partition")
        if variable.partition_strategy:
            yield f"partition_strategy {variable.partition_strategy}"
        if variable.attributes:
            yield ", ".join(f"{name}={text}" for name, text in variable.attributes.items())


@dataclass
class _Branch:
    size: int = 0
    cells: tuple[object, ...] = ()
    children: dict[str, "_Branch"] = field(default_factory=dict)


def _tree(
    infos: Sequence[TensorInfo], cells: Sequence[tuple[object, ...]]
) -> list[tuple[object, ...]]:
    root, names = _Branch(), {info.name for info in infos}
    for info, row in zip(infos, cells):
        short = info.name.removesuffix(VALUE_SUFFIX)
        branch = root
        for part in (info.name if short in names else short).split("/", _DEEPEST):
            branch = branch.children.setdefault(part, _Branch())
            branch.size += _size(info) or 0
        branch.cells = row
    return list(_rows(root, ""))


def _rows(parent: _Branch, indent: str) -> Iterator[tuple[object, ...]]:
    for name, branch in parent.children.items():
        while len(branch.children) == 1 and not branch.cells:  # a chain takes one line
            ((part, branch),) = branch.children.items()
            name += "/" + part
        if branch.cells:
            yield indent + name, *branch.cells
        else:
            yield f"{indent}{name}/", "", "", size_text(branch.size), "", ""
        yield from _rows(branch, indent + "  ")
