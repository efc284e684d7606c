"""Rules and vocabulary files, as people write and save them."""

import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError, Rule

RULES = """
[[rule]]
source = 'emb/(\\w+)'
target = '\\1'
vocab = { old = "old.txt", new = "new.txt" }
fill = -1

[[rule]]
source = 'qk'
target = 'k'
region = "part 1 of 2 along axis 1"
permute = [1, 0]
reshape = true
"""
SAVED_AS = {
    "plain": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "no final newline": lambda text: text.rstrip("\n"),
    "blank lines at the end": lambda text: text + "\n\n",
}


@pytest.fixture
def restore(tmp_path):
    def run(saved_as=str, **files):
        defaults = {"rules.toml": RULES, "old.txt": "é\n\x85\n \n", "new.txt": " \nnew\né\n"}
        for name, text in defaults.items():
            data = files.get(name.partition(".")[0], saved_as(text))
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        gpuckpt.save(tmp_path / "m", {"emb/w": [1, 2, 3], "qk": np.arange(8).reshape(2, 4)})
        arrays = {"w": np.zeros(3, int), "k": np.zeros(4, int)}
        gpuckpt.restore(arrays, tmp_path / "m", rules=tmp_path / "rules.toml")
        return {name: array.tolist() for name, array in arrays.items()}

    return run


@pytest.mark.parametrize("style", SAVED_AS)
def test_files_as_people_save_them(restore, style):
    assert restore(SAVED_AS[style]) == {"w": [3, -1, 1], "k": [2, 6, 3, 7]}


def test_a_vocabulary_whose_lines_end_in_carriage_returns(restore):
    assert restore(new=" \rnew\ré\r")["w"] == [3, -1, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"rules": RULES.replace("permute", "permutte")},
            "rule 2: .*'permutte'; did you mean 'permute'",
        ),
        ({"rules": RULES.replace("new =", "neww =")}, "rule 1: vocab has no key 'neww'"),
        (
            {"rules": RULES.replace("[[rule]]", "[[rules]]")},
            r"'rules' is not understood.*\[\[rule\]\]",
        ),
        ({"rules": RULES.replace("'", '"')}, "not valid TOML.*line 3.*single quotes"),
        ({"rules": RULES.replace("\\1", "\\2")}, "rule 1: .*invalid group reference"),
        ({"rules": RULES.replace("part 1", "part 2")}, "numbered from 0"),
        ({"rules": RULES.replace("part 1 of 2 along axis 1", ":, 2:")}, "is not a region"),
        ({"rules": RULES.replace("-1", "'zero'")}, "fill cannot be 'zero'"),
        ({"rules": RULES.replace("old.txt", "gone.txt")}, r"gone\.txt: .*No such file"),
        ({"rules": RULES.encode("utf-16")}, "UTF-8"),
        ({"old": "a\n".encode("utf-16")}, r"old\.txt: .*UTF-8"),
        ({"old": "é\nb\nc".encode("latin-1")}, r"old\.txt: .*UTF-8"),
        ({"old": "a\t1\nb\t5\nc\t2", "new": "a\t1\nb\t6\nd\t2"}, "differ only in a count"),
        ({"rules": "a = " + "[" * 5000}, "nested too deeply"),
        ({"rules": "[[rule]]\nsource" + ".a" * 2000 + " = 1"}, "nested too deeply"),
        ({"rules": RULES.replace("'qk'", "'w{99999999999}'")}, "not a regular expression"),
        ({"rules": RULES.replace("\\1", "$1")}, "would be copied as it is"),
        ({"new": " \nnew\né \n"}, "'é' and the new 'é ' differ only in trailing spaces"),
        ({"new": "a\né\na\n"}, r"new\.txt: .*the token 'a' is on lines 1 and 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(restore, files, message):
    with pytest.raises(CheckpointError, match=message):
        restore(**files)


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        (["("], {}, ValueError),
        (["a", "b"], {"drop": True}, ValueError),
        (["a"], {"resize": True, "into": "[0]"}, ValueError),
        (["a"], {"permute": "10"}, TypeError),
        (["a"], {"region": np.s_[::0]}, ValueError),
        (["a"], {"vocab": "old.txt"}, TypeError),
        (["a"], {"vocab": (np.zeros(3), ["a"])}, ValueError),
        (["a"], {"vocab": ({"name": "keys"}, ["a"])}, ValueError),
        (["a"], {"variable": "a"}, ValueError),
        (["a"], {"unflatten": True}, TypeError),
        ([None], {}, ValueError),
        ([None, "a"], {"into": "[0]"}, ValueError),
        ([None, "(a)"], {"into": r"[\1]", "fill": 1}, ValueError),
        ([None, "a"], {"resize": True}, ValueError),
    ],
)
def test_wrong_rules(arguments, options, error):
    with pytest.raises(error):
        Rule(*arguments, **options)
