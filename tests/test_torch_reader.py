"""`gpuckpt.torch.Reader`, beside DCP's own reader."""

import dataclasses
import pickle
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.testing._internal.two_tensor import TwoTensor

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.torch import Reader
from tests.support import flip
from tests.test_torch import bits, lent, place  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TABLE = torch.arange(35.0).reshape(5, 7)


def failure(state, reader, planner=None):
    """Return the error that DCP has wrapped."""
    with pytest.raises(dcp.CheckpointException) as raised:
        dcp.load(state, storage_reader=reader, planner=planner)
    return next(iter(raised.value.failures.values()))[0]


@pytest.mark.parametrize("seed", range(4))
def test_it_fills_any_strides_as_the_default_reader_does(tmp_path, place, chunks, seed):  # noqa: F811
    draw = random.Random(seed)
    torch.manual_seed(seed)
    floats = [torch.float32, torch.bfloat16, torch.float16]
    saved, rooms = {}, {}
    for name in map(str, range(12)):
        shape = [draw.choice([0, 1, 2, 5, 9, 13, 16]) for _ in range(draw.randrange(4))]
        dtype = draw.choice([*floats, torch.int64, torch.bool, torch.float8_e4m3fn])
        saved[name] = (torch.randn(shape) * 9).to(dtype)
        order = draw.sample(range(len(shape)), len(shape))
        rooms[name] = shape, order, draw.choice(floats) if dtype in floats else dtype
    dcp.save({"model": saved, "step": 7, "names": ["a", "b"]}, checkpoint_id=tmp_path)

    def loaded(reader):
        whole, views = {}, {}
        for name, (shape, order, dtype) in rooms.items():
            whole[name] = torch.ones([2 * shape[axis] for axis in order], dtype=dtype, device=place)
            spaced = whole[name][(slice(1, None, 2),) * len(shape)]
            views[name] = spaced.permute([order.index(axis) for axis in range(len(shape))])
        state = {"model": views, "step": 0, "names": []}
        dcp.load(state, storage_reader=reader)
        return state | {"model": {name: bits(tensor) for name, tensor in whole.items()}}

    assert loaded(Reader(tmp_path)) == loaded(FileSystemReader(tmp_path))


@pytest.mark.parametrize("format", ["tf", "tf-v1", "safetensors"])
def test_other_formats_and_reuse(tmp_path, format):
    cuts = None if format == "safetensors" else {"m.w": (2, 3)}
    for step in (1, 2):
        gpuckpt.torch.save(
            tmp_path / str(step), {"m": {"w": TABLE * step}}, format, partitions=cuts
        )
    reader, state = Reader(tmp_path / "1"), {"m": {"w": torch.zeros(5, 7)}}
    for step, other in ((1, None), (1, None), (2, tmp_path / "2")):
        state["m"]["w"].zero_()
        dcp.load(state, checkpoint_id=other, storage_reader=reader)
        assert torch.equal(state["m"]["w"], TABLE * step)


def test_an_open_checkpoint_stays_open_and_its_plain_values_are_offered(tmp_path):
    torch.save({"w": TABLE, "run": {"betas": (0.9, 0.99)}, "rng": np.ones(2)}, tmp_path / "m")
    with gpuckpt.open(tmp_path / "m") as checkpoint:
        state = {"w": torch.zeros(5, 7), "run": {"betas": None}}
        dcp.load(state, storage_reader=Reader(checkpoint))
        assert state["run"] == {"betas": (0.9, 0.99)}
        assert "'rng': it is <numpy.ndarray>" in str(failure({"rng": None}, Reader(checkpoint)))
        assert np.array_equal(checkpoint.read("w"), state["w"])


