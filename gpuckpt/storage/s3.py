"""S3. s3fs lists and describes, and the bytes come through our own client, on every core.

botocore prepares a GET of the whole object, just as it would send it, and `Range` is added to
that. A signature need not cover this header, so one serves all the ranges of a file. Whatever the
server does not like goes back to botocore, which renews credentials, finds the bucket's region,
waits as the user has configured, and names the cause.
"""

import contextvars
import email.utils
import functools
import os
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import fsspec.asyn
import fsspec.config
import s3fs  # type: ignore[import-untyped]
from botocore.exceptions import ClientError  # type: ignore[import-untyped]
from botocore.httpsession import ProxyConfiguration, get_cert_path  # type: ignore[import-untyped]
from botocore.utils import get_environ_proxies  # type: ignore[import-untyped]

from ..core.errors import CheckpointError, NotFoundError
from .buckets import AbsentError, BucketStore, ExpiredError, RefusedError
from .http import Client, Reply, Request, Settings, TransientError
from .remote import REFUSALS, REQUESTS, Info, RemoteFile, RemoteStore

_T = TypeVar("_T")

_SIGNATURE_SECONDS = 30  # botocore renews credentials at least 45 s before they expire
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId")
_BADLY_SIGNED = ("SignatureDoesNotMatch", "RequestTimeTooSkewed")

_is_signing = contextvars.ContextVar("is_signing", default=False)


class _Signed(NamedTuple):
    request: Request
    good_until: float


class _HeldBackError(Exception):
    """Carries a request out of botocore."""


class _RejectedError(CheckpointError):
    """A request that botocore may be able to put right."""


class S3Store(BucketStore):
    def __init__(self, path: str, options: Mapping[str, Any], usual: Sequence[str]) -> None:
        options = fsspec.config.apply_config(s3fs.S3FileSystem, options)
        config = {"max_pool_connections": REQUESTS, **(options.get("config_kwargs") or {})}
        super().__init__(path, {**options, "config_kwargs": config}, usual)
        self._signed: dict[str, _Signed] = {}
        self._renewing, self._renewals = threading.Lock(), 0
        settings = self.ask(path, _settings)
        self._client = settings and Client(settings)
        if self._client:
            self.request_bytes, self.checks_replies = RemoteStore.request_bytes, True

    def describe(self, path: str) -> Info | None:
        try:
            return super().describe(path)
        except RefusedError:
            # A reply to HEAD has no body, so only a GET shows if the credentials are the cause.
            _, key, _ = self.filesystem.split_path(path)
            if not key or not self._has_object(path):
                raise
        return super().describe(path)

    def fetch(self, file: RemoteFile, offset: int, buffers: Sequence[Any], size: int) -> None:
        if not self._client:
            return super().fetch(file, offset, buffers, size)
        sign = functools.partial(self._request, file.path)
        check = functools.partial(_check_reply, file)
        for _ in range(self.filesystem.retries - 1):
            try:
                return self._client.read_range(file.path, sign, offset, buffers, size, check)
            except (_RejectedError, TransientError):
                self._signed.pop(file.path, None)
            if not self._has_object(file.path):
                raise file.changed()
        return self._client.read_range(file.path, sign, offset, buffers, size, check)

    def ask(self, path: str, request: Callable[[Any], _T]) -> _T:
        """botocore renews only what has a time on it, and not a profile that has been rewritten."""
        renewals = self._renewals

        def afresh(filesystem: Any) -> _T:
            with self._renewing:
                if self._renewals == renewals:
                    filesystem.connect(refresh=True)
                    self._renewals += 1
            return request(filesystem)

        try:
            return super().ask(path, request)
        except ExpiredError:
            if self.filesystem.key:
                raise
        return super().ask(path, afresh)

    def judge(self, error: Exception) -> tuple[type[CheckpointError], str]:
        cause = error.__cause__ or error  # s3fs turns most of botocore's errors into an errno
        if isinstance(cause, OSError) and cause.errno:  # as for a token's file that is missing
            return CheckpointError, f"{type(cause).__name__}: {cause}"
        if not isinstance(cause, ClientError):
            return super().judge(error)
        code, message = (cause.response["Error"].get(part, "") for part in ("Code", "Message"))
        said = f"{code}: {message}"
        if isinstance(error, FileNotFoundError):
            return NotFoundError if code == "NoSuchBucket" else AbsentError, said
        if code in _EXPIRED or super().judge(cause)[0] is ExpiredError:
            return ExpiredError, said
        status = cause.response["ResponseMetadata"]["HTTPStatusCode"]
        is_refusal = status in REFUSALS and code not in _BADLY_SIGNED
        return RefusedError if is_refusal else CheckpointError, said

    def _has_object(self, path: str) -> bool:
        """Have botocore get an object's first byte."""
        try:
            self.get_range(path, 0, 1)
        except AbsentError:
            return False
        return True

    def _request(self, path: str) -> Request:
        signed, now = self._signed.get(path), time.monotonic()
        if not signed or signed.good_until < now:
            request = self.ask(path, lambda fs: fsspec.asyn.sync(fs.loop, _sign, fs, path))
            self._signed[path] = signed = _Signed(request, now + _SIGNATURE_SECONDS)
        return signed.request


