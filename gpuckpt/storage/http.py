"""The HTTP client of every store: GET on the calling thread, straight into the caller's buffers.

    client = Client(Settings(proxy=...))
    client.read_range(path, lambda: Request(signed_url()), offset, buffers, size, check_version)

`path` names the file in messages. URLs and headers may hold secrets, and never appear in one.
"""

import base64
import contextlib
import functools
import http.client
import os
import re
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import urllib3

from ..core.errors import CheckpointError
from . import waiting
from .connections import TARGET, Connection, pools_for
from .files import flat_views

_T = TypeVar("_T")

DELAYS = (0.1, 0.4, 1.6)  # seconds before each retry
_LONGEST_PAUSE = 300  # that a server may ask for
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_SHORT_BODY = 1 << 16
_PORTS = {"http": 80, "https": 443}
_PUBLIC_HEADERS = ("range", "accept-encoding", "user-agent")  # all that another origin is sent
_EXPIRED = re.compile("(?i)expired|signed expiry|not valid in the specified time frame")
_BROKEN = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError)


class Settings(NamedTuple):
    tls: ssl.SSLContext | None = None  # by default, the system's authorities are trusted
    proxy: str | None = None  # a URL, which may hold a login
    proxy_headers: Mapping[str, str] = {}
    trust_env: bool = True  # whether http_proxy, https_proxy and no_proxy count
    connect_timeout: float | None = 30
    read_timeout: float | None = 60  # seconds of silence
    redirects: int = 10  # with 0, a redirect is a reply like any other
    timeout: float | None = None  # for a whole request


class Request(NamedTuple):
    url: str  # quoted already, and sent as it is
    headers: Mapping[str, str] = {}

    def for_range(self, offset: int, size: int) -> "Request":
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        headers = urllib3.HTTPHeaderDict(self.headers)
        headers.update(wanted)
        return Request(self.url, headers)


class Span(NamedTuple):
    offset: int
    size: int
    total: int  # the size of the file


class TransientError(CheckpointError):
    """Raise it while handling a reply to have another attempt made, if any is left."""

    pause = 0.0  # the seconds that the server asked for


class Reply:
    """`request` is the one that got this reply, after any redirects."""

    def __init__(self, path: str, request: Request, response: urllib3.BaseHTTPResponse) -> None:
        self.path, self.request = path, request
        self.status, self.headers = response.status, response.headers
        self._body = cast(Connection, response.connection).body

    @property
    def is_page(self) -> bool:
        return self.headers.get("Content-Type", "").startswith("text/html")

    @functools.cached_property
    def text(self) -> str:
        """The start of the body, which says why a request was refused."""
        return self._body.read(_SHORT_BODY).decode(errors="replace")

    @property
    def has_expired(self) -> bool:
        """Whether the refusal is because a signature or a token is too old."""
        if self.status not in (400, 401, 403, 410):
            return False
        said = [self.headers.get(name, "") for name in ("WWW-Authenticate", "X-Error-Message")]
        if any(_EXPIRED.search(part) for part in [*said, self.text]):
            return True
        # CloudFront and nginx give no reason, but their URLs say when they end.
        end = re.search("(?i)[?&]expires=([0-9]{10})(&|$)", self.request.url)
        return end is not None and int(end[1]) < time.time()

    def refusal(self) -> CheckpointError:
        """Return the error for a status that is of no use. The body may echo secrets."""
        answer = f"the server answers {self.status} {http.client.responses.get(self.status, '')}"
        if code := re.search("<Code>([A-Za-z]{1,40})</Code>", self.text):
            answer += f" ({code[1]})"
        if self.has_expired:
            answer = f"the signature or token has expired, so get a new one; {answer}"
        kind = TransientError if self.status in _TRANSIENT else CheckpointError
        return kind(answer.rstrip(), self.path)

    def span(self) -> Span:
        """Return the range of the file that the body holds, or raise if it is not just that."""
        if self.status not in (200, 206):
            raise self.refusal()
        if self.status == 200 or self.headers.get("Content-Encoding", "identity") != "identity":
            cause = "the server ignores Range requests; download the files first"
            if self.is_page:
                cause = "this is not checkpoint data but a web page; use the raw link"
            raise CheckpointError(cause, self.path)
        said = self.headers.get("Content-Range", "")
        if not (match := re.fullmatch(r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})", said)):
            raise CheckpointError("the reply does not say which range it holds", self.path)
        first, last, total = map(int, match.groups())
        return Span(first, last + 1 - first, total)

    def read_into(self, buffers: Sequence[Any]) -> None:
        """Fill contiguous buffers with the whole body."""
        for flat in flat_views(buffers):
            view = flat.data
            while view:
                if not (count := self._body.readinto(view)):
                    raise TransientError("the reply is shorter than its range", self.path)
                view = view[count:]
        if self._body.read(1):
            raise CheckpointError("the reply is longer than its range", self.path)

    def read(self, most: int) -> bytes:
        data = self._body.read(most + 1)
        if len(data) > most:
            raise CheckpointError(f"the reply is longer than {most:,} bytes", self.path)
        if self._body.length:
            raise TransientError("the reply was cut short", self.path)
        return data

    def drain(self) -> bool:
        """Read a short rest of the body, and say whether the connection is free for more."""
        if self._body.length is not None and self._body.length <= _SHORT_BODY:
            self._body.read()
        return self._body.isclosed() and not self._body.length


