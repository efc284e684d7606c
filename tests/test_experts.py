"""Groups in `into` and `region`, and the hint about a prefix."""

import itertools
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


def numbered_and_hint(tmp_path, stored, wanted):
    gpuckpt.save(tmp_path / "m", {name: float(i) for i, name in enumerate(stored)})
    out = {name: np.zeros(()) for name in wanted}
    with pytest.raises(CheckpointError) as caught:
        gpuckpt.restore(out, tmp_path)
    assert len(caught.value.problems) == 1
    return out, str(caught.value)


@pytest.mark.parametrize("prefixes", [("ema.", "model."), ("model.", "model.ema.")])
def test_two_prefixes_are_a_choice(tmp_path, prefixes):
    stored = [prefix + name for prefix in prefixes for name in BODY]
    out, hint = numbered_and_hint(tmp_path, stored, BODY)
    for first, rules in zip(
        (0, 5), hint.partition("choose one, with ")[2].split(" or "), strict=True
    ):
        gpuckpt.restore(out, tmp_path, eval(rules))
        assert [array.item() for array in out.values()] == list(range(first, first + 5))


WRAPPED = {
    "none": BODY,
    "layers": ["wte.weight", *(f"{name[:4]}_orig_mod.{name[4:]}" for name in BODY[1:])],
    "list": [name.replace("h.", "h._checkpoint_wrapped_module.") for name in BODY],
    "twice": ["module." + re.sub(r"\d\.", r"\g<0>_orig_mod.", name) for name in BODY],
}


@pytest.mark.parametrize(("stored", "wanted"), list(itertools.permutations(WRAPPED, 2)))
def test_wrappers_further_in_are_one_line_whose_rules_work(tmp_path, stored, wanted):
    out, hint = numbered_and_hint(tmp_path, WRAPPED[stored], WRAPPED[wanted])
    gpuckpt.restore(out, tmp_path, eval(f"[{hint.partition('; add ')[2]}]"))
    assert [array.item() for array in out.values()] == list(range(5))


def test_no_rule_is_offered_that_would_take_other_layers_too(tmp_path):
    gpuckpt.save(tmp_path / "m", dict.fromkeys(BODY, 1.0))
    out = {name.replace("h.1.", "h.1._orig_mod."): np.zeros(()) for name in BODY}
    with pytest.raises(CheckpointError, match="4 problems"):
        gpuckpt.restore(out, tmp_path)


def test_without_strict_a_wrong_prefix_is_not_silent(tmp_path):
    gpuckpt.save(tmp_path / "m", {"model." + name: 1.0 for name in BODY})
    out = {name: np.zeros(()) for name in BODY}
    with pytest.warns(UserWarning, match=r"5 destinations are not restored.*prefix 'model.'"):
        assert gpuckpt.restore(out, tmp_path, strict=False).missing == BODY
    with pytest.warns(UserWarning, match=r"nothing is restored.*'model.h.0.bias'.*'other'"):
        gpuckpt.restore({"other": np.zeros(())}, tmp_path, strict=False)
    assert gpuckpt.restore(out, tmp_path, Rule(r"model\.(wte.*)", r"\1"), strict=False).restored
