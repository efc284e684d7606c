"""Reads past the page cache: when they are made, and that they give the same bits."""

import errno
import fcntl
import os
import random
import time

import numpy as np
import pytest
import safetensors.numpy

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core.pages import allocate
from gpuckpt.engine import cold
from gpuckpt.storage.direct import Reader
from gpuckpt.storage.files import File
from tests import oracle
from tests.support import (
    FORMATS,
    assert_all_same,
    assert_same,
    flip,
    random_shape,
    random_tiling,
    values,
)

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux reads directly")


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def direct(monkeypatch, limit):
    """The size of each direct read, in loads for which any file is large and any disk fast."""
    sizes, preadv = [], os.preadv

    def watched(descriptor, *arguments):
        count = preadv(descriptor, *arguments)
        sizes.extend([count] * is_direct(descriptor))
        return count

    limit(worth_bypassing=1, long_read=0, fast_disk=1)
    monkeypatch.setattr(os, "preadv", watched)
    return sizes


@pytest.fixture
def always_cold(monkeypatch, tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct reads")
    monkeypatch.setattr(cold, "is_first_load", lambda file: True)


@pytest.fixture
def large(tmp_path):
    path, tensors = tmp_path / "m.safetensors", {"w": values("uint8", (24_000_001,))}
    safetensors.numpy.save_file(tensors, path)
    return path, tensors


def forget(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for offset in range(0, path.stat().st_size, 1 << 22):
            try:
                os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
            except BlockingIOError:
                file.read()  # so that no read is under way, as its pages would stay
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                return
            except OSError:
                break
    pytest.skip("this file system does not show what is cached")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_any_slices_give_the_same_bits(
    tf, tmp_path, format, seed, device, chunks, direct, always_cold
):
    rng, tensors = random.Random(seed), {}
    for number, kind in enumerate(["float32", "float64", "complex64"] * 2):
        shape = random_shape(rng, 5000)
        tensors[f"t{number}"] = kind, values(kind, shape, number), random_tiling(rng, shape)
    oracle.write(tf, tmp_path / "m", format, tensors, shards=2)
    found = gpuckpt.load(tmp_path / "m", device=device)
    assert_all_same(found, {name: array for name, (_, array, _) in tensors.items()})
    assert sum(direct) >= sum(array.nbytes for _, array, _ in tensors.values() if array.size > 1)


@pytest.mark.parametrize("seed", range(6))
def test_buffers_of_any_alignment_get_just_their_bytes(large, direct, always_cold, seed):
    rng, stored = random.Random(seed), np.fromfile(large[0], np.uint8)
    sizes = [rng.choice([1, 4096, 1 << 16, 70_001, 200_704]) for _ in range(8)]
    offset = position = rng.choice([0, rng.randrange(9000), stored.size - sum(sizes)])
    memory, buffers = allocate(4 << 20), []
    memory[:] = 7
    expected = memory.copy()
    for number, size in enumerate(sizes):
        start = (number << 18) + rng.choice([position % 4096, position % 512, 64])
        buffers.append(memory[start : start + size].data)
        expected[start : start + size] = stored[position : position + size]
        position += size
    file = File(str(large[0]))
    Reader({file}, 1).read_into(file, offset, buffers, sum(sizes))
    assert_same(memory, expected)
    assert sum(direct) >= sum(sizes)


def test_only_a_first_load_is_direct_and_the_second_warms_the_file(large, direct):
    path, tensors = large
    gpuckpt.load(path)
    assert not direct
    # Now and then a disk answers a probe before the kernel has looked for its page.
    for _ in range(5):
        forget(path)
        assert_all_same(gpuckpt.load(path), tensors)
        if direct:
            break
    assert sum(direct) >= tensors["w"].nbytes
    direct.clear()
    assert_all_same(gpuckpt.load(path), tensors)
    assert not direct
    with open(path, "rb") as file:
        size = path.stat().st_size
        assert os.preadv(file.fileno(), [bytearray(size)], 0, os.RWF_NOWAIT) == size


def test_a_slow_disk_goes_through_the_cache(large, direct, always_cold, limit, monkeypatch):
    path, tensors = large
    limit(chunk=1 << 18, workers=2, cold_workers=2, fast_disk=1 << 30)
    monkeypatch.setattr(time, "monotonic", lambda: len(direct) * 0.02)
    assert_all_same(gpuckpt.load(path), tensors)
    assert 0 < len(direct) < 20


def test_short_reads_keep_the_read_ahead(large, direct, always_cold, limit):
    limit(chunk=1 << 18, long_read=1 << 20)
    assert_all_same(gpuckpt.load(large[0]), large[1])
    assert not direct


def test_a_refusal_only_changes_the_way(large, direct, always_cold, monkeypatch):
    preadv, refusals = os.preadv, []

    def refusing(descriptor, *arguments):
        if is_direct(descriptor):
            refusals.append(descriptor)
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", refusing)
    assert_all_same(gpuckpt.load(large[0]), large[1])
    assert refusals


def test_damage_is_found(tmp_path, direct, always_cold):
    gpuckpt.save(tmp_path / "m", {"w": values("float32", (300_000,))})
    flip(tmp_path / "m.data-00000-of-00001", 1_199_999)
    with pytest.raises(CheckpointError, match=r"'w'.*checksum"):
        gpuckpt.load(tmp_path / "m")
    assert direct


def test_a_file_that_shrinks_or_is_replaced(large, direct, always_cold):
    path, tensors = large
    with gpuckpt.open(path) as ckpt:
        os.truncate(path, 20_000_000)
        with pytest.raises(CheckpointError, match="changed"):
            gpuckpt.load(ckpt)
    safetensors.numpy.save_file(tensors, path)
    with gpuckpt.open(path) as ckpt:
        gpuckpt.save(path, {"w": ~tensors["w"]}, overwrite=True)
        assert_same(gpuckpt.load(ckpt)["w"], tensors["w"])
