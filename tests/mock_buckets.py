"""The reading half of S3 and GCS on loopback, with the refusals that moto and SeaweedFS lack.

Like the real ones, these answer 403 for an absent object unless the caller may list the bucket.
"""

import contextlib
import itertools
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.servers import QuietHandler

# With these, no cloud client reads the user's own settings or asks a metadata server or Google.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}
LARGE = 100_000  # a range of this size is data, not metadata

_generations = itertools.count(1)


class Stored(NamedTuple):
    data: bytes
    generation: int
    metageneration: int = 1


class Seen(NamedTuple):
    method: str
    key: str | None  # None for the bucket itself
    query: dict
    headers: dict  # by their names in lower case
    target: str
    is_data: bool


@dataclass
class Bucket:
    objects: dict = field(default_factory=dict)
    older: dict = field(default_factory=dict)  # by generation
    listable: str | None = ""  # the start of the prefixes that may be listed
    absent: int = 403  # the status for what is absent, unless the whole bucket may be listed
    denied: set = field(default_factory=set)  # keys
    expired: set = field(default_factory=set)  # access keys and tokens
    labels: dict = field(default_factory=dict)  # more headers, for every object on S3
    region: str = "us-east-1"
    before: object = id  # is called with each request, and may wait or change the bucket
    seen: list = field(default_factory=list)

    def put(self, key, data):
        self.objects[key] = stored = Stored(data, next(_generations))
        self.older[stored.generation] = stored
        return stored.generation

    def upload(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(str(path.relative_to(folder)), path.read_bytes())

    def listing(self, prefix):
        """Return the objects and the folders that lie directly under a prefix."""
        rests = sorted(key[len(prefix) :] for key in self.objects if key.startswith(prefix))
        folders = {prefix + rest.partition("/")[0] + "/" for rest in rests if "/" in rest}
        return [prefix + rest for rest in rests if "/" not in rest], sorted(folders)


class _Handler(QuietHandler):
    def do_GET(self):  # noqa: N802 (http.server's name)
        self.bucket = bucket = self.server.bucket
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        key = unquote(re.fullmatch(self.route, url.path)[1] or "") or None
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.span = asked and range(int(asked[1]), int(asked[2]) + 1)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Seen(self.command, key, query, headers, self.path, len(self.span or "") > LARGE)
        bucket.seen.append(request)
        bucket.before(request)
        if self.refuses_credentials(headers.get("authorization", "")):
            return None
        if key is None:
            prefix = query.get("prefix", "")
            if bucket.listable is None or not prefix.startswith(bucket.listable):
                return self.fail(403, "AccessDenied", "Access Denied")
            return self.send_listing(*bucket.listing(prefix), query)
        if key in bucket.denied:
            return self.fail(403, "AccessDenied", "Access Denied")
        if key in bucket.objects:
            return self.send_object(key, query)
        if bucket.listable == "" or bucket.absent == 404:
            return self.fail(404, "NoSuchKey", "The specified key does not exist.")
        return self.fail(bucket.absent, "AccessDenied", "Access Denied")

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_bytes(self, data, headers):
        if self.span in (None, range(len(data))):
            return self.reply(200, data, headers)
        first, stop = self.span.start, min(self.span.stop, len(data))
        if first >= stop:
            return self.fail(416, "InvalidRange", "The requested range is not satisfiable")
        headers["Content-Range"] = f"bytes {first}-{stop - 1}/{len(data)}"
        return self.reply(206, data[first:stop], headers)


class _S3(_Handler):
    route = r"/(?:files/?)?(.*)"  # without the bucket if that is in the host's name

    def fail(self, status, code, message, headers=None):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        self.reply(status, body.encode(), headers)

    def refuses_credentials(self, authorization):
        scope = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", authorization)
        if scope and scope[2] != self.bucket.region:
            where = {"x-amz-bucket-region": self.bucket.region}
            self.fail(301, "PermanentRedirect", "Use the bucket's own endpoint.", where)
        elif scope and scope[1] in self.bucket.expired:
            self.fail(400, "ExpiredToken", "The provided token has expired.")
        else:
            return False
        return True

    def send_listing(self, keys, folders, query):
        tag = "Version" if "versions" in query else "Contents"
        entries = [
            f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders
        ]
        for key in keys:
            stored = self.bucket.objects[key]
            entries.append(
                f"<{tag}><Key>{escape(key)}</Key><Size>{len(stored.data)}</Size>"
                f'<ETag>"{stored.generation}"</ETag><VersionId>{stored.generation}</VersionId>'
                f"<IsLatest>true</IsLatest></{tag}>"
            )
        self.reply(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def send_object(self, key, query):
        version = query.get("versionId", str(self.bucket.objects[key].generation))
        if not version.isdigit():
            return self.fail(400, "InvalidArgument", "Invalid version id specified")
        stored = self.bucket.older[int(version)]
        return self.send_bytes(
            stored.data, {"ETag": f'"{stored.generation}"', **self.bucket.labels}
        )


class _GCS(_Handler):
    route = r"(?:/download)?/storage/v1/b/files(?:/o/?)?(.*)"

    def fail(self, status, code, message):
        self.reply(status, json.dumps({"error": {"code": status, "message": message}}).encode())

    def refuses_credentials(self, authorization):
        if is_expired := authorization.removeprefix("Bearer ") in self.bucket.expired:
            self.fail(401, "authError", "Invalid Credentials")
        return is_expired

    def resource(self, key):
        stored = self.bucket.objects[key]
        return {
            "bucket": "files",
            "name": key,
            "size": str(len(stored.data)),
            "generation": str(stored.generation),
            "metageneration": str(stored.metageneration),
            "etag": f"{stored.generation}.{stored.metageneration}",
        }

    def send_listing(self, keys, folders, query):
        items = list(map(self.resource, keys))
        page = {"kind": "storage#objects", "items": items, "prefixes": folders}
        self.reply(200, json.dumps(page).encode())

    def send_object(self, key, query):
        stored = self.bucket.objects[key]
        if int(query.get("generation", stored.generation)) != stored.generation:
            self.fail(404, "notFound", "No such object")
        elif query.get("alt") == "media":
            self.send_bytes(stored.data, {"x-goog-generation": stored.generation})
        else:
            self.reply(200, json.dumps(self.resource(key)).encode())


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, address):
        pass  # clients hang up when they are interrupted


@contextlib.contextmanager
def mock_bucket(scheme):
    """Serve `server.bucket` as s3://files or gs://files, to clients with `server.options`."""
    with _Server(("127.0.0.1", 0), _S3 if scheme == "s3" else _GCS) as server:
        server.bucket, server.url = Bucket(), f"{scheme}://files"
        server.options = {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        if scheme == "s3":
            server.options |= {"key": "dummy-key", "secret": "dummy-secret"}
        else:
            server.options |= {"token": "anon"}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
