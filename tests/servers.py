"""Servers on loopback that can be slow or faulty: HTTP(S), and moto's S3 behind a proxy."""

import contextlib
import http.client
import math
import re
import select
import socket
import ssl
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_LARGE = 100_000  # faults strike replies of this size, so that opening still works


@dataclass
class Faults:
    plan: list = field(default_factory=list)  # what goes wrong with each large reply, in turn
    delay: float = 0.0
    rate: float = math.inf  # bytes a second, for each connection
    absent: int = 404
    stamp: str = "ETag"  # the header that tells versions apart
    forbidden: str | None = None  # the end of the paths that get a 403
    moved: dict = field(default_factory=dict)  # from the start of a path to what replaces it
    seen: list = field(default_factory=list)  # the path and the headers of each request, as text
    requests: int = 0
    sent: int = 0
    last_target: str = ""
    ports: list = field(default_factory=list)  # the client's end of each request
    # Given each request first. It may return (status, headers, body), which is then the reply.
    intercept: Callable = lambda request: None


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass


class _Handler(QuietHandler):
    def do_GET(self):
        faults = self.server.faults
        faults.requests += 1
        faults.last_target = self.path
        faults.seen.append(f"{self.path}\n{self.headers}")
        faults.ports.append(self.client_address[1])
        time.sleep(faults.delay)
        if reply := faults.intercept(self):
            status, headers, body = reply
            return self.wfile.write(body[: self.head(status, headers, len(body))])
        if faults.forbidden and self.path.endswith(faults.forbidden):
            return self.head(403, {}, 0)
        for old, new in faults.moved.items():
            if self.path.startswith(old):
                return self.head(302, {"Location": new + urlsplit(self.path).path[len(old) :]}, 0)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        span = asked and (int(asked[1]), int(asked[2]))
        fault = faults.plan.pop(0) if span and span[1] - span[0] > _LARGE and faults.plan else None
        if fault in ("503", "403"):
            return self.head(int(fault), {}, 0)
        if fault in ("drop", "cut"):
            self.close_connection = True
        if fault == "drop":
            return None
        if fault in ("short", "shifted"):
            span = span[0] - (fault == "shifted"), span[1] - 1
        with contextlib.suppress(ConnectionError):
            self.answer(None if fault == "whole" else span, fault)
        return None

    do_HEAD = do_GET  # noqa: N815

    def do_CONNECT(self):
        """Be a proxy's tunnel to another server on loopback."""
        self.server.faults.seen.append(f"CONNECT {self.path}\n{self.headers}")
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {self.connection: far, far: self.connection}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    def head(self, status, headers, size, fault=None):
        """Send the head of a reply, and return how many bytes of the body to send."""
        self.send_response(status)
        for name, value in {**headers, "Content-Length": size}.items():
            self.send_header(name, '"other"' if (name, fault) == ("ETag", "changed") else value)
        self.end_headers()
        size = 0 if self.command == "HEAD" else size // 2 if fault == "cut" else size
        self.server.faults.sent += size
        time.sleep(size / self.server.faults.rate)
        return size


class _Files(_Handler):
    def answer(self, span, fault):
        path = self.server.backing / unquote(urlsplit(self.path).path).lstrip("/")
        if not path.is_file():
            self.head(self.server.faults.absent, {}, 0)
            return
        size, headers = (
            path.stat().st_size,
            {self.server.faults.stamp: f'"{path.stat().st_mtime_ns}"'},
        )
        first, last = (span[0], min(span[1], size - 1)) if span else (0, size - 1)
        if span:
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        status = 200 if not span else 206 if first < size else 416
        if count := self.head(status, headers, max(0, last + 1 - first), fault):
            with path.open("rb") as file:
                self.connection.sendfile(file, first, count)


class _Proxy(_Handler):
    def answer(self, span, fault):
        headers = {name: value for name, value in self.headers.items() if name != "Range"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1]}"
        with contextlib.closing(http.client.HTTPConnection(*self.server.backing)) as upstream:
            upstream.request(self.command, self.path, headers=headers)
            reply = upstream.getresponse()
            body = reply.read()
        kept = {
            n: reply.headers[n]
            for n in ("ETag", "Content-Range", "Last-Modified")
            if n in reply.headers
        }
        size = int(reply.headers["Content-Length"]) if self.command == "HEAD" else len(body)
        self.wfile.write(body[: self.head(reply.status, kept, size, fault)])


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler, tls):
        super().__init__(("127.0.0.1", 0), handler)
        self.connections = weakref.WeakSet()
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def verify_request(self, request, address):
        self.connections.add(request)
        return True

    def server_close(self):
        """Clients keep their connections, which must not outlive the server."""
        super().server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def handle_error(self, request, address):
        pass  # clients hang up on replies that they refuse


@contextlib.contextmanager
def _serving(handler, backing, tls=None):
    with _Server(handler, tls) as server:
        server.backing, server.faults, server.options = backing, Faults(), {}
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def http_server(folder, certificate=None):
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return _serving(_Files, folder, tls)


def new_certificate(folder):
    """Return the path of a certificate for 127.0.0.1 that is its own authority."""
    path = folder / "loopback.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return path


@contextlib.contextmanager
def s3_server(folder):
    """Serve a copy of a folder as the bucket `files`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        host, port = moto.get_host_and_port()
        options = {
            "key": "dummy-key",
            "secret": "dummy-secret",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        direct_options = {**options, "endpoint_url": f"http://{host}:{port}"}
        direct = s3fs.S3FileSystem(**direct_options)
        direct.call_s3("create_bucket", Bucket="files")
        for path in folder.rglob("*"):
            if path.is_file():
                direct.pipe_file(f"files/{path.relative_to(folder)}", path.read_bytes())
        with _serving(_Proxy, (host, port)) as server:
            server.options, server.url = {**options, "endpoint_url": server.url}, "s3://files"
            server.direct_options = direct_options  # the proxy serves only reads
            yield server
    finally:
        moto.stop()
