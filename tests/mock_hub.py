"""The Hugging Face Hub on loopback: its API, and a second server that takes its signed URLs."""

import collections
import contextlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.servers import http_server

REPOSITORY = "org/model"
FIRST, SECOND = "1a" * 20, "2b" * 20  # commits, each with a folder of that name
_PAGE = 50


class Hub:
    def __init__(self, folder, front, cdn):
        self.folder, self.front, self.cdn = folder, front, cdn
        self.options = {"endpoint": front.url, "token": "hf_g00d"}
        self.refs = {"main": FIRST}
        self.is_gated = False
        self.signature = 0  # the only one that is valid
        self.resolves = collections.Counter()
        front.faults.intercept, cdn.faults.intercept = self._answer, self.check_signature

    def check_signature(self, request):
        if not request.path.endswith(f"?sig={self.signature}%2f%27"):
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        return None

    def _answer(self, request):
        url, token = urlsplit(request.path), request.headers["Authorization"]
        if token and not token.endswith("g00d"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        route = rf"(?:/api/models|/api/datasets|/datasets)?/{REPOSITORY}/(\w+)/([^/]+)/?(.*)"
        if not (match := re.fullmatch(route, url.path)):
            return (404, {"X-Error-Code": "RepoNotFound"}, b"") if token else (401, {}, b"")
        verb, revision, inside = map(unquote, match.groups())
        commit = self.refs.get(revision, revision)
        if not (self.folder / commit).is_dir():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": commit}).encode()
        if not (self.folder / commit / inside).exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if verb == "tree":
            return self._page(commit, inside, url)
        if self.is_gated:
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        self.resolves[inside] += 1
        signed = f"{self.cdn.url}/{commit}/{quote(inside)}?sig={self.signature}%2f%27"
        return 302, {"Location": signed}, b"Found"

    def _page(self, commit, inside, url):
        start, top = int(parse_qs(url.query).get("cursor", [0])[0]), self.folder / commit
        paths = sorted((top / inside).iterdir())
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(top)),
                "size": path.stat().st_size,
            }
            for path in paths[start : start + _PAGE]
        ]
        link = {"Link": f'<{self.front.url}{url.path}?cursor={start + _PAGE}>; rel="next"'}
        return 200, link if start + _PAGE < len(paths) else {}, json.dumps(entries).encode()


@contextlib.contextmanager
def mock_hub(folder):
    with http_server(folder) as front, http_server(folder) as cdn:
        yield Hub(folder, front, cdn)
