"""Order, waits and memory in the CUDA backend."""

import ast
import faulthandler
import gc
import os
from pathlib import Path

import cupy
import numpy as np
import pytest

import gpuckpt
from gpuckpt.devices import cuda
from tests import fake_cuda
from tests.support import ROOT, assert_all_same, assert_same, flip, to_device, values

WAITS = [
    node.lineno
    for node in ast.walk(ast.parse(Path(cuda.__file__).read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("synchronize", "wait_event")
]


@pytest.fixture
def pool():
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    yield cupy.get_default_memory_pool()
    cupy.get_default_memory_pool().set_limit(0)


def round_trip(folder, monkeypatch, runtime=None):
    """Save from the device, then restore over a fill still queued on the caller's stream."""
    array = values("float32", (6000, 4))
    gpuckpt.save(folder / "m", {"w": to_device(array, "cuda")}, partitions={"w": (300, 2)})
    for table_room in (1 << 16, 200):  # with the second, a slot needs several launches
        monkeypatch.setattr(cuda, "_TABLE_ROOM", table_room)
        out = to_device(np.zeros_like(array), "cuda")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            out.data.memset_async(0x11, out.nbytes, stream)
            gpuckpt.open(folder / "m").read("w", out=out)
            found = out.get()
        if runtime:
            runtime.finish()
        if found.tobytes() != array.tobytes():
            return False
    return True


def test_work_follows_the_callers_stream(tmp_path, tiny_chunks, monkeypatch):
    assert round_trip(tmp_path, monkeypatch)


@pytest.mark.parametrize("line", WAITS)
def test_every_wait_is_needed(fake, tmp_path, tiny_chunks, line):
    """Skipping a wait can corrupt a launch's table, so the attempt runs in a child process."""
    gpuckpt.devices.choose("cuda")
    outcomes = []
    for name, skipped in [("with", None), ("without", (cuda.__file__, line))]:
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                fake.skipped_wait = skipped
                cuda.CudaBackend.workers = 1
                os._exit(not round_trip(tmp_path / name, pytest.MonkeyPatch(), fake))
            finally:
                os._exit(2)
        outcomes.append(os.waitpid(child, 0)[1] == 0)
    assert outcomes == [True, False]


def test_the_barrier_is_needed(fake, tmp_path):
    source = (ROOT / "kernels" / "scatter.cu").read_text()
    (tmp_path / "scatter.cu").write_text(source.replace("__syncthreads();", "(void)__syncthreads;"))
    array = values("float32", (64, 64))
    gpuckpt.save(tmp_path / "m", {"w": array})
    out = to_device(np.zeros_like(array), "cuda")
    with fake.emulating(fake_cuda.build_emulator(tmp_path, kernels=tmp_path)):
        gpuckpt.open(tmp_path / "m").read("w", out=out.T)
    assert out.get().tobytes() != array.T.tobytes()
    gpuckpt.open(tmp_path / "m").read("w", out=out.T)
    assert_same(out, array.T)


@pytest.mark.parametrize("format", ["tf", "tf-v1"])
def test_calls_follow_bytes_and_not_tensors(fake, tmp_path, pool, format):
    arrays = {f"t{i}": values(["float32", "int32"][i % 2], (i % 7 + 1,), i) for i in range(3000)}
    gpuckpt.save(tmp_path / "m", arrays, format)
    fake.calls.clear()
    found = gpuckpt.load(tmp_path / "m", device="cuda")
    assert fake.calls["launchKernel"] == fake.calls["memcpyAsync"] == 1
    assert fake.calls["malloc"] == 2
    assert_all_same(found, arrays)


def test_large_whole_tensors_need_no_launch_and_reuse_their_slots(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda.CudaBackend, "workers", 1)
    array = values("uint8", (24 << 20,))
    gpuckpt.save(tmp_path / "m", {"w": array})
    gpuckpt.load(tmp_path / "m", device="cuda")
    fake.calls.clear()
    found = gpuckpt.load(tmp_path / "m", device="cuda")
    assert [fake.calls[name] for name in ("memcpyAsync", "launchKernel", "hostAlloc")] == [3, 0, 0]
    assert_same(found["w"], array)


def test_a_large_result_frees_its_memory_alone(tmp_path, pool):
    gpuckpt.save(tmp_path / "m", {"large": np.zeros(1 << 20), "small": np.zeros(3)})
    before = pool.used_bytes()
    tensors = gpuckpt.load(tmp_path / "m", device="cuda")
    del tensors["large"]
    assert pool.used_bytes() - before == 512


@pytest.mark.parametrize("room", [5 << 20, 9 << 20], ids=["results", "staging"])
def test_out_of_memory(tmp_path, pool, room):
    gpuckpt.save(tmp_path / "m", {"a": np.zeros(1 << 19), "b": np.zeros(1 << 19)})
    before = pool.used_bytes()
    pool.set_limit(pool.total_bytes() + room)
    with pytest.raises(
        MemoryError, match=r"cuda:0 .* [\d,]+ bytes are needed.* are free"
    ) as caught:
        gpuckpt.load(tmp_path / "m", device="cuda")
    assert pool.used_bytes() == before, caught
    pool.set_limit(0)
    assert len(gpuckpt.load(tmp_path / "m", device="cuda")) == 2


@pytest.mark.parametrize("cause", ["checksum", "interrupt"])
def test_a_failure_drains_and_holds_no_memory(tmp_path, pool, tiny_chunks, cause):
    def interrupt(done, total):
        if cause == "interrupt":
            raise KeyboardInterrupt

    gpuckpt.save(tmp_path / "m", {"w": np.zeros(9000)}, partitions={"w": (3,)})
    flip(tmp_path / "m.data-00000-of-00001", 30_000)
    before = pool.used_bytes()
    gc.disable()
    try:
        with pytest.raises((gpuckpt.CheckpointError, KeyboardInterrupt)) as caught:
            gpuckpt.load(tmp_path / "m", device="cuda", progress=interrupt)
        assert pool.used_bytes() == before, caught
    finally:
        gc.enable()


def test_nothing_is_left_queued_after_a_failure(fake, tmp_path, tiny_chunks):
    gpuckpt.save(tmp_path / "m", {"w": np.zeros(9000)})
    flip(tmp_path / "m.data-00000-of-00001", 30_000)
    fake.finish()
    with pytest.raises(gpuckpt.CheckpointError):
        gpuckpt.load(tmp_path / "m", device="cuda")
    assert fake.queued() == 0


def test_another_device(tmp_path, tiny_chunks):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("it takes two GPUs")
    array = values("float32", (40, 40))
    gpuckpt.save(tmp_path / "m", {"w": to_device(array, "cuda:1").T}, partitions={"w": (1, 2)})
    found = gpuckpt.load(tmp_path / "m", device="cuda:1")["w"]
    assert (found.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_same(found, array.T)
    with cupy.cuda.Device(1):
        assert gpuckpt.load(tmp_path / "m", device="cuda")["w"].device.id == 1
