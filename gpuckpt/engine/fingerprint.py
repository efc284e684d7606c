"""Tells two saves of one model apart, without reading their tensors whole.

Such saves have the same names, shapes and file sizes. Where the metadata holds every checksum, it
settles the question. Otherwise a bounded number of places is looked at: some in each of many
tensors, which finds a small tensor that differs, and some spread over the files, which finds a
large one. The places depend on the checkpoint alone, so every process picks the same.
"""

import bisect
import hashlib
import heapq
import itertools
import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..catalog import UNCHECKED, Catalog, encode_name
from ..core import geometry
from ..core.errors import CheckpointError
from ..storage.files import File

_SAMPLE = 4096  # bytes at each place
_IN_TENSORS, _IN_FILES = 512, 128  # places
_REMOTE = 32  # places of each kind, where each takes a request
_IN_ONE_TENSOR = 8
_GOLDEN = (5**0.5 - 1) / 2


class Fingerprint(NamedTuple):
    """A sample is None where the checkpoint is damaged, which is for its reader to report."""

    metadata: bytes
    in_tensors: Sequence[int | None] = ()
    in_files: Sequence[int | None] = ()


_KNOWN: weakref.WeakKeyDictionary[Catalog, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(catalog: Catalog) -> Fingerprint:
    """It is taken once for an open checkpoint, as its samples may be requests to a server."""
    if catalog not in _KNOWN:
        _KNOWN[catalog] = _taken(catalog)
    return _KNOWN[catalog]


def _taken(catalog: Catalog) -> Fingerprint:
    files = [(os.path.basename(file.path), file.size) for file in catalog.files]
    digest = hashlib.sha256(ascii((catalog.format, files)).encode())
    digest.update(encode_name("\0".join(catalog.names)))
    digest.update(catalog.stamp)
    if catalog.stamp_covers_data:
        return Fingerprint(digest.digest())
    # A remote store gets the first of the same places, so it can be compared with a local copy.
    remote = any(file.remote for file in catalog.files)
    names = _sampled_names(catalog)
    in_tensors = min(_REMOTE if remote else _IN_TENSORS, len(names) * _IN_ONE_TENSOR)
    ends = list(itertools.accumulate(file.size for file in catalog.files))
    in_files = (_REMOTE if remote else _IN_FILES) if any(ends) else 0
    return Fingerprint(
        digest.digest(),
        _samples(catalog, partial(_in_tensor, catalog, names), in_tensors),
        _samples(catalog, partial(_in_file, catalog.files, ends), in_files),
    )


def difference(catalog: Catalog, own: Fingerprint, other: Fingerprint) -> str | None:
    """Say what differs between a catalog's own fingerprint and another, if anything does."""
    if own.metadata != other.metadata:
        return "their files or their metadata differ"
    if (place := _first_difference(own.in_tensors, other.in_tensors)) is not None:
        names = _sampled_names(catalog)
        return f"tensor '{names[place % len(names)]}' differs"
    if _first_difference(own.in_files, other.in_files) is not None:
        return "the bytes of their files differ"
    return None


def _first_difference(ours: Sequence[int | None], theirs: Sequence[int | None]) -> int | None:
    if ours != theirs:
        for place, (our, their) in enumerate(zip(ours, theirs)):
            if our is not None and their is not None and our != their:
                return place
    return None


def _sampled_names(catalog: Catalog) -> list[str]:
    # Every nth name could be the same frozen tensor of each layer, so a hash picks them.
    return heapq.nsmallest(_IN_TENSORS, catalog.names, lambda name: zlib.crc32(encode_name(name)))


def _samples(catalog: Catalog, take: Callable[[int], int], count: int) -> list[int | None]:
    def attempt(place: int) -> int | None:
        try:
            return take(place)
        except CheckpointError:
            return None

    return catalog.store.map(attempt, range(count))


def _fraction(number: int) -> float:
    """Return points in [0, 1), of which any first few are evenly spread."""
    return (0.5 + number * _GOLDEN) % 1


def _in_tensor(catalog: Catalog, names: Sequence[str], place: int) -> int:
    row = catalog.names[names[place % len(names)]]
    kind = catalog.kind_at(row)
    described = zlib.crc32(repr((kind.shape, kind.dtype.name)).encode())
    indices = [index for index, box in enumerate(kind.boxes) if geometry.volume(box)]
    if not indices:
        return described
    number, within = divmod(_fraction(place) * len(indices), 1)
    extent = catalog.piece(row, indices[int(number)]).extent
    if extent.checksum != UNCHECKED:
        return described ^ extent.checksum
    return described ^ _sample(extent.file, extent.offset, extent.size, int(within * extent.size))


def _in_file(files: Sequence[File], ends: Sequence[int], place: int) -> int:
    position = int(_fraction(place) * ends[-1])
    number = bisect.bisect_right(ends, position)
    file = files[number]
    return _sample(file, 0, file.size, position - (ends[number] - file.size))


def _sample(file: File, offset: int, size: int, position: int) -> int:
    """Hash the bytes at a position within a range of a file, without leaving the range."""
    sample = bytearray(min(size, _SAMPLE))
    start = offset + min(position, size - len(sample))
    if not 0 <= start <= file.size - len(sample):
        raise file.too_short(start + len(sample))
    file.read_into(start, [sample], len(sample))  # `read` would fetch a whole page from a server
    return zlib.crc32(sample)
