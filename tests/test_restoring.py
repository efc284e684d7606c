"""`restore` and its rules, against the same steps in numpy."""

import math
import random
import tracemalloc

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.catalog.training_state import is_optimizer_state
from gpuckpt.core.dtypes import FLOATS
from gpuckpt.storage.files import File
from tests.support import (
    assert_same,
    cast,
    cut,
    flip,
    random_region,
    random_shape,
    to_device,
    to_host,
    values,
)


@pytest.fixture
def saved(tmp_path):
    def save(tensors, **options):
        gpuckpt.save(tmp_path / "m", tensors, **options)
        return tmp_path / "m"

    return save


def problems(*arguments, **options):
    with pytest.raises(CheckpointError) as caught:
        gpuckpt.restore(*arguments, **options)
    return str(caught.value)


def random_factors(rng, count):
    sizes = []
    for _ in range(rng.randint(0, 3)):
        sizes.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= sizes[-1]
    sizes.append(count)
    rng.shuffle(sizes)
    return tuple(sizes)


def random_case(rng, array):
    """Return a rule's options, the target's shape, and a function that applies them in numpy."""
    options = {}
    if rng.random() < 0.5:
        options["region"] = random_region(rng, array.shape)
        array = cut(array, options["region"])
    if rng.random() < 0.6:
        options["permute"] = rng.sample(range(array.ndim), array.ndim)
        array = array.transpose(options["permute"])
    placement = rng.choice([None, "into", "resize", "vocab" if array.ndim else None])
    if placement != "vocab" and rng.random() < 0.6:
        options["reshape"] = random_factors(rng, array.size)
        array = array.reshape(options["reshape"])
    shape, index = array.shape, (...,)
    if placement == "into":
        starts = [rng.randint(0, 2) for _ in shape]
        index = options["into"] = tuple(slice(a, a + n) for a, n in zip(starts, shape))
        shape = tuple(part.stop + rng.randint(0, 2) for part in index)
    elif placement == "resize":
        options["resize"], shape = True, tuple(rng.randint(1, size + 2) for size in shape)
        index = tuple(slice(min(pair)) for pair in zip(shape, array.shape))
        array = cut(array, index)
    elif placement == "vocab":
        axis = rng.randrange(array.ndim)
        old = [f"t{i}" for i in range(shape[axis])]
        new = [*rng.sample(old, rng.randint(1, len(old))), "x", "y"]
        rng.shuffle(new)
        options["vocab"] = {"old": old, "new": new, "axis": axis, "oov_buckets": 1}
        shape = (*shape[:axis], len(new) + 1, *shape[axis + 1 :])
        index = (*[slice(None)] * axis, [row for row, token in enumerate(new) if token in old])
        array = array.take([old.index(token) for token in new if token in old], axis)
    return options, shape, index, array


@pytest.mark.parametrize("seed", range(120))
def test_random_rules_between_canaries(saved, seed, device, chunks):
    rng = random.Random(seed)
    kind = rng.choice(["float32", "float32", "float16", "int8", "int64", "complex128"])
    array = values(kind, random_shape(rng), seed)
    parts = {"w": [rng.randint(1, min(size, 2)) for size in array.shape]}
    path = saved({"w": array}, format=rng.choice(["tf", "tf-v1"]), partitions=parts)
    options, shape, index, moved = random_case(rng, array)
    target, fill = rng.choice(FLOATS) if kind in FLOATS else kind, rng.choice([None, 3])

    order, margin = rng.sample(range(len(shape)), len(shape)), rng.choice([0, 1])
    canvas = values(target, [shape[axis] + 2 * margin for axis in order], "canaries")
    inner = [slice(margin, margin + shape[axis]) for axis in order]
    base = to_device(canvas, device)
    out, expected = (cut(a, inner).transpose(np.argsort(order).tolist()) for a in (base, canvas))
    rules = [Rule("w", "new", fill=fill, **options)]
    if "into" in options and not fill and moved.size < math.prod(shape):
        assert "filled only in part" in problems({"new": out}, path, rules)
        rules.append(Rule(None, "new"))
    report = gpuckpt.restore(
        {"new": out}, path, rules, verify=rng.random() < 0.7, allow_overflow=True
    )

    if fill:
        expected[...] = fill
    expected[index] = cast(moved, target)
    assert_same(base, canvas, nan_bits=target == kind)
    assert (report.restored, report.bytes) == ({"new": ("w",)}, moved.nbytes)
    assert bool(report.cast) == (target != kind)
    assert report.resized or moved.size == math.prod(shape)


