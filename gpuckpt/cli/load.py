"""Restore a checkpoint into memory, and report the device and the speed."""

import argparse
import time

from .. import devices
from ..api import checkpoint
from ..core.dtypes import Array
from ..core.errors import printable
from ..core.text import counted, size_text
from .terminal import OK, add_casting, add_path, note_inferred, note_mixing, opened, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)
    parser.add_argument("names", nargs="*", help="the tensors to load (default: all)")
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add_casting(parser)
    parser.add_argument("--no-verify", action="store_true", help="skip the checksums")


def run(arguments: argparse.Namespace) -> int:
    device = devices.choose(arguments.device).name  # starts CUDA before the clock does
    with progress_bar("load") as progress:
        start = time.perf_counter()
        with opened(arguments) as ckpt:
            names, verify = arguments.names or None, not arguments.no_verify
            catalog = checkpoint.catalog_of(ckpt)
            tensors = ckpt.load(
                names,
                device,
                arguments.dtype,
                verify,
                allow_overflow=arguments.allow_overflow,
                progress=progress,
            )
        seconds = time.perf_counter() - start
    size = sum(map(_size, tensors.values()))
    checked = "absent" if not ckpt.has_checksums else "verified" if verify else "skipped"
    print(
        f"Loaded {counted(len(tensors), 'tensor')}, {size_text(size)}, to {device} in "
        f"{seconds:.3f} s ({size / seconds / 1e9:.2f} GB/s); "
        f"checksums {checked}; from {printable(ckpt.path)}"
    )
    if checked == "verified":
        note_mixing(catalog)
    note_inferred(catalog, tensors)
    return OK


def _size(array: Array) -> int:
    return sum(map(len, array.reshape(-1))) if array.dtype.hasobject else int(array.nbytes)
