"""Reads whole tensors into new arrays, for numpy, CuPy and every framework."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import engine
from ..catalog import Catalog
from ..core.columns import distinct
from ..core.dtypes import NumpyDType
from ..devices.base import Allocator, Device
from ..engine import Layout, Progress, Requests, Selection, Targets, View
from ..mapping.scales import is_cast

Names = Iterable[str] | None


class Home(NamedTuple):
    """Where results are to live."""

    device_for: Callable[[NumpyDType], Device]
    allocators: Mapping[Device, Allocator] | None = None


class Load(NamedTuple):
    """Whole tensors, in file order, and new targets for them."""

    names: list[str]
    selection: Selection
    requests: Requests
    targets: Targets


def chosen(catalog: Catalog, names: Names) -> Collection[str]:
    if names is None:
        catalog.check_complete()
        return catalog.names
    return dict.fromkeys([names] if isinstance(names, str) else names)


def prepare(
    catalog: Catalog,
    names: Collection[str],
    home: Home,
    cast: NumpyDType | None,
    largest_slab: int | None = None,
) -> Load:
    rows = np.arange(len(names)) if names is catalog.names else catalog.rows(names)
    selection = engine.select(catalog, rows).sound()
    rows = rows[selection.position.argsort(kind="stable")]
    described, layouts = catalog.tensors, []
    groups, kind = distinct(described.kind[rows], is_cast(catalog, rows, cast))
    for number, casts in groups:
        stored = described.kinds[number]
        dtype = cast if casts and cast is not None else stored.dtype.numpy
        layouts.append(Layout.dense(home.device_for(dtype), stored.shape, dtype))
    requests = Requests(rows, np.arange(len(rows)), kind, list(map(View.filling, layouts)))
    listing = catalog.listing
    ordered = [listing[row] for row in rows.tolist()]
    return Load(
        ordered, selection, requests, Targets(layouts, kind, None, home.allocators, largest_slab)
    )


def load(
    catalog: Catalog,
    names: Names,
    home: Home,
    cast: NumpyDType | None,
    verify: bool,
    progress: Progress | None,
    allow_overflow: bool,
) -> dict[str, Any]:
    wanted = chosen(catalog, names)
    if cast is None:  # what a cast spares depends on the other tensors
        catalog = catalog.narrowed(wanted)
    ordered, selection, requests, targets = prepare(catalog, wanted, home, cast)
    engine.execute(selection, requests, targets, verify, progress, allow_overflow)
    results: dict[str, Any] = dict.fromkeys(wanted)
    results.update(zip(ordered, targets.results()))
    return results
