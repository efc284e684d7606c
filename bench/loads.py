"""Whole loads of each format, with the page cache warm and cold."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gpuckpt

from . import page_cache, peers
from .measure import Contenders, Contest
from .rivals import RIVALS, Load
from .workloads import EXPERTS, Workload, many_small, transformer

_LARGE, _V1 = Workload(transformer(19)), Workload(transformer(10), "tf-v1")

# title, workload, target
HEADLINES = {
    "v2": ("V2, whole tensors", _LARGE, 2),
    "v2-rows": ("V2, 24 row slices", Workload({"t": (1_000_000, 256)}, parts=(24, 1)), 5),
    "v2-columns": ("V2, 8 column slices", _LARGE._replace(parts=(1, 8)), 2),
    "v2-small": ("V2, 40,000 small tensors", Workload(many_small(40_000)), 1.5),
    "v1": ("V1, whole tensors", _V1, 6),
    "v1-columns": ("V1, 4 column slices", _V1._replace(parts=(1, 4)), 5),
    "v1-half": ("V1, float16", Workload(transformer(4), "tf-v1", dtype="float16"), 4),
    "safetensors": ("safetensors", _LARGE._replace(format="safetensors"), 1),
    "experts": ("safetensors, 9,000 experts' tensors", EXPERTS, 3),
    "dcp": ("DCP, 4 ranks", _LARGE._replace(format="dcp"), 2),
    "dcp-safetensors": ("DCP's safetensors", _LARGE._replace(format="dcp-safetensors"), 1),
}
_ODD = {f"t{i}": (1001 + 2 * i, 2003) for i in range(200)}
AWKWARD = {
    "v1-integers": ("V1, int32", Workload(transformer(2, 999), "tf-v1", dtype="int32"), 1),
    "one-column": (
        "V2, slices one column wide",
        Workload({"t": (400_009, 257)}, parts=(1, 257)),
        1,
    ),
    "odd-alignment": ("V2, int8, odd sizes, 3 x 7 slices", Workload(_ODD, "tf", (3, 7), "int8"), 1),
    "strings": ("V2, a million strings", Workload({"s": (1_000_000,)}, dtype="object"), 1),
    "v1-strings": ("V1, a million strings", Workload({"s": (1_000_000,)}, "tf-v1", dtype="O"), 1),
    "v1-small": ("V1, 2,000 small tensors", Workload(many_small(2000), "tf-v1"), 1),
    "safetensors-small": (
        "safetensors, 40,000 small",
        Workload(many_small(40_000), "safetensors"),
        1,
    ),
    "dcp-small": ("DCP, 2,000 small tensors", Workload(many_small(2000), "dcp"), 1),
    "huge": ("V2, one tensor", Workload({"t": (305_003, 4099)}), 1),
}
# The loop over `get_tensor`, with its own targets.
_LOOPS = {"v2": 1.5, "v1": 5, "v2-small": 5}


def _size(workload: Workload) -> str:
    size = workload.nbytes
    return "" if workload.dtype in ("O", "object") else f", {size / 1e9:.2f} GB"


def contests(key: str, folder: Path, tiny: bool) -> Iterator[Contest]:
    title, workload, target = (HEADLINES | AWKWARD)[key]
    workload = workload.sized(tiny)
    path = workload.write(folder / "in")
    if workload.format == "safetensors":
        others = _on_the_host(RIVALS["safetensors"].warm, path)
    elif workload.format.startswith("dcp"):
        others = {"dcp.load": partial(peers.dcp_load, path, workload.shapes)}
    else:
        others = peers.tensorflow(path, workload)
    ours, floor = partial(gpuckpt.load, path, device="cpu"), partial(peers.read_floor, path)
    load = Contest(f"load: {title}{_size(workload)}", ours, others, workload.nbytes, target, floor)
    yield load
    if key == "safetensors":
        yield from _beside_rivals(path, load)
    if key == "v2-small":
        only = {"RestoreV2": others["RestoreV2"]}
        yield load._replace(title=f"{load.title}, beside RestoreV2", peers=only, target=4)
    if key == "experts":
        yield from _using(path, workload, title)
    if key in _LOOPS:
        yield from _loops(path, load, title, _LOOPS[key])
    if key in ("v2", "v2-columns", "v1-columns", "safetensors", "experts", "dcp"):
        yield from _cold(path, load)


def _cold(path: Path, load: Contest) -> Iterator[Contest]:
    for way, flags in [("buffered", 0), ("direct", os.O_DIRECT)]:
        plain = {
            f"plain read, {threads} at once": partial(peers.read_floor, path, threads, flags)
            for threads in (1, 2, 8)
        }
        forget = partial(page_cache.forget, peers.files_of(path))
        title = f"cold {load.title}, beside {way} reads"
        yield Contest(title, load.ours, plain, load.nbytes, 0.9, before=forget, agree=False)


def _on_the_host(ways: dict[str, Load], path: Path) -> Contenders:
    return {way: partial(load, [str(path)], "cpu") for way, load in ways.items()}


def _using(path: Path, workload: Workload, title: str) -> Iterator[Contest]:
    """Fill a state dict, and rewrite the file, beside the same from a mapping of the file."""
    import torch
    from safetensors.torch import load_file, save_file

    ours, theirs = ({n: torch.ones(s) for n, s in workload.shapes.items()} for _ in range(2))

    def restore():
        gpuckpt.torch.restore(ours, path)
        return ours

    def copy():
        return {name: theirs[name].copy_(tensor) for name, tensor in load_file(path).items()}

    yield Contest(f"restore, torch: {title}", restore, {"mmap and copy_": copy}, 0)
    out = path.parents[1] / "out.safetensors"
    yield Contest(
        f"convert: {title}",
        lambda: (gpuckpt.convert(path, out), out)[1],
        {"mmap and save_file": lambda: (save_file(load_file(path), out), out)[1]},
        workload.nbytes,
        before=partial(out.unlink, missing_ok=True),
        retains=False,
    )


def _beside_rivals(path: Path, load: Contest) -> Iterator[Contest]:
    """Race warm against warm, and then cold against cold."""
    for name in ("Run:ai", "fastsafetensors"):
        rival, title = RIVALS[name], f"{load.title}, beside {name}"
        if not find_spec(rival.module):
            print(f"{name} is not installed, so its rows are left out.", file=sys.stderr)
            continue
        yield load._replace(
            title=title,
            peers=_on_the_host(rival.warm, path),
            target=2,
            before=partial(page_cache.warm, [path]),
        )
        # Which of direct and buffered reads is the faster from a cold cache depends on the disk.
        yield load._replace(
            title=f"cold {title}",
            peers=_on_the_host(rival.cold | rival.warm, path),
            target=1,
            floor=None,  # a buffered read is no floor for a direct one
            before=partial(page_cache.forget, [path]),
        )


def _loops(path: Path, load: Contest, title: str, target: float) -> Iterator[Contest]:
    import tensorflow as tf

    def loop(module, order):
        reader = module.load_checkpoint(str(path))
        return {name: reader.get_tensor(name) for name in order(reader.get_variable_to_shape_map())}

    orders = {"": list, ", sorted": sorted} if "small" in title else {"": list}
    for label, order in orders.items():
        yield load._replace(
            title=f"get_tensor loop{label}: {title}",
            ours=partial(loop, gpuckpt.tf, order),
            peers={"load_checkpoint": partial(loop, tf.train, order)},
            target=1 if order is sorted else target,  # TensorFlow is slow only out of order
        )
