"""Steps, `unflatten` and filled regions, against numpy."""

import math
import random

import ml_dtypes
import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.core import lattices
from gpuckpt.core.dtypes import FLOATS
from gpuckpt.mapping import coverage
from tests.support import assert_same, cast, cut, random_shape, to_device, values
from tests.test_restoring import problems, random_factors


def random_slice(rng, size):
    low, high = sorted(rng.sample(range(size + 1), 2)) if rng.random() < 0.5 else (0, size)
    step = rng.choice([1, 1, 2, 3, 5])
    if rng.random() < 0.4:
        return slice(high - 1, low - 1 if low else None, -step)
    return slice(low, high, step)


def random_index(rng, shape):
    return tuple(rng.randrange(n) if rng.random() < 0.1 else random_slice(rng, n) for n in shape)


def random_steps(rng, array):
    """Return a rule's options, and what they make of an array in a destination full of 3s."""
    options = {}
    if rng.random() < 0.7:
        options["region"] = random_index(rng, array.shape)
        array = cut(array, options["region"])
    if rng.random() < 0.6 and array.ndim < 4:
        options["unflatten"] = sum((random_factors(rng, size) for size in array.shape), ())
        array = array.reshape(options["unflatten"])
    options["permute"] = rng.sample(range(array.ndim), array.ndim)
    array = array.transpose(options["permute"])
    if rng.random() < 0.6 or array.ndim > 4:
        options["reshape"] = random_factors(rng, array.size)
        array = array.reshape(options["reshape"])
    into = []
    for size in array.shape:
        low, step = rng.randint(0, 2), rng.choice([1, 1, 2, 3])
        high = low + (size - 1) * step
        backwards = slice(high, low - 1 if low else None, -step)
        into.append((high + 1, rng.choice([slice(low, high + 1, step), backwards])))
    options["into"] = tuple(index for _, index in into)
    expected = np.full([size for size, _ in into], 3, array.dtype)
    expected[options["into"]] = array
    return options, expected


def save_sliced(rng, path, array, **others):
    parts = {"w": [rng.randint(1, min(size, 3)) for size in array.shape]}
    is_plain = array.dtype.isbuiltin == 1
    format = rng.choice(["tf", "tf-v1"]) if is_plain else "tf"
    gpuckpt.save(path, {"w": array, **others}, format=format, partitions=parts)


@pytest.mark.parametrize("seed", range(36))
def test_random_steps(tmp_path, seed, device, chunks):
    rng = random.Random(seed)
    kind = rng.choice(["float32", "float32", "float16", "int8", "int64", "complex128"])
    array = values(kind, random_shape(rng), seed)
    save_sliced(rng, tmp_path / "m", array)
    target = rng.choice(FLOATS) if kind in FLOATS else kind
    options, expected = random_steps(rng, array)
    out = to_device(values(target, expected.shape), device)
    rule, verify = Rule("w", fill=3, **options), rng.random() < 0.6
    gpuckpt.restore({"w": out}, tmp_path, rule, verify=verify, allow_overflow=True)
    assert_same(out, cast(expected, target), nan_bits=target == kind)

    index = random_index(rng, array.shape)
    with gpuckpt.open(tmp_path) as ckpt:
        assert_same(ckpt.read("w", index, device=device, verify=verify), cut(array, index))


@pytest.mark.parametrize("seed", range(40))
def test_random_steps_converted_in_windows(tmp_path, seed, limit):
    limit(window=256)
    rng = random.Random(seed)
    array = values("int32", random_shape(rng), seed)
    save_sliced(rng, tmp_path / "m", array)
    options, expected = random_steps(rng, array)
    parts = {"w": [rng.randint(1, min(size, 3)) for size in expected.shape]}
    gpuckpt.convert(tmp_path / "m", tmp_path / "o", Rule("w", fill=3, **options), partitions=parts)
    assert_same(gpuckpt.load(tmp_path / "o")["w"], expected)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("first", ["scale", "mod"])
