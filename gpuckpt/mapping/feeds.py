"""The stored tensors that go into destinations, and the requests that they make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..catalog import Kind
from ..core.columns import Column, Table, counting, distinct, spread
from ..core.dtypes import NumpyDType
from ..core.geometry import Box, Shape
from ..engine import Layout, Requests, View
from .route import Route


class Target(NamedTuple):
    """A kind of destination, as far as it is known before it has memory."""

    shape: Shape
    dtype: NumpyDType
    blank: bool = False  # it has no values to keep
    optional: bool = False  # it needs no source, even when strict
    unsaved: bool = False  # checkpoints omit it, as its module computes it


class Destinations(NamedTuple):
    names: Sequence[str]
    kinds: Sequence[Target]
    kind: Column
    first: Column  # each one's own index, or that of the first name of the same tied weights
    branches: Sequence[str] = ()  # the subtrees that hold no array

    def target(self, index: int) -> Target:
        return self.kinds[int(self.kind[index])]


class Windows(NamedTuple):
    """Memory for boxes of destinations. A window is usually all of one."""

    destination: Column
    kind: Column  # an index in `boxes` and in `layouts`
    addresses: Column
    boxes: Sequence[Box]
    layouts: Sequence[Layout]

    def take(self, rows: Column) -> "Windows":
        return self._replace(
            destination=self.destination[rows], kind=self.kind[rows], addresses=self.addresses[rows]
        )


class Way(NamedTuple):
    """How one kind of tensor gets into one kind of destination. A model's layers share theirs."""

    kind: Kind
    route: Route
    target: Target
    block: Shape | None = None  # if it is dequantised


@dataclass(eq=False, repr=False)
class Feeds(Table):
    """A row for each source of each destination."""

    source: Column
    destination: Column
    way: Column
    scale: Column
    position: Column  # of its first piece, in file order


def requests_of(feeds: Feeds, ways: Sequence[Way], windows: Windows) -> Requests:
    """Return what fills each window, given feeds in the order of their destinations."""
    first = feeds.destination.searchsorted(windows.destination)
    window, turn = counting(feeds.destination.searchsorted(windows.destination, "right") - first)
    feed = first[window] + turn
    groups, group = distinct(feeds.way[feed], windows.kind[window])
    views: list[View] = []
    counts = []
    for way, kind in groups:
        own = list(ways[way].route.views(windows.boxes[kind], windows.layouts[kind].strides))
        views += (view._replace(block=ways[way].block) for view in own)
        counts.append(len(own))
    pair, view = spread(group, counts)
    return Requests(feeds.source[feed[pair]], window[pair], view, views, feeds.scale[feed[pair]])


def in_file_order(feeds: Feeds, windows: Windows) -> Column:
    """Return the order in which reading will first need the windows."""
    first = feeds.destination.searchsorted(windows.destination)
    return np.append(feeds.position, 0)[first].argsort(kind="stable")
