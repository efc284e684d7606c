"""A repository on the Hugging Face Hub, as it is at one commit.

    hf://[datasets/]OWNER/NAME[@REVISION][/PATH]

    GET /api/models/OWNER/NAME/revision/REVISION   the commit
    GET /api/models/OWNER/NAME/tree/COMMIT/FOLDER  names and sizes, a page at a time
    GET /OWNER/NAME/resolve/COMMIT/PATH            the bytes, or a redirect to a signed URL

huggingface_hub supplies the token and the endpoint. Its file system is not used: that resolves
for every read, reads ahead, and shares one folder cache among threads.
"""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import msgspec
from huggingface_hub import constants, utils

from ..core.errors import CheckpointError, NotFoundError
from .files import flat_views
from .http import Client, Reply, Request
from .redirects import Redirects
from .remote import PAGE, RemoteStore
from .web_options import web_options

_T = TypeVar("_T")

_PATH = re.compile(
    r"(?P<repository>hf://(?:(?P<type>models|datasets|spaces|kernels)/)?+(?P<id>[\w.-]+/[\w.-]+))"
    r"(?:@(?P<revision>refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/]+))?(?=/|$)"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_OWN_OPTIONS = ("token", "endpoint", "revision")
_TUNING = ("expand_info", "max_workers")  # of HfFileSystem's listings and downloads
_LONGEST_REPLY = 64 << 20
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class _Revision(msgspec.Struct):
    sha: str


class _Entry(msgspec.Struct):
    type: str
    path: str
    size: int = 0


class HubStore(RemoteStore):
    checks_replies = True

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        if not (match := _PATH.match(path)):
            raise NotFoundError("a path on the Hub is hf://OWNER/NAME[@REVISION][/FILE]", path)
        if constants.HF_HUB_OFFLINE:
            raise CheckpointError("HF_HUB_OFFLINE is set; open a downloaded copy instead", path)
        self._root, self._repository, self._id = match[0], match["repository"], match["id"]
        endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        kind = match["type"] or "models"
        self._api = f"{endpoint}/api/{kind}/{self._id}"
        self._site = f"{endpoint}/{self._id if kind == 'models' else f'{kind}/{self._id}'}"

        others = {k: v for k, v in options.items() if k not in (*_OWN_OPTIONS, *_TUNING)}
        self._options = web_options(others, None)
        self._headers = dict(self._options.headers)
        if token := _token(options.get("token"), path):
            self._headers["Authorization"] = f"Bearer {token}"
        self._client = Client(self._options.settings)
        self._redirects = Redirects(self._client)
        # A commit never changes, so threads that race to fill these store equal values.
        self._folders: dict[str, dict[str, _Entry]] = {}
        self._heads: dict[str, bytes] = {}

        given = {unquote(match["revision"] or ""), options.get("revision")}
        commits = set(map(self._commit_of, set(filter(None, given)) or ["main"]))
        if len(commits) > 1:
            raise CheckpointError("the path and storage_options name different revisions", path)
        self._commit = commits.pop()

    def names_in(self, folder: str) -> list[str]:
        inside = self._inside(folder)
        return [] if inside is None else sorted(self._listing(inside))

    def spelled(self, path: str) -> str:
        return f"{self._repository}@{self._commit}{path.removeprefix(self._root)}"

    def describe(self, path: str) -> Mapping[str, Any] | None:
        if (inside := self._inside(path)) is None or not (entry := self._entry(inside)):
            return None
        return {"type": entry.type, "size": entry.size}

    def fetch(self, file: Any, offset: int, buffers: Sequence[Any], size: int) -> None:
        def check(reply: Reply) -> None:
            if reply.status not in (200, 206):
                raise self._refusal(reply, self._commit)
            if reply.span().total != file.size:
                raise CheckpointError("the server's file is not of the listed size", file.path)

        # The page that held a file's header also holds its first tensors.
        if known := self._heads.get(file.path, b"")[offset : offset + size]:
            offset, buffers, size = offset + len(known), _begin(buffers, known), size - len(known)
        if size:
            home = self._request(f"{self._site}/resolve/{self._commit}", self._inside(file.path))
            self._redirects.read_range(file.path, home, offset, buffers, size, check)
            if offset == 0 and size <= PAGE:
                self._heads[file.path] = b"".join(flat_views(buffers))

    def _inside(self, path: str) -> str | None:
        """Return a path from the repository's top. A guess like OWNER/NAME.index lies outside."""
        if not f"{path}/".startswith(f"{self._root}/"):
            return None
        inside = posixpath.normpath(path.removeprefix(self._root).lstrip("/"))
        return "" if inside == "." else inside

    def _entry(self, inside: str) -> _Entry | None:
        folder, name = os.path.split(inside)
        return self._listing(folder).get(name) if inside else _Entry("directory", "")

    def _listing(self, folder: str) -> dict[str, _Entry]:
        if folder not in self._folders:
            found: dict[str, _Entry] = {}
            entry = self._entry(folder)
            query = "" if entry and entry.type == "directory" else None
            asked: set[str] = set()
            while query is not None:
                if query in asked:
                    raise CheckpointError("the endpoint repeats a page of its listing", self._root)
                asked.add(query)
                request = self._request(f"{self._api}/tree/{self._commit}", folder, query)
                page, query = self._ask(request, list[_Entry], self._commit)
                found.update((os.path.basename(each.path), each) for each in page)
            self._folders[folder] = found
        return self._folders[folder]

    def _commit_of(self, revision: str) -> str:
        if _COMMIT.fullmatch(revision):
            return revision
        request = self._request(f"{self._api}/revision/{quote(revision, safe='')}")
        found, _ = self._ask(request, _Revision, revision)
        return found.sha

    def _request(self, base: str, inside: str | None = None, query: str = "") -> Request:
        url = f"{base}/{quote(inside)}" if inside else base
        query = "&".join(filter(None, [query, self._options.query]))
        return Request(f"{url}?{query}" if query else url, self._headers)

    def _ask(self, request: Request, form: type[_T], revision: str) -> tuple[_T, str | None]:
        """Return the API's answer, and the query that gets its next page."""

        def parse(reply: Reply) -> tuple[_T, str | None]:
            if reply.status != 200:
                raise self._refusal(reply, revision)
            try:
                answer = msgspec.json.decode(reply.read(_LONGEST_REPLY), type=form)
            except msgspec.DecodeError:
                cause = "the endpoint does not answer as the Hub does; check HF_ENDPOINT"
                raise CheckpointError(cause, reply.path) from None
            # Only its query is used: a mirror's link may lead elsewhere, and the token with it.
            link = re.search(r'<([^>]*)>\s*;\s*rel="?next', reply.headers.get("Link", ""))
            return answer, urlsplit(link[1]).query if link else None

        return self._client.get(self._root, lambda: request, parse)

    def _refusal(self, reply: Reply, revision: str) -> CheckpointError:
        code, message = (reply.headers.get(f"X-Error-{part}", "") for part in ("Code", "Message"))
        has_token = "Authorization" in self._headers
        if reply.has_expired:
            return reply.refusal()
        if code == "GatedRepo":
            remedy = "with the token's account" if has_token else f"and then {_LOG_IN}"
            cause = f"the repository is gated; ask for access on its page, {remedy}"
            return CheckpointError(cause, self._root)
        if code == "RevisionNotFound":
            cause = f"the repository has no branch, tag or commit '{revision}'"
            return NotFoundError(cause, self._root)
        if reply.status == 401 and "Invalid credentials" in message:
            return CheckpointError(f"the Hub does not accept the token; {_LOG_IN}", self._root)
        # Without a token, the Hub answers 401 for a private repository and an absent one alike.
        if code == "RepoNotFound" or (reply.path == self._root and reply.status in (401, 404)):
            remedy = "give a token that may read it" if has_token else _LOG_IN
            cause = f"the Hub has no repository '{self._id}'; check the name, or, if it is private,"
            return NotFoundError(f"{cause} {remedy}", self._root)
        return reply.refusal()


def _begin(buffers: Sequence[Any], data: bytes) -> list[Any]:
    """Fill the start of some buffers, and return the rest of them."""
    rest, source = [], memoryview(data)
    for flat in flat_views(buffers):
        count = min(flat.size, len(source))
        flat.data[:count], source = source[:count], source[count:]
        rest.append(flat[count:])
    return rest


def _token(choice: bool | str | None, path: str) -> str | None:
    try:
        return utils.get_token_to_send(choice)  # type: ignore[attr-defined]
    except OSError:
        raise CheckpointError(f"no token is stored; {_LOG_IN}", path) from None
