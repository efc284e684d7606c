"""The exchange on real gloo ranks, from a server that counts. One launch runs many scenarios."""

import contextlib
import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import gpuckpt
import gpuckpt.torch
from bench.measure import timed
from gpuckpt import Rule
from gpuckpt.devices.host import HOST, HostDevice
from gpuckpt.storage.files import File
from gpuckpt.torch import Reader, iterate, ranks, restore
from tests.ranks import on_ranks, served
from tests.support import flip

SHAPES = {"0.weight": (2051, 1028), "0.bias": (2051,), "1.weight": (1030, 2051), "1.bias": (1030,)}
FORMATS = ["v2", "m.safetensors"]


def weights():
    seeded = torch.Generator().manual_seed(0)
    return {name: torch.rand(shape, generator=seeded) for name, shape in SHAPES.items()}


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])


def blank(wholes, mesh, axis):
    """Return zeros like some tensors, sharded along an axis or else replicated."""
    from torch.distributed.tensor import Replicate, Shard, zeros

    def like(whole):
        placement = Replicate() if axis is None else Shard(axis % whole.ndim)
        return zeros(*whole.shape, dtype=whole.dtype, device_mesh=mesh, placements=[placement])

    return {name: like(whole) for name, whole in wholes.items()}


def parallel(model, mesh, plan):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    styles = {"columns": parallel.ColwiseParallel, "rows": parallel.RowwiseParallel}
    parallel.parallelize_module(model, mesh["tp"], {k: styles[v]() for k, v in plan.items()})
    return fully_shard(model, mesh=mesh["dp"])


def equal(state, wholes):
    gathered = {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in state.items()}
    return gathered.keys() == wholes.keys() and all(
        torch.equal(gathered[name], whole) for name, whole in wholes.items()
    )


def failure(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return None


def fetches(url, sent):
    """Return for each layout whether it is exact, and how often it has fetched the checkpoint."""
    count, wholes, found = dist.get_world_size(), weights(), {}
    line, square = mesh_of(count), mesh_of(*{3: (1, 3), 4: (2, 2)}[count])

    @contextlib.contextmanager
    def counted(key, state, expected=wholes):
        before = sent()
        yield state
        fetched = (sent() - before) / sum(whole.nbytes for whole in wholes.values())
        found[key] = (
            equal(state if isinstance(state, dict) else state.state_dict(), expected),
            fetched,
        )

    def plain():
        return {name: torch.zeros_like(whole) for name, whole in wholes.items()}

    for format in FORMATS[: count - 2]:
        path = f"{url}/{format}"
        for key, axis in {"rows": 0, "columns": -1, "replicas": None}.items():
            with counted((key, format), blank(wholes, line, axis)) as state:
                restore(state, path)
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(1028, 2051), nn.Linear(2051, 1030))
        with counted(("fsdp+tp", format), parallel(model, square, {"0": "columns", "1": "rows"})):
            restore(model, path)
    with counted("from DCP's rows", blank(wholes, line, -1)) as state:
        restore(state, f"{url}/dcp")
    if count == 4:
        return found
    turned = {name: whole.t().to(torch.bfloat16) for name, whole in wholes.items()}
    with counted("transposed and cast", blank(turned, line, 0), turned) as state:
        restore(state, path, [Rule(r".*weight", permute=(1, 0))])
    mixed = blank(wholes, line, -1) | {"0.weight": torch.zeros(SHAPES["0.weight"])}
    with counted("plain beside DTensors", mixed):
        restore(mixed, path)
    with counted("no DTensor, exchange=True", plain()) as state:
        restore(state, path, exchange=True)
    with counted("no DTensor, group", plain()) as state:
        restore(state, path, group=line.get_group())
    with counted("dcp.load", blank(wholes, line, -1)) as state:
        dcp.load(state, storage_reader=Reader(path, group=dist.group.WORLD))
    with counted("iterate", {}) as state:
        state.update(iterate(path, group=dist.group.WORLD, max_bytes=8 << 20))
    with counted("staged", blank(wholes, line, -1)) as state, pytest.MonkeyPatch.context() as patch:
        # As NCCL does for a rank whose tensors are on the host, with the CPU for its GPU.
        wire = ranks._Wire(dist.group.WORLD, range(count), torch.device("cpu"), HOST)
        patch.setattr(ranks._Ranks, "wire", lambda *arguments: wire)
        patch.setattr(torch.cuda, "current_stream", lambda gpu: torch.cpu)
        restore(state, path)
    with counted("off", blank(wholes, line, -1)) as state:
        restore(state, path, exchange=False)
    return found


