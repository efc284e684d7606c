"""S3 and GCS, through their real clients, against mocks that refuse, expire and stall."""

import importlib
import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import traceback
import types
from datetime import UTC, datetime, timedelta

import fsspec
import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.engine.crew import Crew
from gpuckpt.storage import waiting
from tests.mock_buckets import OFFLINE, mock_bucket
from tests.support import FIXTURES, assert_all_same, assert_same, values

ARRAYS = {name: values("float32", (600, 1000), name) for name in "abc"}
SHARD = "hf/model-00002-of-00003.safetensors"
s3_only = pytest.mark.parametrize("running", ["s3"], indirect=True)
gcs_only = pytest.mark.parametrize("running", ["gs"], indirect=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    gpuckpt.save(folder / "tf" / "m", ARRAYS, shards=3)
    (folder / "tf" / "checkpoint").write_text('model_checkpoint_path: "m"')
    gpuckpt.save(folder / "hf", ARRAYS, "safetensors", shards=3)
    gpuckpt.save(folder / "plain.safetensors", ARRAYS)
    return folder


@pytest.fixture(scope="module", params=["s3", "gs"])
def running(request):
    with pytest.MonkeyPatch.context() as patch, mock_bucket(request.param) as server:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        # If gcsfs was imported before, its default class would ask Google for the bucket's type.
        plain = importlib.import_module("gcsfs.core").GCSFileSystem
        fsspec.register_implementation("gs", plain, clobber=True)
        yield server


@pytest.fixture
def server(running, files, monkeypatch):
    monkeypatch.setattr("gpuckpt.storage.http.DELAYS", (0, 0, 0))
    running.bucket = type(running.bucket)()
    running.bucket.upload(files)
    return running


@pytest.fixture
def bucket(server):
    return server.bucket


def opened(server, path, **options):
    return gpuckpt.open(f"{server.url}/{path}", storage_options=server.options | options)


def load(server, path, **options):
    with opened(server, path, **options) as ckpt:
        return ckpt.load()


def data_requests(bucket):
    found = [request for request in bucket.seen if request.is_data]
    assert found
    return found


@pytest.mark.parametrize(
    "path",
    ["plain.safetensors", "tf/m", "tf", "hf", "hf/", "hf/model.safetensors.index.json", SHARD],
)
@pytest.mark.parametrize("listable", ["", None, "hf/"])
def test_the_right_to_get_objects_is_enough(server, bucket, path, listable):
    bucket.listable = listable
    assert_all_same(load(server, path), ARRAYS)


@pytest.mark.parametrize("status", [400, 401, 404])
def test_other_answers_for_what_is_absent(server, bucket, status):
    bucket.listable, bucket.absent = None, status
    assert_all_same(load(server, "plain.safetensors"), ARRAYS)


def test_dcp_without_a_listing(server, bucket):
    bucket.upload(FIXTURES / "dcp")
    bucket.listable = None
    assert load(server, ".metadata")["t"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_refusal_is_not_called_an_absence(server, bucket):
    bucket.listable, bucket.denied = None, {SHARD}
    with pytest.raises(CheckpointError, match=r"absent/m: .*may not list.*Access Denied"):
        load(server, "absent/m")
    with pytest.raises(CheckpointError, match=rf"{SHARD}: .*access is denied, or .* missing"):
        load(server, "hf")
    with pytest.raises(CheckpointError, match="cannot list files"):
        gpuckpt.join(f"{server.url}/hf/*.safetensors", {}, storage_options=server.options)


def test_a_listing_tells_a_denied_file_from_an_absent_one(server, bucket):
    """Passing over the state file would open a checkpoint that it does not name."""
    bucket.put("tf/checkpoint", b'model_checkpoint_path: "later/m"')
    bucket.listable, bucket.denied = "tf/", {"tf/checkpoint"}
    with pytest.raises(CheckpointError, match=r"tf/checkpoint: .*Access Denied"):
        load(server, "tf")
    del bucket.objects[SHARD]
    bucket.listable = "hf/"
    with pytest.raises(CheckpointError, match=f"{SHARD}: the file is missing"):
        load(server, "hf")


def test_a_folder_that_may_be_listed_is_listed(server, bucket):
    """Rights are often given for one prefix, so the folder above it stays closed."""
    bucket.objects["hf/odd.safetensors.index.json"] = bucket.objects.pop(
        "hf/model.safetensors.index.json"
    )
    bucket.listable = "hf/"
    assert_all_same(load(server, "hf"), ARRAYS)


def test_ranks_that_cannot_be_counted_are_an_error(server, bucket):
    from safetensors.numpy import save

    whole = values("float32", (4, 3))
    for rank in range(2):
        corner = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [2 * rank, 0]}})}
        name = f"ranks/shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        bucket.put(name, save({"w": whole[2 * rank : 2 * rank + 2]}, corner))
    bucket.listable = "ranks/"
    assert_same(load(server, name)["w"], whole)
    bucket.listable, bucket.denied = None, {name}
    with pytest.raises(CheckpointError, match="would look smaller"):
        load(server, "ranks")


