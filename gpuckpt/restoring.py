"""`restore`, and the steps of it that the framework adapters share."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import checkpoint, geometry, targets
from .assignment import Assignment, Target
from .checkpoint import Path
from .dtypes import Array
from .errors import CheckpointError, MismatchError, listed, printable, releases_on_error
from .execute import Progress, execute
from .geometry import Box
from .plan import Request
from .report import Report
from .rules import Rules, as_rules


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
) -> Report:
    """Fill existing numpy or CuPy arrays from a checkpoint. Nested mappings are joined by "/".

    >>> print(gpuckpt.restore({"embedding": table}, "model.ckpt", [Rule("emb", "embedding")]))

    Everything is checked before the first byte is written. With `strict`, it is an error if an
    array has no source, a tensor has no destination, or a rule matches nothing.
    """
    start = time.perf_counter()
    flat: dict[str, Array] = {}
    for name, array in _flatten(arrays, ""):
        if flat.setdefault(name, array) is not array:
            raise ValueError(f"two arrays are called {name!r}")
        targets.check_writable(array, name)
    wanted = {name: Target(a.shape, a.dtype, targets.identity(a)) for name, a in flat.items()}
    with checkpoint.open(path) as ckpt:
        assignment = Assignment(ckpt, wanted, as_rules(rules), strict, drop_optimizer)
        windows = [
            Window(name, geometry.whole(flat[name].shape), flat[name])
            for name in assignment.written
        ]
        check_apart(windows, ckpt.path)
        if not dry_run:
            write(assignment, windows, verify, progress)
    return finished(assignment.report, start, dry_run)


def _flatten(arrays: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Array]]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a mapping from names to arrays, not {type(arrays).__name__}")
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def check_apart(windows: Sequence[Window], path: str) -> None:
    """Raise if two destinations that are not tied share memory."""
    problems = [
        MismatchError(
            f"'{windows[a].name}' and '{windows[b].name}' share memory, and both are written"
        )
        for a, b in targets.overlapping([window.array for window in windows])
    ]
    if problems:
        raise CheckpointError.of(problems, path)


def requests_for(assignment: Assignment, windows: Sequence[Window]) -> list[Request]:
    return [
        request
        for name, box, array in windows
        for feed in assignment.feeds.get(name, ())
        for request in feed.requests(box, array)
    ]


def write(
    assignment: Assignment,
    windows: Sequence[Window],
    verify: bool,
    progress: Progress | None,
    in_place: bool = True,
) -> None:
    """Fill the windows. If that fails, the error names the targets that may have changed."""
    plans = targets.plans(requests_for(assignment, windows), verify)
    assignment.report.bytes_read = sum(plan.size for _, plan in plans)
    try:
        for name, _, array in windows:
            if name in assignment.fills:
                targets.fill(array, assignment.fills[name])
        execute(plans, progress)
    except BaseException as error:
        if in_place:
            _note_touched(error, assignment, {name for _, plan in plans for name in plan.begun})
        raise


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


def finished(report: Report, start: float, dry_run: bool) -> Report:
    report.seconds, report.dry_run = time.perf_counter() - start, dry_run
    return report
