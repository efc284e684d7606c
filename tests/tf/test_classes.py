"""TensorSlice, TensorShapeUtils and AttrSlice, against what TensorFlow's C++ classes answer."""

import random
import re

import numpy as np
import pytest
from google.protobuf import text_format

import gpuckpt
from gpuckpt.tf import (
    AttrSlice,
    AttrValue,
    NodeDef,
    TensorShapeProto,
    TensorSlice,
    TensorSliceProto,
    make_tensor_proto,
)
from gpuckpt.tf import TensorShapeUtils as Shapes
from tests.support import ROOT, random_shape

S = TensorSlice.parse


def raises(message):
    return pytest.raises(ValueError, match=f"^{re.escape(message)}$")


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("", ""),
        ("0,10:-:14,1", "0,10:-:14,1"),
        (":0,1::-:", "0,1:-"),
        *((text, "1,2") for text in ["1,,2", ",1,2,", " 1, 2 ", "+1,02"]),
    ],
)
def test_parse(text, printed):
    assert S(text).debug_string() == printed


@pytest.mark.parametrize(
    "text",
    ["1", "1,2,3", "a,1", "1.0,2", "0x1,2", "1_0,2", " -", "9223372036854775808,1", "١,2"],  # noqa: RUF001
)
def test_parse_refuses_malformed_text(text):
    with raises(f"Expected a pair of numbers or '-' but got '{text}': string = -:{text}"):
        TensorSlice.parse_or_die(f"-:{text}")


@pytest.mark.parametrize(("start", "length"), [(-1, 2), (0, 0), (0, -1)])
def test_parse_refuses_empty_extents(start, length):
    with raises(
        "Expected non-negative start and positive length but got "
        f"start = {start}, length = {length}: string = {start},{length}"
    ):
        S(f"{start},{length}")


def test_slice_members():
    piece = S("1,2:-")
    assert (piece.dims(), piece.start(0), piece.length(0), piece.end(0)) == (2, 1, 2, 3)
    assert (piece.is_full_at(0), piece.is_full_at(1), piece.is_full()) == (False, True, False)
    assert piece.length(1) == TensorSlice.FULL_EXTENT
    assert (TensorSlice().dims(), str(TensorSlice(2)), TensorSlice(2).is_full()) == (0, "-:-", True)
    assert S("-") != S("0,4")
    copy = TensorSlice(piece)
    copy.extend(3)
    copy.set_start(1, 4)
    copy.set_length(1, 5)
    assert (str(copy), str(piece)) == ("1,2:4,5:-", "1,2:-")
    with pytest.raises(ValueError, match="Cannot extend"):
        copy.extend(1)
    copy.set_full_slice(1)
    assert copy == S("-")
    copy.clear()
    assert copy == S("")


def test_slice_protos():
    assert S("-:0,2:1,3").as_proto().SerializeToString().hex() == "0a000a0210020a0408011003"
    assert str(TensorSlice(TensorSliceProto(extent=[{"start": 1}]))) == "1,-1"
    assert str(TensorSlice.from_proto(TensorSliceProto(extent=[{}, {"length": -1}]))) == "-:-"
    for extent in [
        {"start": 1},
        {"length": 0},
        {"start": -1, "length": 2},
        {"start": 2**63 - 1, "length": 1},
    ]:
        with pytest.raises(ValueError, match="Invalid extent"):
            TensorSlice.from_proto(TensorSliceProto(extent=[extent]))
    absent, zero = TensorSliceProto(extent=[{}, {"length": 0}]).extent
    assert [TensorSlice.has_extent_length(e) for e in (absent, zero)] == [False, True]
    assert [TensorSlice.get_extent_length(e) for e in (absent, zero)] == [-1, 0]


