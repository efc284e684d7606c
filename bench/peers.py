"""Other ways to end with every tensor in memory that the caller owns, and the read floor."""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuckpt.core.limits import CORES
from gpuckpt.core.pages import HUGE_PAGE, allocate

from .workloads import Shapes, Workload

Tensors = dict[str, Any]


def files_of(path: Path) -> list[Path]:
    return sorted((path if path.is_dir() else path.parent).iterdir())


def read_floor(path: Path, threads: int = CORES, flags: int = 0, step: int = 8 << 20) -> list[Any]:
    """Read a checkpoint's files into fresh memory, and do nothing else.

    The memory is aligned to huge pages as gpuckpt's is. That of `np.empty` takes twice as long.
    """
    sizes = {file: file.stat().st_size for file in files_of(path)}
    unit = HUGE_PAGE if flags & os.O_DIRECT else 1  # a direct read takes whole, aligned sectors
    whole = {file: size + -size % unit for file, size in sizes.items()}
    files = {file: allocate(size)[:size] for file, size in whole.items()}
    runs = [(file, at) for file, size in sizes.items() for at in range(0, size, step)]

    def read(run: tuple[Path, int]) -> None:
        file, at = run
        with open(os.open(file, flags), "rb", buffering=0) as opened:
            os.preadv(opened.fileno(), [files[file][at : at + step]], at)

    if len(runs) <= 2 or threads == 1:
        list(map(read, runs))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, runs))
    return list(files.values())


def get_tensors(path: Path, then: Callable[[str, Any], Any] = lambda name, array: array) -> Tensors:
    """The usual loop, in sorted order, in which TensorFlow's reader is fastest."""
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(path))
    return {n: then(n, reader.get_tensor(n)) for n in sorted(reader.get_variable_to_shape_map())}


def restore_v2(path: Path, names: Sequence[str], dtype: str, spec: str = "") -> Tensors:
    import tensorflow as tf

    specs, types = [spec] * len(names), [tf.as_dtype(np.dtype(dtype))] * len(names)
    op = partial(tf.raw_ops.RestoreV2, prefix=str(path), tensor_names=names)
    tensors = op(shape_and_slices=specs, dtypes=types)
    # A string tensor is of no use outside TensorFlow until it is an array of `bytes`.
    return {n: t.numpy() if t.dtype == tf.string else t for n, t in zip(names, tensors)}


def tensorflow(path: Path, workload: Workload) -> dict[str, Callable[[], Tensors]]:
    import tensorflow as tf

    names = sorted(workload.shapes)

    def known_names() -> Tensors:
        reader = tf.train.load_checkpoint(str(path))
        return {name: reader.get_tensor(name) for name in names}

    peers = {"RestoreV2": partial(restore_v2, path, names, workload.dtype)}
    if workload.format == "tf" or (workload.parts == (1, 1) and workload.dtype != "float16"):
        peers["load_checkpoint"] = known_names  # it cannot read the other V1 files
    return peers


def dcp_load(folder: Path, shapes: Shapes, device: str = "cpu", dtype: str = "float32") -> Tensors:
    import torch
    import torch.distributed.checkpoint as dcp

    empty = partial(torch.empty, dtype=getattr(torch, dtype), device=device)
    state = {name: empty(shape) for name, shape in shapes.items()}
    plain = (folder / ".metadata").exists()
    reader = dcp.FileSystemReader(folder) if plain else dcp.HuggingFaceStorageReader(str(folder))
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state
