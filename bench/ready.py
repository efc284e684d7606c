"""gpuckpt inside other code's loops: as the reader of `dcp.load`, and as a stream of tensors."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import gpuckpt

from . import peers
from .measure import Contest
from .workloads import EXPERTS, Shapes, Workload, transformer

_DENSE = Workload(transformer(19), "safetensors")
READER_TARGET, ITERATE_TARGET = 2, round(1 / 1.2, 3)


def contests(folder: Path, tiny: bool) -> Iterator[Contest]:
    workload = _DENSE._replace(format="dcp").sized(tiny)
    path = workload.write(folder / "dcp")
    yield Contest(
        f"dcp.load with Reader: DCP, 4 ranks, {workload.nbytes / 1e9:.2f} GB",
        partial(with_reader, path, workload.shapes),
        {"dcp.load": partial(peers.dcp_load, path, workload.shapes)},
        workload.nbytes,
        READER_TARGET,
        partial(peers.read_floor, path),
    )
    for title, workload in {"transformer": _DENSE, "experts": EXPERTS}.items():
        workload = workload.sized(tiny)
        path = workload.write(folder / title)
        yield Contest(
            f"iterate: safetensors, {title}, {workload.nbytes / 1e9:.2f} GB",
            partial(iterated, gpuckpt, path, "cpu"),
            {"gpuckpt.load": partial(gpuckpt.load, path, device="cpu")},
            workload.nbytes,
            ITERATE_TARGET,
        )


def with_reader(
    folder: Path, shapes: Shapes, device: str = "cpu", dtype: str = "float32"
) -> peers.Tensors:
    import torch
    import torch.distributed.checkpoint as dcp

    empty = partial(torch.empty, dtype=getattr(torch, dtype), device=device)
    state = {name: empty(shape) for name, shape in shapes.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, storage_reader=gpuckpt.torch.Reader(folder), no_dist=True)
    return state


def iterated(module: ModuleType, path: Path, device: str) -> peers.Tensors:
    """Keep every tensor, so that the result is the same as that of `load`."""
    return dict(module.iterate(path, device=device))