@pytest.mark.parametrize(
    ("method", "this", "other", "result"),
    [
        ("intersect", "-:-", "1,2:3,4", "1,2:3,4"),
        ("intersect", "1,5:2,6", "3,5:-", "3,3:2,6"),
        ("intersect", "", "", ""),
        ("intersect", "0,2", "2,2", None),
        ("intersect", "-", "-:-", None),
        ("compute_relative", "0,2:-:1,2", "1,1:2,2:1,2", "1,1:2,2:0,2"),
        ("compute_relative", "-:-", "1,2:-", "1,2:-"),
        ("compute_relative", "2,2", "0,1", "-2,1"),
    ],
)
def test_slice_pairs(method, this, other, result):
    found = getattr(S(this), method)(S(other))
    assert (found and str(found)) == result
    assert method != "intersect" or S(this).overlaps(S(other)) == (result is not None)


@pytest.mark.parametrize(
    ("this", "other", "result"), [("2,2:-:3,7", "-:1,3:2,2", "-:-:2,8"), ("0,1", "5,2", "0,7")]
)
def test_update_to_cover(this, other, result):
    piece = S(this)
    piece.update_to_cover(S(other))
    assert piece == S(result)


def test_slice_tensor_shape():
    assert S("1,2:-:0,2").slice_tensor_shape([3, 4, 5]) == (2, 4, 2)
    assert S("-").slice_tensor_shape([0]) == (0,)
    with raises("Mismatching ranks: shape = [3,4], slice = -"):
        S("-").slice_tensor_shape([3, 4])
    with raises("Extent in dimension 1 out of bounds: shape = [3,4], slice = -:2,3"):
        S("-:2,3").slice_tensor_shape([3, 4])
    with pytest.raises(ValueError, match="out of bounds"):
        S("9223372036854775807,1").slice_tensor_shape([4])


@pytest.mark.parametrize("seed", range(150))
def test_slice_algebra_agrees_with_numpy(seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    cells = np.arange(np.prod(shape, dtype=int)).reshape(shape)

    def draw():
        bounds = [sorted(rng.sample(range(size + 1), 2)) for size in shape]
        return TensorSlice(rng.choice([(a, b - a), (0, -1)]) for a, b in bounds)

    def take(array, piece):
        axes = range(piece.dims())
        return array[
            (
                *(
                    slice(None) if piece.is_full_at(d) else slice(piece.start(d), piece.end(d))
                    for d in axes
                ),
                ...,
            )
        ]

    a, b = draw(), draw()
    assert a.slice_tensor_shape(shape) == take(cells, a).shape
    assert TensorSlice.from_proto(a.as_proto()) == S(str(a)) == a
    shared = a.intersect(b)
    both = np.intersect1d(take(cells, a), take(cells, b))
    assert both.tolist() == (take(cells, shared).ravel().tolist() if shared else [])
    if shared:
        assert np.array_equal(take(take(cells, a), a.compute_relative(shared)), take(cells, shared))
    either = np.argwhere(np.isin(cells, np.union1d(take(cells, a), take(cells, b))))
    a.update_to_cover(b)
    assert a.slice_tensor_shape(shape) == tuple(either.max(0) - either.min(0) + 1)


def test_a_slice_is_a_region():
    found = gpuckpt.open(ROOT / "examples" / "partitioned").read("emb", S("24,2:0,1"))
    assert found.tolist() == [[24 * 16], [25 * 16]]


@pytest.mark.parametrize(
    ("predicate", "answers"),
    [
        (Shapes.is_scalar, "10000"),
        (Shapes.is_vector, "01000"),
        (Shapes.is_matrix, "00110"),
        (Shapes.is_square_matrix, "00010"),
        (Shapes.is_vector_or_higher, "01111"),
        (Shapes.is_matrix_or_higher, "00111"),
    ],
)
def test_shape_predicates(predicate, answers):
    shapes = [(), [2], np.array([2, 3]), TensorShapeProto(dim=[{"size": 3}] * 2), (2, 2, 2)]
    assert [predicate(shape) for shape in shapes] == [answer == "1" for answer in answers]


def test_make_shape():
    for dims in [(2**63 - 1,), (2**31, 2**31), (0, 2**32, 2**32), (1,) * 254]:
        assert Shapes.make_shape(dims) == dims
    assert Shapes.make_shape([2, 3, 4], 2).num_elements() == 6
    assert str(Shapes.make_shape([-1, 2**32, 2**32], partial=True)) == f"[?,{2**32},{2**32}]"
    assert Shapes.make_shape([None, 3], partial=True).num_elements() == -1
    for dims, options, message in [
        ([-1, 3], {}, "Dimension -1 must be >= 0"),
        ([-2], {"partial": True}, "Dimension -2 must be >= -1"),
        ([1] * 255, {}, "Too many dimensions"),
        ([1], {"n": -1}, "Negative number of dimensions -1"),
        ([2**32, 2**31], {}, f"Shape [{2**32},{2**31}] would have more than 2**63 - 1 elements"),
        (
            [2**32, 2**32, 0],
            {},
            f"Shape [{2**32},{2**32},0] would have more than 2**63 - 1 elements",
        ),
    ]:
        with raises(message):
            Shapes.make_shape(dims, **options)


def test_other_shape_functions():
    assert [Shapes.num_elements(s) for s in ([], [2, 3], [0, 5], [1] * 255)] == [1, 6, 0, 1]
    with raises("Can't compute total size of shape [-1,3]; product would overflow int64"):
        Shapes.num_elements([-1, 3])
    with pytest.raises(ValueError, match="overflow"):
        Shapes.num_elements([2**32, 2**32])
    assert (Shapes.shape_list_string([]), Shapes.shape_list_string([[2, 3], []])) == (
        "[]",
        "[[2,3], []]",
    )
    parts = [[2, 3], [3, 4], [], [2, 3, 4, 5], [1, 2, 3, 4]]
    assert [Shapes.starts_with([2, 3, 4], p) for p in parts] == [True, False, True, False, False]
    assert [Shapes.ends_with([2, 3, 4], p) for p in parts] == [False, True, True, False, False]


def attr(text):
    return text_format.Parse(text, AttrValue())


def tensor(*arguments, **options):
    return AttrValue(tensor=make_tensor_proto(*arguments, **options))


def ramp(*shape):
    return tensor(np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape))


