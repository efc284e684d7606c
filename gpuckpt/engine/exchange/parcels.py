"""Lays out what one rank sends and receives in each round.

A parcel is the dense bytes of a take that another rank reads. Replicas share theirs, and the
parcels of a round that have the same receivers form one message. So an outbox holds about what its
rank has read, however many ranks there are.

A round has several steps if an inbox cannot hold it all. Each rank then sends to the next few ranks
and receives from the few before it, so all are busy at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.columns import Column, Table, changes, column, filled, numbered, ranked
from ..moves import WIDEST_ITEM
from ..team import Message
from .needs import Pool, sets_of, size_of
from .schedule import Schedule

OUTBOXES = 2  # one is filled while the other is sent


@dataclass(eq=False, repr=False)
class Outgoing(Table):
    """A row for each parcel that this rank packs."""

    lot: Column
    source: Column
    pack: Column
    offset: Column  # in the outbox


@dataclass(eq=False, repr=False)
class Incoming(Table):
    """A row for each of this rank's moves that another rank reads, in the order of arrival."""

    move: Column
    step: Column
    offset: Column  # in the inbox


@dataclass(eq=False, repr=False)
class _Deliveries(Table):
    """A row for each message and each of its receivers."""

    round: Column
    sender: Column
    receiver: Column
    start: Column  # in the sender's outbox of that round
    size: Column


class Step(NamedTuple):
    sends: list[Message]
    receives: list[Message]
    incoming: slice


class Parcels:
    """One rank's part of the traffic."""

    def __init__(self, pool: Pool, schedule: Schedule, rank: int, inbox: int) -> None:
        """A step brings at most `inbox` bytes, or what one other rank has for this one."""
        lots, takes = schedule.lots, pool.takes
        sent = (lots.reader[schedule.lot] != pool.taker).nonzero()[0]
        lot, taker = schedule.lot[sent], pool.taker[sent]
        self.is_silent = not len(sent)  # on all ranks

        firsts, parcel = ranked(lot, takes.source[sent], takes.pack[sent])
        lot, source, pack = lot[firsts], takes.source[sent[firsts]], takes.pack[sent[firsts]]
        size = column(map(size_of, pool.packs))[pack]
        size += -size % WIDEST_ITEM
        turn, sender = lots.round[lot], lots.reader[lot]
        _, audience = numbered(sets_of(parcel, taker, len(firsts)).tolist())
        leaders, message = ranked(turn, sender, audience)
        within, message_size = _laid_out(message, size)
        start, _ = _laid_out(ranked(turn[leaders], sender[leaders])[1], message_size)

        is_own = sender == rank
        offset = (start[message] + within)[is_own]
        self._outbox = int((offset + size[is_own]).max(initial=0))
        self.outbox_bytes = OUTBOXES * self._outbox
        offset += turn[is_own] % OUTBOXES * self._outbox
        self.outgoing = Outgoing(lot[is_own], source[is_own], pack[is_own], offset)

        firsts, delivery = ranked(message[parcel], taker)
        carried = message[parcel[firsts]]
        self._deliveries = deliveries = _Deliveries(
            turn[leaders][carried],
            sender[leaders][carried],
            taker[firsts],
            start[carried],
            message_size[carried],
        )
        self._step = _steps(deliveries, pool.ranks, schedule.rounds, inbox)
        self._sent = _in_steps(deliveries.sender == rank, self._step)
        self._received = received = _in_steps(deliveries.receiver == rank, self._step)
        self._place = filled(len(deliveries))  # in this rank's inbox
        self._place[received], totals = _laid_out(self._step[received], deliveries.size[received])
        self.inbox_bytes = int(totals.max(initial=0))

        is_mine = taker == rank
        incoming = Incoming(
            sent[is_mine] - pool.taker.searchsorted(rank),
            self._step[delivery[is_mine]],
            self._place[delivery[is_mine]] + within[parcel[is_mine]],
        )
        self.incoming = incoming.take(np.lexsort((incoming.offset, incoming.step)))

    def steps(self) -> Iterator[tuple[int, Step]]:
        """Yield each step in which this rank takes part, with its round."""
        deliveries, step = self._deliveries, self._step
        start = deliveries.start + deliveries.round % OUTBOXES * self._outbox
        sent_in, received_in = step[self._sent], step[self._received]
        own = np.concatenate([self._sent, self._received])
        numbers, firsts = np.unique(step[own], return_index=True)
        for number, turn in zip(numbers.tolist(), deliveries.round[own[firsts]].tolist()):
            sent = self._sent[_rows_of(number, sent_in)]
            received = self._received[_rows_of(number, received_in)]
            sends = _messages(deliveries.receiver[sent], start[sent], deliveries.size[sent])
            receives = _messages(
                deliveries.sender[received], self._place[received], deliveries.size[received]
            )
            yield turn, Step(sends, receives, _rows_of(number, self.incoming.step))


def _laid_out(group: Column, size: Column) -> tuple[Column, Column]:
    """Put each group's rows end to end. Returns their offsets, and the sizes of the groups."""
    order = group.argsort(kind="stable")
    begins, starts = changes(group[order]), size[order].cumsum() - size[order]
    offset = filled(len(group))
    offset[order] = starts - np.maximum.accumulate(starts * begins)
    return offset, np.add.reduceat(size[order], begins.nonzero()[0])


def _steps(deliveries: _Deliveries, ranks: int, rounds: int, inbox: int) -> Column:
    """Return the step of each delivery. Their numbers rise from round to round."""
    firsts, pair = ranked(deliveries.round, deliveries.sender, deliveries.receiver)
    most = filled(rounds, 1)  # that one rank has for another
    np.maximum.at(most, deliveries.round[firsts], _laid_out(pair, deliveries.size)[1])
    peers = np.maximum(inbox // most, 1)[deliveries.round]
    distance = (deliveries.receiver - deliveries.sender) % ranks
    step: Column = deliveries.round * ranks + (distance - 1) // peers
    return step


def _in_steps(is_chosen: Column, step: Column) -> Column:
    rows = is_chosen.nonzero()[0]
    return rows[step[rows].argsort(kind="stable")]


def _rows_of(value: int, ascending: Column) -> slice:
    return slice(*ascending.searchsorted([value, value + 1]).tolist())


def _messages(peer: Column, start: Column, size: Column) -> list[Message]:
    return list(map(Message, peer.tolist(), start.tolist(), (start + size).tolist()))
