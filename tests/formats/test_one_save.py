"""Neither a part of a checkpoint nor another one passes for the one that was asked for."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import gpuckpt
import gpuckpt.tf
from gpuckpt import CheckpointError
from tests.support import FORMATS

INDEX = "model.safetensors.index.json"
LAYOUTS = [
    ["model-1-of-2.safetensors", "model-2-of-2.safetensors"],
    [
        "model.safetensors-00001-of-00002.safetensors",
        "model.safetensors-00002-of-00002.safetensors",
    ],
    ["model.safetensors"],
    ["model.safetensors", "mtp.safetensors"],
    ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "mtp.safetensors"],
    [f"model-0000{number}-of-00002.safetensors" for number in range(3)],
    ["text.bin", "vision-00001-of-00002"],
]


def write(folder, files, index=INDEX, named=None):
    """Put a tensor of the same name in each file."""
    for file in files:
        save_file({file: np.ones(3)}, folder / file)
    if index:
        homes = {file: file for file in named or files}
        (folder / index).write_text(
            json.dumps({"metadata": {"total_size": 1}, "weight_map": homes})
        )


@pytest.mark.parametrize("files", LAYOUTS, ids=" ".join)
def test_an_index_claims_its_files_whatever_they_are_called(tmp_path, files):
    write(tmp_path, files)
    for given in ["", "*", INDEX, *files]:
        assert sorted(gpuckpt.load(tmp_path / given)) == sorted(files)


def test_a_file_that_the_index_does_not_name_is_another_checkpoint(tmp_path):
    write(tmp_path, [*LAYOUTS[0], "consolidated.safetensors"], named=LAYOUTS[0])
    assert len(gpuckpt.open(tmp_path / "consolidated.safetensors")) == 1
    with pytest.raises(CheckpointError, match=f"one of 'consolidated.safetensors', '{INDEX}'"):
        gpuckpt.open(tmp_path)


def test_a_file_that_two_indexes_name(tmp_path):
    for stem in "ab":
        files = [f"{stem}.safetensors", "shared.safetensors"]
        write(tmp_path, files, f"{stem}.safetensors.index.json")
    assert list(gpuckpt.open(tmp_path / "b.safetensors")) == files
    for given in ("", "shared.safetensors"):
        with pytest.raises(CheckpointError, match=r"several.*'a\.safetensors\.index\.json', 'b"):
            gpuckpt.open(tmp_path / given)


def test_an_index_that_cannot_be_read_hides_no_part(tmp_path):
    write(tmp_path, LAYOUTS[3])
    (tmp_path / INDEX).write_text('{"weight_map": {')
    with pytest.raises(CheckpointError, match=r"index\.json: its JSON is damaged"):
        gpuckpt.open(tmp_path / "model.safetensors")


@pytest.mark.parametrize("is_there", [True, False])
@pytest.mark.parametrize("files", [LAYOUTS[0], LAYOUTS[1], LAYOUTS[4][:2]], ids=" ".join)
def test_an_index_that_omits_a_numbered_shard(tmp_path, files, is_there):
    present = files if is_there else files[:1]
    write(tmp_path, present, named=files[:1])
    for given in ["", INDEX, *present]:
        with pytest.raises(CheckpointError, match=f"the index omits '{files[1]}'"):
            gpuckpt.load(tmp_path / given)


@pytest.mark.parametrize("name", ["model-{}-of-12", "model-{:02}-of-12", "weights_{}_of_12.fp16"])
def test_short_numbers_without_an_index(tmp_path, name):
    files = [name.format(number) + ".safetensors" for number in range(1, 13)]
    write(tmp_path, files, None)
    for given in ("", files[0], files[-1]):
        assert sorted(gpuckpt.open(tmp_path / given)) == sorted(files)
    for file in files[1:]:
        (tmp_path / file).unlink()
    with pytest.raises(CheckpointError, match="the file is missing"):
        gpuckpt.load(tmp_path / files[0])


def test_whole_models_that_are_numbered_like_shards(tmp_path):
    for epoch in (3, 4):
        path = tmp_path / f"epoch-{epoch}-of-10.safetensors"
        save_file({"w": np.array(epoch)}, path)
        assert gpuckpt.load(path) == {"w": epoch}


def save_with(tf, path, format, name="w", value=1):
    path.parent.mkdir(exist_ok=True)
    if format == "tf":
        tf.raw_ops.SaveV2(
            prefix=str(path), tensor_names=[name], shape_and_slices=[""], tensors=[value]
        )
    else:
        tf.raw_ops.Save(filename=str(path), tensor_names=[name], data=[value])


@pytest.mark.parametrize("named", ["../best/model.ckpt", "{}/best/model.ckpt"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_state_file_that_may_mean_two_checkpoints(tf, tmp_path, format, named):
    run, best = tmp_path / "run", tmp_path / "best"
    save_with(tf, run / "model.ckpt", format, value=1)
    save_with(tf, best / "model.ckpt", format, value=2)
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{named.format(tmp_path)}"')
    assert tf.train.load_variable(str(run), "w") == 2
    both = r"names '.*best/model\.ckpt', but the folder has its own '.*run/model\.ckpt'"
    for call in (gpuckpt.open, gpuckpt.tf.latest_checkpoint):
        with pytest.raises(CheckpointError, match=both):
            call(run)
    save_with(tf, run / "model.ckpt", format, value=2)
    assert gpuckpt.load(run) == {"w": 2}


def test_the_hint_leads_to_the_checkpoint_that_a_state_file_names(tmp_path):
    gpuckpt.save(tmp_path / "run" / "m-1", {"w": 1})
    gpuckpt.save(tmp_path / "best" / "m-2", {"w": 2})
    (tmp_path / "run" / "checkpoint").write_text('model_checkpoint_path: "../best/m-2"')
    with pytest.raises(CheckpointError, match=r"open '.*best/m-2' to get that one"):
        gpuckpt.open(tmp_path / "run")


@pytest.mark.parametrize(
    ("files", "tensors"),
    [
        (["m.ckpt-1", "m.ckpt-2"], "ab"),
        (["model-100", "model-200"], "ab"),
        (["model_best", "model_last"], "aa"),
    ],
)
def test_a_pattern_does_not_merge_two_steps(tf, tmp_path, files, tensors):
    for file, name in zip(files, tensors):
        save_with(tf, tmp_path / file, "tf-v1", name)
    for call in (gpuckpt.open, gpuckpt.tf.TensorSliceReader):
        with pytest.raises(CheckpointError, match=f"several checkpoints.*{files[0]}.*{files[1]}"):
            call(tmp_path / "m*")


def test_a_pattern_does_not_merge_two_safetensors_models(tmp_path):
    save_file({"w": np.ones(2)}, tmp_path / "old.safetensors")
    save_file({"w": np.ones(3), "head": np.ones(2)}, tmp_path / "new.safetensors")
    with pytest.raises(CheckpointError, match="several checkpoints, which each hold 'w'"):
        gpuckpt.load(tmp_path / "*.safetensors", ["head"])


def test_a_pattern_still_joins_the_parts_of_one_save(tf, tmp_path):
    for part in (0, 1):
        tf.raw_ops.SaveSlices(
            filename=str(tmp_path / f"part-{part}"),
            tensor_names=["w"],
            shapes_and_slices=[f"2 {part},1"],
            data=[[part]],
        )
    assert gpuckpt.load(tmp_path / "part-*")["w"].tolist() == [0, 1]
