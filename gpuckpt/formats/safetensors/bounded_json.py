"""Parses JSON from a file, after working out how much memory that may take.

Three bytes of JSON can make a list of 64, so a limit on the size alone is no limit on memory.
"""

import json
import threading
from typing import Any

from ...core.errors import CheckpointError
from ...storage.files import File

MAX_BYTES = 100_000_000  # the limit of the safetensors library
MAX_MEMORY = 640 << 20  # for one index, or one header's metadata
MAX_TOTAL_MEMORY = 4 << 30  # for all of a checkpoint's, as DCP lists each tensor for each rank
_PER_VALUE = 100


def memory_needed(text: bytes) -> int:
    """Return an upper estimate. Every key and value follows one of four marks."""
    values = sum(map(text.count, (b",", b":", b"[", b"{")))
    # One wide character gives a string four bytes for each of the others too.
    width = 1 if text.isascii() and b"\\u" not in text and b"\0" not in text else 4
    return values * _PER_VALUE + len(text) * (1 + 2 * width)


class JsonReader:
    """Reads the documents of one checkpoint, from any thread."""

    def __init__(self) -> None:
        self._total = 0
        self._lock = threading.Lock()

    def read(self, file: File, offset: int, size: int) -> dict[str, Any]:
        if size > MAX_BYTES:
            raise file.error(f"its JSON takes {size:,} bytes, and the limit is {MAX_BYTES:,}")
        return self.parse(file, file.read(offset, size))

    def parse(self, file: File, text: bytes) -> dict[str, Any]:
        self._reserve(file, memory_needed(text))
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise file.error(f"its JSON is damaged or truncated ({error})") from None
        if not isinstance(document, dict):
            raise file.error("its JSON is not an object")
        return document

    def _reserve(self, file: File, needed: int) -> None:
        if needed > MAX_MEMORY:
            raise file.error(
                f"its JSON may take {needed >> 20:,} MiB of memory, and the limit is "
                f"{MAX_MEMORY >> 20:,} MiB"
            )
        self.charge(file, needed)

    def charge(self, file: File, needed: int) -> None:
        """Count memory towards the limit for the whole checkpoint."""
        with self._lock:
            if self._total + needed > MAX_TOTAL_MEMORY:
                raise CheckpointError(
                    "with this one, the checkpoint's headers may take more memory than the limit "
                    f"of {MAX_TOTAL_MEMORY >> 20:,} MiB",
                    file.path,
                )
            self._total += needed
