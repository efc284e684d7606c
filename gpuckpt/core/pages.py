"""Fresh host memory that is quick to fill."""

import contextlib
import ctypes
import mmap

import numpy as np

from .dtypes import HostArray

HUGE_PAGE = 2 << 20
ALIGNMENT = 64
_LIBC = ctypes.CDLL(None)


def allocate(size: int) -> HostArray:
    """Return aligned bytes, on huge pages where they fit.

    Page faults, not the disk cache, limit a warm load. numpy asks for huge pages too, but its
    arrays start off a page boundary, and the small pages at both ends triple the time.
    """
    alignment = HUGE_PAGE if size >= HUGE_PAGE else ALIGNMENT
    if alignment == ALIGNMENT or not hasattr(mmap, "MADV_HUGEPAGE"):
        block = np.empty(size + alignment, np.uint8)
        return block[-block.ctypes.data % alignment :]
    # The last page is a huge one too, if that wastes little.
    huge = (size + min(size // 64, alignment - 1)) // alignment * alignment
    try:
        pages = mmap.mmap(-1, max(size, huge) + alignment, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    with contextlib.suppress(OSError):  # a kernel may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return block[start:]


def ask_for_huge_pages(address: int, size: int) -> None:
    """Do for another library's array what numpy does for its own. It helps if that is untouched."""
    start = address + -address % HUGE_PAGE
    length = (address + size - start) // HUGE_PAGE * HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):  # a refusal only costs time
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
