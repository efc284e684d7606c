"""Says which `torch.save` files belong together, and which of a folder's is the model."""

import os
import re

from ..storage import signatures
from ..storage.store import Store
from .names import TORCH_INDEX, Location
from .safetensors.shard_sets import Indexes, numbered_set

# What transformers, diffusers and PEFT call a model's weights.
_MODEL = re.compile(r"(?:diffusion_)?pytorch_model[-.].*|adapter_model\.bin", re.DOTALL)
_TORCH_SUFFIXES = (".pt", ".pth", ".bin")
# What transformers' Trainer and Accelerate keep beside them.
_TRAINING = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler)(_[0-9]+)?"
    r"\.(bin|pt|pth|pkl)"
)


def is_saved(store: Store, path: str) -> bool:
    """Say whether `torch.save` wrote a file, or its name says so and its bytes say nothing else."""
    file = store.file(path)
    found = file.identify()
    if found in signatures.TORCH_SAVES:
        return True
    if found and found.is_foreign:
        return False
    # A .bin file may be anything.
    is_model = bool(_MODEL.fullmatch(os.path.basename(path)))
    is_named = path.endswith(_TORCH_SUFFIXES if is_model or found else (".pt", ".pth"))
    return is_named and store.kind(path) == "file"


def owner(store: Store, path: str, indexes: Indexes) -> Location | None:
    """Return the checkpoint of an index, a shard or a file of its own."""
    if TORCH_INDEX.fullmatch(os.path.basename(path)):
        return Location("torch", path)
    if not is_saved(store, path):
        return None
    return indexes.owner(path) or numbered_set(store, path) or Location("torch", path, (path,))


def models_in(store: Store, folder: str) -> dict[str, Location]:
    """Return the checkpoints that have the names which Hugging Face's libraries look for."""
    return _among(store, folder, list(filter(_MODEL.fullmatch, store.names_in(folder))))


def checkpoints_in(store: Store, folder: str) -> dict[str, Location]:
    names = [name for name in store.names_in(folder) if not _TRAINING.fullmatch(name)]
    return _among(store, folder, names)


def _among(store: Store, folder: str, names: list[str]) -> dict[str, Location]:
    found: dict[str, Location] = {}
    indexes = Indexes(store, "torch")
    for path in (os.path.join(folder, name) for name in names if not name.startswith("._")):
        # An index is found by its own name.
        if not indexes.claiming(path) and (location := owner(store, path, indexes)):
            found[location.path] = location
    return found
