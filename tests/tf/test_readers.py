"""The drop-in functions and TensorSliceReader."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt import tf as ours
from gpuckpt.tf import TensorSlice, TensorSliceReader
from tests.fixtures import contents
from tests.support import FIXTURES, ROOT, assert_all_same, assert_same, flip, values


def test_drop_in_answers_as_tensorflow_does(tf, corpus_case):
    expected = json.loads((corpus_case / "expected.json").read_text())
    path = os.path.join(corpus_case, expected["open"])
    if "error" in expected:
        with pytest.raises(CheckpointError):
            ours.load_variable(path, ours.list_variables(path)[0][0])
        return
    reader, theirs = ours.load_checkpoint(path), tf.compat.v1.train.NewCheckpointReader(path)
    shapes, types = theirs.get_variable_to_shape_map(), theirs.get_variable_to_dtype_map()
    assert reader.get_variable_to_shape_map() == shapes
    assert ours.list_variables(path) == sorted(shapes.items())
    assert sorted(reader.debug_string().splitlines()) == sorted(theirs.debug_string().splitlines())
    for name, dtype in reader.get_variable_to_dtype_map().items():
        assert (dtype, dtype.name, repr(dtype)) == (
            types[name],
            types[name].name,
            repr(types[name]),
        )
        assert reader.has_tensor(name.encode())
        if dtype.name != "variant":
            found, wanted = reader.get_tensor(name), theirs.get_tensor(name)
            assert type(found) is type(wanted)
            assert_same(np.asarray(found), np.asarray(wanted))
            assert np.dtype(dtype.as_numpy_dtype) == np.dtype(types[name].as_numpy_dtype)
    if latest := tf.train.latest_checkpoint(os.path.dirname(path)):
        assert ours.latest_checkpoint(os.path.dirname(path)) == os.path.normpath(latest)


def test_dtypes_describe_themselves_as_tensorflows_do(tf):
    flags = ["is_bool", "is_complex", "is_floating", "is_integer", "is_quantized", "is_unsigned"]
    for dtype in set(ours.load_checkpoint(FIXTURES / "tf").get_variable_to_dtype_map().values()):
        theirs = tf.as_dtype(dtype.as_datatype_enum)
        assert [getattr(dtype, flag) for flag in flags] == [getattr(theirs, flag) for flag in flags]
        assert (dtype.size, str(dtype), dtype.base_dtype) == (theirs.size, str(theirs), dtype.name)
        assert (dtype == np.float32) == (dtype.name == "float32")


def test_load_variable_and_misses(device):
    path = ROOT / "examples" / "partitioned"
    assert repr(ours.load_variable(path, "global_step:0")) == "np.int64(500)"
    assert_same(ours.load_variable(path, "dense/bias", device), np.full(6, 0.5, "f4"))
    reader = ours.load_checkpoint(path)
    assert b"emb (DT_FLOAT) [100,16], 4 slices\n" in reader.debug_string()
    assert not reader.has_tensor("")
    with pytest.raises(KeyError, match="did you mean 'emb'"):
        reader.get_tensor("emb:0")


def convert(train, folder):
    """A converter script of the usual kind."""
    state = train.get_checkpoint_state(folder)
    assert train.checkpoint_exists(state.model_checkpoint_path)
    reader = train.NewCheckpointReader(state.model_checkpoint_path)
    types, weights = reader.get_variable_to_dtype_map(), {}
    for name in sorted(reader.get_variable_to_shape_map()):
        if types[name].is_floating and "Adam" not in name:
            array = reader.get_tensor(name)
            weights[name.replace("/", ".")] = array.T if name.endswith("kernel") else array
    return weights


def test_a_converter_script_runs_both_ways(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        for layer in range(40):
            v1.get_variable(f"layer_{layer}/kernel", (3, 1 + layer % 4))
            v1.get_variable(f"layer_{layer}/kernel/Adam", (3, 1 + layer % 4))
            v1.get_variable(
                f"layer_{layer}/table", (6, 2), partitioner=v1.fixed_size_partitioner(3)
            )
        step = v1.train.get_or_create_global_step()
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "m"), step, write_meta_graph=False)
    expected = convert(v1.train, str(tmp_path))
    assert len(expected) == 80
    assert_all_same(convert(ours, str(tmp_path)), expected)


@pytest.mark.parametrize("format", ["tf", "tf-v1"])
def test_a_loop_in_order_is_read_ahead(tmp_path, format, monkeypatch):
    kinds = ["float32", "int64", "float32", "string", "float16"]
    arrays = {f"t{n:03}": values(kinds[n % 5], (2, n % 7), n) for n in range(500)}
    arrays["t250"] = values("float32", (100_000,))
    gpuckpt.save(tmp_path / "m", arrays, format, partitions={"t101": (2, 1)})
    reader, singles, read = ours.load_checkpoint(tmp_path / "m"), [], gpuckpt.Checkpoint.read
    monkeypatch.setattr(
        gpuckpt.Checkpoint, "read", lambda *a, **k: singles.append(a[1]) or read(*a, **k)
    )
    for name, array in arrays.items():
        first = reader.get_tensor(name)
        assert_same(first, array)
        if name == "t400":
            first[...] = 0
            assert_same(reader.get_tensor(name), array)
    assert "t250" in singles
    assert len(singles) < 250


def test_reading_ahead_blames_only_the_damaged_tensor(tmp_path):
    gpuckpt.save(tmp_path / "m", {f"t{n:03}": np.full(5, n, "f4") for n in range(200)})
    flip(tmp_path / "m.data-00000-of-00001", 20 * 150)
    reader = ours.load_checkpoint(tmp_path / "m")
    for number in range(200):
        if number == 150:
            with pytest.raises(CheckpointError, match="tensor 't150': checksum mismatch"):
                reader.get_tensor("t150")
        else:
            assert reader.get_tensor(f"t{number:03}").tolist() == [number] * 5


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_values_equal_their_copies(clone):
    node = ours.NodeDef(name="n", attr={"x": {"i": 3}})
    types = ours.load_checkpoint(FIXTURES / "tf").get_variable_to_dtype_map()
    others = [ours.AttrSlice(node), ours.AttrSlice(node.attr), ours.TensorShape((2, -1))]
    others += [TensorSliceReader(PATTERN).tensors(), gpuckpt.open(FIXTURES / "tf")["columns"]]
    for value in [*types.values(), *others]:
        twin = clone(value)
        assert twin == twin == value == twin
    assert {clone(dtype) for dtype in types.values()} == set(types.values())
    assert clone(others[0]).summarize_node() == others[0].summarize_node()
    part = TensorSlice("0,3:-")
    clone(part).set_start(0, 1)
    assert clone(part) == TensorSlice("0,3:-")


@pytest.mark.parametrize(
    "order", ["gpuckpt.tf, tensorflow, tensorboard", "tensorboard, tensorflow, gpuckpt.tf"]
)
def test_imports_beside_tensorflow_and_tensorboard(tf, order):
    code = (
        f"import {order.replace('tensorboard', 'tensorboard.compat.proto.graph_pb2')}\n"
        "print(gpuckpt.tf.make_ndarray(tensorflow.make_tensor_proto([1, 2])))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[1 2]\n"


PATTERN = str(FIXTURES / "tf-v1" / "model-?????-of-00002")


@pytest.mark.parametrize("open_function", [None, TensorSliceReader.open_table])
@pytest.mark.parametrize("preferred", [-1, 0, 1, 2])
def test_slice_reader_assembles(preferred, open_function, device):
    reader = TensorSliceReader(PATTERN, open_function, preferred)
    assert (reader.filepattern(), reader.num_files(), reader.status()) == (PATTERN, 2, None)
    for name, (kind, array, _) in contents("tf-v1").items():
        assert reader.has_tensor(name) == (array.shape, kind)
        assert_same(reader.get_tensor(name, device=device), array)
    columns = contents("tf-v1")["columns"][1]
    assert_same(reader.copy_slice_data("columns", TensorSlice("1,2:10,30")), columns[1:3, 10:40])
    assert reader.has_tensor("absent") is None


@pytest.fixture
def halves(tmp_path):
    arrays = {"x": values("float32", (4, 2)), "s": np.float32(1), "t": np.float32(2)}
    gpuckpt.save(tmp_path / "m", arrays, "tf-v1", partitions={"x": (2, 1)}, shards=2)
    return str(tmp_path / "m-?????-of-00002"), arrays["x"]


def test_slice_reader_loads_other_shards_only_when_needed(halves):
    opened = []

    class Recorded(TensorSliceReader.Table):
        def __init__(self, path):
            opened.append(path[-14:-9])
            self.table = TensorSliceReader.open_table(path)

        def get(self, key):
            return self.table.get(key)

    reader = TensorSliceReader(halves[0], Recorded, preferred_shard=1)
    assert reader.debug_string() == "t (DT_FLOAT) []\nx (DT_FLOAT) [4,2]\n"
    assert_same(reader.copy_slice_data("x", "2,2:-"), halves[1][2:])
    assert opened == ["00001"]
    assert_same(reader.get_tensor("x"), halves[1])
    assert opened == ["00001", "00000"]
    assert reader.get_variable_to_shape_map() == {"s": [], "t": [], "x": [4, 2]}
    assert reader.get_variable_to_data_type_map() == dict.fromkeys("stx", "float32")
    assert "x (DT_FLOAT) [4,2], 2 slices\n" in reader.debug_string()
    shape, dtype, slices = reader.tensors()["x"]
    assert (shape, dtype, list(slices)) == ((4, 2), "float32", ["0,2:-", "2,2:-"])
    assert slices["2,2:-"] == (TensorSlice("2,2:-"), halves[0].replace("?????", "00001"), 4)


def test_slice_reader_errors(halves, tmp_path):
    shutil.copy(__file__, tmp_path / "m-00001-of-00002")
    reader = TensorSliceReader(halves[0], preferred_shard=0)
    assert reader.status() is None
    with pytest.raises(CheckpointError, match="no slice covers"):
        reader.get_tensor("x")
    assert reader.status().file.endswith("m-00001-of-00002")
    assert reader.get_tensor("s") == 1
    for path, cause in [
        (halves[0], "00001-of"),
        (tmp_path / "n", "no checkpoint"),
        (FIXTURES / "tf", "not a V1"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            TensorSliceReader(path)
