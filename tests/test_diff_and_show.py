import textwrap

import numpy as np
import pytest

import gpuckpt
from gpuckpt.formats.tensorflow.slices import FULL
from tests.handmade import sized, write_v1
from tests.servers import http_server
from tests.support import FIXTURES, flip

NAN, INF = np.nan, np.inf


@pytest.fixture
def diff(cli, tmp_path, monkeypatch):
    def run(a, b, *options):
        gpuckpt.save("a", a, overwrite=True)
        gpuckpt.save("b", b, overwrite=True)
        status, out, _ = cli("diff", "a", "b", *options)
        return status, out.splitlines()

    monkeypatch.chdir(tmp_path)
    return run


def test_formats_and_partitionings_do_not_matter(cli):
    status, out, _ = cli(
        "diff",
        FIXTURES / "tf",
        FIXTURES / "tf-v1",
        "--include",
        ".*(float32|string|int8)|columns",
        "--exclude",
        ".*uint.*",
    )
    assert (status, out) == (0, "0 of 13 tensors differ\n")


def test_names_shapes_and_dtypes(diff):
    a = {
        "old": 1,
        "shape": np.zeros(2),
        "type": np.float32(1),
        "text": ["a", "b"],
        "w/Adam": 1,
        "w": 1,
    }
    b = {"new": 1, "shape": np.zeros(3), "type": 1.0, "text": ["a", "c"], "w": 1}
    lines = [
        "new: only in b",
        "old: only in a",
        "shape: shape [2] became [3]",
        "text: 1 of 2 values differ",
        "type: dtype float32 became float64",
        "5 of 6 tensors differ",
    ]
    assert diff(a, b, "--drop-optimizer") == (1, lines)
    assert diff(a, b, "--include", "type", "--ignore-dtype") == (0, ["0 of 1 tensor differ"])


@pytest.mark.parametrize(
    ("a", "b", "options", "status", "finding"),
    [
        ([NAN, INF, 0.0], [-NAN, INF, -0.0], [], 0, None),
        ([NAN, 1.0], [1.0, 1.0], ["--atol", 9], 1, "1 of 2 values differ; 1 NaN on one side only"),
        (
            [1.0],
            [INF],
            ["--rtol", 1],
            1,
            "1 of 1 value differ; largest difference inf, relative inf",
        ),
        (
            [1.0, 8.0],
            [2.0, 10.0],
            [],
            1,
            "2 of 2 values differ; largest difference 2, relative 0.5",
        ),
        (
            [1.0, 8.0],
            [2.0, 10.0],
            ["--rtol", 0.2],
            1,
            "1 of 2 values differ; largest difference 2, relative 0.5",
        ),
        (
            [1.0, 8.0],
            [2.0, 10.0],
            ["--atol", 2],
            0,
            "within tolerance; largest difference 2, relative 0.5",
        ),
        (
            [2**62 + 1],
            [2**62],
            [],
            1,
            "1 of 1 value differ; largest difference 1, relative 2.1684e-19",
        ),
        (
            np.int8([-128]),
            np.int8([127]),
            [],
            1,
            "1 of 1 value differ; largest difference 255, relative 2.00787",
        ),
        ([3 + 4j], [0j], [], 1, "1 of 1 value differ; largest difference 5, relative inf"),
    ],
)
def test_values(diff, a, b, options, status, finding):
    found, lines = diff({"w": a}, {"w": b}, *options)
    assert (found, lines[:-1]) == (status, [f"w: {finding}"] if finding else [])


def test_a_difference_deep_in_a_large_tensor(diff):
    a = np.ones((1500, 1000), "f2")
    b = a.astype("f4")
    b[-1, -1] = 3
    assert diff({"w": a}, {"w": b}, "--ignore-dtype")[1][0].startswith(
        "w: 1 of 1,500,000 values differ"
    )


def test_metadata_is_compared(cli, tmp_path):
    a, b, bare = tmp_path / "a.safetensors", tmp_path / "b.safetensors", tmp_path / "bare"
    gpuckpt.save(a, {"w": 1}, metadata={"alpha": "16", "rank": "4"})
    gpuckpt.save(b, {"w": 1}, metadata={"alpha": "32", "rank": "4", "format": "mlx"})
    status, out, _ = cli("diff", a, b)
    assert status == 1
    assert out.splitlines() == [
        "metadata alpha: '16' became '32'",
        "metadata format: nothing became 'mlx'",
        "0 of 1 tensor differ; the metadata differs in 2 keys",
    ]
    assert cli("diff", a, b, "--ignore-metadata")[0] == cli("diff", a, b, "--include", "w")[0] == 0
    gpuckpt.save(bare, {"w": 1})
    gpuckpt.save(b, {"w": 1}, overwrite=True)
    assert (cli("diff", a, bare)[0], cli("diff", b, bare)[0]) == (1, 0)


