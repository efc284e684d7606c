"""Waits that a helper thread gives up once its caller has failed or was interrupted.

Only the main thread hears Ctrl-C, and it must see its helpers stop before their buffers are reused.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")

TICK = 0.1  # the most seconds between two checks

_thread = threading.local()


class AbandonedError(Exception):
    """Ends a helper's work. Nobody sees it, as the caller raises its own error."""


def give_up_when(is_abandoned: Callable[[], object]) -> None:
    """Set the condition for the rest of this thread's life."""
    _thread.is_abandoned = is_abandoned


def check() -> None:
    is_abandoned = getattr(_thread, "is_abandoned", None)
    if is_abandoned and is_abandoned():
        raise AbandonedError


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