def test_a_state_dict_built_from_the_metadata_is_nested_as_it_was(tmp_path):
    dcp.save({"m": {"a.b": TABLE}, "groups": [{"lr": 0.1}], "step": 3}, checkpoint_id=tmp_path)
    state = _load_state_dict_from_keys({"m", "groups"}, storage_reader=Reader(tmp_path))
    assert torch.equal(state.pop("m")["a.b"], TABLE)
    assert state == {"groups": [{"lr": 0.1}]}


class Scratch(DefaultLoadPlanner):
    """Has every tensor read into one buffer, from which it takes twice the values."""

    buffer = torch.zeros(5, 7, dtype=torch.float64)

    def resolve_tensor(self, item):
        return self.buffer

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(2 * tensor)


class Rows(DefaultLoadPlanner):
    """Asks for each row apart, under another name and `shift` rows further on."""

    shift = 0

    def create_local_plan(self):
        self.state_dict = {"w": self.state_dict["renamed"]}
        plan = super().create_local_plan()
        items = [
            dataclasses.replace(
                plan.items[0],
                storage_offsets=(row + self.shift, 0),
                dest_offsets=(4 - row, 0),
                lengths=(1, 7),
            )
            for row in range(5)
        ]
        return dataclasses.replace(plan, items=items)


def test_custom_planners(tmp_path, chunks):
    saved = {name: TABLE + number for number, name in enumerate("wxyz")}
    dcp.save(saved, checkpoint_id=tmp_path)
    state = {name: torch.zeros(5, 7) for name in saved}
    dcp.load(state, storage_reader=Reader(tmp_path), planner=Scratch())
    assert all(torch.equal(state[name], 2 * saved[name]) for name in saved)
    state, planner = {"renamed": torch.zeros(5, 7)}, Rows()
    dcp.load(state, storage_reader=Reader(tmp_path), planner=planner)
    assert torch.equal(state["renamed"], TABLE.flip(0))
    planner.shift = 1
    assert "'w': the planner asks for" in str(failure(state, Reader(tmp_path), planner))


def test_a_subclass_is_filled_by_its_own_copy(tmp_path):
    dcp.save({"w": TABLE, "x": TABLE}, checkpoint_id=tmp_path)
    state = {"w": TwoTensor(torch.zeros(5, 7), torch.zeros(5, 7)), "x": torch.zeros(5, 7)}
    dcp.load(state, storage_reader=Reader(tmp_path))
    assert all(torch.equal(t, TABLE) for t in (state["w"].a, state["w"].b, state["x"]))


def test_destinations_that_share_memory_need_equal_values(tmp_path, place):  # noqa: F811
    saved = {"a": TABLE, "same": TABLE.clone(), "other": -TABLE, "rows": TABLE[1:3].clone()}
    dcp.save(saved | {"wrong_rows": TABLE[:2].clone()}, checkpoint_id=tmp_path)
    room = torch.zeros(5, 7, device=place)
    dcp.load({"a": room, "same": room, "rows": room[1:3]}, storage_reader=Reader(tmp_path))
    assert torch.equal(room.cpu(), TABLE)
    for clash in ({"other": room}, {"wrong_rows": room[1:3]}):
        error = failure({"a": room, **clash}, Reader(tmp_path, verify=False))
        assert "tied to another, whose stored values are different" in str(error)


def test_damage_and_gaps_are_errors(tmp_path):
    dcp.save({"w": TABLE}, checkpoint_id=tmp_path)
    data, state = tmp_path / "__0_0.distcp", {"w": torch.zeros(5, 7)}
    flip(data, data.read_bytes().index(bits(TABLE)) + 9)
    for planner in (None, Scratch()):
        assert "'w': checksum mismatch" in str(failure(state, Reader(tmp_path), planner))
    dcp.load(state, storage_reader=Reader(tmp_path, verify=False))

    metadata = FileSystemReader(tmp_path).read_metadata()
    metadata.state_dict_metadata["w"].size = torch.Size([6, 7])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "no slice covers" in str(failure({"w": torch.zeros(6, 7)}, Reader(tmp_path)))
    metadata.state_dict_metadata["w"].size = torch.Size([4, 7])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "does not fit shape" in str(failure(state, Reader(tmp_path)))
    assert "absent" in str(failure(state, Reader(tmp_path / "absent")))


