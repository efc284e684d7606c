"""Loads over HTTP on loopback: from nginx, and from a server that has a network's delays."""

import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gpuckpt
from gpuckpt.core.limits import CORES

from .measure import Contest
from .sockets import receive_floor
from .workloads import Workload, transformer

_NGINX = """
daemon off;
{user}
worker_processes {cores};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    log_not_found off;
    sendfile on;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{port}; root "{root}"; }}
}}
"""


@contextlib.contextmanager
def _nginx(program: str, home: Path, root: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    user = "user root;" if os.geteuid() == 0 else ""  # else its workers cannot read the folder
    settings = home / "nginx.conf"
    settings.write_text(_NGINX.format(user=user, cores=CORES, port=port, root=root))
    with subprocess.Popen([program, "-p", home, "-c", settings, "-e", "stderr"]) as server:
        try:
            while not (home / "nginx.pid").exists():  # which it writes once it listens
                if server.poll() is not None:
                    raise SystemExit("nginx did not start")
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def _download_then_load(url: str, folder: Path, copy: Path, threads: int) -> object:
    def download(name: str) -> None:
        with urllib.request.urlopen(f"{url}/{name}") as reply, open(copy / name, "wb") as out:
            shutil.copyfileobj(reply, out, 1 << 20)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(download, os.listdir(folder)))
    return gpuckpt.load(copy, device="cpu")


def _downloads(url: str, folder: Path, copy: Path) -> dict[str, Callable[[], object]]:
    download = partial(_download_then_load, url, folder, copy)
    return {
        "download, then load": partial(download, 1),
        "download 8 files at once, then load": partial(download, 8),
    }


def _clear(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def _save(workload: Workload, folder: Path, format: str) -> str:
    """Write 8 shards into a folder, and return the name that opens them."""
    name = "model" if format == "tf" else "model.safetensors"
    gpuckpt.save(folder / name, workload.tensors(), format, shards=8)
    os.sync()  # write-back must not run beside the timed loads
    return name


def nginx(folder: Path, tiny: bool) -> Iterator[Contest]:
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        print("nginx is not on the PATH, so its rows are skipped; Debian and conda-forge have it")
        return
    workload, copy = Workload(transformer(18)).sized(tiny), folder / "copy"
    with _nginx(program, folder, folder) as site:
        for format in ("tf", "safetensors"):
            url, served = f"{site}/{format}", folder / format
            ours = partial(gpuckpt.load, f"{url}/{_save(workload, served, format)}", device="cpu")
            title = f"load from nginx, {format}, 8 shards, {workload.nbytes / 1e9:.2f} GB"
            sizes = {f"{url}/{file.name}": file.stat().st_size for file in served.iterdir()}
            bare = {f"{n} bare sockets": partial(receive_floor, sizes, n) for n in (CORES, 12)}
            yield Contest(
                f"{title}, beside sockets", ours, bare, workload.nbytes, 0.83, agree=False
            )
            downloads = _downloads(url, served, copy)
            yield Contest(title, ours, downloads, workload.nbytes, before=partial(_clear, copy))


def _serve(folder: Path, pipe) -> None:
    from tests.servers import http_server

    with http_server(folder) as server:
        server.faults.delay, server.faults.rate = 0.03, 200e6
        pipe.send(server.url)
        pipe.recv()


def remote(folder: Path, tiny: bool) -> Iterator[Contest]:
    """Loopback has no delay and no limit for one connection, and a network has both."""
    workload, served, copy = Workload(transformer(18)).sized(tiny), folder / "in", folder / "copy"
    name = _save(workload, served, "tf")
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    server = context.Process(target=_serve, args=(served, far), daemon=True)
    server.start()
    url = near.recv()
    size = f"{workload.nbytes / 1e9:.2f} GB"
    title = f"load over HTTP, 30 ms a request, 200 MB/s a connection, 8 shards, {size}"
    ours = partial(gpuckpt.load, f"{url}/{name}", device="cpu")
    downloads = _downloads(url, served, copy)
    yield Contest(title, ours, downloads, workload.nbytes, 2, before=partial(_clear, copy))
    near.send(None)
    server.join()
