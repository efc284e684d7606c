"""Finds the checkpoint that a path means: a prefix, any of its files, a pattern or a folder."""

import contextlib
import os
import re
from typing import NoReturn

from ..core.errors import CheckpointError, NotFoundError, listed, suggest
from ..pb.checkpoint_pb2 import CheckpointState
from ..storage.signatures import TORCH_SAVES
from ..storage.store import LOCAL, Store
from . import foreign, torch_paths, zero_paths
from .folders import checkpoints_in, graphs_in, owner, saved_model, v1_shards
from .names import (
    DATA,
    DCP_METADATA,
    LATEST,
    SAFETENSORS,
    SAVED_MODELS,
    SHARD,
    STATE_FILE,
    TORCH_MODEL,
    Location,
)
from .one_save import AmbiguousError, are_steps, as_ranks, differ
from .safetensors.shard_sets import Indexes
from .tensorflow.graph import may_be_graph
from .tensorflow.table import is_table

_MAX_STATE = 16 << 20
_TORCH_MARKS = LATEST, TORCH_MODEL, ".index.json", ".pt", ".pth", ".ckpt"
_MARKS = STATE_FILE, DCP_METADATA, SAFETENSORS, ".index", *SAVED_MODELS, *_TORCH_MARKS
_USUAL = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model[-.]|shard-")


def resolve(path: str, store: Store = LOCAL) -> Location:
    if not path or "\0" in path:
        raise ValueError(f"{path!r} is not a path")
    indexes = Indexes(store)
    found = _literal(store, path, indexes)
    if not found and path.startswith("~"):
        found = _literal(store, path := os.path.expanduser(path), indexes)
    return found or _pattern(store, path, indexes)


def _literal(store: Store, path: str, indexes: Indexes) -> Location | None:
    folder, name = os.path.split(path)
    kind = store.kind(path)
    if name and store.kind(path + ".index"):
        if kind == "folder" and checkpoints_in(store, path):
            choices = listed([path + ".index", path + os.sep])
            raise NotFoundError(f"it is both a prefix and a folder; open one of {choices}", path)
        return Location("tf", path)
    if not kind and path.endswith(SAFETENSORS) and store.kind(index := path + ".index.json"):
        return Location("safetensors", index)  # the name under which its shards were saved
    if not kind and path.endswith(".bin") and store.kind(index := path + ".index.json"):
        return Location("torch", index)
    if kind != "file":
        return in_folder(store, path) if kind else _prefix(store, path)
    file = store.file(path)
    if location := owner(store, path, indexes):
        # Looking into a remote file would cost every safetensors file a round trip.
        is_alone = location.files == (path,) and not file.remote
        if not is_alone or file.identify() not in TORCH_SAVES:
            return location
    if not is_table(file):
        if location := zero_paths.owner(store, path):
            return location
        if location := torch_paths.owner(store, path, Indexes(store, "torch")):
            return location
        if name == STATE_FILE:
            return from_state(store, folder)
        if name == LATEST and (location := _from_latest(store, folder)):
            return location
        if name.endswith(".pbtxt") and not store.kind(saved_model(folder).path + ".index"):
            foreign.check_file(store, path)
        if name in SAVED_MODELS:
            return saved_model(folder)
        if (prefix := path.removesuffix(".meta")) != path:
            return _prefix(store, prefix) or _not_found(store, prefix)
        if may_be_graph(file):
            return Location("tf-graph", path)
        if file.size > 10 and file.read(4, 6) == b'\0\0\0\0{"':
            return Location("safetensors", path, (path,))
    return Location("tf-v1", path, (path,))


def _prefix(store: Store, path: str) -> Location | None:
    """Return the checkpoint that TensorFlow saved under `path`, which may be a Saver's pattern."""
    if store.kind(path + ".index"):
        return Location("tf", path)
    if store.kind(path) == "file":
        return Location("tf-v1", path, (path,))
    folder, name = os.path.split(path)
    names = store.names_in(folder)
    shards = {(m[1], m[2]) for m in map(SHARD.fullmatch, names) if m}
    if pattern := SHARD.fullmatch(name):
        location = v1_shards(os.path.join(folder, pattern[1]), int(pattern[2]))
        if pattern.groups() in shards or (not store.can_list and store.kind(location.files[0])):
            return location
    counts = sorted(count for prefix, count in shards if prefix == name)
    if len(counts) > 1:
        choices = listed(f"{name}-?????-of-{count}" for count in counts)
        raise NotFoundError(f"several saves have this prefix; open one of {choices}", path)
    if counts:
        return v1_shards(path, int(counts[0]))
    if any(match and match[1] == name for match in map(DATA.fullmatch, names)):
        return Location("tf", path)  # opening it reports the missing index
    return None


