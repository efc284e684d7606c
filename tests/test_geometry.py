import random

import numpy as np
import pytest

from gpuckpt.core import geometry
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
    fault = geometry.find_fault(region, boxes)
    assert (fault is None) == (counts[geometry.as_slices(region)] == 1).all()
    if fault:
        assert fault[1] != 1
        assert (counts[geometry.as_slices(fault[0])] == fault[1]).all()


def test_an_overlap_does_not_hide_a_gap_of_its_size():
    assert geometry.find_fault(((0, 6),), [((0, 3),), ((2, 5),)]) == (((2, 3),), 2)


@pytest.mark.parametrize("seed", range(100))
def test_split_keeps_order_and_limits(seed):
    rng = random.Random(seed)
    shape = random_shape(rng, 5000)
    offsets = np.arange(0, 4 * np.prod(shape, dtype=int), 4).reshape(shape)
    box, limit, gap = random_box(rng, shape), rng.choice([4, 50, 999]), rng.choice([0, 40, 10**9])
    parts = geometry.split(box, geometry.row_major(shape, 4), 4, limit, gap)
    runs = [cut(offsets, geometry.as_slices(part)).ravel() for part in parts]
    assert np.array_equal(np.concatenate(runs), cut(offsets, geometry.as_slices(box)).ravel())
    for run in runs:
        assert run[-1] + 4 - run[0] <= limit
        assert np.diff(run).max(initial=0) - 4 <= gap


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
