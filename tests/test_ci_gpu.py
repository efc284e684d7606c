"""The logic of `ci/gpu`, with stand-ins for Python and the sanitizer, and its choice of tests."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import cupy
import pytest

from tests import on_hardware
from tests.support import ROOT

PYTHON = """#!/bin/sh
echo "$*" >> calls
case "$*" in
$FAILS) exit 3 ;;
$HANGS) exec sleep 60 ;;
*download*) mkdir -p wheels && truncate -s "$WHEEL_SIZE" wheels/a.whl ;;
esac
"""
SANITIZER = """#!/bin/sh
echo "sanitizer $*" >> calls
[ -z "$COMPLAINT" ] || { echo "========= $COMPLAINT"; exit 1; }
"""
TOOLS = "bash cut dirname du grep mkdir mktemp rm sleep tee timeout truncate"


@pytest.fixture
def ci(tmp_path):
    """Run a copy of the script, with a PATH that hides any real sanitizer."""
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    (tools := tmp_path / "tools").mkdir()
    for name in TOOLS.split():
        (tools / name).symlink_to(shutil.which(name))
    for name, text in {"python3": PYTHON, "compute-sanitizer": SANITIZER}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)

    def run(*arguments, **variables):
        (calls := tmp_path / "calls").write_text("")
        done = subprocess.run(
            [tmp_path / "ci" / "gpu", *arguments],
            env={"PATH": str(tools), "CUDA_HOME": str(tmp_path), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout, calls.read_text().splitlines()

    return run


def started(out):
    return [line[3:] for line in out.splitlines() if line.startswith("== ") and ":" not in line]


def test_what_only_hardware_can_tell_comes_first(ci, tmp_path):
    from bench.gpu import STEPS

    status, out, calls = ci()
    order = ["load", "torch", "jax", "rates", "peers", "ready", "sweep", "memcheck", "racecheck"]
    assert (status, [name for name in started(out) if name in order]) == (0, order)
    benchmarks = [call.split()[2:] for call in calls if "bench.gpu" in call]
    assert [words[0] for words in benchmarks] == list(STEPS)
    assert len({words[-1] for words in benchmarks}) == 1  # they share the checkpoints
    assert "--no-pools" in next(call for call in calls if "--tool memcheck" in call)
    assert (tmp_path / "results" / "gpu.log").read_text() == out


def test_steps_run_by_name(ci):
    status, out, calls = ci("sweep", "jax", CHECKPOINTS="kept")
    assert (status, started(out), len(calls)) == (0, ["sweep", "jax"], 2)
    assert calls[0].endswith("sweep --folder kept")
    status, out, calls = ci("jax", "peer")
    assert (status, calls) == (2, [])
    assert "no step 'peer'" in out


def test_only_a_failure_of_the_first_load_stops_the_rest(ci):
    status, out, _ = ci("torch", "jax", FAILS="*--part torch")
    assert (status, started(out)) == (1, ["torch", "jax"])
    assert out.endswith("Still to pass: ci/gpu torch\n")
    status, out, _ = ci(FAILS="*gpuckpt load*")
    assert (status, started(out)) == (1, ["load"])


def test_the_budget_ends_a_run_and_names_what_is_left(ci):
    status, out, _ = ci("jax", "rates", "sweep", HANGS="*rates*", BUDGET="2")
    assert (status, started(out)) == (1, ["jax", "rates"])
    assert out.endswith("Still to pass: ci/gpu rates sweep\n")


def test_a_sanitizer_that_cannot_run_is_skipped_but_a_finding_fails(ci, tmp_path):
    status, out, _ = ci("memcheck", COMPLAINT="Invalid __global__ write of size 4 bytes")
    assert (status, "memcheck: FAILED" in out) == (1, True)
    status, out, _ = ci("memcheck", COMPLAINT="Error: Device not supported. Please refer to")
    assert (status, "memcheck: skipped" in out) == (0, True)
    (tmp_path / "tools" / "compute-sanitizer").unlink()
    status, out, calls = ci("racecheck")
    assert (status, "racecheck: skipped" in out, calls) == (0, True, [])


def test_fetching(ci):
    assert ci("--fetch", WHEEL_SIZE="1M", FAILS="*instanttensor")[0] == 0
    assert ci("--fetch", WHEEL_SIZE="1M", FAILS="*fastcrc*")[0] == 3
    status, out, _ = ci("--fetch", WHEEL_SIZE="64M")
    assert (status, "over the limit" in out) == (1, True)


def test_only_tests_that_use_a_gpu_are_chosen():
    command = [sys.executable, "-m", "pytest", "-p", "tests.on_hardware", "--gpu", "--part=rest"]
    files = ["dcp", "jax", "torch", "checkpoint", "cuda", "crc"]
    patterns = " ".join(f"test_{name}.py" for name in files)
    command += ["--collect-only", "-q", "-o", f"python_files={patterns}"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    chosen = [line for line in lines if "::" in line]
    modules = {line.partition("::")[0].rpartition("/")[2] for line in chosen}
    assert modules == {"test_checkpoint.py", "test_cuda.py"}
    assert not [line for line in chosen if "cpu" in line or "shuffled" in line]


def test_without_pools_an_array_is_an_allocation_of_its_own(fake, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "0")
    session = SimpleNamespace(config=SimpleNamespace(getoption={"--no-pools": True}.get))
    try:
        on_hardware.pytest_sessionstart(session)
        array = cupy.empty(5, "u1")
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
    assert fake.allocations[array.data.ptr][0] == 5
    assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
