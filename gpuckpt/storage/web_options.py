"""Reads the `storage_options` of HTTP, which have the names that fsspec and aiohttp give them."""

import contextlib
import functools
import netrc
import os
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode

import urllib3

from ..core.errors import listed
from .http import Settings, basic_login

_KNOWN = (
    *("headers", "cookies", "auth", "params", "timeout", "allow_redirects", "max_redirects"),
    *("ssl", "ssl_context", "verify_ssl", "proxy", "proxy_auth", "proxy_headers", "trust_env"),
)
# These tune fsspec's caches, buffers, listings and quoting, of which a load uses none.
_TUNING = (
    *("block_size", "cache_type", "cache_options", "read_bufsize", "skip_instance_cache"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "simple_links", "same_scheme"),
    *("batch_size", "max_line_size", "max_field_size", "encoded", "requote_redirect_url"),
)
# These say what is done anyway.
_FIXED = {"raise_for_status": False, "asynchronous": False}


class WebOptions(NamedTuple):
    settings: Settings
    headers: Mapping[str, str]
    query: str


def web_options(given: Mapping[str, Any], host: str | None) -> WebOptions:
    """Raise ValueError for an option that cannot be honoured. No message quotes a value."""
    session = given.get("client_kwargs") or {}
    options = {key: value for key, value in {**session, **given}.items() if value is not None}
    unknown = options.keys() - {*_KNOWN, *_TUNING, "client_kwargs"}
    if unknown := {key for key in unknown if _FIXED.get(key) is not options[key]}:
        raise ValueError(
            f"HTTP cannot honour {listed(sorted(unknown))} in storage_options; it takes "
            f"{listed(_KNOWN, len(_KNOWN))}"
        )
    headers = urllib3.HTTPHeaderDict()
    cookies: dict[str, Any] = {}
    for level in (session, given):
        headers.update(level.get("headers") or {})
        cookies.update(level.get("cookies") or {})
    if cookies:
        pairs = [f"{name}={getattr(value, 'value', value)}" for name, value in cookies.items()]
        headers["Cookie"] = "; ".join([*headers.getlist("Cookie"), *pairs])
    if "auth" in options:
        headers["Authorization"] = _login(options, "auth")
    elif options.get("trust_env") and host and (login := _netrc_login(host)):
        headers.setdefault("Authorization", login)
    params = options.get("params", "")
    query = params if isinstance(params, str) else urlencode(params, doseq=True)
    return WebOptions(_settings(options), headers, query)


def _settings(options: Mapping[str, Any]) -> Settings:
    proxy_headers = dict(options.get("proxy_headers", {}))
    if "proxy_auth" in options:
        proxy_headers["Proxy-Authorization"] = _login(options, "proxy_auth")
    usual = Settings()
    follows = options.get("allow_redirects", True)
    settings = Settings(
        tls=_tls(options),
        proxy=str(options.get("proxy", "")) or None,
        proxy_headers=proxy_headers,
        trust_env=options.get("trust_env", usual.trust_env),
        redirects=options.get("max_redirects", usual.redirects) if follows else 0,
    )
    if "timeout" not in options:
        return settings
    timeout = options["timeout"]
    if isinstance(timeout, int | float):
        return settings._replace(connect_timeout=None, read_timeout=None, timeout=timeout or None)
    if not hasattr(timeout, "sock_read"):
        raise ValueError("'timeout' in storage_options must be seconds or an aiohttp.ClientTimeout")
    return settings._replace(
        connect_timeout=min(filter(None, [timeout.connect, timeout.sock_connect]), default=None),
        read_timeout=timeout.sock_read or None,
        timeout=timeout.total or None,
    )


def _tls(options: Mapping[str, Any]) -> ssl.SSLContext | None:
    choice = options.get("ssl", options.get("ssl_context", options.get("verify_ssl", True)))
    if isinstance(choice, ssl.SSLContext):
        return choice
    if not isinstance(choice, bool):
        raise ValueError("'ssl' in storage_options must be an ssl.SSLContext, True or False")
    return None if choice else _unverified()


@functools.cache  # so that such checkpoints can share their connections too
def _unverified() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _login(options: Mapping[str, Any], key: str) -> str:
    login = options[key]  # aiohttp's BasicAuth is a tuple too, which ends with an encoding
    if not isinstance(login, tuple | list) or len(login) not in (2, 3):
        raise ValueError(f"'{key}' in storage_options must be (user, password)")
    return basic_login(*login)


def _netrc_login(host: str) -> str | None:
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(host):
            user, account, password = entry
            return basic_login(user or account, password)
    return None
