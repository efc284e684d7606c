"""The exceptions, and the escaping that keeps text from a file inert when it is printed."""

import copy
import difflib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ParamSpec, Self, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def printable(text: str) -> str:
    """Return `text` with control characters and undecodable bytes spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # how surrogateescape holds a byte that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return ascii(char)[1:-1]


def listed(items: Iterable[str], most: int = 6) -> str:
    """Join quoted names for a message, shortening a long list."""
    names = list(items)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more


class CheckpointError(Exception):
    """A checkpoint is missing or damaged, or does not match what was asked of it.

    `cause` says what is wrong, `file` and `tensor` say where (or are None), and `problems` holds
    the single errors when several were found together. After a restore that failed midway,
    `touched` names the destinations that may have changed.
    """

    # Set if the fault is the whole file's, whichever tensor met it: the size that it should have.
    needed_size: int | None = None

    def __init__(self, cause: str, file: str | None = None, tensor: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.tensor = tensor
        self.touched: tuple[str, ...] = ()
        self._parts: tuple[CheckpointError, ...] = ()

    @classmethod
    def of(cls, problems: Sequence["CheckpointError"], file: str) -> "CheckpointError":
        """Return one error that stands for all of `problems`."""
        if len(problems) == 1:
            return problems[0].at(file)
        error = cls(f"{len(problems)} problems", file)
        error._parts = tuple(problems)
        return error

    @property
    def problems(self) -> tuple["CheckpointError", ...]:
        return self._parts or (self,)

    def at(self, file: str | None = None, tensor: str | None = None) -> Self:
        """Fill in the place, where the code that raised the error did not know it."""
        self.file = file if self.file is None else self.file
        self.tensor = tensor if self.tensor is None else self.tensor
        return self

    def copy(self) -> Self:
        """Return a stored error afresh, so that raising it leaves the stored one as it is."""
        return copy.copy(self)

    def detached(self) -> Self:
        """Drop the traceback, and all that it keeps alive, so that the error can be stored."""
        self.__context__ = None
        return self.with_traceback(None)

    def __str__(self) -> str:
        return "\n  ".join([self._line(None), *(part._line(self.file) for part in self._parts)])

    def _line(self, known_file: str | None) -> str:
        file = "" if self.file in (None, known_file) else f"{self.file}: "
        tensor = "" if self.tensor is None else f"tensor '{self.tensor}': "
        return printable(file + tensor + self.cause)


class NotFoundError(CheckpointError):
    """A path does not name exactly one checkpoint."""


class UnsupportedError(CheckpointError):
    """A file or a tensor may well be sound, but is of a kind that gpuckpt does not read."""


class UnknownTensorError(CheckpointError, KeyError):
    """The checkpoint has no tensor of that name."""


class MismatchError(CheckpointError, ValueError):
    """A destination's shape or dtype does not fit the stored tensor."""


class DeviceError(RuntimeError):
    """A GPU was asked for and cannot be used."""


def once_each(problems: Iterable[CheckpointError]) -> list[CheckpointError]:
    """Merge the errors of the tensors that meet the same fault in the same file."""
    groups: dict[tuple[str | None, str | None], list[CheckpointError]] = {}
    for problem in problems:
        cause = problem.cause if problem.needed_size is None else None
        groups.setdefault((problem.file, cause), []).append(problem)
    merged = []
    for group in groups.values():
        error = max(group, key=lambda problem: problem.needed_size or 0).copy()
        tensors = dict.fromkeys(each.tensor for each in group if each.tensor is not None)
        if len(tensors) > 1:
            error.tensor = None
            error.cause += f" (it affects {listed(tensors, most=3)})"
        merged.append(error)
    return merged


def suggest(name: str, names: Collection[str], likeness: float = 0.6) -> str:
    """Return a clause that offers the names that `name` may have meant, or nothing."""
    # Graphs call a variable `w:0`, and its partitions `w/part_3`; checkpoints store `w`.
    stem = re.sub(r"(/part_\d+)?(:\d+)?$", "", name)
    value = "/.ATTRIBUTES/VARIABLE_VALUE"
    spellings = dict.fromkeys([stem, stem.removesuffix(value), stem + value])
    near = [n for n in spellings if n in names]
    if not near:
        # difflib is slow, so it sees only the names that share the most words with this one.
        words = set(re.findall(r"[^\W_]+", name))
        likely = sorted(names, key=lambda other: -sum(word in other for word in words))
        near = difflib.get_close_matches(name, likely[:500], cutoff=likeness)
    return f"; did you mean {listed(near)}?" if near else ""


def release_frames(error: BaseException, earlier: BaseException | None) -> None:
    """Drop the variables that an error's finished frames hold, as far as an `earlier` error."""
    link: BaseException | None = error
    while link is not None and link is not earlier:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__


def releases_on_error(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep a traceback from holding a failed call's arrays and files, which a retry needs."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        earlier = sys.exception()  # the caller's own, if it is handling one
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            release_frames(error, earlier)
            raise

    return call
