"""What holds the pickle and the storages of `torch.save`: a zip, the older form, or shards."""

import argparse
import contextlib
import json
import os
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core.errors import UnsupportedError
from gpuckpt.storage.files import File
from tests.servers import http_server
from tests.support import assert_all_same, assert_same, flip
from tests.torch_saves import flattened, save


def test_a_shared_storage_and_the_headers_are_read_once(tmp_path, monkeypatch):
    base = torch.randn(1000, 1000)
    small = {str(n): torch.ones(3) for n in range(500)}
    save({"all": base, "t": base.T, "odd": base[:, 1::2], **small}, tmp_path / "m")
    sizes, read = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *a: sizes.append(a[-1]) or read(*a))
    assert_same(gpuckpt.load(tmp_path / "m")["odd"], base.numpy()[:, 1::2])
    assert sum(sizes) < 1.05 * (tmp_path / "m").stat().st_size
    assert len(sizes) < 50


@pytest.mark.parametrize("form", ["zip", "old"])
@pytest.mark.parametrize("name", ["m.ckpt", "m.pth.tar", "m.safetensors", "checkpoint", "m.pb"])
def test_a_bare_tensor_under_any_name(tmp_path, form, name):
    save(torch.arange(3), tmp_path / name, form)
    for given in [tmp_path / name, *[tmp_path] * (name != "m.safetensors")]:
        assert gpuckpt.load(given)["tensor"].tolist() == [0, 1, 2]


def test_flips_and_cuts_of_a_zip(tmp_path):
    base, path = torch.arange(12.0), tmp_path / "m.pt"
    save({"a": base.view(3, 4).T, "b": base[2:5], "c": torch.arange(3)}, path)
    expected, sound = gpuckpt.load(path), path.read_bytes()
    for at in range(0, len(sound), 3):
        flip(path, at, 1 << at % 8)
        with contextlib.suppress(CheckpointError):
            assert_all_same(gpuckpt.load(path), expected)
        flip(path, at, 1 << at % 8)
    for size in range(64, len(sound), 7):
        path.write_bytes(sound[:size])
        with pytest.raises(CheckpointError, match="truncated"):
            gpuckpt.load(path)


def test_a_flipped_value_and_a_save_without_checksums(tmp_path, device):
    weight = torch.randn(50)
    save({"w": weight}, tmp_path / "m")
    flip(tmp_path / "m", (tmp_path / "m").read_bytes().index(weight.numpy().tobytes()))
    with pytest.raises(CheckpointError, match="tensor 'w': checksum mismatch"):
        gpuckpt.load(tmp_path / "m", device=device)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        save({"w": weight}, tmp_path / "m")
    assert not gpuckpt.open(tmp_path / "m").has_checksums
    assert_same(gpuckpt.load(tmp_path / "m", device=device)["w"], weight.numpy())


