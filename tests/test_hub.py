"""hf:// paths, against a mock of the Hub on loopback."""

import json
import traceback

import fsspec.config
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import gpuckpt
from gpuckpt import CheckpointError
from tests.mock_hub import FIRST, SECOND, mock_hub
from tests.support import assert_all_same, values

MODEL = "hf://org/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with mock_hub(tmp_path) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.front.url)
        yield hub


def publish(folder, shards, size=1000):
    """Write a model as transformers does, and return its tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays, homes = {}, {}
    for shard in range(1, shards + 1):
        name = f"model-{shard:05}-of-{shards:06}.safetensors"
        own = {
            f"{shard}.{key}": values("float32", (size,), f"{folder}{shard}{key}") for key in "ab"
        }
        save_file(own, folder / name)
        arrays |= own
        homes |= dict.fromkeys(own, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return arrays


def test_many_shards_load_every_time(hub):
    arrays = publish(hub.folder / FIRST, 163)
    for _ in range(3):
        assert_all_same(gpuckpt.load(MODEL), arrays)
    assert set(hub.resolves.values()) == {3}


@pytest.mark.parametrize("size", [100, 10_000, 3_000_000])
def test_each_byte_is_fetched_once_and_each_file_resolved_once(hub, size, device):
    arrays = publish(hub.folder / FIRST, 2, size)
    assert_all_same(gpuckpt.load(MODEL, device=device, storage_options=hub.options), arrays)
    stored = sum(path.stat().st_size for path in (hub.folder / FIRST).iterdir())
    assert hub.cdn.faults.sent <= 1.05 * stored
    assert list(hub.resolves.values()) == [1, 1, 1]
    assert all("org/model/" in seen and "hf_g00d" in seen for seen in hub.front.faults.seen)
    assert not any("hf_g00d" in seen for seen in hub.cdn.faults.seen)


def test_signatures_that_expire_are_renewed_once_for_all_threads(hub):
    arrays = publish(hub.folder / FIRST, 1, 3_000_000)
    with gpuckpt.open(MODEL) as ckpt:
        hub.signature += 1
        hub.cdn.faults.delay = 0.05  # so that every thread is refused
        assert_all_same(gpuckpt.load(ckpt), arrays)
    assert hub.resolves["model-00001-of-000001.safetensors"] == 2


def test_a_push_during_a_load_changes_nothing(hub):
    old, new = (publish(hub.folder / commit, 2, 100_000) for commit in (FIRST, SECOND))
    answer = hub.front.faults.intercept

    def answer_and_push(request):
        reply = answer(request)
        hub.refs["main"] = SECOND
        return reply

    hub.front.faults.intercept = answer_and_push
    assert_all_same(gpuckpt.load(MODEL), old)
    assert_all_same(gpuckpt.load(MODEL), new)
    hub.refs["main"] = FIRST
    for commit in (FIRST, SECOND):
        for rank in range(2):
            save_file(
                {"w": np.array([commit == FIRST])}, hub.folder / commit / f"{rank}.safetensors"
            )
    assert gpuckpt.join(f"{MODEL}/?.safetensors", {"w": 0}).read("w").tolist() == [True, True]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (f"{MODEL}@v2/in side", {}),
        (f"{MODEL}@refs/pr/7/in side/", {}),
        (f"{MODEL}@a%2Fb/in side/model.safetensors.index.json", {}),
        (f"{MODEL}@{SECOND}/in side/model-00002-of-000002.safetensors", {"revision": "v2"}),
        ("hf://datasets/org/model/in side", {"revision": "v2", "block_size": 0}),
    ],
)
def test_revisions_and_folders(hub, path, options):
    publish(hub.folder / FIRST / "in side", 2)
    arrays = publish(hub.folder / SECOND / "in side", 2)
    hub.refs |= dict.fromkeys(["v2", "refs/pr/7", "a/b"], SECOND)
    assert_all_same(gpuckpt.load(path, storage_options=options), arrays)
    with pytest.raises(CheckpointError, match="name different revisions"):
        gpuckpt.load(f"{MODEL}@v2", storage_options={"revision": "main"})


def test_a_tensorflow_prefix(hub):
    arrays = {"a": values("float32", (300, 300))}
    gpuckpt.save(hub.folder / FIRST / "run" / "m", arrays, partitions={"a": (1, 2)})
    assert_all_same(gpuckpt.load(f"{MODEL}/run/m"), arrays)


@pytest.mark.parametrize(
    ("options", "sent"),
    [({}, "hf_env_g00d"), ({"token": "hf_own_g00d"}, "hf_own_g00d"), ({"token": False}, None)],
)
def test_the_token_is_chosen_as_huggingface_hub_does(hub, monkeypatch, options, sent):
    publish(hub.folder / FIRST, 1)
    monkeypatch.setenv("HF_TOKEN", "hf_env_g00d")
    gpuckpt.load(MODEL, storage_options=options)
    for seen in hub.front.faults.seen:
        assert f"Bearer {sent}" in seen if sent else "Bearer" not in seen


@pytest.mark.parametrize(
    ("path", "token", "message"),
    [
        ("hf://org/modle", None, "no repository 'org/modle'.*hf auth login"),
        ("hf://org/modle/x.safetensors", "hf_g00d", "no repository 'org/modle'.*a token that may"),
        (f"{MODEL}@mian", None, "no branch, tag or commit 'mian'"),
        (f"{MODEL}@{SECOND}", None, f"no branch, tag or commit '{SECOND}'"),
        (f"{MODEL}/model.safetensors.index.jsn", None, "did you mean 'model.safetensors.index"),
        (f"{MODEL}/no/such/folder", None, "no checkpoint is there"),
        ("hf://model", None, "hf://OWNER/NAME"),
        (MODEL, "hf_s3cret", "does not accept the token"),
        (MODEL, True, "no token is stored"),
    ],
)
def test_mistakes_are_named(hub, path, token, message):
    publish(hub.folder / FIRST, 1)
    with pytest.raises(CheckpointError, match=message) as caught:
        gpuckpt.load(path, storage_options={"token": token})
    assert "s3cret" not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("path", ["", "/model-00001-of-000002.safetensors"])
@pytest.mark.parametrize("token", [None, "hf_g00d"])
def test_a_gated_repository(hub, path, token):
    publish(hub.folder / FIRST, 2)
    hub.is_gated = True
    with pytest.raises(CheckpointError, match="the repository is gated; ask for access"):
        gpuckpt.load(MODEL + path, storage_options={"token": token})


def test_a_file_of_another_size_than_is_listed(hub):
    publish(hub.folder / FIRST, 1, 100_000)
    with gpuckpt.open(MODEL) as ckpt:
        publish(hub.folder / FIRST, 1, 100_001)
        with pytest.raises(CheckpointError, match="not of the listed size"):
            gpuckpt.load(ckpt)


def test_the_configuration_of_fsspec(hub, monkeypatch):
    publish(hub.folder / FIRST, 1)
    arrays = publish(hub.folder / SECOND, 1)
    with mock_hub(hub.folder) as mirror:
        mirror.refs["main"] = SECOND
        monkeypatch.setitem(fsspec.config.conf, "hf", mirror.options)
        assert_all_same(gpuckpt.load(MODEL), arrays)
    assert not hub.front.faults.requests


def test_a_mirror_that_drops_the_query_of_a_listing(hub):
    publish(hub.folder / FIRST, 60, 1)
    answer = hub.front.faults.intercept

    def drop_query(request):
        request.path = request.path.partition("?")[0]
        return answer(request) if hub.front.faults.requests < 50 else (404, {}, b"")

    hub.front.faults.intercept = drop_query
    with pytest.raises(CheckpointError, match="repeats a page"):
        gpuckpt.load(MODEL)


def test_offline_mode_asks_nothing(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        gpuckpt.load(MODEL)
    assert not hub.front.faults.requests
