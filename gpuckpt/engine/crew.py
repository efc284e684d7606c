"""Threads that last for one call, so that there is no pool to survive a fork."""

import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

from ..storage import waiting


class Crew:
    """Threads that the caller starts inside a `with` block.

    Leaving waits for them all, whatever happens, and then raises the first error of any of them
    or of the caller. `changed` is notified when there is an error and when a thread ends.
    """

    def __init__(self) -> None:
        # Enter the lock, not the condition: that is Python code, where Ctrl-C can leave it held.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self._process = os.getpid()
        self.error: BaseException | None = None
        self.working = 0
        self._threads: list[threading.Thread] = []
        # A thread holds its lock while it works. Waiting on these is safe against Ctrl-C, which
        # can make Thread.start and Thread.join lose track of a running thread.
        self._busy: list[threading.RLock] = []

    def __enter__(self) -> Self:
        return self

    def is_left_behind(self) -> bool:
        """Say whether this is a forked process, which has the locks but not the threads."""
        return os.getpid() != self._process

    def start(self, work: Callable[[int], None], count: int) -> None:
        self.working = count
        for number in range(count):
            self._busy.append(busy := threading.RLock())
            thread = threading.Thread(target=self._help, args=(work, number, busy), name="gpuckpt")
            self._threads.append(thread)
            thread.start()

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.is_left_behind():
            return
        if error:
            self._fail(error)
        if kind is GeneratorExit and threading.current_thread().name.startswith("gpuckpt"):
            # The garbage collector closes an abandoned loop on any thread, perhaps on one that the
            # others wait for. They stop by themselves, and hold what they write to until then.
            return
        while self._busy:
            try:
                with self.lock:  # under SA_RESTART, Ctrl-C ends only a wait that has a timeout
                    while self.working and not self.error:
                        self.changed.wait(waiting.TICK)
                with self._busy[-1]:
                    self._busy.pop()
            except BaseException as interrupt:
                self._fail(interrupt)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        if kind is GeneratorExit:  # the caller wants no more, so what lay ahead does not matter
            self.error = None
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback leads back here

    def _fail(self, error: BaseException) -> None:
        with self.lock:
            self.error = self.error or error
            self.changed.notify_all()

    def _help(self, work: Callable[[int], None], number: int, busy: threading.RLock) -> None:
        waiting.give_up_when(lambda: self.error)
        with busy:
            try:
                if not self.error:
                    work(number)
            except BaseException as error:
                self._fail(error)
            finally:
                with self.lock:
                    self.working -= 1
                    self.changed.notify_all()
