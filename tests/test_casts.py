"""A cast never turns a finite value into an infinite one in silence, and spares scales."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.core.dtypes import FLOATS, numpy_dtype
from tests.support import assert_same, cast, to_device, to_host

NARROWING = [(wide, narrow) for narrow, wide in itertools.combinations(FLOATS, 2)]


def edge(source, target):
    """Return the largest value that stays finite, and the next one."""
    word = f"u{numpy_dtype(source).itemsize}"
    low, high = 0, int(cast(np.array(np.inf), source).view(word))
    while high - low > 1:
        middle = (low + high) // 2
        is_finite = np.isfinite(cast(np.array(middle, word).view(numpy_dtype(source)), target))
        low, high = (middle, high) if is_finite else (low, middle)
    return np.array([low, high], word).view(numpy_dtype(source))


@pytest.mark.parametrize(("source", "target"), NARROWING)
@pytest.mark.parametrize("size", [5, 40_000])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("others", [0, np.nan, np.inf, -np.inf])
def test_the_first_value_that_overflows(tmp_path, source, target, size, sign, others, device):
    last, first = edge(source, target) if sign > 0 else -edge(source, target)
    sound = cast(np.full(size, others), source)
    sound[-2] = last
    broken = sound.copy()
    broken[-2] = first
    tensors = dict.fromkeys("abde", sound) | {"c": broken}
    gpuckpt.save(tmp_path / "m", tensors)
    with gpuckpt.open(tmp_path) as ckpt:
        assert_same(ckpt.load(["a"], device, target)["a"], cast(sound, target), False)
        assert len(ckpt.load(list("abde"), device, target)) == 4
        with pytest.raises(CheckpointError, match=f"'c': a finite value is too large for {target}"):
            ckpt.load(None, device, target)
        found = ckpt.load(None, device, target, allow_overflow=True)["c"]
    assert to_host(found)[-2] == sign * np.inf


@pytest.mark.parametrize("format", ["tf", "tf-v1"])
def test_every_call_that_casts(tmp_path, format, device, cli):
    import jax
    import torch

    array = np.ones((40, 300), "f4")
    array[7, 9] = 70_000
    gpuckpt.save(path := tmp_path / "m", {"w": array}, format)
    out = to_device(np.zeros((300, 40), "f2"), device)
    calls = [
        lambda **o: gpuckpt.open(path).read("w", out=out.T, **o),
        lambda **o: gpuckpt.restore({"w": out}, path, [Rule("w", permute=(1, 0))], **o),
        lambda **o: gpuckpt.torch.load(path, dtype=torch.float16, **o),
        lambda **o: gpuckpt.torch.restore({"w": torch.zeros(40, 300).half()}, path, **o),
        lambda **o: gpuckpt.jax.load(path, dtype="float16", **o),
        lambda **o: gpuckpt.jax.restore({"w": jax.ShapeDtypeStruct((40, 300), "f2")}, path, **o),
        lambda **o: gpuckpt.convert(path, tmp_path / "out", dtype="float16", **o),
    ]
    for call in calls:
        with pytest.raises(CheckpointError, match="'w': a finite value is too large"):
            call()
        call(allow_overflow=True)
    assert cli("load", path, "--dtype=float16")[0] == 2
    assert cli("load", path, "--dtype=float16", "--allow-overflow")[0] == 0


def test_a_value_that_is_not_taken_does_not_count(tmp_path, device):
    gpuckpt.save(tmp_path / "m", {"w": np.array([[1, 7e4], [2, 3], [7e4, 7e4]], "f4")})
    out = to_device(np.zeros((2, 1), "f2"), device)
    rule = Rule("w", region="[:, :1]", vocab=(list("abc"), list("ba")))
    gpuckpt.restore({"w": out}, tmp_path, [rule])
    assert to_host(out).tolist() == [[2], [1]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_scales_of_quantised_weights_keep_their_type(tmp_path, dtype, device):
    tiny = np.full((1, 1), 1.2345e-9, "f4")
    scales = ["attn.q.weight_scale_inv", "attn.q.input_scale", "attn.k_scale", "fc.scales"]
    scales += ["attn.q.scale_weight", "attn.q.weight._scale", "attn.q.weights_scaling_factor"]
    scales += ["nf4.weight.absmax", "nf4.weight.quant_map", "nf4.SCB"]
    others = ["nf4.bias", "attn.q.bias", "norm.scale", "attn.norm.weight", "logit_scale"]
    tensors = dict.fromkeys(scales + others, tiny)
    tensors |= {
        "attn.q.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn),
        "fc.qweight": np.int32(1),
        "nf4.weight": np.ones(2, "u1"),
        "rng_state": np.ones(2, "u1"),
    }
    gpuckpt.save(path := tmp_path / "m.safetensors", tensors)
    gpuckpt.convert(path, tmp_path / "out.safetensors", dtype=dtype)
    read = {name: gpuckpt.open(path).read(name, dtype=dtype) for name in tensors}
    for found in (
        gpuckpt.load(path, None, device, dtype),
        gpuckpt.load(tmp_path / "out.safetensors"),
        read,
    ):
        for name in scales:
            assert_same(found[name], tiny)
        assert {found[name].dtype.name for name in others} == {dtype}
