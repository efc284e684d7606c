"""List a checkpoint's tensors, reading only its metadata."""

import argparse
import json
from typing import Any

from .. import checkpoint
from ..checkpoint import TensorInfo
from ..errors import printable
from ..text import counted, size_text, table
from .terminal import FOUND, OK, add_path, complain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every slice")


def run(arguments: argparse.Namespace) -> int:
    with checkpoint.open(arguments.path) as ckpt:
        infos, problems = ckpt.survey()
    if arguments.json:
        tensors = [_record(info) for info in infos]
        print(json.dumps({"path": ckpt.path, "format": ckpt.format, "tensors": tensors}))
    else:
        rows = [("name", "dtype", "shape", "size", "slices"), *map(_row, infos)]
        print(table(rows, right=(3, 4)))
        size = size_text(sum(_size(info) or 0 for info in infos))
        print(f"{counted(len(infos), 'tensor')}, {size}, in {printable(ckpt.path)} ({ckpt.format})")
    for problem in problems:
        complain(problem)
    return FOUND if problems else OK


def _size(info: TensorInfo) -> int | None:
    return None if info.dtype.hasobject else info.nbytes


def _row(info: TensorInfo) -> tuple[object, ...]:
    size = _size(info)
    shown = "-" if size is None else size_text(size)
    return info.name, info.stored_dtype, list(info.shape), shown, len(info.slices)


def _record(info: TensorInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "dtype": info.stored_dtype,
        "shape": info.shape,
        "nbytes": _size(info),
        "slices": [[[axis.start, axis.stop] for axis in region] for region in info.slices],
    }
