"""Turns a `device=` argument, or an array, into its device. CuPy is imported only on demand."""

import os
import re
import sys
import warnings
from functools import cache
from typing import Any

import numpy as np

from ..core.dtypes import Array
from ..core.errors import DeviceError
from . import nvml
from .base import Device
from .host import HOST

__all__ = ["HOST", "Device", "choose", "forced", "gpu_bus_ids", "is_cupy", "owner"]


def choose(device: str) -> Device:
    """Return the device for "auto", "cpu", "cuda" or "cuda:N"."""
    origin = "device"
    if device == "auto":
        device, origin = forced(), "GPUCKPT_DEVICE"
    if device == "cpu":
        return HOST
    if device == "auto":
        # A child cannot use the CUDA context that it inherits by a fork.
        usable = _has_gpu() and _cuda_process() == os.getpid()
        return _cuda(_cupy().cuda.runtime.getDevice()) if usable else HOST
    match = re.fullmatch(r"cuda(?::([0-9]+))?", device) if isinstance(device, str) else None
    if not match:
        kind = ValueError if isinstance(device, str) else TypeError
        raise kind(f"{origin} must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return _cuda(int(match[1]) if match[1] else _cupy().cuda.runtime.getDevice())


def forced() -> str:
    """Return the device that the environment puts in the place of "auto"."""
    return os.environ.get("GPUCKPT_DEVICE") or "auto"


def owner(array: Array) -> Device:
    """Return the device that holds a numpy or CuPy array."""
    if isinstance(array, np.ndarray):
        return HOST
    if not is_cupy(array):
        raise TypeError(f"expected a numpy or CuPy array, not {type(array).__name__}")
    return _cuda(array.device.id)


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def gpu_bus_ids() -> list[str]:
    """Return each CUDA device's PCI address, or raise DeviceError to say why there is none."""
    runtime = _cupy().cuda.runtime
    return [runtime.deviceGetPCIBusId(index) for index in range(runtime.getDeviceCount())]


@cache
def _cupy() -> Any:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            from .installing import install_command

            raise DeviceError(f"CuPy is not installed; run {install_command()}") from None
        hint = "; set CUPY_CACHE_DIR to a writable folder" if isinstance(error, OSError) else ""
        raise DeviceError(f"CuPy fails to import: {error}{hint}") from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        absent = "" if cupy.cuda.runtime.driverGetVersion() else "no NVIDIA driver is installed: "
        raise DeviceError(f"CUDA has no usable device: {absent}{error}") from None
    _cuda_process()
    return cupy


@cache
def _cuda_process() -> int:
    """Return the id of the process that started CUDA."""
    return os.getpid()


@cache
def _cuda(index: int) -> Device:
    if index >= (count := _cupy().cuda.runtime.getDeviceCount()):
        raise DeviceError(f"there is no cuda:{index}; CUDA sees {count} device(s)")
    from .cuda import CudaDevice

    return CudaDevice(index)


@cache
def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # Without a driver, importing CuPy would only add a second to every start.
    if "cupy" not in sys.modules and not nvml.has_driver():
        return False
    try:
        _cuda(_cupy().cuda.runtime.getDevice())
    except RuntimeError as error:  # ours, or CuPy's in a child of a process that had started CUDA
        if nvml.gpus():
            warnings.warn(f"gpuckpt is loading to the CPU, not the GPU: {error}", stacklevel=2)
        return False
    return True
