import os
import random
import sys
import tempfile
from pathlib import Path

import pytest

from gpuckpt.cli import main
from tests import fake_cuda

FAKE = pytest.StashKey[fake_cuda.Runtime | None]()


def pytest_addoption(parser):
    parser.addoption("--corpus", type=Path, help="a folder of published checkpoints with digests")
    parser.addoption("--torch-corpus", type=Path, help="the same, of torch.save files")
    parser.addoption("--gpu", action="store_true", help="use a real GPU, not the fake runtime")
    parser.addoption("--sanitize", action="store_true", help="build the emulator with ASan, UBSan")


def pytest_configure(config):
    os.environ["GPUCKPT_DEVICE"] = "cpu"
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ["JAX_NUM_CPU_DEVICES"] = "8"
    # A CUDA build of torch imports Triton on demand, which crashes once TensorFlow is loaded.
    sys.modules["triton"] = None
    config.stash[FAKE] = None
    if not config.getoption("--gpu"):
        flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        with tempfile.TemporaryDirectory() as folder:
            library = fake_cuda.build_emulator(folder, *flags * config.getoption("--sanitize"))
            config.stash[FAKE] = fake_cuda.Runtime(library)
        fake_cuda.install(config.stash[FAKE])


@pytest.fixture(autouse=True)
def _sound_runtime(pytestconfig):
    yield
    if runtime := pytestconfig.stash[FAKE]:
        runtime.shuffle = runtime.skipped_wait = runtime.lent = None
        faults, runtime.faults = runtime.faults, []
        assert not faults


@pytest.fixture
def fake(pytestconfig):
    return pytestconfig.stash[FAKE] or pytest.skip("it inspects the fake runtime")


@pytest.fixture(params=["cpu", "cuda", "cuda-shuffled"])
def device(request):
    """Each backend. The fake's streams run as late as they may, and then at random."""
    if request.param == "cuda-shuffled":
        request.getfixturevalue("fake").shuffle = random.Random(request.node.name)
    return request.param.partition("-")[0]


@pytest.fixture
def limit(monkeypatch):
    """Change tuning values on every device."""
    from gpuckpt.devices.cuda import CudaDevice
    from gpuckpt.devices.host import HostDevice

    def change(**values):
        for kind in (HostDevice, CudaDevice):
            monkeypatch.setattr(kind, "limits", kind.limits._replace(**values))

    return change


@pytest.fixture
def tiny_chunks(limit):
    """Make small tensors take the paths of large ones: many chunks, slots, slabs and threads."""
    limit(chunk=256, workers=3, worth_a_thread=1, join_gap=24, direct=128, slab=1024, alone=600)


@pytest.fixture(params=["usual", "tiny"])
def chunks(request):
    if request.param == "tiny":
        request.getfixturevalue("tiny_chunks")


@pytest.fixture(scope="session")
def tf(pytestconfig):
    if pytestconfig.getoption("--gpu"):
        return pytest.importorskip("tensorflow")
    import tensorflow

    return tensorflow


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def pytest_generate_tests(metafunc):
    for fixture, option in [("corpus_case", "--corpus"), ("torch_case", "--torch-corpus")]:
        if fixture in metafunc.fixturenames:
            corpus = metafunc.config.getoption(option)
            cases = sorted(path.parent for path in corpus.glob("*/expected.json")) if corpus else []
            assert cases or not corpus, f"{corpus} holds no cases"
            metafunc.parametrize(fixture, cases, ids=[case.name for case in cases])
