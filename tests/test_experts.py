"""Groups in `into` and `region`, and the hint about a prefix."""

import re

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule
from tests.support import assert_all_same, to_device, values

STACK = r"""
[[rule]]
source = '(.*)\.experts\.(\d+)\.down\.weight'
target = '\1.experts.down'
into = '[\2]'
"""
UNSTACK = Rule(r"(.*)\.experts\.down", r"\1.experts.\2.down.weight", region=r"[\2]")


def test_one_rule_stacks_experts_and_one_unstacks_them(tmp_path, device):
    stacks = {f"{layer}.experts.down": values("int32", (12, 3, 5), layer) for layer in range(3)}
    single = {
        f"{layer}.experts.{n}.down.weight": stack[n]
        for layer, stack in enumerate(stacks.values())
        for n in range(12)
    }
    gpuckpt.save(tmp_path / "single", single)
    (rules := tmp_path / "rules.toml").write_text(STACK)
    out = {name: to_device(np.zeros_like(stack), device) for name, stack in stacks.items()}
    gpuckpt.restore(out, tmp_path / "single", rules)
    assert_all_same(out, stacks)
    gpuckpt.convert(tmp_path / "single", tmp_path / "stacked", rules)
    assert_all_same(gpuckpt.load(tmp_path / "stacked"), stacks)
    gpuckpt.convert(tmp_path / "stacked", tmp_path / "again", [UNSTACK])
    assert_all_same(gpuckpt.load(tmp_path / "again"), single)
    with pytest.raises(CheckpointError, match=r"'1.experts.down' .*nothing fills \[11:12"):
        gpuckpt.convert(tmp_path / "single", tmp_path / "x", rules, exclude=r"1\.experts\.11\..*")


def test_a_spare_group_on_a_later_axis(tmp_path):
    array = values("int8", (2, 3, 4))
    gpuckpt.save(tmp_path / "m", {"w": array})
    gpuckpt.convert(tmp_path / "m", tmp_path / "out", [Rule("w", r"w\1", region=r"[..., \1, :]")])
    assert_all_same(gpuckpt.load(tmp_path / "out"), {f"w{i}": array[:, i] for i in range(3)})


def test_groups_that_make_no_region(tmp_path):
    gpuckpt.save(tmp_path / "m", {"e.shared": 1.0, "e.0": 1.0})
    with pytest.raises(CheckpointError, match=r"'e.shared'.*'\[shared\]' is not a region"):
        gpuckpt.restore({"w": np.zeros(2)}, tmp_path, [Rule(r"e\.(.*)", "w", into=r"[\1]")])
    with pytest.raises(ValueError, match="invalid group reference"):
        Rule(r"e\.(.*)", "w", into=r"[\2]")


BODY = ["wte.weight", "h.0.bias", "h.0.weight", "h.1.bias", "h.1.weight"]


@pytest.mark.parametrize(
    ("stored", "wanted"), [("_orig_mod.", ""), ("", "transformer."), ("a.b/", "")]
)
@pytest.mark.parametrize("head", [[], ["lm_head.weight"]])
def test_a_prefix_is_one_line_whose_rule_works(tmp_path, stored, wanted, head):
    names = [stored + name for name in BODY] + head
    gpuckpt.save(tmp_path / "m", {name: float(i) for i, name in enumerate(names)})
    out = {name: np.zeros(()) for name in [wanted + name for name in BODY] + head}
    with pytest.raises(CheckpointError, match=r"5 names in the checkpoint .* the prefix") as caught:
        gpuckpt.restore(out, tmp_path)
    assert len(caught.value.problems) == 1
    gpuckpt.restore(out, tmp_path, [eval(re.search(r"Rule\(.*", str(caught.value))[0])])
    assert [array.item() for array in out.values()] == list(range(len(names)))


def test_no_prefix_is_offered_where_two_would_do(tmp_path):
    gpuckpt.save(
        tmp_path / "m", {prefix + name: 1.0 for prefix in ("ema.", "model.") for name in BODY}
    )
    with pytest.raises(CheckpointError, match="15 problems"):
        gpuckpt.restore({name: np.zeros(()) for name in BODY}, tmp_path)
