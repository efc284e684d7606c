"""Runs a function on several ranks, on loopback."""

import contextlib
import datetime
import os
import pickle
import tempfile
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

from tests.servers import http_server

# These take seconds, so one clean process imports them, and the ranks are forked from it.
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


def _rank_main(rank, count, backend, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        torch.cuda.set_device(rank)  # it takes a card for each rank
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    store = f"file://{folder}/store"
    dist.init_process_group(backend, store, limit, count, rank)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *arguments, backend="gloo"):
    """Return what each rank's call returns."""
    with tempfile.TemporaryDirectory() as folder:
        shared = count, backend, folder, function, arguments
        torch.multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
        # An import may start CUDA's driver, which does not survive a fork.
        method = "spawn" if torch.cuda.is_available() else "forkserver"
        torch.multiprocessing.start_processes(_rank_main, shared, count, start_method=method)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


@contextlib.contextmanager
def served(folder):
    """Serve a folder from rank 0. Gives its URL, and a collective that counts the bytes sent."""
    with contextlib.ExitStack() as stack:
        server = None if dist.get_rank() else stack.enter_context(http_server(folder))

        def from_server(question):
            dist.barrier()
            answer = [server and question()]
            dist.broadcast_object_list(answer)
            return answer[0]

        yield from_server(lambda: server.url), lambda: from_server(lambda: server.faults.sent)
        dist.barrier()
