"""Show the GPUs, their free memory and PCIe links, and why each is or is not usable."""

import argparse
import os
import platform
from importlib import metadata

from .. import __version__, devices
from ..core.errors import DeviceError
from ..core.text import size_text, table
from ..devices import nvml
from .terminal import OK

_LANE_RATES = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}  # GB/s, by generation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    cupy = [d for d in metadata.distributions() if (d.name or "").startswith("cupy")]
    rows = [
        ("gpuckpt", f"{__version__}, on Python {platform.python_version()}"),
        ("CuPy", ", ".join(f"{d.name} {d.version}" for d in cupy) or "not installed"),
        ("driver", nvml.driver_version() or "none (NVML finds no NVIDIA driver)"),
    ]
    variables = ("GPUCKPT_DEVICE", "CUDA_VISIBLE_DEVICES")
    rows += [(name, repr(os.environ[name])) for name in variables if name in os.environ]
    try:
        # NVML and CUDA may number the devices differently, so they are matched by bus address.
        visible = {_address(bus): index for index, bus in enumerate(devices.gpu_bus_ids())}
        hidden = "not usable: CUDA does not see it; check CUDA_VISIBLE_DEVICES"
    except DeviceError as error:
        visible, hidden = {}, "not usable"
        rows.append(("CUDA", f"not usable: {error}"))
    for number, gpu in enumerate(nvml.gpus()):
        index = visible.pop(_address(gpu.bus_id or ""), None)
        rows += [(f"GPU {number}", gpu.name or "unnamed"), *_details(gpu)]
        rows.append(("  status", hidden if index is None else _status(index)))
    rows += [(f"cuda:{index}", _status(index)) for index in visible.values()]
    try:
        rows.append(("device auto", devices.choose("auto").name))
    except DeviceError as error:
        rows.append(("device auto", f"fails: {error}"))
    print(table(rows))
    return OK


def _address(bus_id: str) -> str:
    return bus_id.lower()[-12:]  # NVML writes the domain with eight digits, and CUDA with four


def _status(index: int) -> str:
    try:
        return f"usable as {devices.choose(f'cuda:{index}').name}"
    except DeviceError as error:
        return f"not usable: {error}"


def _details(gpu: nvml.Gpu) -> list[tuple[str, str]]:
    memory = "unknown"
    if gpu.free_bytes is not None and gpu.total_bytes is not None:
        memory = f"{size_text(gpu.free_bytes)} free of {size_text(gpu.total_bytes)}"
    link = f"{_link(*gpu.link)} now, {_link(*gpu.best_link)} at best"
    return [("  memory", memory), ("  PCIe", link)]


def _link(generation: int | None, lanes: int | None) -> str:
    if not generation or not lanes:
        return "unknown"
    rate = f" ({_LANE_RATES[generation] * lanes:.0f} GB/s)" if generation in _LANE_RATES else ""
    return f"gen {generation} x{lanes}{rate}"
