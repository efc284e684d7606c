"""Writes safetensors files and their index. `safetensors.py` has the layout."""

import json
import math
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from .. import geometry
from ..dtypes import DType, HostArray
from ..geometry import Shape
from ..sources import Source
from .safetensors import CODES, MAX_HEADER, METADATA


def refusal(source: Source) -> str | None:
    """Say why the format cannot hold a tensor, if it cannot."""
    if source.name == METADATA or source.name != source.name.encode(errors="replace").decode():
        return "safetensors cannot hold that name"
    if source.dtype.bits == 4 and math.prod(source.shape) % 2:
        return "safetensors holds 4-bit values only in pairs"
    return None if _code(source.dtype) else f"safetensors has no {source.dtype.name}"


def _code(dtype: DType) -> str | None:
    return CODES.get(dtype.held_as or dtype.name)


def stored_size(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * (dtype.bits or 8 * dtype.numpy.itemsize) // 8


def write_file(out: BinaryIO, sources: Sequence[Source]) -> None:
    # With the widest types first, every tensor is aligned for readers that map the file.
    sources = sorted(sources, key=lambda source: -source.dtype.numpy.itemsize)
    header: dict[str, Any] = {METADATA: {"format": "pt"}}  # transformers asks for this
    end = 0
    for name, shape, dtype, _, _ in sources:
        start, end = end, end + stored_size(shape, dtype)
        header[name] = {"dtype": _code(dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError("there are too many tensors for one safetensors file; use more shards")
    out.write(len(text).to_bytes(8, "little") + text)
    for source in sources:
        odd = np.empty(0, np.uint8)
        for block in source.blocks(geometry.whole(source.shape)):
            data: HostArray = block.view(np.uint8)
            if source.dtype.bits:
                data = np.concatenate([odd, data])
                data, odd = data[: len(data) & ~1 : 2] | data[1::2] << 4, data[len(data) & ~1 :]
            out.write(data.data)


def write_index(out: BinaryIO, shards: dict[str, list[Source]]) -> None:
    size = sum(stored_size(s.shape, s.dtype) for sources in shards.values() for s in sources)
    homes = {s.name: os.path.basename(path) for path, sources in shards.items() for s in sources}
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    out.write(json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")
