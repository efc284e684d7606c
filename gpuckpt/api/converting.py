"""`convert`: any readable checkpoint to any writable format, in bounded memory."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy.typing as npt

from ..catalog.sources import Source
from ..catalog.training_state import is_bookkeeping, of_optimizer
from ..core.dtypes import cast_target
from ..core.errors import CheckpointError, MismatchError, releases_on_error
from ..engine import Progress
from ..formats.metadata import checked, significant
from ..formats.tensorflow.graph import weights_beside
from ..formats.tensorflow.object_graph import KEY
from ..formats.tensorflow.object_graph_writer import attribute_of
from ..mapping.contents import Contents
from ..mapping.filters import Patterns, check_patterns, name_filter
from ..mapping.matching import Matches
from ..mapping.report import Report
from ..mapping.rules import Rule, Rules, as_rules
from . import refusals, writing
from .checkpoint import Path, Readable, reading
from .graph_following import describes_objects, graph_for, has_graph
from .saving import source_of

_CONSTANT = (
    "saved_model.pb holds it as a constant; to keep it, give --constants, or convert "
    "gpuckpt.open(path, constants=True)"
)


@releases_on_error
def convert(
    source: Readable,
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
    allow_overflow: bool = False,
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
    with reading(source, storage_options) as catalog:
        writer.protect([catalog.path, *(file.path for file in catalog.files)])
        catalog.check_complete()
        check_patterns(catalog.listing, catalog.path, include, exclude)
        skip = name_filter(
            include, exclude, partial(of_optimizer, catalog) if drop_optimizer else None
        )
        rules, cast = as_rules(rules), cast_target(dtype)
        matches = Matches(catalog, rules, skip)
        contents = Contents(
            matches, cast, verify, partitions=partitions or {}, allow_overflow=allow_overflow
        )
        report, tensors = contents.report, dict(contents.sources)
        for tensor in filter(describes_objects, contents.sources.values()):
            if reason := writer.files.refusal(tensor):
                _remove(tensor.name, tensors, report)
                report.skipped[tensor.name] = reason
        # Without its graph TensorFlow restores nothing in silence, so `include` need not name it.
        is_excluded = name_filter(None, exclude, None)
        if has_graph(catalog) and not (is_excluded and is_excluded(KEY)):
            if skip and skip(KEY):
                matches = Matches(catalog, rules, lambda name: name != KEY and skip(name))
            _carry_graph(matches, tensors, writer, report, verify)
        objects = [name for name in catalog.unread_objects() if not (skip and skip(name))]
        report.skipped |= dict.fromkeys(objects, "it is an object that only torch.load can rebuild")
        if (catalog.names or objects) and not tensors:
            raise MismatchError("none of its tensors is left to write", catalog.path)

        kept = list(tensors.values())
        exclusion = partial(_exclusion, rules, contents)
        if error := refusals.of_tensors(writer, kept, report.cast, exclusion, catalog.path):
            raise error
        if metadata is None:
            metadata = significant(catalog.metadata)
            if error := refusals.of_metadata(writer, metadata, catalog.path):
                raise error
        report.skipped |= dict.fromkeys(weights_beside(catalog), _CONSTANT)
        inferred = catalog.is_inferred
        report.inferred = [name for name, own in report.restored.items() if any(map(inferred, own))]
        report.destination = str(writer)
        writer.write(kept, partitions or {}, checked(metadata), progress, dry_run, contents.expect)
    return report.finished(start, dry_run)


def _remove(name: str, tensors: dict[str, Source], report: Report) -> None:
    report.restored.pop(name, None)
    report.bytes = max(0, report.bytes - tensors.pop(name).nbytes)


def _carry_graph(
    matches: Matches,
    tensors: dict[str, Source],
    writer: writing.Writer,
    report: Report,
    verify: bool,
) -> None:
    """Put the object graph among `tensors`, edited to fit them, or take it out if it cannot be."""
    rule, target = matches.of(KEY)[0]
    if rule.drop or KEY in report.skipped:
        return
    # A rule for every name also renames the graph, but TensorFlow looks only under its own.
    if report.restored.get(target) == (KEY,):
        _remove(target, tensors, report)
    reason = writer.files.refusal(source_of(KEY, b""))
    graph = None
    if not reason and _graph_can_name(report.restored, matches.catalog.path):
        graph = graph_for(matches, tensors, verify)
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
    rules: Sequence[Rule],
    contents: Contents,
    refused: list[str],
) -> str | None:
    """Return the `exclude` pattern that leaves out these tensors and no others, if one does."""
    sources = {source for name in refused for source in contents.report.restored.get(name, ())}
    catalog = contents.matches.catalog
    left_out = sources | {catalog.listing[row] for row in contents.matches.skipped}
    try:
        rest = Contents(Matches(catalog, rules, left_out.__contains__)).sources
    except CheckpointError:  # such as a rule that would be left with nothing to match
        return None
    if rest.keys() != contents.sources.keys() - set(refused):
        return None
    return refusals.pattern_for(sources, catalog.names)
