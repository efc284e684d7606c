"""DTensors on four gloo ranks. One launch runs every scenario, as starting ranks is slow."""

import functools
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import gpuckpt
import gpuckpt.torch
from gpuckpt import Rule
from gpuckpt.storage.files import File
from tests.ranks import on_ranks
from tests.support import flip


def network(hidden=24):
    return nn.Sequential(nn.Linear(10, hidden), nn.ReLU(), nn.Linear(hidden, 7), nn.Linear(7, 2))


def weights(hidden=24):
    torch.manual_seed(0)
    return network(hidden).state_dict()


def parallel(style, model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if "tp" in style:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, square["tp"] if "fsdp" in style else line, plan)
    if style != "tp":
        fully_shard(model, mesh={"fsdp": line, "hybrid": square, "fsdp+tp": square["dp"]}[style])
    return model


def restores_exactly(folder, style, source, meta=False, hidden=24, exchange=False):
    with torch.device("meta" if meta else "cpu"):
        model = network(hidden)
    rules = [Rule(r".*weight", permute=(1, 0))] if source == "transposed" else None
    gpuckpt.torch.restore(parallel(style, model), folder / source, rules, exchange=exchange)
    expected, plain = weights(hidden), network(hidden)
    plain.load_state_dict(expected)
    gathered = {
        n: t.full_tensor() if hasattr(t, "full_tensor") else t
        for n, t in model.state_dict().items()
    }
    inputs = torch.ones(3, 10)
    with torch.no_grad():
        runs = hidden != 24 or torch.allclose(model(inputs), plain(inputs), atol=1e-6)
    return runs and all(torch.equal(gathered[name], expected[name]) for name in expected)


