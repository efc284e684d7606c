"""Published checkpoints, against digests of what TensorFlow reads from them."""

import hashlib
import json
import os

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
