"""Reads a pickle as plain data. It imports nothing, calls nothing and hashes nothing.

Python's unpickler is not used even with an allow-list: a few bytes can make it allocate
gigabytes for its memo, or overflow the stack while it hashes a nested key. Here only the opcodes
of protocols 2 to 5 that build data are allowed, and an object is a record of how it was made.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.errors import CheckpointError


class Name(NamedTuple):
    """A class, function or constant that the pickle refers to."""

    module: str
    name: str


class Made:
    """The result of calling `maker` on `arguments`. A dict is one whose maker is None."""

    __slots__ = ("arguments", "items", "maker", "state")

    def __init__(self, maker: Any = None, arguments: Any = ()) -> None:
        self.maker, self.arguments = maker, arguments
        self.items: list[Any] = []  # keys and values in turn, or a container's elements
        self.state: Any = None

    def extend(self, items: list[Any]) -> None:
        self.items += items

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        items = iter(self.items)
        return zip(items, items)

    def attributes(self) -> dict[str, Any]:
        """Return an object's attributes, whether it keeps them in a dict or in slots."""
        found = {}
        for part in self.state[:2] if type(self.state) is tuple else [self.state]:
            if type(part) is Made:
                if len(part.items) > 200:
                    raise ValueError("an object has too many attributes")
                for key, value in part.pairs():
                    if type(key) is str:
                        found[key] = value
        return found


# Opcodes with a count, or a number, of 1, 2, 4 or 8 bytes after them.
_TEXT = {0x8C: 1, 0x58: 4, 0x8D: 8}
_BYTES = {0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8, 0x55: 1, 0x54: 4}
_LONG = {0x8A: 1, 0x8B: 4}
_INTEGER = {0x4B: 1, 0x4D: 2, 0x4A: 4}
_PUT, _IGNORED = {0x71: 1, 0x72: 4}, {0x80: 1, 0x95: 8}
_WIDTHS = _TEXT | _BYTES | _LONG | _INTEGER | _PUT | _IGNORED | {0x6A: 4, 0x47: 8}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}

# One byte can make an object of 120, so each opcode is charged the bytes that it may allocate.
# DCP's metadata is charged about 18 times its size, and a million slices 2.3 GiB.
MAX_MEMORY = 4 << 30
_RATIO, _ALLOWANCE = 28, 32 << 20
_SLOT = 10  # a reference in a list that has room to grow
_COSTS = [_SLOT] * 256
for _cost, _codes in [
    (120, (0x52, 0x81, 0x92, 0x7D, 0x8F)),  # a Made and its list
    (200, (0x63,)),  # a Name and its strings
    (64, (*_TEXT, *_BYTES, 0x28, 0x5D, 0x74, 0x85, 0x86, 0x87, 0x91, 0x93)),
    (32, (*_LONG, 0x4D, 0x4A, 0x47, 0x61, 0x73)),
]:
    for _code in _codes:
        _COSTS[_code] += _cost


def loads(data: bytes) -> Any:
    try:
        return _run(data)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(f"a pickle is damaged or truncated ({error})") from None


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: list[Any] = []
    at = 0
    left = limit = min(_ALLOWANCE + _RATIO * len(data), MAX_MEMORY)
    while True:
        code = data[at]
        at += 1
        left -= _COSTS[code]
        if left < 0:
            raise CheckpointError(
                f"a pickle of {len(data):,} bytes takes more memory than its limit of "
                f"{limit >> 20:,} MiB"
            )
        if code == 0x94:  # MEMOIZE
            memo.append(stack[-1])
        elif code == 0x68:  # BINGET; like MEMOIZE, it is common in DCP's metadata
            stack.append(memo[data[at]])
            at += 1
        elif width := _WIDTHS.get(code):
            number = data[at] if width == 1 else int.from_bytes(data[at : at + width], "little")
            at += width
            if code == 0x6A:  # LONG_BINGET
                stack.append(memo[number])
            elif code in _INTEGER:
                stack.append(number - (number >> 31 << 32))
            elif code in _PUT:
                skipped = max(0, number + 1 - len(memo))
                left -= 2 * _SLOT * skipped
                if left >= 0:
                    memo += [None] * skipped
                    memo[number] = stack[-1]
            elif code == 0x47:  # BINFLOAT
                stack += struct.unpack(">d", data[at - 8 : at])
            elif code not in _IGNORED:
                raw, at = data[at : at + number], at + number
                if code in _LONG:
                    stack.append(int.from_bytes(raw, "little", signed=True))
                else:
                    stack.append(raw.decode("utf-8", "surrogatepass") if code in _TEXT else raw)
        elif 0x85 <= code <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
            stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
        elif code in (0x52, 0x81):  # REDUCE, NEWOBJ
            stack[-1] = Made(stack.pop(-2), stack[-1])
        elif code == 0x28:  # MARK
            marked.append(stack)
            stack = []
        elif code in (0x75, 0x65, 0x90):  # SETITEMS, APPENDS, ADDITEMS
            items, stack = stack, marked.pop()
            stack[-1].extend(items)
        elif code == 0x62:  # BUILD
            state = stack.pop()
            stack[-1].state = state
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in (0x7D, 0x8F, 0x5D):  # EMPTY_DICT, EMPTY_SET, EMPTY_LIST
            stack.append([] if code == 0x5D else Made())
        elif code in (0x74, 0x91, 0x31):  # TUPLE, FROZENSET, POP_MARK
            items, stack = stack, marked.pop()
            stack += [] if code == 0x31 else [tuple(items)]
        elif code in (0x61, 0x73):  # APPEND, SETITEM
            count = 1 if code == 0x61 else 2
            stack[-count - 1].extend(stack[-count:])
            del stack[-count:]
        elif code == 0x93:  # STACK_GLOBAL
            stack[-2:] = [Name(str.__str__(stack[-2]), str.__str__(stack[-1]))]
        elif code == 0x63:  # GLOBAL
            middle = data.index(b"\n", at)
            end = data.index(b"\n", middle + 1)
            stack.append(Name(data[at:middle].decode(), data[middle + 1 : end].decode()))
            at = end + 1
        elif code == 0x92:  # NEWOBJ_EX
            stack[-3:] = [Made(stack[-3], stack[-2])]
        elif code == 0x30:  # POP
            stack.pop()
        elif code == 0x2E:  # STOP
            return stack[-1]
        elif code != 0x51:  # BINPERSID leaves the id itself, which names a storage
            raise ValueError(f"opcode {code:#04x} at byte {at - 1:,} is not allowed")
