"""A pytest plugin for `ci/gpu`. It keeps the tests that use a GPU, and shares them among steps."""

import os
import re

import pytest

_FRAMEWORKS = ("torch", "jax")
# These spend their time on compilers, benchmarks and CPU ranks. Other files cover what they load.
_LEFT_OUT = {"test_bench", "test_ci_gpu", "test_dcp", "test_exchanging_ranks", "test_kernel_builds"}
_IMPORTS_JAX = re.compile(r"^\s*(import|from) (gpuckpt\.)?jax\b", re.MULTILINE)


def pytest_addoption(parser):
    parts = [*_FRAMEWORKS, "ranks", "rest"]
    parser.addoption("--part", choices=parts, help="run only this share of the GPU's tests")
    parser.addoption("--no-pools", action="store_true", help="make each allocation a cudaMalloc")


def pytest_sessionstart(session):
    # An overrun within a pool's block stays in valid memory, where memcheck cannot see it.
    if session.config.getoption("--no-pools"):
        import cupy

        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        cupy.cuda.set_allocator(None)
        cupy.cuda.set_pinned_memory_allocator(None)


def part_of(path):
    if path.stem in _LEFT_OUT or path.parent.name == "heavy":  # ci/peers has their packages
        return None
    if _IMPORTS_JAX.search(path.read_text()):
        return "jax"
    if path.stem == "test_gpu_ranks":
        return "ranks"
    return "torch" if "torch" in path.stem else "rest"


def pytest_ignore_collect(collection_path, config):
    part = config.getoption("--part")
    if part and collection_path.match("test_*.py") and part_of(collection_path) != part:
        return True
    return None


def uses_a_gpu(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    words = {value for value in parameters.values() if isinstance(value, str)}
    if "fake" in item.fixturenames or "cuda-shuffled" in words:
        return False
    if words & {"cuda", "gpu", "cpu"}:
        return bool(words & {"cuda", "gpu"})
    # A test without a device among its parameters may choose one itself.
    about_devices = item.path.stem.startswith(tuple(f"test_{name}" for name in _FRAMEWORKS))
    return about_devices or item.path.parent.name == "devices" or "cuda" in item.nodeid


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not uses_a_gpu(item)])
    items[:] = filter(uses_a_gpu, items)
