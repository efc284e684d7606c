"""Restore sharded, sliced checkpoints straight into GPU memory."""

from .checkpoint import Checkpoint, TensorInfo, load, open
from .errors import CheckpointError, DeviceError
from .saving import save

__version__ = "0.1.0"
__all__ = ["Checkpoint", "CheckpointError", "DeviceError", "TensorInfo", "load", "open", "save"]
