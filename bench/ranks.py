"""Two gloo ranks restore what four have saved, with the exchange and without."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

import gpuckpt

from .measure import digest, duration, print_header, print_row, timed, verdict
from .workloads import Workload, sharded, transformer

_RANKS = 2
_TARGET = 2  # times the speed of dcp.load, for the default
_PEER = "dcp.load"


class _Outcome(NamedTuple):
    seconds: float
    fetched: int  # by all ranks: what the server has sent, or else what they report
    extra: int  # the most that one rank's memory has grown


def _timed(load: Callable[[], Any], sent: Callable[[], int]) -> _Outcome:
    import torch
    import torch.distributed as dist

    def load_everywhere() -> Any:
        report = load()
        dist.barrier()
        return report

    gc.collect()
    gc.freeze()  # else a contender may be charged for a walk over torch's modules
    before = sent()  # this waits for all ranks
    timing, report = timed(load_everywhere)
    read, extra = torch.tensor(report.bytes_read if report else 0), torch.tensor(timing.peak_bytes)
    dist.all_reduce(read)
    dist.all_reduce(extra, dist.ReduceOp.MAX)
    return _Outcome(timing.seconds, sent() - before or int(read), int(extra))


def _reshard(workload: Workload, folder: Path, repeats: int) -> dict[tuple[str, str], _Outcome]:
    import torch.distributed.checkpoint as dcp

    from tests.ranks import served

    state = sharded(workload.tensors(), -1)
    parts = {name: tensor.to_local() for name, tensor in state.items()}
    expected, restore = digest(parts), partial(gpuckpt.torch.restore, state)
    with served(folder) as (url, sent):
        loaders = {
            ("disk", _PEER): partial(dcp.load, state, checkpoint_id=folder),
            ("disk", "off (auto)"): partial(restore, folder),
            ("disk", "on"): partial(restore, folder, exchange=True),
            ("HTTP on loopback", "off"): partial(restore, url, exchange=False),
            ("HTTP on loopback", "on (auto)"): partial(restore, url),
        }
        runs: dict[tuple[str, str], list[_Outcome]] = {key: [] for key in loaders}
        for key, load in [*loaders.items()] * repeats:
            for part in parts.values():
                part.zero_()
            runs[key].append(_timed(load, sent))
            if digest(parts) != expected:
                raise SystemExit(f"{key} gives wrong values")
    return {
        key: median_high(each)._replace(extra=max(o.extra for o in each))
        for key, each in runs.items()
    }


def report(folder: Path, tiny: bool, repeats: int) -> None:
    from tests.ranks import on_ranks

    workload = Workload(transformer(18), "dcp").sized(tiny)
    outcomes = on_ranks(_RANKS, _reshard, workload, workload.write(folder / "in"), repeats)[0]
    peer = outcomes.pop(("disk", _PEER)).seconds
    title = f"4 ranks' rows into {_RANKS} ranks' columns, {workload.nbytes / 1e9:.2f} GB"
    columns = "Exchange", "gpuckpt", f"{_PEER} from disk", "Speed-up", "Target", "Met"
    print_header(title, *columns, "Read in all", "Extra MiB a rank")
    for (source, exchange), (seconds, fetched, extra) in outcomes.items():
        has_target = source == "disk" and "auto" in exchange
        print_row(
            f"from {source}",
            exchange,
            duration(seconds),
            duration(peer),
            f"{peer / seconds:.2f}x",
            f"{_TARGET}x" * has_target,
            verdict(peer / seconds >= _TARGET) * has_target,
            f"{fetched / workload.nbytes:.2f}x",
            extra >> 20,
        )
