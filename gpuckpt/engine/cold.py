"""Chooses the files that a run reads past the page cache."""

import collections

from ..core.limits import Limits
from ..storage.direct import Reader, is_first_load
from .plan import Chunk, Plan

_BUFFERS_A_READ = 32  # copying into this many costs as much as one more read


def reader_for(plan: Plan) -> tuple[Reader, Limits]:
    """Return what makes a plan's reads, and the limits that suit it."""
    limits, files = plan.draft.limits, plan.draft.selection.pieces.files
    sizes: dict[int, int] = collections.Counter()
    costs: dict[int, int] = collections.Counter()  # in reads
    if plan.size >= limits.worth_bypassing and not plan.draft.is_remote:
        for job in plan.jobs:
            if isinstance(job, Chunk):
                buffers = job.segments.stop - job.segments.start
                sizes[job.file] += job.size
                costs[job.file] += max(len(job.reads), buffers // _BUFFERS_A_READ)
    cold = {
        files[number]
        for number, size in sizes.items()
        if size >= max(limits.worth_bypassing, costs[number] * limits.long_read)
        and is_first_load(files[number])
    }
    if cold:
        limits = limits._replace(workers=max(limits.workers, limits.cold_workers))
    return Reader(cold, limits.fast_disk), limits
