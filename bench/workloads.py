"""The checkpoints that the benchmarks load, as their real writers make them."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuckpt.core import geometry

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


def decoder(layers: int, width: int = 4096, vocabulary: int = 32000) -> Shapes:
    """Return the shapes of a Llama-like model: 218 million values a layer at the default width."""
    shapes: Shapes = {"embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    keys, inner = width // 4, width * 7 // 2
    block = {
        "input_norm": (width,),
        "q_proj": (width, width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, width),
        "mlp_norm": (width,),
        "gate_proj": (inner, width),
        "up_proj": (inner, width),
        "down_proj": (width, inner),
    }
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def experts(layers: int, count: int, width: int = 1088, inner: int = 128) -> Shapes:
    """Return the shapes of a mixture's experts, with three tensors for each."""
    expert = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    return {
        f"layers.{layer}.experts.{number}.{name}": shape
        for layer in range(layers)
        for number in range(count)
        for name, shape in expert.items()
    }


def many_small(count: int) -> Shapes:
    return {f"block_{i // 10}/unit_{i % 10}/kernel": (16, 8 + i % 57) for i in range(count)}


class Workload(NamedTuple):
    shapes: Shapes
    format: str = "tf"
    parts: tuple[int, int] = (1, 1)  # for each matrix
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * np.dtype(self.dtype).itemsize

    def sized(self, tiny: bool) -> "Workload":
        """Return this workload, or a miniature of it that only shows that a benchmark runs."""
        if not tiny:
            return self
        few = list(self.shapes.items())[:5]
        return self._replace(
            shapes={name: tuple(min(n, 32) for n in shape) for name, shape in few},
            parts=(min(self.parts[0], 32), min(self.parts[1], 32)),
        )

    def tensors(self) -> dict[str, Any]:
        random, kind = np.random.default_rng(0), np.dtype(self.dtype).kind

        def values(shape: tuple[int, ...]) -> Any:
            if kind == "O":
                words = [b"token_%d" % n for n in random.integers(1 << 30, size=shape).flat]
                return np.array(words, object).reshape(shape)
            if kind == "i":  # as token ids are, so that varints have mixed lengths
                return random.integers(
                    min(50_000, np.iinfo(self.dtype).max), None, shape, self.dtype
                )
            array = random.random(shape, np.float32)
            array -= 0.5
            return array.astype(self.dtype, copy=False)

        return {name: values(shape) for name, shape in self.shapes.items()}

    def write(self, folder: Path) -> Path:
        """Write it into a new folder, and return the path that its usual reader takes."""
        folder.mkdir()
        path = folder / "model"
        if self.format == "safetensors":
            import safetensors.numpy

            safetensors.numpy.save_file(self.tensors(), path := path.with_suffix(".safetensors"))
        elif self.format.startswith("dcp"):
            from tests.ranks import on_ranks

            on_ranks(4, _save_on_each_rank, self, path := folder)
        else:
            save_with_tensorflow(path, self.tensors(), self.format, self.parts)
        os.sync()  # write-back must not run beside the timed loads
        return path


EXPERTS = Workload(experts(24, 125, 256, 120), "safetensors")  # 9,000 tensors of 120 KiB


def save_with_tensorflow(
    path: Path, tensors: dict[str, Any], format: str, parts: tuple[int, int] = (1, 1)
) -> Path:
    import tensorflow as tf

    names, specs, data = [], [], []
    for name, array in tensors.items():
        cut = parts != (1, 1) and len(array.shape) == 2
        for box in geometry.grid(array.shape, parts) if cut else [()]:
            extents = ":".join(f"{start},{stop - start}" for start, stop in box)
            names.append(name)
            specs.append(" ".join([*map(str, array.shape), extents]) if cut else "")
            data.append(tf.convert_to_tensor(array[geometry.as_slices(box)] if cut else array))
    if format == "tf":
        tf.raw_ops.SaveV2(
            prefix=str(path), tensor_names=names, shape_and_slices=specs, tensors=data
        )
    else:
        tf.raw_ops.SaveSlices(
            filename=str(path), tensor_names=names, shapes_and_slices=specs, data=data
        )
    return path


def sharded(tensors: dict[str, Any], axis: int) -> dict[str, Any]:
    """Return each array as a DTensor that all ranks share along its first or last axis."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return {
        name: distribute_tensor(
            torch.from_numpy(array), mesh, [Shard(axis % array.ndim)], src_data_rank=None
        )
        for name, array in tensors.items()
    }


def _save_on_each_rank(workload: Workload, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(folder)
    if workload.format == "dcp-safetensors":
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(sharded(workload.tensors(), 0), storage_writer=writer)
