import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios

import numpy as np

import gpuckpt
from tests.support import ROOT, flip

EXAMPLE = ROOT / "examples" / "partitioned"


def test_load(cli, device):
    status, out, err = cli("load", EXAMPLE, "--device", device)
    assert (status, err) == (0, "")
    assert re.fullmatch(
        rf"Loaded 4 tensors, 6.8 kB, to {device}.* GB/s\); checksums verified\n", out
    )
    out = cli("load", EXAMPLE, "emb", "--dtype", "bfloat16", "--no-verify")[1]
    assert re.fullmatch(r"Loaded 1 tensor, 3.2 kB, to cpu .*; checksums skipped\n", out)


def test_ls(cli):
    status, out, _ = cli("ls", EXAMPLE)
    assert status == 0
    assert "emb float32 [100, 16] 6.4 kB 4" in [" ".join(line.split()) for line in out.splitlines()]
    kernel = json.loads(cli("ls", EXAMPLE, "--json")[1])["tensors"][1]
    assert (kernel["name"], kernel["dtype"], kernel["nbytes"]) == ("dense/kernel", "float32", 384)
    assert kernel["slices"] == [[[0, 16], [0, 3]], [[0, 16], [3, 6]]]


def test_exit_statuses_and_one_line_errors(cli, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    assert cli("verify", tmp_path)[0] == 0
    flip(tmp_path / "model.ckpt.data-00000-of-00001", 0)
    flip(tmp_path / "model.ckpt.data-00000-of-00001", 1000)
    status, out, _ = cli("verify", tmp_path)
    assert (status, re.findall("tensor '(.*?)'", out)) == (1, ["dense/bias", "emb"])
    for arguments in [
        ("load", tmp_path),
        ("load", EXAMPLE, "absent"),
        ("load", EXAMPLE, "--device", "cuda:99"),
        ("load", EXAMPLE, "--device", "tpu"),
        ("verify", tmp_path / "absent"),
        ("ls", tmp_path / "absent"),
    ]:
        status, out, err = cli(*arguments)
        assert (status, out) == (2, "")
        assert re.fullmatch("gpuckpt: .*\n", err)


def test_names_are_printed_inert(cli, tmp_path):
    name = "a\x1b[2J\n\udcff\u202e"
    gpuckpt.save(tmp_path / "m", {name: np.zeros(1)})
    assert r"a\x1b[2J\n\xff\u202e" in cli("ls", tmp_path)[1]
    assert json.loads(cli("ls", tmp_path, "--json")[1])["tensors"][0]["name"] == name
    flip(tmp_path / "m.data-00000-of-00001", 0)
    assert r"'a\x1b[2J\n\xff\u202e'" in cli("verify", tmp_path)[1]


def test_a_progress_bar_only_on_a_terminal():
    command = [sys.executable, "-m", "gpuckpt", "verify", EXAMPLE]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    assert b"verify: " in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gpuckpt", "ls", EXAMPLE]
    assert subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)
