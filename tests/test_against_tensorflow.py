"""Seeded property tests with TensorFlow as the writer, and as the reader of what we write."""

import random

import numpy as np
import pytest

import gpuckpt
from tests import oracle
from tests.support import (
    FORMATS,
    V1_TYPES,
    V2_TYPES,
    assert_all_same,
    assert_same,
    cut,
    random_region,
    random_shape,
    random_tiling,
    to_device,
    values,
)

JOINED_BY_TENSORFLOW = {
    *("float32", "float64", "bfloat16", "complex64", "complex128", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "int4", "uint4"),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", FORMATS)
def test_reads_random_tilings_and_regions(tf, tmp_path, format, seed, device, chunks):
    rng = random.Random(seed)
    tensors = {}
    for kind in V2_TYPES if format == "tf" else V1_TYPES:
        shape = random_shape(rng)
        tensors[kind] = kind, values(kind, shape, seed), random_tiling(rng, shape)
    oracle.write(tf, tmp_path / "m", format, tensors, shards=1 + seed % 3)
    expected = {name: array for name, (_, array, _) in tensors.items()}
    assert_all_same(gpuckpt.load(tmp_path / "m", device=device), expected)
    with gpuckpt.open(tmp_path / "m") as ckpt:
        for name, array in expected.items():
            for verify in (True, False):
                region = random_region(rng, array.shape)
                assert_same(
                    ckpt.read(name, region, device=device, verify=verify), cut(array, region)
                )


@pytest.mark.parametrize("format", FORMATS)
def test_reads_tensors_longer_than_a_block_and_a_decoding_step(tf, tmp_path, format, device):
    sizes = {"float32": 2_200_000, "float16": 300_000, "int64": 99_000, "string": 40_000}
    tensors = {kind: (kind, values(kind, (size,)), None) for kind, size in sizes.items()}
    tensors["bool"] = "bool", values("bool", (700, 700)), [((0, 700), (0, 1)), ((0, 700), (1, 700))]
    oracle.write(tf, tmp_path / "m", format, tensors)
    expected = {name: array for name, (_, array, _) in tensors.items()}
    assert_all_same(gpuckpt.load(tmp_path / "m", device=device), expected)


def test_reads_what_a_shard_size_policy_cuts(tf, tmp_path, device):
    arrays = {"a": values("float16", (10, 6)), "b": values("float32", (9, 5, 3))}
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=100)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    model = tf.train.Checkpoint(**{name: tf.Variable(array) for name, array in arrays.items()})
    with gpuckpt.open(model.write(str(tmp_path / "m"), options)) as ckpt:
        for name, array in arrays.items():
            key = f"{name}/.ATTRIBUTES/VARIABLE_VALUE"
            assert len(ckpt[key].slices) > 1
            assert_same(ckpt.read(key, device=device), array)


def test_variants_come_as_their_serialised_messages(tf, tmp_path):
    from tensorflow.core.framework.tensor_pb2 import VariantTensorDataProto

    items = tf.raw_ops.TensorListFromTensor(tensor=[1.0, 2.0], element_shape=tf.zeros(0, "int32"))
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "m"), tensor_names=["v"], shape_and_slices=[""], tensors=[items]
    )
    message = VariantTensorDataProto.FromString(gpuckpt.load(tmp_path / "m")["v"].item())
    assert message.type_name == "tensorflow::TensorList"
    assert [tf.make_ndarray(tensor) for tensor in message.tensors] == [1.0, 2.0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", FORMATS)
def test_tensorflow_reads_what_we_write(tf, tmp_path, format, seed, device):
    rng = random.Random(seed)
    kinds = [kind for kind in (V2_TYPES if format == "tf" else V1_TYPES) if kind[0] != "q"]
    arrays = {kind: values(kind, random_shape(rng), seed) for kind in kinds}
    partitions = {
        kind: [rng.randint(1, min(size, 3)) for size in array.shape]
        for kind, array in arrays.items()
        if format == "tf-v1" or kind in JOINED_BY_TENSORFLOW
    }
    tensors = {kind: to_device(array, device) for kind, array in arrays.items()}
    gpuckpt.save(tmp_path / "m", tensors, format, partitions=partitions, shards=1 + seed)
    path = tmp_path / (f"m-?????-of-{1 + seed:05}" if format == "tf-v1" and seed else "m")
    for kind, array in arrays.items():
        assert_same(oracle.read(tf, path, kind, kind), array)


@pytest.mark.parametrize("format", FORMATS)
def test_tensorflow_seeks_in_our_tables_of_many_blocks(tf, tmp_path, format):
    arrays = {f"{i:05}/{'n' * (i % 90)}": values("int32", (i % 4,), i) for i in range(9000)}
    arrays |= {"large": values("float16", (300_000,)), "words": values("string", (20_000,))}
    gpuckpt.save(tmp_path / "m", arrays, format)
    reader = tf.train.load_checkpoint(str(tmp_path / "m"))
    assert reader.get_variable_to_shape_map() == {n: list(a.shape) for n, a in arrays.items()}
    for name in list(arrays)[:9000:97]:
        assert np.array_equal(reader.get_tensor(name), arrays[name])
    assert_same(oracle.read(tf, tmp_path / "m", "large", "float16"), arrays["large"])
    assert_same(oracle.read(tf, tmp_path / "m", "words", "string"), arrays["words"])


def test_tensorflow_reads_each_slice_of_a_type_that_it_cannot_join(tf, tmp_path):
    array = values("float16", (4, 6))
    gpuckpt.save(tmp_path / "m", {"h": array}, partitions={"h": (2, 1)})
    assert_same(oracle.read(tf, tmp_path / "m", "h", "float16", "4 6 2,2:-"), array[2:])
