"""The pickled objects in `torch.save` files, against what `torch.load` gives."""

import argparse
import collections
import dataclasses
import enum
import json
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core.errors import UnsupportedError
from gpuckpt.formats.pytorch import inert_pickle
from tests.support import assert_all_same, assert_same, random_region, values
from tests.torch_saves import as_numpy, flattened, save

DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8"]
DTYPES += ["bool", "complex64", "complex128"]
NEW_DTYPES = ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]


def random_views(rng, dtype):
    """Return views of one storage, which overlap, interleave and repeat elements."""
    stored = bytearray(values(dtype, (400,), rng.random()).tobytes())
    base = torch.frombuffer(stored, dtype=getattr(torch, dtype)).clone()
    views = [base] * (rng.random() < 0.3)
    for _ in range(rng.randint(1, 5)):
        shape = [rng.choice([0, 1, *[2, 3, 4, 5] * 4]) for _ in range(rng.randint(0, 4))]
        strides = [rng.choice([0, 1, 1, 2, 3, 5, 20]) for _ in shape]
        views.append(base.as_strided(shape, strides, rng.randrange(70)))
    return [*views, base[100:220].view(4, 5, 6).permute(rng.sample(range(3), 3)), base[7:19]]


def random_nest(rng, leaves):
    if len(leaves) == 1 and rng.random() < 0.8:
        return leaves[0]
    cuts = sorted(rng.sample(range(1, len(leaves)), min(len(leaves) - 1, rng.randint(1, 9))))
    parts = [random_nest(rng, leaves[a:b]) for a, b in zip([0, *cuts], [*cuts, len(leaves)])]
    kind = rng.choice([list, tuple, dict, collections.OrderedDict])
    if kind in (list, tuple):
        return kind(parts)
    return kind((rng.choice([n, f"k{n}", f"é/{n}"]), part) for n, part in enumerate(parts))


def random_file(path, seed):
    rng, form = random.Random(seed), "old" if seed % 3 == 0 else "zip"
    # torch.load cannot read the newer dtypes back from the old form.
    kinds = DTYPES + NEW_DTYPES * (form == "zip")
    leaves = [view for _ in range(4) for view in random_views(rng, rng.choice(kinds))]
    leaves += [torch.nn.Parameter(torch.randn(2, 3)), 7, "text", None]
    leaves += [torch.randn(rng.randint(1, 2), 3).T for _ in range(40)]
    rng.shuffle(leaves)
    leaves += rng.sample(leaves, 5)  # the same objects again
    save(random_nest(rng, leaves), path, form, protocol=2 + seed % 4)
    return flattened(torch.load(path, weights_only=False))


@pytest.mark.parametrize("seed", range(12))
def test_random_nests_of_views(tmp_path, seed, device, chunks):
    expected, rng = random_file(tmp_path / "m", seed), random.Random(seed)
    with gpuckpt.open(tmp_path / "m") as ckpt:
        assert_all_same(ckpt.load(device=device), expected)
        ckpt.verify()
        for name in rng.sample(sorted(expected), 15):
            region = random_region(rng, expected[name].shape) if expected[name].size else ...
            found = ckpt.read(name, region, device=device, verify=rng.random() < 0.5)
            assert_same(found, np.asarray(expected[name][region]))


def spelled_out(value):
    if type(value) is inert_pickle.Made:
        return [spelled_out(getattr(value, slot)) for slot in value.__slots__]
    return (type(value), *map(spelled_out, value)) if type(value) in (list, tuple) else value


@pytest.mark.parametrize("seed", [1, 2, 4, 7])
def test_taking_a_tensor_in_one_step_changes_nothing(tmp_path, seed, monkeypatch):
    random_file(tmp_path / "m.pt", seed)
    stored, costs, call = (
        zipfile.ZipFile(tmp_path / "m.pt").read("archive/data.pkl"),
        [],
        inert_pickle._call,
    )
    monkeypatch.setattr(inert_pickle, "_call", lambda *a: costs.append(call(*a)) or costs[-1])
    quick = inert_pickle.read(stored)
    assert any(costs)
    monkeypatch.setattr(inert_pickle, "_call", lambda *_: 0)
    assert spelled_out(list(quick)) == spelled_out(list(inert_pickle.read(stored)))