def in_folder(store: Store, folder: str) -> Location:
    state, model = store.file(os.path.join(folder, STATE_FILE)), saved_model(folder)
    if not state.fault and not is_table(state) and state.identify() not in TORCH_SAVES:
        return from_state(store, folder)
    if store.kind(model.path + ".index"):
        return model
    found = _candidates(store, folder)
    if len(found) == 1:
        return found.popitem()[1]
    if found:
        choices = listed(map(os.path.basename, found), most=20) + as_ranks(found)
        raise NotFoundError(f"the folder has several checkpoints; open one of {choices}", folder)
    names = store.names_in(folder)
    if "saved_model.pbtxt" in names and "variables" not in names:
        foreign.check_file(store, os.path.join(folder, "saved_model.pbtxt"))
    if any(name in SAVED_MODELS for name in names):
        return model  # opening it reports the missing index
    inner = [
        name
        for name in names[:100]
        if any(inside.endswith(_MARKS) for inside in store.names_in(os.path.join(folder, name)))
        and not foreign.is_orbax(store, os.path.join(folder, name))
    ]
    hint = f"; try its subfolder {listed(inner)}" if inner else ""
    if others := foreign.in_folder(store, folder):
        hint = f" that can be opened{hint}{others}"
    raise NotFoundError(f"the folder has no checkpoint{hint}", folder)


def _candidates(store: Store, folder: str) -> dict[str, Location]:
    """Return what a folder may mean. `torch.save` files lie beside others, so they come last."""
    if found := checkpoints_in(store, folder):
        names = [os.path.basename(path) for path in found]
        is_stray = len(found) == 1 and SAFETENSORS in names[0] and not _USUAL.match(names[0])
        # transformers prefers safetensors only under their usual names.
        return found | torch_paths.models_in(store, folder) if is_stray else found
    if found := graphs_in(store, folder) or torch_paths.models_in(store, folder):
        return found
    names = store.names_in(folder)
    if step := zero_paths.in_step(store, folder, names) or _from_latest(store, folder):
        return {step.path: step}
    is_model = any(name in SAVED_MODELS for name in names)
    return {} if is_model else torch_paths.checkpoints_in(store, folder)


def _from_latest(store: Store, folder: str) -> Location | None:
    if (step := zero_paths.latest_step(store, folder)) is None:
        return None
    if found := zero_paths.in_step(store, step, store.names_in(step)):
        return found
    # Without ZeRO, a step is the model states, beside which the optimizer has nothing of its own.
    files = torch_paths.checkpoints_in(store, step)
    if len(files) != 1:
        has = f"has {listed(map(os.path.basename, files))}" if files else "has no checkpoint"
        hint = "; open one of them" + as_ranks(files) if files else ""
        raise NotFoundError(f"the step that '{LATEST}' names {has}{hint}", step)
    return files.popitem()[1]


def read_state(store: Store, path: str) -> CheckpointState:
    from google.protobuf import text_format

    foreign.check_file(store, path)  # Orbax and Flax have a file of this name too
    file = store.file(path)
    if file.size > _MAX_STATE:
        raise file.error("it is too large for a checkpoint state file")
    try:
        text = file.read(0, file.size).decode("utf-8-sig")
        return text_format.Merge(text, CheckpointState())
    except (text_format.ParseError, ValueError) as error:
        raise file.error(
            f"it is not a valid state file ({str(error)[:200]}); open a checkpoint by its prefix"
        ) from None