def test_attr_slice_over_a_node_and_a_map():
    attrs = {"shape": attr("shape {dim {size: 2}}"), "_c": attr("s: 'x'"), "dtype": attr("type: 1")}
    node = NodeDef(name="v", op="VariableV2", input=["a", "^b"], device="/cpu:0", attr=attrs)
    view, listing = AttrSlice(node), '_c="x", dtype=DT_FLOAT, shape=[2]'
    assert (view.size(), view.find("dtype").type, view.find("x"), len(node.attr)) == (3, 1, None, 3)
    assert view.debug_string() == listing
    assert (
        view.summarize_node() == f'{{{{node v}}}} = VariableV2[{listing}, _device="/cpu:0"](a, ^b)'
    )
    assert (
        AttrSlice(node.attr).summarize_node() == AttrSlice(attrs).summarize_node() == f"[{listing}]"
    )
    assert AttrSlice(NodeDef(name="n", op="NoOp")).summarize_node() == "{{node n}} = NoOp[]()"
    assert AttrSlice().summarize_node() == "[]"
    for source, name, where in [
        (node, "x", "\n\t [[{{node v}}]]"),
        (node, "_x", ""),
        (attrs, "x", ""),
    ]:
        with pytest.raises(KeyError) as caught:
            AttrSlice(source)[name]
        assert caught.value.args == (f"No attr named '{name}' in NodeDef:{where}",)
    assert view.equal_attrs(AttrSlice(attrs))
    assert not view.equal_attrs(AttrSlice({"_c": attrs["_c"]}))


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        (attr("f: nan"), attr("f: nan"), True),
        (attr("f: 0.0"), attr("f: -0.0"), False),
        (attr("list {}"), attr(""), False),
        (tensor([1, 1]), tensor(1, shape=[2]), False),
    ],
)
def test_equal_attrs(a, b, equal):
    assert AttrSlice({"a": a}).equal_attrs(AttrSlice({"a": b})) == equal


