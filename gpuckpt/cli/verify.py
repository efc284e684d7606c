"""Check a checkpoint's structure and checksums, and list all damage."""

import argparse

from ..api import checkpoint
from ..catalog import Catalog
from ..core.errors import CheckpointError, NotFoundError, UnsupportedError, once_each, printable
from ..core.text import counted
from ..storage import hub_cache
from .terminal import FOUND, OK, add_path, note_inferred, note_mixing, opened, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        with opened(arguments) as ckpt, progress_bar("verify") as progress:
            catalog = checkpoint.catalog_of(ckpt)
            ckpt.verify(progress=progress)
    except NotFoundError:
        raise
    except CheckpointError as error:
        problems = once_each(error.problems)
        damage = [problem for problem in problems if not isinstance(problem, UnsupportedError)]
        if not damage:
            raise CheckpointError.of(problems, arguments.path) from None
        print(*problems, sep="\n")
        print(f"DAMAGED: {counted(len(damage), 'problem')}")
        return FOUND
    print(
        f"OK: {counted(len(ckpt), 'tensor')} in {printable(ckpt.path)}; checked {_checked(catalog)}"
    )
    note_mixing(catalog)
    note_inferred(catalog, ckpt)
    return OK


def _checked(catalog: Catalog) -> str:
    files = catalog.files
    hashed = sum(hub_cache.promised_digest(file) is not None for file in files)
    if not hashed:
        if catalog.has_checksums:
            return "structure and checksums"
        return "structure only, as it was saved without checksums"
    digests = f"the Hugging Face cache's SHA-256 of {hashed:,} of {counted(len(files), 'file')}"
    if catalog.has_checksums:
        return f"structure, checksums and {digests}"
    rest = "; the values in the others have no checksums" if hashed < len(files) else ""
    return f"structure and {digests}{rest}"
