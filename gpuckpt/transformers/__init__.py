"""`from_pretrained`: transformers builds and finishes the model, and gpuckpt moves its weights.

names --> groups --> recipes --> one run of the engine
                 \\-> streaming, for what is not a strided copy
"""

import logging
import os
from collections import Counter
from typing import Any

from ..core.errors import printable, releases_on_error
from ..engine import Progress
from .loading import Loader
from .stand_ins import stand_in_for

__all__ = ["from_pretrained"]

_log = logging.getLogger(__name__)

# With any of these, the weights are not read from the model's files, or not by this process alone.
_REFUSED = (
    "state_dict",
    "gguf_file",
    "distributed_config",
    "device_mesh",
    "tp_plan",
    "tp_size",
    "kernel_config",
)


@releases_on_error
def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    *model_args: Any,
    allow_overflow: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Return what `model_class.from_pretrained(name_or_path, **options)` would.

    >>> model = from_pretrained(AutoModelForCausalLM, "openai-community/gpt2", device_map="cuda")

    With `output_loading_info`, the info's "streamed" says which parameters took the slower path,
    and why.
    """
    _check(options)
    loader = Loader(allow_overflow, progress)
    stand_in = stand_in_for(model_class, loader.load, name_or_path, options)
    result = stand_in.from_pretrained(name_or_path, *model_args, **options)
    for reason, count in Counter(loader.streamed.values()).items():
        text = f"{name_or_path}: the slower path for {count:,} of the weights, since {reason}"
        _log.warning(printable(text))
    if not loader.was_called:
        _log.warning(printable(f"{name_or_path}: transformers has read the weights itself"))
    if options.get("output_loading_info"):
        _, info = result
        info["streamed"] = loader.streamed
    return result


def _check(options: dict[str, Any]) -> None:
    for name in _REFUSED:
        if options.get(name) is not None:
            raise ValueError(f"gpuckpt does not honour {name}; use the class's own from_pretrained")
    if not options.get("weights_only", True):
        raise ValueError("gpuckpt never runs a file's code, so weights_only cannot be false")
