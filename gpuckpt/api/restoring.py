"""`restore`, and the steps of it that the framework adapters share."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .. import engine
from ..catalog import Catalog
from ..catalog.training_state import of_optimizer
from ..core import aliasing, geometry
from ..core.columns import Column, column
from ..core.errors import CheckpointError, MismatchError, listed, printable, releases_on_error
from ..core.nesting import empty_branches, flatten
from ..devices.base import Allocator, Device
from ..engine import NEW, Progress, Run, Targets
from ..engine.arrays import describe
from ..engine.sharing import Choice, Filler, Sharing
from ..engine.team import Team
from ..mapping.assignment import Assignment
from ..mapping.feeds import Destinations, Target, Windows, in_file_order, requests_of
from ..mapping.fills import fill_windows
from ..mapping.matching import Matches
from ..mapping.report import Report
from ..mapping.rules import Rules, as_rules
from .checkpoint import Readable, reading


@releases_on_error
def restore(
    arrays: Mapping[str, Any],
    path: Readable,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    drop_optimizer: bool = False,
    verify: bool = True,
    allow_overflow: bool = False,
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
    layouts, kind, addresses = describe(flat)
    each = np.arange(len(flat))
    is_empty = np.array([0 in layout.shape for layout in layouts], bool)[kind]
    # Empty arrays may all have one address, so only the same object counts as tied.
    places = np.where(is_empty, -column(map(id, flat.values())), addresses)
    destinations = Destinations(
        list(flat),
        [Target(layout.shape, layout.dtype) for layout in layouts],
        kind,
        aliasing.first_alike(places, kind),
        list(empty_branches(arrays, "/")),
    )
    boxes = [geometry.whole(layout.shape) for layout in layouts]
    with reading(path, storage_options) as catalog:
        assignment = Assignment(match(catalog, rules, drop_optimizer), destinations, strict)
        windows = Windows(each, kind, addresses, boxes, layouts).take(assignment.written)
        check_apart(assignment, windows)
        if not dry_run:
            write(assignment, windows, verify, allow_overflow, progress)
    return assignment.report.finished(start, dry_run)


def match(catalog: Catalog, rules: Rules, drop_optimizer: bool) -> Matches:
    return Matches(
        catalog, as_rules(rules), partial(of_optimizer, catalog) if drop_optimizer else None
    )


def check_apart(assignment: Assignment, windows: Windows) -> None:
    """Raise if two destinations that are not tied share memory."""
    own, names = windows.take(windows.addresses != NEW), assignment.destinations.names
    outlines = [
        aliasing.Outline(each.shape, each.strides, each.dtype.itemsize) for each in own.layouts
    ]
    problems = []
    for pair in aliasing.overlapping(own.addresses, own.kind, outlines):
        a, b = (names[own.destination[index]] for index in pair)
        problems.append(MismatchError(f"'{a}' and '{b}' share memory, and both are written"))
    if problems:
        raise CheckpointError.of(problems, assignment.catalog.path)


def write(
    assignment: Assignment,
    windows: Windows,
    verify: bool,
    allow_overflow: bool,
    progress: Progress | None,
    allocators: Mapping[Device, Allocator] | None = None,
    team: Team | None = None,
    exchange: Choice = False,
    in_place: bool = True,
) -> list[Any]:
    """Fill the windows, and return the arrays that were made for those whose address is NEW.

    If that fails, the error names the destinations that may have changed.
    """
    report, selection = assignment.report, assignment.selection
    is_new, order = windows.addresses == NEW, np.arange(len(windows.kind))
    if is_new.any():
        order = in_file_order(assignment.feeds, windows)
        windows = windows.take(order)
    targets = Targets(windows.layouts, windows.kind, windows.addresses, allocators)
    requests = requests_of(assignment.feeds, assignment.ways, windows)
    run: Filler
    if team:
        report.bytes = _bytes_of(assignment.catalog, requests)
        run = Sharing(team, selection, requests, targets, exchange, verify).run(allow_overflow)
    else:
        plan = engine.make_plan(engine.draft(selection, requests, targets, verify))
        run = Run(plan, targets, allow_overflow)
    filled = (
        np.isin(windows.destination, list(assignment.fills)).nonzero()[0]
        if assignment.fills
        else column(())
    )
    try:
        fill_windows(assignment.fills, windows, targets)
        run.finish(progress)
    except BaseException as error:
        if in_place:
            _note_touched(error, assignment, windows.destination[np.append(filled, run.touched())])
        raise
    report.bytes_read = run.size
    return targets.results(order.argsort()[is_new]) if is_new.any() else []


def _bytes_of(catalog: Catalog, requests: engine.Requests) -> int:
    tensors = catalog.tensors
    itemsize = column(kind.dtype.numpy.itemsize for kind in tensors.kinds)[
        tensors.kind[requests.tensor]
    ]
    return int(column(view.size for view in requests.views)[requests.view] @ itemsize)


def _note_touched(error: BaseException, assignment: Assignment, indices: Column) -> None:
    touched = [
        name
        for index in dict.fromkeys(indices.tolist())
        if not assignment.destinations.target(index).blank
        for name in assignment.names_of(index)
    ]
    text = f"these destinations may now be partly overwritten: {listed(touched, most=50)}"
    if touched and isinstance(error, CheckpointError):
        error.touched = tuple(touched)
        error.cause += f"; {text}"
    elif touched:
        error.add_note(printable(text))
