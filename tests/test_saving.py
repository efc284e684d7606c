import errno
import os
import tracemalloc

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from tests.support import FORMATS, assert_all_same, to_device, values


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["int8", "float32", "complex128"])
def test_any_strides(tmp_path, format, kind, device):
    array = values(kind, (40, 37, 6))
    views = {
        "transposed": lambda a: a.transpose(2, 1, 0),
        "stepped": lambda a: a[::3, ::-1, 1:5],
        "column": lambda a: a[:, 3, 2],
        "scalar": lambda a: a[1, 2, 3, ...],
        "empty": lambda a: a[:, :0],
    }
    base = to_device(array, device)
    tensors = {name: view(base) for name, view in views.items()}
    gpuckpt.save(tmp_path / "m", tensors, format, partitions={"stepped": (2, 3, 1)}, shards=3)
    assert_all_same(gpuckpt.load(tmp_path), {name: view(array) for name, view in views.items()})


@pytest.mark.parametrize("format", FORMATS)
def test_python_values_and_other_byte_orders(tmp_path, format):
    tensors = {"step": 7, "text": ["é", "b"], "raw": b"a\0", "big": np.arange(3, dtype=">i4")}
    gpuckpt.save(tmp_path / "new" / "m", tensors, format)
    found = {name: array.tolist() for name, array in gpuckpt.load(tmp_path / "new").items()}
    assert found == {"step": 7, "text": ["é".encode(), b"b"], "raw": b"a\0", "big": [0, 1, 2]}


@pytest.mark.parametrize("format", FORMATS)
def test_no_tensors(tmp_path, format):
    gpuckpt.save(tmp_path / "m", {}, format)
    assert gpuckpt.load(tmp_path / "m") == {}


def test_partitions_are_cut_as_tensorflow_cuts_them(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": np.zeros(10)}, partitions={"w": (4,)}, shards=2)
    bounds = [(s.start, s.stop) for (s,) in gpuckpt.open(tmp_path / "m")["w"].slices]
    assert sorted(bounds) == [(0, 3), (3, 6), (6, 8), (8, 10)]
    assert [path.stat().st_size for path in tmp_path.glob("*.data-*-of-00002")] == [40, 40]


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ({"w": np.zeros(3)}, {"partitions": {"w": (4,)}}, ValueError, "cannot be cut"),
        ({"w": np.zeros(3)}, {"partitions": {"w": (1, 1)}}, ValueError, "cannot be cut"),
        ({"w": np.zeros(3)}, {"partitions": {"w:0": (1,)}}, ValueError, "did you mean 'w'"),
        ({"w": np.zeros(3)}, {"shards": 0}, ValueError, "shards"),
        ({"w": np.zeros(3)}, {"format": "h5"}, ValueError, "format"),
        ({"w": np.zeros(3, "u4")}, {"format": "tf-v1"}, ValueError, "'w': V1 has no uint32"),
        ({"w": np.zeros(3, "M8[s]")}, {}, TypeError, "'w'.*datetime"),
        ({"w": [None]}, {}, TypeError, "'w'.*only bytes and str"),
        ({"": 1}, {}, ValueError, "cannot be a name"),
        ({"w": np.broadcast_to(0.0, 1 << 28)}, {"format": "tf-v1"}, ValueError, "'w'.*2 GiB"),
    ],
)
def test_wrong_arguments_leave_nothing(tmp_path, tensors, options, error, message):
    with pytest.raises(error, match=message):
        gpuckpt.save(tmp_path / "m", tensors, **options)
    assert not os.listdir(tmp_path)


LAYOUTS = [{"format": format, "shards": shards} for format in FORMATS for shards in (1, 2)]
OLD = {"a": np.zeros(4), "b": np.zeros(4)}
NEW = {"a": np.ones(4), "b": np.ones(4)}


@pytest.mark.parametrize("old", LAYOUTS, ids=str)
@pytest.mark.parametrize("new", LAYOUTS, ids=str)
def test_overwriting_needs_leave_and_leaves_no_stale_file(tmp_path, old, new):
    gpuckpt.save(tmp_path / "a" / "m", OLD, **old)
    before = snapshot(tmp_path / "a")
    with pytest.raises(CheckpointError, match="already exists"):
        gpuckpt.save(tmp_path / "a" / "m", NEW, **new)
    assert snapshot(tmp_path / "a") == before
    gpuckpt.save(tmp_path / "a" / "m", NEW, overwrite=True, **new)
    gpuckpt.save(tmp_path / "b" / "m", NEW, **new)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


@pytest.mark.parametrize("old", LAYOUTS, ids=str)
@pytest.mark.parametrize("new", LAYOUTS, ids=str)
def test_no_moment_of_a_save_opens_with_mixed_values(tmp_path, old, new, monkeypatch):
    """What a kill would leave is the state between two renames."""
    gpuckpt.save(tmp_path / "m", OLD, **old)
    seen, rename = [], os.rename

    def look_after(*move):
        rename(*move)
        try:
            seen.append(sum(a.sum() for a in gpuckpt.load(tmp_path / "m", verify=False).values()))
        except CheckpointError:
            seen.append(None)

    monkeypatch.setattr(os, "rename", look_after)
    gpuckpt.save(tmp_path / "m", NEW, overwrite=True, **new)
    assert seen == [None] * (len(seen) - 1) + [8]


