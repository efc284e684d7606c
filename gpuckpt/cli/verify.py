"""Check a checkpoint's structure and checksums, and list all damage."""

import argparse

from .. import checkpoint
from ..errors import CheckpointError, NotFoundError, printable
from ..text import counted
from .terminal import FOUND, OK, add_path, note_inferred, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        with checkpoint.open(arguments.path) as ckpt, progress_bar("verify") as progress:
            ckpt.verify(progress=progress)
    except NotFoundError:
        raise
    except CheckpointError as error:
        print(*error.problems, sep="\n")
        print(f"DAMAGED: {counted(len(error.problems), 'problem')}")
        return FOUND
    checked = "structure and checksums"
    if not ckpt.has_checksums:
        checked = "structure only, as it was saved without checksums"
    print(f"OK: {counted(len(ckpt), 'tensor')} in {printable(ckpt.path)}; checked {checked}")
    note_inferred(ckpt, ckpt)
    return OK
