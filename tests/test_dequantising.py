"""`scale` and `block`, against the same arithmetic in numpy."""

import random

import ml_dtypes
import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.core.dtypes import FLOATS
from tests.support import assert_same, cast, flip, random_shape, to_device, values
from tests.test_restoring import random_case


def dequantised(weight, scale, block):
    for axis, side in enumerate(block):
        scale = scale.repeat(side, axis).take(range(weight.shape[axis]), axis)
    with np.errstate(all="ignore"):
        return np.asarray(weight.astype("f4") * scale.astype("f4"))


@pytest.mark.parametrize("seed", range(60))
def test_any_blocks_slices_and_later_steps(tmp_path, seed, device, chunks):
    rng = random.Random(seed)
    kind = rng.choice(["float8_e4m3fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int8"])
    shape = random_shape(rng) if seed % 2 else (rng.choice([8, 21]), rng.choice([16, 40]))
    block = [rng.choice([1, 3, 4, 8, 99]) for _ in shape]
    weight = values(kind, shape, seed)
    # Arbitrary bits include subnormal, infinite and NaN scales.
    scale = values(rng.choice(["float32", "bfloat16"]), [-(-n // b) for n, b in zip(shape, block)])
    parts = {"w": [rng.randint(1, min(size, 2)) for size in shape]}
    gpuckpt.save(tmp_path / "m", {"w": weight, "w_s": scale}, partitions=parts)
    while "vocab" in (case := random_case(rng, dequantised(weight, scale, block)))[0]:
        pass
    options, size, index, moved = case
    expected = cast(np.zeros(size), target := rng.choice(FLOATS))
    out = to_device(expected, device)
    rule = Rule("(w)", scale=r"\1_s", block=block or None, fill=0, **options)
    report = gpuckpt.restore({"w": out}, tmp_path, [rule], allow_overflow=True)
    expected[index] = cast(moved, target)
    assert_same(out, expected, nan_bits=False)
    assert not report.unused


@pytest.mark.parametrize(
    ("counts", "block"),
    [((), (6, 8)), ((1,), (6, 8)), ((6,), (1, 8)), ((6, 1), (1, 8)), ((1, 8), (6, 1))],
)
def test_a_scale_for_the_tensor_or_each_row_needs_no_block(tmp_path, counts, block, device):
    weight = np.arange(48).reshape(6, 8).astype(ml_dtypes.float8_e4m3fn)
    scale = np.random.default_rng(0).random(counts, "f4")
    norm = np.ones(3, "f4")
    gpuckpt.save(tmp_path / "m", {"a.weight": weight, "a.weight_scale": scale, "n.weight": norm})
    rules = [Rule(r"(.*)\.weight", scale=r"\1.weight_scale"), Rule(r"(.*)_scale", r"new.\1")]
    grid = scale.reshape([-(-n // b) for n, b in zip(weight.shape, block)])
    out = {"a.weight": to_device(np.zeros((6, 8), "f4"), device), "n.weight": np.zeros(3, "f4")}
    gpuckpt.restore(out, tmp_path / "m", rules)
    assert_same(out["a.weight"], dequantised(weight, grid, block))
    gpuckpt.convert(tmp_path / "m", tmp_path / "out", rules, "bfloat16")
    found = gpuckpt.load(tmp_path / "out")
    assert list(found) == list(out)
    assert_same(found["a.weight"], cast(dequantised(weight, grid, block), "bfloat16"))


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"scale": "gone"}, "f4", "'w': its scale, 'gone', is absent"),
        ({"scale": "s"}, "f4", "give the block that it was quantised with"),
        ({"scale": "s", "block": (4, 2)}, "f4", r"blocks of \[4, 2\] make \[2, 4\]"),
        ({"scale": "s", "block": (4, 4)}, "i4", "not cast to the destination's int32"),
        ({"scale": "s", "block": (4, 4)}, "f2", "too large for float16"),
        ({"scale": "huge"}, "f8", "too large"),
    ],
)
def test_mistakes(tmp_path, options, dtype, message, device):
    weight = np.full((8, 8), 448, ml_dtypes.float8_e4m3fn)
    gpuckpt.save(
        tmp_path / "m", {"w": weight, "s": np.full((2, 2), 999, "f4"), "huge": np.float32(1e38)}
    )
    out = {"w": to_device(np.zeros((8, 8), dtype), device)}
    with pytest.raises(CheckpointError, match=message):
        gpuckpt.restore(out, tmp_path, [Rule("w", **options)], strict=False)


def test_scales_are_verified_before_anything_is_written(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": np.ones(4, ml_dtypes.float8_e5m2), "s": np.float32(2)})
    flip(tmp_path / "m.data-00000-of-00001", -1)
    out = np.zeros(4, "f4")
    with pytest.raises(CheckpointError, match="'s': checksum mismatch"):
        gpuckpt.restore({"w": out}, tmp_path, [Rule("w", scale="s")])
    assert not out.any()


def test_a_scale_of_higher_rank_is_broadcast_from_its_last_axis(tmp_path):
    stored = {"w": np.ones((2, 2), "i1"), "s": np.float32([1, 10]).reshape(1, 2, 1)}
    gpuckpt.save(tmp_path / "m", stored)
    gpuckpt.restore(out := {"w": np.zeros((2, 2), "f4")}, tmp_path, Rule("w", scale="s"))
    assert out["w"].tolist() == [[1, 1], [10, 10]]
