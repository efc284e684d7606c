"""Says which build of CuPy to install."""

import re
import sys
from importlib import metadata

from . import nvml


def install_command() -> str:
    """CuPy shares CUDA's libraries with torch and JAX, so their version outranks the driver's."""
    major = _of_torch() or _of_jax() or nvml.cuda_major() or 13
    major = min(max(major, 12), 13)
    return f"`pip install cupy-cuda{major}x 'cuda-toolkit[nvrtc,cudart]=={major}.*'`"


def _of_torch() -> int | None:
    if torch := sys.modules.get("torch"):
        return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    try:
        return _major(" ".join([metadata.version("torch"), *(metadata.requires("torch") or ())]))
    except metadata.PackageNotFoundError:
        return None


def _of_jax() -> int | None:
    names = (distribution.name or "" for distribution in metadata.distributions())
    return _major(" ".join(name for name in names if re.fullmatch(r"jax.cuda\d+.plugin", name)))


def _major(text: str) -> int | None:
    """Find it in names such as 2.9.1+cu128, nvidia-cudnn-cu13 and jax-cuda12-plugin."""
    match = re.search(r"[-+_]cu(?:da)?(1[0-9])", text)
    return int(match[1]) if match else None
