"""A checkpoint's metadata, as it is written and compared."""

import json
from collections.abc import Mapping
from typing import Any

# transformers asks safetensors files for this label, so it is written unless there is another.
DEFAULT_LABEL = {"format": "pt"}


def significant(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return as text the items that say something, which the default label does not."""
    return {
        key: str(value) if isinstance(value, str) else json.dumps(value, default=repr)
        for key, value in metadata.items()
        if (key, value) not in DEFAULT_LABEL.items()
    }


def checked(metadata: Mapping[str, str]) -> dict[str, str]:
    """Check a `metadata=` argument, and return its significant items."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata maps str to str, so it cannot be a {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            kinds = f"{type(key).__name__} to {type(value).__name__}"
            raise TypeError(f"metadata {key!r}: metadata maps str to str, not {kinds}")
    return significant(metadata)
