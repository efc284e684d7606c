"""Run a plan on several threads: read, checksum, and hand the bytes to a backend's lanes."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ..catalog import PARTIAL, Extent
from ..catalog.stream import Stream, checksum_error, raw_items
from ..core import geometry
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError, listed
from ..devices.base import Backend, Lane
from .plan import Chunk, Decoding, Job, Plan, Segment, Wanted, copies_of

Progress: TypeAlias = Callable[[int, int], object]  # (bytes done, bytes in all)

_SMALLEST_CHUNK = 1 << 16
_WORTH_A_THREAD = 2 << 20
_REMOTE_WORKERS = 12
_LONGEST_TURN = 64 << 20


def execute(
    work: Sequence[tuple[Backend, Plan]],
    progress: Progress | None = None,
    damage: list[CheckpointError] | None = None,
    done: int = 0,
) -> None:
    """Run each plan on its backend. No thread or stream is still working when this ends.

    Faults in the files are raised, or added to `damage` if that is given. `progress` is called
    on the calling thread, and counts on from the bytes that are `done` already.
    """
    total = done + sum(plan.size for _, plan in work)
    for backend, plan in work:
        files, workers, chunk = plan.files, backend.workers, backend.chunk_bytes
        if files and files[0].remote:  # threads that wait for a server need no core of their own
            workers, chunk = _REMOTE_WORKERS, max(chunk, files[0].request_bytes // backend.slots)
        count = max(1, min(workers, plan.size // _WORTH_A_THREAD))
        # Small loads get small buffers, since pinning memory is slow, and still use every lane.
        # A few header bytes over a round size must not double the chunks.
        share = 1 << (plan.size // count * 63 // 64).bit_length()
        limit = min(chunk, max(share, _SMALLEST_CHUNK))
        report = progress and functools.partial(_report, progress, done, plan.size, total)
        with backend.lanes(count, limit) as lanes:
            _Run(plan, limit, count, damage).run(lanes, report)
        if files:
            files[0].check_reads(files)
        done += plan.size
    if progress:
        progress(total, total)


def _report(progress: Progress, before: int, size: int, total: int, done: int) -> None:
    progress(before + min(done, size), total)


class _Run:
    """What the workers of one plan share."""

    def __init__(
        self, plan: Plan, limit: int, lanes: int, damage: list[CheckpointError] | None
    ) -> None:
        self._jobs, self._partial = plan.jobs(limit), plan.partial_checksums
        self._verify, self._limit, self._damage = plan.verify, limit, damage
        self._lock = threading.Lock()
        self._error: BaseException | None = None
        self._size, self._done, self._given, self._lanes = plan.size, 0, 0, lanes
        self._longest_turn = 0 if lanes == 1 or plan.files[0].remote else _LONGEST_TURN
        # For extents that span chunks: the bytes hashed so far, and (position, size, crc) of each.
        self._hashed: dict[int, tuple[int, list[tuple[int, int, int]], set[str]]] = {}

    def run(self, lanes: Sequence[Lane], report: Callable[[int], None] | None) -> None:
        if len(lanes) == 1:
            self._work(lanes[0], report)
            return
        # A worker holds its lock while it uses its lane. Waiting on these is safe against
        # Ctrl-C, which can make Thread.start and Thread.join lose track of a running thread.
        busy = [threading.RLock() for _ in lanes[1:]]
        threads = [
            threading.Thread(target=self._help, args=pair, name="gpuckpt")
            for pair in zip(lanes[1:], busy)
        ]
        try:
            for thread in threads:
                thread.start()
            self._work(lanes[0], report)
        except BaseException as error:
            self._error = self._error or error
        while busy:
            try:
                with busy[-1]:
                    busy.pop()
            except BaseException as error:
                self._error = self._error or error
        for thread in threads:
            if thread.is_alive():
                thread.join()
        if self._error:
            raise self._error

    def _help(self, lane: Lane, busy: threading.RLock) -> None:
        with busy:
            try:
                self._work(lane, None)
            except BaseException as error:
                self._error = self._error or error

    def _work(self, lane: Lane, report: Callable[[int], None] | None) -> None:
        with lane:
            for job in self._turns():
                try:
                    if isinstance(job, Chunk):
                        self._read(job, lane)
                    else:
                        self._decode(job, lane)
                except CheckpointError as error:
                    self._found(error)
                if report:
                    report(self._done)

    def _turns(self) -> Iterator[Job]:
        """Yield one worker's jobs.

        It takes several in a row while many are left: threads that alternate at every chunk
        defeat the kernel's read-ahead, which costs a third of a cold disk's speed.
        """
        while True:
            with self._lock:
                share = (self._size - self._given) // (4 * self._lanes)
                turn, enough = [], self._given + min(share, self._longest_turn)
                for job in () if self._error else self._jobs:
                    turn.append(job)
                    self._given += job.size
                    if self._given >= enough:
                        break
            if not turn:
                return
            for job in turn:
                if self._error:
                    return
                with self._lock:
                    self._done += job.size
                yield job

    def _found(self, error: CheckpointError) -> None:
        if self._damage is None:
            raise error
        self._damage.append(error.detached())

    def _read(self, chunk: Chunk, lane: Lane) -> None:
        file, size, segments = chunk
        buffers = lane.buffers(segments)
        try:
            file.read_into(segments[0].position, buffers, size)
        except CheckpointError as error:
            raise error.at(tensor=segments[0].tensor) from None
        if self._verify:
            self._hash(segments, buffers)
        lane.deliver(segments, buffers)

    def _hash(self, segments: Sequence[Segment], buffers: Sequence[HostArray]) -> None:
        first = crc = 0
        for index, (_, size, extent, _, _) in enumerate(segments, 1):
            if extent is not None:
                crc = extent.crc.update(buffers[index - 1], crc)
                if index < len(segments) and segments[index].extent is extent:
                    continue
                if size != extent.size or crc != extent.checksum:
                    self._account(extent, segments[first:index], crc)
            first, crc = index, 0

    def _account(self, extent: Extent, run: Sequence[Segment], crc: int) -> None:
        """Note the checksum of a run of segments, and judge the extent if that completes it."""
        size = run[-1].position + run[-1].size - run[0].position
        with self._lock:
            hashed, parts, names = self._hashed.pop(id(extent), (0, [], set()))
            parts.append((run[0].position, size, crc))
            names.update(segment.tensor for segment in run if segment.tensor is not None)
            if hashed + size < extent.size:
                self._hashed[id(extent)] = hashed + size, parts, names
                return
        parts.sort()
        crc = parts[0][2]
        for _, size, part in parts[1:]:
            crc = extent.crc.combine(crc, part, size)
        if extent.checksum == PARTIAL:
            self._partial[id(extent)] = crc
        elif crc != extent.checksum:
            self._found(_blame(checksum_error(extent, crc), sorted(names)))

    def _decode(self, job: Decoding, lane: Lane) -> None:
        names = sorted({wanted.entry.name for wanted in job.wanted})
        try:
            stream = Stream(job.extent, self._verify)
            for wanted in job.wanted:
                stream.enter(wanted.piece.offset, wanted.piece.size)
                self._decode_piece(stream, wanted, lane)
            if not self._error:
                stream.finish()
        except CheckpointError as error:
            raise _blame(error.at(job.extent.file.path), names) from None

    def _decode_piece(self, stream: Stream, wanted: Wanted, lane: Lane) -> None:
        box, dtype = wanted.piece.box, wanted.entry.dtype
        shape, count, itemsize = geometry.shape_of(box), geometry.volume(box), dtype.numpy.itemsize
        strides = geometry.row_major(shape, itemsize)
        origin = tuple((-start, 0) for start, _ in box)
        step, done = self._limit // itemsize, 0
        for batch in (wanted.piece.decoder or raw_items)(stream, dtype, count):
            if self._error:
                return
            if done + len(batch) > count:
                raise CheckpointError(f"damaged data: it holds more than its {count:,} values")
            for start in range(0, len(batch), step):
                values, copies = batch[start : start + step], []
                for part in geometry.boxes_between(shape, done, done + len(values)):
                    offset = geometry.offset_of(part, strides) - done * itemsize
                    copies += copies_of(geometry.relative(part, origin), offset, strides, wanted)
                lane.put(values, copies)
                done += len(values)
        if done < count:
            raise CheckpointError(f"damaged data: it holds {done:,} of its {count:,} values")


def _blame(error: CheckpointError, names: Sequence[str]) -> CheckpointError:
    if len(names) > 1:
        error.cause += f" (the same block also holds {listed(names[1:])})"
    return error.at(tensor=names[0])
