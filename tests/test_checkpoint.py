"""The reading interface, on both backends, over committed files that TensorFlow wrote."""

import pickle
import random
import shutil

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core.dtypes import FLOATS
from gpuckpt.storage.files import File
from tests.fixtures import PINWHEEL, contents
from tests.support import (
    FIXTURES,
    FORMATS,
    assert_all_same,
    assert_same,
    cast,
    cut,
    flip,
    random_region,
    to_device,
    to_host,
    values,
)


@pytest.fixture(params=FORMATS)
def ckpt(request):
    with gpuckpt.open(FIXTURES / request.param) as opened:
        yield opened


@pytest.fixture
def expected(ckpt):
    return {name: array for name, (_, array, _) in contents(ckpt.format).items()}


@pytest.mark.parametrize("verify", [True, False])
def test_load(ckpt, expected, device, chunks, verify):
    tensors = gpuckpt.load(ckpt.path, device=device, verify=verify)
    assert list(tensors) == sorted(expected)
    assert_all_same(tensors, expected)
    for array in tensors.values():
        assert isinstance(array, np.ndarray) == (device == "cpu" or array.dtype.hasobject)


def test_metadata(ckpt, expected):
    info = ckpt["sliced/qint8"]
    assert (info.shape, info.dtype, info.stored_dtype, info.nbytes) == ((6, 7), "i1", "qint8", 42)
    assert sorted(tuple((s.start, s.stop) for s in part) for part in info.slices) == sorted(
        PINWHEEL
    )
    assert ckpt["scalar/int64"].slices == ((),)
    assert (len(ckpt), "columns" in ckpt, "" in ckpt) == (len(expected), True, False)
    assert ckpt.get("absent") is None


def test_random_regions(ckpt, expected, device, chunks):
    rng = random.Random(1)
    for name, array in expected.items():
        if array.size:
            region = random_region(rng, array.shape)
            found = ckpt.read(name, region, device=device, verify=rng.random() < 0.5)
            assert_same(found, cut(array, region))


@pytest.mark.parametrize(
    "region",
    [np.s_[-1], np.s_[..., 3], np.s_[-5:, :-40], np.s_[40:99], np.s_[7:2], np.s_[1, ..., 2], ...],
)
def test_regions_follow_numpy(ckpt, expected, region, device):
    assert_same(
        ckpt.read("columns", region, device=device), np.asarray(expected["columns"][region])
    )


def test_region_as_slice_text(ckpt, expected):
    assert_same(ckpt.read("columns", "3,4:-"), expected["columns"][3:7])


@pytest.mark.parametrize(
    ("region", "error", "message"),
    [
        (np.s_[::0], ValueError, "cannot be 0"),
        (np.s_[48], ValueError, "outside"),
        (np.s_[1, 2, 3], ValueError, "too many axes"),
        ([1, 2], TypeError, "slices and integers"),
        (np.array([1, 2]), TypeError, "integer"),
        (True, TypeError, "not bool"),
        ("40,9:-", ValueError, "does not fit"),
    ],
)
def test_wrong_regions(ckpt, region, error, message):
    with pytest.raises(error, match=message):
        ckpt.read("columns", region)


@pytest.mark.parametrize("dtype", FLOATS)
def test_dtype_casts_only_the_four_floats(ckpt, expected, dtype, device, chunks):
    for name, found in ckpt.load(device=device, dtype=dtype, allow_overflow=True).items():
        if expected[name].dtype.name in FLOATS:
            assert_same(found, cast(expected[name], dtype), nan_bits=False)
        else:
            assert_same(found, expected[name])


def test_out_of_any_strides_is_filled_and_nothing_around_it(ckpt, expected, device, chunks):
    rng = random.Random(2)
    for name, array in expected.items():
        if array.dtype.hasobject or not array.size or array.ndim > 5:
            continue
        region = random_region(rng, array.shape)
        wanted = cut(array, region)
        order = rng.sample(range(wanted.ndim), wanted.ndim)
        steps = [rng.choice([1, 1, 2, -1]) for _ in order]
        canvas = values(ckpt[name].stored_dtype, [2 * wanted.shape[a] + 3 for a in order], "x")

        def window(base, order=order, steps=steps, wanted=wanted):
            inner = [slice(1, 1 + abs(step) * wanted.shape[a]) for a, step in zip(order, steps)]
            stepped = cut(cut(base, inner), [slice(None, None, step) for step in steps])
            return stepped.transpose(np.argsort(order).tolist())

        base = to_device(canvas, device)
        out = window(base)
        assert ckpt.read(name, region, out=out) is out
        window(canvas)[...] = wanted
        assert_same(base, canvas)


def test_out_is_checked(ckpt):
    frozen = np.zeros((3, 5), "f4")
    frozen.flags.writeable = False
    shared = np.lib.stride_tricks.as_strided(np.zeros(5, "f4"), (3, 5), (0, 4))
    for out, options, error, message in [
        (np.zeros((5, 3), "f4"), {}, CheckpointError, "whole/float32.*matches if transposed"),
        (np.zeros((3, 5), "i4"), {}, CheckpointError, "not cast"),
        (np.zeros((3, 5), ">f4"), {}, CheckpointError, "not cast"),
        (np.zeros((3, 5), "f4"), {"dtype": "float16"}, ValueError, "out is float32"),
        (np.zeros((3, 5), "f4"), {"device": "cuda"}, ValueError, "out is on cpu"),
        (frozen, {}, ValueError, "read-only"),
        (shared, {}, ValueError, "share memory"),
        ([0.0], {}, TypeError, "numpy or CuPy"),
    ]:
        with pytest.raises(error, match=message):
            ckpt.read("whole/float32", out=out, **options)


