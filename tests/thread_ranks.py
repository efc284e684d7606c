"""Ranks as threads of one process, whose boxes may lie on a GPU as they do with NCCL."""

import collections
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpuckpt import devices
from gpuckpt.engine.team import Team, Wire

_PATIENCE = 60  # seconds; then a hang fails the test


class _Room:
    def __init__(self, count, boxes_on):
        self.barrier = threading.Barrier(count, timeout=_PATIENCE)
        self.values, self.boxes_on = {}, boxes_on
        self.mail = {(a, b): queue.Queue() for a in range(count) for b in range(count)}


class ThreadTeam(Team):
    def __init__(self, name, room):
        super().__init__(name)
        self.room, self.counts = room, collections.Counter()

    def gather(self, value):
        self.room.values[self.name] = value
        self.room.barrier.wait()
        everyone = dict(self.room.values)
        self.room.barrier.wait()
        return everyone

    def wire(self, own, all_have_gpus):
        device = devices.choose(self.room.boxes_on)
        return _ThreadWire(self, device if device in own else devices.HOST)


class _ThreadWire(Wire):
    def __init__(self, team, device):
        self._team, self.device = team, device
        self.joins_gpus = device is not devices.HOST

    def reserve(self, outbox, inbox):
        self._team.counts["boxes"] = outbox + inbox
        specs = [((size,), np.dtype("u1")) for size in (outbox, inbox)]
        (self._outbox, self._inbox), addresses = self.device.empty(specs)
        return tuple(addresses.tolist())

    def connect(self):
        self._team.room.barrier.wait()

    def swap(self, sends, receives):
        mail, rank = self._team.room.mail, self._team.rank
        self._team.counts["steps"] += 1
        for peer, start, stop in sends:
            mail[rank, peer].put(self.device.fetch(self._outbox[start:stop]).copy())
        for peer, start, stop in receives:
            data = mail[peer, rank].get(timeout=_PATIENCE)
            assert len(data) == stop - start == len(self._inbox[start:stop])
            self._team.counts["received"] += len(data)
            if self.joins_gpus:
                self._inbox[start:stop].data.copy_from_host(data.ctypes.data, len(data))
            else:
                self._inbox[start:stop] = data

    def fetch(self, size):
        return self.device.fetch(self._inbox[:size])


def on_threads(count, function, boxes_on="cpu"):
    """Call `function(team)` as each rank, and return each one's result or error."""
    room = _Room(count, boxes_on)

    def main(name):
        try:
            with ThreadTeam(name, room) as team:
                return function(team)
        except Exception as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(main, range(count)))
