"""Checkpoints written and read by TensorFlow itself."""

import numpy as np

from gpuckpt.core import dtypes
from tests.support import cut


def constant(tf, array, name):
    if name == "string":
        return tf.reshape(tf.constant(array.reshape(-1).tolist(), tf.string), array.shape)
    dtype = tf.as_dtype(dtypes.BY_NAME[name].enum)
    if dtype.is_quantized:
        return tf.bitcast(tf.constant(array), dtype)
    return tf.constant(array, dtype)


def write(tf, path, format, tensors, shards=1):
    """Write {name: (stored type, array, boxes)}, dealing the boxes out over the shards."""
    shares = [([], [], []) for _ in range(shards)]
    turn = 0
    for name, (kind, array, boxes) in tensors.items():
        for box in boxes or [None]:
            names, specs, parts = shares[turn % shards]
            turn += 1
            names.append(name)
            specs.append(spec(array.shape, box) if box else "")
            part = cut(array, [slice(*bounds) for bounds in box or ()])
            parts.append(constant(tf, np.array(part, order="C"), kind))
    path, shares = str(path), [share for share in shares if share[0]]
    files = [f"{path}-{shard:05}-of-{len(shares):05}" for shard in range(len(shares))]
    for file, (names, specs, parts) in zip(files if len(shares) > 1 else [path], shares):
        if format == "tf":
            tf.raw_ops.SaveV2(
                prefix=file, tensor_names=names, shape_and_slices=specs, tensors=parts
            )
        else:
            op = tf.raw_ops.SaveSlices
            op(filename=file, tensor_names=names, shapes_and_slices=specs, data=parts)
    if format == "tf" and len(shares) > 1:
        op = tf.raw_ops.MergeV2Checkpoints
        op(checkpoint_prefixes=files, destination_prefix=path, delete_old_dirs=False)


def spec(shape, box):
    extents = [
        "-" if (start, stop) == (0, size) and size % 2 else f"{start},{stop - start}"
        for (start, stop), size in zip(box, shape)
    ]
    return " ".join([*map(str, shape), ":".join(extents)])


def read(tf, path, name, kind, spec=""):
    dtype = dtypes.BY_NAME[kind]
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=str(path),
        tensor_names=[name],
        shape_and_slices=[spec],
        dtypes=[tf.as_dtype(dtype.enum)],
    )
    return np.array(tensor.numpy(), object) if kind == "string" else np.asarray(tensor.numpy())
