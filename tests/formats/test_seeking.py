"""Single tensors of a V2 checkpoint, which are found without parsing its whole index."""

import random
import struct

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.formats.tensorflow import table
from gpuckpt.storage.files import File, MemoryFile
from tests import handmade, oracle
from tests.support import assert_same, flip, random_tiling, values


@pytest.fixture(scope="module")
def large(tf, tmp_path_factory):
    """A checkpoint whose index has several blocks, long names and sliced tensors."""
    rng, tensors = random.Random(0), {}
    for number in range(3000):
        name = f"{rng.getrandbits(20):x}/{'é' * rng.randrange(200)}/{number}"
        array = values("float32", (4, 3), number)
        tensors[name] = "float32", array, None if number % 9 else random_tiling(rng, (4, 3), 3)
    path = tmp_path_factory.mktemp("large") / "m"
    oracle.write(tf, path, "tf", tensors, shards=2)
    return path, {name: array for name, (_, array, _) in tensors.items()}


def test_a_seek_finds_what_the_listing_has(large):
    index = table.Table(File(f"{large[0]}.index")).read_all()
    assert len(index.blocks) > 2
    for key, value in list(zip(*index.items()))[::3]:
        assert index.get(key) == value
        assert index.get(key + b"\0") is None


@pytest.mark.parametrize("snappy", [False, True])
def test_single_reads_need_no_listing(large, tmp_path, monkeypatch, snappy, device):
    path, arrays = large
    if snappy:
        items = dict(zip(*table.Table(File(f"{path}.index")).read_all().items()))
        handmade.write_table(tmp_path / "m.index", items, snappy)
        for file in path.parent.glob("m.data*"):
            (tmp_path / file.name).symlink_to(file)
        path = tmp_path / "m"
    monkeypatch.delattr(table.Blocks, "items")
    whole, sliced = list(arrays)[1], list(arrays)[9]
    with gpuckpt.open(path) as ckpt:
        for name in (whole, sliced, min(arrays), max(arrays)):
            assert name in ckpt
            assert_same(ckpt.read(name, device=device), arrays[name])
            assert_same(ckpt.read(name, np.s_[1:, 2], device=device), arrays[name][1:, 2])
        assert_same(ckpt.read(sliced, out=np.empty((4, 3), "f4")), arrays[sliced])
    assert_same(gpuckpt.load(path, [sliced, whole], device)[sliced], arrays[sliced])
    assert_same(gpuckpt.tf.load_variable(path, whole, device), arrays[whole])


def test_misses_and_long_loops_go_to_the_listing(large):
    path, arrays = large
    with pytest.raises(KeyError, match="did you mean"):
        gpuckpt.open(path).read(max(arrays) + ":0")
    for absent in ("", "\ud800", b"x", 7):
        assert absent not in gpuckpt.open(path)
    with gpuckpt.open(path) as ckpt:
        for name in list(arrays)[:300]:
            assert_same(ckpt.read(name), arrays[name])
    assert sorted(ckpt) == sorted(arrays)


def test_opening_verifies_every_block(large, tmp_path):
    stored = large[0].with_suffix(".index").read_bytes()
    for at in range(0, len(stored) - 10_000, 100_000):
        (tmp_path / "m.index").write_bytes(stored)
        flip(tmp_path / "m.index", at)
        with pytest.raises(CheckpointError, match=r"m\.index: checksum mismatch"):
            gpuckpt.open(tmp_path / "m")


def test_a_restart_within_a_value_fails_the_listing():
    """A seek would find the entry that is hidden there, so the listing must not offer another."""
    hidden = handmade.block([(b"b", b"other")])[:-8]
    entries = handmade.block([(b"a", hidden), (b"c", b"")])[:-8]
    block = entries + struct.pack("<3I", 0, 4, 2)
    index = table.Table(MemoryFile("m", handmade.raw_table([(b"c", block)]))).read_all()
    with pytest.raises(CheckpointError, match="does not fit"):
        index.items()


def test_disorder_never_passes_for_absence(tmp_path):
    data = np.float32(1).tobytes()
    header, entry = b"\x08\x01", handmade.entry("float32", (), data).SerializeToString()
    runs = [[(b"", header)], [(b"c", entry)], [(b"b", entry)]]
    stored = [handmade.block(run)[:-8] for run in runs]
    restarts = np.cumsum([0, *map(len, stored[:-1])]).tolist()
    block = b"".join(stored) + struct.pack("<4I", *restarts, 3)
    (tmp_path / "m.index").write_bytes(handmade.raw_table([(b"c", block)]))
    for attempt in (list, lambda ckpt: ckpt.read("a"), lambda ckpt: "a" in ckpt):
        with pytest.raises(CheckpointError, match=r"m\.index: .*out of order"):
            attempt(gpuckpt.open(tmp_path / "m"))


def test_a_table_without_restarts_is_not_walked_for_each_name(tmp_path, monkeypatch):
    data = np.float32(1).tobytes()
    entry, names = handmade.entry("float32", (), data).SerializeToString(), range(10_000, 20_000)
    block = handmade.block([(b"", b"\x08\x01"), *((b"%d" % name, entry) for name in names)])
    (tmp_path / "m.index").write_bytes(handmade.raw_table([(b"9", block)]))
    (tmp_path / "m.data-00000-of-00001").write_bytes(data)
    ckpt, walks, walk = gpuckpt.open(tmp_path / "m"), [], table._entries
    monkeypatch.setattr(table, "_entries", lambda *given: walks.append(1) or walk(*given))
    assert [ckpt.read(str(name)) for name in names[:20]] == [1] * 20
    assert len(walks) <= 2
