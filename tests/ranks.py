"""Runs a function on several gloo ranks, on loopback."""

import datetime
import os
import pickle
import tempfile
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing


def _rank_main(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, limit, count, rank)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *arguments):
    """Return what each rank's call returns."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (count, folder, function, arguments), count)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
