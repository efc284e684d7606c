"""`join`, and `open` of a list."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import gpuckpt
from gpuckpt import CheckpointError, Rule
from gpuckpt.api import replicas
from gpuckpt.api.checkpoint import catalog_of
from gpuckpt.engine.fingerprint import difference, fingerprint
from tests.servers import http_server, s3_server
from tests.support import (
    ROOT,
    assert_all_same,
    assert_same,
    cut,
    flip,
    random_region,
    random_shape,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WHOLE = {
    "q": values("float32", (24, 5)),
    "o": values("int16", (5, 24)),
    "norm": values("int32", (5,)),
}
AXES = {"q": 0, "o": 1}


def write(stem, format, arrays):
    """Return the path of a new checkpoint."""
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    if format == "safetensors":
        safetensors.numpy.save_file(arrays, stem := stem.with_name(stem.name + ".safetensors"))
    elif format == "dcp":
        dcp.save({name: torch.from_numpy(a) for name, a in arrays.items()}, checkpoint_id=stem)
    else:
        cuts = {name: [min(2, n) for n in a.shape] for name, a in arrays.items() if a.size > 1}
        gpuckpt.save(stem, arrays, format, partitions=cuts)
    return stem


def share(rank, count, whole=WHOLE, axes=AXES):
    return {n: np.split(a, count, axes[n])[rank] if n in axes else a for n, a in whole.items()}


def ranks(folder, count=3, format="safetensors", name="rank{}"):
    return [write(folder / name.format(r), format, share(r, count)) for r in range(count)]


@pytest.mark.parametrize("seed", range(6))
def test_random_cuts_in_mixed_formats(tmp_path, seed, device, chunks):
    rng = random.Random(seed)
    parts, whole, axes = [{} for _ in range(rng.randint(2, 4))], {}, {}
    for name in "abcdefgh":
        shape, dtype = random_shape(rng), rng.choice(["float32", "int8", "float16", "int64"])
        array = whole[name] = values(dtype, shape, name)
        holders = sorted(rng.sample(range(len(parts)), rng.randint(1, len(parts))))
        pieces = [array] * len(holders)
        if shape and rng.random() < 0.7:
            axis = axes[name] = rng.randrange(-len(shape), len(shape))
            edges = sorted(rng.randint(0, shape[axis]) for _ in holders[1:])
            pieces = np.split(array, edges, axis)
        for holder, piece in zip(holders, pieces):
            parts[holder][name] = piece
    formats = rng.sample(["safetensors", "tf", "tf-v1", "dcp"], len(parts))
    files = [write(tmp_path / format, format, own) for format, own in zip(formats, parts)]
    with gpuckpt.join(files, axes) as ckpt:
        assert_all_same(ckpt.load(device=device), whole)
        for name, array in whole.items():
            region = random_region(rng, array.shape)
            assert_same(ckpt.read(name, region, device=device), cut(array, region))
            assert_same(ckpt.read(name), array)
        ckpt.verify()


@pytest.mark.parametrize("format", ["safetensors", "tf", "dcp"])
def test_a_pattern_is_in_numeric_order_and_a_list_in_its_own(tmp_path, format):
    files = ranks(tmp_path, 12, format)
    assert_all_same(gpuckpt.join(tmp_path / "rank*", AXES).load(), WHOLE)
    backwards = np.concatenate(np.split(WHOLE["q"], 12)[::-1])
    assert_same(gpuckpt.join(files[::-1], AXES).read("q"), backwards)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("rank{}", 1),
        ("rank{}", 0),
        ("consolidated.{:02}", 0),
        ("tp{0}-gpu{0}", 1),
        ("tp-{:05}-of-00003", 2),
    ],
)
def test_a_gap_in_the_numbering(tmp_path, name, lost):
    files = ranks(tmp_path, name=name)
    assert_all_same(gpuckpt.join(tmp_path / "*", AXES).load(), WHOLE)
    (gone := files.pop(lost)).unlink()
    for given in (tmp_path / "*", files):
        with pytest.raises(CheckpointError, match=f"{gone.name}: the file is missing"):
            gpuckpt.join(given, AXES)


def test_the_last_of_two_ranks_does_not_pass_for_both(tmp_path):
    ranks(tmp_path, 2, name="consolidated.{:02}")[0].unlink()
    with pytest.raises(CheckpointError, match=r"consolidated\.00\.safetensors: the file is"):
        gpuckpt.join(tmp_path / "consolidated.*", AXES)


def test_many_ranks_hold_few_descriptors(tmp_path):
    for rank in range(100):
        write(tmp_path / f"rank{rank}", "safetensors", {"w": [rank]})
    before = len(os.listdir("/proc/self/fd"))
    with gpuckpt.join(tmp_path / "rank*", {"w": 0}) as ckpt:
        assert ckpt.read("w").tolist() == list(range(100))
        assert len(os.listdir("/proc/self/fd")) < before + 40
    assert len(os.listdir("/proc/self/fd")) <= before


def test_open_checkpoints_need_no_numbering_and_stay_open(tmp_path):
    opened = [gpuckpt.open(write(tmp_path / f"rank{2 * r}", "tf", share(r, 2))) for r in range(2)]
    with gpuckpt.join(opened, AXES) as ckpt:
        assert_all_same(ckpt.load(), WHOLE)
    assert_all_same(opened[1].load(), share(1, 2))


def test_ranks_with_several_files_each(tmp_path):
    for rank in range(2):
        own = share(rank, 2)
        write(tmp_path / f"model-rank-{rank}-part-0", "safetensors", {"q": own.pop("q")})
        last = write(tmp_path / f"model-rank-{rank}-part-1", "safetensors", own)
    assert_all_same(gpuckpt.join(tmp_path / "model-rank-*-part-*", AXES).load(), WHOLE)
    assert_all_same(gpuckpt.load(sorted(tmp_path.glob("*rank-1*"))), share(1, 2))
    assert_all_same(gpuckpt.join(tmp_path / "model-rank-1-*", {}).load(), share(1, 2))
    last.unlink()
    with pytest.raises(CheckpointError, match=f"{last.name}: the file is missing"):
        gpuckpt.join(tmp_path / "model-rank-*-part-*", AXES)


def test_pipeline_stages_that_reuse_names_are_not_joined_end_to_end(tmp_path):
    for stage in range(2):
        ranks(tmp_path, 2, name=f"mp_rank_{{:02}}_{stage:03}")
    with pytest.raises(CheckpointError, match=r"'q': .*one stage at a time"):
        gpuckpt.join(tmp_path / "mp_rank_*", AXES).read("q")
    assert_all_same(gpuckpt.join(tmp_path / "mp_rank_*_001.*", AXES).load(), WHOLE)


@pytest.mark.parametrize("formats", ["safetensors " * 3, "tf " * 3, "dcp " * 3, "tf dcp tf-v1"])
@pytest.mark.parametrize("at", [0, -1])
def test_one_bit_in_a_copy_is_an_error(tmp_path, formats, at, monkeypatch):
    monkeypatch.setattr(replicas, "_BATCH", 1 << 15)
    same, other = np.zeros((150, 150), "f4"), np.zeros((150, 150), "f4")
    other[at, at] = -0.0
    files = [
        write(tmp_path / f"r{rank}", format, {"w": other if rank == 2 else same, "same": same})
        for rank, format in enumerate(formats.split())
    ]
    for ckpt in (gpuckpt.join(files, {}), gpuckpt.open(files)):
        assert_same(ckpt.read("same"), same)
        for attempt in (ckpt.load, ckpt.verify, lambda c=ckpt: c.read("w", np.s_[1])):
            with pytest.raises(CheckpointError, match=r"r2.*'w': it differs from .*r0.*its axis"):
                attempt()


@pytest.mark.parametrize("format", ["tf", "dcp"])
def test_checksums_spare_the_comparison_and_verify_reads_every_copy(tmp_path, format, monkeypatch):
    files = ranks(tmp_path, 2, format)
    data = catalog_of(gpuckpt.open(files[1])).files[0].path
    with open(data, "rb") as file:
        flip(data, file.read().index(WHOLE["norm"][:2].tobytes()))
    monkeypatch.delattr(replicas, "_read")
    ckpt = gpuckpt.join(files, AXES)
    assert_all_same(ckpt.load(), WHOLE)
    with pytest.raises(CheckpointError, match="'norm': checksum mismatch"):
        ckpt.verify()


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ({"q": 2, "o": 1}, "'q': it cannot be joined along axis 2, as its rank is 2"),
        ({"q": 1, "o": 1}, r"'q': it is float32 \[8, 5\] here .* do not join along axis 1"),
        ({"o": 1}, r"'q': it is float32 \[8, 5\] here .*give its axis"),
        (AXES | {"nrom": 0}, "'nrom' matches no tensor; did you mean 'norm'"),
        ({"q": "0"}, "not an integer"),
        ({"(": 0}, "no regular expression"),
    ],
)
def test_bad_axes(tmp_path, axes, cause):
    files = [write(tmp_path / name, "tf", share(0, count)) for name, count in [("a", 2), ("b", 3)]]
    with pytest.raises((CheckpointError, ValueError), match=cause):
        gpuckpt.join(files, axes).load(["q"])


def test_bad_files(tmp_path):
    files = ranks(tmp_path)
    write(tmp_path / "other", "safetensors", WHOLE)
    for given, cause in [
        ([], "empty"),
        ([files[0], files[0]], "belong to one checkpoint"),
        (set(files), "not a set"),
        (tmp_path / "none*", "no file matches"),
        (tmp_path / "*", "differ in more than numbers"),
    ]:
        with pytest.raises((CheckpointError, TypeError, ValueError), match=cause):
            gpuckpt.join(given, AXES)


def test_a_list_goes_wherever_a_path_does(tmp_path):
    gpuckpt.save(tmp_path / "m.safetensors", WHOLE, shards=2, metadata={"alpha": "8"})
    files = [
        *sorted(tmp_path.glob("*.safetensors")),
        write(tmp_path / "x", "tf", {"x": np.ones(2)}),
    ]
    arrays = {name: np.empty_like(a) for name, a in (WHOLE | {"x": np.ones(2)}).items()}
    gpuckpt.restore(arrays, files)
    assert_all_same(arrays, WHOLE | {"x": np.ones(2)})
    assert_all_same(dict(gpuckpt.iterate(files)), arrays)
    assert gpuckpt.open(files).metadata["alpha"] == "8"


def test_fingerprints_tell_orders_axes_and_saves_apart(tmp_path):
    for rank in range(3):
        write(tmp_path / str(rank) / "m", "tf", {"w": values("int8", (4, 4), rank)})

    def catalog(order, axis):
        opened = [gpuckpt.open(tmp_path / rank / "m") for rank in order]
        return catalog_of(gpuckpt.join(opened, {"w": axis}))

    own = catalog("01", 0)
    others = [catalog("01", 0), catalog("10", 0), catalog("01", 1), catalog("02", 0)]
    found = [difference(own, fingerprint(own), fingerprint(other)) for other in others]
    assert list(map(bool, found)) == [False, True, True, True]


def test_remote_stores(tmp_path):
    files = ranks(tmp_path)
    with s3_server(tmp_path) as server:
        ckpt = gpuckpt.join(f"{server.url}/rank*", AXES, storage_options=server.options)
        assert_all_same(ckpt.load(), WHOLE)
    with http_server(tmp_path) as server:
        urls = [f"{server.url}/{file.name}" for file in files]
        for given in (urls, [urls[0], files[1], urls[2]]):
            assert_all_same(gpuckpt.join(given, AXES).load(), WHOLE)
        with pytest.raises(CheckpointError, match="give a list of their URLs"):
            gpuckpt.join(f"{server.url}/rank*", AXES)


def test_every_command_takes_the_axes(tmp_path, cli):
    ranks(tmp_path)
    (tmp_path / "axes.toml").write_text("q = 0\n")
    pattern, axes = tmp_path / "rank*", ["--axes", tmp_path / "axes.toml", "--axes", "o=-1"]
    out = tmp_path / "whole.safetensors"
    assert "[24, 5]" in cli("ls", pattern, *axes)[1]
    assert "[16:24, 0:5]  rank2.safetensors" in cli("show", pattern, "q", *axes)[1]
    assert "Loaded 3 tensors" in cli("load", pattern, *axes)[1]
    assert "OK: 3 tensors" in cli("verify", pattern, *axes)[1]
    assert cli("convert", pattern, out, *axes)[0] == 0
    assert_all_same(safetensors.numpy.load_file(out), WHOLE)
    assert cli("diff", pattern, out, *axes)[0] == 0
    assert cli("diff", out, pattern, "--axes-b", "q=0", "--axes-b", "o=1")[0] == 0
    status, _, err = cli("ls", pattern, "--axes", "q=0")
    assert (status, "'o': it differs" in err) == (1, True)
    assert cli("convert", pattern, tmp_path / "q", "--axes", "q=0", "--exclude", "o")[0] == 0


@pytest.mark.parametrize("suffix", ["safetensors", "pth"])
@pytest.mark.parametrize("version", [2, 3])
def test_metas_llama_layout(tmp_path, version, suffix):
    # As fairscale's layers cut them: column-parallel by outputs, and row-parallel by inputs.
    layer = {f"attention.w{x}": ((8, 8), int(x == "o")) for x in "qkvo"}
    layer |= {f"feed_forward.w{n}": ((12, 8), 0) for n in (1, 3)}
    layer |= {"feed_forward.w2": ((8, 12), 1)}
    layer |= {"attention_norm": ((8,), None), "ffn_norm": ((8,), None)}
    model = {f"layers.{n}.{name}": about for n in (0, 11) for name, about in layer.items()}
    model |= {"tok_embeddings": ((20, 8), int(version == 2)), "output": ((20, 8), 0)}
    whole = {f"{n}.weight": values("float16", shape, n) for n, (shape, _) in model.items()}
    axes = {f"{n}.weight": axis for n, (_, axis) in model.items() if axis is not None}
    for rank in range(4):
        own, stem = share(rank, 4, whole, axes), tmp_path / f"consolidated.{rank:02}"
        if suffix == "pth":
            torch.save({name: torch.tensor(array) for name, array in own.items()}, f"{stem}.pth")
        else:
            write(stem, suffix, own)
    layout = ROOT / "examples" / f"llama{version}_axes.toml"
    with gpuckpt.join(tmp_path / f"consolidated.*.{suffix}", layout) as ckpt:
        assert_all_same(ckpt.load(), whole)


def test_a_table_that_is_looked_up_by_mod_still_needs_its_rule(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        table = v1.get_variable("emb", (6, 2), partitioner=v1.fixed_size_partitioner(2))
        rows = v1.nn.embedding_lookup(table, v1.placeholder_with_default(np.arange(6), [None]))
        session.run(v1.global_variables_initializer())
        expected, files = session.run(rows), [v1.train.Saver().save(session, str(tmp_path / "m"))]
    files.append(write(tmp_path / "x", "safetensors", {"x": np.ones(2)}))
    arrays = {"emb": np.zeros((6, 2), "f4"), "x": np.zeros(2)}
    with pytest.raises(CheckpointError, match="partition_strategy='mod'"):
        gpuckpt.restore(arrays, files)
    gpuckpt.restore(arrays, files, [Rule("emb", partition_strategy="mod")])
    assert_same(arrays["emb"], expected)


CONVERT = """
import sys
from gpuckpt.cli import main
status = main(["convert", *sys.argv[1:], "--axes", "q=0", "--axes", "o=1"])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
sys.exit(status)
"""


def test_converting_takes_bounded_memory(tmp_path):
    block = np.broadcast_to(np.arange(1, 4097, dtype="f4"), (9000, 4096))  # 147 MB
    for rank in range(2):
        gpuckpt.save(tmp_path / f"rank{rank}.safetensors", dict.fromkeys(["q", "o", "same"], block))
    command = [sys.executable, "-c", CONVERT, tmp_path / "rank*", tmp_path / "out.safetensors"]
    peak = subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]
    assert int(peak) < 256 << 10
    with gpuckpt.open(tmp_path / "out.safetensors") as ckpt:
        assert_same(ckpt.read("o", np.s_[-1]), np.tile(block[0], 2))
    for file in tmp_path.iterdir():
        file.unlink()


def test_an_axes_file_as_people_save_it(tmp_path):
    for rank in range(2):
        gpuckpt.save(tmp_path / f"rank{rank}.safetensors", {"a.q": np.full(2, rank)})
    pattern, axes = tmp_path / "rank*", tmp_path / "axes.toml"
    axes.write_bytes(b"\xef\xbb\xbf'a.q' = 0\r\n")
    assert gpuckpt.join(pattern, axes).read("a.q").tolist() == [0, 0, 1, 1]
    for text in ("a.q = 0", r'"a\.q" = 0'):
        axes.write_text(text)
        with pytest.raises(CheckpointError, match=r"axes\.toml: .*single quotes"):
            gpuckpt.join(pattern, axes)


def test_a_list_in_the_order_of_its_text_or_its_folder_is_refused(tmp_path):
    files = ranks(tmp_path, 12)
    for accident in (sorted(files), list(tmp_path.iterdir())):
        if accident != files:
            with pytest.raises(CheckpointError, match="which is not that of the ranks"):
                gpuckpt.join(accident, AXES)


def test_the_last_ranks_cannot_be_left_out_by_mistake(tmp_path):
    files = ranks(tmp_path, 3)
    for some, left_out in [(files[0], 1), (files[:2], 2), ([files[2]], 0)]:
        with pytest.raises(CheckpointError, match=rf"rank{left_out}\.safetensors: .*is left out"):
            gpuckpt.join(some, AXES)
    assert gpuckpt.join(list(map(gpuckpt.open, files[:2])), AXES)["q"].shape == (16, 5)


def test_ranks_of_two_steps_or_with_a_part_missing_between_them(tmp_path):
    for rank, step in enumerate([7, 7, 8]):
        torch.save({"q": torch.ones(2), "step": step}, tmp_path / f"rank{rank}.pt")
    with pytest.raises(CheckpointError, match=r"rank2\.pt: its step is 8, and that of .* is 7"):
        gpuckpt.join(tmp_path / "rank*", {"q": 0})
    torch.save({"q": torch.ones(2)}, tmp_path / "rank2.pt")
    torch.save({"other": torch.ones(2)}, tmp_path / "rank1.pt")
    with pytest.raises(CheckpointError, match=r"rank1\.pt: tensor 'q': it is absent here"):
        gpuckpt.join(tmp_path / "rank*", {"q": 0}).read("q")
