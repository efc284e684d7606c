"""Two saves of one model are told apart by a bounded number of reads."""

import numpy as np
import pytest
import safetensors.numpy

import gpuckpt
from gpuckpt.api.checkpoint import catalog_of
from gpuckpt.engine.fingerprint import difference, fingerprint
from gpuckpt.storage.files import File


def compare(tmp_path, first, second):
    catalogs = []
    for name, arrays in [("first", first), ("second", second)]:
        (tmp_path / name).mkdir()
        safetensors.numpy.save_file(arrays, tmp_path / name / "model.safetensors")
        catalogs.append(catalog_of(gpuckpt.open(tmp_path / name)))
    return difference(catalogs[0], *map(fingerprint, catalogs))


def test_one_small_tensor_beside_a_frozen_model(tmp_path):
    frozen = {f"layer{i}": np.full(10_000, i, "f4") for i in range(300)}
    heads = [frozen | {"head": np.full(2, step, "f4")} for step in (1, 2)]
    assert compare(tmp_path, *heads) == "tensor 'head' differs"


def test_some_rows_of_one_table_among_many_tensors(tmp_path, monkeypatch):
    frozen = {f"layer{i}": np.full(2, i, "f4") for i in range(20_000)}
    table = np.ones((10_000, 64), "f4")
    trained = table.copy()
    trained[7000:7300] = 2
    reads, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda *a: reads.append(a[3]) or read_into(*a))
    assert compare(tmp_path, frozen | {"table": table}, frozen | {"table": trained})
    assert len(reads) < 1400


@pytest.mark.parametrize("changed", [0, 1999])
def test_v2_shows_any_one_value_without_a_read(tmp_path, changed, monkeypatch):
    arrays = {f"w{i}": np.zeros(3) for i in range(2000)}
    gpuckpt.save(tmp_path / "first" / "m", arrays)
    arrays[f"w{changed}"][1] = 1
    gpuckpt.save(tmp_path / "second" / "m", arrays)
    catalogs = [catalog_of(gpuckpt.open(tmp_path / name)) for name in ("first", "second")]
    monkeypatch.setattr(File, "read_into", None)
    assert difference(catalogs[0], *map(fingerprint, catalogs))
