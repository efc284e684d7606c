import mmap
import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gpuckpt
import gpuckpt.torch
from gpuckpt import CheckpointError, Rule
from gpuckpt.torch import tensors
from tests.fixtures import contents
from tests.support import FIXTURES, assert_same, cast, values


@pytest.fixture(params=["cpu", "cuda", "lent"])
def place(request, pytestconfig):
    if request.param == "cuda" and not pytestconfig.getoption("--gpu"):
        pytest.skip("torch cannot use the fake runtime")
    return request.getfixturevalue("lent") if request.param == "lent" else request.param


@pytest.fixture
def lent(fake, monkeypatch):
    """Torch's CPU tensors stand in for those on a GPU, so that the GPU's path runs."""
    fake.lent = 0
    monkeypatch.setattr(tensors, "engine_device", lambda place: gpuckpt.devices.choose("cuda:0"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda place: SimpleNamespace(cuda_stream=0))
    return "cpu"


def bits(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.head, self.norm = (
            nn.Embedding(6, 4),
            nn.Linear(4, 6, False),
            nn.BatchNorm1d(4),
        )
        self.head.weight = self.emb.weight


@pytest.fixture
def trained(tmp_path):
    state = {k: torch.randn(v.shape) if v.ndim else v + 5 for k, v in Model().state_dict().items()}
    gpuckpt.save(tmp_path / "m", {k: v.numpy() for k, v in state.items() if k != "head.weight"})
    return tmp_path / "m", state | {"head.weight": state["emb.weight"]}


def test_load_gives_native_tensors(place):
    found = gpuckpt.torch.load(FIXTURES / "tf", device=place)
    for name, (kind, array, _) in contents("tf").items():
        if (
            array.dtype.hasobject
            or kind in ("float8_e4m3b11fnuz", "float4_e2m1fn")
            or kind[-4:] in ("int4", "int2")
        ):
            assert_same(found[name], array)
        else:
            assert (str(found[name].dtype), found[name].shape) == (
                f"torch.{array.dtype}",
                array.shape,
            )
            assert (found[name].device.type, bits(found[name])) == (place, array.tobytes())
    half = gpuckpt.torch.load(FIXTURES / "tf", ["scalar/float32"], place, torch.bfloat16)
    assert bits(half["scalar/float32"]) == cast(values("float32", ()), "bfloat16").tobytes()


@pytest.mark.parametrize("as_state_dict", [False, True])
@pytest.mark.parametrize("meta", [False, True])
def test_restore(trained, place, meta, as_state_dict):
    with torch.device("meta" if meta else place):
        model = Model()
    model.emb.weight.note = "kept"
    target = model.state_dict() if as_state_dict else model
    gpuckpt.torch.restore(target, trained[0], device=place)
    state = target if as_state_dict and meta else model.state_dict()
    assert {k: (v.device.type, bits(v)) for k, v in state.items()} == {
        k: (place, bits(v)) for k, v in trained[1].items()
    }
    assert state["emb.weight"].data_ptr() == state["head.weight"].data_ptr()
    assert model.head.weight is model.emb.weight
    assert (model.emb.weight.requires_grad, model.emb.weight.note) == (True, "kept")


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "bool"])
def test_any_strides_between_canaries(tmp_path, place, kind):
    array, canvas = values(kind, (40, 33)), values(kind, (35, 90), "canaries")
    gpuckpt.save(tmp_path / "m", {"w": array, "here": np.ones(2)})
    base = torch.frombuffer(bytearray(canvas.tobytes()), dtype=getattr(torch, kind))
    base = base.reshape(canvas.shape).to(place)
    gpuckpt.torch.restore({"w": base[1:34, 5:85:2].T, "here": torch.zeros(2)}, tmp_path / "m")
    canvas[1:34, 5:85:2] = array.T
    assert bits(base) == canvas.tobytes()


def test_a_restore_waits_for_torchs_streams(tmp_path, place):
    if place == "cpu":
        pytest.skip("the CPU has no streams")
    gpuckpt.save(tmp_path / "m", {"w": np.ones(1000, "f4")})
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.empty(1000, device=place)
        torch.cuda._sleep(200_000_000)
        weight.zero_()
        gpuckpt.torch.restore({"w": weight}, tmp_path / "m")
        assert weight.sum().item() == 1000


