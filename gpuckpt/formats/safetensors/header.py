"""Reads the header of one safetensors file into columns.

    file    u64 header size | JSON header | the tensors' bytes, without gaps
    header  {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}

A tensor's fields stay as text until they are known to be distinct. That is quicker than making
objects of them, and keeps a hostile header from making many.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...catalog import MAX_RANK, Kind, check_shape
from ...core import dtypes
from ...core.columns import Column, numbered
from ...core.errors import CheckpointError
from ...storage.files import File
from . import bounded_json, holes
from .bounded_json import JsonReader

MAX_HEADER = bounded_json.MAX_BYTES
MAX_TENSORS = 2_000_000  # more than a header of the largest size can list
METADATA = "__metadata__"
SHARDING, VERSION = "DCP_SHARDING_INFO", "DCP_VERSION"
_PER_TENSOR = 500  # bytes of memory
_LONGEST_SHAPE = 100 * MAX_RANK  # as text

_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": "float4_e2m1fn"}
_NAMES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_NAMES |= {
    f"{k[0].upper()}{bits}": f"{k}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
_NAMES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_NAMES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
CODES = {name: code for code, name in _NAMES.items()}
_ABSENT = msgspec.Raw(b"null")


class _About(msgspec.Struct, gc=False):
    dtype: msgspec.Raw = _ABSENT
    shape: msgspec.Raw = _ABSENT
    data_offsets: msgspec.Raw = _ABSENT


class _Notes(msgspec.Struct):
    metadata: msgspec.Raw = msgspec.field(default=_ABSENT, name=METADATA)


class Header(NamedTuple):
    file: File
    names: list[str]
    kinds: list[Kind | CheckpointError]
    kind: Column
    start: Column  # in the file
    size: Column
    corners: list[Any] | None  # of the slices, if it is one of DCP's files
    metadata: dict[str, Any]
    # What DCP lists, with no dtype, for a name that it was told of and not given.
    unsaved: list[str]


def read_header(reader: JsonReader, file: File, offset: int = 0) -> Header:
    """`offset` is where the safetensors begin, in a file that has other bytes first."""
    size = int.from_bytes(file.read(offset, 8), "little")
    if size > MAX_HEADER:
        raise file.error("it is not a safetensors file: its header would exceed the limit")
    text = file.read(offset + 8, size)
    if not text.lstrip().startswith(b"{"):
        reader.parse(file, text)  # which says what it is instead
    # Every tensor opens a brace, or else is null.
    count = text.count(b"{") + text.count(b"null")
    if count > MAX_TENSORS:
        raise file.error(f"its header has {count:,} objects, and the limit is {MAX_TENSORS:,}")
    reader.charge(file, count * _PER_TENSOR)
    base = offset + 8 + size
    try:
        header = _parse(reader, file, text, base)
    except (AttributeError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise file.error(f"its header is malformed ({type(error).__name__}: {error})") from None
    except (RecursionError, ValueError, msgspec.DecodeError) as error:
        raise file.error(f"its JSON is damaged or truncated ({error})") from None
    _check_layout(header, base)
    return header


def _parse(reader: JsonReader, file: File, text: bytes, base: int) -> Header:
    entries = msgspec.json.decode(text, type=dict[str, _About | None])
    metadata, corners = {}, None
    if entries.pop(METADATA, None):
        metadata = reader.parse(file, bytes(msgspec.json.decode(text, type=_Notes).metadata))
    unsaved = []
    if b'""' in text:
        unsaved = [name for name, about in entries.items() if about and _is_placeholder(about)]
    for name in unsaved:
        del entries[name]
    # These describe the file's own layout, so they are not passed on.
    sharding, _ = metadata.pop(SHARDING, None), metadata.pop(VERSION, None)
    if sharding is not None:
        slices = reader.parse(file, sharding.encode())
        corners = [list(slices[name]["saved_offsets"]) for name in entries]
    abouts: Any = entries.values()
    pairs = b"[%b]" % b",".join([about.data_offsets for about in abouts])
    offsets = [n for pair in msgspec.json.decode(pairs, type=list[tuple[int, int]]) for n in pair]
    if offsets and max(-min(offsets), max(offsets)) >= 1 << 61:
        raise TypeError("an offset is too large")
    start, stop = (np.array(offsets, np.int64).reshape(-1, 2) + base).T
    described, kind = numbered([b"\0".join((about.dtype, about.shape)) for about in abouts])
    kinds = [_kind(*each.split(b"\0")) for each in described]
    return Header(file, list(entries), kinds, kind, start, stop - start, corners, metadata, unsaved)


def _is_placeholder(about: _About) -> bool:
    if bytes(about.dtype) != b'""':
        return False
    start, stop = msgspec.json.decode(about.data_offsets, type=tuple[int, int])
    return start == stop


def _kind(code: bytes, shape: bytes) -> Kind | CheckpointError:
    name = (
        msgspec.json.decode(code) if code.startswith(b'"') else code[:40].decode(errors="replace")
    )
    if name not in _NAMES:
        return CheckpointError(f"its dtype, {name[:40]}, is not supported")
    if len(shape) > _LONGEST_SHAPE:
        return CheckpointError(f"its shape has more than an array's limit of {MAX_RANK} axes")
    try:
        return Kind.whole(check_shape(msgspec.json.decode(shape)), dtypes.BY_NAME[_NAMES[name]])
    except CheckpointError as error:
        return error.detached()


def _check_layout(header: Header, base: int) -> None:
    """Without checksums, that the tensors fill the file exactly is the only sign of soundness."""
    file = header.file
    if (header.size < 0).any():
        name = header.names[int(header.size.argmin())]
        raise file.error(f"its header is malformed (the offsets of '{name}' run backwards)")
    order = np.lexsort((header.size, header.start))
    ends = np.append(base, (header.start + header.size)[order])
    unmet = ends[:-1][header.start[order] != ends[:-1]]
    if len(unmet):
        raise file.error(f"its tensors overlap or leave a gap at byte {unmet[0]:,}")
    if ends[-1] < file.size:
        raise file.error(f"its tensors end at byte {ends[-1]:,}, but it has {file.size:,}")
    if ends[-1] == file.size and holes.may_be_unfinished(file, base):
        holes.check_written(
            file, [_span(header, row) for row in order.tolist() if header.size[row]]
        )


def _span(header: Header, row: int) -> holes.Span:
    start, kind = header.start.item(row), header.kinds[header.kind[row]]
    # A fault is reported when the tensor is asked for.
    item, shape = (kind.dtype.numpy.itemsize, kind.shape) if isinstance(kind, Kind) else (1, ())
    stop = start + header.size.item(row)
    return holes.Span(start, stop, header.names[row], item, holes.row_length(shape))
