"""Loads of `torch.save` files, and of DeepSpeed's ZeRO 3."""

import contextlib
import io
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gpuckpt

from . import measure, peers
from .measure import Contest
from .workloads import Shapes, Workload, many_small, transformer

_RANKS = 2


def contests(folder: Path, tiny: bool) -> Iterator[Contest]:
    import torch

    def mapped(path: Path) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in torch.load(path, mmap=True).items()}

    for title, shapes, target in [
        ("torch.save", transformer(19), 1.5),
        ("torch.save, 20,000 small tensors", many_small(20_000), 3),
    ]:
        workload, path = Workload(shapes).sized(tiny), folder / "saved" / "model.pt"
        path.parent.mkdir(exist_ok=True)
        torch.save({name: torch.rand(shape) for name, shape in workload.shapes.items()}, path)
        yield Contest(
            f"load: {title}, {workload.nbytes / 1e9:.2f} GB",
            partial(gpuckpt.load, path, device="cpu"),
            {"mmap and clone": partial(mapped, path), "torch.load": partial(torch.load, path)},
            workload.nbytes,
            target,
            partial(peers.read_floor, path),
        )
    path.unlink()
    if find_spec("deepspeed"):
        yield from _zero(folder / "zero", Workload(transformer(5)).sized(tiny))
    else:
        print("DeepSpeed is not installed, so its rows are left out.", file=sys.stderr)


def _zero(folder: Path, workload: Workload) -> Iterator[Contest]:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    from tests.ranks import on_ranks

    on_ranks(_RANKS, _save_zero, folder, workload.shapes)

    def merged() -> object:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return get_fp32_state_dict_from_zero_checkpoint(str(folder))

    ours, title = partial(gpuckpt.load, folder, device="cpu"), f"ZeRO 3, {_RANKS} ranks"
    size = workload.nbytes
    yield Contest(f"load: {title}, {size / 1e9:.2f} GB", ours, {"zero_to_fp32": merged}, size)
    # A contest's row has only our own memory, and here the target is a share of the peer's.
    own, peer = measure.compare({"gpuckpt": ours, "peer": merged}, size, 1).values()
    ratio = peer.peak_bytes / max(1, own.peak_bytes)
    measure.print_row(
        f"peak memory: {title}",
        f"{own.peak_bytes >> 20} MiB",
        f"{peer.peak_bytes >> 20} MiB, zero_to_fp32",
        "",
        f"{ratio:.2f}x",
        "2x",
        measure.verdict(round(ratio, 1) >= 2),
        max(0, own.peak_bytes - size) >> 20,
    )


def _save_zero(folder: Path, shapes: Shapes) -> None:
    import torch

    from tests.heavy.zero_saves import Run, start

    model = torch.nn.ParameterDict({name: torch.rand(shape) for name, shape in shapes.items()})
    start(model, model.parameters(), Run(3)).save_checkpoint(folder)
