"""Runs the examples in the README and the manual, page by page.

A `python` block runs, and a `text` block after it is its output. In a `console` block, each `$`
line runs and the lines after it are its output. `...` stands for any text. A block whose first
line is a comment with a file's name is saved as that file. `sh` blocks install, test or benchmark,
which other tests cover.
"""

import contextlib
import doctest
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import s3_server
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def assert_shows(expected, found):
    assert doctest.OutputChecker().check_output(expected, found, doctest.ELLIPSIS), found


@each_page
def test_examples(page, tmp_path, monkeypatch, fake):
    text = page.read_text()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with contextlib.ExitStack() as stack:
        if "S3_ENDPOINT" in text:
            options = stack.enter_context(s3_server(tmp_path / "examples")).options
            for name, key in {"ENDPOINT": "endpoint_url", "KEY": "key", "SECRET": "secret"}.items():
                monkeypatch.setenv(f"S3_{name}", options[key])
        namespace, printed = {}, ""
        for kind, body in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if named := re.match(r"# (\w+\.\w+)\n", body):
                Path(named[1]).write_text(body)
            elif kind == "python":
                with contextlib.redirect_stdout(io.StringIO()) as out:
                    exec(body, namespace)
                printed = out.getvalue()
            elif kind == "text":
                assert_shows(body, printed)
            elif kind == "console":
                for command, expected in re.findall(r"\$ (.*)\n((?:[^$\n].*\n|\n)*)", body):
                    done = subprocess.run(command, shell=True, capture_output=True, text=True)
                    assert_shows(expected, done.stdout + done.stderr)
            else:
                assert kind in ("sh", "mermaid", "")


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("gpuckpt/**/*.py"))
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote for row in rows for quote in re.findall(r"`(.*?)`", row)]
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
