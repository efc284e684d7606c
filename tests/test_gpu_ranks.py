"""Meshes on GPUs: one NCCL rank, two gloo ranks on one card, and two NCCL ranks if there are two.

torch cannot use the fake runtime, so without a GPU the same scenarios run on the CPU.
"""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gpuckpt
import gpuckpt.torch
from gpuckpt import CheckpointError, Rule
from gpuckpt.engine.team import Message
from gpuckpt.torch.ranks import team_of
from tests.ranks import on_ranks
from tests.support import flip

# Odd sizes give two ranks unequal shares, and each share is large enough for a copy of its own.
TABLE = np.random.default_rng(0).random((2049, 515), np.float32)


def share(whole, axis):
    return whole if axis is None else whole.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def blank(mesh, whole, axis, device):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    part = torch.full(share(whole, axis).shape, -1, dtype=whole.dtype, device=device)
    placement = Replicate() if axis is None else Shard(axis)
    return DTensor.from_local(part, mesh, [placement], shape=whole.shape, stride=whole.stride())


def scenarios(folder, device):
    return [restores(folder, device, exchange) for exchange in (False, True)]


def restores(folder, device, exchange):
    from torch.distributed.device_mesh import DeviceMesh

    if device == "cuda" and dist.get_backend() == "gloo":
        torch.cuda.set_device(0)
    # Beside a GPU, `init_device_mesh` may add NCCL, which refuses two ranks on one card.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    table = torch.from_numpy(TABLE)

    def restored(source, whole, axis, rules=None, start_on=device):
        state = {"w": blank(mesh, whole, axis, start_on)}
        try:
            gpuckpt.torch.restore(state, folder / source, rules, exchange=exchange)
        except CheckpointError as error:
            return str(error)
        part = state["w"].to_local()
        return part.device.type, torch.equal(part.cpu(), share(whole, axis))

    streamed = dict(gpuckpt.torch.iterate(folder / "sliced", device=device, group=dist.group.WORLD))
    turned = table.T.contiguous().to(torch.bfloat16)
    return {
        "rows": restored("whole", table, 0),
        "columns": restored("whole", table, 1),
        "replicas": restored("whole", table, None),
        "rows of column slices": restored("sliced", table, 0),
        "meta": restored("whole", table, 0, start_on="meta"),
        "transposed and cast": restored("whole", turned, 0, [Rule("w", permute=(1, 0))]),
        "iterate": (streamed["w"].device.type, torch.equal(streamed["w"].cpu(), table)),
        "corrupt": restored("corrupt", table, 0),
        "after a failure": restored("whole", table, 0),
    }


@pytest.mark.parametrize(
    ("backend", "count", "place"),
    [("nccl", 1, "cuda"), ("nccl", 2, "cuda"), ("gloo", 2, "cuda"), ("gloo", 2, "cpu")],
)
def test_each_rank_gets_its_share_or_all_fail(tmp_path, pytestconfig, backend, count, place):
    if place == "cuda" and not pytestconfig.getoption("--gpu"):
        pytest.skip("torch cannot use the fake runtime")
    if backend == "nccl" and torch.cuda.device_count() < count:
        pytest.skip("NCCL takes a card for each rank")
    gpuckpt.save(tmp_path / "whole", {"w": TABLE})
    gpuckpt.save(tmp_path / "sliced", {"w": TABLE}, partitions={"w": (1, 3)})
    gpuckpt.save(tmp_path / "corrupt", {"w": TABLE})
    flip(tmp_path / "corrupt.data-00000-of-00001", TABLE.nbytes - 5)  # in the last rank's rows
    ranks = on_ranks(count, scenarios, tmp_path, place, backend=backend)
    assert len(ranks) == count
    for found in itertools.chain(*ranks):
        assert "checksum mismatch" in found.pop("corrupt")
        assert found == dict.fromkeys(found, (place, True))


def sent_to_itself(boxes_on):
    team, device = team_of(None, or_all=True), gpuckpt.devices.choose(boxes_on)
    team.meet("start", None)
    wire, sent = team.wire([device], True), torch.arange(256, dtype=torch.uint8)
    wire.reserve(256, 64)
    wire._boxes[:256] = sent
    wire.connect()
    wire.swap([Message(0, 16, 48), Message(0, 128, 160)], [Message(0, 0, 32), Message(0, 32, 64)])
    return wire.joins_gpus, wire.device is device, wire.fetch(64).tolist()


@pytest.mark.parametrize("boxes_on", ["cuda:0", "cpu"])
@pytest.mark.parametrize("place", ["cuda"])
def test_nccl_carries_messages_on_one_card(pytestconfig, place, boxes_on):
    if not pytestconfig.getoption("--gpu"):
        pytest.skip("torch cannot use the fake runtime")
    expected = True, True, [*range(16, 48), *range(128, 160)]
    assert on_ranks(1, sent_to_itself, boxes_on, backend="nccl") == [expected]
