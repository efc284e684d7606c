import struct

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core.crc import crc32c, mask
from gpuckpt.formats.tensorflow.slices import slice_key
from tests import oracle
from tests.handmade import entry, write_v2
from tests.support import assert_all_same, assert_same, values

DATA = np.arange(4, dtype=np.float32).tobytes()


def big_endian(tmp_path):
    kinds = ["float16", "bfloat16", "float32", "int64", "complex64", "complex128", "int8"]
    expected, entries, data = {}, {}, b""
    for kind in kinds:
        array = expected[kind] = values(kind, (9, 31))
        word = array.itemsize // (2 if array.dtype.kind == "c" else 1)
        stored = array.view(f"u{word}").byteswap().tobytes()
        entries[kind.encode()] = entry(kind, array.shape, stored, offset=len(data))
        data += stored
    lengths = struct.pack(">II", 2, 0)
    rest = struct.pack(">I", mask(crc32c(lengths, 0))) + b"ab"
    crc = mask(crc32c(lengths + rest, 0))
    entries[b"string"] = entry("string", (2,), b"\2\0" + rest, offset=len(data), crc32c=crc)
    expected["string"] = np.array([b"ab", b""], object)
    return write_v2(tmp_path / "m", entries, data + b"\2\0" + rest, endianness=1), expected


def test_big_endian(tmp_path, device, chunks):
    path, expected = big_endian(tmp_path)
    assert_all_same(gpuckpt.load(path, device=device), expected)


def test_tensorflow_reads_that_big_endian_bundle_alike(tf, tmp_path):
    path, expected = big_endian(tmp_path)
    for kind, array in expected.items():
        assert_same(oracle.read(tf, path, kind, kind), array)


def test_spare_bits_of_narrow_types_are_cleared(tmp_path, device):
    path = write_v2(tmp_path / "m", {b"w": entry("int4", (2,), b"\x0e\xfe")}, b"\x0e\xfe")
    assert_same(gpuckpt.load(path, device=device)["w"], np.array([-2, -2], "int4"))


def test_entries_may_share_bytes(tmp_path, device, chunks):
    entries = {b"a": entry("float32", (4,), DATA), b"b": entry("float32", (4,), DATA)}
    entries[b"c"] = entry("float32", (2,), DATA[4:12], offset=4)
    ramp = np.arange(4, dtype=np.float32)
    found = gpuckpt.load(write_v2(tmp_path / "m", entries, DATA), device=device)
    assert_all_same(found, {"a": ramp, "b": ramp, "c": ramp[1:3]})


HALVES = [((0, 2),), ((2, 2),)]


def sliced(second):
    entries = {b"bad": entry("float32", (4,), parts=HALVES)}
    entries[slice_key(b"bad", HALVES[0])] = entry("float32", (2,), DATA[:8])
    return entries | ({slice_key(b"bad", HALVES[1]): second} if second else {})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (entry("float32", (4,), DATA, shard_id=1), "shard 1 of 1"),
        (entry("float32", (4,), DATA, shard_id=-1), "shard -1 of 1"),
        (entry("float32", (4,), DATA, offset=-4), "negative"),
        (entry("float32", (4,), DATA, size=-16), "negative"),
        (entry("float32", (4,), DATA, offset=4), "truncated: expected at least 20 bytes, found 16"),
        (entry("float32", (3,), DATA), r"16 stored bytes cannot be float32 \[3\]"),
        (entry("float32", (4,), DATA, crc32c=0), "checksum mismatch"),
        (entry("float32", (-4,), DATA), "negative or too large"),
        (entry("float32", (1 << 32, 1 << 32, 0)), "negative or too large"),
        (entry("float32", (1,) * 65, DATA[:4]), "rank is 65"),
        (entry("float32", (1 << 40,), DATA), "cannot be float32"),
        (entry("string", (1 << 40,), DATA), "cannot be string"),
        (entry("string", (2,), DATA), "10 bytes hold strings of 0"),
        (entry("variant", (1,), DATA), "damaged data"),
        (entry("int4", (4,), DATA), "more than its 4 values"),
        *((entry(number, (4,), DATA), f"dtype number, {number}") for number in (0, 20, 99, 101)),
        (sliced(None), r"\[2:4\] is listed but not stored"),
        (sliced(entry("int32", (2,), DATA[8:], offset=8)), "stored as int32"),
        (sliced(entry("float32", (1, 2), DATA[8:], offset=8)), r"stored as float32 \[1, 2\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_tensor_fails_alone(tmp_path, bad, message, device):
    entries = bad if isinstance(bad, dict) else {b"bad": bad}
    path = write_v2(tmp_path / "m", {**entries, b"sound": entry("float32", (4,), DATA)}, DATA)
    with pytest.raises(CheckpointError, match=rf"/m\..*: tensor 'bad': .*{message}"):
        gpuckpt.load(path, device=device)
    assert gpuckpt.load(path, ["sound"])["sound"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"endianness": 2}, "byte order"),
        ({"num_shards": 0}, "counts 0 shards"),
        ({"num_shards": 1 << 30}, "counts 1073741824 shards"),
        ({"version": {"min_consumer": 2}}, "format version"),
    ],
)
def test_refused_headers(tmp_path, header, message):
    with pytest.raises(CheckpointError, match=message):
        gpuckpt.open(write_v2(tmp_path / "m", {b"w": entry("float32", (4,), DATA)}, DATA, **header))
