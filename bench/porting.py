"""Rules that rearrange one large tensor, beside the same in numpy."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gpuckpt
from gpuckpt import Rule

from .measure import Contest
from .workloads import Workload, save_with_tensorflow


def contests(path: Path, workload: Workload) -> Iterator[Contest]:
    if shape := workload.shapes.get("embeddings"):
        yield from _rearranging(path, "embeddings", shape)
        yield _remapping(path, *shape)
        yield _remapping_keys(path.parents[1] / "keys", 80 * shape[0])


def _rearranging(path: Path, name: str, shape: tuple[int, ...]) -> Iterator[Contest]:
    import tensorflow as tf

    rows, columns = shape[0] // 4 * 4, shape[1]
    split = {"unflatten": (2, 2, -1, columns), "permute": (3, 2, 0, 1), "reshape": True}
    ways = {
        "unflatten and permute": (
            Rule(name, region=f"[:{rows}]", **split),
            lambda a: a[:rows].reshape(split["unflatten"]).transpose(split["permute"]),
        ),
        "flip": (Rule(name, region="[::-1, ::-1]"), lambda a: a[::-1, ::-1]),
    }
    for title, (rule, turn) in ways.items():
        turned = turn(np.zeros(shape, "f4")).shape
        ours, theirs = np.ones((2, turned[0], math.prod(turned[1:])), "f4")

        def port(ours=ours, rule=rule):
            gpuckpt.restore({name: ours}, path, rule, strict=False)
            return ours

        def by_hand(theirs=theirs, turn=turn, turned=turned):
            theirs.reshape(turned)[...] = turn(tf.train.load_variable(str(path), name))
            return theirs

        yield Contest(f"{title} one tensor", port, {"load_variable and numpy": by_hand}, 0)


def _remapping(path: Path, rows: int, columns: int) -> Contest:
    import tensorflow as tf

    order = np.random.default_rng(0).permutation(rows + rows // 10)
    old, new = path.parents[1] / "old.txt", path.parents[1] / "new.txt"
    old.write_text("".join(f"token{n}\n" for n in range(rows)))
    new.write_text("".join(f"token{n}\n" for n in order))
    ours, theirs = np.zeros((2, len(order), columns), "f4")

    def remap():
        gpuckpt.restore({"embeddings": ours}, path, [Rule("embeddings", vocab=(old, new))], False)
        return ours

    def by_hand():
        index = {token: row for row, token in enumerate(old.read_text().splitlines())}
        source = np.array([index.get(token, -1) for token in new.read_text().splitlines()])
        theirs[source >= 0] = tf.train.load_variable(str(path), "embeddings")[source[source >= 0]]
        return theirs

    return Contest("remap a vocabulary", remap, {"load_variable and indexing": by_hand}, 0)


def _remapping_keys(folder: Path, count: int) -> Contest:
    """A table with its integer keys beside it, of which the new vocabulary keeps nine tenths."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    keys = random.permutation(count + count // 10) * 1_000_003
    old, new = keys[:count], random.permutation(keys[-count:])
    folder.mkdir()
    tensors = {"keys": old, "table": random.random((count, 8), np.float32)}
    path = save_with_tensorflow(folder / "model", tensors, "tf")
    ours, theirs = np.zeros((2, count, 8), "f4")

    def remap():
        gpuckpt.restore({"table": ours}, path, Rule("table", vocab=({"tensor": "keys"}, new)))
        return ours

    def by_hand():
        stored = tf.train.load_variable(str(path), "keys")
        _, sources, rows = np.intersect1d(stored, new, assume_unique=True, return_indices=True)
        theirs[rows] = tf.train.load_variable(str(path), "table")[sources]
        return theirs

    return Contest(f"remap {count:,} integer keys", remap, {"numpy": by_hand}, 0)
