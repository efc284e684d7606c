"""Threads that last for one call, so that there is no pool to survive a fork."""

import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self


class Crew:
    """Threads that the caller starts inside a `with` block.

    Leaving waits for them all, whatever happens, and then raises the first error of any of them
    or of the caller. `state` is notified when there is an error and when a thread ends.
    """

    def __init__(self) -> None:
        self.state = threading.Condition()
        self.error: BaseException | None = None
        self.working = 0
        self._threads: list[threading.Thread] = []
        # A thread holds its lock while it works. Waiting on these is safe against Ctrl-C, which
        # can make Thread.start and Thread.join lose track of a running thread.
        self._busy: list[threading.RLock] = []

    def __enter__(self) -> Self:
        return self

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
        if error:
            self._fail(error)
        while self._busy:
            try:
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
        with self.state:
            self.error = self.error or error
            self.state.notify_all()

    def _help(self, work: Callable[[int], None], number: int, busy: threading.RLock) -> None:
        with busy:
            try:
                if not self.error:
                    work(number)
            except BaseException as error:
                self._fail(error)
            finally:
                with self.state:
                    self.working -= 1
                    self.state.notify_all()
