import itertools
import random

import numpy as np
import pytest

from gpuckpt.core import aliasing, geometry, memory, tiling
from tests.support import cut, random_shape, random_tiling


def random_box(rng, shape):
    return tuple(tuple(sorted(rng.sample(range(size + 1), 2))) for size in shape)


@pytest.mark.parametrize("seed", range(200))
def test_find_fault_agrees_with_counting(seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    boxes = random_tiling(rng, shape, cuts=12)
    for _ in range(rng.randint(0, 2)):
        boxes = rng.choice([boxes[1:], [*boxes, random_box(rng, shape)]])
    counts, region = np.zeros(shape, int), random_box(rng, shape)
    for box in boxes:
        counts[geometry.as_slices(box)] += 1
    fault = tiling.find_fault(region, boxes)
    assert (fault is None) == (counts[geometry.as_slices(region)] == 1).all()
    if fault:
        assert fault[1] != 1
        assert (counts[geometry.as_slices(fault[0])] == fault[1]).all()


def test_an_overlap_does_not_hide_a_gap_of_its_size():
    assert tiling.find_fault(((0, 6),), [((0, 3),), ((2, 5),)]) == (((2, 3),), 2)


@pytest.mark.parametrize("seed", range(100))
def test_blocks_keep_order_and_limits(seed):
    rng = random.Random(seed)
    shape = random_shape(rng, 5000)
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    box, limit = random_box(rng, shape), rng.choice([4, 50, 999])
    runs = [cut(numbers, geometry.as_slices(b)).ravel() for b in geometry.blocks(box, 4, limit)]
    assert np.array_equal(np.concatenate(runs), cut(numbers, geometry.as_slices(box)).ravel())
    assert max(map(len, runs)) * 4 <= limit


@pytest.mark.parametrize("seed", range(100))
def test_overlaps_and_touching_agree_with_trying_each(seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    boxes = random_tiling(rng, shape, 12) + [random_box(rng, shape) for _ in range(seed % 3)]
    pairs = itertools.combinations(range(len(boxes)), 2)
    expected = [(a, b) for a, b in pairs if geometry.intersect(boxes[a], boxes[b]) is not None]
    assert sorted(tiling.overlaps(boxes)) == expected
    region = random_box(rng, shape)
    near = [i for i, box in enumerate(boxes) if geometry.intersect(box, region) is not None]
    assert tiling.Tiling(shape, boxes).touching(region) == near


@pytest.mark.parametrize("seed", range(100))
def test_shared_memory_agrees_with_numpy(seed):
    rng, base = random.Random(seed), np.zeros((6, 8, 4), "i2")

    def view():
        steps = [slice(rng.randrange(n), None, rng.choice([1, 2, 3, 9, -2])) for n in base.shape]
        return base[tuple(steps)].transpose(rng.sample(range(3), 3))

    views = [view() for _ in range(5)] * (1 + 6 * (seed < 2))
    outlines = [aliasing.Outline(v.shape, v.strides, v.itemsize) for v in views]
    addresses = memory.addresses(views)
    assert addresses.tolist() == [v.ctypes.data for v in views]
    pairs = itertools.combinations(range(len(views)), 2)
    expected = [(a, b) for a, b in pairs if np.shares_memory(views[a], views[b])]
    assert sorted(aliasing.overlapping(addresses, np.arange(len(views)), outlines)) == expected


@pytest.mark.parametrize("seed", range(100))
def test_boxes_between(seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    flat = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    first, stop = sorted(rng.sample(range(flat.size + 1), 2))
    boxes = geometry.boxes_between(shape, first, stop)
    assert [i for box in boxes for i in cut(flat, geometry.as_slices(box)).flat] == [
        *range(first, stop)
    ]
