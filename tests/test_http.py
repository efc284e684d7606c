"""The HTTP client against ordinary servers: refusals, redirects, proxies, TLS, stalls and forks."""

import base64
import contextlib
import email.utils
import json
import multiprocessing
import os
import signal
import socket
import ssl
import threading
import time

import aiohttp
import fsspec.config
import numpy as np
import pytest

import gpuckpt
from gpuckpt import CheckpointError
from gpuckpt.formats.paths import resolve
from gpuckpt.storage import http, waiting
from gpuckpt.storage.connect import store_of
from tests.servers import http_server, new_certificate
from tests.support import assert_all_same, values

ARRAYS = {name: values("float32", (1000, 1000), name) for name in "abc"}
FILE = "plain.safetensors"
EXPIRED = [
    (403, {}, b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>"),
    (400, {}, b"<Error><Code>ExpiredToken</Code><Token-0>s3cret</Token-0></Error>"),
    (401, {"WWW-Authenticate": 'Bearer error_description="The token expired"'}, b""),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    gpuckpt.save(folder / FILE, ARRAYS)
    gpuckpt.save(folder / "tf" / "m", ARRAYS)
    gpuckpt.save(folder / "shards", ARRAYS, "safetensors", shards=3)
    return folder


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True)
def _plain_network(monkeypatch):
    monkeypatch.setattr(http, "DELAYS", (0, 0, 0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server(files):
    with http_server(files) as server:
        yield server


@pytest.fixture
def other(files):
    with http_server(files) as server:
        yield server


@pytest.fixture
def secure(files, certificate):
    with http_server(files, certificate) as server:
        yield server


def assert_loads(server, path=FILE, **options):
    assert_all_same(gpuckpt.load(f"{server.url}/{path}", storage_options=options), ARRAYS)


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def is_data(request):
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    return last - first > 100_000


@pytest.mark.parametrize("status", [400, 401, 403])
@pytest.mark.parametrize("path", [FILE, f"{FILE}?sig=1", "tf/m", "shards", "shards/"])
def test_a_refused_guess_does_not_fail_what_is_readable(server, status, path):
    server.faults.absent = status
    assert_loads(server, path)


@pytest.mark.parametrize("status", [400, 401])
@pytest.mark.parametrize("path", ["tf", "tf/"])
def test_a_refusal_of_everything_is_not_taken_for_an_empty_folder(server, status, path):
    server.faults.intercept = lambda request: (status, {}, b"")
    for call in (gpuckpt.load, gpuckpt.tf.latest_checkpoint):
        with pytest.raises(CheckpointError, match=f"{path}: the server answers {status}"):
            call(f"{server.url}/{path}")


@pytest.mark.parametrize("refusal", EXPIRED)
def test_an_expired_signature_is_named(server, refusal):
    url = f"{server.url}/{FILE}?sig=s3cret"
    server.faults.intercept = lambda request: is_data(request) and refusal
    with pytest.raises(CheckpointError, match=f"{FILE}: tensor .* token has expired"):
        gpuckpt.load(url)
    server.faults.intercept = lambda request: refusal
    with pytest.raises(CheckpointError, match=f"{FILE}: the signature or token has expired") as got:
        gpuckpt.load(url)
    assert "s3cret" not in str(got.value)


@pytest.mark.parametrize("allowed", [1, 2])
def test_an_expiry_while_opening_is_not_a_change_or_a_missing_file(server, allowed):
    """The index is read, the data file is looked for, and then the index is checked again."""
    served = []

    def expire(request):
        if len(served) >= allowed:
            return EXPIRED[0]
        if request.path.startswith(("/tf/m.index?", "/tf/m.data")):
            served.append(request.path)
        return None

    server.faults.intercept = expire
    with pytest.raises(CheckpointError, match="has expired"):
        gpuckpt.load(f"{server.url}/tf/m.index?sig=1")


def test_a_token_that_ends_while_opening_does_not_hide_an_index(tmp_path):
    """Without its index, the first file would pass for the whole model."""
    homes = {name: f"{name}.safetensors" for name in "ab"}
    for name, file in homes.items():
        gpuckpt.save(tmp_path / file, {name: 1})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with http_server(tmp_path) as server:
        replies = iter([None])
        server.faults.intercept = lambda request: next(replies, (401, {}, b""))
        store, path = store_of(f"{server.url}/a.safetensors?sig=1", None, [])
        with pytest.raises(CheckpointError, match="the server answers 401"):
            resolve(path, store)


def test_an_expiry_that_only_the_url_shows(server):
    server.faults.intercept = lambda request: (403, {}, b"")
    with pytest.raises(CheckpointError, match="has expired"):
        gpuckpt.load(f"{server.url}/{FILE}?Expires=1600000000&Signature=x")
    with pytest.raises(CheckpointError, match="403, for a lack of access"):
        gpuckpt.load(f"{server.url}/{FILE}?Expires=9600000000&Signature=x")


@pytest.mark.parametrize("uses", [1, 3, 1000])
def test_a_redirect_is_sent_as_it_is_and_renewed_when_refused(server, other, uses):
    left = {}

    def sign(request):
        target = f"/%70{FILE[1:]}?name=UTF-8%27%27a%2Fb%2fc&n={time.monotonic_ns()}&s=[x]|%7E+"
        left[target] = uses
        return (302, {"Location": other.url + target}, b"") if request.path == f"/{FILE}" else None

    def verify(request):
        left[request.path] -= 1
        return EXPIRED[0] if left[request.path] < 0 else None

    server.faults.intercept, other.faults.intercept = sign, verify
    assert_loads(server)
    resolves = sum(seen.startswith(f"/{FILE}\n") for seen in server.faults.seen)
    assert (resolves == 1) == (uses == 1000)


def test_a_renewed_redirect_must_lead_to_the_same_file(server, tmp_path):
    for seed in "12":
        gpuckpt.save(tmp_path / seed / FILE, {"a": values("float32", (9,), seed)})
    with http_server(tmp_path) as store:
        server.faults.moved = {"/latest/": f"{store.url}/1/"}
        with gpuckpt.open(f"{server.url}/latest/{FILE}") as ckpt:
            server.faults.moved = {"/latest/": f"{store.url}/2/"}
            store.faults.forbidden = f"/1/{FILE}"
            with pytest.raises(CheckpointError, match="changed after"):
                ckpt.read("a")


def test_a_cookie_that_comes_with_a_redirect(server):
    def admit(request):
        if request.headers["Cookie"] != "own=1; pass=2":
            return 302, {"Location": request.path, "Set-Cookie": "pass=2; Path=/"}, b""
        return None

    server.faults.intercept = admit
    assert_loads(server, cookies={"own": "1"})


@pytest.mark.parametrize("location", ["ftp://127.0.0.1/x?s3cret", "http://[s3cret", "//:1/s3cret"])
def test_a_redirect_that_cannot_be_followed(server, location):
    server.faults.intercept = lambda request: (302, {"Location": location}, b"")
    with pytest.raises(CheckpointError, match="redirect's address is not a valid") as caught:
        assert_loads(server)
    assert "s3cret" not in str(caught.value)


def test_a_folder_that_is_named_like_a_file(tmp_path):
    gpuckpt.save(tmp_path / "run.pt" / "model.safetensors", {"w": 1})
    with http_server(tmp_path) as server:
        assert gpuckpt.load(f"{server.url}/run.pt")["w"] == 1


def test_names_that_need_quoting(tmp_path):
    gpuckpt.save(tmp_path / "a b" / "é 5%.safetensors", {"w": 1})
    with http_server(tmp_path) as server:
        for path in ("a b/é 5%", "a%20b/%C3%A9%205%25", "absent/../a b/./é 5%"):
            assert gpuckpt.load(f"{server.url}/{path}.safetensors")["w"] == 1


@pytest.mark.parametrize("form", ["seconds", "date", "hub"])
def test_the_pause_that_a_server_asks_for(server, monkeypatch, form):
    headers = {
        "seconds": {"Retry-After": "90"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 90, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=90'},
    }
    replies, pauses = iter([(429, headers[form], b"")]), []
    monkeypatch.setattr(waiting, "pause", pauses.append)
    server.faults.intercept = lambda request: is_data(request) and next(replies, None)
    assert_loads(server)
    assert pauses == [pytest.approx(90, abs=30)]
    server.faults.intercept = lambda request: (503, {"Retry-After": "3600"}, b"")
    with pytest.raises(CheckpointError, match="503 Service Unavailable, and asks for a pause"):
        assert_loads(server)


def test_replies_in_chunks_that_end_their_connection(server, files):
    data = (files / FILE).read_bytes()

    def answer(request, extra=0):
        if request.path != f"/{FILE}":
            return
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        head = f"HTTP/1.1 206 OK\r\nContent-Range: bytes {first}-{last}/{len(data)}\r\n"
        request.wfile.write(
            f"{head}Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )
        body = data[first : last + 1] + bytes(extra)
        for start in range(0, len(body) + 70_000, 70_000):
            chunk = body[start : start + 70_000]
            request.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        raise ConnectionError  # which closes the connection

    server.faults.intercept = answer
    assert_loads(server)
    server.faults.intercept = lambda request: answer(request, 1)
    with pytest.raises(CheckpointError, match="longer than its range"):
        assert_loads(server)


def test_proxies_from_the_environment(server, other, monkeypatch):
    """`other` has the same files, so it can answer as a proxy."""
    monkeypatch.setenv("http_proxy", other.url.replace("//", "//me:p%40ss@"))
    assert_loads(server, f"{FILE}?s=%2f")
    assert not server.faults.requests
    assert f"{server.url}/{FILE}?s=%2f\n" in "".join(other.faults.seen)
    assert all(f"Proxy-Authorization: {basic('me:p@ss')}" in seen for seen in other.faults.seen)
    other.faults.requests = 0
    assert_loads(server, trust_env=False)
    monkeypatch.setenv("no_proxy", "example.invalid,127.0.0.1")
    assert_loads(server)
    assert not other.faults.requests
    assert not any("Proxy-Authorization" in seen for seen in server.faults.seen)
    assert_loads(server, proxy=other.url, proxy_auth=("you", "x"))
    assert f"Proxy-Authorization: {basic('you:x')}" in other.faults.seen[-1]


@pytest.mark.parametrize("is_secure", [False, True])
def test_https_through_a_proxy(secure, files, certificate, monkeypatch, is_secure):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with http_server(files, certificate if is_secure else None) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:pass@"))
        assert_loads(secure, headers={"X-Token": "t0ken"})
    assert proxy.faults.seen
    assert all(basic("me:pass") in seen and "t0ken" not in seen for seen in proxy.faults.seen)
    assert not any("Proxy-Authorization" in seen for seen in secure.faults.seen)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_tls(secure, certificate, monkeypatch):
    trusting = ssl.create_default_context(cafile=certificate)
    for options in ({"ssl": trusting}, {"ssl_context": trusting}, {"ssl": False}):
        assert_loads(secure, **options)
    # The connections that those left open must not serve a caller who trusts less.
    with pytest.raises(CheckpointError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
        assert_loads(secure)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    secure.faults.plan = ["cut", "drop"]
    assert_loads(secure)
    secure.url = secure.url.replace("127.0.0.1", "localhost")
    with pytest.raises(CheckpointError, match=r"not trusted \(Hostname mismatch"):
        assert_loads(secure)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_options_of_fsspec_and_aiohttp(server, tmp_path, monkeypatch):
    session = {"auth": aiohttp.BasicAuth("me", "pass"), "headers": {"X-A": "old", "X-B": "b"}}
    assert_loads(
        server,
        f"{FILE}?x=1",
        client_kwargs={**session, "timeout": aiohttp.ClientTimeout(total=600, sock_read=60)},
        headers={"x-a": "new"},
        params={"key": "a/b"},
        block_size=0,
        encoded=True,
    )
    for wanted in ("?x=1&key=a%2Fb\n", basic("me:pass"), "x-a: new\n", "X-B: b\n"):
        assert all(wanted in seen and "old" not in seen for seen in server.faults.seen)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login you password x")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert_loads(server, client_kwargs={"trust_env": True})
    assert basic("you:x") in server.faults.seen[-1]
    server.faults.moved = {"/moved/": "/"}
    with pytest.raises(CheckpointError, match="the server answers 302"):
        assert_loads(server, f"moved/{FILE}", allow_redirects=False)


@pytest.mark.parametrize("password", ["p[s3cret]", "s3cret]", "s3cret\u2100", "a@b:c%2F"])
def test_a_password_that_urlsplit_would_quote_in_an_error(server, password):
    server.url = server.url.replace("//", f"//me:{password}@")
    assert_loads(server)
    assert basic(f"me:{password}".replace("%2F", "/")) in server.faults.seen[-1]


@pytest.mark.parametrize("protocol", ["http", "https"])
def test_the_configuration_of_fsspec(server, monkeypatch, protocol):
    """It is the command line's only way to send a header."""
    monkeypatch.setitem(fsspec.config.conf, protocol, {"headers": {"X-Token": "stored"}})
    assert_loads(server)
    assert all("X-Token: stored" in seen for seen in server.faults.seen)
    assert_loads(server, headers={"X-Token": "given"})
    assert "X-Token: given" in server.faults.seen[-1]


@pytest.mark.parametrize("start", ["HTTP://", " http://"])
def test_a_carelessly_written_url_is_not_printed_as_a_local_path(server, start):
    server.url = server.url.replace("http://", f"{start}me:s3cret@")
    assert_loads(server)
    with pytest.raises(CheckpointError, match="no checkpoint") as caught:
        assert_loads(server, "absent?sig=s3cret")
    assert "s3cret" not in str(caught.value)


def test_options_that_change_nothing(server):
    session = {"raise_for_status": False, "max_field_size": 30_000, "requote_redirect_url": True}
    assert_loads(server, client_kwargs=session, encoded=False, batch_size=8, asynchronous=False)


@pytest.mark.parametrize("fault", ["busy", "gone"])
def test_a_redirect_is_renewed_when_its_target_is_down(server, files, fault):
    with contextlib.ExitStack() as running:
        mirror = running.enter_context(http_server(files))
        server.faults.moved = {"/": f"{mirror.url}/"}
        with gpuckpt.open(f"{server.url}/{FILE}") as ckpt:
            server.faults.moved = {}
            mirror.faults.intercept = lambda request: (503, {}, b"")
            if fault == "gone":
                running.close()
            assert_all_same(gpuckpt.load(ckpt), ARRAYS)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"header": {"X-Token": "s3cret"}}, "'header'"),
        ({"get_client": print}, "'get_client'"),
        ({"client_kwargs": {"connector": object()}}, "'connector'"),
        ({"ssl": "s3cret.pem"}, "'ssl'"),
        ({"auth": "s3cret"}, "'auth'"),
        ({"timeout": "3"}, "'timeout'"),
        ({"headers": {"X-Token": "s3cret\n"}}, "'X-Token'"),
        ({"proxy_headers": {"X-Token": "s3cret\n"}}, "'X-Token'"),
        ({"headers": {"X-Token: s3cret": ""}}, "header's name"),
    ],
)
def test_an_option_that_cannot_be_honoured(server, options, named):
    with pytest.raises(ValueError, match=named) as caught:
        assert_loads(server, **options)
    assert "s3cret" not in str(caught.value)
    assert not server.faults.requests


@contextlib.contextmanager
def stalling(server, is_chosen, on_stall=lambda: None):
    """Hold back some replies until the block ends. Provides those that were waited out instead."""
    over, early = threading.Event(), []

    def stall(request):
        if is_chosen(request):
            on_stall()
            if not over.wait(20):
                early.append(request)

    server.faults.intercept = stall
    try:
        yield early
    finally:
        over.set()


@pytest.mark.parametrize("timeout", [0.1, aiohttp.ClientTimeout(sock_read=0.1)])
def test_timeouts(server, timeout):
    with stalling(server, is_data), pytest.raises(CheckpointError, match=r"timeout|sent nothing"):
        assert_loads(server, timeout=timeout)


def ctrl_c_once():
    """Return a function whose first call interrupts the main thread, once its helpers all wait."""
    first, main = threading.Lock(), threading.main_thread().ident
    timer = threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGINT])
    return lambda: first.acquire(blocking=False) and timer.start()


