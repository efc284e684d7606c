"""One planner and one executor, for every size of tensor, framework and store.

select --> Draft --> make_plan --> Run
pieces     moves     jobs          threads
"""

from ..core import geometry
from ..core.columns import Column, column, filled
from ..core.errors import CheckpointError
from .lone import read_alone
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
    requests = Requests(tensors, filled(len(tensors)), described.kind[tensors], views)
    damage: list[CheckpointError] = []
    plan = make_plan(Draft(selection, requests, None, True))
    Run(plan, Targets([], column(())), damage=damage).finish(progress)
    return damage
