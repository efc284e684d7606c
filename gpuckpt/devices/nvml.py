"""What the NVIDIA driver says about the machine. It needs no CuPy, and may answer nothing."""

import ctypes
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    """A device as NVML sees it. What a virtual machine hides is None."""

    name: str | None
    bus_id: str | None
    free_bytes: int | None
    total_bytes: int | None
    link: tuple[int | None, int | None]  # PCIe generation and lanes; an idle link slows down
    best_link: tuple[int | None, int | None]


def _ask(function: str, *arguments: Any) -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError:
        return None


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def driver_version() -> str | None:
    version: str | None = _ask("nvmlSystemGetDriverVersion")
    return version


def cuda_major() -> int | None:
    """Return the newest major version of CUDA that the driver supports."""
    version: int | None = _ask("nvmlSystemGetCudaDriverVersion")
    return version and version // 1000


def gpus() -> list[Gpu]:
    count = _ask("nvmlDeviceGetCount") or 0
    handles = [_ask("nvmlDeviceGetHandleByIndex", index) for index in range(count)]
    return [_describe(handle) for handle in handles if handle is not None]


def _describe(handle: Any) -> Gpu:
    def get(what: str) -> Any:
        return _ask(f"nvmlDeviceGet{what}", handle)

    memory, pci = get("MemoryInfo"), get("PciInfo")
    return Gpu(
        get("Name"),
        pci and pci.busId,
        memory and memory.free,
        memory and memory.total,
        (get("CurrPcieLinkGeneration"), get("CurrPcieLinkWidth")),
        (get("MaxPcieLinkGeneration"), get("MaxPcieLinkWidth")),
    )
