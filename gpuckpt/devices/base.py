"""What the engine needs from a device, and from whoever owns the memory there."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..core.columns import Column
from ..core.dtypes import Array, HostArray, NumpyDType
from ..core.geometry import Shape
from ..core.limits import Limits
from .patterns import Pattern

Spec: TypeAlias = tuple[Shape, NumpyDType]
# A pattern, the addresses of its source and its target, the block of memory that the target lies
# in, and the plan's number for the use that it serves. It is a bare tuple: slices are many.
Move: TypeAlias = tuple[Pattern, int, int, int, int]


class CastOverflowError(Exception):
    """A move of this use has made a finite value infinite."""

    def __init__(self, use: int) -> None:
        super().__init__(use)
        self.use = use


class Allocator(ABC):
    """Where results and staging come from: a device's own library, or a framework."""

    @abstractmethod
    def empty(self, specs: Sequence[Spec]) -> tuple[list[Any], Column]:
        """Return new contiguous arrays, which are not initialised, and their addresses."""

    def stream(self) -> tuple[int, object] | None:
        """Return the CUDA stream whose earlier work may still use this memory, if there is one.

        That is its handle, and what keeps the handle valid.
        """
        return None


class Packer(Allocator):
    """An allocator whose small results can share a block, so that calls follow bytes."""

    @abstractmethod
    def views(self, block: Any, specs: Sequence[Spec], offsets: Sequence[int]) -> list[Any]:
        """Return contiguous arrays that begin at the given bytes of a block from `empty`."""


class Work(NamedTuple):
    """What a run is about to ask of a device."""

    patterns: Mapping[Pattern, int]  # how many moves have each
    rows: HostArray  # for remapped axes
    scales: HostArray  # float32
    first_scales: Column  # for each use
    devices: int  # that each worker serves
    lanes: int
    slot_bytes: int
    allocator: Allocator
    allow_overflow: bool


class Lane(ABC):
    """One worker's way to one device. Only that worker's thread calls it.

    A worker fills its slots in turn, so that it reads into one while another is on its way.
    """

    def reclaim(self, turn: int) -> None:  # noqa: B027
        """Wait until the slot of this turn can be filled again."""

    def follow(self) -> None:  # noqa: B027
        """Order later moves after the work that the memory's owner has queued so far."""

    @abstractmethod
    def deliver(self, moves: Sequence[Move], slot: int, turn: int) -> None:
        """Start moves out of the slot at an address. This may raise CastOverflowError."""

    def settle(self) -> None:  # noqa: B027
        """Wait until all moves are done. This too may raise CastOverflowError."""

    def close(self) -> None:  # noqa: B027
        """Wait until nothing uses the slots or the targets, whatever has gone wrong."""


class Session(ABC):
    """What the lanes of one run share on one device. It must outlive them."""

    def note_stream(self) -> None:  # noqa: B027
        """Call this on the thread that is about to allocate: its stream may have changed."""

    @abstractmethod
    def lane(self, number: int) -> Lane:
        """Open a lane, on its worker's thread."""


class Device(Packer):
    """There is one object for each."""

    name: str
    limits: Limits
    slots: int  # how many a worker needs to keep the device busy

    def is_current(self) -> bool:
        """Say whether this thread can serve the device without changing any state of its own."""
        return True

    @abstractmethod
    def prepare(self, work: Work) -> Session:
        """Get ready for a run, on the caller's thread."""

    @abstractmethod
    def take_slot(self, size: int) -> HostArray:
        """Return aligned host memory that suits this device, on a thread that has a lane."""

    def return_slots(self, slots: Sequence[HostArray]) -> None:
        """Take back slots that no lane uses any more."""

    @abstractmethod
    def fetch(self, array: Array) -> HostArray:
        """Return an array of any strides as contiguous host memory, perhaps without a copy."""

    def shortage(self, needed: int) -> MemoryError:
        return MemoryError(f"cannot allocate {needed:,} bytes of host memory")

    def __repr__(self) -> str:
        return self.name
