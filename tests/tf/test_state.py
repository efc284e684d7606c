"""The functions that find checkpoints, beside TensorFlow's."""

import dataclasses
import shutil

import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt import tf as ours
from tests.servers import http_server


def assert_same_state(tf, *arguments):
    found, expected = (
        ours.get_checkpoint_state(*arguments),
        tf.train.get_checkpoint_state(*arguments),
    )
    assert dataclasses.asdict(found) == {
        field.name: getattr(expected, field.name) for field in expected.DESCRIPTOR.fields
    }
    return found


def test_the_state_of_a_manager(tf, tmp_path, monkeypatch):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(1)), tmp_path / "é", 2)
    saved = [manager.save() for _ in range(3)]
    state = assert_same_state(tf, tmp_path / "é")
    assert state.all_model_checkpoint_paths == saved[1:]
    assert min(*state.all_model_checkpoint_timestamps, state.last_preserved_timestamp) > 0
    monkeypatch.chdir(tmp_path)
    for folder in ("é", "./é/", "é/../é"):
        assert_same_state(tf, folder)


@pytest.mark.parametrize(
    "named",
    ["m-1", "./m-1", "sub/m-1", "../run/m-1", "{}/m-1", "gone", "/gone/m-9", "v-?????-of-00002"],
)
def test_paths_in_a_state_file(tf, tmp_path, named):
    run = tmp_path / "run"
    gpuckpt.save(run / "m-1", {"w": 1})
    gpuckpt.save(run / "sub" / "m-1", {"w": 2})
    gpuckpt.save(run / "v", {"a": 1, "b": 2}, "tf-v1", shards=2)
    named = named.format(run)
    lines = ["model_checkpoint_path: 'old'", f"model_checkpoint_path: '{named}'"]
    lines += [f"all_model_checkpoint_paths: '{path}'" for path in ("m-0", named)]
    (run / "best").write_text("\n".join(lines))
    assert_same_state(tf, str(run), "best")


def test_a_missing_or_damaged_state_file(tf, tmp_path):
    for train in (ours, tf.train):
        assert train.get_checkpoint_state(tmp_path) is None
        assert train.get_checkpoint_state(tmp_path / "no") is None
    for text in ('model_checkpoint_path: "m', "step: 3"):
        (tmp_path / "checkpoint").write_text(text)
        assert tf.train.get_checkpoint_state(tmp_path) is None
        with pytest.warns(UserWarning, match="checkpoint: it is not a valid state file"):
            assert ours.get_checkpoint_state(tmp_path) is None
    (tmp_path / "checkpoint").write_text("")
    for train in (ours, tf.train):
        with pytest.raises(ValueError, match="state"):
            train.get_checkpoint_state(tmp_path)


def test_the_state_of_a_copy_never_leads_to_other_weights(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    gpuckpt.save(run / "m", {"w": 1})
    (run / "checkpoint").write_text(
        f"model_checkpoint_path: '{run}/m' all_model_checkpoint_paths: '{run}/m'"
    )
    shutil.copytree(run, copy)
    assert ours.get_checkpoint_state(copy).model_checkpoint_path == f"{run}/m"
    gpuckpt.save(run / "m", {"w": 2}, overwrite=True)
    with pytest.raises(CheckpointError, match="they differ"):
        ours.get_checkpoint_state(copy)
    shutil.rmtree(run)
    state = ours.get_checkpoint_state(copy)
    assert [state.model_checkpoint_path] == state.all_model_checkpoint_paths == [f"{copy}/m"]
    with http_server(copy) as server:
        prefix = ours.get_checkpoint_state(server.url).model_checkpoint_path
        assert ours.checkpoint_exists(prefix)
        assert not ours.checkpoint_exists(prefix + "x")
        assert ours.NewCheckpointReader(prefix).get_tensor("w") == 1


def test_checkpoint_exists(tf, tmp_path):
    gpuckpt.save(tmp_path / "two", {"w": 1})
    gpuckpt.save(tmp_path / "one", {"w": 1}, "tf-v1")
    gpuckpt.save(tmp_path / "v", {"a": 1, "b": 2}, "tf-v1", shards=2)
    gpuckpt.save(tmp_path / "lost", {"w": 1})
    (tmp_path / "lost.index").unlink()
    there = ["two", "two.index", "t?o", "one", "v-?????-of-00002", "v-*", "v-00001-of-00002", "."]
    for name in [*there, "v", "v-?????-of-00003", "tw", "lost", "no/two"]:
        path = f"{tmp_path}/{name}"
        assert ours.checkpoint_exists(path) is (name in there)
        assert tf.compat.v1.train.checkpoint_exists(path) is (name in there)


def test_latest_checkpoint(tmp_path):
    assert ours.latest_checkpoint(tmp_path) is ours.latest_checkpoint(tmp_path / "no") is None
    for step in (1, 2):
        gpuckpt.save(tmp_path / f"m-{step}", {"w": step})
    (tmp_path / "best").write_text('model_checkpoint_path: "m-1"')
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/m-2"')
    assert ours.latest_checkpoint(tmp_path) == str(tmp_path / "m-2")
    assert ours.latest_checkpoint(tmp_path, "best") == str(tmp_path / "m-1")
    for file, cause in [
        ("m-2.index", "missing"),
        ("m-2.data-00000-of-00001", "the folder has 'm-1'"),
    ]:
        (tmp_path / file).unlink()
        with pytest.warns(UserWarning, match=cause):
            assert ours.latest_checkpoint(tmp_path) is None
