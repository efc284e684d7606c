import gc
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.storage.files import File
from tests.fixtures import contents
from tests.support import FIXTURES, FORMATS, assert_all_same, assert_same, cast, flip, values


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "gpuckpt"]


@pytest.fixture
def stored(tmp_path):
    tensors = {f"t{i}": values("int32", (250,), i) for i in reversed(range(40))}
    gpuckpt.save(tmp_path / "m", tensors)
    return tensors


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("max_bytes", [0, 3000, 1 << 30])
def test_every_tensor_comes_once_and_stays_right(format, device, chunks, max_bytes):
    found = list(gpuckpt.iterate(FIXTURES / format, device=device, max_bytes=max_bytes))
    expected = {name: array for name, (_, array, _) in contents(format).items()}
    assert len(found) == len(expected)
    assert_all_same(dict(found), expected)


def test_the_order_is_the_files_and_names_are_filtered_before_reading(
    tmp_path, stored, limit, monkeypatch
):
    limit(join_gap=0)
    assert [name for name, _ in gpuckpt.iterate(tmp_path)] == list(stored)
    with gpuckpt.open(tmp_path) as ckpt:
        sizes, read_into = [], File.read_into
        monkeypatch.setattr(File, "read_into", lambda *a: sizes.append(a[3]) or read_into(*a))
        assert list(dict(gpuckpt.iterate(ckpt, ["t1", "t30"]))) == ["t30", "t1"]
        assert list(dict(gpuckpt.iterate(ckpt, lambda name: name.endswith("39")))) == ["t39"]
        assert list(gpuckpt.iterate(ckpt, [])) == []
    assert sum(sizes) == 3000


def test_mistakes_raise_at_the_call(tmp_path, stored):
    with pytest.raises(CheckpointError, match="no checkpoint is there"):
        gpuckpt.iterate(tmp_path / "absent")
    with pytest.raises(KeyError, match="not in the checkpoint"):
        gpuckpt.iterate(tmp_path, ["t99"])


def test_reading_runs_ahead_but_not_past_the_bound(
    tmp_path, stored, device, tiny_chunks, monkeypatch
):
    read, preadv, ahead = [], os.preadv, threading.Event()

    def counted(*arguments):
        read.append(count := preadv(*arguments))
        if sum(read) >= 4000:
            ahead.set()
        return count

    tensors = gpuckpt.iterate(tmp_path, device=device, max_bytes=5000)
    monkeypatch.setattr(os, "preadv", counted)
    for number, _ in enumerate(tensors):
        assert ahead.wait(20)
        assert sum(read) <= 1000 * number + 5000


def test_a_result_that_the_caller_drops_is_freed(tmp_path, stored, tiny_chunks):
    gone = []
    for _, array in gpuckpt.iterate(tmp_path, max_bytes=5000):
        assert not any(reference() is not None for reference in gone)
        gone.append(weakref.ref(array))


@pytest.mark.parametrize("ending", ["break", "damage", "interrupt"])
def test_every_ending_stops_the_workers_and_frees_everything(tmp_path, stored, tiny_chunks, ending):
    import cupy

    flip(tmp_path / "m.data-00000-of-00001", 20_500)
    gc.collect()
    before, seen = cupy.get_default_memory_pool().used_bytes(), []

    def loop():
        for name, _ in gpuckpt.iterate(tmp_path, device="cuda", max_bytes=5000):
            seen.append(name)
            del _
            if ending == "break":
                return
            if ending == "interrupt":
                raise KeyboardInterrupt

    gc.disable()
    try:
        try:
            loop()
        except (CheckpointError, KeyboardInterrupt) as error:
            assert ending == "interrupt" or "'t19': checksum mismatch" in str(error)  # noqa: PT017
            assert cupy.get_default_memory_pool().used_bytes() == before
        assert cupy.get_default_memory_pool().used_bytes() == before
    finally:
        gc.enable()
    assert not workers()
    assert "t19" not in seen


def test_torch_tensors_with_a_cast(tmp_path):
    import torch

    array = np.arange(6, dtype="f4")
    gpuckpt.save(tmp_path / "m", {"w": array, "s": [b"text"]})
    found = dict(gpuckpt.torch.iterate(tmp_path, dtype=torch.float16))
    assert_same(found["w"].numpy(), cast(array, "float16"))
    assert found["s"].tolist() == [b"text"]


def test_a_loop_that_is_left_open_does_not_keep_the_process_alive(tmp_path, stored):
    gpuckpt.save(tmp_path / "big", dict.fromkeys("abcdef", np.ones(1 << 19)))
    code = "import gpuckpt, sys; kept = gpuckpt.iterate(sys.argv[1], max_bytes=0); next(kept)"
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "big"], timeout=60, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