@contextlib.contextmanager
def striking(owner, name, call, strike):
    """Have rank 1 do something just before one of its calls of a method."""
    usual, calls = getattr(owner, name), iter(range(10**9))

    def method(*arguments):
        if dist.get_rank() == 1 and next(calls) == call:
            strike()
        return usual(*arguments)

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, usual)


def failures(folder):
    rank, world, found = dist.get_rank(), dist.group.WORLD, {}
    wholes, path = weights(), folder / "v2"
    state = blank(wholes, mesh_of(dist.get_world_size()), -1)

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    def lose():
        raise gpuckpt.CheckpointError("the file is gone")

    for call in (0, 3):
        for owner, name in [(ranks._Wire, "swap"), (ranks._Ranks, "gather"), (File, "read_into")]:
            with striking(owner, name, call, interrupt):
                found["KeyboardInterrupt", name, call] = failure(
                    restore, state, path, exchange=True
                )
        with striking(File, "read_into", call + 2, lose):
            found["the file is gone", call] = failure(restore, state, path, exchange=True)
    found["checksum mismatch", 0] = failure(restore, state, folder / "bad" / "v2", exchange=True)
    found["exchange is", 0] = failure(restore, state, path, exchange=rank == 1)
    found["exchange must be", 0] = failure(restore, state, path, exchange=rank != 1 or "yes")
    found["dry runs", 0] = failure(restore, state, path, dry_run=rank == 1)

    def loop(body, names=None):
        for _ in iterate(path, names, group=world, max_bytes=8 << 20):
            if body():
                break

    found["not in the checkpoint", 0] = failure(loop, bool, ["absent"] if rank == 1 else None)
    loops = {
        "break": failure(loop, lambda: rank == 1),
        "raise": failure(loop, lambda: 1 / (rank - 1) and None),
        "all break": failure(loop, lambda: True),
    }
    kept = iterate(path, ["0.bias"] if rank == 1 else None, group=world, max_bytes=8 << 20)
    loops["takes just its own"] = failure(lambda: next(kept) if rank == 1 else list(kept))
    restore(state, path, exchange=True)
    return found, loops, equal(state, wholes)


