"""Reads a pickle as plain data. It imports nothing, calls nothing and hashes nothing.

Python's unpickler is not used even with an allow-list: a few bytes can make it allocate
gigabytes for its memo, or overflow the stack while it hashes a nested key. Here only the opcodes
of protocols 2 to 5 that build data are allowed, and an object is a record of how it was made.
"""

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.errors import CheckpointError
from .malformed import MALFORMED


class Name(NamedTuple):
    """A class, function or constant that the pickle refers to."""

    module: str
    name: str


class Made:
    """The result of calling `maker` on `arguments`. A dict is one whose maker is None."""

    __slots__ = ("arguments", "is_keyed", "items", "maker", "state")

    def __init__(self, maker: Any = None, arguments: Any = ()) -> None:
        self.maker, self.arguments = maker, arguments
        self.items: list[Any] = []  # keys and values in turn, or a container's elements
        self.is_keyed = False  # whether it was given keys and values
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


class Pickle(NamedTuple):
    value: Any
    size: int  # in bytes
    persistent_ids: list[Any]  # each also stands in `value` for what it names


class TruncatedError(CheckpointError):
    """The bytes end before the pickle does."""


# Opcodes with a count, or a number, of 1, 2, 4 or 8 bytes after them.
_TEXT = {0x8C: 1, 0x58: 4, 0x8D: 8}
_BYTES = {0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8}
_OLD_TEXT = {0x55: 1, 0x54: 4}  # Python 2's str, which is text or bytes
_LONG = {0x8A: 1, 0x8B: 4}
_INTEGER = {0x4B: 1, 0x4D: 2, 0x4A: 4}
_PUT, _IGNORED = {0x71: 1, 0x72: 4}, {0x80: 1, 0x95: 8}
_WIDTHS = _TEXT | _BYTES | _OLD_TEXT | _LONG | _INTEGER | _PUT | _IGNORED | {0x6A: 4, 0x47: 8}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_SET = Name("builtins", "set")

# One byte can make an object of 120, so each opcode is charged the bytes that it may allocate.
# DCP's metadata is charged about 18 times its size, and a million slices 2.3 GiB.
MAX_MEMORY = 4 << 30
_RATIO, _ALLOWANCE = 28, 32 << 20
_SLOT = 10  # a reference in a list that has room to grow
_COSTS = [_SLOT] * 256
for _cost, _codes in [
    (128, (0x52, 0x81, 0x92, 0x7D, 0x8F, 0x6F)),  # a Made and its list
    (200, (0x63,)),  # a Name and its strings
    (64, (*_TEXT, *_BYTES, *_OLD_TEXT, 0x28, 0x5D, 0x74, 0x85, 0x86, 0x87, 0x91, 0x93)),
    (32, (*_LONG, 0x4D, 0x4A, 0x47, 0x49, 0x61, 0x73)),
]:
    for _code in _codes:
        _COSTS[_code] += _cost


# Nearly all of a state dict's pickle is one run of some thirty opcodes, repeated for each tensor:
#     (("storage", type, key, device, count), offset, shape, strides, flag, OrderedDict()[, dtype])
# Taking that run in one step is several times quicker, and gives the same value and memo.
_GET, _NUMBER, _KEEP = rb"(?:h.|j....)", rb"(?:K.|M..|J....)", rb"(r....|\x94)"
_SIZES = rb"(%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,64}t)" % ((_NUMBER,) * 4)
_TENSOR_CALL = re.compile(
    b"".join(
        [
            rb"\((%b{2})(?:X(.)\0\0\0|\x8c(.))([0-9]{1,20})%b" % (_GET, _KEEP),
            rb"(%b%bN?)t%bQ" % (_GET, _NUMBER, _KEEP),
            rb"(%b)%b%b%b%b" % (_NUMBER, _SIZES, _KEEP, _SIZES, _KEEP),
            rb"([\x88\x89]%b\)R)%b(%b?)t%bR%b" % (_GET, _KEEP, _GET, _KEEP, _KEEP),
        ]
    ),
    re.DOTALL,
)
# It must fill the memo's next seven places. As one number, LONG_BINPUT of 0 to 6 is `_PUTS`, and
# `_EACH` adds one to each of those places.
_MEMOIZES = b"\x94" * 7
_PUTS = sum((0x72 | place << 8) << 40 * place for place in range(7))
_EACH = sum(1 << 8 << 40 * place for place in range(7))
_CALL_COST, _NEW_CALL_COST = 520, 1500


def loads(data: bytes) -> Any:
    return read(data).value


def read(data: bytes) -> Pickle:
    """Read the pickle that `data` starts with."""
    return _run(data, [])