@pytest.mark.parametrize("form", ["zip", "old"])
def test_cuda_storages(tmp_path, form, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    save({"w": torch.arange(3.0)}, tmp_path / "m", form)
    assert b"cuda:3" in (tmp_path / "m").read_bytes()
    assert gpuckpt.load(tmp_path / "m")["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", ["zip", "old"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_whole_module_is_named_as_its_state_dict(tmp_path, form, protocol):
    shared = torch.nn.Linear(3, 3, bias=False)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), shared, torch.nn.LSTM(3, 2))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.extras = torch.nn.ParameterList([torch.randn(2)])
    model.cache, shared.parents = torch.ones(1), [model]
    for saved, state in [(model, model.state_dict()), ({"m": model}, {"m": model.state_dict()})]:
        save(saved, tmp_path / "m", form, protocol)
        assert_all_same(gpuckpt.load(tmp_path / "m"), flattened(state))


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = "fit"


@dataclasses.dataclass
class Averager:
    shadow: list
    owner: object = None


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_training_checkpoint(tmp_path, protocol, cli):
    model = torch.nn.Linear(2, 2)
    optimizer, averager = torch.optim.Adam(model.parameters()), Averager([torch.ones(2)])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    averager.owner = averager
    tensors = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    others = {
        "epoch": 3,
        "best": np.float32(0.5),
        "hyper_parameters": Settings(lr=0.1, sizes=[[1, 2], [3]], shape=torch.Size([4])),
        "args": argparse.Namespace(name="run", seen=collections.Counter(a=2)),
        "loops": {Stage.FIT: True},
        "trap": Trap(str(tmp_path / "ran")),
        "ema": averager,
    }
    save(tensors | others, tmp_path / "last.ckpt", protocol=protocol)
    expected = flattened(tensors) | {"ema.shadow.0": np.ones(2, "f4")}
    assert_all_same(gpuckpt.load(tmp_path), expected)
    assert not (tmp_path / "ran").exists()
    known = {
        "epoch": 3,
        "best": 0.5,
        "hyper_parameters.sizes": [[1, 2], [3]],
        "hyper_parameters.shape": (4,),
        "args.seen.a": 2,
        "loops.fit": True,
        "optimizer_states.0.param_groups.0.betas": (0.9, 0.999),
        "ema": f"<{Averager.__module__}.Averager>",
    }
    assert known.items() <= gpuckpt.open(tmp_path).metadata.items()
    assert json.loads(cli("ls", "--json", tmp_path)[1])["metadata"]["epoch"] == 3

    out = tmp_path / "out" / "model.safetensors"
    assert cli("convert", tmp_path, out)[0] == cli("diff", tmp_path, out)[0] == 0
    written = safetensors.safe_open(out, "np").metadata()
    assert (written["epoch"], written["args.name"], written["format"]) == ("3", "run", "pt")
    gpuckpt.convert(tmp_path, out, drop_optimizer=True, overwrite=True)
    assert list(gpuckpt.open(out)) == ["ema.shadow.0", "state_dict.bias", "state_dict.weight"]


def test_packed_float4(tmp_path, device):
    packed = torch.arange(24, dtype=torch.uint8).mul(9).view(4, 6).view(torch.float4_e2m1fn_x2)
    save({"w": packed, "rows": packed[1:3], "t": packed.T}, tmp_path / "m")
    raw = packed.view(torch.uint8).numpy()
    expected = np.stack([raw & 15, raw >> 4], -1).reshape(4, 12)
    expected = expected.view(values("float4_e2m1fn", ()).dtype)
    found = gpuckpt.load(tmp_path / "m", ["w", "rows"], device)
    assert_all_same(found, {"w": expected, "rows": expected[1:3]})
    with pytest.raises(UnsupportedError, match="strided view of packed float4"):
        gpuckpt.load(tmp_path / "m")


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Like the weights that FSDP2 saves under torchao's float8, it has no storage of its own."""

    def __new__(cls, inner, dtype=None, **others):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=dtype or inner.dtype)

    def __init__(self, inner, dtype=None, **others):
        vars(self).update(others, _tensor=inner)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        first, *rest = arguments
        others = {name: value for name, value in vars(first).items() if name != "_tensor"}
        result = function(first._tensor, *rest, **options or {})
        return cls(result, first.dtype, **others) if torch.is_tensor(result) else result


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", ["torch.save", "dcp"])
def test_subclasses(tmp_path, writer, device):
    plain = torch.randn(3, 4)
    sound = {"tagged": plain.as_subclass(Tagged), "wrapped": Wrapper(plain, config=Stage.FIT)}
    scaled = {
        "scaled": Wrapper(plain, scale=torch.ones(1)),
        "cast": Wrapper(plain.half(), plain.dtype),
    }
    if writer == "dcp":
        dcp.save(sound | scaled, checkpoint_id=tmp_path)
    else:
        save(sound | scaled, tmp_path / "m.pt")
    assert_all_same(
        gpuckpt.load(tmp_path, list(sound), device), dict.fromkeys(sound, plain.numpy())
    )
    for name in scaled:
        with pytest.raises(UnsupportedError, match=f"'{name}': it is a Wrapper, whose values"):
            gpuckpt.load(tmp_path, [name])


