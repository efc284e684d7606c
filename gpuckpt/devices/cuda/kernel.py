"""Builds `kernels/scatter.cu` in the background, with only the casts that a run needs."""

import threading
from importlib import resources
from typing import Any

import cupy

from ...core.errors import DeviceError
from .copy_table import THREADS, Table

SOURCE = (resources.files("gpuckpt") / "kernels" / "scatter.cu").read_text("utf-8")


def options(casts: int) -> tuple[str, ...]:
    """`casts` has a bit for each conversion; see `copy_table.casts_of`."""
    return "--std=c++17", f"-DCASTS={casts}", f"-DSCATTER=scatter_{casts}"


class Kernel:
    def __init__(self, device: int, casts: int) -> None:
        self.casts, self._device = casts, device
        self._kernel = cupy.RawKernel(SOURCE, f"scatter_{casts}", options(casts))
        self._function: Any = None
        self._built = threading.Event()
        self.failure: str | None = None
        # It is no daemon, since a process that ends in the middle of NVRTC may crash.
        threading.Thread(target=self._build, name="gpuckpt compiler", daemon=False).start()

    def _build(self) -> None:
        try:
            cupy.cuda.runtime.setDevice(self._device)
            self._function = self._kernel.kernel
        except Exception as error:
            self.failure = f"the kernel does not build for cuda:{self._device}: {error}"
        finally:
            self._built.set()

    def is_ready(self) -> bool:
        return self._built.is_set() and not self.failure

    def wait(self) -> None:
        self._built.wait()
        if self.failure:
            raise DeviceError(self.failure)

    def launch(self, address: int, table: Table, overflow: int, stream: Any) -> None:
        if self._function is None:
            self.wait()
        arguments = address, table.copies, overflow  # CuPy passes an int as 64 bits
        self._function((table.blocks,), (THREADS,), arguments, stream=stream)


class Kernels:
    """The builds for one device."""

    def __init__(self, device: int) -> None:
        self._device, self._lock = device, threading.Lock()
        self._builds: list[Kernel] = []

    def building(self, casts: int) -> Kernel:
        """Return a kernel that has these casts. It may not be ready yet."""
        with self._lock:
            for kernel in self._builds:
                if kernel.casts & casts == casts and not kernel.failure:
                    return kernel
            self._builds.append(Kernel(self._device, casts))
            return self._builds[-1]
