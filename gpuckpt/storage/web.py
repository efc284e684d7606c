"""Files on a web server, which cannot list a folder, and may refuse to say what is absent."""

import contextlib
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from ..core.errors import CheckpointError
from .files import File
from .http import Client, Reply, Request
from .redirects import Redirects
from .remote import PAGE, REFUSALS, SELDOM_FOLDERS, RemoteStore
from .web_options import web_options

# Small files, which are fetched with their size.
_METADATA = (".index", ".json", "checkpoint", ".metadata", "latest")


class _Refusal(NamedTuple):
    cause: str
    is_usual: bool  # a bucket answers 403 for what is absent, unless the caller may list it


class WebStore(RemoteStore):
    checks_replies = True
    can_list = False
    caveat = "; HTTP cannot list a folder, so try the URL of one of the checkpoint's files"

    def __init__(self, url: SplitResult, options: Mapping[str, Any], usual: Sequence[str]) -> None:
        super().__init__()
        self._url, self._usual = url, usual
        self.given = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path or '/'}"
        self._options = web_options(options, url.hostname)
        self._client = Client(self._options.settings)
        self._redirects = Redirects(self._client)
        self._refused: dict[str, _Refusal] = {}

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        if not self._known and not self._url.query and not path.endswith("/"):
            # Resolving the first path may ask about each of these, a round trip at a time.
            names = [] if path.endswith(SELDOM_FOLDERS) else self._usual
            inside = [os.path.join(path, name) for name in names]
            self.map(self._guess, [path, path + ".index", *inside])
        if not path.endswith("/") and super().kind(path):
            return "file"
        if self.names_in(path):
            return "folder"
        if path == self.given:
            self._explain_absence()
        return None

    def _explain_absence(self) -> None:
        """Report a refusal, unless the path is a prefix: then only guesses were refused."""
        given = self.given
        indexes = [] if given.endswith("/") else [given + ".index", given + ".index.json"]
        if not self._refused or any(map(self._info, indexes)):
            return
        for path in [given, *indexes, *(os.path.join(given, name) for name in self._usual)]:
            if refusal := self._refused.get(path):
                if not refusal.is_usual:
                    raise CheckpointError(refusal.cause, given)
                self.caveat = "; the server answers 403, for a lack of access or of the file"
                return

    def names_in(self, folder: str) -> list[str]:
        # The given path, and any folder on the way to it, may be named like a file.
        if not f"{self.given}/".startswith(f"{folder}/") and folder.endswith(SELDOM_FOLDERS):
            return []
        return self._present(folder, self._usual)

    def file(self, path: str) -> File:
        file = super().file(path)
        if file.fault and (refusal := self._refused.get(path)) and not refusal.is_usual:
            file.fault = refusal.cause
        return file

    def refuses(self, path: str) -> bool:
        return path in self._refused

    def spelled(self, path: str) -> str:
        inside = urlsplit(path.replace("?", "%3F").replace("#", "%23")).path
        return self._url._replace(path=inside, fragment="").geturl()

    def _guess(self, path: str) -> None:
        with contextlib.suppress(CheckpointError):  # it is asked again if it matters
            self._info(path)

    def describe(self, path: str) -> Mapping[str, Any] | None:
        # A URL that is signed for GET refuses HEAD, so this asks for the first bytes.
        def look(reply: Reply) -> Mapping[str, Any] | None:
            is_page = reply.status == 200 and reply.is_page
            is_listing = is_page and urlsplit(reply.request.url).path.endswith("/")
            if reply.status in REFUSALS or reply.has_expired:
                self._note_refusal(reply)
                return None
            if reply.status in (404, 410) or is_listing:
                return None
            is_empty = reply.status == 200 and reply.headers.get("Content-Length") == "0"
            if is_empty or reply.status == 416:
                return {"type": "file", "size": 0}
            span = reply.span()
            self._redirects.note(reply)
            info = {"type": "file", "size": span.total, "ETag": _stamp(reply)}
            if (span.offset, span.size) == (0, min(span.total, wanted)):
                info["head"] = head = bytearray(span.size)
                reply.read_into([head])
            return info

        wanted = PAGE if path.endswith(_METADATA) else 1
        return self._client.get(path, lambda: self._request(path).for_range(0, wanted), look)

    def _note_refusal(self, reply: Reply) -> None:
        """Raise unless it may mean that the file is absent."""
        error = reply.refusal()
        readable = [path for path, info in self._known.copy().items() if info]
        if reply.path in readable:
            raise error
        is_usual = reply.status == 403 and not reply.has_expired
        if readable and not is_usual:
            # If a token has just expired, the files that are yet to be found must not look absent.
            self.describe(readable[0])
        self._refused[reply.path] = _Refusal(error.cause, is_usual)

    def fetch(self, file: Any, offset: int, buffers: Sequence[Any], size: int) -> None:
        def check(reply: Reply) -> None:
            if reply.status in (401, 403) and not reply.has_expired:
                hint = "it was readable on opening, so a signature or token may have expired"
                raise CheckpointError(f"{reply.refusal().cause}; {hint}", file.path)
            if reply.status == 416 or (reply.span().total, _stamp(reply)) != file.version:
                raise file.changed()

        self._redirects.read_range(
            file.path, self._request(file.path), offset, buffers, size, check
        )

    def _request(self, path: str) -> Request:
        url = urlsplit(self.spelled(path))
        # What is quoted already stays as it is, or a signature would break.
        inside = re.sub("%(?![0-9A-Fa-f]{2})", "%25", url.path)
        if re.search(r"/\.\.?/", inside):
            inside = posixpath.normpath(inside)
        inside = quote(inside, "/%:@!$&'()*+,;=", errors="surrogateescape")
        query = "&".join(filter(None, [url.query, self._options.query]))
        return Request(url._replace(path=inside, query=query).geturl(), self._options.headers)


def _stamp(reply: Reply) -> str | None:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or None
