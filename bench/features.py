"""Each feature through each interface, beside what a user would write without gpuckpt."""

import contextlib
import io
import shutil
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import gpuckpt
from gpuckpt import Rule
from gpuckpt.cli import main

from . import peers, porting
from .measure import Contest
from .peers import get_tensors
from .workloads import Workload, many_small, save_with_tensorflow, transformer

# Nothing was tuned to the first two.
INPUTS = {
    "small": Workload(transformer(3, 93, 2503)),
    "large": Workload(transformer(14, 1111, 50_257)),
    "many": Workload(many_small(40_000)),
}
_TRANSPOSE = Rule(".*/kernel", permute=(1, 0))


def contests(key: str, folder: Path, tiny: bool) -> Iterator[Contest]:
    workload = INPUTS[key].sized(tiny)
    path = workload.write(folder / "in")
    for family in (_listing, _reading, _loading, _restoring, porting.contests, _writing, _checking):
        for contest in family(path, workload):
            if (
                key == "large"
                and "transpose and cast" in contest.title
                and "torch" in contest.title
            ):
                contest = contest._replace(target=2)
            if key == "many" and contest.title == "restore":
                contest = contest._replace(target=1.5)
            yield contest._replace(title=f"{contest.title}: {key}")


def _listing(path: Path, workload: Workload) -> Iterator[Contest]:
    import tensorflow as tf

    def listed():
        with gpuckpt.open(path) as ckpt:
            return [(name, list(info.shape)) for name, info in ckpt.items()]

    peer = {"list_variables": partial(tf.train.list_variables, str(path))}
    yield Contest("open and list", listed, peer, 0)
    yield Contest("list, gpuckpt.tf", partial(gpuckpt.tf.list_variables, path), peer, 0)


