"""Writers that save to one path at the same moment, and writers that are killed."""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import gpuckpt
from tests.support import FORMATS, ROOT

WRITERS = 3
LAYOUTS = [(format, shards) for format in [*FORMATS, "safetensors"] for shards in (1, 3)]
# It runs in other processes too, which need not import this module and all that pytest has loaded.
RACER = """
import os, time, gpuckpt

def race(path, format, shards, overwrite, number, barrier):
    def meet(done, total):
        if done == total:
            barrier.wait(30)
    try:
        tensors = dict.fromkeys("abc", number)
        gpuckpt.save(path, tensors, format, shards=shards, overwrite=overwrite, progress=meet)
    except gpuckpt.CheckpointError as error:
        return str(error)

def dawdle(rename):
    return lambda *move: (time.sleep(0.002), rename(*move))

def slow_down():
    os.rename = dawdle(os.rename)
"""


def path_in(folder, format):
    return folder / ("m.safetensors" if format == "safetensors" else "m")


@pytest.fixture(scope="module")
def racer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("racer")
    (folder / "racer.py").write_text(RACER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield __import__("racer")


@pytest.fixture(scope="module", params=["threads", "processes"])
def crowd(request, racer):
    """Workers and their barrier. Their renames are slow, so an unguarded race is always lost."""
    if request.param == "threads":
        with ThreadPoolExecutor(WRITERS) as pool, pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "rename", racer.dawdle(os.rename))
            yield pool, threading.Barrier(WRITERS)
    else:
        context = multiprocessing.get_context("spawn")
        with (
            ProcessPoolExecutor(WRITERS, context, racer.slow_down) as pool,
            context.Manager() as manager,
        ):
            yield pool, manager.Barrier(WRITERS)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "layouts",
    [*([layout] * WRITERS for layout in LAYOUTS), [("tf", 2), ("tf-v1", 1), ("tf-v1", 3)]],
    ids=lambda layouts: str(sorted(set(layouts))),
)
def test_one_writer_wins_whole(tmp_path, racer, crowd, layouts, overwrite):
    pool, barrier = crowd
    for turn in range(3):
        path = path_in(tmp_path / str(turn), layouts[0][0])
        jobs = [
            pool.submit(racer.race, path, *layout, overwrite, number, barrier)
            for number, layout in enumerate(layouts)
        ]
        errors = [job.result() for job in jobs]
        (winner,) = {int(array) for array in gpuckpt.load(path).values()}
        assert errors[winner] is None
        refused = [error for error in errors if error]
        assert len(refused) == (0 if overwrite else WRITERS - 1)
        assert all("already exists" in error for error in refused)
        format, shards = layouts[winner]
        alone = path_in(tmp_path / f"alone{turn}", format)
        gpuckpt.save(alone, dict.fromkeys("abc", winner), format, shards=shards)
        assert sorted(os.listdir(path.parent)) == sorted(os.listdir(alone.parent))


KILLED = """
import os, sys, gpuckpt
path, format, shards, left = *sys.argv[1:3], *map(int, sys.argv[3:])
rename = os.rename
def rename_or_die(*move):
    global left
    if left:
        rename(*move)
        left -= 1
    if not left:
        os.kill(os.getpid(), 9)
os.rename = rename_or_die
gpuckpt.save(path, {"a": 2, "b": 2}, format, shards=shards, overwrite=True)
"""


def kill_after(renames, path, format, shards=2):
    command = [sys.executable, "-c", KILLED, path, format, str(shards), str(renames)]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL


@pytest.mark.parametrize("format", ["tf-v1", "safetensors"])
@pytest.mark.parametrize(("renames", "value"), [(0, 1), (1, 2)])
def test_a_kill_leaves_one_whole_file_and_blocks_nobody(tmp_path, format, renames, value):
    path = path_in(tmp_path, format)
    gpuckpt.save(path, {"a": 1, "b": 1}, format)
    kill_after(renames, path, format, shards=1)
    assert gpuckpt.load(path) == {"a": value, "b": value}
    gpuckpt.save(path, {"w": 3}, format, overwrite=True)
    assert gpuckpt.load(path)["w"] == 3
    assert [file for file in tmp_path.iterdir() if file.is_file()] == [path]


@pytest.mark.parametrize("format", [*FORMATS, "safetensors"])
def test_a_killed_writers_first_shard_blocks_nobody(tmp_path, format):
    path = path_in(tmp_path, format)
    kill_after(1, path, format)
    gpuckpt.save(path, {"c": 3}, format)
    assert gpuckpt.load(tmp_path) == {"c": 3}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("renames", "value"), [(1, 1), (3, 1), (5, 1), (6, 2)])
def test_the_next_writer_undoes_half_an_overwrite(tmp_path, renames, value):
    gpuckpt.save(tmp_path / "m", {"a": 1, "b": 1}, shards=2)
    kill_after(renames, tmp_path / "m", "tf")
    with pytest.raises(gpuckpt.CheckpointError, match="already exists"):
        gpuckpt.save(tmp_path / "m", {"c": 3})
    assert gpuckpt.load(tmp_path) == {"a": value, "b": value}
    assert len(os.listdir(tmp_path)) == 3


def test_undoing_spares_what_another_program_wrote_since(tmp_path):
    gpuckpt.save(tmp_path / "m", {"a": 1, "b": 1}, shards=2)
    kill_after(4, tmp_path / "m", "tf")
    gpuckpt.save(tmp_path / "other" / "m", {"c": 3, "d": 3}, shards=2)
    for file in (tmp_path / "other").iterdir():
        file.rename(tmp_path / file.name)
    with pytest.raises(gpuckpt.CheckpointError, match="already exists"):
        gpuckpt.save(tmp_path / "m", {})
    assert gpuckpt.load(tmp_path / "m") == {"c": 3, "d": 3}


def test_a_file_system_without_locks_can_be_written(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.warns(UserWarning, match="has no locks"):
        gpuckpt.save(tmp_path / "m.safetensors", {"w": np.ones(1)})
    assert os.listdir(tmp_path) == ["m.safetensors"]
