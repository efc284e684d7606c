"""The exchange with threads for ranks, so that it runs on every device and in tiny rounds."""

import random
import socket
import threading

import numpy as np
import pytest

import gpuckpt
from gpuckpt import Rule, devices
from gpuckpt.api import iterating, restoring
from gpuckpt.api.checkpoint import Checkpoint, reading
from gpuckpt.api.loading import Home
from gpuckpt.core import geometry, limits
from gpuckpt.engine.arrays import describe
from gpuckpt.engine.targets import Targets
from gpuckpt.mapping.assignment import Assignment
from gpuckpt.mapping.feeds import Destinations, Target, Windows
from tests.engine.test_plans import Views, random_view, read_bytes  # noqa: F401
from tests.support import assert_same, cast, cut, flip, random_shape, to_device, values
from tests.thread_ranks import on_threads


@pytest.fixture(autouse=True)
def _tiny_rounds(tiny_chunks, limit):
    limit(round=1024)


def restored(team, path, wholes, boxes, place="cpu", rules=None, exchange=True, verify=True):
    """Restore a box of each of some arrays, as a DTensor's rank does. Returns them and a report."""
    arrays = {}
    for number, (name, box) in enumerate(boxes.items()):
        on = place if isinstance(place, str) else place[number % len(place)]
        arrays[name] = to_device(np.zeros(geometry.shape_of(box), wholes[name].dtype), on)
    layouts, kind, addresses = describe(arrays)
    each = np.arange(len(arrays))
    kinds = [Target(wholes[name].shape, wholes[name].dtype) for name in boxes]
    with reading(path, None) as catalog:
        matches = restoring.match(catalog, rules, False)
        assignment = Assignment(matches, Destinations(list(boxes), kinds, each, each), False)
        windows = Windows(each, each, addresses, list(boxes.values()), [layouts[k] for k in kind])
        restoring.write(assignment, windows, verify, False, None, None, team, exchange)
    return arrays, assignment.report


def assert_restored(arrays, wholes, boxes):
    for name, box in boxes.items():
        assert_same(arrays[name], np.asarray(wholes[name][geometry.as_slices(box)]), nan_bits=False)


