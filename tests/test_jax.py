import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gpuckpt
import gpuckpt.jax
from gpuckpt import CheckpointError, Rule
from gpuckpt.jax import arrays
from gpuckpt.storage.files import File
from tests.fixtures import contents
from tests.support import FIXTURES, assert_all_same, assert_same, cast, values


@pytest.fixture(params=["cpu", "gpu", "lent"])
def place(request, pytestconfig):
    if request.param == "gpu" and not pytestconfig.getoption("--gpu"):
        pytest.skip("JAX cannot use the fake runtime")
    if request.param == "lent":
        return request.getfixturevalue("lent")
    return jax.local_devices(backend=request.param)[0]


@pytest.fixture
def lent(fake, monkeypatch):
    """JAX's CPU buffers stand in for those on a GPU, so that the GPU's path runs."""
    fake.lent = 0
    monkeypatch.setattr(arrays, "engine_device", lambda place: gpuckpt.devices.choose("cuda:0"))
    return jax.local_devices(backend="cpu")[0]


def test_load_gives_native_arrays(place):
    with jax.enable_x64():
        found = gpuckpt.jax.load(FIXTURES / "tf", device=place)
        for name, (kind, array, _) in contents("tf").items():
            assert kind == "string" or found[name].devices() == {place}
            if kind[-4:] in ("int4", "int2"):
                assert np.asarray(found[name]).tolist() == array.tolist()
            else:
                assert_same(np.asarray(found[name]), array)


def test_narrowing_never_loses_data(tmp_path, place):
    stored = {"step": np.int64(7), "halves": np.array([0.5, np.nan]), "id": 1 << 40, "third": 1 / 3}
    gpuckpt.save(tmp_path / "m", stored)
    found = gpuckpt.jax.load(tmp_path, ["step", "halves"], place)
    assert (found["step"].dtype, found["step"], found["halves"][0]) == ("int32", 7, 0.5)
    for name in ("id", "third"):
        with pytest.raises(CheckpointError, match=f"'{name}': JAX would narrow.*jax_enable_x64"):
            gpuckpt.jax.load(tmp_path, [name], place)
    with pytest.raises(CheckpointError, match="JAX would narrow"):
        gpuckpt.jax.restore({"id": np.zeros((), "i8")}, tmp_path, strict=False, device=place)
    assert gpuckpt.jax.load(tmp_path, ["third"], place, jnp.float32)["third"] == np.float32(1 / 3)


def test_restore_gives_a_new_tree(tmp_path, place):
    kernel = np.arange(6, dtype="f4").reshape(2, 3)
    gpuckpt.save(tmp_path / "m", {"dense/kernel": kernel, "emb": kernel})
    ones = jnp.ones((3, 3), device=place)
    tree = {
        "layers": [{"w": jax.ShapeDtypeStruct((3, 2), jnp.bfloat16)}],
        "emb": ones,
        "new": ones,
        "n": 3,
    }
    rules = [
        Rule("dense/kernel", "layers/0/w", permute=(1, 0)),
        Rule("emb", resize=True),
        Rule(None, "new"),
    ]
    assert gpuckpt.jax.restore(tree, tmp_path, rules, dry_run=True).resized == ["emb"]
    found, report = gpuckpt.jax.restore(tree, tmp_path, rules, device=place, return_report=True)
    assert_same(np.asarray(found["layers"][0]["w"]), cast(kernel.T, "bfloat16"))
    assert found["emb"].tolist() == [*kernel.tolist(), [1, 1, 1]]
    assert found["emb"].devices() == found["layers"][0]["w"].devices() == {place}
    assert (found["new"] is ones, found["n"], ones.sum(), report.missing) == (True, 3, 9, ["new"])


def test_a_struct_is_never_left_uninitialised(tmp_path, place):
    gpuckpt.save(tmp_path / "m", {"w": np.ones(2, "f4")})
    tree = {"w": jax.ShapeDtypeStruct((3,), jnp.float32)}
    with pytest.raises(CheckpointError, match="'w' has no values of its own"):
        gpuckpt.jax.restore(tree, tmp_path, [Rule("w", resize=True)], strict=False)
    found = gpuckpt.jax.restore(tree, tmp_path, [Rule("w", resize=True, fill=9)], device=place)
    assert found["w"].tolist() == [1, 1, 9]


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y"), ("x", "y"), (("y", "x"),)], ids=str)
@pytest.mark.parametrize("blank", [True, False])
def test_each_device_gets_its_box_and_replicas_are_read_once(tmp_path, spec, blank, monkeypatch):
    array = values("int32", (12, 14))
    gpuckpt.save(tmp_path / "m", {"w": array}, partitions={"w": (3, 2)})
    mesh = Mesh(np.array(jax.local_devices(backend="cpu")).reshape(2, 4), ("x", "y"))
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    expected = np.full((16, 12), 5, "i4")
    leaf = jax.device_put(expected.copy(), sharding)
    if blank:
        leaf = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    rules = [Rule("w", permute=(1, 0), resize=True, fill=5 if blank else None)]
    reads, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *a: reads.append(a) or read_into(*a))
    found = gpuckpt.jax.restore({"w": leaf}, tmp_path / "m", rules)["w"]
    expected[:14] = array.T
    assert found.sharding == sharding
    for shard in found.addressable_shards:
        assert_same(np.asarray(shard.data), expected[shard.index])
    assert sum(size for file, _, _, size in reads if ".data" in file.path) == array.nbytes


