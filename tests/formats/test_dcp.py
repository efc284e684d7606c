"""Both layouts of PyTorch DCP, as four real ranks write them."""

import io
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.api.checkpoint import catalog_of
from gpuckpt.catalog import RAW
from gpuckpt.cli import main
from gpuckpt.formats.pytorch import inert_pickle
from tests.ranks import on_ranks
from tests.servers import http_server
from tests.support import FIXTURES, assert_all_same, assert_same, flip, values

ARRAYS = {
    "rows": values("float32", (16, 40)),
    "columns": values("bfloat16", (6, 16)),
    "grid": values("int64", (5, 7, 3)),
    "uneven": values("float16", (9, 4)),
    "few": values("float8_e4m3fn", (2, 3)),
    "replicated": values("bool", (4,)),
    "scalar": values("int32", ()),
}
PAIRS = values("uint8", (5, 6))


def as_torch(array):
    kind = getattr(torch, array.dtype.name)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=kind).reshape(array.shape)


def save_on_each_rank(folder):
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    axes = {"rows": [0], "columns": [1], "grid": [1, 0], "uneven": [0], "few": [0]}
    state = {name: as_torch(array) for name, array in ARRAYS.items()}
    for name, cut in axes.items():
        mesh = square if cut[1:] else line
        state[name] = distribute_tensor(state[name], mesh, [*map(Shard, cut)], src_data_rank=None)
    dcp.save({**state, "extra": {"step": 7}}, checkpoint_id=folder / "dcp")
    for name, files in [("hf", None), ("hf2", {name: 1 + (name == "rows") for name in state})]:
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), files, save_distributed=True)
        dcp.save(state, storage_writer=writer)
    for name in ("alone", "inner", "alone-inner"):
        format = SerializationFormat["SAFETENSORS" if "inner" in name else "TORCH_SAVE"]
        writer = dcp.FileSystemWriter(folder / name, serialization_format=format)
        dcp.save({**state, "step": 7}, storage_writer=writer, use_collectives="alone" not in name)
        rank = torch.distributed.get_rank()
        own = {"seed": torch.tensor([rank // 3]), "offset": rank, "same": torch.ones(2)}
        writer = dcp.FileSystemWriter(folder / f"own-{name}", serialization_format=format)
        dcp.save(own, storage_writer=writer, use_collectives=False)
    save_with_unwritten_files(folder, state)

    codes = distribute_tensor(as_torch(PAIRS), square, [Shard(0), Shard(1)], src_data_rank=None)
    packed = DTensor.from_local(
        codes.to_local().view(torch.float4_e2m1fn_x2),
        square,
        codes.placements,
        shape=codes.shape,
        stride=codes.stride(),
    )
    dcp.save({"w": packed}, checkpoint_id=folder / "fp4")
    writer = dcp.FileSystemWriter(folder / "fp4-inner", serialization_format=format)
    dcp.save({"w": packed}, storage_writer=writer)
    expected = codes.to_local().clone()
    codes.to_local().zero_()
    gpuckpt.torch.restore({"w": packed}, folder / "fp4")
    assert torch.equal(codes.to_local(), expected)


def save_with_unwritten_files(folder, state):
    rank, rows = torch.distributed.get_rank(), {"rows": state["rows"]}
    expert, norm = {"grid": as_torch(ARRAYS["grid"])}, {"replicated": state["replicated"]}
    cases = {
        "expert": (rows | (expert if rank == 2 else {}), {"rows": 1, "grid": 2}),
        "norm": (rows | norm, {"rows": 1, "replicated": 2}),
        "tied": (rows, {"rows": 1, "lm_head": 2}),
        "idle": ([{}, expert, {}, norm][rank], None),
    }
    for name, (own, files) in cases.items():
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), files, save_distributed=True)
        dcp.save(own, storage_writer=writer)
    own, files = cases["tied"]
    writer = dcp.HuggingFaceStorageWriter(
        str(folder / "tied-consolidated"), files, save_distributed=True, enable_consolidation=True
    )
    dcp.save(own, storage_writer=writer)
    if rank == 0:
        writer = dcp.HuggingFaceStorageWriter(str(folder / "tied-whole"), {"grid": 1, "lm_head": 2})
        dcp.save(expert, storage_writer=writer, no_dist=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    on_ranks(4, save_on_each_rank, folder)
    return folder


@pytest.fixture
def copy(written, tmp_path):
    return lambda name: shutil.copytree(written / name, tmp_path / name)


@pytest.mark.parametrize("layout", ["dcp", "hf", "hf2", "alone", "inner", "alone-inner"])
def test_every_sharding(written, layout, device, chunks):
    with gpuckpt.open(written / layout) as ckpt:
        assert_all_same(ckpt.load(ARRAYS, device), ARRAYS)
        assert_same(
            ckpt.read("grid", np.s_[1:4, 2:6, 1], device=device), ARRAYS["grid"][1:4, 2:6, 1]
        )
        assert ckpt["rows"].shape_is_inferred == layout.startswith("hf")
        assert ckpt.has_checksums == (layout in ("dcp", "alone"))
        ckpt.verify()


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("expert", ["rows", "grid"]),
        ("norm", ["rows", "replicated"]),
        ("tied", ["rows"]),
        ("idle", ["grid", "replicated"]),
        ("tied-whole", ["grid"]),
        ("tied-consolidated", ["rows"]),
    ],
)
def test_files_that_torch_had_nothing_to_write_in(written, cli, case, names):
    assert_all_same(gpuckpt.load(written / case), {name: ARRAYS[name] for name in names})
    assert cli("verify", written / case)[0] == 0