def test_results_are_writable_aligned_and_separate(ckpt, expected):
    first = ckpt.load()
    for array in first.values():
        assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous  # noqa: PT018
    first["whole/float32"][...] = 7
    ckpt.load(dtype="float16", allow_overflow=True)
    assert_all_same(first, expected | {"whole/float32": np.full((3, 5), 7, "f4")})


def test_names(ckpt):
    assert list(ckpt.load(["rank10", "columns", "rank10"])) == ["rank10", "columns"]
    assert list(ckpt.load("columns")) == ["columns"]
    assert ckpt.load([]) == {}
    for asked in ("columns:0", "columns/part_3", "colums"):
        with pytest.raises(KeyError, match="did you mean 'columns'") as caught:
            ckpt.load([asked])
        assert isinstance(caught.value, CheckpointError)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_wrong_arguments(ckpt):
    for options, error in [
        ({"dtype": "int8"}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"device": 0}, TypeError),
        ({"names": [3]}, TypeError),
    ]:
        with pytest.raises(error):
            gpuckpt.load(ckpt.path, **options)
    ckpt.close()
    with pytest.raises(ValueError, match="closed"):
        ckpt.read("columns")


def test_progress_rises_to_its_total(ckpt, device, tiny_chunks):
    calls = []
    ckpt.load(device=device, progress=lambda *call: calls.append(call))
    done, totals = zip(*calls)
    assert list(done) == sorted(done)
    assert set(totals) == {done[-1]}
    assert done[-1] > 48 * 48 * 4


@pytest.mark.parametrize("format", FORMATS)
def test_a_partial_read_is_verified_unless_told_otherwise(tmp_path, format, device, monkeypatch):
    array = values("float32", (64, 16384))
    gpuckpt.save(tmp_path / "m", {"w": array}, format)
    flip(max(tmp_path.iterdir(), key=lambda file: file.stat().st_size), -3000)
    with gpuckpt.open(tmp_path / "m") as ckpt:
        with pytest.raises(CheckpointError, match=r"/m.*tensor 'w': checksum mismatch"):
            ckpt.read("w", np.s_[:, :8], device=device)
        sizes, read_into = [], File.read_into
        monkeypatch.setattr(File, "read_into", lambda *a: sizes.append(a[3]) or read_into(*a))
        assert_same(ckpt.read("w", np.s_[:, :8], device=device, verify=False), array[:, :8])
    assert sum(sizes) == 64 * 8 * 4


def test_verify_lists_all_damage_and_the_rest_still_reads(tmp_path, chunks):
    shutil.copytree(FIXTURES / "tf", tmp_path, dirs_exist_ok=True)
    stored = contents("tf")
    broken = ["columns", "whole/complex128", "whole/string"]
    marks = [stored["columns"][1][9, :4], stored["whole/complex128"][1]]
    marks = [mark.tobytes() for mark in marks] + [max(stored["whole/string"][1].flat, key=len)]
    for mark in marks:
        (file,) = (file for file in tmp_path.glob("*.data*") if mark in file.read_bytes())
        flip(file, file.read_bytes().index(mark))
    with gpuckpt.open(tmp_path) as ckpt:
        with pytest.raises(CheckpointError, match="3 problems") as caught:
            ckpt.verify()
        assert [problem.tensor for problem in caught.value.problems] == broken
        for name in broken:
            with pytest.raises(CheckpointError, match=f"'{name}': checksum mismatch"):
                ckpt.read(name)
        sound = {name: array for name, (_, array, _) in stored.items() if name not in broken}
        assert_all_same(ckpt.load(sound), sound)


def test_a_tensor_over_4_gib(tmp_path, device, request):
    if "shuffled" in request.node.name:
        pytest.skip("one order of the streams is enough at this size")
    rows, columns = 4101, 1 << 20
    ramp = (np.arange(rows + columns) % 251).astype(np.uint8)
    array = np.lib.stride_tricks.as_strided(ramp, (rows, columns), (1, 1))
    gpuckpt.save(tmp_path / "m", {"big": array, "after": np.arange(5)})
    try:
        with gpuckpt.open(tmp_path / "m") as ckpt:
            big = ckpt.read("big", device=device)
            assert all(np.array_equal(to_host(big[row]), array[row]) for row in range(rows))
            assert_same(ckpt.read("after", device=device), np.arange(5))
            # A strided copy whose offsets in the target pass 2**32.
            ckpt.read("big", np.s_[:, 10:43], out=big[:, -33:], verify=False)
        for row in (0, 2050, rows - 1):
            assert np.array_equal(to_host(big[row])[-34:], [array[row, -34], *array[row, 10:43]])
    finally:
        shutil.rmtree(tmp_path)
