"""Writes a set of files so that they appear together, or not at all."""

import contextlib
import ctypes
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Self

from ..core.errors import CheckpointError
from . import exchanging
from .locking import hidden_prefix, locked


def reserve(out: BinaryIO, size: int) -> None:
    """Ask for a new file's space at once, which makes writing it a quarter faster on ext4."""
    # `os.posix_fallocate` would write every block on a file system that lacks the call.
    if fallocate := getattr(ctypes.CDLL(None), "fallocate", None):
        fallocate(out.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))


class Output:
    """New files for one folder, kept in a hidden folder there until all are complete.

    They are put in place in the order of their creation, so the one that makes a checkpoint
    openable must be created last. `existing()` lists the files that they replace, with that one
    first: no moment then mixes two saves. Writers to one path take turns to look and to move.
    """

    def __init__(self, path: str, existing: Callable[[], list[str]], overwrite: bool) -> None:
        self._path, self._existing, self._overwrite = path, existing, overwrite
        self._created: list[str] = []
        self._protected: set[str] = set()

    def __enter__(self) -> Self:
        folder, prefix = os.path.split(hidden_prefix(self._path))
        with self._reporting():
            os.makedirs(folder or ".", exist_ok=True)
            with self._turn():
                self.replaced()
            # Spelled like the destination: an absolute path would resolve ".." before links.
            made = tempfile.mkdtemp(prefix=prefix, dir=folder or ".")
            self._work = os.path.join(folder, os.path.basename(made))
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is None:
                with self._reporting(), self._turn():
                    self._commit()
        finally:
            if not exchanging.is_unfinished(self._work):
                shutil.rmtree(self._work, ignore_errors=True)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with locked(self._path) as is_alone:
            if is_alone:
                for work in glob.glob(glob.escape(hidden_prefix(self._path)) + "*"):
                    if exchanging.is_unfinished(work):
                        exchanging.recover(work, self._existing())
            yield

    def protect(self, paths: Iterable[str]) -> None:
        """Never replace these files, whatever `overwrite` says."""
        self._protected.update(map(os.path.realpath, paths))

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        new = exchanging.new_file(self._work, path)
        with self._reporting():
            os.makedirs(os.path.dirname(new), exist_ok=True)
            with open(new, "wb", buffering=1 << 20) as out:
                self._created.append(path)
                yield out

    def replaced(self) -> list[str]:
        """Return the files that would be replaced, or raise if that is not allowed."""
        old = list(dict.fromkeys([*self._existing(), *filter(os.path.lexists, self._created)]))
        for path in old:
            if os.path.realpath(path) in self._protected:
                raise CheckpointError("it is part of the source; choose another destination", path)
            if os.path.isdir(path):
                raise CheckpointError("a folder is in the way", path)
        if old and not self._overwrite:
            cause = "it already exists; to replace it, give overwrite=True or --overwrite"
            raise CheckpointError(cause, old[0])
        return old

    def _commit(self) -> None:
        old = self.replaced()
        if old:
            self._prepare_to_replace(old)
        if len(self._created) == 1 and old in ([], self._created):
            (path,) = self._created
            os.rename(exchanging.new_file(self._work, path), path)  # so the path is never empty
        else:
            exchanging.exchange(self._work, old, self._created)

    def _prepare_to_replace(self, old: list[str]) -> None:
        """Give each new file the access of its namesake, or else of the most private old file."""
        stats = {path: os.stat(path) for path in old if os.path.exists(path)}
        strictest = min(stats.values(), key=lambda s: (s.st_mode & 0o077).bit_count(), default=None)
        for path in self._created:
            with open(exchanging.new_file(self._work, path), "r+b") as file:
                if model := stats.get(path, strictest):
                    _copy_access(model, file.fileno())
                os.fsync(file.fileno())  # a power cut must not trade old files for unwritten ones

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot write it: {error.strerror}", self._path) from error


def _copy_access(model: os.stat_result, descriptor: int) -> None:
    own, mode = os.fstat(descriptor), model.st_mode & 0o777
    if own.st_gid != model.st_gid:
        try:
            os.fchown(descriptor, -1, model.st_gid)
        except OSError:  # the rights of that group must not pass to ours
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(own.st_mode) != mode:  # a file system with fixed modes may refuse any change
        os.fchmod(descriptor, mode)
