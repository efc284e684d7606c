"""Shares tensors out over the files of a new checkpoint, and calls its format's writer."""

import heapq
import operator
import os
from collections.abc import Iterable, Mapping, Sequence, Sized

from . import geometry
from .catalog import encode_name
from .checkpoint import Path
from .errors import CheckpointError, suggest
from .execute import Progress
from .files import File
from .formats import names, safetensors_writer, v1, v2
from .formats.folders import saved_model
from .formats.names import DATA, NUMBERED, SAFETENSORS, SAFETENSORS_INDEX, SHARD
from .formats.table import is_table
from .geometry import Box, Shape
from .output import Output
from .sources import Source, reporting
from .store import LOCAL

FORMATS = ("tf", "tf-v1", "safetensors")

_Share = list[tuple[Source, Box]]


class Writer:
    """A checkpoint that is about to be written. Making one checks the arguments."""

    def __init__(self, path: Path, format: str | None, shards: int, overwrite: bool) -> None:
        path = os.path.expanduser(os.fsdecode(path))
        if format is None:
            format = "safetensors" if path.endswith(SAFETENSORS) else "tf"
        if format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        if not 1 <= operator.index(shards) <= names.MAX_SHARDS:
            raise ValueError(f"shards must be from 1 to {names.MAX_SHARDS}, not {shards}")
        if "://" in path:
            raise ValueError("checkpoints are written to local paths only")
        if format == "safetensors" and not path.endswith(SAFETENSORS):
            hiding = os.path.join(path, names.STATE_FILE), saved_model(path).path + ".index"
            path = os.path.join(path, "model" + SAFETENSORS)
            if any(map(os.path.isfile, hiding)):
                raise ValueError(
                    f"the folder would still open as its TensorFlow checkpoint; save to {path!r} "
                    "and load that, or choose another folder"
                )
        if not os.path.basename(path) or os.path.isdir(path):
            example = os.path.join(path, "model")
            raise ValueError(f"{path!r} is a folder; add a prefix, as in {example!r}")
        if path.endswith(".index") or any(p.fullmatch(path) for p in (DATA, SHARD, NUMBERED)):
            raise ValueError(f"{path!r} is named like one of several files; give the prefix alone")
        if format != "safetensors" and path.endswith(SAFETENSORS):
            raise ValueError(f"{path!r} is a name for safetensors, not for format {format!r}")
        self._path, self._format, self._shards = path, format, shards
        self._output = Output(path, self._existing, overwrite)

    def __str__(self) -> str:
        return f"{self._path} ({self._format})"

    def protect(self, sources: Iterable[str]) -> None:
        """Raise if writing would replace one of these files."""
        kept = set(map(os.path.realpath, sources))
        for path in self._existing():
            if os.path.realpath(path) in kept:
                raise CheckpointError("it is part of the source; choose another destination", path)

    def refusal(self, source: Source) -> str | None:
        """Say why the format cannot hold a tensor, if it cannot."""
        if self._format == "safetensors":
            return safetensors_writer.refusal(source)
        if not source.name or encode_name(source.name)[0] == 0:
            return "that cannot be a name, as such keys hold TensorFlow's own records"
        if self._format == "tf-v1" and source.dtype.name not in v1.WRITABLE:
            return f"V1 has no {source.dtype.name}"
        if source.dtype.name == "variant" or not source.dtype.enum:
            return f"{source.dtype.name} is not written to TensorFlow's formats"
        return None

    def write(
        self,
        sources: Sequence[Source],
        partitions: Mapping[str, Sequence[int]],
        progress: Progress | None,
        dry_run: bool = False,
    ) -> None:
        if partitions and self._format == "safetensors":
            raise ValueError("safetensors holds whole tensors, so it takes no partitions")
        shares = _share_out(reporting(sources, progress), partitions, self._shards)
        if dry_run:
            self._output.replaced()
            return
        with self._output as output:
            if self._format == "safetensors":
                self._write_safetensors(output, shares)
            elif self._format == "tf-v1":
                self._write_v1(output, shares)
            else:
                self._write_v2(output, shares)

    def _write_safetensors(self, output: Output, shares: list[_Share]) -> None:
        stem = self._path.removesuffix(SAFETENSORS)
        groups = [[source for source, _ in share] for share in shares if share] or [[]]
        paths = names.numbered_paths(stem, len(groups)) if groups[1:] else [self._path]
        for path, group in zip(paths, groups):
            with output.create(path) as out:
                safetensors_writer.write_file(out, group)
        if groups[1:]:
            with output.create(stem + SAFETENSORS_INDEX) as out:
                safetensors_writer.write_index(out, dict(zip(paths, groups)))

    def _write_v1(self, output: Output, shares: list[_Share]) -> None:
        paths = names.shard_paths(self._path, len(shares)) if shares[1:] else [self._path]
        for path, share in zip(paths, shares):
            with output.create(path) as out:
                v1.write_shard(out, share)

    def _write_v2(self, output: Output, shares: list[_Share]) -> None:
        placed = []
        for shard, path in enumerate(names.data_paths(self._path, len(shares))):
            with output.create(path) as out:
                placed += v2.write_data(out, shard, shares[shard])
        with output.create(self._path + ".index") as out:
            v2.write_index(out, len(shares), placed)

    def _existing(self) -> list[str]:
        """List the files of any checkpoint at the path, as one left over could hide the new one.

        A single file goes before an index, or it would show again when the index goes.
        """
        path = self._path
        if self._format == "safetensors":
            stem, patterns = path.removesuffix(SAFETENSORS), [NUMBERED]
            first = [path, stem + SAFETENSORS_INDEX]
        else:
            stem, patterns = path, [DATA, SHARD]
            first = [path] * (self._format == "tf-v1" or is_table(File(path))) + [path + ".index"]
        folder, name = os.path.split(stem)
        others = [
            os.path.join(folder, other)
            for other in LOCAL.names_in(folder)
            if any((match := p.fullmatch(other)) and match[1] == name for p in patterns)
        ]
        # Data sets are sharded under the same names as V1 is.
        ours = set(names.shard_paths(path, self._shards) if self._format == "tf-v1" else ())
        return list(filter(os.path.lexists, first)) + [
            p for p in others if not SHARD.fullmatch(p) or p in ours or is_table(File(p))
        ]


