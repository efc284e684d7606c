"""Files that TensorFlow 2.21 does not write: old, unusual or hostile ones."""

import io
import struct

import cramjam

from gpuckpt.core import dtypes
from gpuckpt.core.crc import crc32c, mask
from gpuckpt.formats.tensorflow import slices, table, wire
from gpuckpt.pb import checkpoint_pb2 as pb


def block(items):
    entries = [b"\0" + wire.varint(len(k)) + wire.varint(len(v)) + k + v for k, v in items]
    return b"".join(entries) + struct.pack("<II", 0, 1)


def raw_table(blocks, kind=0, encode=bytes):
    """Return a table of the given (last key, block bytes), with valid checksums."""
    out = io.BytesIO()

    def append(data, kind=0):
        handle = wire.varint(out.tell()) + wire.varint(len(data))
        out.write(data + bytes([kind]) + struct.pack("<I", mask(crc32c(data + bytes([kind]), 0))))
        return handle

    index = [(key, append(bytes(encode(data)), kind)) for key, data in blocks]
    footer = append(block([])) + append(block(index))
    return out.getvalue() + footer.ljust(40, b"\0") + table.MAGIC


def write_table(path, items, snappy=False):
    items = sorted(items.items())
    blocks = [(items[i : i + 3][-1][0], block(items[i : i + 3])) for i in range(0, len(items), 3)]
    path.write_bytes(raw_table(blocks, *[1, cramjam.snappy.compress_raw] * snappy))


def sized(number, data):
    return wire.sized_header(number, len(data)) + data


def write_v1(path, tensors, snappy=False, **version):
    """Write {name: (stored type or number, shape, {slice: TensorProto bytes or None})}."""
    meta, items = pb.SavedTensorSliceMeta(versions=version), {}
    for name, (kind, shape, parts) in tensors.items():
        name = name if isinstance(name, bytes) else name.encode()
        meta.tensor.add(
            name=name,
            shape=slices.encode_shape(shape),
            type=_enum(kind),
            slice=map(slices.slice_proto, parts),
        )
        for stored, proto in parts.items():
            if proto is not None:
                items[slices.slice_key(name, stored)] = sized(2, sized(1, name) + sized(3, proto))
    write_table(path, {b"": sized(1, meta.SerializeToString()), **items}, snappy)
    return path


def entry(kind, shape, data=b"", parts=(), **fields):
    fields = {"size": len(data), "crc32c": mask(crc32c(data, 0)), **fields}
    return pb.BundleEntryProto(
        dtype=_enum(kind),
        shape=slices.encode_shape(shape),
        slices=map(slices.slice_proto, parts),
        **fields,
    )


def write_v2(prefix, entries, data=b"", **header):
    header = pb.BundleHeaderProto(**{"num_shards": 1, **header})
    items = {key: proto.SerializeToString() for key, proto in {b"": header, **entries}.items()}
    write_table(prefix.with_name(prefix.name + ".index"), items)
    prefix.with_name(prefix.name + ".data-00000-of-00001").write_bytes(data)
    return prefix


def _enum(kind):
    return dtypes.BY_NAME[kind].enum if isinstance(kind, str) else kind