def parts_of_the_world(folder):
    """Two stages of a pipeline, each with a mesh of two dimensions, and a rank that is alone."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, zeros

    wholes, name = weights(), f"{dist.get_rank() // 2}.weight"
    cube = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("pp", "dp", "tp"))
    state = {
        name: zeros(*SHAPES[name], device_mesh=cube["dp", "tp"], placements=[Shard(1), Replicate()])
    }
    read = restore(state, folder / "v2", strict=False, exchange=True).bytes_read
    alone = {"0.bias": torch.zeros(SHAPES["0.bias"])}
    if dist.get_rank() == 0:
        restore(alone, folder / "v2", strict=False)
    return equal(state, {name: wholes[name]}), read / wholes[name].nbytes


def scenarios(folder):
    HostDevice.limits = HostDevice.limits._replace(chunk=1 << 19, round=1 << 20)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rows = blank(weights(), mesh_of(dist.get_world_size()), 0)
    restore(rows, folder / "v2")
    shutil.rmtree(folder / "dcp", ignore_errors=True)
    dist.barrier()
    dcp.save(rows, checkpoint_id=folder / "dcp")
    with served(folder) as server:
        fetched = fetches(*server)
    return fetched, failures(folder) if dist.get_world_size() == 3 else parts_of_the_world(folder)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    for path in [*FORMATS, "bad/v2"]:
        gpuckpt.torch.save(folder / path, weights())
    flip(folder / "bad" / "v2.data-00000-of-00001", 12_000_000)
    return {count: on_ranks(count, scenarios, folder) for count in (3, 4)}


@pytest.mark.parametrize("count", [3, 4])
def test_the_checkpoint_is_fetched_once(found, count):
    for fetched, _ in found[count]:
        assert [key for key, (is_exact, _) in fetched.items() if not is_exact] == []
        excess = {key: times for key, (_, times) in fetched.items() if not 1 <= times <= 1.1}
        assert excess == ({"off": pytest.approx(3, rel=0.02)} if count == 3 else {})


def test_a_failure_of_one_rank_is_raised_on_all(found):
    for _, (errors, _, recovers) in found[3]:
        assert {key: error for key, error in errors.items() if key[0] not in str(error)} == {}
        assert recovers


def test_a_rank_that_leaves_its_loop_hangs_no_other(found):
    left = "CheckpointError: rank 1 has left its loop before the end"
    for rank, (_, (_, loops, _)) in enumerate(found[3]):
        assert loops == {
            "break": None if rank == 1 else left,
            "raise": "ZeroDivisionError: division by zero" if rank == 1 else left,
            "all break": None,
            "takes just its own": None,
        }


def test_a_mesh_exchanges_without_the_rest_of_the_world(found):
    for _, (is_exact, share) in found[4]:
        assert is_exact
        assert share == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("backends", "all_have_gpus", "world", "is_bound", "expected"),
    [
        ("cpu:gloo,cuda:gloo", True, 8, False, "gloo"),
        ("cuda:nccl", False, 4, False, "nccl"),
        ("cpu:gloo,cuda:nccl", True, 4, False, "nccl"),
        ("cpu:gloo,cuda:nccl", False, 4, False, "gloo"),
        ("cuda:nccl", True, 8, True, "nccl"),
        ("cuda:nccl", True, 8, False, None),
    ],
)
def test_which_backend_carries_a_square_mesh(
    monkeypatch, backends, all_have_gpus, world, is_bound, expected
):
    def group(size):
        return SimpleNamespace(size=lambda: size, bound_device_id=0 if is_bound else None)

    stand_in = SimpleNamespace(
        get_rank=lambda: 0,
        get_backend_config=lambda group: backends,
        group=SimpleNamespace(WORLD=group(world)),
    )
    monkeypatch.setattr(ranks, "dist", stand_in)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    team, gpu = ranks.team_of(None, [group(2), group(2)]), gpuckpt.devices.choose("cuda:1")
    team.names = [0, 1, 2, 3]
    wire = team.wire([HOST, gpu], all_have_gpus)
    assert (wire and (wire.joins_gpus, wire.device)) == {
        "gloo": (False, HOST),
        "nccl": (True, gpu),
        None: None,
    }[expected]


def extra_memory(path, shape):
    state = blank({"w": torch.empty(shape, device="meta")}, mesh_of(3), 1)
    extra = timed(lambda: restore(state, path, exchange=True))[0].peak_bytes
    part = state["w"].to_local()
    return extra, torch.equal(part, torch.arange(shape[0]).float()[:, None].expand_as(part))


def test_one_huge_extent_takes_little_memory(tmp_path):
    shape = 1 << 14, 3 << 12  # 768 MiB
    gpuckpt.save(
        tmp_path / "m", {"w": np.broadcast_to(np.arange(shape[0], dtype="f4")[:, None], shape)}
    )
    for extra, is_exact in on_ranks(3, extra_memory, tmp_path / "m", shape):
        assert is_exact
        assert extra < 160 << 20


class Block(nn.Module):
    """A transformer's layer with its embeddings, whose heads can be split among ranks."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 50)
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = [f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v)]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = self.norm(x + self.o(attended.transpose(1, 2).flatten(2)))
        return self.head(x + self.down(self.up(x).relu()))


def train_and_reshard(folder):
    plan = dict.fromkeys(["q", "k", "v", "up"], "columns") | {"o": "rows", "down": "rows"}
    torch.manual_seed(0)
    tokens, trained = torch.randint(50, (4, 9)), parallel(Block(), mesh_of(2, 2), plan)
    optimizer = torch.optim.AdamW(trained.parameters(), 0.01)
    for _ in range(3):
        nn.functional.cross_entropy(trained(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(trained.state_dict(), checkpoint_id=folder)
    wide = mesh_of(1, 4)
    ours, theirs = parallel(Block(), wide, plan), parallel(Block(), wide, plan)
    restore(ours, folder, exchange=True)
    dcp.load(theirs.state_dict(), checkpoint_id=folder)
    with torch.no_grad():
        return [model(tokens) for model in (ours, theirs, trained)]


def test_a_trained_model_gives_the_same_outputs_on_another_mesh(tmp_path):
    for ours, theirs, trained in on_ranks(4, train_and_reshard, tmp_path):
        assert torch.equal(ours, theirs)
        assert torch.allclose(ours, trained, atol=1e-5)