@pytest.mark.parametrize("seed", range(12))
def test_any_rights_give_the_whole_model_or_an_error(server, bucket, seed):
    choose = random.Random(seed)
    path = choose.choice(["hf", SHARD, "tf", "tf/m"])
    keys = [key for key in bucket.objects if key.startswith(path[:2])]
    bucket.listable = choose.choice(["", None, "hf/", "tf/"])
    bucket.absent, bucket.denied = choose.choice([403, 404]), {denied := choose.choice(keys)}
    try:
        found = load(server, path)
    except CheckpointError as error:
        found = str(error)
    if isinstance(found, str):
        assert re.search("(?i)denied", found)
    else:
        assert denied.endswith((".json", "checkpoint"))  # the files can be found without these
        assert_all_same(found, ARRAYS)


def test_no_other_bucket_is_asked(server, bucket, files):
    bucket.objects.clear()
    bucket.upload(files / "hf")
    assert_all_same(gpuckpt.load(server.url, storage_options=server.options), ARRAYS)
    assert not [request.target for request in bucket.seen if "files.index" in request.target]


@pytest.mark.parametrize("marker", ["run.ckpt/", "run.ckpt"])
def test_a_folder_marker_is_no_checkpoint(server, bucket, marker):
    bucket.put(marker, b"")
    bucket.objects["run.ckpt/model.safetensors"] = bucket.objects["plain.safetensors"]
    assert_all_same(load(server, "run.ckpt"), ARRAYS)


@pytest.mark.parametrize("path", ["hf", SHARD])
def test_a_replaced_or_deleted_object_has_changed(server, bucket, path):
    with opened(server, path) as ckpt:
        bucket.put(SHARD, bucket.objects[SHARD].data)
        with pytest.raises(CheckpointError, match=f"{SHARD}: .*the file changed"):
            ckpt.load()
        del bucket.objects[SHARD]
        with pytest.raises(CheckpointError, match=f"{SHARD}: .*the file changed"):
            ckpt.load()


@gcs_only
def test_new_metadata_is_no_change(server, bucket):
    with opened(server, "hf") as ckpt:
        bucket.objects[SHARD] = bucket.objects[SHARD]._replace(metageneration=2)
        assert_all_same(ckpt.load(), ARRAYS)


def short_lived(server, monkeypatch):
    """Return the options for credentials that cannot be renewed, and their name in the mock."""
    if "key" in server.options:
        return {"token": "dummy-token"}, server.options["key"]
    from google.oauth2.credentials import Credentials

    async def no_pause(seconds):
        pass

    monkeypatch.setattr("gcsfs.retry.asyncio", types.SimpleNamespace(sleep=no_pause))
    return {"token": Credentials("dummy-token")}, "dummy-token"


