"""Finds the checkpoint that a path means: a prefix, any one of its files, a pattern or a folder."""

import glob
import os
import re
from typing import NamedTuple

from ..errors import NotFoundError, listed, suggest
from ..files import File
from ..pb.checkpoint_pb2 import CheckpointState
from .graph import may_be_graph
from .names import DATA, SHARD, STATE_FILE, shard_paths
from .table import is_table

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
_MAX_STATE = 16 << 20


class Location(NamedTuple):
    """A checkpoint, and the shortest path that names it."""

    format: str
    path: str
    files: tuple[str, ...] = ()


def resolve(path: str) -> Location:
    if not path or "\0" in path:
        raise ValueError(f"{path!r} is not a path")
    found = _literal(path)
    if not found and path.startswith("~"):
        found = _literal(path := os.path.expanduser(path))
    return found or _pattern(path)


def _literal(path: str) -> Location | None:
    folder, name = os.path.split(path)
    if name and os.path.lexists(path + ".index"):
        if os.path.isdir(path) and _checkpoints_in(path):
            choices = listed([path + ".index", path + os.sep])
            raise NotFoundError(f"it is both a prefix and a folder; open one of {choices}", path)
        return Location("tf", path)
    if os.path.isdir(path):
        return in_folder(path)
    if not os.path.lexists(path):
        return _prefix(path)
    if name.endswith(".index"):
        return Location("tf", path.removesuffix(".index"))
    if match := DATA.fullmatch(path):
        return Location("tf", match[1])
    if match := SHARD.fullmatch(path):
        return _shards(match[1], int(match[2]))
    if not is_table(File(path)):
        if name == STATE_FILE:
            return from_state(folder)
        if name in _SAVED_MODELS:
            return _saved_model(folder)
        if name.endswith(".meta"):
            return _prefix(path.removesuffix(".meta")) or _not_found(path.removesuffix(".meta"))
        if may_be_graph(File(path)):
            return Location("tf-graph", path)
    return Location("tf-v1", path, (path,))


def _shards(prefix: str, count: int) -> Location:
    return Location("tf-v1", f"{prefix}-?????-of-{count:05}", tuple(shard_paths(prefix, count)))


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or "."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise NotFoundError(f"cannot list the folder: {error.strerror}", folder) from None


def _prefix(path: str) -> Location | None:
    """Return the checkpoint that was saved under `path`, which may be a Saver's pattern."""
    if os.path.lexists(path + ".index"):
        return Location("tf", path)
    if os.path.isfile(path):
        return Location("tf-v1", path, (path,))
    folder, name = os.path.split(path)
    names = _list(folder)
    shards = {(m[1], m[2]) for m in map(SHARD.fullmatch, names) if m}
    if (pattern := SHARD.fullmatch(name)) and pattern.groups() in shards:
        return _shards(os.path.join(folder, pattern[1]), int(pattern[2]))
    counts = sorted(count for prefix, count in shards if prefix == name)
    if len(counts) > 1:
        choices = listed(f"{name}-?????-of-{count}" for count in counts)
        raise NotFoundError(f"several saves have this prefix; open one of {choices}", path)
    if counts:
        return _shards(path, int(counts[0]))
    if any(match and match[1] == name for match in map(DATA.fullmatch, names)):
        return Location("tf", path)  # opening it reports the missing index
    return None


def _checkpoints_in(folder: str) -> dict[str, Location]:
    found = {}
    for name in _list(folder):
        path = os.path.join(folder, name)
        if name.startswith("._"):  # macOS leaves one of these beside each file that it copies
            continue
        if name.endswith(".index"):
            location = Location("tf", path.removesuffix(".index"))
        elif match := DATA.fullmatch(path):
            location = Location("tf", match[1])
        elif match := SHARD.fullmatch(path):
            if f"{match[1]}-?????-of-{match[2]}" in found or not _may_be_v1(path):
                continue
            location = _shards(match[1], int(match[2]))
        elif not name.endswith(".meta") and _may_be_v1(path):
            location = Location("tf-v1", path, (path,))
        else:
            continue
        if location.format == "tf" or location.path not in found:
            found[location.path] = location
    return found


def _graphs_in(folder: str) -> dict[str, Location]:
    paths = (os.path.join(folder, name) for name in _list(folder) if name.endswith(".pb"))
    return {path: Location("tf-graph", path) for path in paths if may_be_graph(File(path))}


def _may_be_v1(path: str) -> bool:
    """Say whether a file is a table, or is named like a checkpoint and so may be a broken one."""
    file = File(path)
    if file.fault:
        return False
    return bool(re.search(r"\.ckpt(-[0-9]+)?(-[0-9]{5}-of-[0-9]{5})?$", path)) or is_table(file)


