"""What `convert` writes of a TF2 checkpoint is restored by TensorFlow and Keras themselves."""

import numpy as np
import pytest

import gpuckpt
from gpuckpt import Rule

GRAPH, VALUE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/VARIABLE_VALUE"
X = np.arange(6, dtype="f4").reshape(2, 3)


def graph_of(tf, path):
    """Parse with TensorFlow's own schema, and check that every key is stored."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    reader = tf.train.load_checkpoint(str(path))
    graph = TrackableObjectGraph.FromString(reader.get_tensor(GRAPH))
    assert all(reader.has_tensor(a.checkpoint_key) for n in graph.nodes for a in n.attributes)
    return graph


def keras_model(tf, compiled=True):
    layers = [tf.keras.Input((3,)), tf.keras.layers.Dense(4), tf.keras.layers.Dense(1)]
    model = tf.keras.Sequential(layers)
    if compiled:
        model.compile("adam", "mse", run_eagerly=True)
        model.train_on_batch(X, X[:, :1])
    return model


def objects(tf, **values):
    return tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in values.items()})


@pytest.mark.parametrize("compiled", [True, False])
def test_keras_restores_without_the_optimizer(tf, tmp_path, cli, compiled):
    model, fresh = keras_model(tf), keras_model(tf, compiled)
    source = tf.train.Checkpoint(model=model).write(str(tmp_path / "in"))
    assert gpuckpt.convert(source, tmp_path / "out", drop_optimizer=True).dropped
    tf.train.Checkpoint(model=fresh).read(str(tmp_path / "out")).expect_partial()
    assert np.array_equal(fresh(X), model(X))
    old, new = graph_of(tf, source), graph_of(tf, tmp_path / "out")
    unlisted = [[node.has_checkpoint_values.value for node in g.nodes] for g in (old, new)]
    assert any(unlisted[0])
    assert unlisted[0] == unlisted[1]
    assert cli("diff", source, tmp_path / "out", "--drop-optimizer")[0] == 0


@pytest.mark.parametrize("root", ["model", "net"])
@pytest.mark.parametrize(
    "rule", [Rule("model/(.*)", r"net/\1"), Rule("(?:model/)?(.*)", r"net/\1")]
)
def test_keras_restores_renamed_tensors_by_either_path(tf, tmp_path, root, rule):
    model, fresh = keras_model(tf, False), keras_model(tf, False)
    source = tf.train.Checkpoint(model=model).write(str(tmp_path / "in"))
    gpuckpt.convert(source, tmp_path / "out", rule)
    graph_of(tf, tmp_path / "out")
    tf.train.Checkpoint(**{root: fresh}).read(str(tmp_path / "out")).assert_consumed()
    assert np.array_equal(fresh(X), model(X))


@pytest.mark.parametrize(
    "options",
    [{"exclude": "b/.*"}, {"include": "a/.*"}, {"rules": Rule("b/.*", drop=True)}],
    ids=["exclude", "include", "drop"],
)
def test_what_is_left_out_does_not_pass_for_restored(tf, tmp_path, options):
    source = objects(tf, a=1.0, b=2.0).write(str(tmp_path / "in"))
    gpuckpt.convert(source, tmp_path / "out", **options)
    graph_of(tf, tmp_path / "out")
    fresh = objects(tf, a=0.0, b=0.0)
    status = fresh.read(str(tmp_path / "out")).expect_partial()
    assert (fresh.a.numpy(), fresh.b.numpy()) == (1, 0)
    with pytest.raises(AssertionError, match="not bound"):
        status.assert_existing_objects_matched()


def test_a_name_that_stays_gets_the_values_that_rules_send_to_it(tf, tmp_path):
    source = objects(tf, w=1.0, ema=2.0).write(str(tmp_path / "in"))
    gpuckpt.convert(source, tmp_path / "out", Rule("ema/(.*)", r"w/\1"), exclude="w/.*")
    fresh = objects(tf, w=0.0)
    fresh.read(str(tmp_path / "out")).assert_consumed()
    assert fresh.w.numpy() == 2


def test_fused_and_permuted_tensors_go_only_to_their_new_names(tf, tmp_path):
    square = X[:, :2]
    source = objects(tf, q=[1.0], k=[2.0], w=square).write(str(tmp_path / "in"))
    rules = [Rule(f"{n}/(.*)", r"qk/\1", into=f"part {i} of 2") for i, n in enumerate("qk")]
    gpuckpt.convert(source, tmp_path / "out", [*rules, Rule("w/(.*)", r"t/\1", permute=(1, 0))])
    fresh = objects(tf, w=0 * square, t=0 * square, qk=[0.0, 0.0])
    fresh.read(str(tmp_path / "out")).expect_partial()
    assert fresh.qk.numpy().tolist() == [1, 2]
    assert np.array_equal(fresh.t, square.T)
    assert not fresh.w.numpy().any()


def test_names_that_a_graph_cannot_hold(tf, tmp_path):
    source = objects(tf, a=1.0, b=2.0).save(str(tmp_path / "in"))
    with pytest.raises(gpuckpt.CheckpointError, match=f"'plain': .* --exclude {GRAPH}"):
        gpuckpt.convert(source, tmp_path / "out", Rule("a/.*", "plain"))
    assert (
        "plain"
        in gpuckpt.convert(source, tmp_path / "x", Rule("a/.*", "plain"), exclude=GRAPH).restored
    )
    report = gpuckpt.convert(source, tmp_path / "out", Rule("([ab])/.*", r"\1"))
    assert list(report.skipped) == [GRAPH]
    fresh = tf.train.Checkpoint(x=tf.Variable(0.0, name="b"))
    fresh.read(str(tmp_path / "out")).expect_partial()  # by name, as there is no graph
    assert fresh.x.numpy() == 2


def test_slots_and_tables_follow_a_renaming(tf, tmp_path):
    def build(value):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        return tf.Variable(value), tf.compat.v1.train.MomentumOptimizer(0.1, 0.9), table

    w, optimizer, table = build(1.0)
    optimizer.apply_gradients([(tf.constant(3.0), w)])
    table.insert(np.int64([5]), np.int64([7]))
    source = tf.train.Checkpoint(w=w, opt=optimizer, table=table).write(str(tmp_path / "in"))
    rules = [Rule("w/(.*)", r"v/\1"), Rule("table/(.*)", r"ids/\1")]
    gpuckpt.convert(source, tmp_path / "out", rules)
    v, optimizer, table = build(0.0)
    tf.train.Checkpoint(v=v, opt=optimizer, ids=table).read(str(tmp_path / "out")).expect_partial()
    assert optimizer.get_slot(v, "momentum").numpy() == 3
    assert table.lookup(np.int64(5)).numpy() == 7
    gpuckpt.convert(source, tmp_path / "bare", drop_optimizer=True, exclude="table/.*")
    assert not any(node.slot_variables for node in graph_of(tf, tmp_path / "bare").nodes)


def test_diff_finds_a_renamed_copy_equal(tf, tmp_path, cli):
    source = objects(tf, a=1.0).write(str(tmp_path / "in"))
    (tmp_path / "r.toml").write_text("[[rule]]\nsource = '(.*)'\ntarget = 'net/\\1'")
    for command in ("convert", "diff"):
        assert cli(command, source, tmp_path / "out", "--rules", tmp_path / "r.toml")[0] == 0


def test_the_graph_needs_no_flag_to_stay_out_of_safetensors(tf, tmp_path):
    source = objects(tf, a=1.0).write(str(tmp_path / "in"))
    report = gpuckpt.convert(source, tmp_path / "a.safetensors")
    assert (list(report.restored), list(report.skipped)) == (["a" + VALUE], [GRAPH])
    report = gpuckpt.convert(source, tmp_path / "b.safetensors", Rule("(.*)", r"x/\1"))
    assert (list(report.restored), list(report.skipped)) == (["x/a" + VALUE], [GRAPH])
    assert list(gpuckpt.convert(source, tmp_path / "c", exclude=GRAPH).restored) == ["a" + VALUE]
    with pytest.raises(gpuckpt.CheckpointError, match="none of its tensors is left"):
        gpuckpt.convert(source, tmp_path / "d", exclude="a/.*")