def test_an_old_file_with_a_long_pickle_that_is_cut(tmp_path, cli):
    tensors = {f"w{n}": torch.full((300,), n) for n in range(1000)}
    save(tensors, tmp_path / "m", "old")
    assert_all_same(gpuckpt.load(tmp_path / "m"), flattened(tensors))
    size = (tmp_path / "m").stat().st_size
    os.truncate(tmp_path / "m", size // 2)
    status, out, _ = cli("verify", tmp_path / "m")
    assert status == 1
    assert re.fullmatch(f".*truncated: expected at least {size:,} .*\nDAMAGED: 1 problem\n", out)


def test_a_wrong_size_in_an_old_file_does_not_shift_the_rest(tmp_path):
    save([torch.ones(77)[:2], torch.ones(77)[:2]], tmp_path / "m", "old")
    (tmp_path / "m").write_bytes((tmp_path / "m").read_bytes().replace(b"KMN", b"KLN"))
    with pytest.raises(CheckpointError, match="is not of the size described"):
        gpuckpt.load(tmp_path / "m")


def test_archives_that_others_wrote(tmp_path):
    tensors = {"a": torch.randn(5), "none": torch.ones(0), "b": torch.randn(70)}
    with torch.utils.serialization.config.patch("save.storage_alignment", 8):
        save(tensors, tmp_path / "m.pt")
    for name, method in [("stored", zipfile.ZIP_STORED), ("deflated", zipfile.ZIP_DEFLATED)]:
        with (
            zipfile.ZipFile(tmp_path / "m.pt") as old,
            zipfile.ZipFile(tmp_path / name, "w") as new,
        ):
            new.comment = b"repacked"
            for member in reversed(old.namelist()):
                new.writestr(member, old.read(member), method)
    for name in ("m.pt", "stored"):
        assert_all_same(gpuckpt.load(tmp_path / name, verify=False), flattened(tensors))
    with pytest.raises(UnsupportedError, match="compressed afterwards"):
        gpuckpt.open(tmp_path / "deflated")


def test_over_65535_members(tmp_path):
    with torch.serialization._open_zipfile_writer(str(tmp_path / "m.pt")) as archive:
        for number in range(66_000):  # saving as many tensors takes ten times as long
            archive.write_record(f"spare/{number}", "x", 1)
        torch.serialization._save({"w": torch.arange(3)}, archive, pickle, 2, False)
    assert gpuckpt.load(tmp_path / "m.pt")["w"].tolist() == [0, 1, 2]


def test_over_4_gib(tmp_path):
    """The file is sparse, and torch says where the values belong."""
    path, last = tmp_path / "m.pt", np.arange(5, dtype="u1")
    with torch._subclasses.FakeTensorMode():
        tensors = [torch.empty(size, dtype=torch.uint8) for size in (5, (1 << 32) + 5, 5, 5)]
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(tensors, path)
    reader = torch._C.PyTorchFileReader(str(path))
    with path.open("r+b") as file:
        for number, tensor in enumerate(tensors):
            file.seek(reader.get_record_offset(f"data/{number}") + len(tensor) - 5)
            file.write(last + number)
    with gpuckpt.open(path) as ckpt:
        for number in range(4):
            assert_same(ckpt.read(str(number), np.s_[-5:], verify=False), last + number)


@pytest.fixture
def shards(tmp_path):
    names = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    state = {"a": torch.randn(2, 3), "b": torch.randn(4).bfloat16()}
    for name, key in zip(names, state):
        save({key: state[key]}, tmp_path / name)
    index = {"metadata": {"total_size": 32}, "weight_map": dict(zip(state, names))}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    save(argparse.Namespace(), tmp_path / "training_args.bin")
    save({"state": torch.ones(1)}, tmp_path / "optimizer.pt")
    return flattened(state)


def test_shards(tmp_path, shards):
    for given in [tmp_path, tmp_path / "pytorch_model.bin", *tmp_path.glob("pytorch_model*")]:
        assert_all_same(gpuckpt.load(given), shards)
    with http_server(tmp_path) as server:
        assert_all_same(gpuckpt.load(server.url), shards)
    (tmp_path / "pytorch_model.bin.index.json").unlink()
    assert_all_same(gpuckpt.load(tmp_path), shards)
    (tmp_path / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00002\.bin: the file is missing"):
        gpuckpt.load(tmp_path)
    (tmp_path / "pytorch_model-00001-of-00002.bin").unlink()
    with pytest.raises(CheckpointError, match="the folder has no checkpoint"):
        gpuckpt.load(tmp_path)


def test_an_index_that_does_not_fit_its_shards(tmp_path, shards):
    save({"other": torch.ones(1)}, tmp_path / "pytorch_model-00002-of-00002.bin")
    with pytest.raises(CheckpointError, match="tensor 'b': the index puts it here"):
        gpuckpt.load(tmp_path)


def test_safetensors_come_first_and_the_commands_say_so(tmp_path, shards, cli):
    gpuckpt.save(tmp_path / "model.safetensors", {"w": 1})
    for command in ("ls", "verify"):
        assert "model.safetensors" in cli(command, tmp_path)[1]
    assert_all_same(gpuckpt.load(tmp_path / "pytorch_model-00001-of-00002.bin"), shards)
    (tmp_path / "model.safetensors").rename(tmp_path / "extra.safetensors")
    with pytest.raises(CheckpointError, match=r"several.*'extra\.safetensors', 'pytorch_model"):
        gpuckpt.open(tmp_path)


def test_ranks_are_not_offered_as_whole_models(tmp_path):
    for rank in range(2):
        save({"w": torch.ones(2)}, tmp_path / f"consolidated.0{rank}.pth")
    for given in (tmp_path, tmp_path / "*.pth"):
        with pytest.raises(CheckpointError, match=r"to gpuckpt\.join"):
            gpuckpt.open(given)
