"""The floor for a load from a server."""

import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from gpuckpt.core.pages import allocate

RANGE = 16 << 20


def receive_floor(sizes: Mapping[str, int], threads: int) -> list[Any]:
    """Receive one server's URLs, of the given sizes, into fresh memory, and do nothing else."""
    arrays = {urlsplit(url): allocate(size)[:size] for url, size in sizes.items()}
    runs = [(url, at) for url, data in arrays.items() for at in range(0, data.size, RANGE)]
    server, waiting = next(iter(arrays)), iter(runs)

    def receive(_: int) -> None:
        with socket.create_connection((server.hostname, server.port)) as connection:
            for url, at in waiting:
                part, target = arrays[url][at : at + RANGE], url._replace(scheme="", netloc="")
                request = (
                    f"GET {target.geturl()} HTTP/1.1\r\nHost: {url.netloc}\r\n"
                    f"Range: bytes={at}-{at + part.size - 1}\r\n\r\n"
                )
                connection.sendall(request.encode())
                head, end, _ = connection.recv(4096, socket.MSG_PEEK).partition(b"\r\n\r\n")
                connection.recv(len(head + end))
                is_range = end and head.startswith(b"HTTP/1.1 206")
                if not is_range or connection.recv_into(part, 0, socket.MSG_WAITALL) < part.size:
                    raise RuntimeError(f"the server did not send the range: {head!r}")

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(receive, range(threads)))
    return list(arrays.values())
