"""HTTP and HTTPS, on the session of fsspec's file system, so that its options apply.

fsspec's own `cat_file` is not used: it takes any successful reply for the range that it asked
for, holds the whole file if the server ignores the range, and never retries.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

import aiohttp
import fsspec.asyn
import yarl
from fsspec.implementations.http import HTTPFileSystem

from ..core.errors import CheckpointError
from . import redirects
from .files import flat_views
from .remote import PAGE, RemoteStore

_T = TypeVar("_T")

_DELAYS = (0.1, 0.4, 1.6)  # seconds before each retry
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_STALLED = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_METADATA = (
    ".index",
    ".json",
    "checkpoint",
    ".metadata",
    "latest",
)  # small files, fetched with their size


class WebStore(RemoteStore):
    request_bytes = 16 << 20  # a reply streams into its buffers, so it takes no memory of its own
    checks_replies = True
    can_list = False
    caveat = "; HTTP cannot list a folder, so try the URL of one of the checkpoint's files"

    def __init__(self, url: SplitResult, options: Mapping[str, Any], usual: Sequence[str]) -> None:
        secrets = {"password": unquote(url.password or ""), "query": url.query}
        super().__init__(HTTPFileSystem(**options), {**options, "url": secrets})
        self._url, self._usual = url, usual
        self._refused: set[str] = set()

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        if not self._known and not self._url.query and not path.endswith("/"):
            # Resolving the first path may ask about each of these, a round trip at a time.
            inside = [os.path.join(path, name) for name in self._usual]
            self.map(self._guess, [path, path + ".index", *inside])
        if not path.endswith("/") and super().kind(path):
            return "file"
        return "folder" if self.names_in(path) else None

    def names_in(self, folder: str) -> list[str]:
        if folder.endswith((".index", ".json")):
            return []
        found = self.map(self._info, [os.path.join(folder, name) for name in self._usual])
        return sorted(name for name, info in zip(self._usual, found) if info)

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
        async def look(reply: aiohttp.ClientResponse) -> Mapping[str, Any] | None:
            is_page = reply.status == 200 and reply.content_type == "text/html"
            if reply.status in (404, 410) or (is_page and reply.url.path.endswith("/")):
                return None
            # A bucket answers 403 for what is absent, unless the caller may list it.
            if reply.status == 403:
                self._refused.add(path)
                if path.endswith(self._url.path):
                    self.caveat = "; the server answers 403, for a lack of access or of the file"
                return None
            if reply.status == 416:
                return {"type": "file", "size": 0}
            reply.raise_for_status()
            if reply.status == 206:
                first, last, size = _range(reply)
                info = {"type": "file", "size": size, "ETag": _stamp(reply)}
                if (first, last + 1) == (0, min(size, wanted)) and _is_verbatim(reply):
                    info["head"] = head = bytearray(last + 1)
                    await _receive(reply, [head])
                return info
            if reply.content_length == 0:
                return {"type": "file", "size": 0}
            raise _no_ranges(reply, path)

        wanted = PAGE if path.endswith(_METADATA) else 1
        return self._get(path, 0, wanted, look)

    def fetch(self, file: Any, offset: int, buffers: Sequence[Any], size: int) -> None:
        async def receive(reply: aiohttp.ClientResponse) -> None:
            reply.raise_for_status()
            if reply.status != 206 or not _is_verbatim(reply):
                raise _no_ranges(reply, file.path)
            first, last, total = _range(reply)
            if (total, _stamp(reply)) != file.version:
                raise file.changed()
            if (first, last) != (offset, offset + size - 1):
                raise CheckpointError("the server sent another range than was asked", file.path)
            await _receive(reply, buffers)

        self._get(file.path, offset, size, receive)

    def _get(self, path: str, offset: int, size: int, use: Callable[[Any], Awaitable[_T]]) -> _T:
        url = urlsplit(self.spelled(path))
        target = yarl.URL(url._replace(query="").geturl())
        if url.query:  # a signature must reach the server as it is
            target = yarl.URL(f"{target}?{url.query}", encoded=True)
        options = {"timeout": _STALLED, "read_bufsize": 1 << 20, **self.filesystem.kwargs}
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **wanted}

        async def request() -> _T:
            session = await self.filesystem.set_session()
            get = partial(redirects.get, session, self.filesystem.client_kwargs, target, options)
            for delay in _DELAYS:
                try:
                    async with get() as reply:
                        if reply.status not in _TRANSIENT:
                            return await use(reply)
                except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError):
                    pass
                await asyncio.sleep(delay)
            async with get() as reply:
                return await use(reply)

        running = asyncio.run_coroutine_threadsafe(request(), self.filesystem.loop)
        try:
            running.exception()  # waits
        except BaseException:
            # The buffers are about to be reused, so the request must have stopped writing.
            running.cancel()
            fsspec.asyn.sync(self.filesystem.loop, asyncio.sleep, 0)
            raise
        with self.reporting(path):
            return running.result()


def _stamp(reply: aiohttp.ClientResponse) -> str | None:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or None


async def _receive(reply: aiohttp.ClientResponse, buffers: Sequence[Any]) -> None:
    part = memoryview(b"")
    for view in [flat.data for flat in flat_views(buffers)]:
        while view:
            part = part or memoryview((await reply.content.readchunk())[0])
            if not part and reply.content.at_eof():
                raise aiohttp.ClientPayloadError("the reply is shorter than its range")
            count = min(len(part), len(view))
            view[:count] = part[:count]
            view, part = view[count:], part[count:]


def _is_verbatim(reply: aiohttp.ClientResponse) -> bool:
    return reply.headers.get("Content-Encoding", "identity") == "identity"


def _range(reply: aiohttp.ClientResponse) -> tuple[int, ...]:
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", reply.headers.get("Content-Range", ""))
    if not match:
        raise ValueError("the reply does not say which range it holds")
    return tuple(map(int, match.groups()))


def _no_ranges(reply: aiohttp.ClientResponse, path: str) -> CheckpointError:
    if reply.content_type == "text/html":
        return CheckpointError("this is not checkpoint data but a web page; use the raw link", path)
    return CheckpointError("the server ignores Range requests; download the files first", path)
