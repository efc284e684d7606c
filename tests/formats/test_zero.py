"""ZeRO saves of real DeepSpeed on three ranks, against what its `zero_to_fp32` made of them."""

import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core.errors import UnsupportedError
from tests.servers import http_server
from tests.support import FIXTURES, assert_all_same, assert_same, flip, random_region
from tests.torch_saves import flattened

SAVES, STEP = FIXTURES / "zero", "global_step1"
STAGES = pytest.mark.parametrize("stage", "123")


def merged(stage):
    return flattened(safetensors.torch.load_file(SAVES / f"{stage}.safetensors"))


@pytest.fixture
def step(tmp_path, stage):
    return shutil.copytree(SAVES / stage, tmp_path / "run") / STEP


def optimizer_file(step, rank):
    return next(step.glob(f"*rank_{rank}_mp_rank_00_optim_states.pt"))


@STAGES
def test_matches_zero_to_fp32(stage, device, chunks):
    expected, rng = merged(stage), random.Random(stage)
    assert {"head.weight", "mix.weight", "gain", "table", "count"} < expected.keys()
    with gpuckpt.open(SAVES / stage) as ckpt:
        assert_all_same(ckpt.load(device=device), expected)
        ckpt.verify()
        assert (ckpt.format, ckpt.metadata["epoch"], ckpt.has_checksums) == ("zero", 3, True)
        for name, array in expected.items():
            region = random_region(rng, array.shape)
            assert_same(ckpt.read(name, region, device=device), np.asarray(array[region]))


@STAGES
def test_every_way_to_name_it(stage, tmp_path):
    run = SAVES / stage
    for given in (run / "latest", run / STEP, *(run / STEP).glob("*zero_pp*")):
        assert_all_same(gpuckpt.load(given), merged(stage))
    with http_server(run) as server:
        assert_all_same(gpuckpt.load(server.url), merged(stage))
    gpuckpt.convert(run, tmp_path / "m.safetensors")
    assert_all_same(gpuckpt.load(tmp_path / "m.safetensors"), merged(stage))


@STAGES
def test_a_lost_file_is_named_once(step, cli, stage):
    for path in sorted(step.iterdir()):
        path.rename(step.parent / "aside")
        status, out, _ = cli("verify", step.parent)
        assert status == 1
        assert out.count("\n") == 2
        assert out.count("the file is missing") == 1
        (step.parent / "aside").rename(path)


@STAGES
def test_a_flipped_weight(step, stage):
    path = optimizer_file(step, 0)
    flip(path, path.read_bytes().index(merged(stage)["embed.weight"][0].tobytes()))
    with pytest.raises(CheckpointError, match=f"{path.name}: .*checksum mismatch"):
        gpuckpt.load(step)


@pytest.mark.parametrize("stage", "2")
@pytest.mark.parametrize(
    ("stray", "kind", "cause"),
    [
        ("bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt", CheckpointError, "two saves mixed"),
        ("mp_rank_01_model_states.pt", UnsupportedError, "tensor slices or pipeline"),
        ("layer_01-model_states.pt", UnsupportedError, "tensor slices or pipeline"),
        ("layer_0_expert_0_mp_rank_00_model_states.pt", UnsupportedError, "experts"),
    ],
)
def test_part_of_a_model_does_not_pass_for_all_of_it(step, stray, kind, cause):
    (step / stray).touch()
    with pytest.raises(kind, match=cause):
        gpuckpt.open(step)


@pytest.mark.parametrize("stage", "2")
def test_a_rank_of_another_save(step):
    shutil.copy(optimizer_file(SAVES / "3" / STEP, 1), optimizer_file(step, 1))
    with pytest.raises(CheckpointError, match=r"rank_1.*two saves mixed"):
        gpuckpt.open(step)


@pytest.mark.parametrize("stage", "1")
def test_the_latest_file(step):
    for tag, cause in [("gone", f"the folder has '{STEP}'"), ("../run", "not the name of a file")]:
        (step.parent / "latest").write_text(tag)
        with pytest.raises(CheckpointError, match=cause):
            gpuckpt.open(step.parent)
    (step.parent / "plain").mkdir()
    torch.save({"module": {"w": torch.ones(1)}}, step.parent / "plain/mp_rank_00_model_states.pt")
    (step.parent / "latest").write_text("plain\n")
    assert list(gpuckpt.open(step.parent)) == ["module.w"]
