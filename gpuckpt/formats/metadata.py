"""A checkpoint's metadata, as it is written and compared."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

# transformers asks safetensors files for this label, so it is written unless there is another.
DEFAULT_LABEL = {"format": "pt"}


def significant(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return as text the items that say something, which the default label does not."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, default=repr)
        for key, value in metadata.items()
        if (key, value) not in DEFAULT_LABEL.items()
    }


def joined(shards: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Merge each path's metadata. A value that differs from the first is kept as "FILE:KEY"."""
    merged: dict[str, Any] = {}
    for path, metadata in shards:
        for key, value in metadata.items():
            first = merged.setdefault(key, value)
            if first is not value and first != value:
                merged[f"{os.path.basename(path)}:{key}"] = value
    return merged


def checked(metadata: Mapping[str, str]) -> dict[str, str]:
    """Check a `metadata=` argument, and return its significant items."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata maps str to str, so it cannot be a {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            kinds = f"{type(key).__name__} to {type(value).__name__}"
            raise TypeError(f"metadata {key!r}: metadata maps str to str, not {kinds}")
    return significant(metadata)
