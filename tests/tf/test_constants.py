"""Weights that are constants, in SavedModels and functions that TensorFlow writes."""

import json
import shutil

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from tests.support import assert_all_same, assert_same, values

CAPTURED, INNER, BIAS = (values("float32", shape) for shape in [(20, 30), (30, 40), (40,)])


def function_of(tf, bias):
    captured = tf.constant(CAPTURED)

    @tf.function
    def head(x):
        return x @ tf.constant(INNER, name="inner")

    return tf.function(lambda x: head(x @ captured) + bias, [tf.TensorSpec([1, 20])])


@pytest.fixture(scope="module")
def models(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, bias in [("frozen", tf.constant(BIAS)), ("mixed", tf.Variable(BIAS))]:
        module = tf.Module()
        module.bias, module.call = bias, function_of(tf, bias)
        tf.saved_model.save(module, str(folder / name))
    v1 = tf.compat.v1
    for name in ("v1-frozen", "v1-mixed"):
        with tf.Graph().as_default(), v1.Session() as session:
            tf.constant(CAPTURED, name="w")
            if name == "v1-mixed":
                session.run(v1.Variable(INNER, name="v").initializer)
            builder = v1.saved_model.Builder(str(folder / name))
            builder.add_meta_graph_and_variables(session, ["serve"])
            if name == "v1-frozen":
                builder.add_meta_graph(["train"])
            builder.save()
    return folder


def holds(tensors, array):
    return any(found.tobytes() == array.tobytes() for found in tensors.values())


@pytest.mark.parametrize("given", ["", "saved_model.pb"])
def test_a_saved_model_without_variables_is_its_constants(models, given, device):
    found = gpuckpt.load(models / "v1-frozen" / given, device=device)
    assert_all_same(found, {"w": CAPTURED, "1:w": CAPTURED})
    found = gpuckpt.load(models / "frozen" / given)
    assert [holds(found, array) for array in (CAPTURED, INNER, BIAS)] == [True] * 3
    assert len(found) == 3


def test_it_converts_even_without_its_empty_bundle(models, tmp_path, cli):
    folder = shutil.copytree(models / "frozen", tmp_path / "m")
    shutil.rmtree(folder / "variables")
    assert cli("convert", folder, tmp_path / "m.safetensors")[0] == 0
    assert_all_same(gpuckpt.load(tmp_path / "m.safetensors"), gpuckpt.load(models / "frozen"))


@pytest.mark.parametrize("name", ["mixed", "v1-mixed"])
def test_lost_variables_do_not_pass_for_none(models, tmp_path, name):
    folder = shutil.copytree(models / name, tmp_path / "m")
    shutil.rmtree(folder / "variables")
    with pytest.raises(CheckpointError, match=r"variables\.index: the file is missing"):
        gpuckpt.open(folder)


def test_a_truncated_saved_model(models, tmp_path):
    path = shutil.copytree(models / "v1-frozen", tmp_path / "m") / "saved_model.pb"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"saved_model\.pb: the file is truncated"):
        gpuckpt.open(path)


def test_constants_in_the_functions_of_a_graph(tf, tmp_path, device):
    @tf.function
    def head(x):
        return x @ tf.constant(INNER, name="inner")

    outer = tf.function(lambda x: head(x @ CAPTURED), [tf.TensorSpec([1, 20])])
    graph = outer.get_concrete_function().graph.as_graph_def()
    (tmp_path / "g.pb").write_bytes(graph.SerializeToString())
    (function,) = graph.library.function
    expected = {"matmul/b": CAPTURED, f"{function.signature.name}/inner": INNER}
    assert_all_same(gpuckpt.load(tmp_path / "g.pb", device=device), expected)


def test_constants_beside_variables(models, tmp_path, cli):
    folder = models / "mixed"
    names = json.loads(cli("ls", folder, "--json")[1])["constants"]
    assert all(f"constant {name}\n" in cli("ls", folder)[1] for name in names)
    assert not set(names) & set(gpuckpt.open(folder))
    with gpuckpt.open(folder, constants=True) as ckpt:
        assert sorted(ckpt.read(name).tobytes() for name in names) == sorted(
            [CAPTURED.tobytes(), INNER.tobytes()]
        )
        assert_same(ckpt.read("bias/.ATTRIBUTES/VARIABLE_VALUE"), BIAS)
    report = gpuckpt.convert(folder, tmp_path / "variables.safetensors")
    assert all("--constants" in report.skipped[name] for name in names)
    status, out, _ = cli("convert", folder, tmp_path / "all.safetensors", "--constants")
    assert (status, "--constants" in out) == (0, False)
    found = gpuckpt.load(tmp_path / "all.safetensors")
    assert [holds(found, array) for array in (CAPTURED, INNER, BIAS)] == [True] * 3


def test_first_values_of_variables_are_not_called_weights(models, cli):
    assert json.loads(cli("ls", models / "v1-mixed", "--json")[1])["constants"] == ["w"]


def test_only_a_saved_model_has_constants_to_add(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": np.ones(2)})
    with pytest.raises(CheckpointError, match="not a SavedModel"):
        gpuckpt.open(tmp_path / "m", constants=True)
