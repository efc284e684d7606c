import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.cli import main
from tests import oracle
from tests.fixtures import contents
from tests.support import (
    FIXTURES,
    FORMATS,
    ROOT,
    V1_TYPES,
    V2_TYPES,
    assert_all_same,
    assert_same,
    cast,
    flip,
    values,
)


@pytest.fixture(params=["usual", "small"])
def windows(request, monkeypatch, limit):
    if request.param == "small":
        limit(window=200)
        monkeypatch.setattr("gpuckpt.catalog.sources.Source.blocks.__defaults__", (48,))


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("format", [*FORMATS, "safetensors"])
def test_between_formats(tmp_path, source, format, windows):
    stored = contents(source)
    lacking = {
        "tf": [],
        "tf-v1": [kind for kind in V2_TYPES if kind not in V1_TYPES],
        "safetensors": [
            "string",
            "complex128",
            "float8_e4m3b11fnuz",
            "float4_e2m1fn",  # the fixture has an odd number of them
            *["int4", "uint4", "int2", "uint2"],
        ],
    }
    out = [name for name, (kind, _, _) in stored.items() if kind in lacking[format]]
    options = {"format": format, "shards": 2, "exclude": [re.escape(name) for name in out]}
    report = gpuckpt.convert(FIXTURES / source, tmp_path / "m", **options)
    arrays = {name: array for name, (_, array, _) in stored.items() if name not in out}
    assert_all_same(gpuckpt.load(tmp_path / "m"), arrays)
    assert (report.dropped, report.skipped) == (sorted(out), {})
    if format != "safetensors":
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
    with pytest.raises(CheckpointError, match=r"'1/qk' .*nothing fills \[4:8, 0:3\]"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "out", rules)
    arrays = {f"{layer}/qk": np.zeros((8, 3), "f4") for layer in (0, 1)}
    with pytest.raises(CheckpointError, match=r"'1/qk' .*nothing fills \[4:8, 0:3\]"):
        gpuckpt.restore(arrays, tmp_path / "m", rules)
    assert gpuckpt.restore(arrays, tmp_path / "m", rules, strict=False).resized == ["1/qk"]
    with pytest.raises(CheckpointError, match="does not fit"):
        gpuckpt.convert(tmp_path / "m", tmp_path / "out", [Rule("1/q", into="[0:8]")])


def test_a_cast_to_what_the_format_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="V1 has no bfloat16; choose another dtype"):
        gpuckpt.convert(FIXTURES / "tf-v1", tmp_path / "m", dtype="bfloat16", format="tf-v1")
    assert not list(tmp_path.iterdir())


def remedies(message):
    return [shlex.split(found) for found in re.findall(r"--\w+ (?:'[^']*'|[^\s,]+)", message)]


@pytest.mark.parametrize(("others", "wide"), [({}, "float32"), ({"d": 0.1}, "float64")])
def test_a_good_checkpoint_is_not_replaced_by_an_empty_one(cli, tmp_path, others, wide):
    source, good = tmp_path / "in.safetensors", tmp_path / "good.ckpt"
    gpuckpt.save(source, {"w": np.array([1.5, 3e38], "bfloat16"), **others})
    gpuckpt.save(good, {"old": 1}, "tf-v1")
    command = "convert", source, good, "--format", "tf-v1", "--overwrite"
    status, _, err = cli(*command)
    assert (status, list(gpuckpt.open(good))) == (2, ["old"])
    assert f"{source}: tensor 'w': V1 has no bfloat16" in err
    assert remedies(err) == [["--dtype", wide], ["--format", "tf"]] + [["--exclude", "w"]] * len(
        others
    )
    assert cli(*command, "--exclude", ".*")[0] == 2
    for remedy in remedies(err)[:2]:
        assert cli(*command, *remedy)[0] == 0
        assert cli("diff", source, good, "--ignore-dtype")[0] == 0


@pytest.mark.parametrize(
    "names",
    [["a.b"], ["-x y", "a\n\udcff"], [f"layer.{i}.text" for i in range(500)], list("0123")],
    ids=["dot", "odd", "many", "like others"],
)
def test_the_offered_exclusion_leaves_out_only_what_cannot_be_held(cli, tmp_path, names):
    gpuckpt.save(tmp_path / "in", {"a_b": 1, "4": 2} | dict.fromkeys(names, "text"))
    command = "convert", tmp_path / "in", tmp_path / "out.safetensors"
    status, _, err = cli(*command)
    assert status == 2
    assert cli(*command, *remedies(err)[-1])[0] == 0
    assert list(gpuckpt.open(tmp_path / "out.safetensors")) == ["4", "a_b"]


def test_no_exclusion_is_offered_that_would_fail(tmp_path):
    gpuckpt.save(tmp_path / "in", {"s": "text", "w": 1})
    with pytest.raises(CheckpointError, match=r"'t': safetensors has no string.*drop the sources"):
        gpuckpt.convert(tmp_path / "in", tmp_path / "out.safetensors", Rule("s", "t"))


@pytest.mark.parametrize("shards", [1, 2])
def test_metadata_is_kept(tmp_path, shards):
    metadata = {"format": "mlx", "alpha": "16", "note": "é"}
    save_file({"a": np.ones(2), "b": np.ones(2)}, tmp_path / "in.safetensors", metadata)
    gpuckpt.convert(
        tmp_path / "in.safetensors", tmp_path / "out", format="safetensors", shards=shards
    )
    found = [safe_open(path, "np").metadata() for path in tmp_path.glob("out/*.safetensors")]
    assert found == [metadata] * shards
    gpuckpt.convert(tmp_path / "out", tmp_path / "new.safetensors", metadata={"alpha": "8"})
    assert safe_open(tmp_path / "new.safetensors", "np").metadata() == {
        "format": "pt",
        "alpha": "8",
    }


@pytest.mark.parametrize("format", FORMATS)
def test_metadata_is_dropped_only_on_request(cli, tmp_path, format):
    save_file({"a": np.ones(2)}, tmp_path / "lora.safetensors", {"format": "pt", "alpha": "16"})
    save_file({"a": np.ones(2)}, tmp_path / "plain.safetensors", {"format": "pt"})
    command = "convert", tmp_path / "lora.safetensors", tmp_path / "out", "--format", format
    status, _, err = cli(*command)
    assert (status, "its metadata 'alpha' would be lost" in err) == (2, True)
    assert cli(*command, "--drop-metadata")[0] == 0
    assert gpuckpt.convert(tmp_path / "plain.safetensors", tmp_path / "m", format=format).restored
