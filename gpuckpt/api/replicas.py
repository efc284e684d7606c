"""Says which tensors of two checkpoints are not the same, bit for bit, in bounded memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from .. import engine
from ..catalog import Catalog
from ..catalog.base import checksums_prove_equal
from ..core import geometry
from ..core.columns import column, numbered
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from ..core.geometry import Box
from ..devices import HOST
from ..engine import Layout, Requests, Targets, View
from .comparing import same_bits

_GLANCE = 4096  # bytes; the parts of a tensor that lacks its axis differ at once
_BATCH = 16 << 20


def differing(
    first: Catalog, other: Catalog, names: Sequence[str]
) -> dict[str, CheckpointError | None]:
    """Compare tensors of equal shapes and dtypes. One that cannot be read comes with its fault."""
    unproven = _unproven(first, other, names)
    found: dict[str, CheckpointError | None] = {}
    for catalog in (first, other) if unproven else ():
        faults = engine.select(catalog, catalog.rows(unproven)).faults
        found |= {unproven[at]: fault for at, fault in faults.items()}
    for is_glance in (True, False):
        for batch in _batches(first, [name for name in unproven if name not in found], is_glance):
            for (name, _), ours, theirs in zip(batch, _read(first, batch), _read(other, batch)):
                if not same_bits(ours.reshape(-1), theirs.reshape(-1)):
                    found[name] = None
    return found


def _unproven(first: Catalog, other: Catalog, names: Sequence[str]) -> list[str]:
    """Leave out the tensors whose slices all have the same stored checksums."""
    if not (first.has_checksums and other.has_checksums):
        return list(names)
    alike = [name for name in names if first.kind(name).boxes == other.kind(name).boxes]
    slices = [
        (name, index)
        for name in alike
        for index, box in enumerate(first.kind(name).boxes)
        if geometry.volume(box)
    ]
    if not slices:
        return list(names)
    owners, indices = [name for name, _ in slices], column(index for _, index in slices)
    ours, theirs = (each.locate(each.rows(owners), indices) for each in (first, other))
    proven = set(alike)
    for at, name in enumerate(owners):
        is_faulty = at in ours.faults or at in theirs.faults
        if is_faulty or not checksums_prove_equal(ours.piece(at), theirs.piece(at)):
            proven.discard(name)
    return [name for name in names if name not in proven]


def _batches(
    catalog: Catalog, names: Sequence[str], is_glance: bool
) -> Iterator[list[tuple[str, Box]]]:
    """Yield the beginnings of the large tensors, or else all of every tensor."""
    batch: list[tuple[str, Box]] = []
    size = 0
    for name in names:
        kind = catalog.kind(name)
        whole, itemsize = geometry.whole(kind.shape), kind.dtype.numpy.itemsize
        if is_glance and math.prod(kind.shape) * itemsize <= 16 * _GLANCE:
            continue
        for box in geometry.blocks(whole, itemsize, _GLANCE if is_glance else _BATCH):
            batch.append((name, box))
            size += geometry.volume(box) * itemsize
            if size >= _BATCH // 2:
                yield batch
                batch, size = [], 0
            if is_glance:
                break
    if batch:
        yield batch


def _read(catalog: Catalog, batch: Sequence[tuple[str, Box]]) -> list[HostArray]:
    """Checksums are left to the load, as each would take its whole extent for every block."""
    rows = catalog.rows([name for name, _ in batch])
    parts, part = numbered((box, catalog.kind(name).dtype.numpy) for name, box in batch)
    layouts = [Layout.dense(HOST, geometry.shape_of(box), dtype) for box, dtype in parts]
    views = [View(box, 0, layout.strides) for (box, _), layout in zip(parts, layouts)]
    selection = engine.select(catalog, rows, [box for box, _ in parts], part).sound()
    targets = Targets(layouts, part)
    engine.execute(selection, Requests(rows, np.arange(len(rows)), part, views), targets, False)
    return targets.results()