class Client:
    """Any thread may use it, and a forked process makes connections of its own."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        self._pools: dict[tuple[int, str], urllib3.PoolManager] = {}

    def read_range(
        self,
        path: str,
        prepare: Callable[[], Request],
        offset: int,
        buffers: Sequence[Any],
        size: int,
        check: Callable[[Reply], None],
    ) -> None:
        """Fill buffers with a range of a file. `check` sees each reply before a byte is written."""

        def receive(reply: Reply) -> None:
            check(reply)
            span = reply.span()
            if (span.offset, span.size) != (offset, size):
                raise CheckpointError("the server sent another range than was asked", path)
            reply.read_into(buffers)

        self.get(path, lambda: prepare().for_range(offset, size), receive)

    def get(self, path: str, prepare: Callable[[], Request], use: Callable[[Reply], _T]) -> _T:
        """Return what `use` makes of the reply, whatever its status, unless that may pass.

        `prepare` is called for each attempt, so it can sign afresh.
        """
        for delay in DELAYS:
            try:
                return self._attempt(path, prepare(), use)
            except TransientError as error:
                delay = max(delay, error.pause)
            waiting.pause(delay)
        return self._attempt(path, prepare(), use)

    def _attempt(self, path: str, request: Request, use: Callable[[Reply], _T]) -> _T:
        most, timeout = self._settings.redirects, self._settings.timeout
        try:
            for _ in range(most + 1):
                with waiting.at_most(timeout), self._send(path, request) as reply:
                    if reply.status in _TRANSIENT:
                        raise _busy(reply)
                    moves = reply.status in urllib3.HTTPResponse.REDIRECT_STATUSES
                    if not (most and moves and "Location" in reply.headers):
                        return use(reply)
                    request = _redirected(reply)
        except _BROKEN as error:
            problem = _failure(error, path)
        else:
            problem = CheckpointError(f"the server redirects more than {most} times", path)
        raise problem  # out here it is not chained to the client's error

    @contextlib.contextmanager
    def _send(self, path: str, request: Request) -> Iterator[Reply]:
        url, settings = _parsed(request.url, path), self._settings
        origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = _with_login(request)
        _check_headers(headers)
        _check_headers(settings.proxy_headers)
        response = self._pools_for(origin, path).urlopen(
            "GET",
            origin + "/",
            headers={**headers, TARGET: quote(target, string.punctuation)},
            timeout=urllib3.Timeout(connect=settings.connect_timeout, read=settings.read_timeout),
            redirect=False,
            retries=False,
            preload_content=False,
        )
        is_free = False
        try:
            yield (reply := Reply(path, request, response))
            is_free = reply.drain()
        finally:
            if not is_free:
                response.close()
            response.release_conn()

    def _pools_for(self, origin: str, path: str) -> urllib3.PoolManager:
        key = os.getpid(), origin
        if key not in self._pools:
            settings = self._settings
            proxy, headers = self._proxy_for(urlsplit(origin)), dict(settings.proxy_headers)
            if proxy:
                url = _parsed(proxy if "://" in proxy else f"http://{proxy}", path, "proxy")
                proxy = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
                headers |= _login(url, "Proxy-Authorization")
            is_secure = any(end.startswith("https:") for end in (origin, proxy or ""))
            self._pools[key] = pools_for(is_secure, settings.tls, proxy, headers)
        return self._pools[key]

    def _proxy_for(self, url: SplitResult) -> str | None:
        settings = self._settings
        if settings.proxy or not settings.trust_env or urllib.request.proxy_bypass(url.netloc):
            return settings.proxy
        return urllib.request.getproxies().get(url.scheme)


def basic_login(user: str, password: str, encoding: str = "utf-8") -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode(encoding)).decode()


def _login(url: SplitResult, header: str) -> dict[str, str]:
    if url.username is None:
        return {}
    return {header: basic_login(unquote(url.username), unquote(url.password or ""))}


def _with_login(request: Request) -> urllib3.HTTPHeaderDict:
    headers = urllib3.HTTPHeaderDict(_login(urlsplit(request.url), "Authorization"))
    headers.update(request.headers)
    return headers


def _check_headers(headers: Mapping[str, str]) -> None:
    """http.client's errors would quote what is wrong, which may be a token."""
    for name, value in headers.items():
        if not re.fullmatch("[!-9;-~]+", name):
            raise ValueError("a header's name is not valid; give headers as {name: value}")
        if re.search(r"[^\t -~\x80-\xff]", value):
            raise ValueError(f"the header {name!r} holds a character that HTTP cannot send")


