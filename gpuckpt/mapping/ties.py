"""Says whether several sources of one destination agree, or would write the same element."""

import collections
from collections.abc import Sequence

import numpy as np

from .. import engine
from ..core import geometry, lattices, memory, tiling
from ..core.columns import column
from ..core.dtypes import HostArray
from ..core.geometry import Box
from ..devices import HOST
from ..engine import Layout, Selection, Targets
from .feeds import Feeds, Way, Windows, requests_of
from .fills import Fill
from .route import Route

_COMPARED = 32 << 20  # bytes of each of two tied sources that are held at a time


def clash(writers: Sequence[Route | Fill]) -> tuple[int, int] | None:
    """Return two routes or fills that write the same element, if there are any."""
    for a, b in tiling.overlaps([lattices.bounds(writer.place) for writer in writers]):
        shared = lattices.intersect(writers[a].place, writers[b].place)
        if shared is None:  # they interleave
            continue
        common: dict[int, HostArray] = {}
        for writer in (writers[a], writers[b]):
            if isinstance(writer, Route) and writer.rows is not None:
                indices = shared[writer.axis]
                others = np.arange(indices.start, indices.stop, indices.step)
                common[writer.axis] = np.intersect1d(writer.rows, common.get(writer.axis, others))
        if all(rows.size for rows in common.values()):
            return a, b
    return None


def _footprint(routes: Sequence[Route]) -> object:
    places = (tuple(map(lattices.ascending, route.place)) for route in routes)
    return collections.Counter(zip(places, (route.size for route in routes)))


def same_values(selection: Selection, ways: Sequence[Way], first: Feeds, second: Feeds) -> bool:
    """Say whether two spellings of tied weights would write the same bits."""
    ours, theirs = ([ways[way].route for way in feeds.way.tolist()] for feeds in (first, second))
    if _footprint(ours) != _footprint(theirs) or clash(theirs):
        return False
    target = ways[first.way[0]].target

    def values(feeds: Feeds, box: Box, verify: bool) -> HostArray:
        out = np.zeros(geometry.shape_of(box), target.dtype)
        layouts, only = [Layout.dense(HOST, out.shape, out.dtype)], column([0])
        window = Windows(feeds.destination[:1], only, memory.addresses([out]), [box], layouts)
        targets = Targets(layouts, only, window.addresses)
        engine.execute(selection, requests_of(feeds, ways, window), targets, verify, None, True)
        return out.reshape(-1).view(object if out.dtype.hasobject else np.uint8)

    for box in geometry.blocks(geometry.whole(target.shape), target.dtype.itemsize, _COMPARED):
        # The spelling that is restored is verified then, and the other has to equal it.
        if not np.array_equal(values(first, box, False), values(second, box, False)):
            for feeds in (first, second):  # if damage is why they differ, that is the error
                values(feeds, box, True)
            return False
    return True
