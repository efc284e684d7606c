"""The benchmarks run, at a size that says nothing about speed."""

import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import cupy
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import gpuckpt
from bench import gpu, gpu_measure, gpu_peers, isolated, measure, page_cache, ready
from bench.__main__ import main
from bench.gpu_inputs import CHECKPOINTS, Input
from bench.rivals import RIVALS, Rival
from tests import fake_cuda
from tests.support import ROOT

ON_THE_FAKE_RUNTIME = """
import os
from tests import fake_cuda

assert not os.listdir(os.environ["CUPY_CACHE_DIR"])
fake_cuda.install(fake_cuda.Runtime({library!r}))
from bench import isolated

isolated.main()
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return str(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def step(fake, inputs, capsys):
    """Run a step of the GPU benchmark, and return the cells of its tables."""

    def run(name):
        gpu.main([name, "--tiny", "--folder", inputs])
        lines = capsys.readouterr().out.splitlines()
        rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]
        return [row for row in rows if row[0] != "---"]

    return run


@pytest.fixture
def peers_here(monkeypatch):
    """Race on the CPU and in this process: torch cannot use the fake, and is slow to start."""

    def results(function, *arguments, seconds, environment):
        if function is gpu_peers._time:  # it runs the rivals
            assert Path(environment["LD_LIBRARY_PATH"].split(":")[0], "libcudart.so").exists()
        try:
            yield from function(*json.loads(json.dumps(arguments)))
        except ValueError as error:
            raise isolated.ProcessError(str(error)) from None

    monkeypatch.setattr(gpu_peers, "DEVICE", "cpu")
    monkeypatch.setattr(isolated, "results", results)


def test_the_gpu_checkpoints_are_as_large_as_the_targets_ask():
    assert all(8e9 <= workload.nbytes < 9e9 for _, workload in CHECKPOINTS.values())
    assert len(CHECKPOINTS["experts"][1].shapes) == 30_000


@pytest.mark.parametrize(("name", "count"), [("rates", 5), ("kernel", 4), ("sweep", 5)])
def test_gpu_steps(step, name, count):
    header, *rows = step(name)
    assert [len(row) for row in rows] == [len(header)] * count


def test_the_first_load_of_a_process(step, tmp_path, monkeypatch):
    program = ON_THE_FAKE_RUNTIME.format(library=str(fake_cuda.build_emulator(tmp_path)))
    monkeypatch.setattr(isolated, "LAUNCHER", [sys.executable, "-c", program])
    _, whole, columns = step("first")
    assert float(whole[2]) > 0 < float(columns[2])


@pytest.mark.parametrize("name", ["peers", "peers-experts", "peers-cold"])
def test_gpu_peers(step, peers_here, name):
    rows = step(name)
    timed = {row[0] for row in rows if row[-1] in ("yes", "no")}
    on_the_cpu = ["safetensors", "fastsafetensors", "Run:ai"]
    expected = {rival for rival in on_the_cpu if find_spec(RIVALS[rival].module)}
    assert timed == expected | ({"dcp.load"} if name == "peers" else set())
    assert "InstantTensor" in [row[0] for row in rows]


def test_gpu_ready(step, peers_here):
    header, *rows = step("ready")
    assert [len(row) for row in rows] == [len(header)] * 3
    pairs = [(row[0].partition(":")[0], row[2]) for row in rows]
    assert pairs == [("Reader", "dcp.load"), ("iterate", "load"), ("iterate", "load")]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_ready_contests(tmp_path, capsys, monkeypatch):
    def on_one_rank(count, function, workload, folder):  # ranks are slow to start
        state = {name: torch.from_numpy(array) for name, array in workload.tensors().items()}
        dcp.save(state, checkpoint_id=folder, no_dist=True)

    monkeypatch.setattr("tests.ranks.on_ranks", on_one_rank)
    monkeypatch.setattr(measure, "_SHORT", 0)
    for contest in ready.contests(tmp_path, True):
        measure.run(contest, 1)
    rows = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert rows == ["| dcp.load with Reader", "| iterate", "| iterate"]


def test_from_pretrained_beside_transformers(step, peers_here, monkeypatch):
    monkeypatch.setattr(measure, "_SHORT", 0)
    monkeypatch.setattr("gc.collect", lambda: None)
    _, *rows = step("pretrained")
    assert [row[2].endswith(", transformers") for row in rows] == [True] * 3


def test_a_peer_with_wrong_values_gets_no_time(step, peers_here, monkeypatch):
    def swapped(files, device):
        tensors = RIVALS["safetensors"].warm["pread"](files, device)
        return tensors | {"lm_head": tensors["embed_tokens"]}

    monkeypatch.setattr(gpu_peers, "RIVALS", {"bad": Rival("os", {}, {"swapped": swapped})})
    assert step("peers-cold")[-1][:3] == ["bad", "failed: lm_head is wrong", ""]


@pytest.mark.parametrize("name", ["rates", "sweep"])
def test_wrong_values_on_the_gpu_stop_the_step(step, monkeypatch, name):
    def load(*arguments, real=gpuckpt.load, **options):
        tensors = real(*arguments, **options)
        return tensors | {"layers.0.q_proj": tensors["layers.0.k_proj"]}

    monkeypatch.setattr(gpuckpt, "load", load)
    with pytest.raises(SystemExit, match=r"wrong values for layers\.0\.q_proj"):
        step(name)


def test_memory_that_a_call_gives_back_still_counts(fake):
    def borrow():
        memory = cupy.cuda.Memory(3 << 20)
        asked = fake.calls["memGetInfo"]
        while fake.calls["memGetInfo"] < asked + 2:
            time.sleep(0.001)
        del memory

    assert gpu_measure.peak_bytes(borrow) == 3 << 20


def test_checkpoints_are_written_once_unless_the_disk_is_full(tmp_path, monkeypatch):
    whole, columns = (Input(key, str(tmp_path), True) for key in ("whole", "columns"))
    whole.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(gpuckpt, "save", None)
        whole.prepare()
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    columns.prepare()
    assert list(tmp_path.iterdir()) == [columns.folder]


@pytest.mark.parametrize(
    ("ending", "cause"), [("sleep(60)", "not finished in 2 s"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_process_that_fails_keeps_its_earlier_results(tmp_path, monkeypatch, ending, cause):
    text = f"from time import sleep\ndef work(x):\n print('noise', end='')\n yield x\n {ending}"
    (tmp_path / "worker.py").write_text(text)
    work = SimpleNamespace(__module__="worker", __name__="work")
    found = isolated.results(work, [7], seconds=2, environment={"PYTHONPATH": str(tmp_path)})
    assert next(found) == [7]
    with pytest.raises(isolated.ProcessError, match=cause):
        next(found)


@pytest.mark.parametrize("name", ["fastsafetensors", "Run:ai"])
def test_a_warm_rival_reads_nothing_from_disk(inputs, name):
    pytest.importorskip(RIVALS[name].module)
    source = Input("safetensors", inputs, True)
    source.prepare()
    files = [str(file) for file in source.files() if file.suffix == ".safetensors"]
    for load in RIVALS[name].warm.values():
        load(files, "cpu")  # its own code may come from disk
        before = page_cache.bytes_from_disk()
        load(files, "cpu")
        assert page_cache.bytes_from_disk() == before


def test_host_cost(fake):
    command = [sys.executable, "-m", "bench.host_cost", "--tiny"]
    assert "| 8 column slices | 5 |" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_cpu_benchmarks_and_the_chart(tf, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "_SHORT", 0)
    monkeypatch.setattr("gc.collect", lambda: None)
    parts = ["v2-columns", "v1", "safetensors", "strings", "small", "scaling", "rules", "experts"]
    main([*parts, "--tiny", "--repeats=1", f"--chart={tmp_path / 'chart.svg'}"])
    out = capsys.readouterr().out
    assert all(f"| {row}" in out for row in ("load: V2", "verify: small", "100 shards"))
    labels = "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "V2, 8 column slices" in labels


def test_contenders_must_agree():
    ours, theirs = (lambda: {"w": np.array([0.0])}), (lambda: {"w": np.array([-0.0])})
    with pytest.raises(SystemExit, match="gpuckpt and other disagree"):
        measure.run(measure.Contest("w", ours, {"other": theirs}, 8), 1)
