"""Slice keys, varints and tables, against bytes that TensorFlow and protobuf make."""

import numpy as np
import pytest

import gpuckpt
from gpuckpt.core.regions import parse_extents
from gpuckpt.formats.tensorflow import slices, wire
from gpuckpt.pb.tensor_pb2 import TensorProto
from tests import handmade, oracle
from tests.support import values


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        (b"w", "", "00 77 0001 00"),
        (b"w", "0,4", "00 77 0001 0101 80 84"),
        (b"w", "2,2:-", "00 77 0001 0102 82 82 80 7f"),
        (b"w", "63,64", "00 77 0001 0101 bf c040"),
        (b"w", "8191,8192", "00 77 0001 0101 dfff e02000"),
        (b"w", "134217728,4294967296", "00 77 0001 0101 f808000000 f900000000"),
        (b"w", "0,9223372036854775807", "00 77 0001 0101 80 ffc07fffffffffffffff"),
        (b"a\0b\xff", "-", "00 61 00ff 62 ff00 0001 0101 80 7f"),
    ],
)
def test_slice_keys(name, text, key):
    assert slices.slice_key(name, parse_extents(text)) == bytes.fromhex(key)


@pytest.mark.parametrize("kind", ["int8", "uint8", "uint16", "int32", "int64"])
def test_varints_agree_with_protobuf(kind):
    array = values(kind, (3000,))
    message = TensorProto(int64_val=array.tolist()).SerializeToString()
    packed = message[wire.read_header(message)[2] :]
    assert wire.encode_varints(array).tobytes() == packed
    decoded, used = wire.decode_varints(packed + b"\x80", array.itemsize)
    assert (decoded.tobytes(), used) == (array.tobytes(), len(packed))


def test_our_data_blocks_are_tensorflows_byte_for_byte(tf, tmp_path):
    array = np.array([1, 2], np.float32)
    for format, suffix, size in [("tf-v1", "", 71), ("tf", ".index", 41)]:
        oracle.write(tf, tmp_path / f"theirs{format}", format, {"w": ("float32", array, None)})
        gpuckpt.save(tmp_path / f"ours{format}", {"w": array}, format)
        ours, theirs = (tmp_path / f"{who}{format}{suffix}" for who in ("ours", "theirs"))
        assert ours.read_bytes()[:size] == theirs.read_bytes()[:size]


ONE = handmade.block([(b"", b"\x08\x01")])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated"),
        (handmade.raw_table([(b"", ONE)])[:-1], "truncated"),
        (handmade.raw_table([(b"", ONE)])[30:], "past the end"),
        (b"\1" + handmade.raw_table([(b"", ONE)])[1:], "checksum mismatch"),
        (handmade.raw_table([(b"", ONE)], kind=2), "type 2"),
        (handmade.raw_table([(b"", ONE[:-4] + b"\xff\0\0\0")]), "restart array"),
        (handmade.raw_table([(b"", b"\0\0\x7f" + ONE)]), "does not fit"),
        (handmade.raw_table([(b"", b"\5\0\0" + ONE)]), "does not fit"),
        (handmade.raw_table([(b"", b"\x80" * 11 + ONE)]), "overlong"),
        (handmade.raw_table([(b"b", handmade.block([(b"b", b""), (b"a", b"")]))]), "out of order"),
        (handmade.raw_table([(b"", ONE), (b"a", ONE)]), "out of order"),
        (handmade.raw_table([(b"", b"\xff\xff\xff\x7f\0a")], kind=1), "claims to hold"),
        (handmade.raw_table([(b"", b"\x09\0a\x01\x00")], kind=1), "Snappy block is damaged"),
        (handmade.raw_table([(b"", b"\x09\0a")], kind=1), "Snappy block is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables(tmp_path, data, message):
    (tmp_path / "m.index").write_bytes(data)
    with pytest.raises(gpuckpt.CheckpointError, match=rf"m\.index: .*{message}"):
        gpuckpt.open(tmp_path / "m")
