"""The engine's collectives, on torch.distributed."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ..core.dtypes import HostArray
from ..core.pages import allocate
from ..devices import HOST
from ..devices.base import Device
from ..engine.team import Message, Team, Wire

Group: TypeAlias = "dist.ProcessGroup | None"

_TAG = 0x67636B  # keeps gloo from matching these messages with the program's own


def team_of(
    group: Group, of_meshes: Sequence["dist.ProcessGroup"] = (), or_all: bool = False
) -> Team | None:
    """Return the ranks that make a call together, unless this one makes it alone."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):  # `new_group` gives other ranks a number
            raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
        return _Ranks([group]) if group.size() > 1 else None
    if of_meshes:
        return _Ranks(of_meshes)
    if or_all and dist.is_available() and (world := dist.group.WORLD):
        return _Ranks([world])
    return None


class _Ranks(Team):
    def __init__(self, groups: Sequence["dist.ProcessGroup"]) -> None:
        super().__init__(dist.get_rank())
        self._groups = groups

    def gather(self, value: Any) -> dict[int, Any]:
        # Passing on all that is known, along one mesh dimension after another, reaches every rank
        # with the process groups that the mesh already has.
        known = {self.name: value}
        for group in self._groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, known, group)
            known = {rank: value for part in parts for rank, value in part.items()}
        return known

    def wire(self, devices: Collection[Device], all_have_gpus: bool) -> Wire | None:
        # Making a group would take the ranks outside a mesh too, so one that exists must serve.
        whole = (group for group in self._groups if group.size() == len(self.names))
        group = next(whole, dist.group.WORLD)
        assert group
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if backends.get("cuda") != "nccl" or ("cpu" in backends and not all_have_gpus):
            return _Wire(group, self.names, None, HOST) if "cpu" in backends else None
        # NCCL lets only some of a group's ranks talk if all have connected, as `device_id` ensures.
        if group.size() > len(self.names) and group.bound_device_id is None:
            return None
        gpu = torch.device("cuda", torch.cuda.current_device())
        own = (device for device in devices if device.name == str(gpu))
        return _Wire(group, self.names, gpu, next(own, HOST))


class _Wire(Wire):
    """NCCL sends from a `gpu`. If no target is there, the engine's boxes are copies on the host."""

    def __init__(
        self,
        group: "dist.ProcessGroup",
        names: Sequence[int],
        gpu: torch.device | None,
        device: Device,
    ) -> None:
        self._group, self._names, self._gpu = group, names, gpu
        self.device, self.joins_gpus = device, gpu is not None

    def reserve(self, outbox: int, inbox: int) -> tuple[int, int]:
        size = outbox + inbox
        if self.device is HOST:
            self._boxes = self._carried = torch.from_numpy(allocate(size)[:size])
        if self._gpu:
            self._carried = torch.empty(size, dtype=torch.uint8, device=self._gpu)
        if self.device is not HOST:
            self._boxes = self._carried
        self._inbox = outbox
        return self._boxes.data_ptr(), self._boxes.data_ptr() + outbox

    def connect(self) -> None:
        if self._gpu and self._group.size() == len(self._names):
            dist.all_reduce(torch.zeros(1, device=self._gpu), group=self._group)

    def swap(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        is_staged = self._boxes is not self._carried
        if is_staged:
            for start, stop in {(message.start, message.stop) for message in sends}:
                self._carried[start:stop] = self._boxes[start:stop]
        operations = [self._operation(dist.irecv, each, self._inbox) for each in receives]
        operations += [self._operation(dist.isend, each, 0) for each in sends]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        if is_staged and receives:
            arrived = slice(self._inbox, self._inbox + receives[-1].stop)
            self._boxes[arrived] = self._carried[arrived]
        if self._gpu:  # NCCL's `wait` only orders this stream, and the engine has its own
            torch.cuda.current_stream(self._gpu).synchronize()

    def _operation(self, call: Any, message: Message, box: int) -> "dist.P2POp":
        part = self._carried[box + message.start : box + message.stop]
        return dist.P2POp(call, part, self._names[message.peer], self._group, _TAG)

    def fetch(self, size: int) -> HostArray:
        return self._boxes[self._inbox : self._inbox + size].cpu().numpy()