def test_torchaos_cached_scale_is_not_part_of_the_weight(tmp_path, monkeypatch):
    weight = Wrapper(torch.randn(3), _precomputed_scale=torch.ones(()))
    save({"w": weight}, tmp_path / "m", "old")
    ours = f"{Wrapper.__module__}\nWrapper\n".encode()
    theirs = b"torchao.float8.fsdp_utils\nWeightWithDynamicFloat8CastTensor\n"
    (tmp_path / "m").write_bytes((tmp_path / "m").read_bytes().replace(ours, theirs))
    assert_same(gpuckpt.load(tmp_path / "m")["w"], weight._tensor.numpy())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "it is sparse"),
        (lambda: torch.empty(2, device="meta"), "has no values"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), "lazily conjugated"),
        (lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8), "torch.bits8, is not"),
    ],
)
def test_an_unread_tensor_is_named_and_is_not_damage(tmp_path, make, cause, cli):
    save({"odd": make(), "w": torch.ones(1)}, tmp_path / "m")
    assert gpuckpt.load(tmp_path / "m", ["w"])["w"] == 1
    with pytest.raises(UnsupportedError, match=f"tensor 'odd': .*{cause}"):
        gpuckpt.load(tmp_path / "m")
    status, out, err = cli("verify", tmp_path / "m")
    assert (status, out, cause in err) == (2, "", True)


def test_names_that_collide(tmp_path):
    save({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, tmp_path / "m")
    with pytest.raises(CheckpointError, match=r"'a\.b': two tensors have this name"):
        gpuckpt.load(tmp_path / "m")


def test_what_would_grow_without_bound(tmp_path):
    nest, text = [torch.ones(1)], ["x" * 100_000] * 10_000
    for _ in range(60):
        nest = [nest, nest]
    for saved in (nest, text):
        save(saved, tmp_path / "m")
        with pytest.raises(CheckpointError, match="more than their limit"):
            gpuckpt.open(tmp_path / "m")
    save(torch.ones(1).expand(1 << 40), tmp_path / "m")
    with pytest.raises(CheckpointError, match="it expands 4 stored bytes"):
        gpuckpt.load(tmp_path / "m")


def test_python_2(tmp_path):
    """It wrote text as bytes, an OrderedDict as a list of pairs, and a storage's window."""
    storage = b"(U\7storagectorch.cuda\nFloatStorage\nU\0011U\3cpuK\4(U\0012K\1K\3ttQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(%bI1\nK\2\x85K\1\x85tR" % storage
    state = b"\x80\2ccollections\nOrderedDict\n]](U\1w%bea\x85R." % tensor
    head = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    data = (4).to_bytes(8, "little") + as_numpy(torch.arange(4.0)).tobytes()
    (tmp_path / "m").write_bytes(head + state + pickle.dumps(["1"], 2) + data)
    assert gpuckpt.load(tmp_path / "m")["w"].tolist() == [2, 3]


def test_json_shows_values_that_it_has_no_form_for_as_text(cli, tmp_path):
    torch.save({"w": torch.ones(1), "key": b"ab", "best": float("inf")}, tmp_path / "m.pt")
    metadata = json.loads(cli("ls", "--json", tmp_path)[1])["metadata"]
    assert metadata == {"key": "b'ab'", "best": "inf"}


def test_convert_and_diff_name_the_objects_that_they_cannot_read(cli, tmp_path):
    torch.save({"w": torch.ones(1), "mean": np.ones(3), "pad": "<pad>"}, path := tmp_path / "m.pt")
    assert list(gpuckpt.convert(path, tmp_path / "m.safetensors").skipped) == ["mean"]
    assert "only torch.load can rebuild them: 'mean'\n" in cli("diff", path, path)[1]
    torch.save({"mean": np.ones(3)}, path)
    with pytest.raises(CheckpointError, match="none of its tensors is left"):
        gpuckpt.convert(path, tmp_path / "empty.safetensors")


class TwoStates:
    def __getstate__(self):
        return {"w": torch.zeros(1)}, {"w": torch.ones(1)}


class NumberedState:
    def __getstate__(self):
        return {"n": 1, 0: torch.full((1,), 2.0)}


class Annotated(dict):
    pass


def test_no_state_of_an_object_hides_a_tensor(tmp_path):
    annotated = Annotated(a=torch.full((1,), 3.0))
    annotated.extra = torch.full((1,), 4.0)
    torch.save([TwoStates(), NumberedState(), annotated], tmp_path / "m.pt")
    assert sorted(array.item() for array in gpuckpt.load(tmp_path).values()) == [0, 1, 2, 3, 4]


def test_a_pickled_optimizer_has_parameters_as_keys(tmp_path):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer}, tmp_path / "m.pt")
    moments = [a.shape for name, a in gpuckpt.load(tmp_path).items() if name.endswith(".exp_avg")]
    assert sorted(moments) == [(3,), (3, 2)]


class Scaled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(a.inner if isinstance(a, cls) else a for a in args), **(kwargs or {}))


@pytest.mark.parametrize("scale", [3, 3.0, [torch.tensor(3.0)]])
def test_a_wrapper_with_what_may_be_a_scale_is_refused(tmp_path, scale):
    torch.save({"w": Scaled(torch.ones(2), scale)}, tmp_path / "m.pt")
    with pytest.raises(CheckpointError, match="Scaled"):
        gpuckpt.load(tmp_path)