def test_counters_that_jax_has_narrowed(tmp_path):
    gpuckpt.save(tmp_path / "m", {"array": np.int64(7), "number": np.int64(8), "rate": 0.5})
    tree = gpuckpt.jax.restore({"array": jnp.array(0), "number": 0, "rate": 0.0}, tmp_path)
    assert tree == {"array": 7, "number": 8, "rate": 0.5}
    assert tree["array"].dtype == "int32"
    gpuckpt.save(tmp_path / "m", {"array": np.int64(1 << 40)}, overwrite=True)
    with pytest.raises(CheckpointError, match="JAX would narrow"):
        gpuckpt.jax.restore({"array": jnp.array(0)}, tmp_path)


def test_an_abstract_key_is_refused():
    with pytest.raises(TypeError, match="'key' has no values"):
        gpuckpt.jax.restore(
            {"key": jax.eval_shape(jax.random.key, 0)}, FIXTURES / "tf", strict=False
        )


def test_the_memory_kind_is_kept(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": np.arange(4, dtype="f4")})
    mesh = Mesh(jax.local_devices(backend="cpu")[:2], "x")
    sharding = NamedSharding(mesh, PartitionSpec("x"), memory_kind="pinned_host")
    found = gpuckpt.jax.restore(
        {"w": jax.ShapeDtypeStruct((4,), "f4", sharding=sharding)}, tmp_path
    )
    assert (found["w"].sharding, np.asarray(found["w"]).tolist()) == (sharding, [0, 1, 2, 3])


def test_results_and_staging_are_jaxs_own_memory(tmp_path, fake, lent):
    import cupy

    stored = {f"w{i}": values("int32", (40, 30), i) for i in range(4)}
    gpuckpt.save(tmp_path / "m", stored, partitions={"w0": (1, 3)})

    def full(size):
        raise MemoryError

    fake.calls.clear()
    with cupy.cuda.using_allocator(full):
        found = gpuckpt.jax.load(tmp_path, device=lent)
    assert fake.calls["launchKernel"] > 0
    assert_all_same({name: np.asarray(array) for name, array in found.items()}, stored)


def test_results_can_be_donated(tmp_path, place):
    gpuckpt.save(tmp_path / "m", {"a": np.ones(5000, "f4"), "b": np.full(5000, 5, "f4")})
    params = gpuckpt.jax.load(tmp_path, device=place)
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(params["a"])
    assert (doubled.sum(), params["b"].sum()) == (10_000, 25_000)
    assert params["a"].is_deleted() or place.platform == "cpu"
    assert gpuckpt.jax.load(tmp_path, device=place)["a"].sum() == 5000


def test_a_restore_leaves_alone_what_queued_work_still_reads(tmp_path, place):
    for name, value in [("old", 1), ("new", 1000)]:
        gpuckpt.save(tmp_path / name, {"w": np.full((256, 256), value, "f4")})
    steps = 30 if place.platform == "cpu" else 30_000

    @jax.jit
    def slowly(w):
        return jax.lax.fori_loop(0, steps, lambda _, x: x @ w / 256, jnp.ones_like(w))

    params = gpuckpt.jax.load(tmp_path / "old", device=place)
    out = slowly(params["w"])
    del params
    assert gpuckpt.jax.load(tmp_path / "new", device=place)["w"].min() == 1000
    assert out.max() == out.min() == 1


def test_results_count_towards_jaxs_reserve(tmp_path, place):
    if place.platform != "gpu":
        pytest.skip("only a GPU has a reserve")
    gpuckpt.save(tmp_path / "m", {"w": np.ones(1 << 24, "f4")})
    before = place.memory_stats()["bytes_in_use"]
    found = gpuckpt.jax.load(tmp_path, device=place)
    assert place.memory_stats()["bytes_in_use"] - before >= found["w"].nbytes


def test_the_callers_mesh_and_settings_do_not_matter(tmp_path, place):
    gpuckpt.save(tmp_path / "m", {"w": np.arange(8, dtype="f4")})
    mesh = jax.make_mesh((2,), ("x",), devices=jax.local_devices(backend="cpu")[2:4])
    with jax.set_mesh(mesh), jax.disable_jit():
        found = gpuckpt.jax.load(tmp_path, device=place)["w"]
    assert (np.asarray(found).tolist(), found.devices()) == (list(range(8)), {place})


def test_an_optimizer_without_state_does_not_lose_it(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": np.float32(1), "optimizer.state.w.exp_avg": np.float32(2)})
    gpuckpt.jax.restore({"w": jnp.zeros(())}, tmp_path)
    with pytest.raises(CheckpointError, match="no place for its state"):
        gpuckpt.jax.restore({"w": jnp.zeros(()), "optimizer": {"state": {}}}, tmp_path)
