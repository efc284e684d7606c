"""Writes a set of files so that they appear together, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self

from .errors import CheckpointError


class Output:
    """New files for one folder, kept in a hidden folder there until all are complete.

    They are put in place in the order of their creation, so the one that makes a checkpoint
    openable must be created last. `existing()` lists the files that they replace, with that one
    first: no moment then mixes two saves.
    """

    def __init__(self, path: str, existing: Callable[[], list[str]], overwrite: bool) -> None:
        self._path, self._existing, self._overwrite = path, existing, overwrite
        self._created: list[str] = []

    def __enter__(self) -> Self:
        folder = os.path.dirname(self._path) or "."
        with self._reporting():
            os.makedirs(folder, exist_ok=True)
            self._replacing = bool(self.replaced())
            self._work = tempfile.mkdtemp(prefix=".gpuckpt-", dir=folder)
        return self

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            with self._reporting():
                self._commit()
        else:
            shutil.rmtree(self._work, ignore_errors=True)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        with self._reporting(), open(self._aside("new", path), "wb", buffering=1 << 18) as out:
            self._created.append(path)
            yield out
            if self._replacing:  # a power cut must not trade old files for unwritten ones
                out.flush()
                os.fsync(out.fileno())

    def _aside(self, kind: str, path: str) -> str:
        os.makedirs(os.path.join(self._work, kind), exist_ok=True)
        return os.path.join(self._work, kind, os.path.basename(path))

    def replaced(self) -> list[str]:
        """Return the files that would be replaced, or raise if that is not allowed."""
        old = self._existing()
        for path in filter(os.path.isdir, old):
            raise CheckpointError("a folder is in the way", path)
        if old and not self._overwrite:
            cause = "it already exists; to replace it, give overwrite=True or --overwrite"
            raise CheckpointError(cause, old[0])
        return old

    def _commit(self) -> None:
        moves: list[tuple[str, str]] = []
        started = 0
        try:
            moves += [(path, self._aside("old", path)) for path in self.replaced()]
            moves += [(self._aside("new", path), path) for path in self._created]
            for move in moves:
                started += 1
                os.rename(*move)
        except BaseException:
            for source, target in reversed(moves[:started]):
                if not os.path.lexists(source):
                    os.rename(target, source)
            # If undoing fails, the hidden folder stays, since it holds the old files.
            shutil.rmtree(self._work, ignore_errors=True)
            raise
        shutil.rmtree(self._work, ignore_errors=True)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot write it: {error.strerror}", self._path) from error
