"""The package works outside the checkout, with only what a base install brings."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

PROBE = """
import importlib.resources, importlib.util, gpuckpt
assert "site-packages" in gpuckpt.__file__
assert not any(map(importlib.util.find_spec, ["cupy", "tensorflow", "torch"]))
print((importlib.resources.files("gpuckpt") / "kernels" / "scatter.cu").read_text(), end="")
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source, pytestconfig):
    if pytestconfig.getoption("--gpu"):
        pytest.skip("it needs the package index")

    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    copy, tools = tmp_path / "copy", tmp_path / "env" / "bin"
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        run(tools / "pip", "wheel", "-q", "--no-deps", copy)
        run(tools / "pip", "install", "-q", *tmp_path.glob("gpuckpt-*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            run("git", *command, cwd=copy)
        run(tools / "pip", "install", "-q", f"git+{copy.as_uri()}")
    shutil.rmtree(copy)
    assert run(tools / "python", "-c", PROBE) == (ROOT / "kernels" / "scatter.cu").read_text()
    assert "Loaded 4 tensors" in run(tools / "gpuckpt", "load", ROOT / "examples" / "partitioned")
