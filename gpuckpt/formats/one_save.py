"""Refuses to take the files of different saves for one checkpoint, or one save for another."""

import os
import re
from collections.abc import Iterable, Sequence

from ..catalog import Catalog, Extent
from ..core import geometry, tiling
from ..core.errors import CheckpointError, NotFoundError, listed
from ..storage.files import File
from ..storage.store import Store
from .names import Location

_STEP = re.compile(r"(.*)-([0-9]+)", re.DOTALL)  # how a Saver names a step
_RANK = re.compile(r"(consolidated\.|rank[-_]?)[0-9]")
_BLOCK = 4 << 20


class AmbiguousError(NotFoundError):
    """A state file may mean either of two checkpoints, so it is not as if there were none."""


def are_steps(store: Store, paths: Sequence[str]) -> bool:
    """Say whether the names of single V1 files show that they were saved one after another."""
    if sum(bool(store.kind(path + ".meta")) for path in paths) > 1:  # a save has one graph
        return True
    matches = [match for match in map(_STEP.fullmatch, paths) if match]
    numbers = sorted({int(match[2]) for match in matches})
    if len(numbers) < 2:
        return False
    # Shards that a program named itself are counted, as in part-0 and part-1.
    counted = numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    return not counted or any(match[1].endswith("ckpt") for match in matches)


def as_ranks(paths: Iterable[str]) -> str:
    """Return a warning if names are those of ranks, of which each holds only part of the model."""
    if sum(bool(_RANK.search(os.path.basename(path))) for path in paths) < 2:
        return ""
    return (
        " only for one rank's part: for the model, give a pattern of the files, like "
        "'consolidated.*.pth', to gpuckpt.join or with --axes"
    )


def check_disjoint(catalog: Catalog) -> None:
    """Raise if files that only a pattern joined hold the same part of a tensor."""
    for name in catalog.names:
        holders = list(dict.fromkeys(file.path for file in catalog.holders(name)))
        if len(holders) > 1 and _collides(catalog, name):
            raise NotFoundError(
                f"it matches several checkpoints, which each hold '{name}'; open one of "
                f"{listed(holders)}{as_ranks(holders)}",
                catalog.path,
            )


def _collides(catalog: Catalog, name: str) -> bool:
    try:
        kind = catalog.kind(name)
    except CheckpointError:  # the files disagree about its shape or its dtype
        return True
    boxes = [box for box in kind.boxes if geometry.volume(box)]
    if len(set(boxes)) < len(boxes):
        return True
    fault = tiling.find_fault(geometry.whole(kind.shape), boxes) if boxes else None
    return bool(fault and fault.covers)


def differ(store: Store, first: Location, second: Location) -> bool:
    """Say whether two TensorFlow checkpoints are both there, with different contents."""
    ours, theirs = _deciding_files(store, first), _deciding_files(store, second)
    if all(file.fault for file in ours) or all(file.fault for file in theirs):
        return False
    if (first.format, len(ours)) != (second.format, len(theirs)):
        return True
    return any(_files_differ(our, their) for our, their in zip(ours, theirs))


def _deciding_files(store: Store, location: Location) -> list[File]:
    # A V2 index has the checksums of all the data.
    paths = [location.path + ".index"] if location.format == "tf" else location.files
    return store.map(store.file, paths)


def _files_differ(first: File, second: File) -> bool:
    if first.fault or second.fault:
        return False
    if not first.remote and os.path.samefile(first.path, second.path):
        return False
    return not same_bytes(Extent(first, 0, first.size), Extent(second, 0, second.size))


def same_bytes(first: Extent, second: Extent) -> bool:
    """Compare two ranges of files, in bounded memory."""
    if first.size != second.size:
        return False
    for at in range(0, first.size, _BLOCK):
        size = min(_BLOCK, first.size - at)
        if first.file.read(first.offset + at, size) != second.file.read(second.offset + at, size):
            return False
    return True
