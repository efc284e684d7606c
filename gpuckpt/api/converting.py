"""`convert`: any readable checkpoint to any writable format, in bounded memory."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy.typing as npt

from ..catalog.sources import Source
from ..core.dtypes import cast_target
from ..core.errors import CheckpointError, MismatchError, releases_on_error
from ..engine.execute import Progress
from ..formats.metadata import checked, significant
from ..formats.tensorflow.object_graph import KEY
from ..formats.tensorflow.object_graph_writer import attribute_of
from ..mapping.contents import Contents
from ..mapping.filters import Patterns, check_patterns, name_filter
from ..mapping.report import Report
from ..mapping.rules import Matcher, Rule, Rules, as_rules
from ..mapping.training_state import is_bookkeeping
from . import checkpoint, refusals, writing
from .checkpoint import Checkpoint, Path
from .graph_following import describes_objects, graph_for, has_graph
from .saving import source_of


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
    metadata: Mapping[str, str] | None = None,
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

    `include` and `exclude` are regular expressions for whole names in the source. A tensor that
    the new format cannot hold is an error unless it is excluded, and so is the source's metadata
    unless `metadata` replaces it. An object graph is made to describe what is written.
    """
    start = time.perf_counter()
    writer = writing.Writer(destination, format, shards, overwrite)
    with checkpoint.open(source, storage_options=storage_options) as ckpt:
        writer.protect([ckpt.path, *(file.path for file in ckpt.catalog.files)])
        check_patterns(list(ckpt), ckpt.path, include, exclude)
        skip = name_filter(include, exclude, ckpt.is_optimizer_state if drop_optimizer else None)
        rules, cast = as_rules(rules), cast_target(dtype)
        contents = Contents(ckpt, rules, skip, cast, verify, partitions=partitions or {})
        report, tensors = contents.report, dict(contents.sources)
        for tensor in filter(describes_objects, contents.sources.values()):
            if reason := writer.files.refusal(tensor):
                _remove(tensor.name, tensors, report)
                report.skipped[tensor.name] = reason
        # Without its graph TensorFlow restores nothing in silence, so `include` need not name it.
        if has_graph(ckpt) and not name_filter(None, exclude, None)(KEY):
            _carry_graph(ckpt, rules, tensors, writer, report, verify)
        if len(ckpt) and not tensors:
            raise MismatchError("none of its tensors is left to write", ckpt.path)

        kept = list(tensors.values())
        exclusion = partial(_exclusion, ckpt, rules, skip, contents)
        if error := refusals.of_tensors(writer, kept, report.cast, exclusion, ckpt.path):
            raise error
        if metadata is None:
            metadata = significant(ckpt.metadata)
            if error := refusals.of_metadata(writer, metadata, ckpt.path):
                raise error
        inferred = ckpt.catalog.is_inferred
        report.inferred = [name for name, own in report.restored.items() if any(map(inferred, own))]
        report.destination = str(writer)
        writer.write(kept, partitions or {}, checked(metadata), progress, dry_run)
    return report.finished(start, dry_run)


def _remove(name: str, tensors: dict[str, Source], report: Report) -> None:
    report.restored.pop(name, None)
    report.bytes = max(0, report.bytes - tensors.pop(name).nbytes)


def _carry_graph(
    ckpt: Checkpoint,
    rules: Sequence[Rule],
    tensors: dict[str, Source],
    writer: writing.Writer,
    report: Report,
    verify: bool,
) -> None:
    """Put the object graph among `tensors`, edited to fit them, or take it out if it cannot be."""
    rule, target = Matcher(rules).for_source(KEY)[0]
    if rule.drop or KEY in report.skipped:
        return
    # A rule for every name also renames the graph, but TensorFlow looks only under its own.
    if report.restored.get(target) == (KEY,):
        _remove(target, tensors, report)
    reason = writer.files.refusal(source_of(KEY, b""))
    graph = None
    if not reason and _graph_can_name(report.restored, ckpt.path):
        graph = graph_for(ckpt, rules, tensors, verify)
    if graph:
        tensors[KEY], report.restored[KEY] = graph, (KEY,)
        report.bytes += graph.nbytes
        report.dropped = [name for name in report.dropped if name != KEY]
    elif KEY not in report.dropped:
        report.skipped[KEY] = reason or "it describes none of the tensors"


def _graph_can_name(made: Mapping[str, Sequence[str]], path: str) -> bool:
    """Say whether the variables keep names that a graph can hold, and raise if only some do."""
    endings = {
        name: attribute_of(sources[0])
        for name, sources in made.items()
        if attribute_of(sources[0]) and not is_bookkeeping(name)
    }
    strays = [name for name, ending in endings.items() if attribute_of(name) != ending]
    if strays and len(strays) < len(endings):
        cause = (
            f"tf.train.Checkpoint would restore the others and not this one; end its new name in "
            f"'{endings[strays[0]]}', or, to read all by name instead, give --exclude {KEY}"
        )
        raise MismatchError(cause, path, strays[0])
    return not strays


def _exclusion(
    ckpt: Checkpoint,
    rules: Sequence[Rule],
    skip: Callable[[str], bool],
    contents: Contents,
    refused: list[str],
) -> str | None:
    """Return the `exclude` pattern that leaves out these tensors and no others, if one does."""
    sources = {source for name in refused for source in contents.report.restored.get(name, ())}
    try:
        rest = Contents(ckpt, rules, lambda name: name in sources or skip(name)).sources
    except CheckpointError:  # such as a rule that would be left with nothing to match
        return None
    if rest.keys() != contents.sources.keys() - set(refused):
        return None
    return refusals.pattern_for(sources, ckpt)
