"""The benchmarks run, at a size that says nothing about speed."""

import pytest

from bench import load, measure, workloads


def test_gpu_benchmark(fake, capsys):
    from bench import gpu

    gpu.main(["--side", "16"])
    out = capsys.readouterr().out
    assert "| 8 column slices | numpy, then cupy.asarray |" in out
    assert "| transpose |" in out


@pytest.mark.parametrize("name", ["v2-columns", "v1"])
def test_load_benchmark(tf, tmp_path, capsys, name):
    workload = workloads.WORKLOADS[name]._replace(shapes=workloads.transformer(1, 16, 20))
    load.run(workload, tmp_path, repeats=1)
    assert capsys.readouterr().out.startswith(f"| {workload.title}")


def test_contenders_must_agree():
    with pytest.raises(SystemExit, match="disagree on w"):
        measure.check_agree({"w": [0.0]}, {"w": [-0.0]})