@pytest.mark.parametrize("shape", [(300, 512), (3, 3, 64, 96), (5, 40_000), (70_000, 3)])
@pytest.mark.parametrize("target", ["float32", "bfloat16", "float16"])
def test_large_transposes_and_casts_on_the_host(saved, shape, target):
    array = values("float32", shape)
    finite = np.where(np.isnan(array), np.float32(1.00390625), array)  # a tie for bfloat16
    path = saved({"a": array, "b": finite, "c": finite})
    out = {name: cast(np.zeros(shape if name == "c" else shape[::-1]), target) for name in "abc"}
    gpuckpt.restore(out, path, [Rule("[ab]", permute=range(len(shape))[::-1])], allow_overflow=True)
    for name, expected in [("a", array.T), ("b", finite.T), ("c", finite)]:
        assert_same(out[name], cast(expected, target), nan_bits=False)


def test_qkv_is_split_and_fused_with_one_read(saved, device, monkeypatch):
    fused = values("float32", (8, 24))
    path = saved({"qkv": fused, **{n: fused[:, 8 * i : 8 * i + 8] for i, n in enumerate("abc")}})
    arrays = {name: to_device(np.zeros((8, 8), "f4"), device) for name in "qkv"}
    arrays["abc"] = to_device(np.zeros((24, 8), "f4"), device)
    rules = [
        Rule("qkv", name, region=f"part {i} of 3 along axis 1") for i, name in enumerate("qkv")
    ]
    rules += [Rule(n, "abc", permute=(1, 0), into=f"part {i} of 3") for i, n in enumerate("abc")]
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(
        File, "read_into", lambda *a: sizes.append((a[0].path, a[3])) or read_into(*a)
    )
    report = gpuckpt.restore(arrays, path, rules)
    assert_same(np.hstack([to_host(arrays[name]) for name in "qkv"]), fused)
    assert_same(arrays["abc"], fused.T)
    assert (
        sum(size for file, size in sizes if ".data" in file)
        == report.bytes_read
        == 2 * fused.nbytes
    )
    assert (report.restored["abc"], report.resized) == (("a", "b", "c"), [])


def test_devices_can_be_mixed_and_mappings_nested(saved):
    import cupy

    places = ["cpu", *(f"cuda:{i}" for i in range(min(2, cupy.cuda.runtime.getDeviceCount())))]
    arrays = {place: to_device(np.zeros(3), place) for place in places}
    gpuckpt.restore(
        {"net": arrays}, saved({f"net/{p}": np.full(3, 1.0 + i) for i, p in enumerate(places)})
    )
    assert [to_host(array)[2] for array in arrays.values()] == [1, 2, 3][: len(places)]


def test_the_first_rule_wins_and_the_rest_map_to_themselves(saved):
    arrays = {name: np.zeros(()) for name in ("one", "l2.w", "same")}
    rules = [
        Rule("layer_1/w", "one"),
        Rule(r"layer_(?P<n>\d)/w", r"l\g<n>.w"),
        Rule("x", drop=True),
    ]
    path = saved({"layer_1/w": 1.0, "layer_2/w": 2.0, "same": 3.0, "x": 4.0, "global_step": 9})
    report = gpuckpt.restore(arrays, path, rules)
    assert [array.item() for array in arrays.values()] == [1, 2, 3]
    assert report.dropped == ["global_step", "x"]


