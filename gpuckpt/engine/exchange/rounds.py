"""One rank's part in an exchange. Its workers read the next round while it sends this one."""

import collections
import contextlib
import copy
from collections.abc import Generator, Sequence

import numpy as np

from ...core.columns import Column, column, filled
from ...core.limits import Limits
from ..checksums import Hashed, judge_parts
from ..moves import Draft, Moves
from ..plan import make_plan
from ..run import Progress, Run
from ..targets import Targets
from ..team import Team, Wire, uninterrupted
from .needs import Needs, Pool, stacked
from .parcels import OUTBOXES, Parcels, Step
from .placing import Placer
from .schedule import schedule


class Exchange:
    """It is used like a `Run`: call `finish`, or `completing` if it has a window, once."""

    def __init__(
        self,
        team: Team,
        wire: Wire,
        everyone: Sequence[Needs],
        draft: Draft,
        targets: Targets,
        limits: Limits,
        window: int | None,
        allow_overflow: bool,
    ) -> None:
        """All ranks give the same `limits` and `window`, the bytes that each gets in a round."""
        self._team, self._wire, self._draft, self._targets = team, wire, draft, targets
        pool, rank = Pool(everyone), team.rank
        planned = schedule(pool, limits, window)
        parcels = Parcels(pool, planned, rank, limits.round)
        self._rounds, self._is_silent = planned.rounds, parcels.is_silent
        self._steps: dict[int, list[Step]] = collections.defaultdict(list)
        for turn, step in parcels.steps():
            self._steps[turn].append(step)

        lots, lot = planned.lots, planned.lot[pool.taker == rank]
        self._round = lots.round[lot]  # of each move
        self._extent = filled(len(pool.extents), -1)  # this rank's number for each of the pool's
        self._extent[pool.numbers[rank]] = np.arange(len(draft.extents))
        self._last_round = filled(len(pool.extents))
        np.maximum.at(self._last_round, lots.extent, lots.round)
        self._parts: dict[int, list[Hashed]] = collections.defaultdict(list)

        own = (lots.reader == rank).nonzero()[0]
        self._lots = lots = lots.take(own)
        outbox, inbox = wire.reserve(parcels.outbox_bytes, parcels.inbox_bytes)
        targets.addresses[targets.spare] = outbox
        share = self._share(pool, parcels, own, lot, limits.join_gap)
        self._plan = make_plan(share, (lots.low, lots.high), turns=lots.round)
        self.size = self._plan.size
        self._run = Run(self._plan, targets, allow_overflow)
        self._placer = Placer(
            draft, parcels.incoming, self._plan, targets, wire, inbox, allow_overflow
        )
        self._admitted = -1  # the last round that may have been written to

    def _share(self, pool: Pool, parcels: Parcels, own: Column, lot: Column, gap: int) -> Draft:
        """Return a draft with this rank's lots for extents, and with moves into the outbox."""
        draft, outgoing = self._draft, parcels.outgoing
        share, extent = copy.copy(draft), self._extent[self._lots.extent]
        share.limits = draft.limits._replace(join_gap=min(gap, draft.devices[0].limits.join_gap))
        share.devices = list(dict.fromkeys([*draft.devices, self._wire.device]))
        share.extents = draft.extents.take(extent)
        share.first_piece, share.numbers = draft.first_piece[extent], draft.numbers[extent]
        share.hashed, share.decoded = draft.hashed[extent], draft.decoded[extent]

        share.patterns = patterns = dict(draft.patterns)
        used, pack = np.unique(outgoing.pack, return_inverse=True)
        packs = column(patterns.setdefault(pool.packs[each], len(patterns)) for each in used)
        first_use = np.unique(draft.uses.extent, return_index=True)[1]
        packing = Moves(
            use=first_use[extent[own.searchsorted(outgoing.lot)]],
            source=outgoing.source,
            pattern=packs[pack],
            device=filled(len(outgoing), share.devices.index(self._wire.device)),
            block=filled(len(outgoing), self._targets.spare),
            offset=outgoing.offset,
        )
        is_read_here = np.isin(lot, own)
        share.moves = moves = stacked([draft.moves.take(is_read_here), packing])
        share.uses = draft.uses.take(moves.use)
        share.uses.extent = own.searchsorted(np.concatenate([lot[is_read_here], outgoing.lot]))
        moves.use = np.arange(len(moves))
        return share

    def finish(self, progress: Progress | None = None) -> None:
        """Allocate the targets and fill them all. Raises on every rank if one fails."""
        self._targets.prepare_own()
        with contextlib.closing(self._exchanging(False, progress)) as rounds:
            collections.deque(rounds, 0)
        if progress:
            progress(self.size, self.size)
        self._team.end()

    def completing(self) -> Generator[range, None, None]:
        """Yield each run of new targets that is done and verified, in their order."""
        targets, uses = self._targets, self._draft.uses
        is_used = self._extent >= 0
        last_round = filled(len(self._draft.extents))
        last_round[self._extent[is_used]] = self._last_round[is_used]
        after = filled(len(targets.kind))
        np.maximum.at(after, uses.target, last_round[uses.extent])
        after, first = np.maximum.accumulate(after), 0
        with contextlib.closing(self._exchanging(True, None)) as rounds:
            for turn in rounds:
                # A caller that has all its tensors need not ask again, so the last one must wait.
                done = min(int(after.searchsorted(turn, "right")), len(after) - 1)
                if first < done:
                    self._allocate(int(targets.block[first:done].max()) + 1)
                    yield range(first, done)
                    self._run.check_process()
                    first = done
        self._team.end()
        if first < len(after):
            yield range(first, len(after))

    def touched(self) -> Column:
        """Return the targets that a failed exchange may have written to."""
        begun = self._draft.moves.use[self._round <= self._admitted]
        return np.unique(self._draft.uses.target[begun])

    def _exchanging(self, streams: bool, progress: Progress | None) -> Generator[int, None, None]:
        """Yield the number of each round when its targets have their bytes."""
        run, jobs = self._run, self._plan.jobs
        job_round = self._lots.round[column(job.extents.start for job in jobs)]
        edges = job_round.searchsorted(np.arange(self._rounds + OUTBOXES + 1)).tolist()
        blocks = filled(self._rounds + OUTBOXES)
        np.maximum.at(blocks, self._round, self._draft.moves.block + 1)

        def admit(turn: int) -> None:
            self._admitted = turn
            self._allocate(blocks.item(turn))
            run.admit(edges[turn + 1])

        with run.paced(self._draft.limits.round):
            for turn in range(OUTBOXES):
                admit(turn)
            for turn in range(self._rounds):
                run.wait(edges[turn + 1], progress)
                if streams:
                    run.check_files(jobs[edges[turn] : edges[turn + 1]])
                self._judge(turn, self._swap(turn))
                admit(turn + OUTBOXES)
                yield turn
            self._allocate(self._targets.blocks)
        if not streams:
            run.check_files(jobs)

    def _allocate(self, blocks: int) -> None:
        if blocks > self._targets.ready:
            self._placer.note_streams()
            self._run.allocate(blocks)

    def _swap(self, turn: int) -> list[tuple[int, Hashed]]:
        """Send and receive a round. Returns all ranks' checksums of parts of extents."""
        lots, shares = self._lots, self._run.checksums.shares
        own = range(*lots.round.searchsorted([turn, turn + 1]).tolist())
        findings = [(lots.extent.item(lot), shares.pop(lot)) for lot in own if lot in shares]
        failure = None
        with uninterrupted():
            everyone = self._team.meet("round", findings)
            if not turn and not self._is_silent:
                with self._team.talking():
                    self._wire.connect()
            # The others are now bound to all of the round's steps, so a failure has to wait.
            for step in self._steps.pop(turn, ()):
                with self._team.talking():
                    self._wire.swap(step.sends, step.receives)
                try:
                    if step.receives and not failure:
                        self._placer.place(step.incoming, step.receives[-1].stop)
                except BaseException as error:
                    failure = error
        if failure:
            try:
                raise failure
            finally:
                del failure  # its traceback leads back here
        return [finding for theirs in everyone for finding in theirs]

    def _judge(self, turn: int, findings: Sequence[tuple[int, Hashed]]) -> None:
        """Raise if an extent of this rank's is complete, and its parts miss its checksum."""
        for extent, hashed in findings:
            if self._extent[extent] >= 0:
                self._parts[extent].append(hashed)
        for extent in [each for each in self._parts if self._last_round[each] == turn]:
            judge_parts(self._draft, self._extent.item(extent), self._parts.pop(extent))
