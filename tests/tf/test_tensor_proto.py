import numpy as np
import pytest

from gpuckpt import CheckpointError
from gpuckpt.core import dtypes
from gpuckpt.formats.tensorflow.slices import shape_proto
from gpuckpt.tf import TensorProto, make_ndarray, make_tensor_proto
from tests.support import V2_TYPES, assert_same, cast, to_device, values


def proto(kind, shape, **fields):
    enum = dtypes.BY_NAME[kind].enum if isinstance(kind, str) else kind
    return TensorProto(dtype=enum, tensor_shape=shape_proto(shape), **fields)


def without_nans(kind, shape):
    """Typed float fields pass through Python floats in TensorFlow, which changes a NaN's bits."""
    array = values(kind, shape)
    if "float" in kind or "complex" in kind:
        array = np.where(np.isnan(cast(array, "complex128")), np.ones((), array.dtype), array)
    return array


def parsed_by_tensorflow(tf, message):
    """Go through the C++ `Tensor::FromProto`."""
    graph = tf.compat.v1.GraphDef()
    node = graph.node.add(name="c", op="Const")
    node.attr["dtype"].type = message.dtype
    node.attr["value"].tensor.ParseFromString(message.SerializeToString())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        return np.array(session.run("c:0"), object if message.dtype == 7 else None)


def test_has_every_field_of_tensorflows(tf):
    def layout(kind):
        return {f.name: (f.number, f.type) for f in kind.DESCRIPTOR.fields}

    assert layout(TensorProto) == layout(type(tf.make_tensor_proto(1)))


@pytest.mark.parametrize("shape", [(), (1,), (0, 2), (3, 7)], ids=str)
@pytest.mark.parametrize("kind", V2_TYPES)
def test_both_directions(tf, kind, shape, device):
    array, dtype = without_nans(kind, shape), tf.as_dtype(dtypes.BY_NAME[kind].enum)
    ours = make_tensor_proto(to_device(array, device), kind)
    parsed = parsed_by_tensorflow(tf, ours).view(array.dtype)
    assert_same(parsed.astype("i1").astype(kind) if kind in ("int2", "int4") else parsed, array)
    if "fnuz" in kind and array.size < 2:  # TensorFlow's Python cannot write this typed field
        assert_same(make_ndarray(ours, device=device), array)
        return
    theirs = tf.make_tensor_proto(array, dtype)
    assert_same(make_ndarray(theirs, device=device), array)
    assert [f.name for f, _ in ours.ListFields()] == [f.name for f, _ in theirs.ListFields()]


@pytest.mark.parametrize("kind", ["string", "bool", "complex64", "uint16"])
def test_content_as_the_runtime_serialises_it(tf, kind, device):
    array = values(kind, (3, 7))
    assert_same(make_ndarray(tf.io.serialize_tensor(array).numpy(), device), array)


@pytest.mark.parametrize(
    ("value", "options"),
    [
        *(
            (value, {})
            for value in [1, 2**40, 1.5, True, "é", b"a\0", [], 1j, [[1, 2.5]], ["a", b"b\0"]]
        ),
        ([1, 2], {"shape": [2, 2]}),
        ([1, 2], {"dtype": "float64"}),
        (3, {"shape": [0], "dtype": "int8"}),
        (7, {"shape": [3], "allow_broadcast": True}),
        (np.arange(4.0), {"dtype": np.float32, "shape": [2, 2]}),
        (np.float64(2), {}),
    ],
    ids=str,
)
def test_python_values_give_tensorflows_bytes(tf, value, options):
    expected = tf.make_tensor_proto(value, **options).SerializeToString()
    assert make_tensor_proto(value, **options).SerializeToString() == expected


@pytest.mark.parametrize(
    ("value", "options", "error"),
    [
        (None, {}, ValueError),
        ([1, 2, 3], {"shape": [2]}, ValueError),
        ([[1], [2, 3]], {}, ValueError),
        ([1, 2], {"shape": [3], "verify_shape": True}, TypeError),
        ([1, 2], {"shape": [4], "allow_broadcast": True}, TypeError),
        (1.5, {"dtype": "int32"}, TypeError),
        ("a", {"dtype": "float32"}, TypeError),
        (1, {"dtype": "string"}, TypeError),
    ],
    ids=str,
)
def test_refuses_what_tensorflow_refuses(tf, value, options, error):
    for make in (tf.make_tensor_proto, make_tensor_proto):
        with pytest.raises(error):
            make(value, **options)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (proto("float32", [4], float_val=[1, 2]), [1, 2, 2, 2]),
        (proto("string", [3], string_val=[b"a", b"b"]), [b"a", b"b", b"b"]),
        (proto("complex64", [2], scomplex_val=[1, 2]), [1 + 2j, 1 + 2j]),
        (proto("float32", [2], int_val=[5]), [0, 0]),
        (proto("string", [2]), [b"", b""]),
        (proto("float32", [2], float_val=[1, 2, 3]), [1, 2]),
        (proto("uint8", [], int_val=[300]), 44),
        (proto("int8", [2], tensor_content=b"\1\2", int_val=[7, 7]), [1, 2]),
        (proto("string", [2], tensor_content=b"\1\2abc"), [b"a", b"bc"]),
        (proto("int8", [0], tensor_content=b"\1"), []),
        (TensorProto(dtype=3, int_val=[4]), 4),
        (TensorProto(dtype=3, int_val=[4], tensor_shape={"unknown_rank": True}), 4),
        (proto("int16", [600_000], int_val=[1, -2]), [1] + [-2] * 599_999),
    ],
    ids=lambda value: "",
)
def test_from_proto_rules(tf, message, expected, device):
    assert_same(make_ndarray(message, device), parsed_by_tensorflow(tf, message))
    assert make_ndarray(message).tolist() == expected


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (proto("int16", [2], tensor_content=b"\1\2"), "cannot be int16"),
        (proto("bool", [2], tensor_content=b"\1\2"), "neither 0 nor 1"),
        (proto("string", [2], tensor_content=b"\1\2abcd"), "4 bytes hold strings of 3"),
        (proto(0, []), "dtype number, 0"),
        (proto(101, []), "dtype number, 101"),
        (proto("float32", [-1]), "negative"),
        (proto("float32", [1 << 40], float_val=[1]), "repeated values"),
    ],
    ids=lambda value: "",
)
def test_invalid_protos(message, cause):
    with pytest.raises(CheckpointError, match=cause):
        make_ndarray(message)
