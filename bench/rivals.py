"""The other loaders of safetensors files, each with its best documented settings.

All but safetensors itself bypass the page cache by default, which suits only a cold race. Where
the documentation leaves a choice, every way is listed, and the fastest counts. Each way ends with
torch tensors that the caller owns, and that stay valid once the loader is closed.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

Tensors = dict[str, Any]
Load = Callable[[list[str], str], Tensors]  # takes the files and a device


class Rival(NamedTuple):
    module: str
    warm: dict[str, Load]
    cold: dict[str, Load]
    target: float = 2  # gpuckpt's speed-up on a GPU


def _safetensors(backend: str, files: list[str], device: str) -> Tensors:
    from safetensors.torch import load_file

    tensors = {}
    for file in files:
        tensors |= load_file(file, device, backend=backend)
    if (backend, device) == ("mmap", "cpu"):  # these are still views of the file
        return {name: tensor.clone() for name, tensor in tensors.items()}
    return tensors


def _fastsafe_open(files: list[str], device: str) -> Tensors:
    from fastsafetensors import fastsafe_open

    # Since 0.5 the tensors keep their buffer alive, so they need no clone.
    with fastsafe_open(files, device=device, nogds=True) as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118


def _parallel_loader(files: list[str], device: str) -> Tensors:
    from fastsafetensors import ParallelLoader

    loader = ParallelLoader(None, files, device=device, nogds=True, use_tqdm_on_load=False)
    try:
        return dict(loader.iterate_weights())
    finally:
        loader.close()


def _runai(files: list[str], device: str) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files, device=device, owned=True)
        return dict(streamer.get_tensors())


def _instanttensor(files: list[str], device: str) -> Tensors:
    from instanttensor import safe_open

    # With `copy`, it clones each tensor out of its ring buffer.
    with safe_open(list(files), framework="pt", device=device, copy=True) as opened:
        return dict(opened.tensors())


def _setting(variable: str, value: str | None, load: Load) -> Load:
    """Return `load` with a variable set, or unset. The loaders read theirs at each load."""

    def with_setting(files: list[str], device: str) -> Tensors:
        with mock.patch.dict(os.environ):
            os.environ.pop(variable, None)
            if value is not None:
                os.environ[variable] = value
            return load(files, device)

    return with_setting


_fast = partial(_setting, "FASTSAFETENSORS_ODIRECT")
_strategy = partial(_setting, "RUNAI_STREAMER_FS_STRATEGY")
_backend = partial(_setting, "INSTANTTENSOR_BACKEND")
_PLAIN = {"mmap + copy": partial(_safetensors, "mmap"), "pread": partial(_safetensors, "pread")}

RIVALS = {
    "safetensors": Rival("safetensors", warm=_PLAIN, cold=_PLAIN),
    "fastsafetensors": Rival(
        "fastsafetensors",
        warm={
            "fastsafe_open, buffered": _fast("0", _fastsafe_open),
            "ParallelLoader, buffered": _fast("0", _parallel_loader),
        },
        cold={"fastsafe_open, direct": _fast(None, _fastsafe_open)},
    ),
    "Run:ai": Rival(
        "runai_model_streamer",
        warm={
            "threads, buffered": _strategy("sync_buffered", _runai),
            "io_uring, buffered": _strategy("io_uring_buffered,sync_buffered", _runai),
        },
        cold={"direct": _strategy(None, _runai)},
    ),
    # It loads only to a GPU. Its documentation prefers io_uring, but its best figure is mmap's.
    "InstantTensor": Rival(
        "instanttensor",
        warm={
            "buffered": _backend("BUFFERED", _instanttensor),
            "mmap": _backend("MMAP", _instanttensor),
        },
        cold={"direct": _backend(None, _instanttensor)},
        target=1,
    ),
}
