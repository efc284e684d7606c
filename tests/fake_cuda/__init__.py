"""A CUDA runtime in Python, so that the real CuPy runs with no GPU.

Device memory is host memory filled with a poison byte. A stream is a queue whose work runs only
when something waits for it (or, with `shuffle`, at random moments), so a missing wait gives wrong
data. A launch runs the g++ build of the kernel's source.
"""

from .hooks import install
from .runtime import Runtime, build_emulator

__all__ = ["Runtime", "build_emulator", "install"]
