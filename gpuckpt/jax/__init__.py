"""Restores JAX trees, and loads native arrays."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy.typing as npt
from jax.sharding import make_single_device_sharding

from ..api import loading, restoring
from ..api.checkpoint import Readable, reading
from ..api.loading import Home, Names
from ..core.dtypes import cast_target
from ..core.errors import releases_on_error
from ..engine import Progress
from ..mapping.assignment import Assignment
from ..mapping.rules import Rules
from . import arrays
from .trees import Tree

__all__ = ["load", "restore"]


@releases_on_error
def load(
    path: Readable,
    names: Names = None,
    device: Any = "auto",
    dtype: npt.DTypeLike | None = None,
    verify: bool = True,
    *,
    allow_overflow: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Like `gpuckpt.load`, but gives JAX arrays. Strings stay numpy arrays.

    >>> params = gpuckpt.jax.load("model.ckpt", dtype="bfloat16")

    Unless JAX's 64-bit mode is on, a 64-bit tensor is narrowed if every value survives that,
    and is an error if not.
    """
    place, cast = arrays.choose_device(device), cast_target(dtype)
    chosen = arrays.engine_device(place)
    home = Home(partial(arrays.device_for, chosen), arrays.allocators([(place, chosen)]))
    with reading(path, storage_options) as catalog:
        results = loading.load(catalog, names, home, cast, verify, progress, allow_overflow)
    places = [place] * len(results)
    return dict(zip(results, arrays.handed_over(list(results.values()), places, list(results))))


@releases_on_error
def restore(
    tree: Any,
    path: Readable,
    rules: Rules = None,
    strict: bool = True,
    dry_run: bool = False,
    *,
    device: Any = "auto",
    drop_optimizer: bool = False,
    return_report: bool = False,
    verify: bool = True,
    allow_overflow: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return a new tree like `tree`, with a checkpoint's values; see `gpuckpt.restore`.

    >>> params = gpuckpt.jax.restore(jax.eval_shape(init), "model.ckpt", rules="rules.toml")

    Leaves are arrays or ShapeDtypeStructs, named by their keys joined with "/". Each keeps its
    sharding; one without any goes to `device`. With `return_report`, the result is
    (tree, report). A dry run returns the report alone.
    """
    start = time.perf_counter()
    default = make_single_device_sharding(arrays.choose_device(device))
    with reading(path, storage_options) as catalog:
        matches = restoring.match(catalog, rules, drop_optimizer)
        leaves = Tree(tree, matches)
        assignment = Assignment(matches, leaves.destinations, strict)
        if dry_run:
            return assignment.report.finished(start, dry_run)
        windows = leaves.windows(assignment, default)
        allocators = arrays.allocators(leaves.devices.items())
        results = restoring.write(
            assignment, windows, verify, allow_overflow, progress, allocators, in_place=False
        )
    result = leaves.rebuilt(results)
    report = assignment.report.finished(start, dry_run)
    return (result, report) if return_report else result
