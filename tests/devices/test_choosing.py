"""Which device is used, and what is said when a GPU cannot be."""

import os
import subprocess
import sys
import types

import cupy
import numpy as np
import pynvml
import pytest

import gpuckpt
from tests.support import ROOT

EXAMPLE = str(ROOT / "examples" / "partitioned")


def run(code):
    environment = {name: value for name, value in os.environ.items() if name != "GPUCKPT_DEVICE"}
    command = [sys.executable, "-c", f"import sys, gpuckpt; path = {EXAMPLE!r}\n{code}"]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def test_auto_takes_the_gpu_unless_the_environment_says_otherwise(monkeypatch):
    assert isinstance(gpuckpt.load(EXAMPLE)["emb"], np.ndarray)
    assert isinstance(gpuckpt.load(EXAMPLE, device="cuda")["emb"], cupy.ndarray)
    monkeypatch.delenv("GPUCKPT_DEVICE")
    assert isinstance(gpuckpt.load(EXAMPLE)["emb"], cupy.ndarray)
    monkeypatch.setenv("GPUCKPT_DEVICE", "tpu")
    with pytest.raises(ValueError, match="GPUCKPT_DEVICE must be"):
        gpuckpt.load(EXAMPLE)


def test_a_device_that_is_not_there():
    with pytest.raises(gpuckpt.DeviceError, match="there is no cuda:99"):
        gpuckpt.load(EXAMPLE, device="cuda:99")


def test_without_a_driver_auto_is_quiet_and_cuda_raises(fake):
    if gpuckpt.devices.nvml.has_driver():
        pytest.skip("this machine has a driver")
    result = run(
        "gpuckpt.load(path); print({'cupy', 'ml_dtypes', 'tensorflow'} & set(sys.modules))\n"
        "gpuckpt.load(path, device='cuda')"
    )
    assert result.stdout == "set()\n"
    assert result.stderr.startswith("Traceback")
    assert "DeviceError: CUDA has no usable device: no NVIDIA driver" in result.stderr


def test_a_gpu_without_cupy_warns_once():
    result = run(
        "from gpuckpt.devices import nvml; import warnings; warnings.simplefilter('always')\n"
        "class Absent:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'cupy': raise ModuleNotFoundError(name=name)\n"
        "sys.meta_path.insert(0, Absent())\n"
        "nvml.has_driver, nvml.gpus = lambda: True, lambda: ['a GPU']\n"
        "print([type(gpuckpt.load(path)['emb']).__module__ for _ in range(2)])"
    )
    assert result.stdout == "['numpy', 'numpy']\n"
    assert result.stderr.count("pip install cupy-cuda1") == 1


def test_doctor_matches_nvml_to_cuda_by_bus(fake, monkeypatch, cli):
    def hidden(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    buses = ["00000000:1B:00.0", "00000000:99:00.0"]
    answers = {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": lambda handle: f"Card {handle}",
        "DeviceGetPciInfo": lambda handle: types.SimpleNamespace(busId=buses[handle]),
        "DeviceGetMemoryInfo": lambda handle: types.SimpleNamespace(free=7e10, total=8e10),
        "DeviceGetCurrPcieLinkGeneration": hidden,
        "DeviceGetCurrPcieLinkWidth": hidden,
        "DeviceGetMaxPcieLinkGeneration": lambda handle: 5,
        "DeviceGetMaxPcieLinkWidth": lambda handle: 16,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    status, out, _ = cli("doctor")
    assert status == 0
    report = " ".join(out.split())
    details = "memory 70.0 GB free of 80.0 GB PCIe unknown now, gen 5 x16 (63 GB/s) at best"
    assert f"Card 0 {details} status usable as cuda:1" in report
    assert f"Card 1 {details} status not usable: CUDA does not see it" in report


def test_a_forked_child_leaves_the_parents_gpu_alone(fake, monkeypatch):
    monkeypatch.delenv("GPUCKPT_DEVICE")
    for cached in (
        gpuckpt.devices._cupy,
        gpuckpt.devices._cuda_process,
        gpuckpt.devices._has_gpu,
    ):
        cached.cache_clear()
    gpuckpt.devices.choose("cuda")
    if (child := os.fork()) == 0:
        os._exit(gpuckpt.devices.choose("auto").name != "cpu")
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("loaded", "installed", "major"),
    [
        ("12.8", {}, 12),
        (None, {"torch": ["nvidia-cudnn-cu12==9.1"]}, 12),
        (None, {"jax-cuda12-plugin": []}, 12),
        (None, {"torch": ["sympy"], "jax": []}, 13),
    ],
)
def test_the_install_hint_follows_torch_and_jax(monkeypatch, tmp_path, loaded, installed, major):
    from gpuckpt.devices import installing

    for name, requirements in installed.items():
        folder = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        lines = [f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {r}" for r in requirements)]
        (folder / "METADATA").write_text("\n".join(lines))
    torch = loaded and types.SimpleNamespace(version=types.SimpleNamespace(cuda=loaded))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(installing.nvml, "cuda_major", lambda: 13)
    monkeypatch.setattr(
        sys, "path", [str(tmp_path), *(p for p in sys.path if "-packages" not in p)]
    )
    assert f"cupy-cuda{major}x" in installing.install_command()
