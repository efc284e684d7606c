"""One planner and one executor, for every size of tensor, framework and store.

select --> Draft --> make_plan --> Run
pieces     moves     jobs          threads
"""

import numpy as np

from ..catalog import RAW, Catalog
from ..core import geometry
from ..core.columns import Column, column
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from ..devices import HOST
from .moves import Draft
from .plan import Plan, make_plan
from .requests import Remap, Requests, View
from .run import Progress, Run
from .select import Selection, select
from .targets import NEW, Layout, Targets

__all__ = [
    "NEW",
    "Draft",
    "Layout",
    "Plan",
    "Progress",
    "Remap",
    "Requests",
    "Run",
    "Selection",
    "Targets",
    "View",
    "check",
    "execute",
    "make_plan",
    "read_alone",
    "select",
]


def execute(
    selection: Selection,
    requests: Requests,
    targets: Targets,
    verify: bool | Column,
    progress: Progress | None = None,
    allow_overflow: bool = False,
) -> Plan:
    """Serve requests for what is selected, and return the plan that did."""
    plan = make_plan(Draft(selection, requests, targets, verify))
    Run(plan, targets, allow_overflow).finish(progress)
    return plan


def check(
    selection: Selection, tensors: Column, progress: Progress | None = None
) -> list[CheckpointError]:
    """Read and verify tensors that are selected whole, and return all their damage."""
    described = selection.catalog.tensors
    views = [View(geometry.whole(kind.shape), 0, ()) for kind in described.kinds]
    requests = Requests(tensors, np.zeros_like(tensors), described.kind[tensors], views)
    damage: list[CheckpointError] = []
    plan = make_plan(Draft(selection, requests, None, True))
    Run(plan, Targets([], column(())), damage=damage).finish(progress)
    return damage


def read_alone(catalog: Catalog, row: int, verify: bool) -> HostArray | None:
    """Return a tensor on the host if its plan would be one read of one extent, and else None.

    A plan of one row needs no columns, whose fixed costs are many times those of such a read.
    """
    kind = catalog.kind_at(row)
    if not 0 < (size := kind.plain_size) < 2 * HOST.limits.worth_a_thread:
        return None
    try:
        extent, _, stored, form = catalog.piece(row, 0)
        file = extent.file
        if form is not RAW or extent.codec.inflate or stored != size or extent.size != size:
            return None
        if not 0 <= extent.offset <= file.size - size:
            return None
        spec = kind.shape, kind.dtype.numpy
        array: HostArray = np.empty(*spec) if size < HOST.limits.alone else HOST.empty([spec])[0][0]
        file.read_into(extent.offset, [array], size)
        if verify and extent.checksum >= 0:
            extent.check(array)
        else:
            file.check_reads([file])
    except CheckpointError as error:
        raise error.at(catalog.path, catalog.listing[row]) from None
    return array
