"""Many small tensors, which share reads, slabs, casts and copies."""

import random

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core import dtypes
from gpuckpt.formats.tensorflow import entries, wire
from gpuckpt.pb.checkpoint_pb2 import BundleEntryProto
from tests import oracle
from tests.support import assert_same, cast, flip, random_shape, values

KINDS = ["float32", "float64", "bfloat16", "float16", "int8", "int64", "complex128", "bool"]


def small_tensors(rng, count):
    kinds = [rng.choice(KINDS) for _ in range(count)]
    return {f"t{i}": (k, values(k, random_shape(rng, 90), i), None) for i, k in enumerate(kinds)}


@pytest.mark.parametrize("dtype", [None, *dtypes.FLOATS])
def test_any_choice_of_small_tensors(tf, tmp_path, limit, device, dtype):
    limit(slab=9000, chunk=4096)
    rng = random.Random(str(dtype))
    tensors = small_tensors(rng, 300)
    oracle.write(tf, tmp_path / "m", "tf", tensors)
    for count in (1, 40, 300):
        names = rng.sample(sorted(tensors), count)
        found = gpuckpt.load(tmp_path / "m", names, device, dtype, allow_overflow=True)
        assert list(found) == names
        for name, array in found.items():
            kind, stored, _ = tensors[name]
            is_cast = dtype and kind in dtypes.FLOATS
            assert_same(array, cast(stored, dtype) if is_cast else stored, nan_bits=not is_cast)
            assert (array.ctypes.data if device == "cpu" else array.data.ptr) % 64 == 0


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_damage_among_small_tensors_is_named(tmp_path, device, dtype):
    gpuckpt.save(tmp_path / "m", {f"t{i:03}": np.full(5, i, "f4") for i in range(600)}, shards=2)
    flip(tmp_path / "m.data-00001-of-00002", 20 * 200 + 7)
    with gpuckpt.open(tmp_path / "m") as ckpt:
        for call in (lambda: ckpt.load(device=device, dtype=dtype), ckpt.verify):
            with pytest.raises(CheckpointError, match="checksum mismatch") as caught:
                call()
            assert [problem.tensor for problem in caught.value.problems] == ["t401"]
        for number in (399, 403, 400):
            assert ckpt.read(f"t{number}", device="cpu").tolist() == [number] * 5
        with pytest.raises(CheckpointError, match="tensor 't401': checksum mismatch"):
            ckpt.read("t401", device="cpu")


def test_columns_agree_with_protobuf():
    rng, messages = random.Random(0), []
    for _ in range(3000):
        sizes = {"dtype": 5, "shard_id": 20, "offset": 63, "size": 63, "crc32c": 32}
        numbers = {name: rng.getrandbits(rng.randint(0, bits)) for name, bits in sizes.items()}
        shape = rng.randbytes(rng.choice([0, 4, 200]))
        messages.append(BundleEntryProto(shape=shape, **numbers).SerializeToString())
    sound = len(messages)
    for message in filter(None, messages[:sound]):
        at = rng.randrange(len(message))
        messages += [message[:at], message[:at] + rng.randbytes(1) + message[at + 1 :]]
    messages.append(BundleEntryProto(offset=-1).SerializeToString())
    read = wire.columns(messages, entries.FIELDS)
    regular, fields = read.is_regular, read.fields
    assert regular[:sound].all()
    assert not regular[-1]
    for row in np.flatnonzero(regular):
        proto, found = BundleEntryProto.FromString(messages[row]), [v[row] for v, _ in fields]
        wide = [len(proto.shape), proto.offset, proto.size, proto.crc32c]
        assert [found[1], *found[3:]] == wide
        assert found[2] == proto.shard_id or found[2] >> 31


def test_small_tensors_count_as_progress(tmp_path):
    gpuckpt.save(tmp_path / "m", {"a": np.ones(5, "f4"), "b": np.ones(3, "i1")})
    calls = []
    with gpuckpt.open(tmp_path) as ckpt:
        ckpt.load(progress=lambda *counts: calls.append(counts))
        ckpt.verify(progress=lambda *counts: calls.append(counts))
    assert calls == [(23, 23)] * 2