def _parsed(url: str, path: str, whose: str = "server") -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _PORTS and parts.hostname and parts.port != 0:
            return parts
    raise CheckpointError(f"the {whose}'s address is not a valid http:// or https:// URL", path)


def _redirected(reply: Reply) -> Request:
    """Return the next request. A token may be in any header, so another origin gets none."""
    location = quote(reply.headers["Location"], string.punctuation, "latin-1")
    with contextlib.suppress(ValueError):  # which the next line reports
        location = urljoin(reply.request.url, location)
    old, new = urlsplit(reply.request.url), _parsed(location, reply.path, "redirect")
    headers = _with_login(reply.request)
    if not _is_same_origin(old, new):
        return Request(location, {n: v for n, v in headers.items() if n.lower() in _PUBLIC_HEADERS})
    if given := [line.partition(";")[0] for line in reply.headers.getlist("Set-Cookie")]:
        cookies = [*headers.get("Cookie", "").split("; "), *given]
        latest = {cookie.partition("=")[0]: cookie for cookie in cookies if cookie}
        headers["Cookie"] = "; ".join(latest.values())
    return Request(location, headers)


def _is_same_origin(old: SplitResult, new: SplitResult) -> bool:
    ends = [(url.scheme, url.port or _PORTS.get(url.scheme)) for url in (old, new)]
    is_upgrade = ends == [("http", 80), ("https", 443)]
    return old.hostname == new.hostname and (ends[0] == ends[1] or is_upgrade)


def _busy(reply: Reply) -> CheckpointError:
    error, pause = TransientError(reply.refusal().cause, reply.path), 0.0
    # The Hugging Face Hub says when its limit ends in the second of these headers.
    reset = re.search(r";\s*t=([0-9]+)", reply.headers.get("RateLimit", ""))
    asked = reply.headers.get("Retry-After", reset[1] if reset and reply.status == 429 else "0")
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError):
        pause = urllib3.Retry().parse_retry_after(asked)
    if pause > _LONGEST_PAUSE:
        return CheckpointError(f"{error.cause}, and asks for a pause of {pause:.0f} s", reply.path)
    error.pause = pause
    return error


def _failure(error: BaseException, path: str) -> BaseException:
    """Return what to raise for a broken exchange, going by its first cause."""
    is_proxy = isinstance(error, urllib3.exceptions.ProxyError)

    while isinstance(error, urllib3.exceptions.HTTPError):
        inner = [each for each in (*error.args, error.__cause__) if isinstance(each, Exception)]
        if not inner:
            break
        error = inner[0]
    if isinstance(error, ssl.SSLCertVerificationError):
        return CheckpointError(
            f"the server's certificate is not trusted ({error.verify_message}); if a private "
            "authority signed it, set SSL_CERT_FILE to that authority's certificate",
            path,
        )
    if type(error) is TimeoutError and error.errno is None and "timed out" not in str(error):
        return error  # not a socket's, but from the caller's own signal handler
    # A malformed reply's text may echo the request.
    said = str(error) if isinstance(error, OSError) else type(error).__name__
    return TransientError(f"the request{' to the proxy' * is_proxy} failed ({said[:200]})", path)
