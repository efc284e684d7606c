"""Metadata that would take gigabytes is refused under a cap that large real metadata also fits."""

import json
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.distributed.checkpoint import filesystem, metadata

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.formats.pytorch import inert_pickle
from gpuckpt.formats.safetensors import bounded_json
from tests.support import ROOT

CAPPED = """
import resource, sys
import gpuckpt, gpuckpt.formats.pytorch.dcp, gpuckpt.formats.safetensors
with open("/proc/self/statm") as status:
    cap = int(status.read().split()[0]) * resource.getpagesize() + (700 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    print(len(gpuckpt.open(sys.argv[1])), "tensors")
except gpuckpt.CheckpointError as error:
    print(error)
"""


def open_capped(path):
    return subprocess.check_output([sys.executable, "-c", CAPPED, path], cwd=ROOT, text=True)


def with_size(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize("place", ["header", "index", "sharding"])
def test_json_of_empty_lists(tmp_path, place):
    lists = b"[" + b"[]," * 12_000_000 + b"[]]"
    if place == "index":
        (tmp_path / "m.safetensors.index.json").write_bytes(b'{"weight_map":%b}' % lists)
    else:
        sharding = b'{"__metadata__":{"DCP_SHARDING_INFO":"%b"}}'
        text = (b'{"w":%b}' if place == "header" else sharding) % lists
        (tmp_path / "m.safetensors").write_bytes(with_size(text))
    cause = "malformed" if place == "header" else "MiB of memory, and the limit is 640 MiB"
    assert cause in open_capped(tmp_path)


@pytest.mark.parametrize(
    ("entry", "count", "cause"),
    [
        (b'"%d":{}', 3_000_000, "objects, and the limit is"),
        (b'"%d":{"x":[[],[],[],[]]}', 10**6, "malformed"),
    ],
)
def test_a_header_of_small_objects(tmp_path, entry, count, cause):
    text = b"{%b}" % b",".join(entry % number for number in range(count))
    (tmp_path / "m.safetensors").write_bytes(with_size(text))
    assert cause in open_capped(tmp_path)


def test_a_pickle_of_empty_dicts(tmp_path):
    (tmp_path / ".metadata").write_bytes(b"\x80\x04" + b"}" * 20_000_000 + b".")
    assert ".metadata: a pickle of 20,000,003 bytes takes more memory" in open_capped(tmp_path)


def test_a_mixture_of_140000_tensors(tmp_path):
    name = "model.language_model.layers.{}.mlp.experts.{}.down_proj.weight_scale_inv"
    one = np.ones((1, 1), "f4")
    arrays = {name.format(*divmod(number, 2000)): one for number in range(140_000)}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    index = {"weight_map": dict.fromkeys(arrays, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    assert open_capped(tmp_path) == "140000 tensors\n"


def test_the_headers_of_one_checkpoint_share_a_limit(tmp_path, monkeypatch):
    gpuckpt.save(tmp_path, dict.fromkeys("abcd", 1), "safetensors", shards=4)
    monkeypatch.setattr(bounded_json, "MAX_TOTAL_MEMORY", 5000)
    with pytest.raises(CheckpointError, match=r"00004\.safetensors: with this one, the checkpoint"):
        gpuckpt.load(tmp_path)


def dcp_metadata(tensors, ranks):
    """Return what torch makes of row shards on many ranks, in its own classes."""
    about, places = {}, {}
    for name in (f"w{number}" for number in range(tensors)):
        chunks = []
        for rank in range(ranks):
            corner = torch.Size([rank, 0])
            chunks.append(metadata.ChunkStorageMetadata(corner, torch.Size([1, 8])))
            place = filesystem._StorageInfo(f"__{rank}_0.distcp", 0, 1500)
            places[metadata.MetadataIndex(name, corner, rank)] = place
        properties = metadata.TensorProperties()
        about[name] = metadata.TensorStorageMetadata(properties, torch.Size([ranks, 8]), chunks)
    return metadata.Metadata(about, storage_data=places)


def test_dcp_of_512_ranks_needs_no_allowance(tmp_path, monkeypatch):
    """So it stays within the limit's ratio, however many tensors it has."""
    monkeypatch.setattr(inert_pickle, "_ALLOWANCE", 0)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(dcp_metadata(10, 512)))
    assert len(gpuckpt.open(tmp_path)["w9"].slices) == 512


def test_a_slice_that_is_listed_again_and_again(tmp_path):
    stored = dcp_metadata(1, 1)
    stored.state_dict_metadata["w0"].chunks *= 100_000  # in two bytes each
    (tmp_path / ".metadata").write_bytes(pickle.dumps(stored))
    with pytest.raises(CheckpointError, match="more of its slices are listed than are stored"):
        gpuckpt.open(tmp_path)["w0"]