def sound(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def share(shape, axis, rank, ranks):
    parts = [ranks if index == axis else 1 for index in range(len(shape))]
    return list(geometry.grid(shape, parts))[0 if axis is None else rank]


def random_boxes(rng, shape, ranks):
    if not shape or rng.random() < 0.6:
        axis = rng.choice([None, *range(len(shape))])
        return [share(shape, axis, rank, ranks) for rank in range(ranks)]
    return [
        tuple(tuple(sorted(rng.sample(range(size + 1), 2))) for size in shape) for _ in range(ranks)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_any_boxes_of_any_slices_are_right_and_read_once(tmp_path, seed, device):
    rng = random.Random(seed)
    ranks, format = rng.randint(2, 5), rng.choice(["tf", "tf", "tf-v1"])
    types = ["float32", "float64", "complex64"] if format == "tf-v1" else ["float16", "int8"]
    stored = {f"t{i}": values(rng.choice(types), random_shape(rng, 1500), i) for i in range(6)}
    parts = {n: [rng.randint(1, min(2, size)) for size in a.shape] for n, a in stored.items()}
    gpuckpt.save(tmp_path / "m", stored, format, partitions=parts, shards=2)
    wholes, rules = dict(stored), []
    for name, array in stored.items():
        order = tuple(rng.sample(range(array.ndim), array.ndim))
        region = tuple(slice(None, None, rng.choice([1, 1, 1, 2, -1, -3])) for _ in order)
        rules.append(Rule(name, region=region, permute=order))
        wide = "float64" if array.dtype.kind == "f" and rng.random() < 0.5 else array.dtype
        wholes[name] = cast(cut(array, region).transpose(order), wide)
    boxes = {name: random_boxes(rng, array.shape, ranks) for name, array in wholes.items()}
    place, verify = rng.choice([device, device, [device, "cpu"]]), seed % 4 > 0

    def main(team):
        own = {name: each[team.name] for name, each in boxes.items()}
        arrays, report = restored(team, tmp_path, wholes, own, place, rules, verify=verify)
        assert_restored(arrays, wholes, own)
        return report.bytes_read

    read = sound(on_threads(ranks, main, rng.choice([device, "cpu"])))
    assert sum(read) <= sum(file.stat().st_size for file in tmp_path.glob("m*0000*"))


@pytest.mark.parametrize("seed", range(6))
def test_views_of_one_storage(tmp_path, seed, device):
    rng, storage = random.Random(seed), values("uint8", (4000,), seed)
    views = {f"v{i}": random_view(rng, storage) for i in range(6)}
    checkpoint = Checkpoint(Views(tmp_path / "m", storage, views))
    boxes = {name: random_boxes(rng, view.shape, 3) for name, view in views.items()}

    def main(team):
        own = {name: each[team.name] for name, each in boxes.items()}
        arrays, report = restored(team, checkpoint, views, own, device)
        assert_restored(arrays, views, own)
        return report.bytes_read

    assert sum(sound(on_threads(3, main, device))) == storage.nbytes


def test_vocabularies_scales_and_decoded_values(tmp_path, device):
    rng, tokens = np.random.default_rng(0), [f"t{i}" for i in range(60)]
    table, scales = rng.random((60, 16), "f4"), rng.random((4, 3), "f4")
    weights = cast(rng.random((32, 24), "f4"), "float8_e4m3fn")
    gpuckpt.save(tmp_path / "m.safetensors", {"table": table, "w": weights, "s": scales})
    gpuckpt.save(tmp_path / "v1", {"n": values("int64", (20, 30)), "table": table}, "tf-v1")
    order = rng.permutation(60)
    vocab = tokens, [tokens[row] for row in order]
    rules = [Rule("table", vocab=vocab), Rule("w", scale="s", block=(8, 8))]
    dequantised = cast(weights, "float32") * scales.repeat(8, 0).repeat(8, 1)
    cases = [
        ("m.safetensors", {"table": table[order], "w": dequantised}, rules),
        ("v1", {"n": values("int64", (20, 30)), "table": table}, None),
    ]
    for path, wholes, rules in cases:

        def main(team, path=path, wholes=wholes, rules=rules):
            own = {name: share(array.shape, 1, team.name, 3) for name, array in wholes.items()}
            arrays, _ = restored(team, tmp_path / path, wholes, own, device, rules)
            assert_restored(arrays, wholes, own)

        sound(on_threads(3, main, device))


TABLE = np.random.default_rng(0).random((480, 32), np.float32)


def table_on(team, path, axis, ranks=4, dtype="f4", **options):
    own = {"w": share(TABLE.shape, axis, team.name, ranks)}
    wholes = {"w": TABLE.astype(dtype)}
    arrays, report = restored(team, path, wholes, own, **options)
    assert_restored(arrays, wholes, own)
    return report.bytes_read, team.counts


@pytest.mark.parametrize(("axis", "needed"), [(0, 0), (1, 1), (None, 8)])
def test_ranks_read_equal_shares_and_are_sent_only_what_they_lack(tmp_path, axis, needed):
    gpuckpt.save(tmp_path / "m", {"w": TABLE})
    read, counts = zip(*sound(on_threads(8, lambda team: table_on(team, tmp_path, axis, 8))))
    assert read == (TABLE.nbytes // 8,) * 8
    assert sum(each["received"] for each in counts) == TABLE.nbytes * needed * 7 // 8
    # Two outboxes and an inbox, also where seven replicas need all that a rank reads.
    assert max(each["boxes"] for each in counts) <= 3 * 1024


def test_rows_that_a_chunks_edge_cuts_take_no_reads_of_their_own(tmp_path, limit, read_bytes):  # noqa: F811
    limit(chunk=4096, round=1 << 14, join_gap=512)
    wholes = {"w": values("int8", (200, 300))}
    gpuckpt.save(tmp_path / "m", wholes)
    boxes = [{"w": share((200, 300), 1, rank, 3)} for rank in range(3)]
    sound(on_threads(3, lambda team: restored(team, tmp_path, wholes, boxes[team.name])))
    assert sum(read_bytes) == 60_000
    assert len(read_bytes) <= 2 * 60_000 // 4096


@pytest.mark.parametrize("at", [0, 0.4, 1])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_damage_in_any_round_fails_every_rank(tmp_path, axis, at):
    gpuckpt.save(tmp_path / "m", {"w": TABLE})
    flip(tmp_path / "m.data-00000-of-00001", int(at * (TABLE.nbytes - 1)))
    for error in on_threads(4, lambda team: table_on(team, tmp_path, axis)):
        assert "tensor 'w': checksum mismatch" in str(error)
        assert error.touched == ("w",)


@pytest.mark.parametrize("row", [0, 9, 200, 479])
def test_one_ranks_overflow_fails_every_rank(tmp_path, device, row):
    table = TABLE.copy()
    table[row, 10] = 1e9
    gpuckpt.save(tmp_path / "m", {"w": table})
    options = {"dtype": "f2", "place": device}
    errors = on_threads(4, lambda team: table_on(team, tmp_path, 1, **options), device)
    assert all("too large for float16" in str(error) for error in errors)
    assert ["rank 1 failed" in str(error) for error in errors] == [True, False, True, True]


def test_one_rank_that_verifies_is_enough(tmp_path):
    gpuckpt.save(tmp_path / "m", {"w": TABLE})
    flip(tmp_path / "m.data-00000-of-00001", 300)
    for error in on_threads(4, lambda team: table_on(team, tmp_path, 1, verify=team.name == 3)):
        assert "checksum mismatch" in str(error)


def test_auto_exchanges_between_hosts_and_between_gpus(tmp_path, monkeypatch, device):
    def read_in_all(boxes_on, place="cpu"):
        options = {"exchange": "auto", "place": place}
        outcomes = on_threads(4, lambda team: table_on(team, tmp_path, 1, **options), boxes_on)
        return sum(read for read, _ in sound(outcomes)) / TABLE.nbytes

    gpuckpt.save(tmp_path / "m", {"w": TABLE})
    assert read_in_all("cpu", device) == 4
    assert read_in_all(device, device) == (4 if device == "cpu" else 1)
    monkeypatch.setattr(socket, "gethostname", lambda: threading.current_thread().name)
    assert read_in_all("cpu") == 1


@pytest.mark.parametrize("exchange", [True, False])
def test_ranks_on_one_host_share_its_cores(tmp_path, monkeypatch, limit, exchange):
    from gpuckpt.engine.run import Run

    limit(workers=12)
    monkeypatch.setattr(limits, "CORES", 8)
    lanes, work = set(), Run._work
    monkeypatch.setattr(Run, "_work", lambda run, n, *rest: lanes.add(n) or work(run, n, *rest))
    gpuckpt.save(tmp_path / "m", {"w": TABLE})
    sound(on_threads(4, lambda team: table_on(team, tmp_path, 1, exchange=exchange)))
    assert lanes == {0, 1}


def streamed(team, path, names, device, max_bytes=4096):
    home = Home(lambda dtype: devices.choose(device))
    return iterating.stream(path, names, home, None, max_bytes, True, False, None, team=team)


STREAM = {f"t{i:02}": values("float32", (i % 5 * 7, 10), i) for i in range(40)}


@pytest.mark.parametrize("sliced", [False, True])
def test_streams_of_different_names_stay_in_their_bounds(tmp_path, device, monkeypatch, sliced):
    parts = {name: (1, 2) for name, array in STREAM.items() if sliced and array.size}
    gpuckpt.save(tmp_path / "m", STREAM, partitions=parts, shards=2)
    held, allocate = [], Targets.allocate

    def counted(targets, blocks):
        allocate(targets, blocks)
        held.append(sum(owner.nbytes for owner in targets._owners if owner is not None))

    monkeypatch.setattr(Targets, "allocate", counted)

    def main(team):
        names = [name for i, name in enumerate(STREAM) if i % 4 in (3, team.name)]
        alone = [name for name, _ in gpuckpt.iterate(tmp_path, names)] if not team.name else None
        held.clear()
        found = list(streamed(team, tmp_path, names if team.name < 2 else [], device))
        assert alone in (None, [name for name, _ in found])
        assert sorted(name for name, _ in found) == (names if team.name < 2 else [])
        for name, array in found:
            assert_same(array, STREAM[name])

    sound(on_threads(3, main, device))
    assert max(held) <= 4096 + 2 * 1280


def test_no_rank_is_given_a_damaged_tensor(tmp_path):
    gpuckpt.save(tmp_path / "m", {f"t{i}": np.ones(500) for i in range(9)})
    flip(tmp_path / "m.data-00000-of-00001", 5 * 4000 + 5)
    seen = set()
    errors = on_threads(
        3, lambda team: seen.update(name for name, _ in streamed(team, tmp_path, None, "cpu"))
    )
    assert all("'t5': checksum mismatch" in str(error) for error in errors)
    assert "t3" in seen
    assert seen <= {f"t{i}" for i in range(5)}
