"""Drop-in replacements for the functions of `tf.train` that find checkpoints."""

import os
import warnings
from dataclasses import dataclass

from ..api.checkpoint import Path
from ..core.errors import CheckpointError
from ..formats import paths
from ..formats.names import STATE_FILE, Location, usual_names
from ..formats.one_save import AmbiguousError
from ..storage.connect import store_of
from ..storage.store import Store


@dataclass
class CheckpointState:
    """What a folder's state file says, with the fields of TensorFlow's message."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]
    all_model_checkpoint_timestamps: list[float]
    last_preserved_timestamp: float


def get_checkpoint_state(
    checkpoint_dir: Path, latest_filename: str | None = None
) -> CheckpointState | None:
    """Read a folder's state file. Returns None if it is missing, or with a warning if damaged.

    >>> gpuckpt.tf.get_checkpoint_state("run").all_model_checkpoint_paths
    ['run/model.ckpt-100', 'run/model.ckpt-200']
    """
    store, folder = _connect(checkpoint_dir)
    file = os.path.join(folder, latest_filename or STATE_FILE)
    if not store.kind(file):
        return None
    try:
        state = paths.read_state(store, file)
    except CheckpointError as error:
        _warn(error)
        return None
    if not state.model_checkpoint_path:
        raise ValueError(f"{file}: the state file names no checkpoint")
    stored = [state.model_checkpoint_path, *state.all_model_checkpoint_paths]
    latest, *kept = (_prefix(store, folder, os.fsdecode(named), file) for named in stored)
    timestamps = list(state.all_model_checkpoint_timestamps)
    return CheckpointState(latest, kept, timestamps, state.last_preserved_timestamp)


def _prefix(store: Store, folder: str, named: str, state: str) -> str:
    """Return TensorFlow's path, unless only the folder's own copy of that checkpoint is there."""
    if os.path.basename(named) != named and "\0" not in named:
        own, written = paths.meanings(store, folder, named, state)
        if own and not written:
            return _spelled(store, own)
    return store.spelled(os.path.join(folder, named))


def latest_checkpoint(checkpoint_dir: Path, latest_filename: str | None = None) -> str | None:
    """Return the prefix of a folder's newest checkpoint, or None if there is none."""
    store, folder = _connect(checkpoint_dir)
    state = latest_filename or STATE_FILE
    has_state = store.kind(os.path.join(folder, state)) is not None
    if not has_state and store.kind(folder) != "folder":
        return None
    try:
        if state == STATE_FILE:
            location = paths.in_folder(store, folder)
        else:
            location = paths.from_state(store, folder, state)
        if location.format == "tf" and (index := store.file(location.path + ".index")).fault:
            raise index.error("")
    except AmbiguousError:
        raise
    except CheckpointError as error:
        if has_state:
            _warn(error)
        return None
    return None if location.format == "tf-graph" else _spelled(store, location)


def checkpoint_exists(checkpoint_prefix: Path) -> bool:
    """Say whether a V2 index has this prefix, or anything matches it as a path or a pattern."""
    store, prefix = _connect(checkpoint_prefix)
    return any(store.kind(path) or store.glob(path) for path in (prefix + ".index", prefix))


def _connect(path: Path) -> tuple[Store, str]:
    return store_of(os.path.expanduser(os.fsdecode(path)), None, usual_names())


def _spelled(store: Store, location: Location) -> str:
    # In a URL, the question marks of a pattern of shards would start the query.
    return store.spelled(
        location.files[0] if location.files and not store.can_list else location.path
    )


def _warn(error: CheckpointError) -> None:
    """None often means "start from scratch", which must not happen in silence."""
    warnings.warn(str(error), stacklevel=3)