MOMENTS = {
    "at once": lambda seen: True,
    "describing the shards": lambda seen: ".data-" in (seen[-1].key or ""),
    "checking the index": lambda seen: (
        seen[-1].key == "tf/m.index" and any(".data-" in (each.key or "") for each in seen)
    ),
    "reading": lambda seen: seen[-1].is_data,
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("listable", ["", None])
def test_expiry_is_named_whenever_it_comes(server, bucket, monkeypatch, listable, moment):
    options, name = short_lived(server, monkeypatch)
    bucket.listable = listable
    bucket.before = lambda _: MOMENTS[moment](bucket.seen) and bucket.expired.add(name)
    with pytest.raises(CheckpointError, match="the credentials have expired") as caught:
        load(server, "tf/m", **options)
    text = "".join(traceback.format_exception(caught.value, limit=0))
    assert not any(word in text for word in ("changed", "missing", "Errno", "dummy"))


@s3_only
@pytest.mark.parametrize("moment", ["between loads", "during a load"])
def test_a_profile_is_read_again_once_it_has_expired(server, bucket, tmp_path, monkeypatch, moment):
    def rotate(old, new):
        text = f"[work]\naws_access_key_id = {new}\naws_secret_access_key = dummy-secret"
        (tmp_path / "credentials").write_text(text)
        bucket.expired.add(old)

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    options = {"key": None, "secret": None, "profile": "work"}
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    rotate(None, "first")
    bucket.listable = None
    with opened(server, "hf", **options) as ckpt:
        rotate("first", "second")
        found = ckpt.load() if moment == "during a load" else load(server, "hf", **options)
    assert_all_same(found, ARRAYS)
    assert "Credential=second/" in data_requests(bucket)[-1].headers["authorization"]


@gcs_only
def test_a_token_is_renewed_when_its_time_is_up(server, bucket):
    from google.auth.credentials import Credentials

    class Renewable(Credentials):
        def refresh(self, request):
            self.token, self.expiry = f"{self.token}+", None

    token = Renewable()
    token.token = "dummy-token"
    with opened(server, "hf", token=token) as ckpt:
        bucket.expired.add(token.token)
        token.expiry = datetime.now(UTC).replace(tzinfo=None) - timedelta(seconds=1)
        assert_all_same(ckpt.load(), ARRAYS)


@pytest.fixture
def ctrl_c():
    """A timer that sends it. As after a load to a GPU, it ends no wait that has no timeout."""
    signal.siginterrupt(signal.SIGINT, False)
    yield threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    signal.siginterrupt(signal.SIGINT, True)


def test_ctrl_c_reaches_a_caller_that_only_waits_for_its_helpers(ctrl_c):
    def stall(number):
        ctrl_c.start()
        waiting.pause(5)
        timed_out.append(number)

    timed_out = []
    with pytest.raises(KeyboardInterrupt), Crew() as crew:
        crew.start(stall, 1)
    assert not timed_out


@pytest.mark.parametrize("stalls", ["data", "headers"])
def test_ctrl_c_ends_a_stalled_load(server, bucket, ctrl_c, stalls):
    released, once, timed_out = threading.Event(), threading.Lock(), []

    def stall(request):
        if request.is_data or (stalls == "headers" and "-of-" in (request.key or "")):
            if once.acquire(blocking=False):
                ctrl_c.start()
            if not released.wait(5):
                timed_out.append(request)

    bucket.before = stall
    with pytest.raises(KeyboardInterrupt):
        load(server, "hf")
    released.set()
    assert not timed_out
    assert_all_same(load(server, "hf"), ARRAYS)


@s3_only
def test_a_signature_is_not_kept_until_it_is_too_old(server, bucket, monkeypatch):
    monkeypatch.setattr("gpuckpt.storage.s3._SIGNATURE_SECONDS", -1)
    with opened(server, "hf") as ckpt:
        late = datetime.now(UTC).replace(year=2100, day=1, tzinfo=None)
        monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: late)
        ckpt.load()
    assert all(each.headers["x-amz-date"].startswith("2100") for each in data_requests(bucket))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_what_its_parent_opened(server):
    with opened(server, "hf") as ckpt:
        ckpt.read("a")
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(30)
                assert_all_same(ckpt.load(device="cpu"), ARRAYS)
                assert_all_same(load(server, "tf"), ARRAYS)
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert_all_same(ckpt.load(), ARRAYS)


@s3_only
def test_all_requests_are_in_flight_at_once(server, bucket, tmp_path):
    arrays = {f"w{number}": np.full(3, number) for number in range(16)}
    gpuckpt.save(tmp_path / "many" / "m", arrays, shards=16)
    bucket.upload(tmp_path)
    together = threading.Barrier(16, timeout=5)

    def wait(request):
        if request.method == "HEAD" and ".data-" in request.key and not together.broken:
            together.wait()

    bucket.before = wait
    assert_all_same(load(server, "many/m"), arrays)
    assert not together.broken


@s3_only
def test_a_load_asks_for_nothing_but_its_bytes(server, bucket):
    with opened(server, "hf") as ckpt:
        bucket.seen.clear()
        ckpt.load()
    assert [request.is_data for request in bucket.seen] == [True] * 3


