"""Finds the bytes of the one tensor in a `torch.save` archive, which is an uncompressed zip.

    archive/data.pkl   a call of torch._utils._rebuild_tensor_v2 or _v3 on (storage, offset,
                       shape, strides, ...), where storage is ("storage", type, key, device, count)
    archive/data/KEY   the storage's bytes

The directory is read here because `zipfile` takes longer than a slice of a megabyte takes to load.
"""

import struct
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ...catalog import UNCHECKED, Codec, Extent, check_shape
from ...core import dtypes
from ...core.crc import CRC32
from ...core.dtypes import DType
from ...core.errors import CheckpointError
from ...core.geometry import Shape
from ...storage.files import Bytes, File, FileView
from . import inert_pickle

_END = struct.Struct("<4s8xIIH")  # mark, directory size, directory offset, comment size
_END64 = struct.Struct("<4s36xQQ")
_LOCATOR64 = 20
_MEMBER = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_ZIP = Codec(CRC32)
_IN_EXTRA = 0xFFFFFFFF
_MAX_RECORD = 1 << 20  # for the directory and for the pickle

_STORAGES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_STORAGES |= {"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"}


class View(NamedTuple):
    """A tensor within a storage. The offset and the strides count elements."""

    dtype: DType
    key: bytes
    offset: int
    shape: Shape
    strides: Shape


_Member: TypeAlias = tuple[int, int, int]  # the offset of its header, its size and its checksum


def torch_type(name: inert_pickle.Name) -> DType:
    dtype = dtypes.BY_NAME.get(name.name)
    if not dtype or dtype.bits or dtype.held_as:
        raise CheckpointError(f"its dtype, torch.{name.name[:40]}, is not supported")
    return dtype


def find_tensor(file: File, offset: int, size: int) -> tuple[Extent, View]:
    """Return the storage and the view of the archive in a range of a file."""
    archive = FileView(file, offset, size)
    try:
        members = _directory(archive)
        pickled = members[b"data.pkl"]
        # An archive that was saved without checksums has zeros in their places.
        checked = pickled[2] != 0
        view = _view(_read(archive, pickled, checked))
        if b"byteorder" in members and _read(archive, members[b"byteorder"], checked) != b"little":
            raise CheckpointError("it was saved on a big-endian machine, which is not supported")
        _, length, crc = storage = members[b"data/" + view.key]
        start = offset + _start(archive, storage)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        cause = f"the archive at byte {offset:,} is damaged or comes from another save ({error})"
        raise file.error(cause) from None
    return Extent(file, start, length, crc if checked else UNCHECKED, _ZIP), view


def check_members(data: bytes) -> None:
    """Verify a stored object, if it is an archive as `torch.save` writes them."""
    if not data.startswith(b"PK\3\4") or b"/data.pkl" not in data[:256]:
        return
    try:
        for member in _directory(data).values():
            start, (_, size, crc) = _start(data, member), member
            if crc and CRC32.update(data[start : start + size], 0) != crc:
                raise ValueError("checksum mismatch")
    except (ValueError, struct.error) as error:
        raise CheckpointError(f"its archive is damaged ({error})") from None


def _directory(archive: Bytes) -> dict[bytes, _Member]:
    tail = archive[max(0, len(archive) - 1024) : len(archive)]
    mark, size, at, _ = _END.unpack(tail[-_END.size :])
    if mark != b"PK\5\6":
        raise ValueError("it has no directory")
    end64 = tail[-_END.size - _LOCATOR64 - _END64.size : -_END.size - _LOCATOR64]
    if end64.startswith(b"PK\6\6"):
        _, size, at = _END64.unpack(end64)
    directory, at, members = archive[at : at + min(size, _MAX_RECORD)], 0, {}
    unpack = _MEMBER.unpack_from
    while at < len(directory):
        mark, method, crc, packed, size, named, extras, comment, header = unpack(directory, at)
        name = at + _MEMBER.size
        at = name + named + extras + comment
        if mark != b"PK\1\2" or method:
            raise ValueError("a member is compressed or malformed")
        if _IN_EXTRA in (size, packed, header):
            extra = directory[name + named + 4 : name + named + extras]
            wide = (int.from_bytes(extra[i : i + 8], "little") for i in (0, 8, 16))
            size, _, header = [next(wide) if n == _IN_EXTRA else n for n in (size, packed, header)]
        members[directory[name : name + named].partition(b"/")[2]] = header, size, crc
    return members


def _start(archive: Bytes, member: _Member) -> int:
    header, size, _ = member
    mark, name, extra = _LOCAL.unpack(archive[header : header + _LOCAL.size])
    start: int = header + _LOCAL.size + name + extra
    if mark != b"PK\3\4" or start + size > len(archive):
        raise ValueError("a member lies outside it")
    return start


def _read(archive: Bytes, member: _Member, checked: bool) -> bytes:
    start, (_, size, crc) = _start(archive, member), member
    data = archive[start : start + min(size, _MAX_RECORD)]
    if checked and CRC32.update(data, 0) != crc:
        raise ValueError("checksum mismatch in its description")
    return data


@lru_cache(maxsize=256)  # slices of one shape have the same pickle
def _view(pickled: bytes) -> View:
    call = inert_pickle.loads(pickled)
    if call.maker.name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        call = call.arguments[0]
    (_, kind, key, _, _), offset, shape, strides, _, _, *rest = call.arguments
    if call.maker.name == "_rebuild_tensor_v3":
        dtype = torch_type(rest.pop(0))
    elif call.maker.name == "_rebuild_tensor_v2":
        dtype = dtypes.BY_NAME[_STORAGES[kind.name.removesuffix("Storage")]]
    else:
        raise CheckpointError("it is not a plain, dense tensor")
    if rest and rest[0] is not None and any(flag is True for flag in rest[0].items):
        raise CheckpointError("it was saved as a lazily conjugated or negated view")
    steps = tuple(check_shape([stride])[0] for stride in strides)
    return View(dtype, key.encode(), check_shape([offset])[0], check_shape(shape), steps)
