"""The benchmarks run, at a size that says nothing about speed."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from bench import measure
from bench.__main__ import main
from tests.support import ROOT


def test_gpu_benchmark(fake, capsys, monkeypatch):
    from bench import gpu

    monkeypatch.setattr(gpu, "PEERS", {})  # each takes a process
    gpu.main(["--side", "16"])
    out = capsys.readouterr().out
    assert "| 8 column slices | numpy, then cupy.asarray |" in out
    assert "| transpose |" in out
    assert "| dcp | dcp.load | failed: " in out  # torch has no CUDA here


def test_host_cost(fake):
    command = [sys.executable, "-m", "bench.host_cost", "--tiny"]
    assert "| 8 column slices | 5 |" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_cpu_benchmarks_and_the_chart(tf, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "_SHORT", 0)
    monkeypatch.setattr("gc.collect", lambda: None)
    parts = ["v2-columns", "v1", "safetensors", "strings", "small", "scaling"]
    main([*parts, "--tiny", "--repeats=1", f"--chart={tmp_path / 'chart.svg'}"])
    out = capsys.readouterr().out
    assert all(f"| {row}" in out for row in ("load: V2", "verify: small", "100 shards"))
    labels = "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "V2, 8 column slices" in labels


def test_contenders_must_agree():
    ours, theirs = (lambda: {"w": np.array([0.0])}), (lambda: {"w": np.array([-0.0])})
    with pytest.raises(SystemExit, match="gpuckpt and other disagree"):
        measure.run(measure.Contest("w", ours, {"other": theirs}, 8), 1)
