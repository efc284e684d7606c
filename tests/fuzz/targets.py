"""Fuzz targets for every parser. `python -m tests.fuzz TARGET SECONDS` runs one under atheris.

An input is parts joined by a separator. A target builds files from the parts and computes their
checksums afresh, so that mutations reach the code behind them. It must then either read the
files or raise CheckpointError.
"""

import contextlib
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple

import cramjam

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.core import dtypes
from gpuckpt.core.crc import crc32c, mask
from gpuckpt.formats.pytorch import torch_file
from gpuckpt.formats.tensorflow import graph, object_graph, table
from gpuckpt.formats.tensorflow.slices import FULL
from gpuckpt.pb.checkpoint_pb2 import TrackableObjectGraph
from gpuckpt.pb.graph_pb2 import GraphDef
from gpuckpt.storage.files import File, MemoryFile
from gpuckpt.tf import make_tensor_proto
from tests import handmade
from tests.support import FIXTURES, assert_same, values

SEPARATOR = b"<|>"
KINDS = ["float32", "float16", "int64", "bool", "string", "complex64"]


class Target(NamedTuple):
    seeds: Callable  # takes a folder, and yields lists of parts
    build: Callable  # takes a folder and parts, and returns the path to open
    rounds: int = 2000  # in the test suite


def run(target, folder, data):
    limit, graph.MAX_FILLED = graph.MAX_FILLED, 1 << 22  # to stay under the memory cap
    expanded, torch_file.MAX_EXPANDED = torch_file.MAX_EXPANDED, 1 << 22
    try:
        with contextlib.suppress(CheckpointError):
            _read_everything(target.build(folder, data.split(SEPARATOR)))
    finally:
        graph.MAX_FILLED, torch_file.MAX_EXPANDED = limit, expanded


def _read_everything(path):
    with gpuckpt.open(path) as ckpt:
        sought = None
        with contextlib.suppress(CheckpointError):
            sought = ckpt.read("w", device="cpu", verify=False) if ckpt.format == "tf" else None
        with contextlib.suppress(CheckpointError):
            ckpt.verify()
        infos, _ = ckpt.survey()
        # A tensor that was found without the listing must be the one that the listing has.
        if sought is not None:
            with _must_succeed("only the listing refuses it"):
                assert_same(ckpt.read("w", device="cpu", verify=False), sought)
        for info in infos:
            for region in [None, tuple(slice(1, None) for _ in info.shape)]:
                with contextlib.suppress(CheckpointError):
                    array = ckpt.read(info.name, region, device="cpu", verify=False)
                    assert region or array.shape == info.shape
            with contextlib.suppress(CheckpointError):
                (loaded,) = ckpt.load([info.name], "cpu", verify=False).values()
                # A lone read makes no plan, and must give the same result.
                with _must_succeed("only a lone read refuses it"):
                    assert_same(loaded, ckpt.read(info.name, device="cpu", verify=False))


@contextlib.contextmanager
def _must_succeed(message):
    try:
        yield
    except CheckpointError as error:
        raise AssertionError(message) from error


def _table(mode, blocks):
    """Build a table around blocks: raw, compressed by us, or taken to be compressed already."""
    mode = mode[0] % 4 if mode else 0
    if mode == 3:
        return _repaired(b"".join(blocks))
    keyed = []
    for number, block in enumerate(blocks):
        key = b"\xff" * (number + 1)
        with contextlib.suppress(CheckpointError, IndexError):
            key = table._entries(block).keys[-1]
        keyed.append((key, block))
    return handmade.raw_table(
        keyed, min(mode, 1), cramjam.snappy.compress_raw if mode == 1 else bytes
    )


def _repaired(stored):
    """Take the bytes as a whole table, and make every checksum that its handles reach right."""
    data = bytearray(stored)

    class Repairing(table.Table):
        def _extent(self, offset, size):
            end = offset + size + 1
            data[end : end + 4] = struct.pack("<I", mask(crc32c(data[offset:end], 0)))
            return super()._extent(offset, size)

    with contextlib.suppress(CheckpointError):
        Repairing(MemoryFile("", data)).read_all()
    return bytes(data)


def _table_seeds(path):
    block = handmade.block(zip(*table.Table(File(str(path))).read_all().items()))
    yield [b"\0", block]
    yield [b"\1", block]
    yield [b"\2", bytes(cramjam.snappy.compress_raw(block))]
    yield [b"\3", path.read_bytes()]


