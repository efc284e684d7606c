"""Time loads to a GPU, and print each result beside its target: python -m bench.gpu"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import cupy
import pynvml

from . import gpu_kernel, gpu_loads, gpu_peers
from .measure import machine

# Each step takes the checkpoints' folder and `tiny`.
STEPS = {
    "rates": gpu_loads.rates,
    "first": gpu_loads.first,
    "kernel": gpu_kernel.kernel,
    "peers": partial(gpu_peers.race, ["safetensors", "dcp"], False),
    "ready": gpu_peers.race_ready,
    "pretrained": gpu_peers.race_pretrained,
    "sweep": gpu_loads.sweep,
    "peers-experts": partial(gpu_peers.race, ["safetensors-experts"], False),
    "peers-cold": partial(gpu_peers.race, ["safetensors"], True),
}


def _card() -> str:
    try:
        pynvml.nvmlInit()
        bus = cupy.cuda.runtime.deviceGetPCIBusId(0)
        return pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByPciBusId(bus))
    except pynvml.NVMLError:
        return "a device that NVML does not know"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument(
        "--folder", type=Path, help="keep the checkpoints here, 8.4 GB each, and use them again"
    )
    parser.add_argument("--tiny", action="store_true", help="only check that the steps run")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {', '.join(sorted(unknown))}")
    caveat = "; tiny inputs, whose times mean nothing" if arguments.tiny else ""
    print(f"{_card()}; {machine()}{caveat}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        root = str((arguments.folder or Path(temporary)).resolve())
        for name in arguments.steps or STEPS:
            STEPS[name](root, arguments.tiny)
            cupy.get_default_memory_pool().free_all_blocks()  # for the next step's processes


if __name__ == "__main__":
    main()