@pytest.mark.parametrize("layout", ["own-alone", "own-inner"])
def test_ranks_that_saved_different_values_under_one_name(written, layout):
    with gpuckpt.open(written / layout) as ckpt:
        assert ckpt.read("same").tolist() == [1, 1]
        for name, rank in [("seed", 3), ("offset", 1)]:
            with pytest.raises(CheckpointError, match=rf"__{rank}_0.distcp.*'{name}': it differs"):
                ckpt.read(name)


def test_ranks_metadata_without_a_listing(written):
    with http_server(written) as server:
        assert_all_same(gpuckpt.load(f"{server.url}/alone/__0_0.distcp", ARRAYS), ARRAYS)
        server.faults.forbidden = "__2.metadata"
        with pytest.raises(CheckpointError, match=r"__2\.metadata: the server answers 403"):
            gpuckpt.open(f"{server.url}/alone/__0_0.distcp")


def test_a_safetensors_part_from_another_rank(copy):
    folder = copy("alone-inner")
    shutil.copy(folder / "__0_0.distcp", folder / "__1_0.distcp")
    with pytest.raises(CheckpointError, match=r"'rows': it lacks the float32 slice \[4:8"):
        gpuckpt.load(folder, ["rows"])


@pytest.mark.parametrize("layout", ["fp4", "fp4-inner"])
def test_packed_float4(written, layout, device, chunks):
    codes = np.stack([PAIRS & 15, PAIRS >> 4], -1).reshape(5, 12)
    expected = codes.view(values("float4_e2m1fn", ()).dtype)
    with gpuckpt.open(written / layout) as ckpt:
        assert_same(ckpt.read("w", device=device), expected)
        assert_same(ckpt.read("w", np.s_[1:4, 3:9], device=device), expected[1:4, 3:9])
        assert torch.equal(gpuckpt.torch.load(ckpt)["w"].view(torch.uint8), as_torch(PAIRS))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_plain_values_are_shown_as_values(tmp_path, cli):
    for step, rate in [(7, 0.5), (8, 0.501)]:
        state = {"step": step, "lr": rate, "betas": (0.9, None), "run": "a\x1b", "w": torch.ones(2)}
        dcp.save(state | {"bomb": Bomb(str(tmp_path / "ran"))}, checkpoint_id=tmp_path / str(step))
    old, new = tmp_path / "7", tmp_path / "8"
    notes = {
        line.split()[0]: line.partition("value ")[2] for line in cli("ls", old)[1].splitlines()
    }
    shown = [notes[name] for name in ("step", "lr", "betas", "run", "bomb", "w")]
    assert shown == ["7", "0.5", "(0.9, None)", "'a\\x1b'", "", ""]
    records = json.loads(cli("ls", old, "--json")[1])["tensors"]
    assert [each["value"] for each in records if "value" in each] == [[0.9, None], 0.5, "a\x1b", 7]
    assert cli("show", old, "lr")[1].endswith("\nvalue 0.5\n")
    differences = "lr: 0.5 became 0.501\nstep: 7 became 8\n2 of 6 tensors differ\n"
    assert cli("diff", old, new)[:2] == (1, differences)
    assert cli("diff", old, new, "--rtol", "0.01", "--exclude", "step")[0] == 0
    assert not (tmp_path / "ran").exists()
    (old / "__0_0.distcp").unlink()
    assert cli("ls", old)[0] == 0