def meanings(
    store: Store, folder: str, named: str, state: str
) -> tuple[Location | None, Location | None]:
    """Return what a path in a state file leads to: in the file's own folder, and as written.

    In a copy, the path may still lead to the original. That cannot be told from a path that is
    meant to lead elsewhere, so the two must be equal.
    """
    own, written = _in_own_folder(store, folder, named), _as_written(store, folder, named)
    if own and written and own != written and differ(store, own, written):
        raise AmbiguousError(
            f"it names '{written.path}', but the folder has its own '{own.path}', and they "
            "differ; open the one that you mean by that path",
            state,
        )
    return own, written


def from_state(store: Store, folder: str, state_name: str = STATE_FILE) -> Location:
    """Follow a state file, to the files in its own folder wherever that folder has any."""
    state = os.path.join(folder, state_name)
    named = os.fsdecode(read_state(store, state).model_checkpoint_path)
    if not named or "\0" in named:
        raise store.file(state).error("the state file names no checkpoint; open one by its prefix")
    own, written = meanings(store, folder, named, state)
    if own:
        return own
    others = checkpoints_in(store, folder)
    if written and not others and store is LOCAL:
        return written
    there = listed(map(os.path.basename, others), most=20)
    none = store.caveat or ", and neither is any other checkpoint"
    hint = f"; the folder has {there}" if others else none
    if written:
        hint = f"; open '{written.path}' to get that one" + hint * bool(others)
    raise NotFoundError(f"it names '{named}', which is not in the folder{hint}", state)


def _in_own_folder(store: Store, folder: str, named: str) -> Location | None:
    """Drop a path's leading folders until the rest names a place in this one."""
    parts = [part for part in re.split(r"[/\\]", named)[-32:] if part != "."] or [""]
    for skip in range(len(parts)):
        *inner, name = parts[skip:]
        place = os.path.join(folder, *inner)
        if not inner or ({"", ".."}.isdisjoint(inner) and store.kind(place) == "folder"):
            if found := _prefix(store, os.path.join(place, name)):
                return found
            if checkpoints_in(store, place):
                break
    if "\\" in named:  # the backslash may be part of the name
        return _prefix(store, os.path.join(folder, os.path.basename(named)))
    return None


def _as_written(store: Store, folder: str, named: str) -> Location | None:
    """Return what TensorFlow would open, unless that is in another store or bucket."""
    path = os.path.join(folder, named)
    if store is not LOCAL:
        scheme, _, rest = (named if "://" in named else path).partition("://")
        path = f"{scheme}://{os.path.normpath(rest)}"
        if path.split("/")[:3] != folder.split("/")[:3]:
            return None
    with contextlib.suppress(CheckpointError):  # it is often a folder of another user
        return _prefix(store, path)
    return None


def _pattern(store: Store, path: str, indexes: Indexes) -> Location:
    found: set[Location] = set()
    claimed: set[str] = set()
    for match in store.glob(path) if re.search(r"[*?[]", path) else ():
        usable = match not in claimed and os.path.basename(match) != STATE_FILE
        if usable and store.kind(match) == "file" and (location := _literal(store, match, indexes)):
            found.add(location)
            claimed.update(location.files)
    if len(found) < 2:
        return found.pop() if found else _not_found(store, path)
    names, formats = sorted(location.path for location in found), {each.format for each in found}
    are_single = all(location.files == (location.path,) for location in found)
    if len(formats) == 1 and are_single and not are_steps(store, names):
        return Location(formats.pop(), path, tuple(names), is_loose=True)
    choices = listed(names) + as_ranks(names)
    raise NotFoundError(f"it matches several checkpoints; open one of {choices}", path)


def _not_found(store: Store, path: str) -> NoReturn:
    folder, name = os.path.split(path)
    if store is LOCAL and store.kind(folder or ".") != "folder":
        raise NotFoundError(f"no checkpoint is there: '{folder}' is not a folder", path)
    found = checkpoints_in(store, folder) or torch_paths.checkpoints_in(store, folder)
    names = [os.path.basename(other) for other in found]
    steps = [other for other in names if other.startswith(name)]
    hint = f"; did you mean {listed(steps)}?" if steps else suggest(name, names)
    if names and not hint:
        hint = f"; the folder has {listed(names)}"
    raise NotFoundError(f"no checkpoint is there{hint or store.caveat}", path)
