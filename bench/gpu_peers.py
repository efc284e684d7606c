"""Time one loader on a GPU, in a process of its own: python -m bench.gpu_peers NAME PATH

A peer that crashes or hangs then costs only its own row. It prints the best time in seconds.
"""

import sys
import time
from functools import partial
from pathlib import Path

import gpuckpt

from . import peers
from .measure import digest

_DEVICE = "cuda:0"
PEERS = {
    "safetensors": peers.safetensors,
    "fastsafetensors": peers.fastsafetensors,
    "Run:ai Model Streamer": peers.runai,
    "InstantTensor": peers.instanttensor,
}


def main(name: str, path: Path) -> None:
    import torch

    with gpuckpt.open(path) as ckpt:
        shapes = {name: info.shape for name, info in ckpt.items()}
        sample = digest(ckpt.load(list(shapes)[::17], device="cpu"))
    others = {"gpuckpt": gpuckpt.torch.load, "dcp.load": partial(peers.dcp_load, shapes=shapes)}
    load, times = (PEERS | others)[name], []
    for _ in range(3):
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        start = time.perf_counter()
        tensors = load(path, device=_DEVICE)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if tensors.keys() != shapes.keys() or digest({n: tensors[n] for n in sample}) != sample:
            raise SystemExit("its values are wrong")
        del tensors
    print(min(times))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
