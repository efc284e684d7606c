"""What the compilers say about the kernel."""

import os
import re
import struct
import subprocess
import sys

import numpy as np
import pytest

from gpuckpt.devices.patterns import Axis, pattern_of
from tests.support import ROOT


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_nvrtc(arch):
    from cupy_backends.cuda.libs import nvrtc

    from gpuckpt.devices.cuda.kernel import SOURCE, options

    program = nvrtc.createProgram(SOURCE, "scatter.cu", [], [])
    added_by_cupy = ["-ftz=true", "--device-as-default-execution-space"]
    nvrtc.compileProgram(
        program, [*options(0xFFFFF), *added_by_cupy, f"-arch={arch}", "--ptxas-options=-v"]
    )
    log, ptx = nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    assert "warning" not in log.lower()
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert not re.findall(r"\.ftz|(?:div|rem)\.[su]64", ptx)
    assert "ld.global.v4.u32" in ptx
    assert "st.global.v4.u32" in ptx


def test_a_build_has_only_the_casts_that_it_is_asked_for():
    from cupy_backends.cuda.libs import nvrtc

    from gpuckpt.devices.cuda.kernel import SOURCE, options

    def size(casts):
        program = nvrtc.createProgram(SOURCE, "scatter.cu", [], [])
        nvrtc.compileProgram(program, [*options(casts), "-arch=compute_90"])
        return len(nvrtc.getPTX(program))

    assert size(0) < size(1 << 9) < size(0xFFFF) / 2


def test_under_address_and_undefined_behaviour_sanitizers(fake):
    ask = ["g++", "-print-file-name=libasan.so"], ["g++", "-print-file-name=libstdc++.so"]
    preload = " ".join(subprocess.check_output(command, text=True).strip() for command in ask)
    tests = [
        "tests/devices/test_kernel.py",
        "tests/test_checkpoint.py",
        "tests/test_dequantising.py",
        "tests/test_steps.py::test_random_steps",
        "tests/test_steps.py::test_steps_follow_scales_and_strategies",
        "tests/test_steps.py::test_large_reversals",
        "-k",
        "not 4_gib",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", "--sanitize", *tests],
        env=os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize(
    ("view", "source", "operation", "tiled", "rank"),
    [
        (lambda a: a, "f4", 16, False, 1),
        (lambda a: a[:, 16:32], "f4", 16, False, 2),
        (lambda a: a[:, 2:18], "f4", 8, False, 2),
        (lambda a: a[:, 1:17], "f4", 4, False, 2),
        (lambda a: a[:, 5], "f4", 4, False, 1),
        (lambda a: a.T, "f4", 4, True, 2),
        (lambda a: a, "f2", 32 + 2 + 32, False, 1),
        (lambda a: a.T, "f2", 32 + 2, True, 2),
    ],
)
def test_the_widest_access_is_chosen(view, source, operation, tiled, rank):
    import cupy

    from gpuckpt.devices.cuda import copy_table

    target, dtype = view(cupy.empty((64, 64), np.float32)), np.dtype(source)
    strides = np.empty(target.shape, dtype).strides
    axes = tuple(map(Axis, target.shape, strides, target.strides))
    layout = copy_table.layout_of(pattern_of(axes, dtype, target.dtype), 0, target.data.ptr % 16)
    assert struct.unpack_from("<III", layout.record) == (operation, tiled, rank)
