"""Says which files make up a DeepSpeed ZeRO checkpoint.

latest                                                  the name of a step's folder
STEP/[bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt   for each rank R
STEP/mp_rank_00_model_states.pt                         in stages 1 and 2
STEP/zero_pp_rank_R_mp_rank_00_model_states.pt          in stage 3
"""

import os
import re

from ..core.errors import CheckpointError, NotFoundError, UnsupportedError, listed
from ..storage.store import Store
from .names import LATEST, MAX_SHARDS, Location, check_inside

UNREAD = (
    "it is a ZeRO checkpoint with {} spread over ranks, which gpuckpt does not assemble; "
    "DeepSpeed's ds_to_universal.py does"
)
_OF_RANK = re.compile(r"(\w*_)?zero_pp_rank_([0-9]+)_?mp_rank_([0-9]+)_(optim|model)_states\.pt")
_OPTIMIZER = "{}zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_MODEL, _RANKS_MODEL = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_PREFIXES = ("", "bf16_", "fp16_")
_LONGEST_TAG = 4096


def owner(store: Store, path: str) -> Location | None:
    """Return the checkpoint of a file that is of no use without the other ranks' files."""
    folder, name = os.path.split(path)
    return in_step(store, folder, [name]) if _OF_RANK.fullmatch(name) else None


def in_step(store: Store, folder: str, names: list[str]) -> Location | None:
    """Return the checkpoint of a step's folder, which has `names`, by its first file."""
    matches = [match for match in map(_OF_RANK.fullmatch, names) if match]
    prefixes = [match[1] or "" for match in matches if match[4] == "optim"]
    if not matches and store.can_list:
        return None
    firsts = [
        os.path.join(folder, _OPTIMIZER.format(prefix, 0)) for prefix in prefixes or _PREFIXES
    ]
    first = next(filter(store.kind, dict.fromkeys(firsts)), firsts[0] if matches else None)
    return Location("zero", first) if first else None


def latest_step(store: Store, folder: str) -> str | None:
    """Return the folder that a `latest` file names, if there is such a file."""
    file = store.file(os.path.join(folder, LATEST))
    if file.fault or not 0 < file.size <= _LONGEST_TAG:
        return None
    tag = file.read(0, file.size).decode(errors="surrogateescape").strip()
    if not tag.isprintable():
        return None
    try:
        step = os.path.join(folder, os.path.normpath(check_inside(tag)))
    except CheckpointError as error:
        raise error.at(file.path) from None
    if store.can_list and store.kind(step) != "folder":
        others = [
            n for n in store.names_in(folder) if store.kind(os.path.join(folder, n)) == "folder"
        ]
        hint = f"; the folder has {listed(others, most=20)}" if others else ""
        raise NotFoundError(f"it names '{tag}', which is not in the folder{hint}", file.path)
    return step


def files_of(store: Store, first: str, stage: int, count: int) -> tuple[list[str], list[str]]:
    """Return the paths of each rank's optimizer states, and of the model states."""
    if not 1 <= count <= MAX_SHARDS:
        raise CheckpointError(f"it counts {count:,} ranks, and the limit is {MAX_SHARDS:,}")
    folder, name = os.path.split(first)
    prefix = name.partition("zero_pp_rank")[0]
    optimizers = [_OPTIMIZER.format(prefix, rank) for rank in range(count)]
    models = [_RANKS_MODEL.format(rank) for rank in range(count)] if stage == 3 else [_MODEL]
    known = {*optimizers, *models}
    # Where nothing can be listed, the second file of each kind of parallelism is asked for.
    signs = [name.replace("mp_rank_00", "mp_rank_01"), "expp_rank_0_mp_rank_00_optim_states.pt"]
    present = store.names_in(folder) if store.can_list else []
    present += [sign for sign in signs if store.kind(os.path.join(folder, sign))]
    strays = [
        other
        for other in present
        if other.endswith(("optim_states.pt", "model_states.pt"))
        and other not in known
        and not other.startswith("._")
    ]
    if any("expert" in other or "expp" in other for other in strays):
        raise UnsupportedError(UNREAD.format("experts"))
    if any("mp_rank_00" not in other for other in strays):
        raise UnsupportedError(UNREAD.format("tensor slices or pipeline stages"))
    if strays:
        raise CheckpointError(
            f"it was saved by {count:,} ranks in stage {stage}, but the folder also has "
            f"{listed(strays)}; are two saves mixed?"
        )
    return [os.path.join(folder, n) for n in optimizers], [os.path.join(folder, n) for n in models]
