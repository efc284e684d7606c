"""The ranks of one call, which meet in step and fail together. An adapter supplies the collectives.

Between two meetings a rank may fail at any point. It then holds one last meeting to say so, which
the others take for whichever meeting they have reached. So nobody waits for a rank that has left.
"""

import contextlib
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from ..devices.base import Device

_T = TypeVar("_T")


class Message(NamedTuple):
    """A range of the outbox or of the inbox. `peer` counts the ranks as `Team.meet` lists them."""

    peer: int
    start: int
    stop: int


class Wire(ABC):
    """Carries bytes from one rank's outbox to another's inbox."""

    device: Device  # that holds both boxes: the host, or one of the rank's targets'
    joins_gpus: bool  # whether the bytes travel from GPU to GPU, wherever the boxes are

    @abstractmethod
    def reserve(self, outbox: int, inbox: int) -> tuple[int, int]:
        """Allocate boxes of these sizes, and return their addresses."""

    @abstractmethod
    def connect(self) -> None:
        """All ranks call this together, before the first `swap`."""

    @abstractmethod
    def swap(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Return once all have left and arrived. Two ranks list their messages in one order."""

    @abstractmethod
    def fetch(self, size: int) -> HostArray:
        """Return the start of the inbox as host memory."""


class Team(ABC):
    """Do all of a call's work inside `with team`, and call `end` when it has succeeded."""

    def __init__(self, name: int) -> None:
        self.name = name  # this rank's, as `gather` gives it
        self.names: list[int] = []  # of all, from the first meeting on
        self._process, self._has_ended = os.getpid(), False

    @abstractmethod
    def gather(self, value: Any) -> Mapping[int, Any]:
        """Send a value to all ranks, and return each one's by its name."""

    @abstractmethod
    def wire(self, devices: Collection[Device], all_have_gpus: bool) -> Wire | None:
        """Return a way to send bytes, if the ranks have one. `devices` hold this one's targets."""

    @property
    def rank(self) -> int:
        return self.names.index(self.name)

    def meet(self, step: str, value: _T) -> list[_T]:
        """Return every rank's value, or raise if one has failed since the last meeting."""
        with self.talking():
            answers = sorted(self.gather(_Answer(step, value)).items())
            self.names = [name for name, _ in answers]
            for name, answer in answers:
                if answer.failure:
                    raise CheckpointError(f"rank {name} {answer.failure}")
            if len({answer.step for _, answer in answers}) > 1:
                raise ValueError("the ranks are making different calls, or not all are dry runs")
        return [answer.value for _, answer in answers]

    def end(self) -> None:
        """Raise unless every rank has succeeded. Later failures concern only their own rank."""
        with uninterrupted():
            self.meet("end", None)
            self._has_ended = True

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """Guard collectives. After an error here all ranks know, or cannot be told."""
        with uninterrupted():
            try:
                yield
            except BaseException:
                self._has_ended = True
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or self._has_ended or os.getpid() != self._process:
            return
        failure = " ".join(f"failed with {type(error).__name__}: {error}".split()).rstrip(":")
        if kind is GeneratorExit:
            failure = "has left its loop before the end"
        # If the others are gone already, this rank's own error is still the one to show.
        with contextlib.suppress(Exception), self.talking():
            self._has_ended = True
            self.gather(_Answer("", None, failure))


class _Answer(NamedTuple):
    step: str
    value: Any
    failure: str | None = None


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, which between two collectives would leave the other ranks in the second."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if caught:
            signal.raise_signal(signal.SIGINT)
