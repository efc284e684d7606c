"""The checkpoints that the benchmarks load."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuckpt import geometry
from gpuckpt.backends.base import CORES

Shapes = dict[str, tuple[int, ...]]


def transformer(layers: int, width: int = 1024, vocabulary: int = 30522) -> Shapes:
    """Return the shapes of a BERT-like model: 50 MB a layer at the default width."""
    shapes: Shapes = {"embeddings": (vocabulary, width)}
    dense = {"q": (1, 1), "k": (1, 1), "v": (1, 1), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in dense.items():
            shapes[f"layer_{layer}/{name}/kernel"] = (rows * width, columns * width)
            shapes[f"layer_{layer}/{name}/bias"] = (columns * width,)
    return shapes


class Workload(NamedTuple):
    title: str
    format: str
    shapes: Shapes
    target: float  # times the speed of the peer
    parts: tuple[int, int] = (1, 1)  # for each matrix
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return int(sum(map(np.prod, self.shapes.values()))) * np.dtype(self.dtype).itemsize

    @property
    def partitions(self) -> dict[str, tuple[int, int]]:
        return {name: self.parts for name, shape in self.shapes.items() if len(shape) == 2}

    def tensors(self) -> dict[str, Any]:
        random = np.random.default_rng(0)
        return {
            name: (random.random(shape, np.float32) - 0.5).astype(self.dtype, copy=False)
            for name, shape in self.shapes.items()
        }


_SMALL = {f"block_{i // 10}/unit_{i % 10}/kernel": (16, 8 + i % 57) for i in range(40_000)}
WORKLOADS = {
    "v2": Workload("V2, whole tensors", "tf", transformer(19), 2),
    "v2-rows": Workload(
        "V2, one table in 24 row slices", "tf", {"t": (1_000_000, 256)}, 5, (24, 1)
    ),
    "v2-columns": Workload("V2, 8 column slices a tensor", "tf", transformer(19), 2, (1, 8)),
    "v2-small": Workload("V2, 40,000 small tensors", "tf", _SMALL, 4),
    "v1": Workload("V1, whole tensors", "tf-v1", transformer(10), 6),
    "v1-columns": Workload("V1, 4 column slices a tensor", "tf-v1", transformer(10), 5, (1, 4)),
    "v1-half": Workload("V1, float16 (varints)", "tf-v1", transformer(4), 3, dtype="float16"),
}


def write_with_tensorflow(path: str, workload: Workload) -> None:
    import tensorflow as tf

    names, specs, parts = [], [], []
    partitions = workload.partitions if workload.parts != (1, 1) else {}
    for name, array in workload.tensors().items():
        cut = partitions.get(name)
        for box in geometry.grid(array.shape, cut) if cut else [geometry.whole(array.shape)]:
            extents = ":".join(f"{start},{stop - start}" for start, stop in box)
            names.append(name)
            specs.append(" ".join([*map(str, array.shape), extents]) if cut else "")
            parts.append(tf.constant(array[geometry.as_slices(box)]))
    if workload.format == "tf":
        tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=specs, tensors=parts)
    else:
        tf.raw_ops.SaveSlices(
            filename=path, tensor_names=names, shapes_and_slices=specs, data=parts
        )
    os.sync()  # write-back must not run beside the timed loads


def read_floor(folder: Path) -> list[Any]:
    """Read a folder's files into fresh numpy memory on every core, and do nothing else."""
    step = 8 << 20
    files = {path: np.empty(path.stat().st_size, np.uint8) for path in folder.iterdir()}

    def runs() -> Iterator[tuple[Path, int]]:
        return ((path, at) for path, data in files.items() for at in range(0, data.size, step))

    def read(run: tuple[Path, int]) -> None:
        path, at = run
        with open(path, "rb", buffering=0) as file:
            os.preadv(file.fileno(), [files[path][at : at + step]], at)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(read, runs()))
    return list(files.values())
