"""Frozen graphs, meta graphs and object graphs that TensorFlow writes."""

import json

import numpy as np
import pytest

import gpuckpt
from gpuckpt.cli import main
from gpuckpt.formats.tensorflow import object_graph
from gpuckpt.pb.checkpoint_pb2 import TrackableObjectGraph
from gpuckpt.storage.files import File
from tests import oracle
from tests.support import V1_TYPES, assert_all_same, values

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def listing(capsys, *arguments):
    assert main(["ls", *map(str, arguments)]) == 0
    out = capsys.readouterr().out
    if "--json" in arguments:
        return {tensor["name"]: tensor for tensor in json.loads(out)["tensors"]}
    return out


@pytest.fixture
def frozen(tf, tmp_path):
    expected = {
        kind: values(kind, (5, 3)) for kind in V1_TYPES if kind != "complex64" and kind[0] != "q"
    }
    expected |= {"large": values("float32", (300, 1000)), "scalar": np.array(3, "i4")}
    with tf.Graph().as_default() as graph:
        for name, array in expected.items():
            tf.constant(array, name=name)
        tf.constant(0.25, shape=[40, 50], name="filled")
        tf.identity(tf.compat.v1.placeholder("float32"))
    (tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return tmp_path / "frozen.pb", expected | {"filled": np.full((40, 50), 0.25, "f4")}


def test_a_frozen_graph_opens_like_a_checkpoint(frozen, device, capsys):
    path, expected = frozen
    assert_all_same(gpuckpt.load(path.parent, device=device), expected)
    assert gpuckpt.open(path).read("filled", np.s_[7, :2]).tolist() == [0.25, 0.25]
    assert main(["verify", str(path)]) == 0
    assert "structure only" in capsys.readouterr().out


def test_listing_a_graph_skips_its_weights(frozen, monkeypatch):
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *a: sizes.append(a[3]) or read_into(*a))
    assert gpuckpt.open(frozen[0])["large"].nbytes == 1_200_000
    assert sum(sizes) < 100_000


def test_a_cut_graph_is_called_truncated(frozen):
    frozen[0].write_bytes(frozen[0].read_bytes()[:500_000])
    with pytest.raises(gpuckpt.CheckpointError, match=r"frozen\.pb: .*truncated.*found 500,000"):
        gpuckpt.open(frozen[0])


def test_a_graph_counts_only_when_the_folder_has_no_checkpoint(tf, frozen):
    oracle.write(tf, frozen[0].parent / "m", "tf", {"w": ("int8", values("int8", ()), None)})
    assert list(gpuckpt.open(frozen[0].parent)) == ["w"]


@pytest.mark.parametrize("version", [1, 2])
def test_ls_graph_of_a_meta_file(tf, tmp_path, capsys, version):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        with tf.device("/cpu:0"):
            emb = v1.get_variable("emb", (8, 2), partitioner=v1.fixed_size_partitioner(4))
        v1.get_variable("frozen", (3,), trainable=False, use_resource=False)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(emb))
        session.run(v1.global_variables_initializer())
        v1.train.Saver(write_version=version, sharded=True).save(session, str(tmp_path / "m"))
    tensors = listing(capsys, tmp_path, "--graph", "--json")
    emb, frozen = tensors["emb"]["graph"], tensors["frozen"]["graph"]
    assert (emb["trainable"], emb["devices"], emb["partitions"]) == (True, ["/device:CPU:0"], 4)
    assert (frozen["trainable"], frozen["attributes"]["shape"]) == (False, "[3]")
    assert [name for name in tensors if tensors[name]["is_optimizer_slot"]] == [
        "emb/Adam",
        "emb/Adam_1",
    ]
    assert "trainable; on /device:CPU:0; 4 partitions;" in listing(capsys, tmp_path, "--graph")


@pytest.fixture
def model(tf):
    root = tf.train.Checkpoint(
        encoder=tf.Module(), bias=tf.Variable([0.0], trainable=False, name="b")
    )
    root.encoder.emb = tf.Variable(np.ones((4, 2), "f4"), name="embedding")
    root.decoder = root.encoder
    root.head = {"a/b.c": root.encoder.emb}
    return root


