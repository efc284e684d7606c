import random
import struct

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core import dtypes
from gpuckpt.formats.tensorflow.slices import FULL
from gpuckpt.formats.tensorflow.wire import varint
from gpuckpt.pb.tensor_pb2 import TensorProto
from tests import oracle
from tests.handmade import sized, write_v1
from tests.support import V2_TYPES, assert_all_same, assert_same, flip, values


def floats(*numbers):
    return TensorProto(float_val=numbers).SerializeToString()


def typed(kind, array):
    """Put values in their typed field through the protobuf library."""
    field = TensorProto.DESCRIPTOR.fields_by_number[dtypes.BY_NAME[kind].field].name
    if field == "float8_val":
        return TensorProto(float8_val=array.tobytes()).SerializeToString()
    if array.dtype.kind == "c" or kind in ("float32", "float64"):
        return sized(dtypes.BY_NAME[kind].field, array.tobytes())  # keeps the bits of NaNs
    items = array.view("u2") if field == "half_val" else array
    return TensorProto(**{field: items.tolist()}).SerializeToString()


@pytest.mark.parametrize("snappy", [False, True])
@pytest.mark.parametrize("layout", ["packed", "two runs", "content"])
def test_every_dtype_in_every_layout(tmp_path, layout, snappy, device, chunks):
    expected, tensors = {}, {}
    for kind in V2_TYPES:
        array = expected[kind] = values(kind, (90,))
        if layout == "packed":
            proto = typed(kind, array)
        elif layout == "two runs":
            proto = typed(kind, array[:31]) + b"\x18\x01" + typed(kind, array[31:])
        elif kind == "string":
            proto = sized(4, b"".join([*map(varint, map(len, array)), *array]))
        else:
            proto = sized(4, array.tobytes()) + typed(kind, array[:1])
        tensors[kind] = kind, (90,), {(FULL,): proto}
    assert_all_same(
        gpuckpt.load(write_v1(tmp_path / "m", tensors, snappy), device=device), expected
    )


def test_unpacked_fields_and_snappy_as_tensorflow_reads_them(tf, tmp_path):
    unpacked = b"".join(b"\x2d" + struct.pack("<f", x) for x in (1, 2, 3))
    integers = b"\x38\x05" + b"\x38" + varint((1 << 64) - 2) + sized(7, b"\x07")
    tensors = {
        "f": ("float32", (3,), {(FULL,): unpacked}),
        "i": ("int32", (3,), {(FULL,): integers}),
    }
    path = write_v1(tmp_path / "m", tensors, snappy=True)
    found = gpuckpt.load(path)
    assert [found["f"].tolist(), found["i"].tolist()] == [[1, 2, 3], [5, -2, 7]]
    assert_same(oracle.read(tf, path, "f", "float32"), found["f"])
    assert_same(oracle.read(tf, path, "i", "int32"), found["i"])


