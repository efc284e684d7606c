"""urllib3's pools, with connections that suit large reads on many threads.

As it comes, urllib3 copies each byte of a body once more, requotes a URL, which breaks its
signature, and waits in calls that another thread cannot end.
"""

import functools
import http.client
import io
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Mapping
from typing import Any

import urllib3

from . import waiting

# Not a header: it carries the path and query past urllib3's quoting, its log and its errors.
TARGET = ":target"

_IDLE = 64  # connections that are kept for each host
_FRESH = 15  # seconds, after which a router may have dropped an idle connection without a word
_SMALL_READS = 1 << 15  # are joined in a buffer of this size; larger ones go straight into place


class _Receiver(io.RawIOBase):
    def __init__(self, sock: socket.socket, holder: io.BufferedReader) -> None:
        self._holder = holder  # it keeps the socket open for a reply that ends its connection
        self._socket, self._patience = sock, sock.gettimeout()
        sock.settimeout(0)  # urllib3 sets it again for each request
        self._is_plain = type(sock) is socket.socket
        if self._is_plain:
            tick = struct.pack("ll", 0, int(waiting.TICK * 1e6))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
        self._poller = select.poll()
        self._poller.register(sock.fileno(), select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            waiting.check()
            try:
                if self._is_plain and len(buffer) > _SMALL_READS:
                    return self._fill(buffer)
                return self._socket.recv_into(buffer)
            except (BlockingIOError, ssl.SSLWantReadError):
                pass
            self._wait()

    def _fill(self, buffer: Any) -> int:
        """Stay in the kernel for up to a tick, and so leave the GIL alone between packets."""
        self._socket.settimeout(None)
        try:
            return self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
        finally:
            self._socket.settimeout(0)

    def _wait(self) -> None:
        start = time.monotonic()
        while not self._poller.poll(1000 * waiting.TICK):
            waiting.check()
            if self._patience and time.monotonic() - start > self._patience:
                raise waiting.StalledError(f"the server sent nothing for {self._patience:g} s")

    def close(self) -> None:
        self._holder.close()
        super().close()


class Connection(urllib3.connection.HTTPConnection):
    body: http.client.HTTPResponse  # of the latest reply; its `readinto` makes no copy
    _last_used = 0.0

    @property
    def is_connected(self) -> bool:
        return time.monotonic() - self._last_used < _FRESH and super().is_connected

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
            self._last_used = time.monotonic()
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


def pools_for(
    is_secure: bool, tls: ssl.SSLContext | None, proxy: str | None, proxy_headers: Mapping[str, str]
) -> urllib3.PoolManager:
    """Checkpoints share connections, or a join of many files would run out of descriptors."""
    if is_secure and not tls:
        tls = _usual_tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return _pools(os.getpid(), tls, proxy, frozenset(proxy_headers.items()))


@functools.lru_cache(1)
def _usual_tls(*variables: str | None) -> ssl.SSLContext:
    """The arguments are only the cache's key, as OpenSSL reads the environment itself."""
    return ssl.create_default_context()


@functools.lru_cache(4)
def _pools(
    process: int, tls: ssl.SSLContext | None, proxy: str | None, headers: frozenset[tuple[str, str]]
) -> urllib3.PoolManager:
    """`process` gives a forked child pools of its own."""
    options: dict[str, Any] = {"maxsize": _IDLE, "ssl_context": tls}
    if proxy:
        options.update(proxy_headers=dict(headers), proxy_ssl_context=tls)
    pools = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)
    pools.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return pools