def _share_out(
    sources: Sequence[Source], partitions: Mapping[str, Sequence[int]], shards: int
) -> list[_Share]:
    """Cut the tensors, and give each part to the shard that has the fewest bytes so far."""
    known = {source.name for source in sources}
    for name in partitions:
        if name not in known:
            raise ValueError(f"partitions names {name!r}, which is not saved{suggest(name, known)}")
    shares: list[_Share] = [[] for _ in range(shards)]
    loads = [(0, shard) for shard in range(shards)]
    for source in sources:
        boxes = [geometry.whole(source.shape)]
        if source.name in partitions:
            boxes = list(geometry.grid(source.shape, _parts(source, partitions[source.name])))
        for box in boxes:
            load, shard = loads[0]
            shares[shard].append((source, box))
            size = geometry.volume(box) * source.dtype.numpy.itemsize
            heapq.heapreplace(loads, (load + size, shard))
    return shares


def _parts(source: Source, counts: Sequence[int]) -> Shape:
    shape = list(source.shape)
    if not isinstance(counts, Sized) or len(counts) != len(shape):
        raise ValueError(
            f"tensor {source.name!r}: shape {shape} cannot be cut into {counts} parts; partitions "
            "takes a count for each of its axes"
        )
    parts = tuple(map(operator.index, counts))
    if not all(1 <= count <= max(size, 1) for count, size in zip(parts, shape)):
        raise ValueError(f"tensor {source.name!r}: shape {shape} cannot be cut into {parts} parts")
    return parts
