"""The GPU benchmark's checkpoints, written on first use and shared among steps and processes.

Every tensor is a window on one run of random values, and starts at a place of its own. So any
process can tell in a moment what 8 GB must hold, without trusting a reader.
"""

import contextlib
import functools
import math
import os
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import gpuckpt

from . import page_cache
from .workloads import Workload, decoder, experts

_DENSE = Workload(decoder(18), dtype="bfloat16")
_EXPERTS = Workload(experts(40, 250), dtype="bfloat16")
_FILES = 4
CHECKPOINTS = {
    "whole": ("V2, transformer", _DENSE),
    "columns": ("V2, transformer in 8 column slices", _DENSE._replace(parts=(1, 8))),
    "experts": ("V2, 30,000 experts' tensors", _EXPERTS),
    "safetensors": ("safetensors, transformer", _DENSE._replace(format="safetensors")),
    "safetensors-experts": (
        "safetensors, 30,000 experts' tensors",
        _EXPERTS._replace(format="safetensors"),
    ),
    "dcp": ("DCP, transformer", _DENSE._replace(format="dcp")),
}


@functools.lru_cache(1)
def _noise(count: int) -> Any:
    bits = np.random.default_rng(0).integers(0, 1 << 16, count, np.uint16)
    bits &= 0xBFFF  # every magnitude is then below 2, so that no cast overflows
    return bits.view(ml_dtypes.bfloat16)


class Input(NamedTuple):
    """One of `CHECKPOINTS`. Its fields are plain, so that it can be sent to another process."""

    key: str
    root: str
    tiny: bool

    @property
    def title(self) -> str:
        return CHECKPOINTS[self.key][0]

    @property
    def workload(self) -> Workload:
        return CHECKPOINTS[self.key][1].sized(self.tiny)

    @property
    def folder(self) -> Path:
        return Path(self.root, f"{'tiny' if self.tiny else 'full'}-{self.key}")

    def files(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    def noise(self) -> Any:
        shapes = self.workload.shapes
        return _noise(max(map(math.prod, shapes.values())) + len(shapes))

    def windows(self, noise: Any) -> dict[str, Any]:
        """Cut the tensors out of `noise()`, or of its copy in another type or on a device."""
        return {
            name: noise[start : start + math.prod(shape)].reshape(shape)
            for start, (name, shape) in enumerate(self.workload.shapes.items())
        }

    def prepare(self) -> None:
        """Write the checkpoint unless it is there, and leave it in the page cache."""
        if not self.folder.exists():
            # A step that was stopped while writing must not leave what looks like a checkpoint.
            draft = Path(self.root, "unfinished-checkpoint")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            self._make_room()
            self._write(draft)
            draft.rename(self.folder)
        os.sync()  # write-back must not run beside the timed loads
        page_cache.warm(self.files())

    def _make_room(self) -> None:
        """On a small disk, give up other checkpoints, which can be written again."""
        for key in CHECKPOINTS:
            if shutil.disk_usage(self.root).free < 1.1 * self.workload.nbytes:
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(self._replace(key=key).folder)

    def _write(self, folder: Path) -> None:
        workload, tensors = self.workload, self.windows(self.noise())
        if workload.format == "dcp":
            _save_with_dcp(folder, tensors)
        elif workload.format == "safetensors":
            gpuckpt.save(folder / "model.safetensors", tensors, shards=_FILES)
        else:
            matrices = [name for name, array in tensors.items() if array.ndim == 2]
            cuts = dict.fromkeys(matrices, workload.parts) if workload.parts != (1, 1) else None
            gpuckpt.save(folder / "model", tensors, partitions=cuts, shards=_FILES)


def as_torch(array: Any) -> Any:
    import torch

    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def _save_with_dcp(folder: Path, tensors: dict[str, Any]) -> None:
    import torch.distributed.checkpoint as dcp

    state = {name: as_torch(array) for name, array in tensors.items()}
    writer = dcp.FileSystemWriter(folder, thread_count=_FILES)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=writer, no_dist=True)
