"""Makes the moves out of an inbox, on the same lanes that make those out of a slot."""

import contextlib
import dataclasses
import itertools

from ...core.columns import Column, changes, numbered
from ...devices import HOST
from ...devices.base import CastOverflowError
from ..crew import Crew
from ..moves import Draft
from ..plan import Plan
from ..run import overflow_error, prepare_devices
from ..targets import Targets
from ..team import Wire
from ..worker import addressed
from .needs import packing_of
from .parcels import Incoming


class Placer:
    """Puts what one rank receives into its targets."""

    def __init__(
        self,
        draft: Draft,
        incoming: Incoming,
        reading: Plan,
        targets: Targets,
        wire: Wire,
        inbox: int,
        allow_overflow: bool,
    ) -> None:
        """`reading` is the same draft's plan for this rank's share, and `inbox` an address."""
        self._targets, self._wire, self._inbox = targets, wire, inbox
        moves = draft.moves.take(incoming.move)
        patterns, pattern = numbered(packing_of(each).unpack for each in draft.patterns)
        moves.source, moves.pattern = incoming.offset, pattern[moves.pattern]
        # A batch is the moves that begin in one chunk of the inbox, and none is longer than that.
        self._chunk = chunk = draft.limits.chunk
        self._plan = dataclasses.replace(
            reading,
            moves=moves,
            decoded=moves.take(slice(0)),
            patterns=patterns,
            slot_bytes=2 * chunk,
            draft=draft,
        )
        batches = int(moves.source.max(initial=0)) // chunk + 1
        # Within a GPU one lane is enough, and each would take staging memory.
        self._lanes = min(draft.limits.workers, batches) if wire.device is HOST else 1
        self._sessions = prepare_devices(self._plan, targets, self._lanes, allow_overflow)

    def note_streams(self) -> None:
        """Call this on the thread that is about to allocate targets."""
        for session in self._sessions:
            session.note_stream()

    def place(self, rows: slice, size: int) -> None:
        """Make some of the incoming moves from the `size` bytes in the inbox, and wait for them."""
        for number, device in enumerate(self._plan.draft.devices):
            own = rows.start + (self._plan.moves.device[rows] == number).nonzero()[0]
            if not len(own):
                continue
            if self._wire.device in (HOST, device):
                self._deliver(number, own, self._inbox)
            else:
                on_host = self._wire.fetch(size)
                self._deliver(number, own, on_host.ctypes.data)

    def _deliver(self, device: int, rows: Column, inbox: int) -> None:
        plan, targets = self._plan, self._targets
        moves = plan.moves.take(rows)
        base = moves.source - moves.source % self._chunk
        edges = [*changes(base).nonzero()[0].tolist(), len(rows)]
        batches = list(itertools.starmap(slice, itertools.pairwise(edges)))
        lanes = min(self._lanes, len(batches))

        # Opening a lane may change the thread's GPU, so the caller takes none.
        def work(number: int) -> None:
            with contextlib.closing(self._sessions[device].lane(number)) as lane:
                lane.follow()
                for batch in batches[number::lanes]:
                    listed = addressed(plan, targets.addresses, moves, batch, inbox)
                    lane.reclaim(0)
                    lane.deliver(listed, inbox + base.item(batch.start), 0)
                lane.settle()

        try:
            with Crew() as crew:
                crew.start(work, lanes)
        except CastOverflowError as overflow:
            raise overflow_error(plan.draft, targets, overflow.use) from None
