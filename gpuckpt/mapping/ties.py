"""Says whether several sources of one destination agree, or would write the same element."""

from collections.abc import Sequence

import numpy as np

from .. import engine
from ..core import geometry, memory, tiling
from ..core.columns import column
from ..core.dtypes import HostArray
from ..core.geometry import Box
from ..devices import HOST
from ..engine import Layout, Selection, Targets
from .feeds import Feeds, Way, Windows, requests_of
from .route import Route

_COMPARED = 32 << 20  # bytes of each of two tied sources that are held at a time


def clash(routes: Sequence[Route]) -> tuple[int, int] | None:
    """Return two routes that write the same element, if there are any."""
    for a, b in tiling.overlaps([route.place for route in routes]):
        shared = geometry.intersect(routes[a].place, routes[b].place)
        assert shared is not None
        common: dict[int, HostArray] = {}
        for route in (routes[a], routes[b]):
            if route.rows is not None:
                others = common.get(route.axis, np.arange(*shared[route.axis]))
                common[route.axis] = np.intersect1d(route.rows, others)
        if all(rows.size for rows in common.values()):
            return a, b
    return None


def same_values(selection: Selection, ways: Sequence[Way], first: Feeds, second: Feeds) -> bool:
    """Say whether two spellings of tied weights would write the same bits."""
    ours, theirs = ([ways[way].route for way in feeds.way.tolist()] for feeds in (first, second))
    places = [sorted((route.place, route.size) for route in routes) for routes in (ours, theirs)]
    if places[0] != places[1] or clash(theirs):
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
