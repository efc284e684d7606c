"""Turns a path or a URL into its store."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

from ..core.errors import CheckpointError
from .store import LOCAL, Store

_URL = re.compile(r"(?i)\s*([a-z][a-z0-9+]+)://")  # taken for a local path, it would be printed
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
# What follows a colon in front of the first slash is a port, or else the start of a password.
_BROKEN_LOGIN = re.compile(r"[^/@\[]*:(?![0-9]*(?:[/?#]|$))[^/@]*(?:[/?#]|$)")


def store_of(
    path: str, options: Mapping[str, Any] | None, usual: Sequence[str]
) -> tuple[Store, str]:
    """Return the store, and the path as that store and messages know it: without secrets.

    A store that cannot list a folder asks for the `usual` names in it.
    """
    if not (start := _URL.match(path)):
        return LOCAL, path
    scheme, rest = start[1].lower(), path[start.end() :]
    path = f"{scheme}://{rest}"
    if scheme == "file":
        return LOCAL, rest
    if "@" in rest and scheme != "hf" and _BROKEN_LOGIN.match(rest):
        raise ValueError(
            "the URL's password holds '/', '?' or '#'; write those as %2F, %3F and %23"
        )
    try:
        if scheme in ("http", "https"):
            from .web import WebStore

            # urlsplit refuses some characters in a login, with an error that repeats it.
            rest = re.sub("^[^/?#]*@", lambda login: quote(login[0], "%:@"), rest)
            url = urlsplit(f"{scheme}://{rest}")
            store = WebStore(url, _configured(options, "http", "https"), usual)
            return store, store.given
        if "@" in rest.partition("/")[0] or re.search(
            r"(?i)\?.*(?:signature|credential|token|sig)=", rest
        ):
            raise ValueError("give credentials in storage_options, not in the URL")
        if scheme == "hf" and not rest.startswith("buckets/"):  # a bucket has no commits
            from .hub import HubStore

            return HubStore(path, _configured(options, "hf")), path
        import fsspec

        if fsspec.get_filesystem_class(scheme).__module__ == "s3fs.core":
            from .s3 import S3Store

            return S3Store(path, options or {}, usual), path
        from .buckets import BucketStore

        return BucketStore(path, options or {}, usual), path
    except ImportError:
        packages = f"fsspec urllib3 {_PACKAGES.get(scheme, '')}".rstrip()
        raise CheckpointError(
            f"{scheme}:// paths need more packages: pip install {packages}"
        ) from None


def _configured(options: Mapping[str, Any] | None, *protocols: str) -> dict[str, Any]:
    """Add the defaults from fsspec's variables and files, as its own file systems do."""
    from fsspec.config import conf

    defaults = {key: value for name in protocols for key, value in conf.get(name, {}).items()}
    return {**defaults, **(options or {})}
