"""Writes safetensors files and their index. `header.py` has the layout."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, BinaryIO

import msgspec
import numpy as np

from ...catalog.sources import Source
from ...core import geometry
from ...core.dtypes import DType, HostArray
from ...core.geometry import Shape
from ...storage.output import Output, reserve
from .. import names
from ..folders import saved_model
from ..metadata import DEFAULT_LABEL
from ..writer import FormatWriter, Share, shards_of
from .header import CODES, MAX_HEADER, METADATA, SHARDING, VERSION


class _About(msgspec.Struct, gc=False):
    dtype: str | None
    shape: Shape
    data_offsets: tuple[int, int]


class SafetensorsWriter(FormatWriter):
    format = "safetensors"
    suffix = names.SAFETENSORS
    holds_partitions = False

    def __init__(self, path: str, shards: int) -> None:
        if not path.endswith(self.suffix):
            hiding = os.path.join(path, names.STATE_FILE), saved_model(path).path + ".index"
            path = os.path.join(path, "model" + self.suffix)
            if any(map(os.path.isfile, hiding)):
                raise ValueError(
                    f"the folder would still open as its TensorFlow checkpoint; save to {path!r} "
                    "and load that, or choose another folder"
                )
        super().__init__(path, shards)
        self._stem = path.removesuffix(self.suffix)

    @classmethod
    def refusal(cls, source: Source) -> str | None:
        if source.name == METADATA or not _is_unicode(source.name):
            return "safetensors cannot hold that name"
        if source.dtype.bits == 4 and math.prod(source.shape) % 2:
            return "safetensors holds 4-bit values only in pairs"
        return None if _code(source.dtype) else f"safetensors has no {source.dtype.name}"

    @classmethod
    def metadata_refusal(cls, key: str, value: str) -> str | None:
        if key in (SHARDING, VERSION):
            return "readers take that key for the layout of DCP's slices"
        return None if _is_unicode(key + value) else "safetensors holds only valid Unicode"

    def existing(self) -> list[str]:
        first = [self.path, *names.index_paths(self._stem, self.suffix)]
        return [*filter(os.path.lexists, first), *shards_of(self._stem, names.NUMBERED)]

    @classmethod
    def ordered(cls, share: Share) -> Share:
        # With the widest types first, every tensor is aligned for readers that map the file.
        return sorted(share, key=lambda part: -part[0].dtype.numpy.itemsize)

    def write(self, output: Output, shares: Sequence[Share], metadata: Mapping[str, str]) -> None:
        groups = [[source for source, _ in share] for share in shares if share] or [[]]
        is_sharded = len(groups) > 1
        paths = names.numbered_paths(self._stem, len(groups)) if is_sharded else [self.path]
        for path, group in zip(paths, groups):
            with output.create(path) as out:
                _write_file(out, group, {**DEFAULT_LABEL, **metadata})
        if is_sharded:
            with output.create(self._stem + names.SAFETENSORS_INDEX) as out:
                _write_index(out, dict(zip(paths, groups)))


def _is_unicode(text: str) -> bool:
    return text.isascii() or text == text.encode(errors="replace").decode()


@cache
def _code(dtype: DType) -> str | None:
    return CODES.get(dtype.held_as or dtype.name)


@lru_cache(maxsize=4096)
def _stored_size(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * (dtype.bits or 8 * dtype.numpy.itemsize) // 8


def _write_file(out: BinaryIO, sources: Sequence[Source], metadata: dict[str, str]) -> None:
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for source in sources:
        start, end = end, end + _stored_size(source.shape, source.dtype)
        header[source.name] = _About(_code(source.dtype), source.shape, (start, end))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        if len(json.dumps(metadata)) > MAX_HEADER:
            raise ValueError(f"the metadata exceeds a safetensors header's {MAX_HEADER:,} bytes")
        raise ValueError("there are too many tensors for one safetensors file; use more shards")
    reserve(out, 8 + len(text) + end)
    out.write(len(text).to_bytes(8, "little") + text)
    for source in sources:
        blocks = source.blocks(geometry.whole(source.shape))
        out.writelines(_packed(blocks) if source.dtype.bits else blocks)  # type: ignore[arg-type]


def _packed(blocks: Iterator[HostArray]) -> Iterator[HostArray]:
    """Put two values into each byte, the first in its low bits."""
    odd = np.empty(0, np.uint8)
    for block in blocks:
        data = np.concatenate([odd, block.view(np.uint8)])
        even = len(data) & ~1
        yield data[:even:2] | data[1::2] << 4
        odd = data[even:]


def _write_index(out: BinaryIO, shards: dict[str, list[Source]]) -> None:
    size = sum(_stored_size(s.shape, s.dtype) for sources in shards.values() for s in sources)
    homes = {s.name: os.path.basename(path) for path, sources in shards.items() for s in sources}
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    out.write(json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")
