"""How each format names its files."""

import os
import re
from typing import NamedTuple

from ..core.errors import CheckpointError

MAX_SHARDS = 99_999
STATE_FILE = "checkpoint"
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
SAFETENSORS = ".safetensors"
SAFETENSORS_INDEX = ".safetensors.index.json"
DCP_METADATA = ".metadata"
LATEST = "latest"  # DeepSpeed's state file
TORCH_MODEL = "pytorch_model.bin"

DATA = re.compile(r"(.*)\.data-[0-9]{5}-of-[0-9]{5}", re.DOTALL)
# A V1 shard, or the pattern that a Saver returns for all of them.
SHARD = re.compile(r"(.*)(?<!\.data)-(?:[0-9]{5}|\?{5}|\*)-of-(?!0{5})([0-9]{5})", re.DOTALL)
# These count from 1: (stem, number, count), and DCP's (rank, number, count).
NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5,6})\.safetensors", re.DOTALL)
RANKED = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
# macOS leaves a "._" file beside each one that it copies.
INDEX = re.compile(r"(?!\._).*\.safetensors\.index(\.\w+)?\.json", re.DOTALL)
TORCH_INDEX = re.compile(r"(?!\._).*\.(bin|pt|pth)\.index(\.\w+)?\.json", re.DOTALL)


class Location(NamedTuple):
    """A checkpoint, with the path that names it. `files` is empty where an index lists them."""

    format: str
    path: str
    files: tuple[str, ...] = ()
    is_loose: bool = False  # only a pattern says that the files belong together


def usual_names() -> list[str]:
    """Return the names that are tried in a folder that cannot be listed."""
    model = ["model" + SAFETENSORS, "model" + SAFETENSORS_INDEX, ranked_name(1, 1, 1)]
    return [
        STATE_FILE,
        DCP_METADATA,
        "__0" + DCP_METADATA,
        SAVED_MODELS[0],
        *model,
        LATEST,
        TORCH_MODEL,
        TORCH_MODEL + ".index.json",
    ]


def shard_paths(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{shard:05}-of-{count:05}" for shard in range(count)]


def data_paths(prefix: str, count: int) -> list[str]:
    return shard_paths(prefix + ".data", count)


def numbered_paths(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}{SAFETENSORS}" for number in range(1, count + 1)]


def index_paths(stem: str, suffix: str) -> list[str]:
    """Return the names that the index of a stem's shards has by custom."""
    # The index of a variant such as model.fp16-00001-of-00002 is model.safetensors.index.fp16.json.
    base, variant = os.path.splitext(stem)
    usual = f"{stem}{suffix}.index.json"
    return [usual, f"{base}{suffix}.index{variant}.json"] if variant else [usual]


def ranked_name(rank: int, number: int, count: int) -> str:
    return f"shard-{rank:05}-model-{number:05}-of-{count:05}{SAFETENSORS}"


def check_inside(name: object) -> str:
    """Return a file name that an index gives, unless it could lead out of the index's folder."""
    if (
        not isinstance(name, str)
        or re.search(r"[\0\\:\ud800-\udfff]", name)
        or {"", ".."}.intersection(name.split("/"))
    ):
        shown = name if isinstance(name, str) else type(name).__name__
        raise CheckpointError(f"'{shown}' is not the name of a file in the checkpoint's folder")
    return name