def _saved_model(folder: str) -> Location:
    return Location("tf", os.path.join(folder, "variables", "variables"))


def in_folder(folder: str) -> Location:
    state = File(os.path.join(folder, STATE_FILE))
    if not state.fault and not is_table(state):
        return from_state(folder)
    if _checkpoints_in(os.path.join(folder, "variables")).get(_saved_model(folder).path):
        return _saved_model(folder)
    found = _checkpoints_in(folder) or _graphs_in(folder)
    if len(found) == 1:
        return found.popitem()[1]
    if found:
        choices = listed(map(os.path.basename, found), most=20)
        raise NotFoundError(f"the folder has several checkpoints; open one of {choices}", folder)
    if any(name in _SAVED_MODELS for name in _list(folder)):
        return _saved_model(folder)  # opening it reports the missing index
    inner = [
        name
        for name in _list(folder)[:1000]
        if any(
            os.path.isfile(os.path.join(folder, name, mark))
            for mark in (STATE_FILE, *_SAVED_MODELS)
        )
    ]
    hint = f"; try its subfolder {listed(inner)}" if inner else ""
    raise NotFoundError(f"the folder has no checkpoint{hint}", folder)


def _read_state(path: str) -> str:
    from google.protobuf import text_format

    file = File(path)
    if file.size > _MAX_STATE:
        raise file.error("it is too large for a checkpoint state file")
    try:
        text = file.read(0, file.size).decode("utf-8-sig")
        state = text_format.Parse(text, CheckpointState())
    except (text_format.ParseError, ValueError) as error:
        raise file.error(
            f"it is not a valid state file ({str(error)[:200]}); open a checkpoint by its prefix"
        ) from None
    if not state.model_checkpoint_path or b"\0" in state.model_checkpoint_path:
        raise file.error("the state file names no checkpoint; open one by its prefix")
    return os.fsdecode(state.model_checkpoint_path)


def from_state(folder: str, state_name: str = STATE_FILE) -> Location:
    """Follow a state file, to the files in its own folder wherever that folder has any.

    The path was true where it was written. Its leading folders are dropped until the rest names
    a place in this one, so that a copy never loads the original's weights.
    """
    state = os.path.join(folder, state_name)
    named = _read_state(state)
    parts = re.split(r"[/\\]", named)
    for skip in range(len(parts)):
        *inner, name = parts[skip:]
        place = os.path.join(folder or ".", *inner)
        if "" not in inner and ".." not in inner and os.path.isdir(place):
            if found := _prefix(os.path.join(folder, *inner, name)):
                return found
            if _checkpoints_in(place):
                break
    if "\\" in named and (found := _prefix(os.path.join(folder, os.path.basename(named)))):
        return found  # the backslash is part of the name
    others = _checkpoints_in(folder)
    if not others and (found := _prefix(os.path.join(folder, named))):
        return found
    there = listed(map(os.path.basename, others), most=20)
    hint = f"; the folder has {there}" if others else ", and neither is any other checkpoint"
    raise NotFoundError(f"it names '{named}', which is not in the folder{hint}", state)


def _pattern(path: str) -> Location:
    if not re.search(r"[*?[]", path):
        return _not_found(path)
    folder, name = os.path.split(path)
    matches = glob.glob(os.path.join(glob.escape(folder), name)) or glob.glob(path)
    found = {
        location
        for match in matches
        if os.path.isfile(match) and os.path.basename(match) != STATE_FILE
        if (location := _literal(match))
    }
    if len(found) == 1:
        return found.pop()
    if not found:
        return _not_found(path)
    names = sorted(location.path for location in found)
    if all(location.files == (location.path,) for location in found):
        return Location("tf-v1", path, tuple(names))  # TensorFlow takes any files as V1 shards
    raise NotFoundError(f"it matches several checkpoints; open one of {listed(names)}", path)


def _not_found(path: str) -> Location:
    folder, name = os.path.split(path)
    if not os.path.isdir(folder or "."):
        raise NotFoundError(f"no checkpoint is there: '{folder}' is not a folder", path)
    names = [os.path.basename(other) for other in _checkpoints_in(folder)]
    steps = [other for other in names if other.startswith(name)]
    hint = f"; did you mean {listed(steps)}?" if steps else suggest(name, names)
    if names and not hint:
        hint = f"; the folder has {listed(names)}"
    raise NotFoundError(f"no checkpoint is there{hint}", path)
