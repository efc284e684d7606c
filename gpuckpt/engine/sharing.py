"""Several ranks serve their requests together: they agree on how, and then share the work.

Without an exchange, each reads what it needs. A checksum covers a whole extent, of which a rank may
need little. Where the ranks' byte ranges in an extent do not interleave, each hashes only its own
range, stretched to meet the next, and every rank combines those checksums into the stored one.
"""

import itertools
import socket
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from .. import engine
from ..catalog import Catalog
from ..core.columns import Column, filled, ranked
from ..core.errors import CheckpointError
from ..core.limits import CORE_IDS, Limits
from ..devices import HOST
from .checksums import Hashed, judge_parts
from .exchange.needs import Needs, needs_of, stacked
from .exchange.rounds import Exchange
from .fingerprint import Fingerprint, difference, fingerprint
from .moves import Draft
from .plan import make_plan
from .requests import Requests
from .run import Progress, Run
from .select import Selection
from .targets import Targets
from .team import Team, Wire

Choice: TypeAlias = Literal["auto"] | bool
_Key: TypeAlias = tuple[int, int, int]  # an extent on any rank: file number, offset, size


def check_choice(exchange: object) -> None:
    if not isinstance(exchange, bool) and exchange != "auto":
        raise ValueError(f"exchange must be 'auto', True or False, not {exchange!r}")


class Filler(Protocol):
    """A `Run`, or one rank's part in a run of several."""

    size: int  # the bytes that it reads

    def finish(self, progress: Progress | None = None) -> None: ...

    def touched(self) -> Column: ...


class _Rank(NamedTuple):
    """What one rank tells the others before any plans."""

    path: str
    fingerprint: Fingerprint
    host: str
    cores: frozenset[int]
    is_remote: bool
    has_gpu: bool
    limits: Limits
    exchange: Choice
    verify: bool
    window: int | None


class Sharing:
    """Making one is collective, and raises if the ranks have opened different checkpoints."""

    def __init__(
        self,
        team: Team,
        selection: Selection,
        requests: Requests,
        targets: Targets,
        exchange: Choice,
        verify: bool,
        window: int | None = None,
    ) -> None:
        """`window` is for targets that are taken in turn: the bytes that a round may bring."""
        self._team, self._catalog = team, selection.catalog
        self._selection, self._requests, self._targets = selection, requests, targets
        self._devices = {layout.device for layout in targets.layouts}
        gpus = self._devices - {HOST}
        self._own = own = _Rank(
            self._catalog.path,
            fingerprint(self._catalog),
            socket.gethostname(),
            CORE_IDS,
            any(file.remote for file in self._catalog.files),
            bool(gpus),
            next(iter(gpus), HOST).limits,
            exchange,
            verify,
            window,
        )
        self._ranks = team.meet("stream" if window else "restore", own)
        for other in self._ranks:
            if other.exchange != exchange:
                raise ValueError(f"exchange is {exchange!r} here, and {other.exchange!r} elsewhere")
            if cause := difference(self._catalog, own.fingerprint, other.fingerprint):
                raise _different(self._catalog, other.path, cause)
        self._wire = self._choose_wire()

    def run(self, allow_overflow: bool) -> Filler:
        """Return what fills the targets, with an exchange or without, as all ranks decide alike."""
        if self._wire:
            return self.exchange(allow_overflow)
        draft = self._draft(self._own.verify)
        paths = [rank.path for rank in self._ranks]
        return _SideBySide(self._team, paths, draft, self._targets, allow_overflow)

    def exchange(self, allow_overflow: bool) -> Exchange:
        ranks, wire, window = self._ranks, self._wire, self._own.window
        assert wire
        limits = min((rank.limits for rank in ranks), key=lambda limits: limits.chunk)
        if any(rank.is_remote for rank in ranks):
            limits = limits._replace(join_gap=limits.remote_join_gap)
        if window:
            window = max(limits.chunk, min(rank.window or window for rank in ranks))
        self._targets.add_spare()
        # A rank that wants its bytes verified may not be the one that reads them.
        draft = self._draft(any(rank.verify for rank in ranks), limits.chunk)
        everyone = self._team.meet("needs", needs_of(draft, self._team.rank, bool(window)))
        self._check_checksums(draft, everyone)
        return Exchange(
            self._team, wire, everyone, draft, self._targets, limits, window, allow_overflow
        )

    def _choose_wire(self) -> Wire | None:
        """Return the way to exchange, unless the ranks had better read for themselves."""
        ranks, exchange = self._ranks, self._own.exchange
        if not exchange:
            return None
        wire = self._team.wire(self._devices, all(rank.has_gpu for rank in ranks))
        if exchange is True and not wire:
            raise ValueError("no process group holds just these ranks; give one as group=")
        # On one host the page cache shares a local file faster than sockets do.
        pays = len({rank.host for rank in ranks}) > 1 or any(rank.is_remote for rank in ranks)
        return wire if wire and (exchange is True or pays or wire.joins_gpus) else None

    def _draft(self, verify: bool, chunk: int | None = None) -> Draft:
        draft = engine.draft(self._selection, self._requests, self._targets, verify, chunk)
        own = self._own
        neighbours = sum(
            rank.host == own.host and not rank.cores.isdisjoint(own.cores) for rank in self._ranks
        )
        draft.limits = draft.limits.among(neighbours, draft.is_remote)
        return draft

    def _check_checksums(self, draft: Draft, everyone: Sequence[Needs]) -> None:
        """Raise if another rank expects another checksum of one of this rank's extents."""
        own = everyone[self._team.rank].extents
        listed = stacked([own, *(needs.extents for needs in everyone)])
        firsts, number = ranked(listed.file, listed.start, listed.length)
        first = firsts[number]
        differing = ((listed.checksum != listed.checksum[first]) & (first < len(own))).nonzero()[0]
        if len(differing):
            ends = np.cumsum([len(needs.extents) for needs in everyone]) + len(own)
            other = self._ranks[ends.searchsorted(differing[0], "right")]
            name = draft.names_in(first[differing[0]])[0]
            raise _different(self._catalog, other.path, f"tensor '{name}' differs")


