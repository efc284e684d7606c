"""The tuning values. Each device has its own set, and a plan carries one."""

import os
from typing import NamedTuple

CORE_IDS = frozenset(
    os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
)
CORES = len(CORE_IDS)


class Limits(NamedTuple):
    """Sizes are in bytes, and those of chunks are multiples of 16."""

    chunk: int  # what a worker reads, hashes and delivers at a time
    workers: int
    alignment: int  # of results, and of the segments in a slot
    smallest_chunk: int = 1 << 16
    worth_a_thread: int = 2 << 20
    longest_turn: int = 64 << 20  # of the jobs that a worker takes in a row
    join_gap: int = 1 << 14  # reading through this costs less than a second system call
    remote_join_gap: int = 1 << 20  # or than a second request
    remote_workers: int = 12  # threads that wait for a server need no core of their own
    cold_workers: int = 8  # at least, so that the disk is busy while others hash and copy
    worth_bypassing: int = 32 << 20  # of one file, for reading it past the page cache
    long_read: int = 1 << 20  # a shorter one gains more from the kernel's read-ahead
    fast_disk: int = 3 << 29  # bytes a second; the page cache keeps up with a slower one
    slab: int = 16 << 20  # small results share blocks of up to this size
    alone: int = 2 << 20  # a result of this size has a block to itself, so dropping it frees memory
    direct: int = 1 << 20  # a flat copy of this size to a GPU is worth a call of its own
    window: int = 48 << 20  # of results that convert, diff and show hold at a time
    table: int = 1 << 18  # room for the table of one launch
    round: int = 32 << 20  # what a rank reads between two exchanges with the other ranks
    fewest_remote_workers: int = 4  # of a rank, as one connection is much slower than a network

    def lanes_for(self, size: int) -> int:
        """Return how many workers should read this many bytes."""
        return max(1, min(self.workers, size // self.worth_a_thread))

    def among(self, ranks: int, is_remote: bool) -> "Limits":
        """Return the limits of one of several ranks that share the same cores and disks."""
        share = max(self.workers // ranks, self.fewest_remote_workers)
        workers = min(self.workers, share if is_remote else max(1, CORES // ranks))
        return self._replace(workers=workers, cold_workers=-(-self.cold_workers // ranks))
