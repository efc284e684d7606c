"""The zip form of `torch.save`, whose members are not compressed.

    archive/data.pkl   the saved object; see `torch_views` for its tensors
    archive/data/KEY   a storage's bytes
    each member        a header, padding to a multiple of 64, the bytes, a descriptor of 16 or 24

The directory is read here because `zipfile` takes longer than a slice of a megabyte takes to load.
"""

import struct
from typing import TypeAlias

import numpy as np

from ...catalog import MAX_METADATA, UNCHECKED, Codec
from ...core.columns import Column, column
from ...core.crc import CRC32
from ...core.errors import UnsupportedError
from ...storage.files import Bytes
from ...storage.signatures import ZIP
from ...storage.store import Store

CODEC = Codec(CRC32)
_END = struct.Struct("<4s8xIIH")  # mark, directory size, directory offset, comment size
_END64 = struct.Struct("<4s36xQQ")
_LOCATOR64 = 20
_MEMBER = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_IN_EXTRA = 0xFFFFFFFF
_ALIGNMENT, _PADDING_MARK = 64, b"FB"
_COMPRESSED = -1  # in place of a size

_Member: TypeAlias = tuple[int, int, int]  # the offset of its header, its size and its checksum


class Archive:
    """Its methods raise one of MALFORMED if it is damaged."""

    def __init__(self, data: Bytes, limit: int = MAX_METADATA) -> None:
        """`limit` is for the directory, and for each member that is read."""
        self._data, self._limit = data, limit
        self.members, self._end = self._directory()

    @property
    def has_checksums(self) -> bool:
        # An archive that was saved without checksums has zeros in their places.
        return self.members["data.pkl"][2] != 0

    def pickled(self) -> bytes:
        if "byteorder" in self.members and self.read("byteorder") != b"little":
            raise UnsupportedError("it was saved on a big-endian machine, which is not supported")
        return self.read("data.pkl")

    def read(self, name: str) -> bytes:
        _, size, crc = member = self.members[name]
        start = self.start(member)
        if size > self._limit:
            raise ValueError(f"{name} takes {size:,} bytes, and the limit is {self._limit:,}")
        data = self._data[start : start + size]
        if self.has_checksums and CRC32.update(data, 0) != crc:
            raise ValueError("checksum mismatch in its description")
        return data

    def check(self) -> None:
        """Verify every member that has a checksum."""
        for member in self.members.values():
            start, (_, size, crc) = self.start(member), member
            if crc and CRC32.update(self._data[start : start + size], 0) != crc:
                raise ValueError("checksum mismatch")

    def start(self, member: _Member) -> int:
        """Return where a member's bytes are, which only its own header says."""
        header, size, _ = member
        if size == _COMPRESSED:
            raise UnsupportedError(
                "its members were compressed afterwards; torch.load it and save it again"
            )
        mark, name, extra = _LOCAL.unpack(self._data[header : header + _LOCAL.size])
        start: int = header + _LOCAL.size + name + extra
        if mark != ZIP or start + size > len(self._data):
            raise ValueError("a member lies outside it")
        return start

    def extents(self, store: Store) -> dict[str, tuple[int, int, int]]:
        """Return the start, the size and the checksum of every member."""
        members = list(self.members.values())
        headers, sizes, crcs = map(column, zip(*members))
        inferred = self._inferred_starts(headers, sizes)
        starts = store.map(self.start, members) if inferred is None else inferred.tolist()
        checksums = crcs.tolist() if self.has_checksums else [UNCHECKED] * len(members)
        return dict(zip(self.members, zip(starts, sizes.tolist(), checksums)))

    def _inferred_starts(self, headers: Column, sizes: Column) -> Column | None:
        """Count back from each next header, which saves a read for each, if torch wrote it."""
        first = self.members["data.pkl"]
        known = self.start(first)
        is_wide = (sizes >= _IN_EXTRA) | (headers >= _IN_EXTRA)
        descriptors = np.where(is_wide, 24, 16) * (sizes > 0)
        starts: Column = np.append(headers[1:], self._end) - descriptors - sizes
        is_padded = self._data[first[0] : known].rstrip(b"Z")[-4:].startswith(_PADDING_MARK)
        is_regular = (starts % _ALIGNMENT == 0) & (starts > headers + _LOCAL.size) & (sizes >= 0)
        agrees = starts[list(self.members).index("data.pkl")] == known
        return starts if is_padded and agrees and is_regular.all() else None

    def _directory(self) -> tuple[dict[str, _Member], int]:
        """Return the members by their names within the top folder, and where the last one ends."""
        data = self._data
        tail = data[max(0, len(data) - 1024) : len(data)]
        if (end := tail.rfind(b"PK\5\6", 0, len(tail) - _END.size + 4)) < 0:
            raise ValueError("it has no directory")
        _, size, start, _ = _END.unpack_from(tail, end)
        end64 = tail[:end][-_LOCATOR64 - _END64.size : -_LOCATOR64]
        if end64.startswith(b"PK\6\6"):
            _, size, start = _END64.unpack(end64)
        if size > self._limit or start + size > len(data):
            raise ValueError(f"its directory of {size:,} bytes is too large")
        directory, at, members = data[start : start + size], 0, {}
        unpack, fixed, text = _MEMBER.unpack_from, _MEMBER.size, directory.decode("latin-1")
        while at < len(directory):
            mark, method, crc, packed, size, named, extras, comment, header = unpack(directory, at)
            extra = at + fixed + named
            name, at = text[at + fixed : extra], extra + extras + comment
            if mark != b"PK\1\2":
                raise ValueError("its directory is malformed")
            if extras:
                size, _, header = _widened(directory[extra : extra + extras], size, packed, header)
            members[name.partition("/")[2]] = header, _COMPRESSED if method else size, crc
        return members, start


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """Take from a member's zip64 field the numbers that 32 bits do not hold."""
    if _IN_EXTRA not in numbers:
        return list(numbers)
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", extra, at + 4))
    return [next(wide) if number == _IN_EXTRA else number for number in numbers]