def failure(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def table(placement, shape=(4001, 64), mesh=(4,)):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import zeros

    return {"w": zeros(*shape, device_mesh=init_device_mesh("cpu", mesh), placements=placement)}


STYLES = ["fsdp", "tp", "hybrid", "fsdp+tp"]
SOURCES = ["v2", "v1", "model.safetensors", "dcp", "transposed"]
STEPPED = ["v2", "v1", "model.safetensors", "dcp"]
TABLE = np.arange(4001 * 64, dtype="f4").reshape(4001, 64)


def scenarios(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    restore, rank = gpuckpt.torch.restore, dist.get_rank()
    torch.manual_seed(0)
    dcp.save(parallel("fsdp+tp", network()).state_dict(), checkpoint_id=folder / "dcp")
    found = {(s, source): restores_exactly(folder, s, source) for s in STYLES for source in SOURCES}
    found |= {(style, "meta"): restores_exactly(folder, style, "v2", meta=True) for style in STYLES}
    found |= {
        (style, "uneven"): restores_exactly(folder, style, "odd", hidden=11) for style in STYLES
    }

    for style, source in zip(STYLES, SOURCES[1:]):
        found[style, "exchanged"] = restores_exactly(folder, style, source, exchange=True)
    state = {"w": table([Shard(1)], (4100, 64))["w"].to("meta")}
    restore(state, folder / "table", [Rule("w", resize=True, fill=7)], exchange=True)
    found["grown"] = np.array_equal(
        state["w"].full_tensor(), np.pad(TABLE, [(0, 99), (0, 0)], constant_values=7)
    )

    sizes, read_into = [], File.read_into
    File.read_into = lambda *a: sizes.append(a[3]) or read_into(*a)
    for name, state in [("rows", table([Shard(0)])), ("columns", table([Shard(1)]))]:
        sizes.clear()
        report = restore(state, folder / "table")
        right = np.array_equal(state["w"].full_tensor(), TABLE)
        found[name] = right, sum(sizes), report.bytes_read, report.bytes
    sizes.clear()
    state = table([Shard(0)], (1000, 64))
    restore(state, folder / "table", [Rule("w", region="[500:1500]")])
    found["part"] = np.array_equal(state["w"].full_tensor(), TABLE[500:1500]), sum(sizes)

    state = table([Shard(0)], (TABLE.size,))
    restore(state, folder / "table", [Rule("w", reshape=True)])
    found["reshaped"] = np.array_equal(state["w"].full_tensor(), TABLE.reshape(-1))

    layouts = {"rows": [Shard(0)], "columns": [Shard(1)], "replicas": [Replicate(), Shard(0)]}
    for name, placement in layouts.items():
        state = table(placement, mesh=(2, 2) if placement[1:] else (4,))
        found["corrupt", name] = failure(lambda: restore(state, folder / "corrupt" / "table"))  # noqa: B023
        one = folder / ("corrupt" if rank == 1 else "") / "table"
        found["one copy", name] = failure(lambda: restore(state, one))  # noqa: B023
    state, rules = table([Shard(0)], (100, 64)), [Rule("w", region="[3900:4000]")]
    found["corrupt", "unneeded"] = failure(
        lambda: restore(state, folder / "corrupt" / "table", rules)
    )
    state = table([Shard(0)])
    found["absent"] = failure(lambda: restore(state, folder / ("absent" if rank == 2 else "table")))
    found["other"] = failure(
        lambda: restore(state, folder / ("other" if rank == 2 else "") / "table")
    )
    for source in STEPPED:
        for verify in (True, False):
            for name, place in [("steps", f"step{int(rank == 2)}"), ("copies", f"copy{rank % 2}")]:
                state, path = table([Shard(0)], (400, 64)), folder / place / source
                error = failure(functools.partial(restore, state, path, verify=verify))
                found[name, source, verify] = error, bool(state["w"].to_local().any())
    found["partial"] = failure(lambda: restore(table([Partial()]), folder / "table"))
    odd = [_StridedShard(0, split_factor=3)]
    found["strided"] = failure(lambda: restore(table(odd, (24, 64)), folder / "table"))
    found["alone"] = rank or failure(lambda: restore(network(), folder / "v2"))
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    arrays = {name: tensor.numpy() for name, tensor in weights().items()}
    parts = {"0.weight": (3, 2), "2.weight": (1, 5)}
    gpuckpt.save(folder / "v2", arrays, partitions=parts, shards=2)
    gpuckpt.save(folder / "v1", arrays, "tf-v1", partitions=parts)
    gpuckpt.save(folder / "model.safetensors", arrays)
    gpuckpt.save(folder / "transposed", {name: array.T for name, array in arrays.items()})
    gpuckpt.save(folder / "odd", {name: tensor.numpy() for name, tensor in weights(11).items()})
    for place, array in [("", TABLE), ("corrupt", TABLE), ("other", TABLE + 1)]:
        gpuckpt.save(folder / place / "table", {"w": array})
    flip(folder / "corrupt" / "table.data-00000-of-00001", 2001 * 256 + 5)  # in rank 1's rows
    for step in (0, 1):
        save_step(folder / f"step{step}", TABLE[:400] + step)
        shutil.copytree(folder / "step0", folder / f"copy{step}")
    return on_ranks(4, scenarios, folder)


def save_step(folder, array):
    """Save a slice for each rank where the format can, so that no two ranks share a checksum."""
    import torch.distributed.checkpoint as dcp

    gpuckpt.save(folder / "v2", {"w": array}, partitions={"w": (4, 1)})
    gpuckpt.save(folder / "v1", {"w": array}, "tf-v1", partitions={"w": (4, 1)}, shards=4)
    gpuckpt.save(folder / "model.safetensors", {"w": array})
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.save({"w": torch.from_numpy(array)}, checkpoint_id=folder / "dcp")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("source", STEPPED)
def test_ranks_may_open_copies_but_not_different_steps(ranks, source, verify):
    for found in ranks:
        assert found["copies", source, verify] == (None, True)
        error, written = found["steps", source, verify]
        assert all(text in error for text in ("different checkpoints", "step0", "step1"))
        assert not written


@pytest.mark.parametrize("source", [*SOURCES, "meta", "uneven", "exchanged"])
@pytest.mark.parametrize("style", STYLES)
def test_gathered_values_equal_the_checkpoints(ranks, style, source):
    assert [found[style, source] for found in ranks] == [True] * 4


def test_row_shards_read_each_byte_once(ranks):
    right, read, reported, used = zip(*(found["rows"] for found in ranks))
    assert all(right)
    assert sum(reported) == sum(used) == TABLE.nbytes <= sum(read) <= 1.01 * TABLE.nbytes
    right, read = zip(*(found["part"] for found in ranks))
    assert all(right)
    assert TABLE.nbytes <= sum(read) <= 1.01 * TABLE.nbytes


def test_shares_that_end_within_a_stored_row(ranks):
    assert [found["reshaped"] for found in ranks] == [True] * 4


def test_an_exchange_fills_what_no_rank_reads(ranks):
    assert [found["grown"] for found in ranks] == [True] * 4


def test_column_shards_are_verified_whole(ranks):
    for right, _, read, used in (found["columns"] for found in ranks):
        assert (right, read, used) == (True, TABLE.nbytes, TABLE.nbytes // 4)


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        *(
            (("corrupt", name), "checksum mismatch")
            for name in ("rows", "columns", "replicas", "unneeded")
        ),
        *((("one copy", name), "checksum mismatch") for name in ("rows", "columns", "replicas")),
        ("absent", "no checkpoint is there"),
        ("other", "different checkpoints"),
        ("partial", "placement Partial"),
        ("strided", "placement _StridedShard"),
    ],
    ids=str,
)
def test_every_rank_fails_together(ranks, scenario, cause):
    assert all(cause in str(found[scenario]) for found in ranks), [f[scenario] for f in ranks]


def test_without_dtensors_the_call_is_not_collective(ranks):
    assert ranks[0]["alone"] is None
