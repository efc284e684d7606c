"""Fresh saves of real DeepSpeed, against its `zero_to_fp32`."""

import pytest

import gpuckpt
from tests.heavy import zero_saves
from tests.heavy.zero_saves import Run
from tests.support import assert_all_same
from tests.torch_saves import flattened

RUNS = {
    f"{stage}-{dtype}": Run(stage, dtype, frozen=dtype == "float32")
    for stage in (1, 2, 3)
    for dtype in ("float32", "bfloat16")
}
RUNS["3-subgroups"] = Run(3, "bfloat16", sub_group_size=10)


@pytest.fixture(scope="module", params=[1, 2, 4])
def saves(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    zero_saves.save(folder, request.param, RUNS)
    return folder


@pytest.mark.parametrize("run", RUNS)
def test_matches_zero_to_fp32(saves, run):
    expected = flattened(zero_saves.merged(saves / run))
    with gpuckpt.open(saves / run) as ckpt:
        assert_all_same(ckpt.load(device="cpu"), expected)
        ckpt.verify()
