import json
import os
import struct

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import gpuckpt
from gpuckpt import CheckpointError
from tests.support import assert_all_same, assert_same, to_device, values

KINDS = [
    *("bool", "bfloat16", "complex64", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
]
ARRAYS = {kind: values(kind, (7, 30)) for kind in KINDS}
ARRAYS |= {
    "scalar": values("int8", ()),
    "empty": values("float32", (0, 2)),
    "模型": values("int8", (1,)),
}


def test_reads_what_the_library_writes(tmp_path, device, chunks):
    tensors = {
        name: torch.tensor(list(a.tobytes()), dtype=torch.uint8)
        .view(getattr(torch, a.dtype.name))
        .reshape(a.shape)
        for name, a in ARRAYS.items()
        if a.size
    }
    tensors["empty"] = torch.zeros(0, 2)
    tensors["fp4"] = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors")
    expected = ARRAYS | {"fp4": np.array([[0.5, 1, 6, -6]], "float4_e2m1fn")}
    assert_all_same(gpuckpt.load(tmp_path, device=device), expected)


@pytest.mark.parametrize("shards", [1, 3])
def test_the_library_reads_what_we_write(tmp_path, device, shards):
    arrays = ARRAYS | {"fp4": np.array([[0.5, 1, 6, -6]], "float4_e2m1fn")}
    gpuckpt.save(
        tmp_path, {n: to_device(a, device) for n, a in arrays.items()}, "safetensors", shards=shards
    )
    found = {}
    for file in tmp_path.glob("*.safetensors"):
        found |= dict(safetensors.deserialize(file.read_bytes()))
    assert len(os.listdir(tmp_path)) == {1: 1, 3: 4}[shards]
    assert bytes(found.pop("fp4")["data"]) == b"\x21\xf7"
    assert {name: (tuple(t["shape"]), bytes(t["data"])) for name, t in found.items()} == {
        name: (array.shape, array.tobytes()) for name, array in ARRAYS.items()
    }
    assert_all_same(gpuckpt.load(tmp_path), arrays)


def test_a_hub_model_loads_bit_for_bit(pytestconfig):
    if pytestconfig.getoption("--gpu"):
        pytest.skip("it needs the model hub")
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    assert_all_same(gpuckpt.load(os.path.dirname(path)), safetensors.numpy.load_file(path))


@pytest.fixture
def sharded(tmp_path):
    """A snapshot in the hub's cache, whose files are links to blobs outside it."""
    folder, homes = tmp_path / "snapshot", {}
    folder.mkdir()
    for number, name in enumerate("ab", 1):
        homes[name] = f"model-0000{number}-of-00002.safetensors"
        safetensors.numpy.save_file({name: np.full(50, number)}, tmp_path / name)
        (folder / homes[name]).symlink_to(f"../{name}")
    (folder / "model.safetensors.index.json").write_text(
        "\ufeff" + json.dumps({"weight_map": homes})
    )
    return folder


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("given", ["", "model-00002-of-00002.safetensors", "*.safetensors"])
def test_any_name_of_the_shards(sharded, given, indexed):
    if not indexed:
        (sharded / "model.safetensors.index.json").unlink()
    assert {name: a[0] for name, a in gpuckpt.load(sharded / given).items()} == {"a": 1, "b": 2}
    (sharded.parent / "a").unlink()
    with pytest.raises(CheckpointError, match=r"00001-of-00002\.safetensors: the file is missing"):
        gpuckpt.load(sharded / given)
    assert gpuckpt.load(sharded / given, ["b"])["b"][0] == 2


def test_a_file_without_the_suffix(sharded):
    assert list(gpuckpt.open(sharded.parent / "a")) == ["a"]


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        *(({"a": name}, "not the name of a file") for name in ["../a", "/etc/passwd", "s3://b/k"]),
        (
            {"c": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"},
            "'c': the index puts it here, but it is absent",
        ),
        ([], "no weight_map"),
    ],
)
def test_bad_indexes(sharded, weights, cause):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weights}))
    with pytest.raises(CheckpointError, match=cause):
        gpuckpt.load(sharded / "model.safetensors.index.json")


def stored(header, data=bytes(4)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def one(**changes):
    return {"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4], **changes}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\xff" * 100, "exceed the limit"),
        (stored(one())[:20], "truncated: expected at least 69 bytes, found 20"),
        (stored(one())[:-1], "'w': the file is truncated"),
        (stored(one()) + b"x", "end at byte 73, but it has 74"),
        (stored(b"[" * 100_000), "JSON is damaged"),
        (stored([]), "not an object"),
        (stored({"w": 1}), "malformed"),
        (stored(one(data_offsets=[4, 0])), "malformed"),
        (stored(one(data_offsets=[-4, 0]), b""), "overlap or leave a gap"),
        (stored(one() | {"v": one()["w"]}), "overlap or leave a gap"),
        (stored(one(shape=[2])), "cannot be float32"),
        (stored(one(shape=[-1])), "negative"),
        (stored(one(shape=[1.0])), "not an integer"),
        (stored(one(dtype="F6_E2M3")), "F6_E2M3, is not supported"),
        (stored(one(dtype="F4", shape=[1 << 40])), "cannot be its 4-bit values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, cause):
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"m\.safetensors: .*{cause}"):
        gpuckpt.load(tmp_path)


def test_overwriting_replaces_every_old_file(tmp_path):
    path = tmp_path / "m.safetensors"
    for shards, count in [(2, 3), (1, 1), (3, 4), (2, 3)]:
        gpuckpt.save(path, dict.fromkeys("abc", shards), shards=shards, overwrite=True)
        assert len(os.listdir(tmp_path)) == count
        assert_same(gpuckpt.load(path)["c"], np.array(shards))
    with pytest.raises(CheckpointError, match="already exists"):
        gpuckpt.save(path, {})
    with pytest.raises(ValueError, match="'s': safetensors has no string"):
        gpuckpt.save(path, {"s": "text"}, overwrite=True)


def _write_slices(path, corners):
    offsets = {name: {"saved_offsets": [row, 0]} for name, row in corners.items()}
    metadata = {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
    safetensors.numpy.save_file(dict.fromkeys(corners, np.ones((2, 3), "f4")), path, metadata)


@pytest.mark.parametrize(("ranks", "kept"), [(2, 1), (4, 2), (6, 3)])
def test_a_layer_on_fewer_ranks_than_its_like_shows_lost_files(tmp_path, ranks, kept):
    for layer, count in enumerate([ranks, kept], 1):
        for rank in range(count):
            name = f"shard-{rank + 1:05}-model-{layer:05}-of-00002.safetensors"
            _write_slices(tmp_path / name, {f"layers.{layer}.w": 2 * rank})
    with pytest.raises(CheckpointError, match=rf"shard-0000{kept + 1}-model-00002-.* is missing"):
        gpuckpt.load(tmp_path)


def test_an_index_of_dcps_files_omits_a_shard_that_is_there(tmp_path):
    for n in (1, 2):
        _write_slices(tmp_path / f"model-0000{n}-of-00002.safetensors", {f"w{n}": 0})
    index = {"weight_map": {"w1": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="the index omits"):
        gpuckpt.load(tmp_path / "model.safetensors.index.json")
