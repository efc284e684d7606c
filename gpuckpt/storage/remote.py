"""Object stores and web servers, through fsspec.

A URL's user name, password and query stay in the store. The paths that the rest of the package
sees, and prints, have none of them.
"""

import contextlib
import functools
import operator
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from ..core.errors import CheckpointError
from . import waiting
from .files import File, scatter
from .store import Store

_T = TypeVar("_T")
_R = TypeVar("_R")

REQUESTS = 16  # in flight at once
PAGE = 1 << 16  # metadata is fetched in these, since it is read in small, close steps
_AROUND = 1 << 12  # what comes with a small read that is close to no earlier one
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "updated")


class RemoteStore(Store):
    """One is made for each checkpoint that is opened, so what it remembers is never stale."""

    request_bytes = 4 << 20  # a client holds each reply whole, and twice while it joins it
    checks_replies = False  # whether `fetch` makes sure of the file's version

    def __init__(self, filesystem: Any, options: Mapping[str, Any]) -> None:
        self.filesystem = filesystem
        self._secrets = sorted(_strings(options), key=len, reverse=True)
        self._known: dict[str, Mapping[str, Any] | None] = {}
        self._busy = threading.local()
        if filesystem is not None:
            filesystem.invalidate_cache()

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        info = self._info(path)
        return (info and ("folder" if info["type"] == "directory" else "file")) or None

    def names_in(self, folder: str) -> list[str]:
        if self.kind(folder) != "folder":
            return []
        with self.reporting(folder):
            listing = self.filesystem.ls(folder, detail=True)
        found = {os.path.basename(info["name"].rstrip("/")): info for info in listing}
        self._known.update((os.path.join(folder, name), info) for name, info in found.items())
        return sorted(found)

    def glob(self, pattern: str) -> list[str]:
        import fnmatch

        folder, name = os.path.split(pattern)
        return [os.path.join(folder, n) for n in fnmatch.filter(self.names_in(folder), name)]

    def file(self, path: str) -> File:
        return _RemoteFile(self, path, self._info(path))

    def files(self, paths: Sequence[str]) -> list[File]:
        return self.map(self.file, paths)

    def map(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        if len(items) < 2 or hasattr(self._busy, "working"):
            return super().map(function, items)
        mark = functools.partial(setattr, self._busy, "working", True)
        with waiting.helpers(REQUESTS, mark) as pool:
            return list(pool.map(function, items))

    def describe(self, path: str) -> Mapping[str, Any] | None:
        """Ask the server what is at a path now."""
        with self.reporting(path), contextlib.suppress(FileNotFoundError):
            self.filesystem.invalidate_cache(path)
            info: Mapping[str, Any] = self.filesystem.info(path)
            return info
        return None

    def fetch(self, file: "_RemoteFile", offset: int, buffers: Sequence[Any], size: int) -> None:
        """Fill buffers with a range of a file."""
        with self.reporting(file.path):
            data = self.filesystem.cat_file(file.path, start=offset, end=offset + size)
        if len(data) != size:
            raise CheckpointError(
                f"the server sent {len(data):,} bytes for a range of {size:,}: it ignores ranges, "
                "or the file has changed",
                file.path,
            )
        scatter(data, 0, buffers)

    @contextlib.contextmanager
    def reporting(self, path: str) -> Iterator[None]:
        """Turn a client's error into ours. It is not chained, as its text may hold secrets."""
        try:
            yield
            return
        except CheckpointError:
            raise
        except Exception as error:
            text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+", "", f"{type(error).__name__}: {error}")
        for secret in self._secrets:
            text = text.replace(secret, "...")
        problem = CheckpointError(f"the request failed ({text[:300]})", path)
        try:
            raise problem from None
        finally:
            problem.__context__ = None

    def _info(self, path: str) -> Mapping[str, Any] | None:
        if path not in self._known:
            self._known[path] = self.describe(path)
        return self._known[path]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _strings(item)
    elif isinstance(value, str) and len(value) >= 4 and "://" not in value:
        yield from {value, value.split()[-1] if value.split() else value}  # as in "Bearer TOKEN"


def _version(info: Mapping[str, Any] | None) -> Any:
    return info and (info["size"], next((info[k] for k in _VERSION_KEYS if info.get(k)), None))


class _RemoteFile(File):
    def __init__(self, store: RemoteStore, path: str, info: Mapping[str, Any] | None) -> None:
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
