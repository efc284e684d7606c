import os
import re
import subprocess
import sys

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.cli import main
from tests import oracle
from tests.fixtures import contents
from tests.support import FIXTURES, FORMATS, ROOT, assert_all_same, assert_same, cast, flip, values


@pytest.fixture(params=["usual", "small"])
def windows(request, monkeypatch):
    if request.param == "small":
        monkeypatch.setattr("gpuckpt.contents.WINDOW_BYTES", 200)
        monkeypatch.setattr("gpuckpt.sources.Source.blocks.__defaults__", (48,))


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("format", [*FORMATS, "safetensors"])
def test_between_formats(tmp_path, source, format, windows):
    report = gpuckpt.convert(FIXTURES / source, tmp_path / "m", format=format, shards=2)
    arrays = {name: array for name, (_, array, _) in contents(source).items()}
    assert_all_same(gpuckpt.load(tmp_path / "m"), {name: arrays[name] for name in report.restored})
    assert {*report.restored, *report.skipped} == arrays.keys()
    if format == "safetensors":
        assert "'whole/string': safetensors has no string" in str(report)
    elif format == "tf" or source == "tf-v1":
        assert not report.skipped
        assert gpuckpt.open(tmp_path / "m")["whole/qint8"].stored_dtype == "qint8"


def test_rules_filters_casts_and_partitions(tf, tmp_path, windows):
    q, k, emb = (values("float32", (6, 9), seed) for seed in "qke")
    stored = {"q": q, "k": k, "emb": emb, "emb/Adam": emb, "junk": 1, "step": 5}
    gpuckpt.save(tmp_path / "in", stored, partitions={"q": (2, 2)})
    rules = [
        Rule("q", "qk", permute=(1, 0), into="part 0 of 2 along axis 1"),
        Rule("k", "qk", permute=(1, 0), into="[:, 6:12]"),
        Rule("emb", vocab=(list("abcdef"), list("fzab")), fill=0),
    ]
    options = {"exclude": "j.*", "drop_optimizer": True, "partitions": {"qk": (2, 3)}}
    report = gpuckpt.convert(tmp_path / "in", tmp_path / "out", rules, "bfloat16", **options)
    assert (list(report.restored), report.dropped) == (["emb", "qk", "step"], ["emb/Adam", "junk"])
    for name, array in [
        ("qk", np.hstack([q.T, k.T])),
        ("emb", np.stack([emb[5], np.zeros(9, "f4"), emb[0], emb[1]])),
    ]:
        assert_same(
            oracle.read(tf, tmp_path / "out", name, "bfloat16"),
            cast(array, "bfloat16"),
            nan_bits=False,
        )
    assert len(gpuckpt.open(tmp_path / "out")["qk"].slices) == 6


def test_nothing_is_lost_or_left_behind(tmp_path, windows):
    gpuckpt.save(tmp_path / "in", {"a": np.ones(100), "b": np.ones(100)})
    gpuckpt.save(tmp_path / "taken", {})
    (tmp_path / "link").symlink_to(tmp_path)
    before = sorted(os.listdir(tmp_path))
    for name, options, cause in [
        ("taken", {}, "already exists"),
        ("taken", {"dry_run": True}, "already exists"),
        ("in", {"overwrite": True}, "part of the source"),
        ("link/in", {"overwrite": True, "format": "tf-v1"}, "part of the source"),
        ("out", {"include": "c"}, "'c' matches nothing"),
        ("out", {"rules": [Rule("c", "d")]}, "matches nothing"),
        ("out", {"rules": [Rule("a", "b")]}, "the same place"),
        ("out", {"rules": [Rule("a", into="part 0 of 2")]}, "cover only a part"),
        ("out", {"rules": [Rule("a", resize=True)]}, "need a destination"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            gpuckpt.convert(tmp_path / "in", tmp_path / name, **options)
    assert (
        len(gpuckpt.convert(tmp_path / "in", tmp_path / "new" / "out", dry_run=True).restored) == 2
    )
    flip(tmp_path / "in.data-00000-of-00001", -1)
    with pytest.raises(CheckpointError, match="'b': checksum mismatch"):
        gpuckpt.convert(tmp_path / "in", tmp_path / "out.safetensors")
    assert sorted(os.listdir(tmp_path)) == before


def test_memory_is_bounded_for_a_tensor_of_600_mb(tmp_path):
    array = np.lib.stride_tricks.as_strided(np.arange(25_000, dtype="f4"), (12_500, 12_000), (4, 4))
    gpuckpt.save(tmp_path / "in", {"w": array}, partitions={"w": (1, 3)})
    (tmp_path / "r.toml").write_text("[[rule]]\nsource = 'w'\npermute = [1, 0]")
    code = "import gpuckpt.cli as c; print(c.main(), open('/proc/self/status').read())"
    for command in ("convert", "diff"):
        arguments = [
            command,
            tmp_path / "in",
            tmp_path / "out.safetensors",
            "--rules",
            tmp_path / "r.toml",
        ]
        out = subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=ROOT, text=True)
        assert "\n0 Name:" in out
        assert int(re.search(r"VmHWM:\s*(\d+)", out)[1]) < 400 << 10
    assert_same(gpuckpt.open(tmp_path / "out.safetensors").read("w", np.s_[-3:]), array.T[-3:])
    for file in tmp_path.iterdir():
        file.unlink()


def test_transformers_loads_a_converted_folder(tmp_path):
    import torch
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2Model(config)
    gpuckpt.save(tmp_path / "in", {f"model/{n}": w.numpy() for n, w in model.state_dict().items()})
    (tmp_path / "r.toml").write_text("[[rule]]\nsource = 'model/(.*)'\ntarget = '\\1'")
    options = ["--format", "safetensors", "--shards", "3", "--rules", str(tmp_path / "r.toml")]
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), *options]) == 0
    config.save_pretrained(tmp_path / "out")
    found = transformers.GPT2Model.from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(found[name], weight) for name, weight in model.state_dict().items())


@pytest.mark.parametrize("places", [["[0:4]", "[4:8]"], ["0,4:-", "4,4:-"]])
def test_a_fused_tensor_without_its_last_part_is_refused(tmp_path, places):
    gpuckpt.save(tmp_path / "m", dict.fromkeys(["0/q", "0/k", "1/q"], np.ones((4, 3), "f4")))
    rules = [Rule(rf"(\d)/{n}", r"\1/qk", into=place) for n, place in zip("qk", places)]
    with pytest.raises(CheckpointError, match=r"'1/qk' lacks the part that the rule for '.*/k'"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "out", rules)
    arrays = {f"{layer}/qk": np.zeros((8, 3), "f4") for layer in (0, 1)}
    with pytest.raises(CheckpointError, match="'1/qk' lacks the part"):
        gpuckpt.restore(arrays, tmp_path / "m", rules)
    assert gpuckpt.restore(arrays, tmp_path / "m", rules, strict=False).resized == ["1/qk"]
    with pytest.raises(CheckpointError, match="does not fit"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "out", [Rule("1/q", into="[0:8]")])


def test_a_cast_to_what_the_format_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="V1 has no bfloat16; choose another dtype"):
        gpuckpt.convert(FIXTURES / "tf-v1", tmp_path / "m", dtype="bfloat16", format="tf-v1")
    assert not list(tmp_path.iterdir())