def _reading(path: Path, workload: Workload) -> Iterator[Contest]:
    import tensorflow as tf

    name, (rows, columns) = next(iter(workload.shapes.items()))
    size = 4 * rows * columns

    def read(region=None):
        with gpuckpt.open(path) as ckpt:
            return {name: ckpt.read(name, region, device="cpu")}

    restore = partial(peers.restore_v2, path, [name], "float32")
    one = {
        "load_variable": lambda: {name: tf.train.load_variable(str(path), name)},
        "RestoreV2": restore,
    }
    yield Contest("read one", read, one, size)
    yield Contest(
        "read one, gpuckpt.tf", lambda: {name: gpuckpt.tf.load_variable(path, name)}, one, size
    )
    for kind, text in [("rows", f"3,{rows // 4}:-"), ("columns", f"-:3,{columns // 4}")]:
        peer = {"RestoreV2": partial(restore, f"{rows} {columns} {text}")}
        yield Contest(f"read a quarter of the {kind}", partial(read, text), peer, size // 4)


def _loading(path: Path, workload: Workload) -> Iterator[Contest]:
    import jax
    import torch

    def contest(title, ours, then, share=1):
        peer = {"get_tensor loop": lambda: jax.block_until_ready(get_tensors(path, then))}
        floor = partial(peers.read_floor, path) if share == 1 else None
        return Contest(
            title, lambda: jax.block_until_ready(ours()), peer, workload.nbytes // share, 1, floor
        )

    half = ml_dtypes.bfloat16
    interfaces = {
        "": (gpuckpt.load, lambda a: a, lambda a: a.astype(half)),
        ", torch": (gpuckpt.torch.load, torch.from_numpy, lambda a: torch.from_numpy(a).bfloat16()),
        ", JAX": (gpuckpt.jax.load, jax.device_put, lambda a: jax.device_put(a.astype(half))),
    }
    for label, (load, native, cast) in interfaces.items():
        ours = partial(load, path, device="cpu")
        yield contest(f"load{label}", ours, lambda _, array, f=native: f(array))
        ours = partial(ours, dtype="bfloat16")
        yield contest(f"load as bfloat16{label}", ours, lambda _, array, f=cast: f(array), 2)
    ours = partial(gpuckpt.load, path, device="cpu", dtype="float16")
    yield contest("load as float16", ours, lambda _, array: array.astype("f2"), 2)


def _restoring(path: Path, workload: Workload) -> Iterator[Contest]:
    import jax
    import torch

    def in_place(title, restore, make, put, rules):
        ours, theirs = make(), make()

        def run():
            restore(ours, path, rules)
            return ours

        peer = partial(get_tensors, path, lambda name, array: put(theirs[name], turn(name, array)))
        return Contest(title, run, {"get_tensor loop": peer}, 0)

    def put(out, array):
        out[...] = array
        return out

    for label, rules, dtype in [
        ("", [], "float32"),
        (", transpose and cast", [_TRANSPOSE], "bfloat16"),
    ]:

        def turn(name, array, rules=rules):
            return array.T if rules and name.endswith("kernel") else array

        shapes = {n: turn(n, np.broadcast_to(0, s)).shape for n, s in workload.shapes.items()}

        def arrays(shapes=shapes, dtype=dtype):
            return {name: np.ones(shape, dtype) for name, shape in shapes.items()}

        def tensors(shapes=shapes, dtype=dtype):
            return {n: torch.ones(s, dtype=getattr(torch, dtype)) for n, s in shapes.items()}

        def copy(out, array):
            return out.copy_(torch.from_numpy(array))

        def to_jax(name, array, dtype=dtype):
            return jax.device_put(np.ascontiguousarray(turn(name, array), dtype))

        yield in_place(f"restore{label}", gpuckpt.restore, arrays, put, rules)
        yield in_place(f"restore{label}, torch", gpuckpt.torch.restore, tensors, copy, rules)
        tree = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
        yield Contest(
            f"restore{label}, JAX",
            lambda t=tree, r=rules: jax.block_until_ready(gpuckpt.jax.restore(t, path, r)),
            {"get_tensor loop": lambda f=to_jax: jax.block_until_ready(get_tensors(path, f))},
            workload.nbytes // (2 if rules else 1),
        )


def _writing(path: Path, workload: Workload) -> Iterator[Contest]:
    import safetensors.numpy

    out, tensors = path.parents[1] / "out", workload.tensors()

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    def writes(name, function):
        return lambda: (function(out / name), out / name)[1]

    def plain(file):
        with open(file, "wb") as opened:
            opened.writelines(tensors.values())

    def contest(title, name, ours, label, peer):
        others, floor = {label: writes(name, peer)}, writes(name, plain)
        return Contest(
            title, writes(name, ours), others, workload.nbytes, 1, floor, clear, retains=False
        )

    for title, format, op in [("V2", "tf", "SaveV2"), ("V1", "tf-v1", "SaveSlices")]:
        ours = partial(gpuckpt.save, tensors=tensors, format=format)
        peer = partial(save_with_tensorflow, tensors=tensors, format=format)
        yield contest(f"save {title}", "m", ours, op, peer)
    ours, peer = (
        partial(gpuckpt.save, tensors=tensors),
        partial(safetensors.numpy.save_file, tensors),
    )
    yield contest("save safetensors", "m.safetensors", ours, "save_file", peer)
    yield contest(
        "convert V2 to safetensors",
        "m.safetensors",
        partial(gpuckpt.convert, path),
        "get_tensor and save_file",
        lambda file: safetensors.numpy.save_file(get_tensors(path), file),
    )
    shutil.rmtree(out, ignore_errors=True)


def _checking(path: Path, workload: Workload) -> Iterator[Contest]:
    import tensorflow as tf

    other = workload._replace(parts=(2, 1)).write(path.parents[1] / "other")

    def diff():
        with contextlib.redirect_stdout(io.StringIO()):
            return main(["diff", str(path), str(other)]) == 0

    def by_hand():
        reader = tf.train.load_checkpoint(str(other))
        return all(get_tensors(path, lambda n, a: np.array_equal(a, reader.get_tensor(n))).values())

    def verify():
        with gpuckpt.open(path) as ckpt:
            ckpt.verify()
            return len(ckpt)

    yield Contest("diff, CLI in process", diff, {"two readers": by_hand}, 0)
    peer = {"get_tensor loop": lambda: len(get_tensors(path, lambda name, array: None))}
    yield Contest("verify", verify, peer, 0)


def merging(folder: Path, tiny: bool) -> Iterator[Contest]:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    workload = Workload(transformer(18), "dcp").sized(tiny)
    path, ours, theirs = workload.write(folder / "in"), folder / "m.safetensors", folder / "m.pt"

    def peer():
        with warnings.catch_warnings(action="ignore"):
            dcp_to_torch_save(path, theirs)

    def clear():
        for file in (ours, theirs):
            file.unlink(missing_ok=True)

    convert = partial(gpuckpt.convert, path, ours)
    title, size = f"convert DCP to safetensors, {workload.nbytes / 1e9:.2f} GB", workload.nbytes
    yield Contest(title, convert, {"dcp_to_torch_save": peer}, size, 2, None, clear, False, False)
