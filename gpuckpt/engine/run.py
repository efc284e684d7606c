"""Runs a plan on several threads. No thread or stream is still working when a run ends."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ..core.columns import Column, column, filled
from ..core.errors import CheckpointError, MismatchError
from ..devices.base import CastOverflowError, Session, Work
from ..storage import waiting
from .checksums import Checksums
from .cold import reader_for
from .crew import Crew
from .moves import Draft
from .plan import Job, Plan
from .targets import Targets
from .worker import Worker

Progress: TypeAlias = Callable[[int, int], object]  # (bytes done, bytes in all)

_ALLOCATED_AT_ONCE = 256 << 20


class Run:
    """Call `finish`, `completing` or `paced`, once.

    Faults in the files are raised, or added to `damage` if that is given.
    """

    def __init__(
        self,
        plan: Plan,
        targets: Targets,
        allow_overflow: bool = False,
        damage: list[CheckpointError] | None = None,
    ) -> None:
        self._plan, self._targets, self._damage = plan, targets, damage
        self._allow_overflow = allow_overflow
        self.checksums = Checksums(plan)
        self._reader, self._limits = reader_for(plan)
        limits = self._limits
        self._lanes = min(limits.lanes_for(plan.size), max(1, len(plan.jobs)))
        self._longest_turn = 0 if self._lanes == 1 or plan.draft.is_remote else limits.longest_turn
        self._jobs: Sequence[Job] = plan.jobs
        self._crew, self._caller = Crew(), threading.current_thread()
        self._lock, self._changed = self._crew.lock, self._crew.changed  # for the rest
        self._given = self._given_bytes = self._done_bytes = 0
        self._begun: list[Job] = []
        self._settled: set[int] | None = None  # the finished jobs, if somebody waits for them
        self._finished = 0  # the jobs before this one are all settled
        self._admitted = len(plan.jobs)  # and those from this one on must not begin
        self.size = plan.size

    def finish(self, progress: Progress | None = None) -> None:
        """Allocate the targets and fill them all. `progress` is called on this thread."""
        plan, targets = self._plan, self._targets
        targets.prepare_own()
        report = functools.partial(self._report, progress)

        # This thread works too, unless that would mean switching it to another GPU.
        joins = all(device.is_current() for device in plan.draft.devices)
        with self._threads(self._lanes - joins):
            step = self._lanes * self._limits.chunk  # just enough for every worker to start
            while targets.ready < targets.blocks and not self._crew.error:
                self.allocate(max(targets.ready + 1, targets.blocks_within(targets.ready, step)))
                step = _ALLOCATED_AT_ONCE
            if joins and self._jobs:
                self._work(self._lanes - 1, report)
            while not joins and self._crew.working:
                with self._lock:
                    self._changed.wait(0.05 if self._crew.working else 0)
                report()
        self.check_files(self._jobs)
        if progress:
            progress(plan.size, plan.size)

    def completing(self, max_bytes: int) -> Generator[range, None, None]:
        """Fill new targets in their order, and yield each run of them that is done and verified.

        The blocks from the next target on take at most `max_bytes`, unless it alone needs more.
        """
        targets, count = self._targets, len(self._targets.kind)
        after = self._order_jobs()
        needed = np.maximum.accumulate(column([0, *(job.blocks for job in self._jobs)]))[after]
        needed = np.maximum(needed, np.maximum.accumulate(targets.block) + 1)
        first = 0
        with self.paced(max_bytes):
            self.admit(len(self._jobs))
            while first < count:
                room = targets.blocks_within(int(targets.block[first]), max_bytes)
                self.allocate(max(room, int(needed[first])))
                checked, finished = self._finished, self.wait(int(after[first]))
                self.check_files(self._jobs[checked:finished])
                done = min(
                    after.searchsorted(finished, "right"),
                    needed.searchsorted(targets.ready, "right"),
                )
                # A short run lets reading go on while the caller works through the rest.
                done = min(
                    done,
                    needed.searchsorted(
                        targets.blocks_within(int(targets.block[first]), max_bytes // 4), "right"
                    ),
                )
                run = range(first, max(first + 1, int(done)))
                yield run
                self.check_process()
                first = run.stop

    @contextlib.contextmanager
    def paced(self, ahead: int) -> Iterator[None]:
        """Have threads do the jobs that the caller admits, about `ahead` bytes at a time."""
        self._longest_turn = min(self._longest_turn, ahead // (4 * self._lanes))
        self._settled, self._admitted = set(), 0
        with self._threads(self._lanes):
            yield

    def admit(self, jobs: int) -> None:
        """Let the first `jobs` jobs begin, once their targets are allocated."""
        with self._lock:
            self._admitted = jobs
            self._changed.notify_all()

    def wait(self, jobs: int, progress: Progress | None = None) -> int:
        """Wait until at least the first `jobs` jobs are in their targets. Returns how many are."""
        assert self._settled is not None
        while True:
            with self._lock:
                while self._finished in self._settled:
                    self._finished += 1
                if self._crew.error:
                    raise self._crew.error
                if self._finished >= jobs:
                    return self._finished
                self._changed.wait(waiting.TICK)  # Ctrl-C may end only a wait that has a timeout
            self._report(progress)

    def check_process(self) -> None:
        if self._crew.is_left_behind():
            raise RuntimeError("a loop cannot go on in a forked process; begin it there")

    def _report(self, progress: Progress | None) -> None:
        if progress and self._done_bytes < self.size:
            progress(self._done_bytes, self.size)

    def _order_jobs(self) -> Column:
        """Sort the jobs by their first targets. Returns how many each target must wait for."""
        uses, extents = self._plan.draft.uses, len(self._plan.draft.extents)
        lowest, _ = self._plan.draft.target_ranges()
        self._jobs = sorted(
            self._jobs, key=lambda job: lowest[job.extents.start : job.extents.stop].min()
        )
        awaited = np.zeros(extents, np.int64)
        for number, job in enumerate(self._jobs, 1):
            awaited[job.extents.start : job.extents.stop] = number
        after = filled(len(self._targets.kind))
        np.maximum.at(after, uses.target, awaited[uses.extent])
        return np.maximum.accumulate(after)

    def touched(self) -> Column:
        """Return the targets that a failed run may have written to."""
        uses = self._plan.draft.uses
        begun = column(itertools.chain.from_iterable(job.extents for job in self._begun))
        return np.unique(uses.target[np.isin(uses.extent, begun)])

    def allocate(self, blocks: int) -> None:
        """Give memory to the first blocks of the targets, and so work to the workers."""
        if blocks <= self._targets.ready:
            return
        for session in self._prepared:
            session.note_stream()
        self._targets.allocate(blocks)
        with self._lock:
            self._changed.notify_all()

    def check_files(self, jobs: Sequence[Job]) -> None:
        """Raise if a file that these jobs have read has changed."""
        draft = self._plan.draft
        numbers = {draft.extents.file.item(job.extents.start) for job in jobs}
        files = [draft.selection.pieces.files[number] for number in sorted(numbers)]
        for _, (first, *others) in itertools.groupby(files, lambda file: file.checker):
            first.check_reads([first, *others])

    @contextlib.contextmanager
    def _threads(self, count: int) -> Iterator[None]:
        """Have `count` threads work meanwhile."""
        try:
            self._prepared = prepare_devices(
                self._plan, self._targets, self._lanes, self._allow_overflow
            )
            with self._crew:
                self._crew.start(self._work, count if self._jobs else 0)
                yield
        except BaseException:
            del self._targets  # a traceback may keep this object alive, but not the results
            raise
        finally:
            self._prepared = []

    def _work(self, number: int, report: Callable[[], None] | None = None) -> None:
        plan, targets, crew = self._plan, self._targets, self._crew
        worker = Worker(
            plan,
            self._reader,
            targets.addresses,
            self._prepared,
            self.checksums,
            number,
            lambda: crew.error,
        )
        followed = -1
        try:
            with worker:
                while turn := self._take_turn():
                    if followed != (ready := targets.ready):
                        worker.follow()  # earlier work may still use the blocks that are new
                        followed = ready
                    for job in self._jobs[turn.start : turn.stop]:
                        self._do(job, worker)
                        if report and not self._crew.error:
                            report()
                    if self._settled is not None:
                        worker.settle()
                        with self._lock:
                            self._settled.update(turn)
                            self._changed.notify_all()
                worker.settle()
        except CastOverflowError as overflow:
            raise overflow_error(plan.draft, targets, overflow.use) from None

    def _do(self, job: Job, worker: Worker) -> None:
        with self._lock:
            if self._crew.error:
                return
            self._begun.append(job)
            self._done_bytes += job.size
        for fault in worker.faults_in(job):
            if self._damage is None:
                raise fault
            self._damage.append(fault)

    def _take_turn(self) -> range:
        """Return the next jobs for one worker, once their targets are allocated.

        It takes several in a row while many are left: threads that alternate at every chunk
        defeat the kernel's read-ahead, which costs a third of a cold disk's speed.
        """

        def is_admitted() -> bool:
            has_memory = self._jobs[self._given].blocks <= self._targets.ready
            return has_memory and self._given < self._admitted

        count = len(self._jobs)
        with self._lock:
            while not (self._crew.error or self._given == count or is_admitted()):
                # A caller that keeps its loop open must not keep the process from ending.
                is_idle = not self._changed.wait(0.25)
                if is_idle and not (self._caller.is_alive() or threading.main_thread().is_alive()):
                    raise RuntimeError("the process is ending")
            first = self._given
            share = (self._plan.size - self._given_bytes) // (4 * self._lanes)
            enough = self._given_bytes + min(share, self._longest_turn)
            while not self._crew.error and self._given < count and is_admitted():
                self._given_bytes += self._jobs[self._given].size
                self._given += 1
                if self._given_bytes >= enough:
                    break
            return range(first, self._given)


def prepare_devices(
    plan: Plan, targets: Targets, lanes: int, allow_overflow: bool
) -> list[Session]:
    """Get each of a plan's devices ready for its moves."""
    sessions = []
    for number, device in enumerate(plan.draft.devices):
        own = [moves.pattern[moves.device == number] for moves in (plan.moves, plan.decoded)]
        counts = np.bincount(np.concatenate(own)).tolist()
        patterns = {pattern: count for pattern, count in zip(plan.patterns, counts) if count}
        work = Work(
            patterns,
            plan.rows,
            plan.draft.scales.values,
            plan.draft.uses.first_scale,
            len(plan.draft.devices),
            lanes,
            plan.slot_bytes,
            targets.allocator(device),
            allow_overflow,
        )
        sessions.append(device.prepare(work))
    return sessions


def overflow_error(draft: Draft, targets: Targets, use: int) -> CheckpointError:
    catalog, uses = draft.selection.catalog, draft.uses
    dtype = targets.layouts[targets.kind[uses.target[use]]].dtype
    return MismatchError(
        f"a finite value is too large for {dtype.name}; choose a wider dtype, or give "
        "allow_overflow=True or --allow-overflow to make such values infinite",
        catalog.path,
        catalog.listing[uses.tensor[use]],
    )
