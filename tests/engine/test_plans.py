"""Plans as values, and what the engine does for formats and features to come."""

import random

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, devices, engine
from gpuckpt.api import loading
from gpuckpt.api.checkpoint import Checkpoint, catalog_of
from gpuckpt.catalog import Catalog, Extent, Form, Kind, Piece, Tensors
from gpuckpt.core import dtypes, geometry
from gpuckpt.core.crc import crc32c
from gpuckpt.engine.plan import CONTINUES, PARTIAL, SLOT, UNHASHED
from gpuckpt.storage.files import File
from tests.support import assert_all_same, assert_same, cut, flip, random_region, to_device, values


def planned(path, device="cpu", names=None, verify=True, dtype=None):
    catalog = catalog_of(gpuckpt.open(path))
    home = loading.Home(lambda _: devices.choose(device))
    load = loading.prepare(catalog, loading.chosen(catalog, names), home, dtypes.cast_target(dtype))
    return engine.make_plan(engine.Draft(load.selection, load.requests, load.targets, verify)), load


@pytest.fixture
def read_bytes(monkeypatch):
    """The sizes of the reads of tensor data."""
    sizes, read_into = [], File.read_into

    def counted(file, offset, buffers, size):
        sizes.extend([size] * (".index" not in file.path))
        read_into(file, offset, buffers, size)

    monkeypatch.setattr(File, "read_into", counted)
    return sizes


def test_a_plan_is_a_value_that_holds_no_memory(tmp_path):
    gpuckpt.save(tmp_path / "m", {name: values("int8", (100,), name) for name in "abc"})
    plan, load = planned(tmp_path)
    assert load.targets.ready == 0
    assert plan == planned(tmp_path)[0]
    assert plan != planned(tmp_path, names=["a", "c"])[0]
    assert "position=[  0 100 200]" in repr(plan)


def test_whole_tensors_are_read_into_place_and_gaps_are_read_through(tmp_path):
    gpuckpt.save(tmp_path / "m", {name: values("int8", (100,), name) for name in "abc"})
    plan, _ = planned(tmp_path, names=["c", "a"])
    (chunk,) = plan.jobs
    assert [(read.position, read.size) for read in chunk.reads] == [(0, 300)]
    assert plan.segments.block.tolist() == [0, SLOT, 0]
    assert plan.segments.offset.tolist() == [0, 0, 128]
    checksums = [crc32c(values("int8", (100,), name), 0) for name in "ac"]
    assert plan.segments.expected.tolist() == [checksums[0], UNHASHED, checksums[1]]
    assert (len(plan.moves), plan.size) == (0, 200)


def test_a_large_extent_is_cut_and_its_header_hashed(tmp_path, limit):
    limit(chunk=4096, smallest_chunk=4096)
    gpuckpt.save(tmp_path / "m", {"w": np.zeros(2500, "f4")}, "tf-v1")
    plan, _ = planned(tmp_path)
    assert plan.segments.size[plan.segments.block != SLOT].tolist() == [4096, 4096, 1808]
    assert plan.segments.expected.tolist()[-4:] == [PARTIAL, PARTIAL, CONTINUES, PARTIAL]
    assert plan.segments.size.sum() == plan.draft.extents.length.sum()


def test_geometry_is_worked_out_once_for_each_kind(tmp_path):
    tensors = {f"t{i}": np.zeros((4, 6), "f4") for i in range(500)}
    gpuckpt.save(tmp_path / "m", tensors, partitions=dict.fromkeys(tensors, (1, 3)))
    plan, _ = planned(tmp_path, "cuda", dtype="float16")
    (pattern,) = plan.patterns
    assert (pattern.shape, pattern.source_strides, pattern.target_strides) == (
        (4, 2),
        (8, 4),
        (12, 2),
    )
    assert len(plan.moves) == 1500


class Views(Catalog):
    """Views of one storage, as torch saves them."""

    format = "views"

    def __init__(self, path, storage, views):
        path.write_bytes(b"odd" + storage.tobytes())
        self.path, self.files = str(path), [File(str(path))]
        self.names = {name: row for row, name in enumerate(views)}
        self._extent = Extent(self.files[0], 3, storage.nbytes, crc32c(storage, 0))
        self._views, self._base = list(views.values()), storage.ctypes.data

    def describe(self):
        return Tensors.of([Kind.whole(v.shape, dtypes.from_numpy(v.dtype)) for v in self._views])

    def piece(self, row, index):
        view = self._views[row]
        size = geometry.span(view.shape, view.strides, view.itemsize)
        return Piece(self._extent, view.ctypes.data - self._base, size, Form(strides=view.strides))


def random_view(rng, storage):
    flat = storage.view(rng.choice(["u1", "i2", "f4", "i8"]))
    while True:
        shape = [rng.randint(1, 12) for _ in range(rng.randint(0, 3))]
        steps = [rng.choice([0, 1, 1, 2, 5, 12, 40]) for _ in shape]
        reach = sum((size - 1) * step for size, step in zip(shape, steps))
        if reach < len(flat):
            first = rng.randrange(len(flat) - reach)
            strides = [step * flat.itemsize for step in steps]
            return np.lib.stride_tricks.as_strided(flat[first:], shape, strides)


