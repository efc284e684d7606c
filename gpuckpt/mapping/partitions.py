"""The order of the rows in a table that TensorFlow has cut into partitions.

A checkpoint stores the partitions end to end, and does not say which ids they hold:

    "div"   0 1 2 | 3 4 5 | 6 7      the stored order is that of the ids
    "mod"   0 3 6 | 1 4 7 | 2 5      the default of TF1's embedding_lookup
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias

from ..catalog import Catalog, Kind
from ..core import geometry
from ..core.errors import CheckpointError, MismatchError, listed

Cuts: TypeAlias = tuple[tuple[int, int], ...]  # the stored rows of each partition


@lru_cache(maxsize=8)  # many rules may cut one tensor
def row_cuts(kind: Kind) -> Cuts:
    return tuple(sorted({box[0] for box in kind.boxes if box}))


def even_cuts(rows: int, count: int) -> Cuts:
    """Return the cuts of TensorFlow's partitioners, which `save` makes too."""
    return tuple(box[0] for box in geometry.grid((rows,), (count,)))


def mod_cuts(kind: Kind) -> Cuts:
    """Return the partitions of a "mod" table, or none if there is only one."""
    cuts = row_cuts(kind)
    if not cuts[1:]:
        return ()
    if cuts != even_cuts(kind.shape[0], len(cuts)):
        sizes = [stop - start for start, stop in cuts]
        raise MismatchError(
            f"partition_strategy='mod' cannot have dealt {kind.shape[0]:,} rows out as {sizes}"
        )
    return cuts


def dealt_out(cuts: Cuts, ids: range) -> Iterator[tuple[range, slice]]:
    """For some rising ids, yield stored rows and which of those ids they hold."""
    count = len(cuts)
    period = count // math.gcd(count, ids.step)  # ids before one falls into the same partition
    step = ids.step * period // count
    for turn, first in enumerate(ids[:period]):
        within, partition = divmod(first, count)
        row, held = cuts[partition][0] + within, slice(turn, None, period)
        yield range(row, row + len(ids[held]) * step, step), held


def check_order(catalog: Catalog, tables: Mapping[str, Kind]) -> list[CheckpointError]:
    """Object to each partitioned table whose rows the checkpoint's graph looks up by "mod"."""
    origins: dict[Catalog, dict[str, Kind]] = {}
    for name, kind in tables.items():
        origins.setdefault(catalog.origin(name), {})[name] = kind
    return [error for origin, own in origins.items() for error in _misordered(origin, own)]


def _misordered(catalog: Catalog, tables: Mapping[str, Kind]) -> list[CheckpointError]:
    if catalog.format not in ("tf", "tf-v1"):
        return []
    # Few restores get this far, so the others need not import the graph's schema.
    from ..formats.tensorflow.lookups import partition_strategies
    from ..formats.tensorflow.meta_graph import graph_path, read_graphs

    try:
        path = graph_path(catalog.store, catalog.path)
        strategies = partition_strategies(read_graphs(catalog.store, path)) if path else {}
    except CheckpointError as error:
        error.cause += (
            f"; the graph must show the order of the rows of {listed(tables)}, unless rules give "
            "their partition_strategy"
        )
        return [error.detached()]
    return [
        MismatchError(
            f"{path} looks its {len(row_cuts(kind))} partitions up by 'mod', so its rows are not "
            "stored in the order of their ids; give its rule partition_strategy='mod'",
            tensor=name,
        )
        for name, kind in tables.items()
        if strategies.get(name) == "mod"
    ]
