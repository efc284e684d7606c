"""`gpuckpt.torch.save`, read back by safetensors and by `restore`."""

import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gpuckpt
import gpuckpt.torch
from gpuckpt.catalog.sources import BLOCK_BYTES
from gpuckpt.torch import tensors
from tests.test_torch import Model, bits, lent, place  # noqa: F401

DTYPES = "float32 float64 bfloat16 float16 float8_e4m3fn float8_e5m2 int64 uint16 int8 complex64"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_bit_survives_any_strides(tmp_path, place, dtype):  # noqa: F811
    draw, dtype = random.Random(dtype), getattr(torch, dtype)
    noise = np.random.default_rng(0).integers(0, 256, 8000, np.uint8)
    storage, state = torch.from_numpy(noise).to(place).view(dtype), {}
    for name in map(str, range(30)):
        shape = [draw.randrange(5) for _ in range(draw.randrange(4))]
        state[name] = storage.as_strided(shape, [draw.randrange(20) for _ in shape], int(name))
    gpuckpt.torch.save(tmp_path / "m.safetensors", state)
    found = safetensors.torch.load_file(tmp_path / "m.safetensors")
    for name, tensor in state.items():
        expected = torch.empty(tensor.shape, dtype=dtype).copy_(tensor)
        assert (found[name].dtype, found[name].shape) == (dtype, tensor.shape)
        assert not tensor.numel() or bits(found[name]) == bits(expected)


def trained(model):
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape) * 9)
    return model


def assert_alike(model, other):
    ours, theirs = ({n: bits(t) for n, t in m.state_dict().items()} for m in (model, other))
    assert ours == theirs


@pytest.mark.parametrize("as_dict", [False, True])
def test_tied_weights_are_written_once(tmp_path, place, as_dict):  # noqa: F811
    model, path = trained(Model().to(place, torch.bfloat16)), tmp_path / "m.safetensors"
    gpuckpt.torch.save(path, model.state_dict() if as_dict else model, metadata={"step": "3"})
    with safetensors.safe_open(path, "pt") as file:
        assert set(file.keys()) == set(model.state_dict()) - {"head.weight"}
        assert file.metadata() == {"format": "pt", "head.weight": "emb.weight", "step": "3"}
    for read in (safetensors.torch.load_model, gpuckpt.torch.restore):
        read(fresh := Model().to(place, torch.bfloat16), path)
        assert_alike(fresh, model)


def test_a_format_without_metadata_keeps_every_name(tmp_path, tf):
    model = trained(Model())
    gpuckpt.torch.save(tmp_path / "m", model, partitions={"emb.weight": (2, 2)}, shards=2)
    reader = tf.train.load_checkpoint(str(tmp_path / "m"))
    for name, tensor in model.state_dict().items():
        assert np.array_equal(reader.get_tensor(name), tensor)


def test_a_module_loses_its_views_and_a_dict_does_not(tmp_path):
    def overlaid():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].bias = nn.Parameter(model[0].weight[1])
        return model

    model, path = overlaid(), tmp_path / "m.safetensors"
    gpuckpt.torch.save(path, model)
    safetensors.torch.load_model(fresh := overlaid(), path)
    assert_alike(fresh, model)

    z = torch.randn(3, 3, dtype=torch.complex64)
    views = {"z": z, "turned": z.T, "row": z[1], "conj": z.conj(), "neg": z.conj().imag}
    gpuckpt.torch.save(path, {"in": views}, overwrite=True)
    found = safetensors.torch.load_file(path)
    assert all(torch.equal(found[f"in.{name}"], view) for name, view in views.items())


def test_no_copy_is_larger_than_a_block(tmp_path, place):  # noqa: F811
    tensor, sizes = torch.randn(3001, 2000, device=place).T, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if (storage := result.untyped_storage()).data_ptr() != tensor.data_ptr():
                sizes.append(storage.nbytes())
            return result

    with Watch():
        gpuckpt.torch.save(tmp_path / "m.safetensors", {"w": tensor})
    assert 0 < max(sizes) <= BLOCK_BYTES
    assert torch.equal(safetensors.torch.load_file(tmp_path / "m.safetensors")["w"], tensor.cpu())


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), "on the meta device"),
        (lambda: torch.eye(2).to_sparse(), "not a plain, dense tensor"),
        (lambda: torch.empty(2, dtype=torch.bits8), "cannot hold dtype"),
        (nn.UninitializedParameter, "must be an initialised tensor"),
        (lambda: [torch.ones(2)], "not list"),
        (freed, "freed or shrunk"),
    ],
)
def test_what_has_no_plain_values_is_refused(tmp_path, make, cause):
    with pytest.raises((TypeError, ValueError), match=f"'a.w'.*{cause}"):
        gpuckpt.torch.save(tmp_path / "m.safetensors", {"a": {"w": make()}})
    assert not list(tmp_path.iterdir())


def test_a_number_means_a_gpu(tmp_path, pytestconfig, monkeypatch):
    gpuckpt.torch.save(path := tmp_path / "m.safetensors", {"w": torch.ones(2)})

    def restored():
        gpuckpt.torch.restore(state := {"w": torch.ones(2, device="meta")}, path, device=0)
        return state

    calls = [
        lambda: gpuckpt.torch.load(path, device=0),
        lambda: dict(gpuckpt.torch.iterate(path, device=0)),
        restored,
    ]
    for call in calls:
        if pytestconfig.getoption("--gpu"):
            assert call()["w"].device == torch.device(0)
        else:
            with pytest.raises(gpuckpt.DeviceError, match="no usable CUDA device"):
                call()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert tensors.choose_device(0) == torch.device("cuda:0")