def test_what_would_change_the_values_is_refused(tmp_path):
    text = np.array(pickle.dumps(3), object)
    gpuckpt.torch.save(tmp_path / "m", {"w": TABLE * 1e9, "n": TABLE.long(), "text": text})
    reader, half = Reader(tmp_path / "m"), {"w": torch.zeros(5, 7).half()}
    assert "'n': int64 is not cast" in str(failure({"n": torch.zeros(5, 7)}, reader))
    assert "'text': torch has no dtype for string" in str(failure({"text": 0}, reader))
    assert isinstance(failure(half, reader), CheckpointError)
    dcp.load(half, storage_reader=Reader(tmp_path / "m", allow_overflow=True))
    assert half["w"][-1].isinf().all()


def test_the_metadata_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    dcp.save({"w": TABLE}, checkpoint_id=tmp_path)
    metadata = FileSystemReader(tmp_path).read_metadata()
    metadata.storage_meta = Trap()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    dcp.load(state := {"w": torch.zeros(5, 7)}, storage_reader=Reader(tmp_path))
    assert torch.equal(state["w"], TABLE)
    assert not (tmp_path / "ran").exists()


def test_packed_float4_is_saved_and_read(tmp_path):
    codes = torch.arange(12, dtype=torch.uint8).reshape(3, 4) * 19
    gpuckpt.torch.save(
        path := tmp_path / "m.safetensors", {"w": codes.view(torch.float4_e2m1fn_x2)}
    )
    assert torch.equal(safetensors.torch.load_file(path)["w"].view(torch.uint8), codes)
    state = {"w": torch.zeros_like(codes).view(torch.float4_e2m1fn_x2)}
    dcp.load(state, storage_reader=Reader(path))
    assert torch.equal(state["w"].view(torch.uint8), codes)


def test_a_torch_save_file_gives_its_plain_values_but_no_stand_ins(tmp_path):
    torch.save({"w": TABLE, "step": 7, "layer": torch.nn.ReLU}, path := tmp_path / "m.pt")
    state = {"w": torch.zeros_like(TABLE), "step": 0}
    dcp.load(state, storage_reader=Reader(path))
    assert torch.equal(state["w"], TABLE)
    assert state["step"] == 7
    with pytest.raises(dcp.CheckpointException, match=r"only torch\.load can rebuild"):
        dcp.load({"layer": None}, storage_reader=Reader(path))


def test_text_is_never_taken_for_a_tensor_or_an_object(tmp_path):
    gpuckpt.torch.save(tied := tmp_path / "a.safetensors", {"emb": TABLE, "head": TABLE})
    torch.save({"x": TABLE, "pad": "<torch.pad>"}, other := tmp_path / "b.pt")
    state = {"pad": ""}
    dcp.load(state, storage_reader=Reader([tied, other]))
    assert state == {"pad": "<torch.pad>"}
    with pytest.raises((dcp.CheckpointException, RuntimeError), match="head"):
        dcp.load({"head": torch.zeros_like(TABLE)}, storage_reader=Reader([tied, other]))


class Committing(DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        pass


@pytest.mark.parametrize(("dtype", "cause"), [("float16", "too large for"), ("int8", "not cast")])
def test_a_custom_planner_gets_the_same_checks_of_casts(tmp_path, dtype, cause):
    gpuckpt.torch.save(path := tmp_path / "m.safetensors", {"w": torch.tensor([1e6, 1.5])})
    state = {"w": torch.zeros(2, dtype=getattr(torch, dtype))}
    with pytest.raises(dcp.CheckpointException, match=cause):
        dcp.load(state, storage_reader=Reader(path), planner=Committing())
