import gc
import itertools
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.engine.targets import Targets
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


def test_a_loop_that_the_garbage_collector_closes_on_a_worker(tmp_path, stored, monkeypatch, limit):
    limit(chunk=1000)
    preadv, abandoned, closed = os.preadv, threading.Event(), threading.Event()
    failures, reads = [], itertools.count()

    def collecting(*arguments):
        if next(reads) == 30 and abandoned.wait(20):
            gc.collect()
            closed.set()
        return preadv(*arguments)

    cycle = [gpuckpt.iterate(tmp_path, device="cpu")]
    cycle.append(cycle)
    monkeypatch.setattr(os, "preadv", collecting)
    monkeypatch.setattr(sys, "unraisablehook", failures.append)
    next(cycle[0])
    del cycle
    abandoned.set()
    assert closed.wait(20)
    for thread in workers():
        thread.join(20)
    assert (workers(), failures) == ([], [])


def test_a_forked_child_is_told_to_begin_its_own_loop(tmp_path, stored):
    gpuckpt.save(tmp_path / "big", dict.fromkeys("abcdef", np.ones(1 << 19)))
    code = """if True:
        import gpuckpt, os, sys
        kept = gpuckpt.iterate(sys.argv[1], device="cpu", max_bytes=0)
        next(kept)
        for goes_on in (False, True):
            if not os.fork():
                sys.exit(len(list(kept)) if goes_on else 0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        print(len(list(kept)))
    """
    command = [sys.executable, "-W", "ignore", "-c", code, tmp_path / "big"]
    done = subprocess.run(command, timeout=60, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "1", "5"]
    assert done.stderr.count("Traceback") == 1
    assert "in a forked process" in done.stderr


def test_the_callers_stream_may_change_between_tensors(tmp_path, fake):
    import cupy

    gpuckpt.save(tmp_path / "m", {name: np.full(1 << 22, 7, "f4") for name in "abc"})
    tensors = gpuckpt.iterate(tmp_path, device="cuda", max_bytes=0)
    next(tensors)
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            # The pool hands this memory out again while the stream has yet to clear it.
            cupy.cuda.alloc(4 << 22).memset_async(0, 4 << 22, stream)
            assert (next(tensors)[1].get() == 7).all()
        del stream


def test_the_bound_holds_where_files_differ_in_their_order(tmp_path, limit, monkeypatch):
    limit(alone=0, chunk=1 << 14)
    # The second file begins with a tensor that only it has, and that therefore comes last.
    tensors = {f"t{i}": values("int32", (2, 1000), i) for i in range(20)}
    late = {"late": values("int32", (2,), 0)}
    files = [tmp_path / "first.safetensors", tmp_path / "second.safetensors"]
    gpuckpt.save(files[0], {name: array[:1] for name, array in tensors.items()})
    gpuckpt.save(files[1], late | {name: array[1:] for name, array in tensors.items()})
    tensors |= late
    joined = gpuckpt.join(files, {"t.*": 0})
    ready, allocate = [], Targets.allocate
    monkeypatch.setattr(Targets, "allocate", lambda *a: ready.append(a[1]) or allocate(*a))
    for number, (name, array) in enumerate(gpuckpt.iterate(joined, None, "cpu", None, 20_000)):
        assert_same(array, tensors[name])
        assert max(ready) <= number + 5
