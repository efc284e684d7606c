"""The fake runtime's state, with a method for each CUDA call that CuPy makes."""

# ruff: noqa: N802

import collections
import contextlib
import ctypes
import itertools
import struct
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEVICES = 2
MEMORY = 16 << 30
POISON = 0xA5
_PINNED, _DEVICE = 1, 2
_NULL_STREAM, _NOT_READY = 0, 600
_WITHOUT_CONTEXT = ("getDevice", "getDeviceCount", "deviceGetAttribute", "deviceGetPCIBusId")

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


def build_emulator(folder, *flags, kernels=ROOT / "kernels"):
    """Compile the kernel for the host, and return the path of the library."""
    library = Path(folder) / "emulator.so"
    source = Path(__file__).with_name("emulator.cpp")
    options = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
    subprocess.run(
        ["g++", *options, *warnings, *flags, f"-I{kernels}", source, "-o", library], check=True
    )
    return library


def _launcher(library):
    launch = ctypes.CDLL(str(library)).launch
    launch.argtypes = [ctypes.c_uint] * 3 + [ctypes.c_uint64] * 3
    return launch


class _Stream:
    def __init__(self, device):
        self.device, self.queue, self.submitted, self.done = device, collections.deque(), 0, 0

    def add(self, work):
        self.queue.append(work)
        self.submitted += 1

    def run(self, upto=None):
        while self.done < (self.submitted if upto is None else upto):
            self.done += 1
            self.queue.popleft()()


