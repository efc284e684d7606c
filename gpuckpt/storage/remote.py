"""What all stores have in common whose files lie on a server.

A URL's user name, password and query stay in the store. The paths that the rest of the package
sees, and prints, have none of them.
"""

import abc
import fnmatch
import functools
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from . import waiting
from .files import File
from .store import Store

_T = TypeVar("_T")
_R = TypeVar("_R")

REQUESTS = 16  # in flight at once
PAGE = 1 << 16  # metadata is fetched in these, since it is read in small, close steps
_AROUND = 1 << 12  # what comes with a small read that is close to no earlier one
REFUSALS = (400, 401, 403)  # what a server may answer for a file that is only absent
SELDOM_FOLDERS = (".safetensors", ".bin", ".pt", ".pth", ".pb", ".distcp", ".index", ".json")
# On GCS, only the generation stays the same when just the metadata changes.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "LastModified", "mtime", "updated")


Info: TypeAlias = Mapping[str, Any]  # as in fsspec: "type", "size" and any of those keys


class Version(NamedTuple):
    size: int
    stamp: Any


class RemoteStore(Store, abc.ABC):
    """One is made for each checkpoint that is opened, so what it remembers is never stale."""

    request_bytes = 16 << 20  # a reply streams into its buffers, so it takes no memory of its own
    checks_replies = False  # whether `fetch` makes sure of the file's version

    def __init__(self) -> None:
        self._known: dict[str, Info | None] = {}
        self._busy = threading.local()

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        info = self._info(path)
        return (info and ("folder" if info["type"] == "directory" else "file")) or None

    def glob(self, pattern: str) -> list[str]:
        folder, name = os.path.split(pattern)
        return [os.path.join(folder, n) for n in fnmatch.filter(self.names_in(folder), name)]

    def file(self, path: str) -> File:
        return RemoteFile(self, path, self._info(path))

    def files(self, paths: Sequence[str]) -> list[File]:
        return self.map(self.file, paths)

    def map(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        if len(items) < 2 or hasattr(self._busy, "working"):
            return super().map(function, items)
        mark = functools.partial(setattr, self._busy, "working", True)
        with waiting.helpers(REQUESTS, mark) as pool:
            # Once a library has set SA_RESTART, Ctrl-C ends only a wait that has a timeout.
            return waiting.detached(lambda: list(pool.map(function, items)))

    @abc.abstractmethod
    def names_in(self, folder: str) -> list[str]: ...

    @abc.abstractmethod
    def describe(self, path: str) -> Info | None:
        """Ask the server what is at a path now."""

    @abc.abstractmethod
    def fetch(self, file: "RemoteFile", offset: int, buffers: Sequence[Any], size: int) -> None:
        """Fill buffers with a range of a file."""

    def _info(self, path: str) -> Info | None:
        if path not in self._known:
            self._known[path] = self._look_up(path)
        return self._known[path]

    def _present(self, folder: str, names: Sequence[str]) -> list[str]:
        """Return the names that are in a folder, by asking for each."""
        found = self.map(self._info, [os.path.join(folder, name) for name in names])
        return sorted(name for name, info in zip(names, found) if info)

    def _look_up(self, path: str) -> Info | None:
        """Describe a path for the first time, when it may be only a guess."""
        return self.describe(path)


def _version(info: Info | None) -> Version:
    if not info:
        return Version(-1, None)
    return Version(info["size"], next((info[key] for key in _VERSION_KEYS if info.get(key)), None))


class RemoteFile(File):
    def __init__(self, store: RemoteStore, path: str, info: Info | None) -> None:
        self._store, self.path, self.version = store, path, _version(info)
        self.size, self.fault, self.request_bytes = 0, None, store.request_bytes
        if info and info["type"] != "directory":
            self.size = info["size"]
        elif store.refuses(path):
            self.fault = "the server answers 403: access is denied, or the file is missing"
        else:
            self.fault = "the file is missing; upload all of the checkpoint's files"
        head = bytes(info.get("head", b"")) if info else b""  # what came with the description
        self._pages = {0: head} if len(head) == min(PAGE, self.size) else {}
        self._lock = threading.Lock()

    def read_into(self, offset: int, buffers: Sequence[Any], size: int) -> None:
        if size:
            self._store.fetch(self, offset, buffers, size)

    def read(self, offset: int, size: int) -> bytes:
        if not 0 < size <= PAGE or offset + size > self.size or offset < 0:
            return super().read(offset, size)
        # Every rank reads the headers between large tensors, and a page of each would add up.
        ahead = _AROUND
        for start, page in self._pages.copy().items():
            if start <= offset and offset + size <= start + len(page):
                return page[offset - start : offset - start + size]
            if start <= offset <= start + len(page) + _AROUND:
                ahead = PAGE
        start = max(0, offset - _AROUND)
        page = super().read(start, min(offset + size + ahead, self.size) - start)
        with self._lock:
            self._pages[start] = page
            if len(self._pages) > 2 * REQUESTS:
                del self._pages[next(iter(self._pages))]
        return page[offset - start : offset - start + size]

    def check_unchanged(self) -> None:
        if _version(self._store.describe(self.path)) != self.version:
            raise self.changed()

    @property
    def checker(self) -> object:
        return self._store

    def check_reads(self, files: Sequence[File]) -> None:
        if not self._store.checks_replies:
            self._store.map(operator.methodcaller("check_unchanged"), files)

    def close(self) -> None:
        self._pages.clear()