PRINTED = [
    (AttrValue(s=b"a\n\"\xff'"), r'''"a\n\"\377\'"'''),
    (AttrValue(s=b"a" * 79), f'"{"a" * 79}"'),
    (AttrValue(s=b"a" * 40 + b"b" * 40), '"aaaaaaaaaa...bbbbbbbbbb"'),
    (attr("i: -3"), "-3"),
    (attr("b: true"), "true"),
    (attr("type: DT_HALF"), "DT_HALF"),
    (AttrValue(type=101), "DT_FLOAT_REF"),
    (attr("shape {dim {size: -1} dim {size: 3}}"), "[?,3]"),
    (attr("shape {unknown_rank: true}"), "<unknown>"),
    (attr("placeholder: 'T'"), "$T"),
    (attr(""), "<Unknown AttrValue type>"),
    *((attr(f"f: {text}"), text) for text in ["1", "0.1", "1e+06", "0.333333343", "inf", "nan"]),
    (
        attr("func {name: 'f' attr {key: 'b' value {i: 1}} attr {key: 'a' value {b: false}}}"),
        "f[a=false, b=1]",
    ),
    (attr("list {s: 'a' s: 'b'}"), '["a", "b"]'),
    (attr("list {}"), "[]"),
    (tensor(1.5), "Tensor<type: float shape: [] values: 1.5>"),
    (
        tensor([1 / 3, 2], "float64"),
        "Tensor<type: double shape: [2] values: 0.33333333333333331 2>",
    ),
    (tensor([0.1, 2], "float16"), "Tensor<type: half shape: [2] values: 0.0999755859 2>"),
    (ramp(2), "Tensor<type: int32 shape: [2] values: 1 2>"),
    (ramp(5), "Tensor<type: int32 shape: [5] values: 1 2 3...>"),
    (ramp(3, 1), "Tensor<type: int32 shape: [3,1] values: [1][2][3]>"),
    (ramp(2, 2), "Tensor<type: int32 shape: [2,2] values: [1 2][3...]...>"),
    (ramp(2, 3), "Tensor<type: int32 shape: [2,3] values: [1 2 3]...>"),
    (ramp(2, 1, 2), "Tensor<type: int32 shape: [2,1,2] values: [[1 2]][[3...]]...>"),
    (ramp(0, 2), "Tensor<type: int32 shape: [0,2] values: >"),
    (tensor(["a", "b"]), "Tensor<type: string shape: [2] values: a b>"),
    (tensor([True, False]), "Tensor<type: bool shape: [2] values: 1 0>"),
    (tensor(1j), "Tensor<type: complex128 shape: [] values: ?>"),
]


@pytest.mark.parametrize(("value", "text"), PRINTED, ids=lambda v: v if isinstance(v, str) else "")
def test_printed_values(value, text):
    assert AttrSlice({"a": value}).debug_string() == f"a={text}"


def test_tensorflow_prints_them_alike(tf):
    """A node without a kernel makes TensorFlow's error list its attributes."""
    values = {f"_a{i:02}": value for i, (value, _) in enumerate(PRINTED)}
    node = NodeDef(name="n", op="Sin", input=["x"], attr={"T": attr("type: DT_BFLOAT16"), **values})
    graph = tf.compat.v1.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = 14
    theirs = graph.node.add()
    theirs.ParseFromString(node.SerializeToString())
    theirs.attr["_kernel"].s = b"absent"
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            session.run("n:0", {"x:0": 0})
    for name, value in theirs.attr.items():
        assert AttrSlice({name: value}).debug_string() in caught.value.message


def test_long_lists_and_invalid_tensors_are_shortened():
    assert AttrSlice({"a": AttrValue(list={"i": range(30)})}).debug_string() == (
        "a=[0, 1, 2, 3, 4, ..., 25, 26, 27, 28, 29]"
    )
    for value in (attr("tensor {}"), tensor(0.0, shape=[1 << 40])):
        assert AttrSlice({"a": value}).debug_string().startswith("a=<TensorProto: ")