def test_autograd_notices_the_change(trained):
    model = Model()
    loss = (model.emb.weight**2).sum()
    gpuckpt.torch.restore(model, trained[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_meta_tensors_are_never_left_uninitialised(trained, place):
    with torch.device("meta"):
        model = Model()
        model.emb.weight = model.head.weight = nn.Parameter(torch.empty(8, 4))
        model.register_buffer("mask", torch.ones(2), persistent=False)
    with pytest.raises(
        CheckpointError, match=r"(?s)2 problems.*'emb.weight' has no values.*'mask'"
    ):
        gpuckpt.torch.restore(model, trained[0], [Rule("emb.weight", resize=True)], strict=False)
    rules = [Rule("emb.weight", resize=True, fill=0), Rule(None, "mask", fill=1)]
    gpuckpt.torch.restore(model, trained[0], rules, dry_run=True)
    assert model.norm.weight.is_meta
    gpuckpt.torch.restore(model, trained[0], rules, device=place)
    assert model.mask.tolist() == [1, 1]
    assert model.head.weight.tolist() == [*trained[1]["emb.weight"].tolist(), [0] * 4, [0] * 4]


def test_a_buffer_that_is_never_saved_needs_no_source(trained):
    model = Model()
    model.register_buffer("mask", torch.ones(1).expand(3), persistent=False)
    assert gpuckpt.torch.restore(model, trained[0]).missing == []


def test_what_cannot_be_filled_in_place_is_refused(tmp_path):
    gpuckpt.save(tmp_path / "m", {"weight": np.ones((2, 2), "f4")})
    copying, freed = nn.Linear(2, 2, False), torch.zeros(2, 2)
    copying.register_state_dict_post_hook(
        lambda _, state, *__: state.update(weight=state["weight"].clone())
    )
    freed.untyped_storage().resize_(0)
    for model, message in [
        ({"weight": torch.zeros(2, 2).to_sparse()}, "not a plain"),
        ({"weight": torch.zeros(2).expand(2, 2)}, "share memory"),
        ({"weight": freed}, "freed"),
        ({"weight": np.zeros((2, 2))}, "must be an initialised tensor"),
        (nn.LazyLinear(2), "must be an initialised tensor"),
        (copying, "a copy of 'weight'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gpuckpt.torch.restore(model, tmp_path / "m")


def test_nested_state_dicts(tmp_path, place):
    gpuckpt.save(tmp_path / "m", {"model.a": np.ones(2, "f4"), "model.b": np.full(2, 2, "f4")})
    state = {"model": {"a": torch.zeros(2, device=place), "b": torch.empty(2, device="meta")}}
    gpuckpt.torch.restore(state, tmp_path, device=place)
    assert {name: t.tolist() for name, t in state["model"].items()} == {"a": [1, 1], "b": [2, 2]}
    assert state["model"]["a"].resize_(100).shape == (100,)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_nothing_comes_from_cupy_when_torchs_cache_fills_the_card(tmp_path, fake, lent, dtype):
    import cupy

    array = np.arange(1 << 16, dtype="f4").reshape(256, 256)
    gpuckpt.save(tmp_path / "m", {"w": array, "b": array[0]})

    def full(size):
        raise MemoryError

    fake.calls.clear()
    with cupy.cuda.using_allocator(full):
        found = gpuckpt.torch.load(tmp_path, device=lent, dtype=dtype)
        turned = {"w": torch.zeros(256, 256).T, "b": torch.zeros(256)}
        gpuckpt.torch.restore(turned, tmp_path)
    assert torch.equal(found["w"], torch.from_numpy(array).to(dtype))
    assert torch.equal(turned["w"], torch.from_numpy(array))
    assert fake.calls["launchKernel"] > 0


def packed(codes):
    return torch.tensor(codes, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


@pytest.fixture
def float4_file(tmp_path):
    import safetensors.torch

    tensor = packed(values("uint8", (6, 300)))
    safetensors.torch.save_file({"w": tensor}, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors", tensor


def test_float4_comes_packed(float4_file, place, chunks, tmp_path):
    path, expected = float4_file
    assert_same(tensors.unpacked(expected.to(place)), gpuckpt.load(path)["w"])
    gpuckpt.convert(path, tmp_path / "unpacked")
    for source in (path, tmp_path / "unpacked"):
        blank = {"w": torch.empty_like(expected, device="meta")}
        gpuckpt.torch.restore(blank, source, device=place)
        loaded = gpuckpt.torch.load(source, device=place)
        for found in (loaded, dict(gpuckpt.torch.iterate(source, device=place)), blank):
            assert (found["w"].dtype, found["w"].shape) == (expected.dtype, expected.shape)
            assert (found["w"].device.type, bits(found["w"])) == (place, bits(expected))


def test_float4_is_restored_in_place(float4_file, place, chunks):
    path, expected = float4_file
    room = torch.zeros(6, 600, dtype=torch.uint8, device=place)
    weight = nn.Parameter(room[:, ::2].view(expected.dtype), requires_grad=False)
    gpuckpt.torch.restore({"w": weight}, path, dry_run=True)
    assert not room.any()
    gpuckpt.torch.restore({"w": weight}, path)
    with torch.inference_mode():
        served = torch.empty_like(expected, device=place)
    gpuckpt.torch.restore({"w": served}, path)
    assert bits(served) == bits(expected)
    assert bits(room[:, ::2]) == bits(expected)
    assert not room[:, 1::2].any()


def test_rules_count_float4_values_and_not_pairs(tmp_path, place):
    import safetensors.torch

    path = tmp_path / "m.safetensors"
    safetensors.torch.save_file({name: packed([[0x21], [0x43]]) for name in "vw"}, path)
    state = {"t": packed([[0], [0]]).to(place), "part": packed([[0xFF, 0xFF]] * 2).to(place)}
    rules = [Rule("w", "t", permute=(1, 0)), Rule("v", "part", into="[:, 1:3]")]
    gpuckpt.torch.restore(state, path, rules, strict=False)
    assert bits(state["t"]) == b"\x31\x42"
    assert bits(state["part"]) == b"\x1f\xf2\x3f\xf4"


def test_a_large_destination_on_the_host_asks_for_huge_pages(tmp_path):
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("this kernel has no huge pages")
    gpuckpt.save(tmp_path / "m", {"w": np.ones(2 << 20, "f4")})
    tensor = torch.frombuffer(mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE), dtype=torch.float32)
    gpuckpt.torch.restore({"w": tensor}, tmp_path)
    assert bool((tensor == 1).all())
    with open("/proc/self/smaps") as file:
        areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", file.read(), re.M | re.S)
    middle = tensor.data_ptr() + (4 << 20)
    (flags,) = [flags for low, high, flags in areas if int(low, 16) <= middle < int(high, 16)]
    assert "hg" in flags.split()