class Runtime:
    poison = True

    def __init__(self, emulator):
        self.lock = threading.RLock()
        self.faults = []
        self.calls = collections.Counter()
        self.shuffle = None  # a random.Random, to let streams run ahead
        self.skipped_wait = None  # a (file, line) whose wait is ignored
        self.contexts = set()  # the devices on which a call has started one
        self.lent = None  # a device whose memory a framework's CPU arrays pretend to be
        self.allocations = {}  # address -> (size, kind, device)
        self._emulate = _launcher(emulator)
        self._handles = itertools.count(1000)
        self._thread = threading.local()
        self._streams = {(_NULL_STREAM, device): _Stream(device) for device in range(DEVICES)}
        self._events = {}
        self._modules = {}
        self._casts = {}  # that each module was built with

    @contextlib.contextmanager
    def emulating(self, library):
        usual, self._emulate = self._emulate, _launcher(library)
        try:
            yield
        finally:
            self._emulate = usual

    def queued(self):
        return sum(len(stream.queue) for stream in self._streams.values())

    def finish(self):
        with self.lock:
            for stream in list(self._streams.values()):
                stream.run()

    def note_context(self, call):
        """CUDA starts a context on the thread's device at setDevice, and at nearly any call."""
        if call not in _WITHOUT_CONTEXT:
            self.contexts.add(self.getDevice())

    def maybe_advance(self):
        if self.shuffle and self.shuffle.random() < 0.5:
            stream = self.shuffle.choice(list(self._streams.values()))
            stream.run(self.shuffle.randint(stream.done, stream.submitted))

    def _stream(self, handle, same_device=True):
        stream = self._streams[handle or (_NULL_STREAM, self.getDevice())]
        assert not same_device or stream.device == self.getDevice(), "a stream of another device"
        return stream

    def _waits(self):
        frame = sys._getframe(1)
        while frame.f_code.co_filename.startswith(str(Path(__file__).parent)):
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) != self.skipped_wait

    def _holder(self, address):
        for start, (size, kind, device) in self.allocations.items():
            if start <= address < start + size:
                return start + size - address, kind, device
        return 0, 0, None

    # Devices

    def _ensure_context(self):
        pass

    def getDeviceCount(self):
        return DEVICES

    def getDevice(self):
        return getattr(self._thread, "device", 0)

    def setDevice(self, device):
        self._thread.device = device

    def deviceGetAttribute(self, attribute, device):
        return {75: 9, 76: 0}.get(attribute, 0)  # compute capability 9.0

    def deviceGetPCIBusId(self, device):
        return f"0000:{0x1A + device:02X}:00.0"

    def deviceSynchronize(self):
        self.finish()

    # Memory

    def _allocate(self, size, kind):
        pointer = ctypes.c_void_p()
        assert _libc.posix_memalign(ctypes.byref(pointer), 256, size) == 0
        ctypes.memset(pointer, POISON, size * self.poison)
        self.allocations[pointer.value] = size, kind, self.getDevice()
        return pointer.value

    def malloc(self, size):
        return self._allocate(size, _DEVICE)

    def hostAlloc(self, size, flags):
        return self._allocate(size, _PINNED)

    def free(self, address):
        self.finish()  # as cudaFree does
        del self.allocations[address]
        _libc.free(address)

    def freeHost(self, address):
        self.free(address)

    def memGetInfo(self):
        here = _DEVICE, self.getDevice()
        return MEMORY - sum(a[0] for a in self.allocations.values() if a[1:] == here), MEMORY

    def pointerGetMemoryType(self, address):
        return self._holder(address)[1]

    def memcpyAsync(self, target, source, size, kind, stream):
        on_device = {1: [target], 2: [source], 4: [target]}.get(kind, [])
        for address in on_device:
            room, *holder = self._holder(address)
            if not holder[0] and self.lent == self.getDevice():
                continue
            assert holder == [_DEVICE, self.getDevice()], "not this device's memory"
            assert size <= room, "past the end of an allocation"
        if not self._holder(source)[1]:  # CUDA takes pageable memory before it returns
            source = ctypes.string_at(source, size)
        self._stream(stream).add(lambda: ctypes.memmove(target, source, size))

    def memcpy(self, target, source, size, kind):
        self.memcpyAsync(target, source, size, kind, _NULL_STREAM)
        self._stream(_NULL_STREAM).run()

    def memsetAsync(self, target, value, size, stream):
        self._stream(stream).add(lambda: ctypes.memset(target, value, size))

    # Streams and events

    def streamCreateWithPriority(self, flags, priority):
        handle = next(self._handles)
        self._streams[handle] = _Stream(self.getDevice())
        return handle

    def streamDestroy(self, handle):
        if not self._streams[handle].queue:
            del self._streams[handle]

    def streamIsCapturing(self, handle):
        return 0

    def streamSynchronize(self, handle):
        if self._waits():
            self._stream(handle, same_device=False).run()

    def streamWaitEvent(self, handle, event, flags=0):
        if self._waits() and (mark := self._events[event]):
            self._stream(handle).add(lambda: mark[0].run(mark[1]))

    def eventCreateWithFlags(self, flags):
        handle = next(self._handles)
        self._events[handle] = None
        return handle

    def eventDestroy(self, event):
        del self._events[event]

    def eventRecord(self, event, handle):
        stream = self._stream(handle)
        self._events[event] = stream, stream.submitted

    def eventSynchronize(self, event):
        if self._waits() and (mark := self._events[event]):
            mark[0].run(mark[1])

    def eventQuery(self, event):
        mark = self._events[event]
        return _NOT_READY if mark and mark[0].done < mark[1] else 0

    # Kernels

    def moduleLoadData(self, image):
        handle = next(self._handles)
        self._modules[handle] = self.getDevice()
        return handle

    def moduleGetFunction(self, module, name):
        assert name.startswith("scatter_"), f"only the project's kernel can run here, not {name}"
        self._casts[module] = int(name.removeprefix("scatter_"))
        return module

    def moduleUnload(self, module):
        pass

    def launchKernel(self, function, *launch):
        blocks, y, z, threads, block_y, block_z, _, stream, parameters, _ = launch
        assert (y, z, block_y, block_z) == (1, 1, 1, 1)
        assert self._modules[function] == self.getDevice(), "a module of another device"
        pointers = struct.unpack("3Q", ctypes.string_at(parameters, 24))
        table, count, overflow = (ctypes.c_uint64.from_address(p).value for p in pointers)
        is_here = self._holder(table)[1:] == (_DEVICE, self.getDevice())
        assert is_here or self.lent == self.getDevice(), "the table is not here"

        def run():
            casts = self._casts[function]
            if status := self._emulate(casts, blocks, threads, table, count, overflow):
                self.faults.append(f"the emulator refused a launch with status {status}")

        self._stream(stream).add(run)