@s3_only
@pytest.mark.parametrize(
    ("options", "header", "start"),
    [
        ({"requester_pays": True}, "x-amz-request-payer", "requester"),
        ({"token": "dummy-token"}, "x-amz-security-token", "dummy-token"),
        ({"anon": True}, "authorization", None),
        ({"config_kwargs": {"signature_version": "s3"}}, "authorization", "AWS dummy-key:"),
        (
            {"s3_additional_kwargs": {"ExpectedBucketOwner": "123456789012"}},
            "x-amz-expected-bucket-owner",
            "123456789012",
        ),
    ],
)
def test_options_reach_every_request(server, bucket, options, header, start):
    assert_all_same(load(server, "plain.safetensors", **options), ARRAYS)
    for request in data_requests(bucket):
        assert request.headers[header].startswith(start) if start else header not in request.headers


@s3_only
def test_the_settings_of_fsspec_count_too(server, bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"user_agent": "mine"}})
    load(server, "plain.safetensors")
    assert all(request.headers["user-agent"].startswith("mine") for request in bucket.seen)


@s3_only
@pytest.mark.parametrize("given", ["option", "environment"])
def test_a_proxy_and_virtual_hosts(server, bucket, monkeypatch, given):
    """The mock is the proxy, as nothing listens at the endpoint."""
    config, proxy = {"s3": {"addressing_style": "virtual"}}, server.options["endpoint_url"]
    if given == "option":
        config["proxies"] = {"http": proxy}
    else:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
    with mock_bucket("s3") as closed:
        host = f"localhost:{closed.server_port}"
    assert_all_same(load(server, "hf", endpoint_url=f"http://{host}", config_kwargs=config), ARRAYS)
    assert all(request.target.startswith(f"http://files.{host}/") for request in bucket.seen)


@s3_only
def test_a_connector_of_the_user_carries_the_data(server, bucket):
    config = {"connector_args": {"force_close": True, "keepalive_timeout": None}}
    with opened(server, "hf", config_kwargs=config) as ckpt:
        assert_all_same(ckpt.load(), ARRAYS)
        assert all(request.headers["connection"] == "close" for request in data_requests(bucket))
        bucket.put(SHARD, bucket.objects[SHARD].data)
        with pytest.raises(CheckpointError, match="the file changed"):
            ckpt.load()


@s3_only
def test_a_bucket_in_another_region(server, bucket):
    bucket.region = "eu-west-1"
    options = {"client_kwargs": {"region_name": "us-west-2"}}
    assert_all_same(load(server, "hf", **options), ARRAYS)
    assert all("/eu-west-1/" in each.headers["authorization"] for each in data_requests(bucket))


@s3_only
def test_an_encoding_is_only_a_label(server, bucket):
    bucket.labels = {"Content-Encoding": "aws-chunked"}
    assert_all_same(load(server, "hf"), ARRAYS)


@s3_only
def test_another_client_for_the_scheme_is_used(server, bucket, monkeypatch):
    class Counting(fsspec.get_filesystem_class("s3")):
        async def _cat_file(self, path, **options):
            sizes.append(len(data := await super()._cat_file(path, **options)))
            return data

    sizes = []
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", Counting)
    assert_all_same(load(server, "hf"), ARRAYS)
    assert sum(sizes) >= sum(array.nbytes for array in ARRAYS.values())


@s3_only
def test_an_older_version(server, bucket):
    old = bucket.objects["plain.safetensors"]
    bucket.put("plain.safetensors", bytes(len(old.data)))
    path = f"plain.safetensors?versionId={old.generation}"
    assert_all_same(load(server, path, version_aware=True), ARRAYS)
    assert_all_same(load(server, "hf", version_aware=True), ARRAYS)


@pytest.mark.parametrize("scheme", ["memory", "zip"])
def test_file_systems_without_a_server(files, tmp_path, scheme):
    if scheme == "zip":
        options = {"fo": shutil.make_archive(tmp_path / "all", "zip", files)}
    else:
        options = {}
        fsspec.filesystem("memory").put(f"{files}/", "/", recursive=True)
    for path in ("hf", "tf", "tf/m", "plain.safetensors"):
        assert_all_same(gpuckpt.load(f"{scheme}://{path}", storage_options=options), ARRAYS)
    fsspec.filesystem("memory").store.clear()


def test_a_file_system_that_has_no_listings(files, monkeypatch):
    monkeypatch.setattr(fsspec.get_filesystem_class("local"), "ls", fsspec.AbstractFileSystem.ls)
    assert_all_same(gpuckpt.load(f"local://{files}/{SHARD}"), ARRAYS)