def test_diff_prints_no_secret_of_a_url(cli, tmp_path):
    for name in "ab":
        gpuckpt.save(tmp_path / f"{name}.safetensors", {name: 1})
    with http_server(tmp_path) as server:
        secret = server.url.replace("://", "://user:hunter2@") + "/{}.safetensors?sig=hunter3"
        out = cli("diff", secret.format("a"), secret.format("b"))[1]
    assert out.splitlines()[:2] == [f"{n}: only in {server.url}/{n}.safetensors" for n in "ab"]


def test_show_draws_an_irregular_tiling(cli):
    status, out, _ = cli("show", FIXTURES / "tf", "sliced/int8")
    picture = """
        sliced/int8: int8 [6, 7], 42 B

        5 slices
          0     2     5     7
        0 +-----+-----+-----+
          |  0     0  |  1  |
        2 +-----+-----+     +
          |  3  |  2  |  1  |
        4 +     +-----+-----+
          |  3  |  4     4  |
        6 +-----+-----+-----+
        axis 1 across, axis 0 down, not to scale
        0  [0:2, 0:5]  model.data-0000
    """
    assert (status, out.startswith(textwrap.dedent(picture).strip())) == (0, True), out


def test_show_statistics_and_regions(cli, tmp_path):
    array = np.array([[NAN, -INF, 0, 1, 2, 2, 10], [5] * 7], "bfloat16")
    gpuckpt.save(tmp_path / "m", {"w": array})
    out = cli("show", tmp_path, "w", "[0]")[1]
    assert "[ nan -inf   0.   1.   2.   2.  10.]" in out
    assert "min 0, max 10, mean 3, 1 NaN, 1 infinite" in out
    assert [line.split()[3] for line in out.splitlines()[-10:]] == list("1120000001")
    assert cli("show", tmp_path, "w", "[2]")[0] == cli("show", tmp_path, "v")[0] == 2
    flip(tmp_path / "m.data-00000-of-00001", 0)
    assert cli("show", tmp_path, "w")[0] == 1


def test_show_works_on_every_kind_of_tensor(cli):
    for name in gpuckpt.open(FIXTURES / "tf"):
        status, out, err = cli("show", FIXTURES / "tf", name)
        assert (status, err, "values" in out) == (0, "", True), name


def test_show_draws_a_gap(cli, tmp_path):
    path = write_v1(tmp_path / "m", {"w": ("int8", (4, 1), {((0, 1), FULL): sized(7, b"\1")})})
    status, out, err = cli("show", path, "w")
    assert (status, "?? is a gap" in out, "no slice covers [1:4, 0:1]" in err) == (1, True, True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_entries_with_integers_too_long_to_print_are_compared_as_bytes(cli, tmp_path):
    import torch.distributed.checkpoint as dcp

    for step in (1, 2):
        state = {"seed": 10**5000 + step, "beside": (10**5000, step), "keyed": ({10**5000: step},)}
        dcp.save(state, checkpoint_id=tmp_path / str(step))
    status, out, _ = cli("diff", tmp_path / "1", tmp_path / "2")
    assert (status, out.splitlines()[-1]) == (1, "3 of 3 tensors differ")
    assert cli("ls", tmp_path / "1", "--json")[0] == cli("show", tmp_path / "1", "keyed")[0] == 0


@pytest.mark.parametrize("other", ["uint64", "float64"])
def test_large_integers_are_compared_exactly_with_another_dtype(diff, other):
    ids, rounded = np.int64([2**62 + 1, 2**62]), np.full(2, 2**62, other)
    for a, b in [(ids, rounded), (rounded, ids)]:
        status, lines = diff({"w": a}, {"w": b}, "--ignore-dtype")
        assert status == 1
        assert lines[0].startswith("w: 1 of 2 values differ; largest difference 1,")
    beside_nan = diff({"w": ids}, {"w": [2.0**62, NAN]}, "--ignore-dtype")
    assert beside_nan[1][0].startswith("w: 2 of 2 values differ")
