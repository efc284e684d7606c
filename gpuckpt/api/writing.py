"""Shares tensors out over the files of a new checkpoint, and calls its format's writer."""

import heapq
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized

from ..catalog.sources import Source, reporting
from ..core import geometry
from ..core.errors import suggest
from ..core.geometry import Shape
from ..engine import Progress
from ..formats.names import MAX_SHARDS
from ..formats.safetensors.writer import SafetensorsWriter
from ..formats.tensorflow.writers import V1Writer, V2Writer
from ..formats.writer import FormatWriter, Share
from ..storage.output import Output
from .checkpoint import Path

_DEFAULT = V2Writer
WRITERS: dict[str, type[FormatWriter]] = {
    writer.format: writer for writer in (V2Writer, V1Writer, SafetensorsWriter)
}
# A path that ends so asks for a format that is not written, or misspells one that is.
_FOREIGN_SUFFIXES = (
    *(".pt", ".pth", ".pt2", ".pte", ".ptl", ".torch", ".bin", ".distcp", ".dcp", ".nemo"),
    *(".gguf", ".ggml", ".onnx", ".ort", ".engine", ".mlmodel", ".mlpackage", ".pdparams"),
    *(".h5", ".hdf5", ".keras", ".pb", ".pbtxt", ".tflite", ".msgpack", ".orbax", ".zarr"),
    *(".npz", ".npy", ".mat", ".pkl", ".pickle", ".joblib", ".json", ".tar", ".zip", ".gz"),
    *(".safetensors", ".safetensor", ".sft"),
)


class Writer:
    """A checkpoint that is about to be written. Making one checks the arguments."""

    def __init__(self, path: Path, format: str | None, shards: int, overwrite: bool) -> None:
        path = os.path.expanduser(os.fsdecode(path))
        if "://" in path:  # first, since later messages quote the path and a URL may hold secrets
            raise ValueError("checkpoints are written to local paths only")
        if not 1 <= operator.index(shards) <= MAX_SHARDS:
            raise ValueError(f"shards must be from 1 to {MAX_SHARDS}, not {shards}")
        self.files = _choose(path, format)(path, shards)
        self._output = Output(self.files.path, self.files.existing, overwrite)

    def __str__(self) -> str:
        return f"{self.files.path} ({self.files.format})"

    def protect(self, sources: Iterable[str]) -> None:
        """Make `write` raise if it would replace one of these files."""
        self._output.protect(sources)

    def write(
        self,
        sources: Sequence[Source],
        partitions: Mapping[str, Sequence[int]],
        metadata: Mapping[str, str],
        progress: Progress | None,
        dry_run: bool = False,
        expect: Callable[[list[str]], None] | None = None,
    ) -> None:
        """`expect` is told the order in which the sources will be fetched."""
        files = self.files
        for source in sources:
            if reason := files.refusal(source):
                raise ValueError(f"tensor {source.name!r}: {reason}")
        for key, value in metadata.items():
            if reason := files.metadata_refusal(key, value):
                raise ValueError(f"metadata {key!r}: {reason}")
        if partitions and not files.holds_partitions:
            raise ValueError(f"{files.format} holds whole tensors, so it takes no partitions")
        shares = _share_out(reporting(sources, progress), partitions, files.shards)
        if dry_run:
            self._output.replaced()
            return
        shares = list(map(files.ordered, shares))
        if expect:
            expect([source.name for share in shares for source, _ in share])
        with self._output as output:
            files.write(output, shares, metadata)


def _choose(path: str, format: str | None) -> type[FormatWriter]:
    named = next((w for w in WRITERS.values() if w.suffix and path.endswith(w.suffix)), None)
    if format is None:
        if not named and path.lower().endswith(_FOREIGN_SUFFIXES):
            raise ValueError(
                f"{path!r} is named for a format that gpuckpt does not write; end the name in "
                f"{SafetensorsWriter.suffix}, or, for a TensorFlow checkpoint with this prefix, "
                f"give format={_DEFAULT.format!r} or --format {_DEFAULT.format}"
            )
        return named or _DEFAULT
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(WRITERS)}, not {format!r}")
    if named and named.format != format:
        raise ValueError(f"{path!r} is a name for {named.format}, not for format {format!r}")
    return WRITERS[format]


def _share_out(
    sources: Sequence[Source], partitions: Mapping[str, Sequence[int]], shards: int
) -> list[Share]:
    """Cut the tensors, and give each part to the shard that has the fewest bytes so far."""
    known = {source.name for source in sources} if partitions else set()
    for name in partitions:
        if name not in known:
            raise ValueError(f"partitions names {name!r}, which is not saved{suggest(name, known)}")
    if shards == 1 and not partitions:
        return [[(source, geometry.whole(source.shape)) for source in sources]]
    shares: list[Share] = [[] for _ in range(shards)]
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
