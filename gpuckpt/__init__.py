"""Restore sharded, sliced checkpoints straight into GPU memory."""

import importlib
from typing import TYPE_CHECKING, Any

from .core.errors import CheckpointError, DeviceError

if TYPE_CHECKING:
    from .api.checkpoint import Checkpoint, TensorInfo, join, load, open
    from .api.converting import convert
    from .api.iterating import iterate
    from .api.restoring import restore
    from .api.saving import save
    from .mapping.report import Report
    from .mapping.rules import Rule

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "CheckpointError",
    "DeviceError",
    "Report",
    "Rule",
    "TensorInfo",
    "convert",
    "iterate",
    "join",
    "load",
    "open",
    "restore",
    "save",
]

# These are imported on first use, since every vLLM process imports this package for its plugin.
_MODULES = {
    "Checkpoint": "api.checkpoint",
    "TensorInfo": "api.checkpoint",
    "join": "api.checkpoint",
    "load": "api.checkpoint",
    "open": "api.checkpoint",
    "Report": "mapping.report",
    "Rule": "mapping.rules",
    "restore": "api.restoring",
    "iterate": "api.iterating",
    "save": "api.saving",
    "convert": "api.converting",
}


def __getattr__(name: str) -> Any:
    if name in ("jax", "tf", "torch", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    if name in _MODULES:
        found = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
        return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
