"""Restores that must give the right model or an error."""

import random
from functools import partial

import numpy as np
import pytest
import torch

import gpuckpt
import gpuckpt.torch
from gpuckpt import CheckpointError, Rule
from gpuckpt.catalog.training_state import is_optimizer_state
from gpuckpt.mapping.misfits import misfit
from tests.support import assert_same, to_device
from tests.test_restoring import random_case


def test_parts_are_neither_lacking_nor_lost(tmp_path):
    gpuckpt.save(tmp_path / "m", dict.fromkeys(["0/q", "0/k", "1/q"], np.ones(4)))
    fuse = [Rule(r"(\d)/q", r"\1", into="[0:4]"), Rule(r"(\d)/k", r"\1", into="[4:8]")]
    split = [Rule("0/q", f"e{i}", region=i) for i in range(2)]
    convert = partial(gpuckpt.convert, tmp_path / "m", tmp_path / "out", dry_run=True)
    with pytest.raises(CheckpointError, match=r"'1' has no.*nothing fills \[4:8\]"):
        convert(fuse)
    with pytest.raises(CheckpointError, match=r"unused in part.*\[2:4\]"):
        convert(split)
    assert convert([*split, Rule("0/q", drop=True)]).dropped == ["0/q"]


def test_hints_name_layouts():
    text = misfit((3, 3, 64, 64), (64, 64, 3, 3))
    assert "PyTorch's [out, in, height, width] is permute=[3, 2, 0, 1]" in text
    assert "[2, 3, 0, 1]" not in text
    assert "reshape" not in misfit((1, 1, 8, 8), (8, 8))
    assert "resize" not in misfit((100, 16), (16, 120))


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("strategy", ["mod", "div"])
@pytest.mark.parametrize("in_loop", [False, True])
def test_tensorflows_lookups(tf, tmp_path, cli, resource, strategy, in_loop):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        cut = v1.fixed_size_partitioner(4)
        table = v1.get_variable("emb", (103, 2), partitioner=cut, use_resource=resource)

        def look(*_):
            return v1.nn.embedding_lookup(table, tf.range(103), strategy)

        rows = tf.map_fn(look, tf.zeros(1))[0] if in_loop else look()
        v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients([(tf.ones_like(p), p) for p in table])
        session.run(v1.global_variables_initializer())
        expected = session.run(rows)
        path = v1.train.Saver().save(session, str(tmp_path / "m"))
    out = {"emb": np.zeros((103, 2), "f4")}
    gpuckpt.restore(out, path, [Rule("emb", partition_strategy=strategy)])
    assert_same(out["emb"], expected)
    assert cli("ls", path, "--graph")[1].count(f"partition_strategy {strategy}") == 2
    gpuckpt.convert(path, tmp_path / "same", partitions=dict.fromkeys(gpuckpt.open(path), (4, 1)))
    assert cli("diff", path, tmp_path / "same")[0] == 0
    if strategy == "div":
        gpuckpt.restore(out, path)
        return
    with pytest.raises(CheckpointError, match="2 problems"):
        gpuckpt.convert(path, tmp_path / "recut", partitions={"emb": (2, 1)})
    with pytest.raises(CheckpointError, match="order of their ids"):
        gpuckpt.convert(path, tmp_path / "o.safetensors")
    gpuckpt.convert(path, tmp_path / "o.safetensors", [Rule("emb.*", partition_strategy="mod")])
    assert_same(gpuckpt.load(tmp_path / "o.safetensors")["emb"], expected)
    with pytest.raises(CheckpointError, match=r"'emb'.*partition_strategy='mod'"):
        gpuckpt.restore(out, path, strict=False)


@pytest.mark.parametrize("seed", range(40))
def test_mod_comes_before_the_other_steps(tmp_path, seed, device):
    rng = random.Random(seed)
    table, count = np.arange(1, 13 * 6 + 1, dtype="f4").reshape(13, 6), rng.randint(2, 5)
    stored = np.concatenate([table[part::count] for part in range(count)])
    gpuckpt.save(tmp_path / "m", {"w": stored}, partitions={"w": (count, rng.randint(1, 2))})
    options, shape, index, moved = random_case(rng, table)
    expected = np.zeros(shape, "f4")
    out = to_device(expected, device)
    gpuckpt.restore({"w": out}, tmp_path, [Rule("w", partition_strategy="mod", fill=0, **options)])
    expected[index] = moved
    assert_same(out, expected)


def test_keras_string_lookup(tf, tmp_path):
    old, new = list("abc"), list("cxab")
    before, after = (tf.keras.layers.StringLookup(vocabulary=each) for each in (old, new))
    table, out = np.arange(1.0, 5), np.zeros(5)
    gpuckpt.save(tmp_path / "m", {"w": table})
    vocab = {"old": old, "new": new, "new_offset": 1}
    with pytest.raises(CheckpointError, match="3 tokens for 4 rows; old_offset"):
        gpuckpt.restore({"w": out}, tmp_path, [Rule("w", vocab=vocab)])
    report = gpuckpt.restore({"w": out}, tmp_path, [Rule("w", vocab=vocab | {"old_offset": 1})])
    words = [*old, "unknown"]
    assert_same(out[after(words).numpy()], table[before(words).numpy()])
    assert report.tokens == {"w": (3, 4)}


