"""Failures at any point, many files, threads and forks."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from tests.fixtures import contents
from tests.support import FIXTURES, FORMATS, assert_all_same, assert_same


def in_use():
    ours = [thread for thread in threading.enumerate() if thread.name == "gpuckpt"]
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return ours, [link for link in links if link.startswith(str(FIXTURES))]


def expected(format):
    return {name: array for name, (_, array, _) in contents(format).items()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("failure", ["read error", "ctrl-c"])
def test_a_failure_at_any_read_leaves_nothing(format, failure, device, tiny_chunks, monkeypatch):
    before, preadv = in_use(), os.preadv
    for failing in itertools.count():
        turns = itertools.count()

        def flaky(*arguments, turns=turns, failing=failing):
            if next(turns) == failing**2 // 2:
                if failure == "read error":
                    raise OSError(errno.EIO, "Input/output error")
                if device == "cuda":  # a signal could land in the fake runtime, which cannot raise
                    raise KeyboardInterrupt
                signal.raise_signal(signal.SIGINT)
            return preadv(*arguments)

        monkeypatch.setattr(os, "preadv", flaky)
        try:
            tensors = gpuckpt.load(FIXTURES / format / "model", device=device)
        except (CheckpointError, KeyboardInterrupt) as error:
            assert failure == "ctrl-c" or "Input/output error" in str(error)  # noqa: PT017
            assert in_use() == before
        else:
            assert_all_same(tensors, expected(format))
            if next(turns) <= failing**2 // 2:
                break
    assert failing > 3


def test_short_reads_are_continued(monkeypatch, device):
    def short(descriptor, buffers, offset):
        return preadv(descriptor, [np.frombuffer(buffers[0], np.uint8)[:100]], offset)

    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", short)
    assert_all_same(gpuckpt.load(FIXTURES / "tf", device=device), expected("tf"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk(tmp_path, format):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="m: cannot write it: File too large"):
            gpuckpt.save(tmp_path / "m", {"w": np.ones(1 << 18)}, format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)
    gpuckpt.save(tmp_path / "m", {"w": np.ones(1 << 18)}, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("change", ["rewritten", "cut"])
def test_a_file_that_changes_during_the_read(tmp_path, format, change, tiny_chunks, device, limit):
    gpuckpt.save(tmp_path / "m", {"w": np.ones(5000)}, format)
    file = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    os.utime(file, (0, 0))

    def meddle(done, total):
        with file.open("r+b") as out:
            out.truncate(100) if change == "cut" else out.write(bytes(30_000))

    limit(workers=1)
    with pytest.raises(CheckpointError, match="file changed"):
        gpuckpt.load(tmp_path, device=device, verify=False, progress=meddle)


def test_a_checkpoint_saved_again_after_opening(tmp_path):
    gpuckpt.save(tmp_path / "m", {"a": 1, "b": 2})
    with gpuckpt.open(tmp_path) as ckpt:
        gpuckpt.save(tmp_path / "m", {"b": 3, "a": 4}, overwrite=True)
        with pytest.raises(CheckpointError, match="file changed"):
            ckpt.read("a", verify=False)


@pytest.mark.parametrize("format", FORMATS)
def test_more_shards_than_descriptors(tmp_path, format):
    array = np.arange(1000)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 64, limits[1]))
    try:
        gpuckpt.save(tmp_path / "m", {"w": array}, format, partitions={"w": [500]}, shards=500)
        assert_same(gpuckpt.load(tmp_path)["w"], array)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("format", FORMATS)
def test_one_checkpoint_from_many_threads(format, device, tiny_chunks):
    arrays, interval = expected(format), sys.getswitchinterval()
    names = list(arrays) * 4
    sys.setswitchinterval(1e-5)
    try:
        with gpuckpt.open(FIXTURES / format) as ckpt, ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda name: ckpt.read(name, device=device), names))
    finally:
        sys.setswitchinterval(interval)
    for name, array in zip(names, found):
        assert_same(array, arrays[name])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_loads_on_the_cpu(tiny_chunks, monkeypatch):
    def child():
        found = ckpt.load()
        assert isinstance(found["columns"], np.ndarray)
        assert_all_same(found, expected("tf"))

    monkeypatch.delenv("GPUCKPT_DEVICE")
    with gpuckpt.open(FIXTURES / "tf") as ckpt:
        assert not isinstance(ckpt.load()["columns"], np.ndarray)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
    assert process.exitcode == 0