def test_object_graph(tf, model, tmp_path, capsys):
    model.optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
    model.optimizer.apply_gradients([(tf.ones((4, 2)), model.encoder.emb)])
    model.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    model.same_table = model.table
    ckpt = gpuckpt.open(model.write(str(tmp_path / "m")))
    emb = ckpt["encoder/emb" + VALUE]
    assert (emb.variable_name, emb.is_optimizer_slot) == ("embedding", False)
    assert sorted(emb.aliases) == ["decoder/emb", "head/a.Sb..c"]
    assert ckpt["encoder/emb/.OPTIMIZER_SLOT/optimizer/momentum" + VALUE].is_optimizer_slot
    assert ckpt["table/.ATTRIBUTES/table-keys"].aliases == ("same_table",)
    assert "variable embedding; also at decoder/emb and 1 more" in listing(capsys, tmp_path)
    tree = [line.split()[:5] for line in listing(capsys, tmp_path, "--tree").splitlines()]
    assert ["encoder/emb", "float32", "[4,", "2]", "32"] in tree
    assert [".OPTIMIZER_SLOT/optimizer/momentum", "float32", "[4,", "2]", "32"] in tree
    (tmp_path / "m.data-00000-of-00001").unlink()
    assert gpuckpt.open(tmp_path)["encoder/emb" + VALUE].shape == (4, 2)


def test_ls_tree_adds_sizes_up(tmp_path, capsys):
    gpuckpt.save(tmp_path / "m", {f"net/{name}": np.zeros(50) for name in ("a/w", "a/b", "c")})
    lines = listing(capsys, tmp_path, "--tree").splitlines()[1:-1]
    assert [line[:7].rstrip() for line in lines] == ["net/", "  a/", "    b", "    w", "  c"]
    assert [line.split()[1:] for line in lines[:2]] == [["1.2", "kB"], ["800", "B"]]


def test_ls_graph_of_a_saved_model(tf, model, tmp_path, capsys):
    tf.saved_model.save(model, str(tmp_path))
    tensors = listing(capsys, tmp_path / "saved_model.pb", "--graph", "--json")
    assert tensors["bias" + VALUE]["graph"]["trainable"] is False
    emb = tensors["encoder/emb" + VALUE]["graph"]
    assert (emb["trainable"], emb["attributes"]["shape"]) == (True, "[4,2]")


def test_ls_graph_over_the_corpus(corpus_case, capsys):
    expected = json.loads((corpus_case / "expected.json").read_text())
    status = main(["ls", "--graph", "--json", f"{corpus_case}/{expected['open']}"])
    out = capsys.readouterr().out
    if {"with_meta", "with_saved_model_pb"} & set(expected["traits"]):
        assert any(tensor["graph"] for tensor in json.loads(out)["tensors"])
    elif "tensors" in expected:
        assert (status, out) == (2, "")


def test_paths_in_a_hostile_object_graph_stay_few():
    def links(*targets):
        return [
            {"node_id": target, "local_name": name}
            for target, name in zip(targets, (b"a", b"b", b"c"))
        ]

    nodes = [{"children": links(i + 1, i + 1, 0)} for i in range(60)]
    nodes.append({"attributes": [{"checkpoint_key": b"w"}]})
    graph = TrackableObjectGraph(nodes=nodes).SerializeToString()
    assert len(object_graph.variables(graph, ["w"])["w"].aliases) == object_graph.MAX_PATHS
    with pytest.raises(gpuckpt.CheckpointError, match="a node that it does not have"):
        object_graph.variables(TrackableObjectGraph(nodes=nodes[:5]).SerializeToString(), [])


@pytest.mark.parametrize("key", ["optimizer", "opt"])
def test_keras_3_optimizers(tf, tmp_path, key):
    model = tf.keras.Sequential(
        [tf.keras.Input((4,)), tf.keras.layers.Dense(3, name="d")], name="s"
    )
    model.compile(tf.keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_variables)
    path = tf.train.Checkpoint(model=model, **{key: model.optimizer}).write(str(tmp_path / "m"))
    with gpuckpt.open(path) as ckpt:
        slots = [info.variable_name for info in ckpt.values() if info.is_optimizer_slot]
        assert (
            sorted(name.rpartition("_")[2] for name in slots) == ["momentum"] * 2 + ["velocity"] * 2
        )
        kept = gpuckpt.convert(path, tmp_path / "w.safetensors", drop_optimizer=True).restored
        assert sorted(ckpt[name].variable_name for name in kept) == ["s/d/bias", "s/d/kernel"]
        with pytest.raises(KeyError, match=f"stored as '{key}/_trainable_variables/0/"):
            ckpt.read("s/d/kernel")