@pytest.mark.parametrize("stage", ["headers", "data", "pause"])
def test_ctrl_c_ends_a_stalled_load_and_its_writing(server, stage):
    def is_chosen(request):
        return is_data(request) if stage == "data" else "-00003.safetensors" in request.path

    def busy(request):
        if not is_data(request):
            return None
        interrupt()
        early.extend([request] * (time.monotonic() > start + 19))
        return 503, {"Retry-After": "20"}, b""

    out, interrupt = {name: np.zeros_like(ARRAYS[name]) for name in ARRAYS}, ctrl_c_once()
    with stalling(server, is_chosen, interrupt) as early:
        if stage == "pause":
            server.faults.intercept, start = busy, time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            gpuckpt.restore(out, f"{server.url}/shards")
        assert not early
    server.faults.intercept = lambda request: None
    assert_loads(server, "shards")  # these replies come after those that were held back
    assert not any(array.any() for array in out.values())


def test_ctrl_c_ends_a_handshake_that_is_not_answered():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = {"timeout": aiohttp.ClientTimeout(sock_connect=20)}
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/{FILE}"
        ctrl_c_once()()
        with pytest.raises(KeyboardInterrupt):
            gpuckpt.load(url, storage_options=options)
        # The first handshake still waits, so the load did not.
        with silent.accept()[0] as connection:
            connection.recv(1 << 16)
            with pytest.raises(BlockingIOError):
                connection.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_connections_of_its_own(secure, certificate, monkeypatch):
    def in_child():
        assert_all_same(gpuckpt.load(ckpt, device="cpu"), ARRAYS)
        assert_all_same(gpuckpt.load(f"{secure.url}/shards", device="cpu"), ARRAYS)

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with gpuckpt.open(f"{secure.url}/{FILE}") as ckpt:
        parents, secure.faults.ports = set(secure.faults.ports), []
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert parents.isdisjoint(secure.faults.ports)
        assert_all_same(gpuckpt.load(ckpt), ARRAYS)
    assert not parents.isdisjoint(secure.faults.ports)


def test_open_checkpoints_share_their_connections(server):
    kept = [gpuckpt.open(f"{server.url}/{FILE}") for _ in range(20)]
    assert len(set(server.faults.ports)) < len(kept)