def _save_each(folder, format, kinds):
    for kind in kinds:
        tensors = {"w": values(kind, (4, 3)), "s": values(kind, ())}
        gpuckpt.save(folder / "seed", tensors, format, partitions={"w": (2, 2)}, overwrite=True)
        yield folder / "seed"


def _v1_seeds(folder):
    for path in _save_each(folder, "tf-v1", KINDS):
        yield from _table_seeds(path)
    unusual = {
        "a": ("int32", (3,), {(FULL,): b"\x38\x05" + handmade.sized(7, b"\1\2")}),
        "b": ("string", (2,), {(FULL,): handmade.sized(4, b"\1\1ab")}),
    }
    yield from _table_seeds(handmade.write_v1(folder / "seed", unusual))


def _build_v1(folder, parts):
    (folder / "v1").write_bytes(_table(parts[0], parts[1:]))
    return folder / "v1"


def _v2_seeds(folder):
    def parts():
        data = (folder / "seed.data-00000-of-00001").read_bytes()
        return ([data, *seed] for seed in _table_seeds(folder / "seed.index"))

    for _ in _save_each(folder, "tf", [*KINDS, "int4"]):
        yield from parts()
    data = b"\2ab1234\1c5678"
    for order in (0, 1):
        entries = {
            b"v": handmade.entry("variant", (2,), data),
            b"w": handmade.entry("int32", (3,), data[:12]),
        }
        handmade.write_v2(folder / "seed", entries, data, endianness=order)
        yield from parts()


def _build_v2(folder, parts):
    (folder / "v2.data-00000-of-00001").write_bytes(parts[0])
    (folder / "v2.index").write_bytes(_table(b"".join(parts[1:2]), parts[2:]))
    return folder / "v2"


def _graph_seeds(folder):
    for dtype in dtypes.TABLE:
        if dtype.enum and dtype.name != "variant":
            message = GraphDef()
            for name, count in [("whole", 6), ("filled", 2)]:
                proto = make_tensor_proto(values(dtype.name, (count,)), dtype.name, (2, 3))
                message.node.add(name=name, op="Const").attr["value"].tensor.CopyFrom(proto)
            yield [message.SerializeToString()]


def _build_graph(folder, parts):
    (folder / "g.pb").write_bytes(parts[0])
    return folder / "g.pb"


def _metadata_seeds(folder):
    child, slot = {"node_id": 1, "local_name": b"a"}, {"slot_variable_node_id": 1}
    nodes = [
        {"children": [child, child], "slot_variables": [slot]},
        {"attributes": [{"checkpoint_key": b"w"}]},
    ]
    stored = TrackableObjectGraph(nodes=nodes).SerializeToString()
    for name in (b"m", b"../x/m", b"C:\\\\x\\\\m", b"m-?????-of-00002"):
        yield [
            b'model_checkpoint_path: "%s"\nall_model_checkpoint_timestamps: 1.5\n' % name,
            stored,
        ]


def _build_metadata(folder, parts):
    """A state file, and an object graph."""
    with contextlib.suppress(CheckpointError):
        object_graph.variables(parts[-1], ["w", "a/.ATTRIBUTES/b-keys"])
    if not (folder / "run").exists():
        gpuckpt.save(folder / "run" / "m", {"w": 1})
    (folder / "run" / "checkpoint").write_bytes(parts[0])
    return folder / "run"


def _safetensors_seeds(folder):
    for kind in ("float32", "bool", "float4_e2m1fn"):
        gpuckpt.save(
            folder / "seed.safetensors", {"w": values(kind, (2, 3)), "s": 1}, overwrite=True
        )
        stored = (folder / "seed.safetensors").read_bytes()
        size = int.from_bytes(stored[:8], "little")
        shard = [stored[8 : 8 + size], stored[8 + size :]]
        yield [b"", *shard]
        yield [b'{"weight_map": {"w": "%s", "s": "%s"}}' % (_RANKED[0], _RANKED[0]), *shard]
    halves = [
        b'{"__metadata__": {"DCP_SHARDING_INFO": "{\\"w\\": {\\"saved_offsets\\": [0, %d]}}"}, '
        b'"w": {"dtype": "I8", "shape": [2, 2], "data_offsets": [0, 4]}}' % start
        for start in (0, 2)
    ]
    yield [b"", halves[0], b"1234", halves[1], b"5678"]


_RANKED = [b"shard-0000%d-model-00001-of-00001.safetensors" % rank for rank in (1, 2)]