@pytest.mark.parametrize("seed", range(30))
def test_pieces_that_overlap_are_right_and_read_once(tmp_path, seed, device, chunks, read_bytes):
    rng, storage = random.Random(seed), values("uint8", (4000,), seed)
    views = {f"v{i}": random_view(rng, storage) for i in range(rng.randint(2, 7))}
    ckpt = Checkpoint(Views(tmp_path / "m", storage, views))
    assert_all_same(ckpt.load(device=device), views)
    assert sum(read_bytes) == storage.nbytes
    assert_all_same(ckpt.load(device=device, verify=False), views)
    region = random_region(rng, views["v0"].shape)
    assert_same(ckpt.read("v0", region, device=device, verify=False), cut(views["v0"], region))


def test_one_read_feeds_several_devices(tmp_path, chunks, read_bytes):
    import cupy

    places = ["cpu", *(f"cuda:{i}" for i in range(min(2, cupy.cuda.runtime.getDeviceCount())))]
    array = values("float32", (64, 8 * len(places)))
    gpuckpt.save(tmp_path / "m", {"w": array})
    arrays = {place: to_device(np.zeros((64, 8), "f4"), place) for place in places}
    rules = [gpuckpt.Rule("w", p, region=np.s_[:, 8 * i : 8 * i + 8]) for i, p in enumerate(places)]
    gpuckpt.restore(arrays, tmp_path, rules)
    assert_all_same(arrays, dict(zip(places, np.hsplit(array, len(places)))))
    assert sum(read_bytes) == array.nbytes


@pytest.mark.parametrize("format", ["tf", "tf-v1"])
def test_word_comes_as_each_tensor_is_complete(tmp_path, device, tiny_chunks, format):
    tensors = {f"t{i:02}": values(["float32", "int32"][i % 2], (20, 10), i) for i in range(30)}
    gpuckpt.save(
        tmp_path / "m", tensors, partitions=dict.fromkeys(tensors, (1, 2)), shards=2, format=format
    )
    plan, load = planned(tmp_path / "m", device)
    seen = []
    for done in engine.Run(plan, load.targets).completing(2000):
        # V1's one checksum for a block is judged only when all its tensors have been read.
        assert format == "tf-v1" or load.targets.ready <= done.stop + 3
        for index, array in zip(done, load.targets.results(slice(done.start, done.stop))):
            assert_same(array, tensors[load.names[index]])
        seen += done
    assert seen == list(range(30))


def test_no_word_comes_for_a_damaged_tensor(tmp_path, device, tiny_chunks):
    gpuckpt.save(tmp_path / "m", {f"t{i}": np.ones(100) for i in range(9)})
    flip(tmp_path / "m.data-00000-of-00001", 5 * 800 + 799)
    plan, load = planned(tmp_path, device)
    seen = []
    with pytest.raises(CheckpointError, match="'t5': checksum mismatch"):
        seen += (i for done in engine.Run(plan, load.targets).completing(1000) for i in done)
    assert seen == list(range(5))


def test_unstacking_reads_each_byte_once(tmp_path, read_bytes):
    stacked = values("float32", (128, 16, 8))
    gpuckpt.save(tmp_path / "m", {"experts": stacked}, partitions={"experts": (4, 1, 1)})
    rules = [gpuckpt.Rule("experts", f"e{i}", region=i) for i in range(128)]
    report = gpuckpt.convert(tmp_path / "m", tmp_path / "out.safetensors", rules, shards=3)
    assert sum(read_bytes) == report.bytes_read == stacked.nbytes
    assert_all_same(
        gpuckpt.load(tmp_path / "out.safetensors"), {f"e{i}": stacked[i] for i in range(128)}
    )


def test_every_call_takes_an_open_checkpoint_and_leaves_it_open(tmp_path):
    import torch

    gpuckpt.save(tmp_path / "m", {"w": np.ones(2, "f4")})
    with gpuckpt.open(tmp_path / "m") as ckpt:
        for load in (gpuckpt.load, gpuckpt.torch.load, gpuckpt.jax.load):
            assert load(ckpt)["w"].tolist() == [1, 1]
        assert gpuckpt.restore({"w": np.zeros(2)}, ckpt).bytes == 8
        assert gpuckpt.torch.restore({"w": torch.zeros(2)}, ckpt).bytes == 8
        assert gpuckpt.jax.restore({"w": np.zeros(2, "f4")}, ckpt)["w"].tolist() == [1, 1]
        assert gpuckpt.convert(ckpt, tmp_path / "out").bytes == 8
        assert gpuckpt.tf.load_variable(ckpt, "w").tolist() == ckpt.read("w").tolist() == [1, 1]
    with pytest.raises(ValueError, match="closed"):
        gpuckpt.load(ckpt)
    public = {name for name in dir(ckpt) if not name.startswith("_")}
    assert public == {
        *("read", "load", "verify", "survey", "close", "path", "format", "has_checksums"),
        *("metadata", "get", "items", "keys", "values"),
    }