def test_any_file_opens_the_whole(written):
    for file in (file for name in ("dcp", "hf2", "alone") for file in (written / name).iterdir()):
        assert gpuckpt.open(file)["rows"].shape == (16, 40)


def test_an_index_of_one_ranks_files_does_not_shrink_the_tensors(copy):
    folder = copy("hf")
    first, index = min(folder.iterdir()), folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"rows": first.name}}))
    for given in (folder, index, max(folder.iterdir())):
        assert_all_same(gpuckpt.load(given), ARRAYS)


def test_other_entries_come_as_bytes(written):
    stored = gpuckpt.open(written / "dcp").read("extra.step").item()
    assert torch.load(io.BytesIO(stored)) == 7


def test_the_cli_marks_what_cannot_be_checked(written, capsys):
    assert main(["ls", str(written / "hf")]) == main(["verify", str(written / "hf")]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("shape inferred", "structure only", "6 shapes inferred"))


@pytest.mark.parametrize("command", ["verify", "load"])
def test_the_cli_says_that_a_file_from_another_step_would_pass(written, cli, command):
    assert (
        "Not checked: that its 4 files come from the same save" in cli(command, written / "dcp")[1]
    )
    assert "Not checked" not in cli(command, FIXTURES / "tf")[1]
    assert "Not checked" in cli(command, FIXTURES / "tf-v1")[1]


@pytest.mark.parametrize(
    ("layout", "lost", "cause"),
    [
        ("dcp", "__3_0.distcp", "is missing"),
        ("dcp", ".metadata", "is missing"),
        ("hf", "shard-00001*", r"shard-00001-\*: the file is missing"),
        ("hf", "shard-00003*", r"shard-00003-\*: the file is missing"),
        ("hf", "shard-00004*", "no slice covers"),
        ("hf2", "shard-00002-model-00002*", "shard-00002-model-00002-of-00002.safetensors is"),
        ("alone", "__1.metadata", r"__1\.metadata: the file is missing"),
        ("alone", "__3.metadata", r"__3\.metadata: the file is missing"),
        ("alone", "__3*", "no slice covers"),
        ("alone", "__2_0.distcp", "is missing"),
        ("inner", "__2_0.distcp", "is missing"),
        (
            "hf2",
            "shard-00004-model-00002*",
            "shard-00004-model-00002-of-00002.safetensors is missing",
        ),
    ],
)
def test_a_lost_shard_is_refused_wherever_it_shows(copy, layout, lost, cause):
    folder = copy(layout)
    for file in folder.glob(lost):
        file.unlink()
    with pytest.raises(CheckpointError, match=cause):
        gpuckpt.load(folder)


def test_a_target_shows_a_lost_last_shard(copy):
    folder = copy("hf")
    next(folder.glob("shard-00004*")).unlink()
    with pytest.raises(CheckpointError, match=r"\[12, 40\] does not fit.*a shard is lost"):
        gpuckpt.restore({"rows": np.zeros((16, 40), "f4")}, folder, strict=False)
    assert gpuckpt.convert(folder, folder.parent / "out", include="rows").inferred == ["rows"]


