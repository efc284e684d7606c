"""Test data, and moving it to and from a device without CuPy's own kernels."""

import hashlib
import math
from pathlib import Path

import numpy as np

from gpuckpt.core import dtypes

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
V2_TYPES = [dtype.name for dtype in dtypes.TABLE if dtype.enum and dtype.name != "variant"]
V1_TYPES = [
    *("float16", "float32", "float64", "complex64", "complex128", "bool", "string"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "qint8", "quint8", "qint32"),
]
FORMATS = ["tf", "tf-v1"]


def values(name, shape, seed=""):
    """Return arbitrary bits of a stored type. They are the same on every machine and version."""
    dtype, count = dtypes.BY_NAME[name], math.prod(shape)
    noise = hashlib.shake_128(f"{name}{seed}".encode()).digest(count * dtype.numpy.itemsize)
    if name == "string":
        items = [noise[8 * i + 1 : 8 * i + 8][: noise[8 * i] % 9] for i in range(count)]
        items = [item * 40 if len(item) == 5 else item for item in items]
        return np.fromiter(items, object, count).reshape(shape)
    raw = np.frombuffer(noise, np.uint8) & ((1 << (1 if name == "bool" else dtype.bits or 8)) - 1)
    array = raw.view(dtype.numpy)
    if dtype.numpy.kind in "iu" and count:  # varints of every length
        array = array >> (raw[:count] % (8 * array.itemsize)).astype(array.dtype)
    return array.reshape(shape)


def random_shape(rng, most=600):
    rank = rng.choice([0, 1, 2, 2, 3, 3, 4, 5])
    longest = round(most ** (1 / max(rank, 1)) * 1.5)
    return tuple(rng.randint(1, longest) for _ in range(rank))


def random_tiling(rng, shape, cuts=6):
    """Return boxes that tile `shape` and need not form a grid, in random order."""
    boxes = [tuple((0, size) for size in shape)]
    for _ in range(rng.randint(0, cuts) if shape else 0):
        box, axis = rng.choice(boxes), rng.randrange(len(shape))
        start, stop = box[axis]
        if stop - start > 1:
            cut = rng.randrange(start + 1, stop)
            boxes.remove(box)
            boxes += [(*box[:axis], half, *box[axis + 1 :]) for half in [(start, cut), (cut, stop)]]
    rng.shuffle(boxes)
    return boxes


def random_region(rng, shape):
    bounds = [sorted(rng.sample(range(size + 1), 2)) for size in shape]
    return tuple(rng.choice([slice(a, b), slice(a, b), slice(None), a]) for a, b in bounds)


def cut(array, region):
    """Like `array[region]`, but always an array."""
    return array[(*region, ...)]


def to_host(array):
    if isinstance(array, np.ndarray):
        return array
    assert array.flags.c_contiguous
    return array.get()


def to_device(array, device):
    array = np.array(array, order="C")
    if device == "cpu" or array.dtype.hasobject:
        return array
    import cupy

    from gpuckpt.devices.cuda import as_array

    with cupy.cuda.Device(int(device.partition(":")[2] or 0)):
        copy = as_array(cupy.cuda.alloc(array.nbytes), array.shape, array.dtype)
        if array.size:
            copy.data.copy_from_host(array.ctypes.data, array.nbytes)
            cupy.cuda.Stream.null.synchronize()
    return copy


def cast(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtypes.numpy_dtype(dtype))


def assert_same(found, expected, nan_bits=True):
    """Compare bit for bit. A cast only has to keep a NaN a NaN."""
    found = to_host(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.hasobject:
        assert found.tolist() == expected.tolist()
        return
    if not nan_bits:
        with np.errstate(all="ignore"):
            nan = np.isnan(expected)
            assert np.array_equal(np.isnan(found), nan)
        found, expected = found[~nan], expected[~nan]
    assert np.array_equal(*(np.frombuffer(a.tobytes(), np.uint8) for a in (found, expected)))


def assert_all_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert_same(found[name], array)


def flip(path, offset, bits=0xFF):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= bits
    Path(path).write_bytes(data)
