"""Opens several paths as one catalog, for `join` and for `open` of a list."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from .. import formats
from ..catalog import Catalog
from ..core.errors import CheckpointError, MismatchError
from ..formats import rank_files
from .axes import Axes, axes_by_name, checked_axes
from .joined import JoinedCatalog

_Options: TypeAlias = Mapping[str, Any] | None

_COUNTERS = ("step", "global_step", "global_steps", "iteration", "epoch")
_KEPT_OPEN = 32  # files, as there may be thousands of ranks


def of_list(given: Sequence[str | Catalog], options: _Options) -> Catalog:
    """Each path means what it means alone, so several may lead to one checkpoint."""
    with _opening(given, partial(formats.open_catalog, storage_options=options)) as members:
        borrowed = [each for each in given if isinstance(each, Catalog)]
        if len(members) == 1 and not borrowed:
            return members[0]
        return JoinedCatalog(_label(members), members, {}, borrowed=borrowed)


def of_ranks(given: str | Sequence[str | Catalog], axes: Axes, options: _Options) -> Catalog:
    entries, pattern = checked_axes(axes), None
    if isinstance(given, str):
        pattern, given = rank_files.matching(given, options)
    with _opening(given, partial(rank_files.open_rank, options=options)) as members:
        if pattern is None and len(members) < len(given):
            raise ValueError("two of the files belong to one checkpoint; give one for each rank")
        borrowed = [each for each in given if isinstance(each, Catalog)]
        paths = [member.path for member in members]
        numbers = None if borrowed else rank_files.check_numbering(paths, pattern)
        _check_one_step(members)
        path = pattern or _label(members)
        names = {name for member in members for name in member.names}
        return JoinedCatalog(path, members, axes_by_name(entries, names, path), numbers, borrowed)


def _check_one_step(members: Sequence[Catalog]) -> None:
    for key in _COUNTERS:
        holders = [member for member in members if key in member.metadata]
        for first, other in itertools.pairwise(holders):
            ours, theirs = first.metadata[key], other.metadata[key]
            if str(ours) != str(theirs):
                cause = f"its {key} is {theirs!r:.40}, and that of {first.path} is {ours!r:.40}"
                raise CheckpointError(f"{cause}; join the files of one save", other.path)


def with_constants(catalog: Catalog) -> Catalog:
    """Add the constants of a SavedModel to its variables."""
    from ..formats.tensorflow.graph import constants_beside

    if catalog.format == "tf-graph":
        return catalog
    constants = constants_beside(catalog)
    if constants is None:
        catalog.close()
        raise MismatchError("it is not a SavedModel, so it has no constants to add", catalog.path)
    return JoinedCatalog(catalog.path, [catalog, constants], {})


@contextlib.contextmanager
def _opening(
    given: Sequence[str | Catalog], open_one: Callable[[str], Catalog]
) -> Iterator[list[Catalog]]:
    """Open each checkpoint once, however many of its files are given. Only an error closes them."""
    if not given:
        raise ValueError("the list of files is empty")
    members: list[Catalog] = []
    known: set[str] = set()
    with contextlib.ExitStack() as on_error:
        for each in given:
            if isinstance(each, Catalog):
                if each not in members:
                    members.append(each)
            elif each not in known:
                member = open_one(each)
                if member.path in known:
                    member.close()
                    continue
                on_error.callback(member.close)
                if len(known) > _KEPT_OPEN:
                    member.close()  # its files are then opened for each read
                members.append(member)
                known.update([member.path, *(file.path for file in member.files)])
        yield members
        on_error.pop_all()


def _label(members: Sequence[Catalog]) -> str:
    return members[0].path + (f" and {len(members) - 1} more" if members[1:] else "")