def test_optimizer_state_is_known_and_not_lost(tf, tmp_path):
    for name in ["optimizer_0.state.w.exp_avg", "chained_0.optimizer.distributed.dp_group_idx_0.x"]:
        assert is_optimizer_state(name, ())
    layer = tf.train.Checkpoint(momentum=tf.Variable(1.0))
    path = tf.train.Checkpoint(bid_optimizer=layer).write(str(tmp_path / "tf"))
    with pytest.raises(CheckpointError, match=r"bid_optimizer/momentum.*unused"):
        gpuckpt.restore({}, path)
    gpuckpt.save(tmp_path / "m", {"w": 1.0, "optimizer.state.w.exp_avg": 1.0})
    gpuckpt.torch.restore({"w": torch.zeros(())}, tmp_path / "m")
    with pytest.raises(CheckpointError, match="no place for its state"):
        gpuckpt.torch.restore({"w": torch.zeros(()), "optimizer": {"state": {}}}, tmp_path / "m")


class Counting(torch.nn.Module):
    history = ()

    def get_extra_state(self):
        return torch.tensor(self.history)

    def set_extra_state(self, state):
        self.history = state.tolist()


def test_torch_state_that_is_no_plain_parameter(tmp_path):
    gpuckpt.save(tmp_path / "m", {"_extra_state": np.ones(2, "f4")})
    model = Counting()
    model.register_buffer("inv_freq", torch.ones(2), persistent=False)
    assert gpuckpt.torch.restore(model, tmp_path).unsaved == ["inv_freq"]
    assert model.history == [1, 1]
    with pytest.raises(CheckpointError, match=r"'inv_freq' is never saved.*constructor"):
        gpuckpt.torch.restore(model.to("meta"), tmp_path)
    fused = torch.nn.Linear(2, 3, False, "meta")
    fused.register_state_dict_post_hook(
        lambda _, state, *__: state.update(zip("qkv", state.pop("weight").split(1)))
    )
    with pytest.raises(TypeError, match="different views"):
        gpuckpt.torch.restore(fused, tmp_path)


def test_a_filter_that_overflows_the_regex_compiler(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": 1})
    with pytest.raises(ValueError, match="not a regular expression"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "out", exclude="w{99999999999}")


@pytest.mark.parametrize("writer", ["saved_model", "renaming saver", "earlier step"])
def test_graphs_of_other_writers(tf, tmp_path, writer):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        name = "other" if writer == "renaming saver" else "emb"
        table = v1.get_variable(name, (9, 2), partitioner=v1.fixed_size_partitioner(2))
        ids = v1.sparse_placeholder(tf.int64, (None, None))
        v1.nn.safe_embedding_lookup_sparse(table, ids, partition_strategy="mod")
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver({"emb": table})
        if writer == "saved_model":
            builder = v1.saved_model.Builder(str(tmp_path))
            builder.add_meta_graph_and_variables(session, ["serve"])
            builder.save()
        else:
            saver.save(session, str(tmp_path / "m"), 0)
        if writer == "earlier step":
            saver.save(session, str(tmp_path / "m"), 5, write_meta_graph=False)
    with pytest.raises(CheckpointError, match="order of their ids"):
        gpuckpt.restore({"emb": np.zeros((9, 2), "f4")}, tmp_path)


def test_dropping_a_keras_optimizer_by_name_keeps_no_weights(tmp_path):
    weight = "optimizer/_trainable_variables/0/.ATTRIBUTES/VARIABLE_VALUE"
    gpuckpt.save(tmp_path / "m", {weight: 1.0, "w": 1.0})
    for options in [{"exclude": "optimizer/.*"}, {"rules": Rule("optimizer/.*", drop=True)}]:
        with pytest.raises(CheckpointError, match="leaves out this weight"):
            gpuckpt.convert(tmp_path / "m", tmp_path / "out", **options)


def test_the_graph_of_a_tf_keras_optimizer(tf, tmp_path):
    """The attributes are those that tf_keras gives Adam, which lists no slots."""
    step, moment = tf.Variable(0), tf.Variable([0.0])
    optimizer = tf.train.Checkpoint(_variables=[step, moment], _iterations=step)
    path = tf.train.Checkpoint(w=tf.Variable([1.0]), opt=optimizer).write(str(tmp_path / "m"))
    kept = gpuckpt.convert(path, tmp_path / "w.safetensors", drop_optimizer=True, exclude="_C.*")
    assert list(kept.restored) == ["w/.ATTRIBUTES/VARIABLE_VALUE"]


def test_another_layer_is_not_offered_as_a_spelling(tmp_path):
    names = ["backward_lstm.weight_ih_l0", "forward_lstm.weight_ih_l0", "head.wieght"]
    gpuckpt.save(tmp_path / "m", {name: np.ones(2) for name in names})
    wanted = ["bidirectional.weight_ih_l0", "bidirectional.weight_ih_l0_reverse", "head.weight"]
    with pytest.raises(CheckpointError) as caught:
        gpuckpt.restore({name: np.zeros(2) for name in wanted}, tmp_path / "m")
    assert "did you mean 'head.weight'" in str(caught.value)
    assert "did you mean 'bidirectional" not in str(caught.value)