@pytest.mark.parametrize("failing", range(6))
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failed_rename_brings_the_old_checkpoint_back(tmp_path, failing, error, monkeypatch):
    gpuckpt.save(tmp_path / "m", OLD, shards=2)
    before, turns, rename = snapshot(tmp_path), iter(range(99)), os.rename

    def fail_once(*move):
        if next(turns) == failing:
            raise error
        rename(*move)

    monkeypatch.setattr(os, "rename", fail_once)
    with pytest.raises((KeyboardInterrupt, CheckpointError)):
        gpuckpt.save(tmp_path / "m", NEW, shards=2, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("format", FORMATS)
def test_an_interrupted_write_changes_nothing(tmp_path, format):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    gpuckpt.save(tmp_path / "m", OLD, format)
    before = snapshot(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        gpuckpt.save(tmp_path / "m", NEW, format, overwrite=True, progress=interrupt)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("format", "dtype"), [("tf", "f8"), ("tf-v1", "f8"), ("tf-v1", "i8")])
def test_memory_is_bounded(tmp_path, format, dtype):
    array = np.broadcast_to(np.arange(4096, dtype=dtype), (4096, 4096))
    tracemalloc.start()
    gpuckpt.save(tmp_path / "m", {"w": array}, format)
    gpuckpt.open(tmp_path / "m").verify()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


def test_a_list_of_bytes_keeps_its_nuls(tmp_path):
    gpuckpt.save(tmp_path / "m", {"s": [b"a\0", b"\0\0"]})
    assert gpuckpt.load(tmp_path)["s"].tolist() == [b"a\0", b"\0\0"]


def test_overwriting_spares_what_is_no_checkpoint(tmp_path):
    records = tmp_path / "m-00000-of-00002"
    records.write_bytes(b"a data set" * 9)
    gpuckpt.save(tmp_path / "m", {"w": [1]}, overwrite=True)
    assert records.read_bytes() == b"a data set" * 9
    with pytest.raises(gpuckpt.CheckpointError, match="already exists"):
        gpuckpt.save(tmp_path / "m", {"w": [1]}, "tf-v1", shards=2)
    (tmp_path / "n.index" / "inner").mkdir(parents=True)
    with pytest.raises(gpuckpt.CheckpointError, match="a folder is in the way"):
        gpuckpt.save(tmp_path / "n", {"w": [1]}, overwrite=True)


def test_a_save_is_not_hidden_by_an_older_one(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": [1]}, "safetensors")
    (tmp_path / "m" / "checkpoint").write_text('model_checkpoint_path: "old"')
    with pytest.raises(ValueError, match="would still open as its TensorFlow checkpoint"):
        gpuckpt.save(tmp_path / "m", {"w": [2]}, "safetensors", overwrite=True)
    (tmp_path / "m" / "model.safetensors").rename(tmp_path / "p")
    gpuckpt.save(tmp_path / "p", {"w": [2]}, "tf-v1", shards=2, overwrite=True)
    assert gpuckpt.load(tmp_path / "p")["w"] == [2]


@pytest.mark.parametrize(
    ("tensors", "message"), [([1], "cannot be a list"), ({"a": {"b": 1}}, "'a' is a mapping")]
)
def test_tensors_must_be_a_flat_mapping(tmp_path, tensors, message):
    with pytest.raises(TypeError, match=message):
        gpuckpt.save(tmp_path / "m", tensors)


@pytest.mark.parametrize("name", ["m.pt", "m.bin", "m.gguf", "m.npz", "m.weights.h5", "m.PTH"])
def test_another_formats_suffix_needs_a_format(tmp_path, name):
    with pytest.raises(ValueError, match="named for a format that gpuckpt does not write"):
        gpuckpt.save(tmp_path / name, NEW)
    assert not os.listdir(tmp_path)
    gpuckpt.save(tmp_path / name, NEW, "tf")
    assert_all_same(gpuckpt.load(tmp_path / name), NEW)


@pytest.mark.parametrize(
    ("name", "metadata", "error", "message"),
    [
        ("m", {"alpha": "16"}, ValueError, "'alpha': format 'tf' holds no metadata"),
        ("m.safetensors", {"alpha": 16}, TypeError, "'alpha'.*not str to int"),
        ("m.safetensors", ["alpha"], TypeError, "cannot be a list"),
        ("m.safetensors", {"a": "\udcff"}, ValueError, "only valid Unicode"),
        ("m.safetensors", {"DCP_SHARDING_INFO": "{}"}, ValueError, "layout of DCP's slices"),
    ],
)
def test_metadata_that_cannot_be_written(tmp_path, name, metadata, error, message):
    with pytest.raises(error, match=message):
        gpuckpt.save(tmp_path / name, NEW, metadata=metadata)
    assert not os.listdir(tmp_path)


def test_v1_shards_do_not_take_the_place_of_v2_data(tmp_path):
    gpuckpt.save(tmp_path / "m", OLD, shards=2)
    with pytest.raises(ValueError, match="would pass for V2's data files"):
        gpuckpt.save(tmp_path / "m.data", NEW, "tf-v1", shards=2)
    assert_all_same(gpuckpt.load(tmp_path / "m"), OLD)


def test_overwriting_a_variant_removes_its_index(tmp_path):
    gpuckpt.save(tmp_path / "m.fp16.safetensors", OLD, shards=2)
    index = tmp_path / "m.fp16.safetensors.index.json"
    index.rename(tmp_path / "m.safetensors.index.fp16.json")
    gpuckpt.save(tmp_path / "m.fp16.safetensors", NEW, overwrite=True)
    assert os.listdir(tmp_path) == ["m.fp16.safetensors"]


@pytest.mark.parametrize("format", [*FORMATS, "safetensors"])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_overwriting_keeps_the_mode(tmp_path, format, before, after, mode):
    path = tmp_path / ("m.safetensors" if format == "safetensors" else "m")
    gpuckpt.save(path, OLD, format, shards=before)
    for file in tmp_path.iterdir():
        file.chmod(mode)
    gpuckpt.save(path, NEW, format, shards=after, overwrite=True)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {mode}