def test_one_error_lists_every_problem_and_nothing_is_written(saved):
    stored = {
        "good": np.ones(2),
        "turned": np.ones((2, 3)),
        "step": 1,
        "kernal": 1.0,
        "cut": np.ones(9),
    }
    path = saved(stored)
    data = path.with_name("m.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:-1])
    shapes = {"good": 2, "turned": (3, 2), "step": (), "kernel": (), "cut": 9}
    arrays = {name: np.zeros(shape) for name, shape in shapes.items()}
    text = problems(arrays, path, [Rule("goo", "x")])
    for expected in [
        "6 problems",
        "'turned', shape [2, 3] does not fit the destination's [3, 2]; it matches if transposed",
        "int64 is not cast to the destination's float64",
        "'cut': the file is truncated",
        "nothing fills 'kernel'",
        "'kernal': unused, as no destination has its name; did you mean 'kernel'?",
        "the rule for 'goo' matches nothing; it must match a whole name",
    ]:
        assert expected in text
    assert "3 problems" in problems(arrays, path, strict=False)
    assert not any(array.any() for array in arrays.values())


def test_the_report_and_a_dry_run(saved):
    path = saved({"w": np.ones((2, 2)), "old": 1.0})
    arrays, rules = {"w": np.zeros((3, 2), "f4"), "new": np.zeros(1)}, [Rule("w", resize=True)]
    report = gpuckpt.restore(arrays, path, rules, strict=False, dry_run=True)
    assert not arrays["w"].any()
    assert [" ".join(line.split()) for line in str(report).splitlines()] == [
        *("restored 1", "cast 1 float64 to float32", "resized 1 'w'", "missing 1 'new'"),
        *("unused 1 'old'", "dropped 0", "32 B used; dry run, nothing written"),
    ]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Rule("a|b", "w", resize=True)], "'a' and 'b' go to the same place in 'w'"),
        ([Rule("a", "w", into=np.s_[:2]), Rule("b", "w", into="[1:3]")], "the same place"),
        (
            [Rule("a", "w", into="[:2]", fill=0), Rule("b", "w", into="[3:]", fill=1)],
            "different fills",
        ),
        ([Rule("a", "w", resize=True, fill=0.5)], "fill=0.5 is not a value of 'w'"),
        ([Rule("a", "w", resize=True, fill=300)], "fill=300 is not a value"),
        ([Rule("a", "w", permute=(1, 0))], "does not order the axes"),
        ([Rule("a", "w", reshape=(3, -1))], "cannot be reshaped"),
        ([Rule("a", "w", into="part 0 of 2")], "no 2 equal parts"),
        (
            [Rule("a", "w", vocab=(list("pq"), list("qrst")))],
            "makes 4 rows, and the destination has 5",
        ),
        ([Rule("a", "w", vocab=(list("pqr"), list("pqrst")))], "3 tokens for 2 rows"),
        ([Rule("a", "w", vocab=(list("yz"), list("pqrst")))], "share no token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_even_when_not_strict(saved, rules, message):
    path = saved({"a": np.ones(2, "i1"), "b": np.ones(2, "i1")})
    assert message in problems({"w": np.zeros(5, "i1")}, path, rules, strict=False)


def test_tied_weights(saved, device):
    array = values("float32", (4, 3))
    path = saved({"emb": array, "head": array.T, "other": array + 1})
    tied = to_device(np.zeros_like(array), device)
    arrays = {"emb": tied, "head": tied[:]}
    report = gpuckpt.restore(arrays, path, [Rule("head|other", drop=True)])
    assert report.restored == {"emb": ("emb",), "head": ("emb",)}
    gpuckpt.restore(arrays, path, [Rule("head", permute=(1, 0)), Rule("other", drop=True)])
    assert_same(tied, array)
    rules = [Rule("other", "head"), Rule("head", drop=True)]
    assert "tied weights, with different values" in problems(arrays, path, rules)


def test_destinations_that_overlap_are_refused_but_interleaved_ones_are_not(saved, device):
    path, base = saved({"a": np.ones(4), "b": np.full(4, 2.0)}), to_device(np.zeros(8), device)
    assert "'a' and 'b' share memory" in problems({"a": base[:4], "b": base[3:7]}, path)
    gpuckpt.restore({"a": base[::2], "b": base[1::2]}, path)
    assert to_host(base).tolist() == [1, 2] * 4


def test_a_checksum_failure_names_what_was_touched(saved, device, tiny_chunks, limit):
    limit(workers=1)
    path = saved({name: np.ones(32) for name in "abc"})
    flip(path.with_name("m.data-00000-of-00001"), 300)
    arrays = {name.upper(): to_device(np.zeros(32), device) for name in "abc"}
    with pytest.raises(CheckpointError, match=r"'b': checksum.*overwritten: 'A', 'B'$") as caught:
        gpuckpt.restore(arrays, path, [Rule(name, name.upper()) for name in "abc"])
    assert caught.value.touched == ("A", "B")
    assert not to_host(arrays["C"]).any()


VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
STATE = [
    *("w/Adam", "w/Adam_1", "w/adam_v", "w/Momentum", "train/w/RMSProp_1", "beta1_power"),
    *("training/Adam/w/m", "training/Adam/iter", f"w/.OPTIMIZER_SLOT/opt/m{VALUE}"),
    *(f"optimizer/iter{VALUE}", f"model/optimizer/_variables/3{VALUE}"),
]
WEIGHTS = ["w", "Adam", "x/Momentum", "w/m", f"model/optimizer/_trainable_variables/0{VALUE}"]


def test_optimizer_state(saved):
    assert [name for name in STATE + WEIGHTS if is_optimizer_state(name, WEIGHTS)] == STATE
    path = saved(dict.fromkeys(["w", *STATE], 1.0))
    arrays = {"w": np.zeros(()), "w/Adam": np.zeros(())}
    assert list(gpuckpt.restore(arrays, path).restored) == ["w", "w/Adam"]
    assert problems(arrays, path, drop_optimizer=True).endswith("nothing fills 'w/Adam'")


def test_no_rule_makes_a_full_size_temporary(saved):
    array = np.zeros((4096, 4096), "f4")
    path, out = saved({"w": array}), {"w": np.zeros((4097, 4096), "f2")}
    tokens = [str(i) for i in range(4097)]
    for rule in [
        Rule("w", permute=(1, 0), resize=True, fill=1),
        Rule("w", vocab=(tokens[1:], tokens[::-1])),
    ]:
        tracemalloc.start()
        gpuckpt.restore(out, path, [rule])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 7e6 * gpuckpt.devices.HOST.limits.workers


@pytest.mark.parametrize("axis", [0, 1])
def test_vocabulary_agrees_with_warm_start(tf, saved, tmp_path, axis, device):
    old, new = [f"t{i}" for i in range(30)], [f"t{i}" for i in range(10, 45)]
    random.Random(0).shuffle(new)
    for name, tokens in [("old", old), ("new", new)]:
        (tmp_path / name).write_text("\n".join(tokens) + "\n")
    array = np.moveaxis(np.arange(1, 121, dtype="f4").reshape(30, 4), 0, axis)
    path, shape = saved({"w": array}), np.moveaxis(np.empty((37, 4)), 0, axis).shape
    old_size = -1 if axis else 25  # TensorFlow ignores it for columns
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        variable = v1.get_variable("w", shape)
        info = v1.train.VocabInfo(
            str(tmp_path / "new"), 35, 2, str(tmp_path / "old"), old_size, axis=axis
        )
        v1.train.warm_start(str(path), var_name_to_vocab_info={"w": info})
        session.run(variable.initializer)
        expected = session.run(variable)
    vocab = {"old": tmp_path / "old", "new": tmp_path / "new", "axis": axis, "oov_buckets": 2}
    out = to_device(np.ones(shape, "f4"), device)
    gpuckpt.restore(
        {"w": out}, path, [Rule("w", vocab=vocab | {"old_size": None if axis else 25}, fill=0)]
    )
    assert_same(out, expected)


def test_another_source_may_fill_the_rows_that_a_vocabulary_leaves(tmp_path, device):
    gpuckpt.save(tmp_path / "m", {"emb": [1, 2], "oov": [9]})
    vocab = {"old": ["a", "b"], "new": ["b", "a"], "oov_buckets": 1}
    arrays = {"emb": to_device(np.zeros(3, int), device)}
    gpuckpt.restore(arrays, tmp_path, [Rule("emb", vocab=vocab), Rule("oov", "emb", into="[2:]")])
    assert to_host(arrays["emb"]).tolist() == [2, 1, 9]
    with pytest.raises(CheckpointError, match="go to the same place"):
        gpuckpt.restore(
            arrays, tmp_path, [Rule("emb", vocab=vocab), Rule("oov", "emb", into="[1:2]")]
        )


def test_a_region_outside_its_source_is_refused(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": [1, 2]})
    with pytest.raises(CheckpointError, match="selects nothing"):
        gpuckpt.restore({"w": np.zeros(2, int)}, tmp_path, [Rule("w", region="[5:9]", resize=True)])


def test_an_empty_array_is_tied_only_to_itself(tmp_path):
    gpuckpt.save(tmp_path / "m", {"a": (empty := np.zeros((0, 3), "f4"))})
    assert not gpuckpt.restore({"a": empty, "b": empty}, tmp_path).missing
    report = gpuckpt.restore({"a": empty, "b": empty[:]}, tmp_path, strict=False)
    assert list(report.missing) == ["b"]


def test_damage_in_a_tied_weight_is_called_damage(tmp_path):
    gpuckpt.save(tmp_path / "m", {"a": [1, 2], "b": [1, 2]})
    flip(tmp_path / "m.data-00000-of-00001", 17)
    with pytest.raises(CheckpointError, match="'b': checksum mismatch"):
        gpuckpt.restore(dict.fromkeys("ab", np.zeros(2, int)), tmp_path)