def _build_safetensors(folder, parts):
    """An index (or nothing), then the header and the data of one or two shards."""
    paths = [folder / name.decode() for name in _RANKED]
    paths[1].unlink(missing_ok=True)
    for path, header, data in zip(paths, parts[1::2] or [b""], [*parts[2::2], b""]):
        path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    index = folder / "m.safetensors.index.json"
    index.unlink(missing_ok=True)
    if parts[0]:
        index.write_bytes(parts[0])
    return index if parts[0] else paths[0]


def _dcp_seeds(folder):
    metadata, data = (
        (FIXTURES / "dcp" / name).read_bytes() for name in (".metadata", "__0_0.distcp")
    )
    yield [metadata, data]


def _build_dcp(folder, parts):
    """The metadata, and a file of archives whose members get their right checksums."""
    data = bytearray(b"".join(parts[1:]))
    for match in re.finditer(rb"PK\x01\x02.{42}", bytes(data), re.DOTALL):
        size, header = struct.unpack_from("<I14xI", match[0], 24)
        origin = (
            data.rfind(b"archive/data.pkl", 0, data.rfind(b"PK\3\4", 0, match.start()) + 46) - 30
        )
        with contextlib.suppress(struct.error):
            start = (
                origin + header + 30 + sum(struct.unpack_from("<HH", data, origin + header + 26))
            )
            struct.pack_into("<I", data, match.start() + 16, zlib.crc32(data[start : start + size]))
    (folder / ".metadata").write_bytes(parts[0])
    (folder / "__0_0.distcp").write_bytes(data)
    return folder / ".metadata"


def _pickle_of(path):
    with zipfile.ZipFile(path) as archive:
        return next(archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))


def _torch_files(pattern):
    return sorted((FIXTURES / "torch").glob(pattern))


def _build_torch_pickle(folder, parts):
    (folder / "pickle.pt").write_bytes(_with_pickle(_torch_files("*.zip.pt")[0], parts[0]))
    return folder / "pickle.pt"


def _build_torch_file(folder, parts):
    """A whole file in either form, and perhaps an index. The pickle's target covers the rest."""
    (folder / "m.bin").write_bytes(parts[0])
    index = folder / "m.bin.index.json"
    index.unlink(missing_ok=True)
    if len(parts) == 1:
        return folder / "m.bin"
    index.write_bytes(parts[1])
    return index


def _torch_zip_seeds(folder):
    for path in _torch_files("*.zip.pt"):
        yield [path.read_bytes()]
    yield [path.read_bytes(), b'{"weight_map": {"views.0": "m.bin"}}']
    yield [_with_pickle(path, _pickle_of(path))]


def _zero_seeds(folder):
    for step in sorted((FIXTURES / "zero").glob("*/global_step1")):
        stage = step.parent.name.encode()
        for number, path in enumerate(_zero_step(stage)):
            yield [stage, b"%d" % number, _pickle_of(path)]


def _zero_step(stage):
    stage = stage.decode() if stage in (b"1", b"2") else "3"
    return sorted((FIXTURES / "zero" / stage / "global_step1").iterdir())


def _build_zero(folder, parts):
    """A real save's stage, the number of one of its files, and a new pickle for that file."""
    stage, number, pickled = [*parts, b"", b""][:3]
    paths = _zero_step(stage)
    step, chosen = folder / paths[0].parents[1].name, paths[sum(number) % 48 % len(paths)]
    step.mkdir(exist_ok=True)
    for path in paths:
        stored = _with_pickle(path, pickled) if path == chosen else path.read_bytes()
        (step / path.name).write_bytes(stored)
    return step


def _with_pickle(path, pickled):
    out = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith("/data.pkl") else old.read(name))
    return out.getvalue()


TARGETS = {
    "v1": Target(_v1_seeds, _build_v1),
    "v2": Target(_v2_seeds, _build_v2),
    "graph": Target(_graph_seeds, _build_graph),
    "metadata": Target(_metadata_seeds, _build_metadata),
    "safetensors": Target(_safetensors_seeds, _build_safetensors),
    "dcp": Target(_dcp_seeds, _build_dcp),
    "torch-pickle": Target(
        lambda _: ([_pickle_of(path)] for path in _torch_files("*.zip.pt")),
        _build_torch_pickle,
        250,
    ),
    "torch-zip": Target(_torch_zip_seeds, _build_torch_file, 100),
    "torch-old": Target(
        lambda _: ([path.read_bytes()] for path in _torch_files("*.old.pt")), _build_torch_file, 200
    ),
    "zero": Target(_zero_seeds, _build_zero, 100),
}