def test_steps_follow_scales_and_strategies(tmp_path, seed, first, device):
    rng = random.Random(seed)
    array = np.random.default_rng(seed).integers(-8, 8, (48, 36)).astype("f4")
    if first == "scale":
        block = rng.choice([1, 4, 6, 7]), rng.choice([1, 4, 6, 36])
        grid = [-(-size // side) for size, side in zip(array.shape, block)]
        scale = np.arange(1, math.prod(grid) + 1, dtype="f4").reshape(grid)
        save_sliced(rng, tmp_path / "m", array.astype(ml_dtypes.float8_e4m3fn), s=scale)
        array, before = array * np.kron(scale, np.ones(block, "f4"))[:48, :36], {"block": block}
        before["scale"] = "s"
    else:
        count = rng.randint(2, 6)
        dealt = np.concatenate([array[part::count] for part in range(count)])
        gpuckpt.save(tmp_path / "m", {"w": dealt}, partitions={"w": (count, 2)})
        before = {"partition_strategy": "mod"}
    options, expected = random_steps(rng, array)
    out = to_device(np.zeros_like(expected), device)
    gpuckpt.restore({"w": out}, tmp_path, Rule("w", fill=3, **before, **options))
    assert_same(out, expected)


@pytest.mark.parametrize("strategy", [None, "mod"])
@pytest.mark.parametrize("step", [2, -1, -3])
def test_a_vocabulary_of_stepped_rows(tmp_path, strategy, step, device):
    table = np.arange(120).reshape(20, 6)
    stored = np.concatenate([table[part::4] for part in range(4)]) if strategy else table
    gpuckpt.save(tmp_path / "m", {"w": stored}, partitions={"w": (4, 1)})
    old, new = np.arange(20)[::step], [4, 16, 10]
    steps = {"region": np.s_[::step], "unflatten": (-1, 2, 3), "permute": (2, 0, 1)}
    vocab = {"old": old, "new": new, "axis": 1}
    out = to_device(np.zeros((3, 3, 2), int), device)
    gpuckpt.restore(
        {"w": out}, tmp_path, Rule("w", partition_strategy=strategy, vocab=vocab, **steps)
    )
    assert_same(out, table[new].reshape(3, 2, 3).transpose(2, 0, 1))


@pytest.mark.parametrize("target", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_large_reversals(tmp_path, target, order, device):
    """These take the host's blocked copies and the kernel's tiles."""
    array = np.random.default_rng(0).normal(size=(300, 520)).astype("f4")
    gpuckpt.save(tmp_path / "m", {"w": array})
    for region in [np.s_[::-1, :], np.s_[:, ::-1], np.s_[::-2, ::-3]]:
        expected = cast(array[region].transpose(order), target)
        out = to_device(np.zeros_like(expected), device)
        gpuckpt.restore({"w": out}, tmp_path, Rule("w", region=region, permute=order))
        assert_same(out, expected)


def test_strings_take_steps(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": (array := values("string", (5, 6)))})
    assert_same(gpuckpt.open(tmp_path).read("w", "[::-2, 1::2]"), array[::-2, 1::2])


def test_ranges_against_sets():
    rng = random.Random(0)
    for _ in range(3000):
        a, b = (range(30)[random_slice(rng, 30)] for _ in "ab")
        assert list(lattices.common(a, b)) == sorted({*a} & {*b})
        start, stop = sorted(rng.choices(range(32), k=2))
        assert list(lattices.between(a, start, stop)) == [
            at for at, index in enumerate(a) if start <= index < stop
        ]


def test_gaps_against_a_mask():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        shape = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 2)))
        indices = [tuple(random_slice(rng, n) for n in shape) for _ in range(rng.randint(1, 12))]
        covered = np.zeros(shape, bool)
        for index in indices:
            covered[index] = True
        covers = tuple(tuple(range(n)[s] for n, s in zip(shape, index)) for index in indices)
        gap = coverage.gap(shape, covers)
        outcomes.add(gap is None)
        assert covered.all() if gap is None else all(gap) and not covered[np.ix_(*gap)].any()
    assert outcomes == {True, False}


def test_interleaved_parts_are_counted_exactly(tmp_path, device):
    gpuckpt.save(tmp_path / "m", {"a": np.arange(6), "b": np.arange(6, 9), "c": np.arange(9, 12)})
    out = {"w": to_device(np.zeros(12, int), device)}
    a, b = Rule("a", "w", into="[::2]"), Rule("b", "w", into="[1::4]")
    report = gpuckpt.restore(out, tmp_path / "m", [a, b, Rule("c", "w", into="[::-4]")])
    expected = np.array([0, 6, 1, 11, 2, 7, 3, 10, 4, 8, 5, 9])
    assert_same(out["w"], expected)
    assert not report.resized
    with pytest.raises(CheckpointError, match="cannot count from the end"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "o", [a, b, Rule("c", "w", into="[::-4]")])
    gpuckpt.convert(tmp_path / "m", tmp_path / "o", [a, b, Rule("c", "w", into="[11::-4]")])
    assert_same(gpuckpt.load(tmp_path / "o")["w"], expected)
    text = problems(out, tmp_path / "m", [a, b, Rule("c", "w", into="[3::3]")])
    assert "'a' and 'c' go to the same place" in text
    assert "nothing fills [3:" in problems(out, tmp_path / "m", [a, b, Rule("c", drop=True)])


def test_an_interleaved_split_must_use_its_source(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": np.arange(12)})
    rules = [Rule("w", name, region=f"[{i}::3]") for i, name in enumerate("qkv")]
    out = {name: np.zeros(4, int) for name in "qkv"}
    assert not gpuckpt.restore(out, tmp_path, rules).unused
    assert out["v"].tolist() == [2, 5, 8, 11]
    del out["k"], rules[1]
    assert "no rule's region takes [1:11:3]" in problems(out, tmp_path, rules)


@pytest.mark.parametrize("sizes", [(4, -1), (24,), (5, -1, 4), (-1, -1, 4)])
def test_unflatten_only_splits(tmp_path, sizes):
    gpuckpt.save(tmp_path / "m", {"w": np.zeros((6, 4))})
    rule = Rule("w", unflatten=sizes, reshape=True)
    assert "does not split the axes of [6, 4]" in problems({"w": np.zeros(24)}, tmp_path, rule)


def test_filled_regions(tmp_path, device):
    gpuckpt.save(tmp_path / "m", {"w": [7, 8]})
    source, one = Rule("w", into="[:2]"), Rule(None, "w|b", into="[3::2]", fill=1)
    for rest, kept in [(Rule(None, "w|b", fill=0), 0), (Rule(None, "w|b"), 5)]:
        out = {name: to_device(np.full(6, 5), device) for name in "wb"}
        report = gpuckpt.restore(out, tmp_path, [source, rest, one])
        assert_same(out["w"], np.array([7, 8, kept, 1, kept, 1]))
        assert_same(out["b"], np.array([kept, kept, kept, 1, kept, 1]))
        assert (report.resized, report.missing) == (["w"], ["b"])
    assert problems(out, tmp_path, [source, one]).count("is filled only in part") == 2
    others = [Rule(None, "w|b", into="[2::2]", fill=2), Rule(None, "b", into="[:2]", fill=3)]
    gpuckpt.restore(out, tmp_path, [source, one, *others])
    assert_same(out["b"], np.array([3, 3, 2, 1, 2, 1]))


@pytest.mark.parametrize(
    ("fills", "message"),
    [
        ({"[1::2]": 1}, "'w' and the fill of [1:6:2] go to the same place in 'w'"),
        ({"[2:]": 1, "[5]": 2}, "another fill and the fill of [5:6] go to the same place"),
        ({"[6:]": 1}, "selects nothing"),
        ({"[2:, 0]": 1}, "too many axes"),
        ({"[2:]": 0.5}, "fill=0.5 is not a value"),
    ],
)
def test_wrong_fills(tmp_path, fills, message):
    gpuckpt.save(tmp_path / "m", {"w": [7, 8]})
    rules = [Rule(None, "w", into=into, fill=fill) for into, fill in fills.items()]
    out = {"w": np.zeros(6, int)}
    assert message in problems(out, tmp_path, [Rule("w", into="[:2]"), *rules], strict=False)


def test_a_fill_may_not_cover_a_plain_source(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": [7, 8]})
    rule = Rule(None, "w", into="[0]", fill=1)
    assert "the same place" in problems({"w": np.zeros(2, int)}, tmp_path, rule)


def test_the_commands(tmp_path, cli):
    array = np.arange(24).reshape(6, 4)
    gpuckpt.save(tmp_path / "m", {"w": array}, partitions={"w": (2, 2)})
    (rules := tmp_path / "rules.toml").write_text(
        "[[rule]]\nsource = 'w'\nregion = '[::-1, 0]'\nunflatten = [2, 3]\npermute = [1, 0]\n"
        "reshape = [-1]\ninto = '[::2]'\n"
        "[[rule]]\ntarget = 'w'\ninto = '[1:12:2]'\nfill = -1\n"
    )
    assert cli("convert", tmp_path / "m", tmp_path / "o", "--rules", rules)[0] == 0
    moved = array[::-1, 0].reshape(2, 3).T.ravel()
    assert gpuckpt.load(tmp_path / "o")["w"].tolist() == [n for m in moved for n in (m, -1)]
    assert cli("diff", tmp_path / "m", tmp_path / "o", "--rules", rules)[0] == 0
    assert "[21 13  5]" in cli("show", tmp_path / "m", "w", "[::-2, 1]")[1]
    with pytest.raises(CheckpointError, match="makes none"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "x", Rule(None, "b", into="[:2]", fill=1))


def sharded_case(seed):
    """Return an array, rules that also fill a region, and a result whose sizes are even."""
    rng = random.Random(seed)
    array = np.arange(24 * 12, dtype="f4").reshape(24, 12)
    while True:
        options, expected = random_steps(rng, array)
        if expected.ndim == 2 and min(expected.shape) > 2:
            break
    rows = len(expected)
    expected = np.pad(expected, [(0, 2 + size % 2) for size in expected.shape], constant_values=3)
    expected[rows:, ::-2] = 4
    rules = [Rule("w", fill=3, **options), Rule(None, "w", into=np.s_[rows:, ::-2], fill=4)]
    return array, rules, expected


def test_jax_shardings(tmp_path):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import gpuckpt.jax

    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"))
    sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
    for seed in range(12):
        array, rules, expected = sharded_case(seed)
        gpuckpt.save(tmp_path / str(seed), {"w": array}, partitions={"w": (3, 2)})
        tree = {"w": jax.ShapeDtypeStruct(expected.shape, "f4", sharding=sharding)}
        found = gpuckpt.jax.restore(tree, tmp_path / str(seed), rules)["w"]
        assert_same(np.asarray(found), expected)
    own = {"w": jax.device_put(np.full((4, 4), 5, "f4"), sharding)}
    rules = [Rule("w", drop=True), Rule(None, "w"), Rule(None, "w", into="[::3]", fill=1)]
    assert gpuckpt.jax.restore(own, tmp_path / "0", rules)["w"][:, 3].tolist() == [1, 5, 5, 1]


def restore_shards(folder, cases):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    import gpuckpt.torch

    mesh, found = init_device_mesh("cpu", (3,)), []
    for seed, (_, rules, expected) in enumerate(cases):
        state = {"w": zeros(*expected.shape, device_mesh=mesh, placements=[Shard(seed % 2)])}
        gpuckpt.torch.restore(state, folder / "m", rules)
        found.append(state["w"].full_tensor().numpy())
    return found


def test_dtensor_shards(tmp_path):
    from tests.ranks import on_ranks

    cases = [sharded_case(seed) for seed in range(12)]
    array, ids = cases[0][0], np.arange(24) * 7
    vocab = {"old": {"tensor": "ids"}, "new": ids[::-2]}
    for _, rules, _ in cases:
        rules.append(Rule("ids", drop=True))
    cases.append((array, [Rule("w", vocab=vocab)], array[::-2]))
    gpuckpt.save(tmp_path / "m", {"w": array, "ids": ids}, partitions={"w": (3, 2)})
    for found in on_ranks(3, restore_shards, tmp_path, cases):
        for own, (_, _, expected) in zip(found, cases, strict=True):
            assert_same(own, expected)