async def _sign(filesystem: Any, path: str) -> Request:
    """Return the request that s3fs would send for an object."""
    bucket, key, version = filesystem.split_path(path)
    await filesystem.set_session()
    client = await filesystem.get_s3(bucket)
    allowed = client.meta.service_model.operation_model("GetObject").input_shape.members
    given = {**filesystem.s3_additional_kwargs, **filesystem.req_kw, "VersionId": version}
    extras = {name: value for name, value in given.items() if name in allowed and value is not None}
    client.meta.events.register_last("before-send.s3.GetObject", _hold_back, "gpuckpt")
    _is_signing.set(True)  # for this task alone, as others may share the client
    try:
        await client.get_object(Bucket=bucket, Key=key, **extras)
    except _HeldBackError as held:
        (prepared,) = held.args
    return Request(prepared.url, {name: os.fsdecode(v) for name, v in prepared.headers.items()})


def _hold_back(request: Any, **others: object) -> None:
    if _is_signing.get():
        raise _HeldBackError(request)


def _check_reply(file: RemoteFile, reply: Reply) -> None:
    if reply.status == 416:
        raise file.changed()
    if reply.status not in (200, 206):
        raise _RejectedError(reply.refusal().cause, file.path)
    # On S3 this is only a label, which some uploaders leave as "aws-chunked".
    reply.headers.discard("Content-Encoding")
    if reply.status == 200 and reply.headers.get("Content-Length") == str(file.size):
        # Some servers answer so if the range is the whole object.
        reply.status, reply.headers["Content-Range"] = 206, f"bytes 0-{file.size - 1}/{file.size}"
    stamp = reply.headers.get("ETag")
    if not stamp and (date := reply.headers.get("Last-Modified")):
        stamp = str(email.utils.parsedate_to_datetime(date))
    # Some servers leave the quotes out of a listing.
    is_same = str(stamp).strip('"') == str(file.version.stamp).strip('"')
    if reply.span().total != file.size or not is_same:
        raise file.changed()


def _settings(filesystem: Any) -> Settings | None:
    """Return how s3fs connects, or None if the user has set something that only it can do."""
    meta = filesystem.s3.meta
    config, endpoint = meta.config, meta.endpoint_url
    has_connector = config.connector_args.keys() - {"keepalive_timeout"}
    if has_connector or config.proxies_config or "http_session_cls" in filesystem.config_kwargs:
        return None
    proxies = get_environ_proxies(endpoint) if config.proxies is None else config.proxies
    proxy = ProxyConfiguration(proxies).proxy_url_for(endpoint)
    verify = filesystem.client_kwargs.get("verify")
    if verify is None:
        bundle = filesystem.session.get_config_variable("ca_bundle")
        verify = bundle or os.environ.get("REQUESTS_CA_BUNDLE", True)
    is_secure = any(url.startswith("https:") for url in (endpoint, proxy or ""))
    return Settings(
        tls=_tls(verify, config.client_cert) if is_secure else None,
        proxy=proxy,
        trust_env=False,
        connect_timeout=config.connect_timeout,
        read_timeout=config.read_timeout,
        redirects=0,  # a signature holds for one host
    )


@functools.lru_cache(8)  # reading the authorities takes longer than opening a checkpoint
def _tls(verify: bool | str, certificate: str | tuple[str, str] | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_verify_locations(get_cert_path(verify))
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(*([certificate] if isinstance(certificate, str) else certificate))
    return context
