"""Formats that are not read are named, and are not called damaged."""

import os
import zipfile

import h5py
import numpy as np
import pytest
import torch

import gpuckpt
from gpuckpt import CheckpointError
from tests.support import values


def torchscript(path):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), path)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file["w"] = np.ones(3)


def keras(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("metadata.json", "config.json", "model.weights.h5"):
            archive.writestr(name, "{}" * 9000)


def holding(content):
    return lambda path: path.write_bytes(content + bytes(99))


FILES = {
    "m.pt": (torchscript, "a TorchScript archive"),
    "m.h5": (hdf5, "an HDF5 file"),
    "m.ckpt": (hdf5, "an HDF5 file"),
    "m.keras": (keras, "a .keras archive"),
    "m.npz": (lambda path: np.savez(path, w=1), "a .npz archive"),
    "m.gguf": (holding(b"GGUF\3\0\0\0"), "a GGUF file"),
    "m.safetensors": (holding(b"GGUF\3\0\0\0"), "a GGUF file"),
    "flax_model.msgpack": (holding(b"\x82\xa6params\x81\xa1w\xc7"), "a Flax msgpack file"),
    "checkpoint": (holding(b"\xde\0\x20\xa4step\x01"), "a Flax msgpack file"),
    "m.pbtxt": (holding(b"# a comment\nnode {\n"), "a graph in text form"),
    "saved_model.pbtxt": (holding(b"saved_model_schema_version: 1\n"), "a graph in text form"),
}


def assert_named(cli, path, kind):
    with pytest.raises(CheckpointError, match=f"{kind}.*does not read"):
        gpuckpt.open(path)
    status, out, err = cli("verify", path)
    assert (status, out, err.count(kind)) == (2, "", 1)
    assert not any(word in err for word in ("unpack", "damaged", "subfolder", "missing"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", FILES)
def test_as_a_file_and_in_a_folder(tmp_path, name, cli):
    write, kind = FILES[name]
    write(tmp_path / name)
    for given in (tmp_path / name, tmp_path):
        assert_named(cli, given, kind)


@pytest.mark.parametrize("aggregate", [False, True])
def test_orbax(tmp_path, cli, aggregate):
    item = tmp_path / "100" / "default"
    (item / "d").mkdir(parents=True)
    for path in (item.parent / "_CHECKPOINT_METADATA", item / "_METADATA"):
        path.write_text("{}")
    (item / "manifest.ocdbt").write_bytes(b"\x0c\xdb\x3a\x2a")
    if aggregate:
        (item / "checkpoint").write_bytes(b"\x81\xa6params\x80")
    for given in (tmp_path, item.parent, item, item / "_METADATA", item / "manifest.ocdbt"):
        assert_named(cli, given, "an Orbax checkpoint")


def test_a_damaged_header_is_not_taken_for_msgpack(tmp_path, cli):
    (tmp_path / "m.safetensors").write_bytes(b'\x88\xa1\x31\0\0\0\0\0{"w":')
    assert cli("verify", tmp_path)[0] == 1


@pytest.mark.parametrize("fault", ["missing", "truncated", "Git LFS"])
def test_verify_gives_a_files_fault_once(tmp_path, cli, fault):
    gpuckpt.save(tmp_path / "m", {name: values("float32", (100,)) for name in "abcde"})
    data = tmp_path / "m.data-00000-of-00001"
    if fault == "missing":
        data.unlink()
    elif fault == "truncated":
        os.truncate(data, 10)
    else:
        data.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    status, out, _ = cli("verify", tmp_path)
    first, last = out.splitlines()
    assert (status, last) == (1, "DAMAGED: 1 problem")
    assert fault in first
    assert first.endswith("(it affects 'a', 'b', 'c' and 2 more)")
