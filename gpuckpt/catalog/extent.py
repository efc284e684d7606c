"""The unit that is read and verified, and the one place where a stored checksum is judged."""

from collections.abc import Callable
from typing import NamedTuple

from ..core.crc import CRC32C, Crc
from ..storage.files import File

UNCHECKED = -1  # in place of a checksum


class Codec(NamedTuple):
    crc: Crc = CRC32C
    inflate: Callable[[bytes], bytes] | None = None


PLAIN = Codec()


class Extent(NamedTuple):
    """A range of a file under one checksum."""

    file: File
    offset: int
    size: int
    checksum: int = UNCHECKED  # unmasked
    codec: Codec = PLAIN

    def judge(self, found: int) -> None:
        """Raise unless the checksum that was computed is the stored one."""
        if found != self.checksum:
            raise self.file.error(
                f"checksum mismatch in bytes {self.offset:,} to {self.offset + self.size:,} "
                f"(stored {self.checksum:08x}, computed {found:08x}); the file is damaged or comes "
                "from another save, so copy or download the checkpoint again"
            )

    def read(self, verify: bool = True) -> bytes:
        """Return the bytes, checked and inflated."""
        stored = self.file.read(self.offset, self.size)
        if verify and self.checksum != UNCHECKED:
            self.judge(self.codec.crc.update(stored, 0))
        return self.codec.inflate(stored) if self.codec.inflate else stored