SOUND = {"sound": ("float32", (2,), {(FULL,): floats(1, 2)})}


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (
            ("float32", (4,), {((0, 3),): floats(1, 2, 3), ((2, 2),): floats(3, 4)}),
            r"overlap at \[2:3\]",
        ),
        (("float32", (2,), {(FULL,): floats(1, 2), ((0, 2),): floats(1, 2)}), "2 slices overlap"),
        (
            ("float32", (4,), {((0, 1),): floats(1), ((3, 1),): floats(4)}),
            r"no slice covers \[1:3\]",
        ),
        (("float32", (2,), {(FULL,): None}), "listed but not stored"),
        (("float32", (3,), {(FULL,): floats(1, 2)}), r"8 stored bytes cannot be float32 \[3\]"),
        (("float32", (1,), {(FULL,): floats(1, 2)}), "cannot be float32"),
        (("float32", (1,), {(FULL,): b""}), "cannot be float32"),
        (("float32", (2,), {(FULL,): floats(1) + sized(4, bytes(8))}), "both in a typed field"),
        (("float32", (1,), {(FULL,): sized(5, bytes(4)) + sized(5, b"1")}), "cut short"),
        (("int32", (2,), {(FULL,): sized(7, b"\x81\x01")}), "1 of its 2 values"),
        (("int32", (2,), {(FULL,): sized(7, b"\1\2\3")}), "more than its 2 values"),
        (("int32", (2,), {(FULL,): sized(7, b"\1\x80")}), "cut short"),
        (("int32", (1,), {(FULL,): sized(7, b"\x80" * 10 + b"\1")}), "overlong"),
        (("int8", (1 << 50,), {(FULL,): sized(7, b"\1")}), "cannot be int8"),
        (("string", (1 << 40,), {(FULL,): sized(8, b"a")}), "cannot be string"),
        (("string", (1,), {(FULL,): sized(8, b"a") + sized(4, b"\1b")}), "both in a typed field"),
        (("string", (1,), {(FULL,): b"\x42\x7fa"}), "past the end"),
        (("float32", (4,), {((2, 3),): floats(1, 2, 3)}), "'2,3' does not fit"),
        (("float32", (4,), {((-1, 2),): floats(1, 2)}), "does not fit"),
        (("float32", (4,), {((0, 0),): b""}), "does not fit"),
        (("float32", (4,), {((1, -1),): floats(1, 2, 3)}), "does not fit"),
        (("float32", (4,), {(((1 << 63) - 1, 1),): floats(1)}), "does not fit"),
        (("float32", (4,), {(FULL, FULL): floats(1, 2, 3, 4)}), "does not fit"),
        ((101, (1,), {(FULL,): floats(1)}), "dtype number, 101"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_tensor_fails_alone(tmp_path, tensor, message, device):
    with gpuckpt.open(write_v1(tmp_path / "m", {"bad": tensor, **SOUND})) as ckpt:
        with pytest.raises(CheckpointError, match=f"/m: tensor 'bad': .*{message}"):
            ckpt.read("bad", device=device)
        assert ckpt.read("sound").tolist() == [1, 2]


def test_the_stored_part_of_a_partly_saved_tensor_can_be_read(tmp_path):
    ckpt = gpuckpt.open(
        write_v1(tmp_path / "m", {"w": ("float32", (4,), {((2, 2),): floats(3, 4)})})
    )
    assert ckpt.read("w", np.s_[2:]).tolist() == [3, 4]
    with pytest.raises(CheckpointError, match=r"no slice covers \[1:2\]"):
        ckpt.read("w", np.s_[1:])


def test_a_tensor_without_slices_is_absent(tmp_path):
    assert list(gpuckpt.open(write_v1(tmp_path / "m", {"w": ("float32", (1,), {}), **SOUND}))) == [
        "sound"
    ]


def test_shards_that_disagree(tmp_path):
    write_v1(tmp_path / "m-00000-of-00002", {"w": ("float32", (2,), {((0, 1),): floats(1)})})
    write_v1(tmp_path / "m-00001-of-00002", {"w": ("float32", (3,), {((1, 1),): floats(2)})})
    with pytest.raises(CheckpointError, match=r"00001-of-00002: tensor 'w'.*\[3\] here.*\[2\] in"):
        gpuckpt.load(tmp_path / "m")


def test_a_lost_shard_never_passes_for_a_smaller_model(tmp_path):
    gpuckpt.save(tmp_path / "m", {"a": np.ones(2), "b": np.ones(2)}, "tf-v1", shards=2)
    (tmp_path / "m-00001-of-00002").unlink()
    ckpt = gpuckpt.open(tmp_path / "m")
    for attempt in (ckpt.load, ckpt.verify, lambda: list(ckpt), lambda: ckpt.read("b")):
        with pytest.raises(CheckpointError, match="m-00001-of-00002: the file is missing"):
            attempt()
    assert ckpt.read("a").tolist() == [1, 1]
    assert [info.name for info in ckpt.survey()[0]] == ["a"]


@pytest.mark.parametrize("version", [{"producer": -1}, {"min_consumer": 2}, {"bad_consumers": [1]}])
def test_refused_versions(tmp_path, version):
    with pytest.raises(CheckpointError, match="format version"):
        gpuckpt.open(write_v1(tmp_path / "m", SOUND, **version))


def test_a_damaged_block_names_the_tensors_that_share_it(tmp_path, device):
    arrays = {name: values("float32", (40_000,), name) for name in "abcd"}
    gpuckpt.save(tmp_path / "m", arrays, "tf-v1")
    flip(tmp_path / "m", -1000)
    with pytest.raises(CheckpointError, match=r"'c': checksum mismatch.*also holds 'd'"):
        gpuckpt.load(tmp_path / "m", device=device)
    assert_same(gpuckpt.load(tmp_path / "m", ["a"])["a"], arrays["a"])


def test_strings_of_every_length_cross_the_windows(tf, tmp_path):
    rng = np.random.default_rng(0)
    sizes = rng.choice([0, 1, 9, 127, 128, 300, 70_000], 3000, p=[0.166] * 6 + [0.004])
    strings = np.fromiter(map(rng.bytes, sizes.tolist()), object)
    for format in ("tf-v1", "tf"):
        oracle.write(tf, tmp_path / format, format, {"s": ("string", strings, None)})
        assert gpuckpt.load(tmp_path / format)["s"].tolist() == strings.tolist()


@pytest.mark.parametrize("alphabet", [b"B", b"B\x01\x02", b"aBcdefgh"])
def test_strings_that_look_like_records(tf, tmp_path, alphabet):
    """`B` is the tag of a string."""
    rng = random.Random(0)
    strings = np.fromiter((bytes(rng.choices(alphabet, k=n % 70)) for n in range(12_000)), object)
    oracle.write(tf, tmp_path / "m", "tf-v1", {"s": ("string", strings, None)})
    assert gpuckpt.load(tmp_path / "m")["s"].tolist() == strings.tolist()
