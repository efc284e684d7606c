"""Published checkpoints, against digests of what TensorFlow and PyTorch read from them."""

import hashlib
import json
import os
import zlib

import pytest

import gpuckpt
from tests.support import to_host


def digest(array):
    if array.dtype.hasobject:
        data = b"".join(len(item).to_bytes(8, "little") + item for item in array.reshape(-1))
    else:
        data = array.tobytes()
    return hashlib.sha256(data).hexdigest()


def test_matches_tensorflow(corpus_case, device):
    expected = json.loads((corpus_case / "expected.json").read_text())
    path = os.path.join(corpus_case, expected["open"])
    if "error" in expected:
        cause = "Git LFS" if "lfs_pointer" in expected["traits"] else "is missing|no checkpoint"
        with pytest.raises(gpuckpt.CheckpointError, match=cause):
            gpuckpt.load(path, device=device)
        return
    tensors = gpuckpt.load(path, device=device)
    assert tensors.keys() == expected["tensors"].keys()
    with gpuckpt.open(path) as ckpt:
        ckpt.verify()
    for name, known in expected["tensors"].items():
        assert (ckpt[name].stored_dtype, list(tensors[name].shape)) == (
            known["dtype"],
            known["shape"],
        )
        if known["sha256"]:
            assert digest(to_host(tensors[name])) == known["sha256"], name
        else:
            assert all(isinstance(item, bytes) and item for item in tensors[name].flat)


def test_matches_pytorch(torch_case, device):
    expected = json.loads((torch_case / "expected.json").read_text())
    with gpuckpt.open(torch_case / expected["open"]) as ckpt:
        ckpt.verify()
        assert ckpt.has_checksums == torch_case.name.startswith("zip")
        tensors = {name: to_host(array) for name, array in ckpt.load(device=device).items()}
    found = {
        name: [array.dtype.name, list(array.shape), zlib.crc32(array.tobytes())]
        for name, array in tensors.items()
    }
    assert found == expected["tensors"]