def _different(catalog: Catalog, other_path: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"the ranks have opened different checkpoints, this one and another rank's "
        f"'{other_path}': {cause}",
        catalog.path,
    )


class _Need(NamedTuple):
    """The range that a rank reads of an extent."""

    start: int
    stop: int
    checksum: int


class _SideBySide:
    """A run in which a rank reads for itself, and shares only the hashing."""

    def __init__(
        self, team: Team, paths: Sequence[str], draft: Draft, targets: Targets, allow_overflow: bool
    ) -> None:
        self._team, self._draft, extents = team, draft, draft.extents
        places = draft.file_numbers(), extents.start, extents.length
        self._keys: list[_Key] = list(zip(*(each.tolist() for each in places)))
        needs = map(_Need, *(each.tolist() for each in (*draft.reaches(), extents.checksum)))
        own = dict(itertools.compress(zip(self._keys, needs), draft.hashed))
        self._shared: list[int] = []
        plan = make_plan(draft, self._shares(own, team.meet("needs", own), paths))
        self._run = Run(plan, targets, allow_overflow)
        self.size = plan.size

    def touched(self) -> Column:
        return self._run.touched()

    def _shares(
        self,
        needs: Mapping[_Key, _Need],
        everyone: Sequence[Mapping[_Key, _Need]],
        paths: Sequence[str],
    ) -> tuple[Column, Column]:
        """Return the range that this rank is to hash of each extent."""
        draft = self._draft
        high = draft.extents.length.copy()
        low = filled(len(high))
        for number in draft.hashed.nonzero()[0].tolist():
            key = self._keys[number]
            own, theirs = needs[key], set()
            for path, other in zip(paths, everyone):
                need = other.get(key, own)
                if need.checksum != own.checksum:
                    cause = f"tensor '{draft.names_in(number)[0]}' differs"
                    raise _different(draft.selection.catalog, path, cause)
                theirs.add(need)
            ranges = sorted(theirs)
            if len(ranges) > 1 and all(a.stop <= b.start for a, b in itertools.pairwise(ranges)):
                edges = [0, *(need.start for need in ranges[1:]), high[number]]
                place = ranges.index(own)
                low[number], high[number] = edges[place], edges[place + 1]
                self._shared.append(number)
        return low, high

    def finish(self, progress: Progress | None = None) -> None:
        """Fill the targets. Raises on every rank if one fails."""
        self._run.finish(progress)
        own = {self._keys[number]: part for number, part in self._run.checksums.shares.items()}
        everyone = self._team.meet("checksums", own)
        for number in self._shared:
            key = self._keys[number]
            # Replicas that read different bytes count twice, and so fail too.
            parts: set[Hashed] = {theirs[key] for theirs in everyone if key in theirs}
            judge_parts(self._draft, number, list(parts))
        self._team.end()
