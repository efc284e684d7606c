"""Follows HTTP redirects without taking the caller's credentials to another origin.

aiohttp drops only the standard headers, but a token may be in any of them.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import yarl

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST = 10
# What another origin's request keeps: how to connect, and which bytes are wanted.
_PROXY = ("proxy", "proxy_auth")
_OPTIONS = (*_PROXY, "proxy_headers", "ssl", "ssl_context", "verify_ssl", "timeout", "read_bufsize")
_HEADERS = ("range", "accept-encoding", "user-agent")


@contextlib.asynccontextmanager
async def get(
    session: aiohttp.ClientSession,
    session_options: Mapping[str, Any],
    url: yarl.URL,
    options: Mapping[str, Any],
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Provide the last reply to a request. `session_options` are those that made `session`."""
    options = dict(options)
    follows, most = options.pop("allow_redirects", True), options.pop("max_redirects", _MOST)
    requote, at_home = session.requote_redirect_url, True
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(most + 1):
            async with session.get(url, allow_redirects=False, **options) as reply:
                if not follows or reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    yield reply
                    return
                target = url.join(yarl.URL(reply.headers["Location"], encoded=not requote))
            options.pop("params", None)  # the new URL is complete
            if _is_same_origin(url, target):
                if url.user is not None and target.user is None:
                    target = target.with_user(url.user).with_password(url.password)
            elif at_home:
                # A session adds its own headers, cookies and login to every request.
                bare = aiohttp.ClientSession(
                    connector=session.connector,
                    connector_owner=False,
                    trust_env=session.trust_env,
                    **{key: session_options[key] for key in _PROXY if key in session_options},
                )
                session, at_home = await stack.enter_async_context(bare), False
                options = _without_credentials(options)
            url = target
    raise ValueError(f"the server redirects more than {most} times")


def _is_same_origin(old: yarl.URL, new: yarl.URL) -> bool:
    if old.host != new.host:
        return False
    ends = (old.scheme, old.port), (new.scheme, new.port)
    return ends[0] == ends[1] or ends == (("http", 80), ("https", 443))


def _without_credentials(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: options[key] for key in _OPTIONS if key in options}
    headers = options["headers"]
    kept["headers"] = {name: headers[name] for name in headers if name.lower() in _HEADERS}
    return kept
