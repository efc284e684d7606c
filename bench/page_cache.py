"""Puts files into the page cache or takes them out, so that a race is warm or cold for all."""

import os
import resource
from collections.abc import Iterable
from pathlib import Path


def warm(files: Iterable[Path]) -> None:
    room = bytearray(8 << 20)
    for file in files:
        with open(file, "rb", buffering=0) as opened:
            while opened.readinto(room):
                pass


def forget(files: Iterable[Path]) -> None:
    """Pages that are mapped, or not yet written back, stay in the cache."""
    for file in files:
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk() -> int:
    """Return how much of this process's reading the page cache has not served."""
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock
