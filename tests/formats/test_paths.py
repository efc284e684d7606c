"""Whatever people point at opens, or the error names the cause."""

import gzip
import io
import os
import pickle
import shutil
import socket
import tarfile
import zipfile

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.cli import main
from tests.support import FORMATS


def save(prefix, value=1, format="tf", shards=2):
    gpuckpt.save(prefix, {"a": np.full(40, value), "b": np.full(40, value)}, format, shards=shards)
    return prefix


def value(path):
    tensors = gpuckpt.load(path)
    assert list(tensors) == ["a", "b"]
    return tensors["b"][0]


def state(folder, text):
    (folder / "checkpoint").write_bytes(text.encode())


@pytest.mark.parametrize(
    ("format", "given"),
    [
        *(("tf", name) for name in ["x", "x.index", "x.data-00001-of-00002", "x.data-*", "x*"]),
        *(("tf-v1", name) for name in ["x", "x-00001-of-00002", "x-?????-of-00002", "x-*", "x*"]),
        *((format, name) for format in FORMATS for name in ["x.meta", "checkpoint", "", "."]),
    ],
)
@pytest.mark.parametrize("folder", ["plain", "a [1] *?\\ 模型"])
def test_any_name_of_a_checkpoint(tmp_path, format, given, folder, monkeypatch):
    folder = tmp_path / folder
    save(folder / "x", format=format)
    (folder / "x.meta").write_bytes(b"\n\x02\n\0")
    state(folder, f'model_checkpoint_path: "{"x" if format == "tf" else "x-?????-of-00002"}"')
    assert value(os.path.join(folder, given)) == 1
    monkeypatch.chdir(folder)
    assert value(given or "./") == 1
    assert [main([command, given or "."]) for command in ("ls", "load", "verify")] == [0, 0, 0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "name", ["m[12]", "m*", "a\\b", "model.tflearn (1)", "checkpoint", "m.meta"]
)
def test_the_literal_path_comes_first(tmp_path, format, name):
    save(tmp_path / "m1", 2, format, shards=1)
    assert value(save(tmp_path / name, 1, format, shards=1)) == 1


def test_home_symlinks_and_a_read_only_folder(tmp_path, monkeypatch):
    save(tmp_path / "real" / "m")
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "real").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    (tmp_path / "link").symlink_to(tmp_path / "links")
    (tmp_path / "links").chmod(0o555)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert value("~/link") == value("~/link/m") == 1


@pytest.mark.parametrize("given", ["", "saved_model.pb", "variables"])
def test_saved_model(tmp_path, given):
    save(tmp_path / "variables" / "variables")
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    assert value(tmp_path / given) == 1


@pytest.mark.parametrize(
    "text",
    [
        'model_checkpoint_path: "/home/someone/run/é-2"\n',
        'model_checkpoint_path: "C:\\\\Users\\\\x\\\\é-2"\r\nall_model_checkpoint_paths: "é-1"\r\n',
        "\ufeff# best\nmodel_checkpoint_path: '\\303\\251-2'",
        'model_checkpoint_path: "../gone/é-2"',
        'model_checkpoint_path: "run/é-2"',
        'model_checkpoint_path: "./é-2"',
        'model_checkpoint_path: "gs://bucket/run/é-2"',
    ],
)
def test_a_moved_folder(tmp_path, text, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    save(tmp_path / "é-1", 1)
    save(tmp_path / "é-2", 2)
    state(tmp_path, text)
    assert value(tmp_path) == 2


@pytest.mark.parametrize("named", ["{}/original/m", "../original/m"])
def test_a_copy_never_loads_the_original(tmp_path, named):
    save(tmp_path / "original" / "m", 2)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    state(tmp_path / "copy", f'model_checkpoint_path: "{named.format(tmp_path)}"')
    assert gpuckpt.open(tmp_path / "copy").path == str(tmp_path / "copy" / "m.index")
    (tmp_path / "copy" / "m.index").unlink()
    with pytest.raises(CheckpointError, match=r"copy/m\.index: the file is missing"):
        value(tmp_path / "copy")


def test_a_state_file_may_name_a_subfolder(tmp_path):
    save(tmp_path / "m", 1)
    save(tmp_path / "best" / "m", 2)
    for named in ("best/m", "/old/place/best/m"):
        state(tmp_path, f'model_checkpoint_path: "{named}"')
        assert value(tmp_path) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_errors_offer_what_is_there(tmp_path, format):
    save(tmp_path / "model.ckpt-500", format=format, shards=1)
    (tmp_path / "._model.ckpt-500.index").write_bytes(b"\0\5\x16\7")
    assert value(tmp_path) == 1
    with pytest.raises(CheckpointError, match=r"did you mean 'model\.ckpt-500'"):
        value(tmp_path / "model.ckpt")
    save(tmp_path / "model.ckpt-600", format=format, shards=1)
    with pytest.raises(CheckpointError, match=r"several.*'model\.ckpt-500', 'model\.ckpt-600'"):
        value(tmp_path)
    state(
        tmp_path,
        'model_checkpoint_path: "model.ckpt-700"\nall_model_checkpoint_paths: "model.ckpt-600"',
    )
    with pytest.raises(CheckpointError, match=r"names 'model\.ckpt-700'.*has 'model\.ckpt-500'"):
        value(tmp_path)
    for text, cause in [("", "names no checkpoint"), ("{", "not a valid state file")]:
        state(tmp_path, text)
        with pytest.raises(CheckpointError, match=cause):
            value(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_a_name_that_is_not_utf8(tf, tmp_path, format):
    if format == "tf":
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / "m"), tensor_names=[b"w\xff"], shape_and_slices=[""], tensors=[3]
        )
    else:
        tf.raw_ops.Save(filename=str(tmp_path / "m"), tensor_names=[b"w\xff"], data=[3])
    assert gpuckpt.load(tmp_path) == {"w\udcff": 3}


def archive(kind):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w") as zipped:
            zipped.writestr("archive/data.pkl", "")
    else:
        with tarfile.open(fileobj=out, mode="w") as tar:
            tar.addfile(tarfile.TarInfo("m"))
    return out.getvalue()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS, "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>" + b" " * 4000, "a web page"),
        (archive("zip"), "a torch.save file"),
        (archive("tar"), "tar archive"),
        (gzip.compress(b"x"), "compressed"),
        (b"\x89HDF\r\n\x1a\n" + bytes(999), "HDF5"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a torch.save file"),
        (None, "the file is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("victim", ["m.index", "m.data-00001-of-00002", "m-00000-of-00002"])
def test_what_stands_in_for_a_file_is_named(tmp_path, victim, content, cause):
    save(tmp_path / "m", format="tf-v1" if "." not in victim else "tf")
    (tmp_path / victim).unlink()
    if content:
        (tmp_path / victim).write_bytes(content)
    with pytest.raises(CheckpointError, match=cause) as caught:
        value(tmp_path / "m")
    assert caught.value.file == str(tmp_path / victim)
    assert main(["verify", str(tmp_path / "m")]) == 1


def test_a_pointer_longer_than_its_data_is_never_read_as_weights(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": 1.0})
    (tmp_path / "m.data-00000-of-00001").write_bytes(LFS)
    with pytest.raises(CheckpointError, match="Git LFS"):
        gpuckpt.load(tmp_path, verify=False)


def test_a_truncated_v1_file_says_how_much_it_should_hold(tmp_path):
    gpuckpt.save(tmp_path / "m.ckpt", {"w": np.zeros(100_000)}, "tf-v1")
    os.truncate(tmp_path / "m.ckpt", 5000)
    with pytest.raises(CheckpointError, match=r"expected at least 800,0\d\d bytes, found 5,000"):
        gpuckpt.open(tmp_path)


def test_index_and_data_from_different_saves(tmp_path):
    shutil.copy(f"{save(tmp_path / 'other', 2)}.index", f"{save(tmp_path / 'm')}.index")
    with pytest.raises(CheckpointError, match=r"tensor 'a'.*comes from another save"):
        value(tmp_path / "m")


def test_a_pipe_is_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "m")
    with pytest.raises(CheckpointError, match="not a regular file"):
        value(tmp_path / "m")
