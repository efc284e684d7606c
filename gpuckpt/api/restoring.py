"""`restore`, and the steps of it that the framework adapters share."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..core import aliasing, geometry
from ..core.dtypes import Array
from ..core.errors import CheckpointError, MismatchError, listed, printable, releases_on_error
from ..core.geometry import Box
from ..core.nesting import empty_branches, flatten
from ..engine import targets
from ..engine.execute import Progress, execute
from ..engine.sharing import SharedChecksums, Team
from ..mapping.assignment import Assignment, Target
from ..mapping.filters import name_filter
from ..mapping.report import Report
from ..mapping.rules import Rules, as_rules
from . import checkpoint
from .checkpoint import Checkpoint, Path

_ALONE = Team()


class Window(NamedTuple):
    """Memory for a box of a target, which is usually all of it."""

    name: str
    box: Box
    array: Array


@releases_on_error
def restore(
    arrays: Mapping[str, Any],
    path: Path,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    drop_optimizer: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Fill existing numpy or CuPy arrays from a checkpoint. Nested mappings are joined by "/".

    >>> print(gpuckpt.restore({"embedding": table}, "model.ckpt", [Rule("emb", "embedding")]))

    Everything is checked before the first byte is written. With `strict`, it is an error if an
    element has no source, a tensor has no destination, or a rule matches nothing.
    """
    start = time.perf_counter()
    flat = flatten(arrays, "/")
    for name, array in flat.items():
        targets.check_writable(array, name)
    wanted = {name: Target(a.shape, a.dtype, aliasing.identity(a)) for name, a in flat.items()}
    with checkpoint.open(path, storage_options=storage_options) as ckpt:
        branches = empty_branches(arrays, "/")
        assignment = assign(ckpt, wanted, rules, strict, drop_optimizer, branches)
        windows = [
            Window(name, geometry.whole(flat[name].shape), flat[name])
            for name in assignment.written
        ]
        check_apart(windows, ckpt.path)
        if not dry_run:
            write(assignment, windows, verify, progress)
    return assignment.report.finished(start, dry_run)


def assign(
    ckpt: Checkpoint,
    wanted: Mapping[str, Target],
    rules: Rules,
    strict: bool,
    drop_optimizer: bool,
    branches: Iterable[str] = (),
) -> Assignment:
    """`branches` names the destination's subtrees that hold no array."""
    skip = name_filter(None, None, ckpt.is_optimizer_state if drop_optimizer else None)
    return Assignment(ckpt, wanted, as_rules(rules), strict, skip, branches=branches)


def check_apart(windows: Sequence[Window], path: str) -> None:
    """Raise if two destinations that are not tied share memory."""
    problems = [
        MismatchError(
            f"'{windows[a].name}' and '{windows[b].name}' share memory, and both are written"
        )
        for a, b in aliasing.overlapping([window.array for window in windows])
    ]
    if problems:
        raise CheckpointError.of(problems, path)


def write(
    assignment: Assignment,
    windows: Sequence[Window],
    verify: bool,
    progress: Progress | None,
    team: Team = _ALONE,
    in_place: bool = True,
) -> None:
    """Fill the windows. If that fails, the error names the targets that may have changed."""
    report, shared, plans = assignment.report, None, []
    with team.together() as needs:
        requests = [
            request
            for name, box, array in windows
            for feed in assignment.feeds.get(name, ())
            for request in feed.requests(box, array)
        ]
        if team.gather:
            report.bytes = sum(
                geometry.volume(s.region) * s.entry.dtype.numpy.itemsize for s, _ in requests
            )
            shared = SharedChecksums(assignment.checkpoint.catalog, requests if verify else [])
            needs.append(shared.needs())
    try:
        with team.together() as findings:
            if shared:
                requests = shared.narrowed(needs) or requests
            plans = targets.plans(requests, verify)
            for name, _, array in windows:
                if name in assignment.fills:
                    targets.fill(array, assignment.fills[name])
            execute(plans, progress)
            findings += shared.findings([plan for _, plan in plans]) if shared else []
        if shared:
            with team.together():
                shared.judge(findings)
    except BaseException as error:
        if in_place and plans:
            _note_touched(error, assignment, {name for _, plan in plans for name in plan.begun})
        raise
    report.bytes_read = sum(plan.size for _, plan in plans)


def _note_touched(error: BaseException, assignment: Assignment, sources: set[str | None]) -> None:
    fed = [name for name, own in assignment.report.restored.items() if sources.intersection(own)]
    touched = [
        n for n in dict.fromkeys([*assignment.fills, *fed]) if not assignment.targets[n].blank
    ]
    text = f"these destinations may now be partly overwritten: {listed(touched, most=50)}"
    if touched and isinstance(error, CheckpointError):
        error.touched = tuple(touched)
        error.cause += f"; {text}"
    elif touched:
        error.add_note(printable(text))
