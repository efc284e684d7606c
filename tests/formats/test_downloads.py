"""Unfinished and damaged downloads of safetensors, which has no checksums of its own."""

import hashlib
import os

import numpy as np
import pytest
import safetensors.numpy

import gpuckpt
from gpuckpt import CheckpointError
from tests.support import assert_all_same, flip

BLOCK = 4096


def dense(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def padded(array, rows):
    array[-rows:] = 0
    return array


def write_sparsely(path, data, preallocate=False):
    """Store only the blocks that are not all zeros, as a compressing file system does."""
    with path.open("wb") as out:
        out.truncate(len(data))
        if preallocate:
            os.posix_fallocate(out.fileno(), 0, len(data))
        for at in range(0, len(data), BLOCK):
            if (block := data[at : at + BLOCK]).strip(b"\0"):
                os.pwrite(out.fileno(), block, at)
        if os.lseek(out.fileno(), 0, os.SEEK_HOLE) == len(data):
            pytest.skip("the file system shows no holes")


MODEL = {"a": dense(300, 1000), "b": dense(50_000), "c": dense(300, 1000)}


@pytest.mark.parametrize("preallocate", [False, True])
@pytest.mark.parametrize(
    ("start", "stop", "tensor"),
    [
        (128 * BLOCK, None, "a"),
        (500_003, None, "a"),
        (1_300_001, None, "b"),
        (2_000_001, None, "c"),
        (200 * BLOCK, 400 * BLOCK, "a"),  # one of several connections was lost
        (100 * BLOCK, 150 * BLOCK, "a"),
    ],
)
def test_an_unfinished_download_is_refused(tmp_path, cli, start, stop, tensor, preallocate):
    data = bytearray(safetensors.numpy.save(MODEL))
    data[start:stop] = bytes(len(data[start:stop]))
    write_sparsely(tmp_path / "m.safetensors", data, preallocate)
    cause = f"m.safetensors: tensor '{tensor}': it is an unfinished download"
    with pytest.raises(CheckpointError, match=cause):
        gpuckpt.load(tmp_path, verify=False)
    assert cli("verify", tmp_path)[0] == 1


def test_a_preallocated_download_that_something_has_read(tmp_path):
    data = bytearray(safetensors.numpy.save(MODEL | {"d": dense(2000, 1000)}))
    data[500_003:] = bytes(len(data) - 500_003)
    write_sparsely(tmp_path / "m.safetensors", data, preallocate=True)
    assert not safetensors.numpy.load((tmp_path / "m.safetensors").read_bytes())["d"].any()
    with pytest.raises(CheckpointError, match="'a': it is an unfinished download"):
        gpuckpt.load(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"w": np.tril(dense(300, 4000), 1500)},
        {f"w{i:03}": dense(20) for i in range(999)},
    ],
    ids=["after many real holes", "among tiny tensors"],
)
def test_a_cut_in_an_unusual_model(tmp_path, arrays):
    data = bytearray(safetensors.numpy.save(arrays | {"z": dense(9000)}))
    start = (len(data) - 9000 * 4 - 40_000) // BLOCK * BLOCK
    while not any(data[start - 4 : start]):
        start -= BLOCK
    data[start:] = bytes(len(data) - start)
    write_sparsely(tmp_path / "m.safetensors", data)
    with pytest.raises(CheckpointError, match="unfinished download"):
        gpuckpt.open(tmp_path)


ZEROS = np.zeros((100, 300), "f4")
REAL = {
    "all": [ZEROS, ZEROS],
    "between": [dense(70, 30), ZEROS, ZEROS, dense(70, 30)],
    "last": [dense(70, 30), ZEROS],
    "after small ones": [dense(3), np.zeros(5, "f4"), np.array([1, 2, 0, 0], "f4"), ZEROS],
    "padded rows": [padded(dense(100, 300), 40), ZEROS, padded(dense(100, 300), 40)],
    "padded filters": [padded(dense(100, 30, 3, 3), 40), ZEROS],
    "padded vector": [padded(dense(30_000), 9000)],
    "one-hot": [np.eye(20, 5000, dtype="f4"), ZEROS],
    "triangles": [np.tril(dense(50, 5000), 99), dense(9), np.triu(dense(50, 5000), 3000), ZEROS],
}


@pytest.mark.parametrize("case", REAL)
def test_real_zeros_load_from_holes(tmp_path, case):
    arrays = {f"w{number}": array for number, array in enumerate(REAL[case])}
    write_sparsely(tmp_path / "m.safetensors", safetensors.numpy.save(arrays))
    assert_all_same(gpuckpt.load(tmp_path), arrays)


def test_a_sound_file_costs_one_seek(tmp_path, monkeypatch):
    safetensors.numpy.save_file(MODEL, tmp_path / "m.safetensors")
    calls, lseek = [], os.lseek
    monkeypatch.setattr(os, "lseek", lambda *a: calls.append(a) or lseek(*a))
    gpuckpt.load(tmp_path)
    assert len(calls) == 1


@pytest.mark.parametrize("blob_is_a_link", [False, True])
def test_verify_checks_the_hash_that_names_a_blob(tmp_path, cli, blob_is_a_link):
    data = safetensors.numpy.save(MODEL)
    blob = tmp_path / "models--a--b" / "blobs" / hashlib.sha256(data).hexdigest()
    snapshot = blob.parents[1] / "snapshots" / "commit"
    snapshot.mkdir(parents=True)
    blob.parent.mkdir()
    if blob_is_a_link:
        blob.symlink_to(tmp_path / "shared")
    blob.write_bytes(data)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    assert "structure and the Hugging Face cache's SHA-256 of 1 of 1" in cli("verify", snapshot)[1]
    flip(blob, 100_000)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: its SHA-256 .*{blob.name}"):
        gpuckpt.open(snapshot).verify()
