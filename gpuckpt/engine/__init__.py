"""One planner and one executor, for every size of tensor, framework and store.

select --> Draft --> make_plan --> Run
pieces     moves     jobs          threads
"""

import contextlib
from collections.abc import Generator
from typing import Any

import numpy as np

from ..catalog import Catalog
from ..core import geometry
from ..core.columns import Column, column, distinct, filled
from ..core.errors import CheckpointError
from ..devices import HOST
from .lone import read_alone
from .moves import Draft
from .plan import Plan, make_plan
from .requests import NO_SCALE, Remap, Requests, View
from .run import Progress, Run
from .scaling import Scales
from .select import Selection, select
from .targets import NEW, Layout, Targets

__all__ = [
    "NEW",
    "NO_SCALE",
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
    "draft",
    "execute",
    "make_plan",
    "read_alone",
    "read_whole",
    "select",
    "streamed",
    "taken",
]


def draft(
    selection: Selection,
    requests: Requests,
    targets: Targets,
    verify: bool | Column,
    chunk: int | None = None,
) -> Draft:
    """Work out the moves. Any scales are read first, as their tensors may come before them."""
    scales = None
    if requests.scale is not None and (requests.scale >= 0).any():
        scales = _read_scales(selection.catalog, requests.scale, verify is not False)
    return Draft(selection, requests, targets, verify, scales, chunk)


def read_whole(catalog: Catalog, rows: Column, verify: bool) -> list[Any]:
    """Return tensors that a plan depends on, as they are stored, on the host."""
    selection = select(catalog, rows).sound()
    groups, kind = distinct(catalog.tensors.kind[rows])
    kinds = [catalog.tensors.kinds[number] for (number,) in groups]
    layouts = [Layout.dense(HOST, each.shape, each.dtype.numpy) for each in kinds]
    targets = Targets(layouts, kind)
    requests = Requests(rows, np.arange(len(rows)), kind, list(map(View.filling, layouts)))
    execute(selection, requests, targets, verify)
    return targets.results()


def _read_scales(catalog: Catalog, scale: Column, verify: bool) -> Scales:
    rows = np.unique(scale[scale >= 0])
    arrays = read_whole(catalog, rows, verify)
    values = np.concatenate(arrays, axis=None, dtype=np.float32, casting="unsafe")
    sizes = column(array.size for array in arrays)
    return Scales(values, (sizes.cumsum() - sizes)[rows.searchsorted(scale)])


def execute(
    selection: Selection,
    requests: Requests,
    targets: Targets,
    verify: bool | Column,
    progress: Progress | None = None,
    allow_overflow: bool = False,
) -> Plan:
    """Serve requests for what is selected, and return the plan that did."""
    plan = make_plan(draft(selection, requests, targets, verify))
    Run(plan, targets, allow_overflow).finish(progress)
    return plan


def streamed(
    plan: Plan, targets: Targets, max_bytes: int, allow_overflow: bool = False
) -> Generator[Any, None, None]:
    """Yield each new target's array in turn, and keep no hold on it. Close this to stop early."""
    return taken(Run(plan, targets, allow_overflow).completing(max_bytes), targets)


def taken(runs: Generator[range, None, None], targets: Targets) -> Generator[Any, None, None]:
    """Yield the arrays of each run of targets as it is completed."""
    with contextlib.closing(runs):
        for done in runs:
            arrays = targets.results(slice(done.start, done.stop))[::-1]
            targets.release(done.stop)
            while arrays:
                yield arrays.pop()


def check(
    catalog: Catalog, rows: Column, progress: Progress | None = None
) -> list[CheckpointError]:
    """Read and verify whole tensors, and return all their damage."""
    selection, described = select(catalog, rows), catalog.tensors
    tensors = np.delete(rows, list(selection.faults))
    views = [View(geometry.whole(kind.shape), 0, ()) for kind in described.kinds]
    requests = Requests(tensors, filled(len(tensors)), described.kind[tensors], views)
    damage = list(selection.faults.values())
    plan = make_plan(Draft(selection, requests, None, True))
    Run(plan, Targets([], column(())), damage=damage).finish(progress)
    return damage
