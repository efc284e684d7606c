"""Loads from an HTTP server and an S3 server on loopback."""

import json
import shutil
import signal
import traceback

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.api.checkpoint import catalog_of
from gpuckpt.cli import main
from gpuckpt.engine.fingerprint import difference, fingerprint
from tests.fixtures import contents
from tests.servers import Faults, http_server, s3_server
from tests.support import FIXTURES, assert_all_same, assert_same, values

ARRAYS = {"a": values("float32", (1500, 1000)), "b": values("int8", (5,))}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("_*.py*"))
    gpuckpt.save(folder / "big" / "m", ARRAYS, partitions={"a": (1, 2)})
    gpuckpt.save(folder / "hf", ARRAYS, "safetensors", shards=2)
    gpuckpt.save(folder / "plain.safetensors", ARRAYS)
    return folder


@pytest.fixture(scope="module", params=["http", "s3"])
def running(request, files):
    if request.param == "s3" and request.config.getoption("--gpu"):
        pytest.importorskip("moto")
    with (http_server if request.param == "http" else s3_server)(files) as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setattr("gpuckpt.storage.http.DELAYS", (0, 0, 0))
    running.faults = Faults()
    return running


def load(server, path, **options):
    return gpuckpt.load(f"{server.url}/{path}", storage_options=server.options, **options)


@pytest.mark.parametrize(
    ("path", "format"),
    [("tf/model", "tf"), ("tf/model.index", "tf"), ("tf-v1/model-00001-of-00002", "tf-v1")],
)
def test_tensorflow_formats(server, path, format, device):
    expected = {name: array for name, (_, array, _) in contents(format).items()}
    assert_all_same(load(server, path, device=device), expected)


def test_folders_and_other_formats(server):
    assert_all_same(load(server, "hf"), ARRAYS)
    assert load(server, "dcp/")["t"].tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(CheckpointError, match="no checkpoint is there"):
        load(server, "absent/m")
    out = np.zeros((1000, 1500), "f4")
    rules = [gpuckpt.Rule("a", permute=(1, 0))]
    gpuckpt.restore({"a": out}, f"{server.url}/big/m", rules, False, storage_options=server.options)
    assert_same(out, ARRAYS["a"].T)


@pytest.mark.parametrize("path", ["big/m", "hf"])
def test_listing_reads_only_metadata(server, path):
    with gpuckpt.open(f"{server.url}/{path}", storage_options=server.options) as ckpt:
        assert ckpt["a"].shape == (1500, 1000)
    assert server.faults.sent < 100_000


@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_passing_faults_are_retried(server, fault):
    server.faults.plan = [fault, None, fault]
    assert_all_same(load(server, "plain.safetensors"), ARRAYS)
    assert not server.faults.plan


@pytest.mark.parametrize("fault", ["short", "whole", "403"])
def test_a_wrong_reply_never_gives_wrong_bytes(server, fault):
    """The format has no checksums to fall back on."""
    server.faults.plan = [fault] * 50
    with pytest.raises(CheckpointError, match=r"plain\.safetensors: "):
        load(server, "plain.safetensors")


@pytest.mark.parametrize("fault", ["shifted", "changed"])
def test_http_replies_must_be_of_the_range_and_version_asked_for(files, fault):
    with http_server(files) as server:
        server.faults.plan = [fault] * 50
        with pytest.raises(CheckpointError, match=r"another range|changed after"):
            load(server, "plain.safetensors")


def test_an_object_that_is_replaced_after_opening(server, files):
    def upload(seed):
        path = files / "replaced.safetensors"
        gpuckpt.save(path, {"a": values("float32", (9,), seed)}, overwrite=True)
        if server.options:
            import s3fs

            bucket = s3fs.S3FileSystem(**server.direct_options)
            bucket.pipe_file(f"files/{path.name}", path.read_bytes())

    upload("old")
    with gpuckpt.open(f"{server.url}/replaced.safetensors", storage_options=server.options) as ckpt:
        upload("new")
        with pytest.raises(CheckpointError, match="changed after the checkpoint was opened"):
            ckpt.read("a")


def test_40000_small_tensors_take_few_requests(tmp_path):
    arrays = {
        f"block_{i // 10}/unit_{i % 10}/w": np.full(16 + i % 900, i, "f4") for i in range(40_000)
    }
    gpuckpt.save(tmp_path / "m", arrays)
    with http_server(tmp_path) as server:
        found = load(server, "m")
    assert server.faults.requests < 100
    assert all(np.array_equal(found[name], array) for name, array in arrays.items())


def test_secrets_reach_the_server_and_no_message(files, capsys):
    with http_server(files) as server:
        url = server.url.replace("//", "//someone:hunter22@") + "/plain.safetensors?sig=s3cr%2Ft"
        assert main(["ls", url]) == 0
        assert server.faults.last_target.endswith("?sig=s3cr%2Ft")
        server.faults.plan = ["403"] * 50
        assert main(["load", url]) == 2
        with pytest.raises(CheckpointError, match="403") as caught:
            gpuckpt.load(url)
    text = "".join([*capsys.readouterr(), *traceback.format_exception(caught.value, limit=0)])
    assert "plain.safetensors" in text
    assert not any(secret in text for secret in ("someone", "hunter22", "s3cr"))


@pytest.fixture
def served(tmp_path):
    with http_server(tmp_path) as server:
        yield server


