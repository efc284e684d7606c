"""urllib3's pools, with connections that suit large reads on many threads.

As it comes, urllib3 copies each byte of a body once more, requotes a URL, which breaks its
signature, and waits in calls that another thread cannot end.
"""

import http.client
import io
import select
import socket
import ssl
import time
from collections.abc import Mapping
from typing import Any

import urllib3

from . import waiting

# Not a header: it carries the path and query past urllib3's quoting, its log and its errors.
TARGET = ":target"

_IDLE = 64  # connections that are kept for each host
_SMALL_READS = 1 << 15  # are joined in a buffer of this size; larger ones go straight into place


class StalledError(OSError):
    """The server has been silent for too long."""


class _Receiver(io.RawIOBase):
    def __init__(self, sock: socket.socket, holder: io.BufferedReader) -> None:
        self._holder = holder  # it keeps the socket open for a reply that ends its connection
        self._socket, self._patience = sock, sock.gettimeout()
        sock.settimeout(0)  # urllib3 sets it again for each request
        self._poller = select.poll()
        self._poller.register(sock.fileno(), select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            waiting.check()
            try:
                return self._socket.recv_into(buffer)
            except (BlockingIOError, ssl.SSLWantReadError):
                pass
            self._wait()

    def _wait(self) -> None:
        start = time.monotonic()
        while not self._poller.poll(1000 * waiting.TICK):
            waiting.check()
            if self._patience and time.monotonic() - start > self._patience:
                raise StalledError(f"the server sent nothing for {self._patience:g} s")

    def close(self) -> None:
        self._holder.close()
        super().close()


class Connection(urllib3.connection.HTTPConnection):
    body: http.client.HTTPResponse  # of the latest reply; its `readinto` makes no copy

    def connect(self) -> None:
        waiting.detached(super().connect)

    def request(  # type: ignore[override]
        self, method: str, url: str, *, headers: Mapping[str, str], **options: Any
    ) -> None:
        headers = dict(headers)
        target = url.removesuffix("/") + headers.pop(TARGET)  # a proxy is told the origin too
        super().request(method, target, headers=headers, **options)

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        self.response_class = self._receive  # type: ignore[assignment]
        try:
            return super().getresponse()
        finally:
            del self.response_class  # a proxy's reply to CONNECT is read in the usual way

    def _receive(self, sock: socket.socket, *arguments: Any, **options: Any) -> Any:
        self.body = body = http.client.HTTPResponse(sock, *arguments, **options)
        body.fp = io.BufferedReader(_Receiver(sock, body.fp), _SMALL_READS)
        return body


class _TlsConnection(Connection, urllib3.connection.HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = Connection  # type: ignore[assignment]


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection  # type: ignore[assignment]


def new_pools(
    tls: ssl.SSLContext | None, proxy: str | None, proxy_headers: Mapping[str, str]
) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": _IDLE, "ssl_context": tls}
    if proxy:
        options.update(proxy_headers=proxy_headers, proxy_ssl_context=tls)
    pools = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)
    pools.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return pools
