"""Warm-start a model whose vocabulary has grown: python examples/grown_vocabulary.py"""

import tempfile
from pathlib import Path

import numpy as np

import gpuckpt
from gpuckpt import Rule

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "old.txt").write_text("cat\ndog\nemu\n")
    (folder / "new.txt").write_text("emu\nfox\ncat\ndog\n")
    old = {"emb": np.array([[1, 1], [2, 2], [3, 3]], "f4"), "out/kernel": np.eye(2, 3, dtype="f4")}
    gpuckpt.save(folder / "model.ckpt", old)

    model = {
        "emb": np.full((4, 2), 0.5, "f4"),
        "out/kernel": np.full((2, 4), 0.5, "f4"),
        "adapter": np.full(2, 0.5, "f4"),
    }
    vocab = {"old": folder / "old.txt", "new": folder / "new.txt"}
    rules = [
        Rule("emb", vocab=vocab),  # the row of "fox" stays as initialised
        Rule("out/kernel", vocab={**vocab, "axis": 1}, fill=0),
        Rule(None, "adapter"),  # new, and meant to have no source
    ]
    print(gpuckpt.restore(model, folder, rules))
    print(model["emb"].tolist())
    print(model["out/kernel"].tolist())
