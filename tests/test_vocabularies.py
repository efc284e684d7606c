"""Vocabularies that are arrays, or tensors of the checkpoint."""

import tracemalloc

import numpy as np
import pytest

import gpuckpt
from gpuckpt import Rule
from gpuckpt.mapping import tokens
from tests.support import assert_same, to_device
from tests.test_restoring import problems

KEYS, VALUES = "t/.ATTRIBUTES/table-keys", "t/.ATTRIBUTES/table-values"
FORMS = {
    "int64": lambda keys: keys,
    "uint64": lambda keys: keys.astype("u8"),
    "int16 column": lambda keys: keys.astype("i2")[:, None],
    "list": lambda keys: keys.tolist(),
    "text": lambda keys: keys.astype("U"),
    "bytes": lambda keys: keys.astype("S").astype(object),
}


def looked_up(old, new):
    rows = {key: row for row, key in enumerate(old)}
    return np.array([rows.get(key, -1) for key in new])


@pytest.mark.parametrize("old_form", FORMS)
@pytest.mark.parametrize("new_form", FORMS)
def test_every_form_matches_every_other(tmp_path, monkeypatch, old_form, new_form):
    monkeypatch.setattr(tokens, "_BLOCK", 64)
    rng = np.random.default_rng(len(old_form + new_form))
    old, new = rng.permutation(400)[:200], rng.permutation(400)[:150]
    gpuckpt.save(tmp_path / "m", {"w": np.arange(200)}, partitions={"w": [3]})
    out, vocab = np.zeros(150, int), (FORMS[old_form](old), FORMS[new_form](new))
    report = gpuckpt.restore({"w": out}, tmp_path, Rule("w", vocab=vocab, fill=-1))
    assert_same(out, looked_up(old, new))
    assert report.tokens == {"w": ((out >= 0).sum(), 150)}


@pytest.mark.parametrize("old", [[2**62, 2**62 + 1, 5], [-1, 2**62 + 1, 5]])
def test_large_keys_are_exact(tmp_path, old):
    gpuckpt.save(tmp_path / "m", {"w": np.arange(3)})
    out, new = np.zeros(3, int), np.array([2**64 - 1, 2**62 + 1, 2**62 + 2], "u8")
    gpuckpt.restore({"w": out}, tmp_path, Rule("w", vocab=(np.array(old), new), fill=-1))
    assert out.tolist() == [-1, 1, -1]


@pytest.mark.parametrize("form", ["int64", "text"])
def test_a_repeated_key_is_an_error_unless_ignored(tmp_path, form):
    old, new = FORMS[form](np.array([4, 0, 9, 0])), [9, 0, 4]
    gpuckpt.save(
        tmp_path / "m", {"w": np.arange(4), "ids": old.astype("S" if form == "text" else int)}
    )
    out = {"w": np.zeros(3, int)}
    for source in (old, {"tensor": "ids"}):
        vocab, ids = {"old": source, "new": new}, Rule("ids", drop=True)
        assert "'0' is in rows 1 and 3" in problems(out, tmp_path, [ids, Rule("w", vocab=vocab)])
        gpuckpt.restore(out, tmp_path, [ids, Rule("w", vocab=vocab | {"ignore": [0]}, fill=-1)])
        assert out["w"].tolist() == [2, -1, 0]


@pytest.mark.parametrize("kind", ["int64", "string"])
def test_a_dense_hash_table(tf, tmp_path, kind, device):
    def keys(numbers):
        return (
            np.array(numbers) if kind == "int64" else np.array(numbers).astype("S").astype(object)
        )

    empty, deleted = keys([0, -1])
    table = tf.lookup.experimental.DenseHashTable(kind, "float32", [9.0, 9.0], empty, deleted)
    table.insert(keys(range(1, 40)), np.arange(78, dtype="f4").reshape(39, 2))
    table.remove(keys([3, 4]))
    path = tf.train.Checkpoint(t=table).write(str(tmp_path / "m"))
    new = keys([7, 3, 100, 39, 0, -1])
    out = to_device(np.zeros((6, 2), "f4"), device)
    rule = Rule("t/.*", "emb", vocab=({"tensor": KEYS}, new), fill=9)
    report = gpuckpt.restore({"emb": out}, path, rule)
    assert_same(out, np.vstack([table.lookup(new[:4]), np.full((2, 2), 9, "f4")]))
    assert KEYS in report.dropped


def test_a_table_of_ids_orders_an_embedding(tf, tmp_path):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    table.insert(list("abcdefg"), np.arange(1, 8))
    emb = tf.Variable(np.arange(8) * 10)
    path = tf.train.Checkpoint(t=table, emb=emb).write(str(tmp_path / "m"))
    out, vocab = {"emb": np.zeros(4, int)}, {"new": list("gax"), "old_offset": 1, "new_offset": 1}

    def rule(old, **changes):
        return Rule("emb/.*", "emb", vocab=vocab | {"old": old, **changes}, fill=-1)

    assert f"add ids = '{VALUES}'" in problems(out, path, rule({"tensor": KEYS}))
    by_id = {"tensor": KEYS, "ids": VALUES}
    assert "ids from 1 to 7" in problems(out, path, rule(by_id, old_offset=0, old_oov_buckets=1))
    gpuckpt.restore(out, path, rule(by_id))
    assert out["emb"].tolist() == [0, 70, 10, -1]


def test_stored_and_npy_vocabularies_in_a_rules_file(tmp_path, cli):
    stored = {"w": np.arange(4), "old": [5, 6, 7, 8], "new": [8, 1, 5], "real": np.ones(4)}
    gpuckpt.save(tmp_path / "m", stored, partitions={"old": [2]})
    np.save(tmp_path / "new.npy", stored["new"])

    def convert(old, new):
        vocab = f"vocab = {{ old = {old}, new = {new} }}"
        (tmp_path / "r.toml").write_text(f"[[rule]]\nsource = 'w'\nfill = -1\n{vocab}")
        options = "--rules", tmp_path / "r.toml", "--overwrite"
        return cli("convert", tmp_path / "m", tmp_path / "o", *options)[2]

    for new in ["{ tensor = 'new' }", "'new.npy'", "[8, 1, 5]"]:
        assert not convert("{ tensor = 'old' }", new)
        found = gpuckpt.load(tmp_path / "o")
        assert (found["w"].tolist(), list(found)) == ([3, -1, 0], ["new", "real", "w"])
    assert "did you mean 'old'" in convert("{ tensor = 'oldd' }", "[8]")
    assert "'real': a vocabulary has one integer or string" in convert("{ tensor = 'real' }", "[8]")
    (tmp_path / "new.npy").write_text("8\n")
    assert "new.npy: cannot read the vocabulary" in convert("{ tensor = 'old' }", "'new.npy'")


def test_integer_keys_take_no_python_objects(tmp_path):
    count = 1 << 20
    old = np.random.default_rng(0).permutation(count) * 1000
    gpuckpt.save(tmp_path / "m", {"w": np.arange(count, dtype="i4")})
    out = np.zeros(count, "i4")
    tracemalloc.start()
    gpuckpt.restore({"w": out}, tmp_path, Rule("w", vocab=(old, old[::-1])))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(out, np.arange(count, dtype="i4")[::-1])
    assert peak < 64 * count
