"""`convert`: any readable checkpoint to any writable format, in bounded memory."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy.typing as npt

from . import checkpoint, writing
from .checkpoint import Path
from .contents import Contents
from .dtypes import cast_target
from .errors import releases_on_error
from .execute import Progress
from .filters import Patterns, check_patterns, name_filter
from .report import Report
from .rules import Rules, as_rules


@releases_on_error
def convert(
    source: Path,
    destination: Path,
    rules: Rules = None,
    dtype: npt.DTypeLike | None = None,
    *,
    format: str | None = None,
    partitions: Mapping[str, Sequence[int]] | None = None,
    shards: int = 1,
    overwrite: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    drop_optimizer: bool = False,
    dry_run: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Rewrite a checkpoint. The options that it shares with `save` and `restore` are theirs.

    >>> print(gpuckpt.convert("dcp_folder", "model.safetensors", dtype="bfloat16"))

    `include` and `exclude` are regular expressions for whole names in the source. What the new
    format cannot hold is left out, and named in the report's `skipped`.
    """
    start = time.perf_counter()
    writer = writing.Writer(destination, format, shards, overwrite)
    with checkpoint.open(source, storage_options=storage_options) as ckpt:
        writer.protect([ckpt.path, *(file.path for file in ckpt.catalog.files)])
        check_patterns(list(ckpt), ckpt.path, include, exclude)
        skip = name_filter(include, exclude, ckpt.is_optimizer_state if drop_optimizer else None)
        contents = Contents(ckpt, as_rules(rules), skip, cast_target(dtype), verify)
        report = contents.report
        for name, tensor in contents.sources.items():
            if reason := writer.refusal(tensor):
                if name in report.cast:
                    raise ValueError(f"tensor {name!r}: {reason}; choose another dtype or format")
                report.skipped[name] = reason
                report.restored.pop(name, None)
                report.bytes = max(0, report.bytes - tensor.nbytes)
        inferred = ckpt.catalog.is_inferred
        report.inferred = [name for name, own in report.restored.items() if any(map(inferred, own))]
        report.destination = str(writer)
        kept = [tensor for name, tensor in contents.sources.items() if name not in report.skipped]
        writer.write(kept, partitions or {}, progress, dry_run)
    return report.finished(start, dry_run)
