"""Order, waits and memory in the CUDA backend."""

import ast
import faulthandler
import gc
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

import gpuckpt
from gpuckpt import Rule
from gpuckpt.devices import cuda
from gpuckpt.devices.cuda import kernel, lanes
from tests import fake_cuda
from tests.support import ROOT, assert_all_same, assert_same, flip, to_device, values

WAITS = [
    (module.__file__, node.lineno)
    for module in (cuda.device, lanes)
    for node in ast.walk(ast.parse(Path(module.__file__).read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("synchronize", "wait_event")
]


@pytest.fixture
def pool():
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    yield cupy.get_default_memory_pool()
    cupy.get_default_memory_pool().set_limit(0)


def round_trip(folder, limit, runtime=None):
    """Save from the device, then restore over a fill still queued on the caller's stream."""
    array = values("float32", (6000, 4))
    gpuckpt.save(folder / "m", {"w": to_device(array, "cuda")}, partitions={"w": (300, 2)})
    for table_room in (1 << 16, 250):  # with the second, a slot needs several launches
        limit(table=table_room, chunk=2048)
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


def test_work_follows_the_callers_stream(tmp_path, tiny_chunks, limit):
    assert round_trip(tmp_path, limit)


@pytest.mark.parametrize("line", WAITS, ids=lambda wait: f"{Path(wait[0]).name}:{wait[1]}")
def test_every_wait_is_needed(fake, tmp_path, tiny_chunks, limit, line):
    """Skipping a wait can corrupt a launch's table, so the attempt runs in a child process."""
    gpuckpt.devices.choose("cuda").kernels.building(0).wait()
    limit(workers=1, alignment=16)
    outcomes = []
    for name, skipped in [("with", None), ("without", line)]:
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                fake.skipped_wait = skipped
                os._exit(not round_trip(tmp_path / name, limit, fake))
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
    assert [fake.calls[name] for name in ("memcpyAsync", "launchKernel", "malloc")] == [1, 0, 1]
    assert_all_same(found, arrays)


def test_large_whole_tensors_need_no_launch_and_reuse_their_slots(fake, tmp_path, limit):
    limit(workers=1)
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


@pytest.mark.parametrize(
    ("room", "parts"), [(5 << 20, 1), (1 << 20, 2)], ids=["results", "staging"]
)
def test_out_of_memory(tmp_path, pool, room, parts):
    tensors = dict.fromkeys("ab", np.zeros((1 << 10, 1 << 9)))
    gpuckpt.save(tmp_path / "m", tensors, partitions={"a": (1, parts)})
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


def test_another_device_starts_no_context_on_the_first(fake, tmp_path, chunks):
    array = values("float32", (40, 40))
    gpuckpt.save(tmp_path / "m", {"w": array, "b": array[0]}, partitions={"w": (1, 2)})
    gc.collect()
    fake.contexts.clear()
    found = gpuckpt.load(tmp_path / "m", device="cuda:1")
    gpuckpt.restore({"w": found["w"].T}, tmp_path / "m", [Rule("b", drop=True)])
    gpuckpt.save(tmp_path / "again", {"w": found["w"].T})
    assert fake.contexts == {1}
    assert cupy.cuda.Device().id == 0
    assert_same(gpuckpt.load(tmp_path / "again", device="cpu")["w"], array)


def test_plain_copies_take_no_staging(tmp_path, pool):
    tensors = {"large": values("int8", (5 << 20,)), "small": values("int8", (512,))}
    gpuckpt.save(tmp_path / "m", tensors)
    pool.set_limit(pool.total_bytes() + (5 << 20) + 512)
    assert_all_same(gpuckpt.load(tmp_path, device="cuda"), tensors)


@pytest.fixture
def compiler(monkeypatch):
    """A new process's device, whose builds each wait until `compiler.may_finish` is set."""
    device, build = gpuckpt.devices.choose("cuda"), kernel.Kernel._build
    state = SimpleNamespace(may_finish=threading.Event(), builds=[], timed_out=False)

    def slowly(self):
        state.builds.append(self)
        state.timed_out |= not state.may_finish.wait(20)
        build(self)

    monkeypatch.setattr(device, "kernels", kernel.Kernels(device.index))
    monkeypatch.setattr(kernel.Kernel, "_build", slowly)
    yield state
    state.may_finish.set()
    for each in state.builds:
        each.wait()
    assert not state.timed_out


@pytest.mark.parametrize("format", ["tf", "tf-v1", "safetensors"])
def test_a_load_of_plain_copies_builds_nothing(tmp_path, compiler, format):
    tensors = {f"t{i}": values("float32", (i % 9 + 1, 5), i) for i in range(400)}
    tensors["large"] = values("int32", (1 << 19, 2))
    cuts = {} if format == "safetensors" else {"large": (3, 1)}
    gpuckpt.save(tmp_path / "m", tensors, format, partitions=cuts)
    assert_all_same(gpuckpt.load(tmp_path / "m", device="cuda"), tensors)
    assert not compiler.builds


def test_many_small_copies_use_the_kernel_only_once_it_is_there(fake, tmp_path, compiler):
    tensors = {f"t{i}": values("float32", (7,), i) for i in range(400)}
    gpuckpt.save(tmp_path / "m", tensors)
    for launches in (0, 1):
        out = {name: to_device(np.zeros(7, "f4"), "cuda") for name in tensors}
        fake.calls.clear()
        gpuckpt.restore(out, tmp_path)
        assert fake.calls["launchKernel"] == launches
        assert_all_same(out, tensors)
        compiler.may_finish.set()
        gpuckpt.devices.choose("cuda").kernels.building(0).wait()


def test_reading_starts_while_the_one_needed_cast_is_built(tmp_path, compiler, monkeypatch):
    gpuckpt.save(tmp_path / "m", {"w": np.ones(64, "f4")})
    with gpuckpt.open(tmp_path) as ckpt:
        preadv = os.preadv
        monkeypatch.setattr(os, "preadv", lambda *a: compiler.may_finish.set() or preadv(*a))
        assert_same(ckpt.load(device="cuda", dtype="float16")["w"], np.ones(64, "f2"))
    assert [each.casts.bit_count() for each in compiler.builds] == [1]


def test_reading_starts_before_all_results_are_allocated(tmp_path, tiny_chunks, monkeypatch):
    tensors = {f"t{i}": values("int8", (1000,), i) for i in range(9)}
    gpuckpt.save(tmp_path / "m", tensors)
    has_read, sizes, preadv = threading.Event(), [], os.preadv

    def allocate(size):
        sizes.append(size)
        assert len(sizes) < len(tensors) or has_read.wait(20)
        return cupy.get_default_memory_pool().malloc(size)

    with gpuckpt.open(tmp_path) as ckpt, cupy.cuda.using_allocator(allocate):
        monkeypatch.setattr(os, "preadv", lambda *a: has_read.set() or preadv(*a))
        found = ckpt.load(device="cuda")
    assert len(sizes) == len(tensors)
    assert_all_same(found, tensors)