@pytest.mark.parametrize("given", ["", "shard-00001-model-00001-of-00001.safetensors"])
def test_http_finds_every_rank_without_a_listing(tmp_path, served, given):
    from safetensors.numpy import save_file

    whole = values("float32", (20, 3))
    for rank in range(10):
        corner = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [2 * rank, 0]}})}
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file({"w": whole[2 * rank : 2 * rank + 2]}, tmp_path / name, corner)
    assert_same(load(served, given)["w"], whole)
    served.faults.forbidden = name
    with pytest.raises(CheckpointError, match=f"{name}: the server answers 403.*look smaller"):
        load(served, given)


@pytest.mark.parametrize("given", ["", "part_b.safetensors"])
def test_http_finds_the_index_of_a_file(tmp_path, served, given):
    homes = {name: f"part_{name}.safetensors" for name in ARRAYS}
    for name, file in homes.items():
        gpuckpt.save(tmp_path / file, {name: ARRAYS[name]})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_all_same(load(served, given), ARRAYS)
    served.faults.forbidden = homes["a"]
    with pytest.raises(CheckpointError, match=r"part_a\.safetensors: the server answers 403"):
        load(served, given)


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Token": "t0ken"}},
        {"client_kwargs": {"headers": {"X-Token": "t0ken"}}},
        {"client_kwargs": {"cookies": {"session": "t0ken"}}},
    ],
)
def test_a_token_follows_a_redirect_only_within_its_origin(files, options):
    with http_server(files) as home, http_server(files) as other:
        home.options = options
        home.faults.moved = {"/near/": "/", "/far/": f"{other.url}/", "/loop/": "/loop/"}
        other.faults.moved = {"/near/": "/"}
        for path in ("near", "far", "far/near"):
            assert_all_same(load(home, f"{path}/plain.safetensors"), ARRAYS)
        with pytest.raises(CheckpointError, match="redirects more than 10 times"):
            load(home, "loop/plain.safetensors")
    assert all("t0ken" in request for request in home.faults.seen)
    assert other.faults.seen
    assert not any("t0ken" in request for request in other.faults.seen)


def test_a_password_follows_a_redirect_only_within_its_origin(files):
    with http_server(files) as home, http_server(files) as other:
        home.faults.moved = {"/near/": f"{home.url}/", "/far/": f"{other.url}/"}
        home.url = home.url.replace("//", "//someone:hunter22@")
        assert_all_same(load(home, "near/far/plain.safetensors"), ARRAYS)
    assert all("Authorization" in request for request in home.faults.seen)
    assert not any("Authorization" in request for request in other.faults.seen)


def test_a_remote_state_file_that_may_mean_two_checkpoints(tmp_path, served):
    for number, folder in enumerate(["run", "best"]):
        gpuckpt.save(tmp_path / folder / "m", {"w": number})
    (tmp_path / "run" / "checkpoint").write_text('model_checkpoint_path: "../best/m"')
    with pytest.raises(CheckpointError, match=r"/best/m', but the folder has its own .*/run/m'"):
        load(served, "run")


def test_a_remote_fingerprint_takes_few_requests_and_matches_a_local_one(tmp_path, served):
    for step in (0, 1):
        arrays = {f"w{i}": np.full(2000, i + step, "f4") for i in range(1000)}
        gpuckpt.save(tmp_path / str(step), arrays, "safetensors")
    remote = catalog_of(gpuckpt.open(f"{served.url}/0"))
    served.faults.requests = 0
    own = fingerprint(remote)
    assert served.faults.requests <= 64
    same, other = (fingerprint(catalog_of(gpuckpt.open(tmp_path / step))) for step in "01")
    assert difference(remote, own, same) is None
    assert "differs" in difference(remote, own, other)


def test_http_folders_with_a_state_file(tmp_path, served):
    gpuckpt.save(tmp_path / "run" / "m-7", ARRAYS, "tf-v1", shards=2)
    (tmp_path / "run" / "checkpoint").write_text('model_checkpoint_path: "m-7-?????-of-00002"')
    assert_all_same(load(served, "run?sig=S"), ARRAYS)
    for folder in (f"{served.url}/run?sig=S", f"file://{tmp_path}/run"):
        assert_all_same(gpuckpt.load(gpuckpt.tf.latest_checkpoint(folder)), ARRAYS)
    assert served.faults.last_target.endswith("?sig=S")
    assert gpuckpt.tf.latest_checkpoint(f"{served.url}/absent") is None


def test_a_server_that_answers_403_for_what_is_absent(tmp_path, served):
    served.faults.absent = 403
    gpuckpt.save(tmp_path / "m", ARRAYS)
    assert_all_same(load(served, "m"), ARRAYS)
    with pytest.raises(CheckpointError, match="the server answers 403"):
        load(served, "other")


def test_a_change_shows_without_an_etag(tmp_path, served):
    served.faults.stamp = "Last-Modified"
    gpuckpt.save(tmp_path / "m.safetensors", {"a": values("float32", (9,), "old")})
    with gpuckpt.open(f"{served.url}/m.safetensors") as ckpt:
        gpuckpt.save(tmp_path / "m.safetensors", {"a": values("float32", (9,))}, overwrite=True)
        with pytest.raises(CheckpointError, match="changed after"):
            ckpt.read("a")


def test_an_interrupted_request_writes_no_more(tmp_path, served):
    def interrupt(*arguments):
        raise TimeoutError("the caller's own")

    gpuckpt.save(tmp_path / "m", {"a": np.ones(9, "f4")})
    out, usual = np.zeros(9, "f4"), signal.signal(signal.SIGALRM, interrupt)
    try:
        with gpuckpt.open(f"{served.url}/m") as ckpt:
            served.faults.delay = 0.5
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(TimeoutError, match="the caller's own"):
                ckpt.read("a", out=out)
            ckpt.read("a")  # this reply comes after the first
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert not out.any()