def _run(data: bytes, memo: list[Any]) -> Pickle:
    stack: list[Any] = []
    marked: list[list[Any]] = []
    persistent_ids: list[Any] = []
    calls: dict[tuple[bytes, ...], Any] = {}
    at = 0
    left = limit = min(_ALLOWANCE + _RATIO * len(data), MAX_MEMORY)
    try:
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
            elif code == 0x28:  # MARK
                match = _TENSOR_CALL.match(data, at) if data[at] == 0x28 else None
                if match and (cost := _call(match, stack, memo, persistent_ids, calls)):
                    at, left = match.end(), left - cost
                else:
                    marked.append(stack)
                    stack = []
            elif width := _WIDTHS.get(code):
                number = data[at] if width == 1 else int.from_bytes(data[at : at + width], "little")
                at += width
                if code in _TEXT:
                    raw, at = data[at : at + number], at + number
                    stack.append(raw.decode("utf-8", "surrogatepass"))
                elif code in _PUT and number == len(memo):
                    memo.append(stack[-1])
                elif code == 0x6A:  # LONG_BINGET
                    stack.append(memo[number])
                elif code in _INTEGER:
                    stack.append(number - (number >> 31 << 32))
                elif code in _PUT:
                    skipped = max(0, number + 1 - len(memo))
                    left -= 2 * _SLOT * skipped
                    if left >= 0:
                        memo += [None] * skipped
                        memo[number] = stack[-1]
                        calls.clear()  # they may hold what was there
                elif code == 0x47:  # BINFLOAT
                    stack += struct.unpack(">d", data[at - 8 : at])
                elif code not in _IGNORED:
                    raw, at = data[at : at + number], at + number
                    if code in _LONG:
                        stack.append(int.from_bytes(raw, "little", signed=True))
                    else:
                        stack.append(_text_if_valid(raw) if code in _OLD_TEXT else raw)
            elif 0x85 <= code <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
            elif code in (0x52, 0x81):  # REDUCE, NEWOBJ
                stack[-1] = Made(stack.pop(-2), stack[-1])
            elif code in (0x75, 0x65, 0x90, 0x73, 0x61):  # SETITEMS, APPENDS, ADDITEMS, and singly
                if code in (0x73, 0x61):
                    items = [stack.pop(-2), stack.pop()] if code == 0x73 else [stack.pop()]
                else:
                    items, stack = stack, marked.pop()
                stack[-1].extend(items)
                if code in (0x75, 0x73):
                    stack[-1].is_keyed = True
            elif code == 0x62:  # BUILD
                state = stack.pop()
                stack[-1].state = state
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in (0x7D, 0x8F, 0x5D):  # EMPTY_DICT, EMPTY_SET, EMPTY_LIST
                stack.append([] if code == 0x5D else Made(_SET if code == 0x8F else None))
            elif code in (0x74, 0x91, 0x31):  # TUPLE, FROZENSET, POP_MARK
                items, stack = stack, marked.pop()
                stack += [] if code == 0x31 else [tuple(items)]
            elif code == 0x51:  # BINPERSID
                persistent_ids.append(stack[-1])
            elif code == 0x93:  # STACK_GLOBAL
                stack[-2:] = [Name(str.__str__(stack[-2]), str.__str__(stack[-1]))]
            elif code == 0x63:  # GLOBAL
                middle = _line_end(data, at)
                start, at = at, _line_end(data, middle + 1) + 1
                stack.append(Name(data[start:middle].decode(), data[middle + 1 : at - 1].decode()))
            elif code == 0x92:  # NEWOBJ_EX
                stack[-3:] = [Made(stack[-3], stack[-2])]
            elif code == 0x30:  # POP
                stack.pop()
            elif code == 0x2E:  # STOP
                return Pickle(stack[-1], at, persistent_ids)
            elif code == 0x49:  # INT, which Python 2 writes for numbers of 33 to 64 bits
                start, at = at, _line_end(data, at) + 1
                stack.append(int(data[start : at - 1]))
            elif code == 0x6F:  # OBJ, an instance of Python 2's old-style classes
                items, stack = stack, marked.pop()
                stack.append(Made(items[0], tuple(items[1:])))
            else:
                raise ValueError(f"opcode {code:#04x} at byte {at - 1:,} is not allowed")
    except MALFORMED as error:
        kind = TruncatedError if at >= len(data) else CheckpointError
        raise kind(f"a pickle is damaged or truncated ({str(error)[:200]})") from None


def _call(
    match: re.Match[bytes],
    stack: list[Any],
    memo: list[Any],
    persistent_ids: list[Any],
    calls: dict[tuple[bytes, ...], Any],
) -> int:
    """Do all that a `_TENSOR_CALL` does and return its cost, or do nothing and return 0."""
    head, wide, short, key, a, tail, b, start, sizes, c, steps, d, rest, e, kind, f, g = (
        match.groups()
    )
    puts = b"".join((a, b, c, d, e, f, g))
    is_in_order = puts == _MEMOIZES or int.from_bytes(puts, "little") == _PUTS + len(memo) * _EACH
    if not is_in_order or len(key) != (wide or short)[0]:
        return 0
    cost, constant = _CALL_COST, (head, tail, start, sizes, steps, rest, kind)
    if (shared := calls.get(constant)) is None:
        try:
            parts = b"((%bt(%bt%b%b%b%b(%btt." % constant
            shared = calls[constant] = _run(parts, memo).value
        except CheckpointError:  # it refers to one of its own parts
            return 0
        cost = _NEW_CALL_COST
    before, after, offset, shape, strides, flag, hooks, dtype = shared
    name = key.decode()
    storage = (*before, name, *after)
    arguments = (storage, offset, shape, strides, flag, hooks, *dtype)
    stack[-1] = made = Made(stack[-1], arguments)
    memo += name, storage, shape, strides, hooks, arguments, made
    persistent_ids.append(storage)
    return cost


def _line_end(data: bytes, start: int) -> int:
    end = data.find(b"\n", start)
    return len(data) if end < 0 else end


def _text_if_valid(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