def test_a_flipped_value_fails_its_crc32(copy, device, chunks):
    file = copy("dcp") / "__1_0.distcp"
    flip(file, file.read_bytes().index(ARRAYS["rows"][7].tobytes()))
    with pytest.raises(CheckpointError, match=r"__1_0\.distcp: tensor 'rows': checksum mismatch"):
        gpuckpt.open(file).read("rows", np.s_[4], device=device)


def test_every_flip_of_the_archives(tmp_path):
    shutil.copytree(FIXTURES / "dcp", tmp_path, dirs_exist_ok=True)
    expected = gpuckpt.load(tmp_path, ["t", "f"])
    assert expected["t"].tolist() == [[0, 3], [1, 4], [2, 5]]
    file, refused = tmp_path / "__0_0.distcp", 0
    for at in range(file.stat().st_size):
        flip(file, at, 1)
        try:
            assert_all_same(gpuckpt.load(tmp_path, ["t", "f"]), expected)
        except CheckpointError:
            refused += 1
        flip(file, at, 1)
    assert refused > 400


VIEWS = {
    "permuted": lambda t: t.permute(2, 0, 1),
    "offset": lambda t: t[2:],
    "gaps": lambda t: t[1:, ::2, 3:9].transpose(0, 1),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("view", VIEWS)
def test_storage_offsets_and_strides(tmp_path, view, checksums, device, chunks, monkeypatch):
    tensor = VIEWS[view](torch.arange(900.0).reshape(6, 10, 15))
    monkeypatch.setattr(torch.Tensor, "clone", lambda self: self)  # DCP would compact the view
    torch.serialization.set_crc32_options(checksums)
    try:
        dcp.save({"w": tensor}, checkpoint_id=tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    with gpuckpt.open(tmp_path) as ckpt:
        assert catalog_of(ckpt).piece(0, 0)[1:] != (0, tensor.nbytes, RAW)
        for region in (..., np.s_[1:3, 2, 1:]):
            for verify in (True, False):
                assert_same(
                    ckpt.read("w", region, device=device, verify=verify), tensor.numpy()[region]
                )
        assert ckpt.has_checksums == checksums


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_runs_nothing_and_unknown_classes_are_inert(tmp_path, protocol):
    shutil.copytree(FIXTURES / "dcp", tmp_path / "c")
    metadata = pickle.loads((tmp_path / "c" / ".metadata").read_bytes())
    metadata.mcore_data = {"x": [Bomb(str(tmp_path / "ran")), {1.5, -(2**70)}, frozenset(), b"b"]}
    stored = pickle.dumps(metadata, protocol).replace(b"pathlib", b"no_such")
    (tmp_path / "c" / ".metadata").write_bytes(stored)
    assert gpuckpt.load(tmp_path / "c")["t"].shape == (3, 2)
    assert not (tmp_path / "ran").exists()


def test_pickles_that_would_harm_pythons_unpickler():
    with pytest.raises(CheckpointError, match="more memory than its limit"):
        inert_pickle.loads(b"Nr\xff\xff\xff\x7f.")  # a memo of 32 GiB
    assert inert_pickle.loads(b"}N" + b"\x85" * 500_000 + b"Ns.").items[1] is None
    for stored in (b"\x8e" + b"\xff" * 8, b"ios\nsystem\n.", b""):
        with pytest.raises(CheckpointError, match="a pickle is damaged"):
            inert_pickle.loads(stored)


@pytest.mark.parametrize("name", [b"../_0.distcp", b"/etc/hostnam", b"http://x/y.z"])
def test_a_file_name_cannot_leave_the_folder(tmp_path, name):
    stored = (FIXTURES / "dcp" / ".metadata").read_bytes().replace(b"__0_0.distcp", name)
    (tmp_path / ".metadata").write_bytes(stored)
    with pytest.raises(CheckpointError, match="not the name of a file in the checkpoint's folder"):
        gpuckpt.open(tmp_path)
