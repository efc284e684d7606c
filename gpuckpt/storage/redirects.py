"""Remembers where each file's URL redirects, so that its ranges go straight there.

Redirects cost a round trip each, and servers ration them. They often lead to a signed URL, which
may expire during a load, or to a mirror, which may go down.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .http import Client, Reply, Request, TransientError


class _StaleError(Exception):
    pass


class Redirects:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._targets: dict[str, Request] = {}
        # By process too, since a fork may copy a lock that is held.
        self._resolving: dict[tuple[int, str], threading.Lock] = {}

    def note(self, reply: Reply) -> None:
        if reply.status == 206:
            self._targets[reply.path] = reply.request

    def read_range(
        self,
        path: str,
        home: Request,
        offset: int,
        buffers: Sequence[Any],
        size: int,
        check: Callable[[Reply], None],
    ) -> None:
        """Do as `Client.read_range`, and ask `home` only if no target is known to work."""

        def read(request: Request, look: Callable[[Reply], None]) -> None:
            self._client.read_range(path, lambda: request, offset, buffers, size, look)

        def check_target(reply: Reply) -> None:
            if reply.status != 206 and target and target.url != home.url:
                raise _StaleError
            check(reply)

        def check_home(reply: Reply) -> None:
            check(reply)
            self.note(reply)
            turn.close()  # the others can go ahead while this body arrives

        while True:
            if target := self._targets.get(path):
                try:
                    return read(target, check_target)
                except (_StaleError, TransientError):
                    if target.url == home.url:
                        raise
            with contextlib.ExitStack() as turn:
                turn.enter_context(
                    self._resolving.setdefault((os.getpid(), path), threading.Lock())
                )
                if self._targets.get(path) is target:  # else another thread has found a new one
                    return read(home, check_home)
