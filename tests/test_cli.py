import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios

import numpy as np
import pytest

import gpuckpt
from gpuckpt.cli.terminal import without_secrets
from tests.servers import http_server
from tests.support import ROOT, flip

EXAMPLE = ROOT / "examples" / "partitioned"


def test_load(cli, device):
    status, out, err = cli("load", EXAMPLE, "--device", device)
    assert (status, err) == (0, "")
    assert re.fullmatch(
        rf"Loaded 4 tensors, 6.8 kB, to {device}.* GB/s\); checksums verified; from .*\n", out
    )
    out = cli("load", EXAMPLE, "emb", "--dtype", "bfloat16", "--no-verify")[1]
    assert re.fullmatch(r"Loaded 1 tensor, 3.2 kB, to cpu .*; checksums skipped; from .*\n", out)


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


def test_ls_shows_metadata(cli, tmp_path):
    metadata = {"format": "mlx", "alpha": "16", "note": "\x1b" + "x" * 200}
    gpuckpt.save(tmp_path / "m.safetensors", {"w": 1}, metadata=metadata)
    lines = cli("ls", tmp_path)[1].splitlines()
    assert "metadata alpha = 16" in lines
    assert rf"metadata note = \x1b{'x' * 99}..." in lines
    assert json.loads(cli("ls", tmp_path, "--json")[1])["metadata"] == metadata


@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun'ter2"])
def test_no_command_prints_the_secrets_of_a_url(cli, capsys, tmp_path, monkeypatch, password):
    monkeypatch.chdir(tmp_path)
    gpuckpt.save("m.safetensors", {"w": 1})
    commands = """
        ls URL | ls URL --json | ls URL --graph | verify URL | load URL | show URL w | show URL v
        | convert URL out --dry-run | diff URL EXAMPLE | ls ABSENT | verify ABSENT | ls UPPER
        | URL | ls URL URL | ls --jsn=URL EXAMPLE | load URL URL | load EXAMPLE --device URL
        | load EXAMPLE --dtype URL | show EXAMPLE URL | show EXAMPLE emb URL | convert EXAMPLE URL
        | convert EXAMPLE out --rules URL | convert EXAMPLE out --partition URL
        | diff EXAMPLE EXAMPLE --include URL | diff EXAMPLE EXAMPLE --atol URL
    """
    with http_server(tmp_path) as server:
        url = server.url.replace("://", f"://user:{password}@") + "/m.safetensors?sig=a/ter2"
        absent, upper = url.replace("/m.", "/n."), url.replace("http", "HTTP")
        words = {"ABSENT": absent, "UPPER": upper, "EXAMPLE": EXAMPLE}
        for command in commands.split("|"):
            try:
                printed = cli(*(words.get(w, w.replace("URL", url)) for w in command.split()))[1:]
            except SystemExit:
                printed = capsys.readouterr()
            assert any(printed), command
            assert not re.search("hun|ter2|user:", "".join(printed).replace(str(ROOT), "")), command


def test_messages_keep_what_is_no_secret():
    text = "s3://b/m-?????-of-00002: hf://org/repo@main/x, http://host:80/a@b; did you mean 'w'?"
    assert without_secrets(text) == text
    assert without_secrets("'s3://key:a/b@bucket/m?x=1': gone") == "'s3://bucket/m': gone"
