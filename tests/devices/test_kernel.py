"""The kernel against numpy. Without a GPU, these run its g++ build."""

import itertools
import random

import numpy as np
import pytest

import gpuckpt
from gpuckpt.core.dtypes import FLOATS, numpy_dtype
from tests.support import assert_same, cast, to_device, values

MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


def hard_cases(kind):
    """Every 16-bit pattern; for wider types, each exponent with ties and their neighbours."""
    dtype, bits = numpy_dtype(kind), MANTISSA_BITS[kind]
    if dtype.itemsize == 2:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    edges = {(m << shift) + d for shift in range(bits) for m in (1, 3) for d in (-1, 0, 1)}
    edges = {fraction % (1 << bits) for edge in edges for fraction in (edge, -edge)}
    exponents = range(256) if kind == "float32" else [0, 1, *range(860, 1160), 2046, 2047]
    word = f"u{dtype.itemsize}"
    cases = np.array(exponents, word)[:, None] << bits | np.array(sorted(edges), word)
    cases = np.concatenate([cases.ravel().view(dtype), values(kind, (20_000,))])
    return np.concatenate([cases, -cases])[: len(cases) * 2 // 4 * 4]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)))
def test_casts_round_as_numpy_does(tmp_path, source, target):
    cases = hard_cases(source)
    arrays = {"by four": cases, "singly": cases[:-1]}
    gpuckpt.save(tmp_path / "m", arrays)
    for name, found in gpuckpt.load(
        tmp_path / "m", device="cuda", dtype=target, allow_overflow=True
    ).items():
        assert_same(found, cast(arrays[name], target), nan_bits=False)


@pytest.mark.parametrize("seed", range(60))
def test_permutations_at_every_width_and_alignment(tmp_path, seed):
    rng = random.Random(seed)
    kind = ["uint8", "float16", "float32", "float64", "complex128"][seed % 5]
    shape = [rng.choice([1, 2, 4, 9, 32, 33, 70]) for _ in range(2)]
    shape += [rng.choice([2, 3, 8]) for _ in range(rng.randint(0, 2))]
    rng.shuffle(shape)
    array = values(kind, shape)
    gpuckpt.save(
        tmp_path / "m", {"w": array}, partitions={"w": [rng.randint(1, min(2, n)) for n in shape]}
    )

    target = rng.choice([kind, *FLOATS]) if kind in FLOATS else kind
    order, margin = rng.sample(range(len(shape)), len(shape)), rng.choice([0, 0, 1, 4])
    canvas = values(target, [shape[axis] + 2 * margin for axis in order], "canaries")
    inner = tuple(slice(margin, margin + shape[axis]) for axis in order)
    base = to_device(canvas, "cuda")
    gpuckpt.open(tmp_path / "m").read(
        "w", out=base[inner].transpose(np.argsort(order).tolist()), allow_overflow=True
    )
    canvas[inner] = cast(array, target).transpose(order)
    assert_same(base, canvas, nan_bits=target == kind)


def test_a_reversal_of_sixteen_axes(tmp_path):
    array = values("int8", (2,) * 16)
    gpuckpt.save(tmp_path / "m", {"w": array})
    base = to_device(np.zeros_like(array), "cuda")
    gpuckpt.open(tmp_path / "m").read("w", out=base.T)
    assert_same(base, array.T)
