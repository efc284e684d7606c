"""Whatever the bytes, the result is the right values or a CheckpointError."""

import contextlib
import random

import pytest

import gpuckpt
from gpuckpt import CheckpointError
from tests import oracle
from tests.fuzz.targets import SEPARATOR, TARGETS, run
from tests.support import FORMATS, assert_all_same, values

EDGES = [
    b"\0",
    b"\1",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff" * 9 + b"\1",
    b"\xff\xff\xff\x7f",
    b"-1",
    b"9" * 20,
]


@pytest.mark.filterwarnings("ignore:invalid.* escape sequence")
@pytest.mark.parametrize("name", TARGETS)
def test_seeded_fuzzing(tmp_path, name):
    rng, target = random.Random(name), TARGETS[name]
    seeds = list(target.seeds(tmp_path))
    assert len(gpuckpt.load(target.build(tmp_path, seeds[0]))) > 0
    for _ in range(target.rounds):
        data = bytearray(SEPARATOR.join(rng.choice(seeds)))
        for _ in range(rng.randint(1, 3)):
            at, new = rng.randrange(len(data)), rng.choice([*EDGES, *[rng.randbytes(1)] * 6])
            data[at : at + rng.choice([len(new), len(new), 1, 0])] = new
        run(target, tmp_path, bytes(data))


@pytest.mark.parametrize("format", FORMATS)
def test_every_flip_and_every_cut(tf, tmp_path, format):
    halves = [((0, 2), (0, 1)), ((0, 2), (1, 3))]
    tensors = {
        kind: (kind, values(kind, (2, 3)), halves) for kind in ("float32", "int32", "string")
    }
    tensors["whole"] = "float64", values("float64", (2,)), None
    oracle.write(tf, tmp_path / "m", format, tensors, shards=2)
    expected = {name: array for name, (_, array, _) in tensors.items()}
    for file in list(tmp_path.iterdir()):
        sound = file.read_bytes()
        for at in range(len(sound)):
            for bits in (0x01, 0x80, 0xFF):
                file.write_bytes(sound[:at] + bytes([sound[at] ^ bits]) + sound[at + 1 :])
                with contextlib.suppress(CheckpointError):
                    assert_all_same(gpuckpt.load(tmp_path / "m"), expected)
            file.write_bytes(sound[:at])
            with pytest.raises(
                CheckpointError, match=f"truncated: expected at least .*found {at:,};"
            ):
                gpuckpt.load(tmp_path / "m")
        file.write_bytes(sound)
