"""Waits that a helper thread gives up once its caller has failed or was interrupted.

Only the main thread hears Ctrl-C, and it must see its helpers stop before their buffers are reused.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

TICK = 0.1  # the most seconds between two checks


class _Limits(threading.local):
    def __init__(self) -> None:
        self.is_abandoned: Callable[[], object] = lambda: False
        self.deadline: float | None = None


_thread = _Limits()


class StalledError(OSError):
    """A server has taken too long."""


class AbandonedError(Exception):
    """Ends a helper's work. Nobody sees it, as the caller raises its own error."""


def give_up_when(is_abandoned: Callable[[], object]) -> None:
    """Set the condition for the rest of this thread's life."""
    _thread.is_abandoned = is_abandoned


def check() -> None:
    if _thread.is_abandoned():
        raise AbandonedError
    if _thread.deadline and time.monotonic() > _thread.deadline:
        raise StalledError("it took longer than its timeout")


@contextlib.contextmanager
def at_most(seconds: float | None) -> Iterator[None]:
    _thread.deadline = seconds and time.monotonic() + seconds
    try:
        yield
    finally:
        _thread.deadline = None


@contextlib.contextmanager
def helpers(count: int, prepare: Callable[[], None]) -> Iterator[ThreadPoolExecutor]:
    """Provide threads that give up when the block is left. Each calls `prepare` first."""
    is_over, is_abandoned = False, _thread.is_abandoned

    def begin() -> None:
        give_up_when(lambda: is_over or is_abandoned())
        prepare()

    with ThreadPoolExecutor(count, "gpuckpt", begin) as pool:
        try:
            yield pool
        finally:
            is_over = True


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check()
        time.sleep(min(left, TICK))


def detached(function: Callable[[], _T]) -> _T:
    """Make a call that cannot be interrupted, on a thread that can be left behind.

    It must not write to the caller's buffers.
    """
    outcome: Future[_T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, name="gpuckpt", daemon=True)
    thread.start()
    while not outcome.done():
        check()
        thread.join(TICK)
    return outcome.result()
