"""Object stores, and whatever else fsspec can reach.

A bucket refuses to say that an object is absent unless the caller may list it. So a refusal is
checked against the folder's listing, and where that is refused too, files are asked for by name.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import fsspec

from ..core.errors import CheckpointError, NotFoundError
from . import waiting
from .files import scatter
from .remote import REFUSALS, SELDOM_FOLDERS, Info, RemoteFile, RemoteStore

_T = TypeVar("_T")

_BUCKET = re.compile(r"(?:s3a?|gs|gcs)://[^/]*")
# Google says "Invalid Credentials" for a token that has expired.
_EXPIRY = re.compile(
    r"(?i)\b(token|signature|credentials|session|request) [^/\n]*\bexpired|invalid credentials"
)


class AbsentError(CheckpointError):
    """The store says that nothing is at a path."""


class RefusedError(CheckpointError):
    """The caller lacks a right, which may only be that of learning what is absent."""


class ExpiredError(CheckpointError):
    """The store does not accept the credentials at all."""


class BucketStore(RemoteStore):
    request_bytes = 4 << 20  # a client holds each reply whole, and twice while it joins it

    def __init__(self, path: str, options: Mapping[str, Any], usual: Sequence[str]) -> None:
        super().__init__()
        self._given, self._options, self._usual = path.rstrip("/"), options, usual
        self._scheme = path.partition("://")[0]
        self._bucket = f"{match[0]}/" if (match := _BUCKET.match(path)) else ""
        self._filesystems: dict[int, Any] = {}
        self._listings: dict[str, dict[str, Info] | RefusedError] = {}
        self._refused: dict[str, str] = {}
        self.filesystem.invalidate_cache()

    @property
    def filesystem(self) -> Any:
        """A forked process makes its own, as it has neither the event loop nor the connections."""
        if (process := os.getpid()) not in self._filesystems:
            self._filesystems.setdefault(process, fsspec.filesystem(self._scheme, **self._options))
        return self._filesystems[process]

    @property
    def can_list(self) -> bool:
        is_folder = self.kind(self._given) == "folder"
        listing = self._listing(self._given if is_folder else os.path.dirname(self._given))
        return not isinstance(listing, RefusedError)

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        found = super().kind(path)
        is_given = path.rstrip("/") == self._given
        if found or not self.refuses(path) or (path.endswith(SELDOM_FOLDERS) and not is_given):
            return found
        listing = self._listing(path)
        names = self._present(path, self._usual) if isinstance(listing, RefusedError) else listing
        if names:
            return "folder"
        if is_given:
            self.caveat = (
                ", or none that you may read; as you may not list the folder, try the path of "
                f"one of the checkpoint's files; {self._refused[path]}"
            )
        return None

    def names_in(self, folder: str) -> list[str]:
        is_listed = isinstance(self._listings.get(folder), dict)
        if not (is_listed or self.kind(folder) == "folder" or self.refuses(folder)):
            return []
        listing = self._listing(folder)
        if not isinstance(listing, RefusedError):
            self._known.update((os.path.join(folder, name), info) for name, info in listing.items())
            return sorted(listing)
        if self.can_list:  # so the caller takes the names for complete
            raise CheckpointError(listing.cause, folder)
        return self._present(folder, self._usual)

    def glob(self, pattern: str) -> list[str]:
        if isinstance(listing := self._listing(os.path.dirname(pattern)), RefusedError):
            raise NotFoundError(f"a pattern needs the right to list; {listing.cause}", pattern)
        return super().glob(pattern)

    def refuses(self, path: str) -> bool:
        return path in self._refused

    def describe(self, path: str) -> Info | None:
        def look(filesystem: Any) -> Info:
            filesystem.invalidate_cache(path)
            info: Info = filesystem.info(path)
            return info

        with contextlib.suppress(AbsentError):
            return self.ask(path, look)
        return None

    def fetch(self, file: RemoteFile, offset: int, buffers: Sequence[Any], size: int) -> None:
        try:
            data = self.get_range(file.path, offset, size)
        except AbsentError:
            raise file.changed() from None
        if len(data) != size:
            raise CheckpointError(
                f"the server sent {len(data):,} bytes for a range of {size:,}: it ignores ranges, "
                "or the file has changed",
                file.path,
            )
        scatter(data, 0, buffers)

    def get_range(self, path: str, offset: int, size: int) -> bytes:
        data: bytes = self.ask(path, lambda fs: fs.cat_file(path, start=offset, end=offset + size))
        return data

    def ask(self, path: str, request: Callable[[Any], _T]) -> _T:
        """Return what `request` gets from the file system, and turn its errors into ours."""

        def attempt() -> _T:
            try:
                return request(self.filesystem)
            except Exception as error:
                kind, said = self.judge(error)
            # Out here it is not chained to the client's error, whose text may hold secrets.
            said = self._without_secrets(said)[:300]
            if kind is ExpiredError:
                raise kind(f"the credentials have expired or are not valid ({said})", path)
            raise kind(f"the request failed ({said})", path)

        return waiting.detached(attempt)

    def judge(self, error: Exception) -> tuple[type[CheckpointError], str]:
        """Return what a client's error amounts to, and its words."""
        said = f"{type(error).__name__}: {error}"
        if isinstance(error, FileNotFoundError):
            return AbsentError, said
        if _EXPIRY.search(said):
            return ExpiredError, said
        status = getattr(error, "code", None) or getattr(error, "status_code", None)
        is_forbidden = status in REFUSALS or str(error).startswith("Forbidden")  # as gcsfs says
        if is_forbidden or isinstance(error, PermissionError | NotImplementedError):
            return RefusedError, said
        return CheckpointError, said

    def _look_up(self, path: str) -> Info | None:
        if not self._is_inside(path):
            return None
        try:
            info = self.describe(path)
        except RefusedError as refusal:
            folder, name = os.path.split(path.rstrip("/"))
            if isinstance(listing := self._listing(folder), dict):
                return listing.get(name)
            self._refused[path] = refusal.cause
            return None
        # Some tools mark a folder with an empty object of the same name.
        inside = self._listing(path) if self._bucket and info and _is_empty_file(info) else None
        return {"type": "directory", "size": 0} if isinstance(inside, dict) and inside else info

    def _is_inside(self, path: str) -> bool:
        """Say no to a guess such as BUCKET.index, which would be somebody else's bucket."""
        return f"{path}/".startswith(self._bucket)

    def _listing(self, folder: str) -> dict[str, Info] | RefusedError:
        folder = folder.rstrip("/")
        if not self._is_inside(folder):
            return RefusedError("it is not in the bucket", folder)
        if folder not in self._listings:
            try:
                self._listings[folder] = self.ask(folder, lambda fs: _list(fs, folder))
            except AbsentError:
                self._listings[folder] = {}
            except RefusedError as refusal:
                self._listings[folder] = refusal.detached()
        return self._listings[folder]

    def _without_secrets(self, text: str) -> str:
        text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+", "", text)
        for secret in sorted(_strings(self._options), key=len, reverse=True):
            text = text.replace(secret, "...")
        return " ".join(text.split())


def _list(filesystem: Any, folder: str) -> dict[str, Info]:
    own = filesystem._strip_protocol(folder)
    found: dict[str, Info] = {}
    for info in filesystem.ls(own, detail=True):
        path = info["name"].rstrip("/")
        name = os.path.basename(path)
        if path.strip("/") == own.strip("/"):
            continue  # the folder's marker
        # Of a file and a folder with one name, the file counts, unless it only marks the folder.
        if name not in found or _is_empty_file(found[name]) or info["size"]:
            found[name] = info
    return found


def _is_empty_file(info: Info) -> bool:
    return info["type"] == "file" and not info["size"]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _strings(item)
    elif isinstance(value, str) and len(value) >= 4 and "://" not in value:
        yield from {value, value.split()[-1] if value.split() else value}  # as in "Bearer TOKEN"
