"""Exchanges a checkpoint's files for new ones, in a way that can be undone even after a kill.

    WORK/new/    the new files, until they move into the folder that holds WORK
    WORK/old/    the files that have made way for them
    WORK/moves   JSON: {"old": {name: identity}, "new": {name: identity}}, each in moving order

`moves` exists only during an exchange. Callers hold the destination's lock, so one that they find
is a killed writer's.
"""

import json
import os
import shutil
from collections.abc import Iterable
from typing import TypeAlias

_Journal: TypeAlias = dict[str, dict[str, list[int]]]


def new_file(work: str, path: str) -> str:
    """Return where the file that will be `path` is written."""
    return os.path.join(work, "new", os.path.basename(path))


def is_unfinished(work: str) -> bool:
    """Say whether a work folder may hold the only copy of an old file."""
    return os.path.exists(_journal_path(work))


def exchange(work: str, old: Iterable[str], new: Iterable[str]) -> None:
    """Move all of `old` out and all of `new` in, or leave things as they were."""
    journal = {
        "old": {os.path.basename(path): _identity(path) for path in old},
        "new": {os.path.basename(path): _identity(new_file(work, path)) for path in new},
    }
    os.mkdir(os.path.join(work, "old"))
    try:
        with open(_journal_path(work), "w") as file:
            json.dump(journal, file)
        for source, target in _moves(work, journal):
            os.rename(source, target)
    except BaseException:
        _undo(work, journal)
        raise
    os.unlink(_journal_path(work))


def recover(work: str, present: Iterable[str]) -> None:
    """Undo what a killed writer left half done, unless another program has written there since.

    `present` lists the checkpoint's files at the destination.
    """
    try:
        with open(_journal_path(work)) as file:
            journal: _Journal = json.load(file)
    except (OSError, ValueError):  # its writer has moved nothing, or is another user
        return
    names = [*journal["old"], *journal["new"]]
    paths = [*present, *(os.path.join(os.path.dirname(work), name) for name in names)]
    known = [*journal["old"].values(), *journal["new"].values()]
    if any(os.sep in name for name in names):
        return
    if any(_identity(path) not in known for path in filter(os.path.lexists, paths)):
        return
    if os.listdir(os.path.join(work, "new")):  # else all had arrived, and may have been read
        _undo(work, journal)
    shutil.rmtree(work, ignore_errors=True)


def _moves(work: str, journal: _Journal) -> list[tuple[str, str]]:
    folder = os.path.dirname(work)
    out = [(os.path.join(folder, name), os.path.join(work, "old", name)) for name in journal["old"]]
    return out + [(new_file(work, name), os.path.join(folder, name)) for name in journal["new"]]


def _undo(work: str, journal: _Journal) -> None:
    for source, target in reversed(_moves(work, journal)):
        if os.path.lexists(target) and not os.path.lexists(source):
            os.rename(target, source)
    if is_unfinished(work):
        os.unlink(_journal_path(work))


def _journal_path(work: str) -> str:
    return os.path.join(work, "moves")


def _identity(path: str) -> list[int]:
    """Return what tells a file from a later one of its name, and survives a rename."""
    status = os.lstat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]
