"""The CUDA device. Importing this package imports CuPy.

    file --read, CRC--> pinned slot --copies--> results                       plain copies
                                    --one copy--> staging --one launch--> results    the rest

CuPy's own kernels are not used, only its memory, streams and launches.
"""

from .device import CudaDevice, as_array

__all__ = ["CudaDevice", "as_array"]
