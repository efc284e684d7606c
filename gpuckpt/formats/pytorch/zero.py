"""DeepSpeed's ZeRO checkpoints, as the weights that its `zero_to_fp32` gives.

*_model_states.pt   the parameters' shapes by group, and the buffers, frozen parameters and ties
*_optim_states.pt   one for each rank, with its part of the master weights as flat tensors

Stages 1 and 2 lay a group's parameters end to end, and give each rank a run of that. Stage 3 pads
each parameter and cuts it into equal parts, and each rank lays its parts end to end.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...catalog import RAW, Catalog, Form, Kind, Stream, attempt_each, check_shape, raw_items
from ...catalog.sources import BLOCK_BYTES
from ...core import dtypes, geometry
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError, UnsupportedError
from ...core.geometry import Box, Shape
from ...storage.files import File
from ...storage.store import Store
from .. import zero_paths
from ..names import Location
from .malformed import laid_out_as
from .nests import Contents
from .placed import Placed, PlacedCatalog, placed_whole
from .plain_values import fields, is_mapping, simplified
from .torch_file import Storage, TorchFile
from .torch_views import is_tensor

MAX_PIECES = 1 << 24
_EXPECTED = "DeepSpeed's ZeRO files are"
_STAGES = ("disabled", "optimizer_states", "gradients", "weights")
_FLOAT32 = dtypes.BY_NAME["float32"]
# The rest of the model states is the training script's own, and counters.
_STRUCTURE = {"module", "optimizer", "param_shapes", "buffer_names", "shared_params"}
_STRUCTURE |= {"frozen_param_shapes", "frozen_param_fragments"}


class _Run(NamedTuple):
    """Elements that follow one another in a file."""

    file: int
    storage: Storage
    offset: int  # in bytes
    length: int
    dtype: DType


class _Flat:
    """Runs, laid end to end."""

    def __init__(self, runs: Sequence[_Run]) -> None:
        self._runs = [run for run in runs if run.length]
        self._edges = [0, *itertools.accumulate(run.length for run in self._runs)]
        self.count = self._edges[-1]
        self.dtype = runs[0].dtype if runs else _FLOAT32

    def cut(self, start: int, count: int) -> Iterator[_Run]:
        if start + count > self.count:
            raise _mixed(f"the ranks hold {self.count:,} values where {start + count:,} are needed")
        index = bisect.bisect_right(self._edges, start) - 1
        while count > 0:
            run, skipped = self._runs[index], start - self._edges[index]
            taken = min(count, run.length - skipped)
            offset = run.offset + skipped * run.dtype.numpy.itemsize
            yield _Run(run.file, run.storage, offset, taken, run.dtype)
            start, count, index = start + taken, count - taken, index + 1


class _Rank(NamedTuple):
    stage: int
    counts: set[int]  # of the ranks among which each group is divided
    groups: list[_Run]
    paddings: Any  # after each parameter of each group, or None
    has_checksums: bool


def _mixed(symptom: str) -> CheckpointError:
    return CheckpointError(f"{symptom}; are two saves mixed?")


def _run_of(saved: TorchFile, number: int, call: Any) -> _Run:
    layout, storage, offset = saved.stored(call)
    if layout.form is not RAW:
        raise CheckpointError("a partition is not contiguous")
    return _Run(number, storage, offset, math.prod(layout.kind.shape), layout.kind.dtype)


def _read_rank(store: Store, numbered: tuple[int, File]) -> _Rank:
    number, file = numbered
    with laid_out_as(_EXPECTED, file.path):
        saved = TorchFile(store, file)
        state = fields(fields(saved.root)["optimizer_state_dict"])
        if "zero_stage" not in state:
            raise UnsupportedError("it was saved without ZeRO; open the model states beside it")
        stage, count = _stage(state["zero_stage"]), state["partition_count"]
        if not 1 <= stage <= 3:
            raise UnsupportedError(f"it is of ZeRO stage {stage}, and only 1 to 3 are read")
        flats = state["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
        counts = {check_shape([each])[0] for each in (count if type(count) is list else [count])}
        groups = [_run_of(saved, number, flat) for flat in flats]
        paddings = state.get("param_alignment_paddings")
        return _Rank(stage, counts, groups, paddings, saved.has_checksums)


def _stage(stored: Any) -> int:
    # Python pickles a member of an Enum by its value, or in some releases by its name.
    stage = stored if type(stored) is int else stored.arguments[-1]
    return _STAGES.index(stage) if type(stage) is str else check_shape([stage])[0]


def _shapes(mapping: Any) -> dict[str, Shape]:
    return {name: check_shape(simplified(size)) for name, size in fields(mapping).items()}


class ZeroCatalog(PlacedCatalog):
    format = "zero"

    def __init__(self, store: Store, first: str) -> None:
        """`first` is the path of the first rank's optimizer states."""
        self.path, self.store, self._pieces = first, store, 0
        self.files = files = store.files([first])
        own = _read_rank(store, (0, files[0]))
        count = max(own.counts, default=0)
        optimizers, self._models = zero_paths.files_of(store, first, own.stage, count)
        if len(own.counts) > 1:
            raise UnsupportedError(zero_paths.UNREAD.format("experts"))
        files += store.files([*optimizers[1:], self._models[0]])
        ranks, damage = attempt_each(store, partial(_read_rank, store), [*enumerate(files)][1:-1])
        if damage:
            raise CheckpointError.of(damage, first)
        self._ranks = [own, *ranks]
        for file, rank in zip(files, self._ranks):
            is_alike = rank.stage == own.stage and rank.counts == own.counts
            if not is_alike or len(rank.groups) != len(own.groups):
                raise _mixed("its stage, ranks or groups are not the first rank's").at(file.path)
        with laid_out_as(_EXPECTED, files[-1].path):
            model = TorchFile(store, files[-1])
            self.has_checksums = model.has_checksums and all(r.has_checksums for r in self._ranks)
            self.tabulate(self._tensors(model, fields(model.root)))

    def _tensors(self, model: TorchFile, state: dict[str, Any]) -> dict[str, Placed]:
        values = Contents(model.root, model.pickle_size).values
        self.metadata = {
            key: value for key, value in values.items() if key.partition(".")[0] not in _STRUCTURE
        }
        if any("autoep_layers" in key and values[key] == "zero3_partitioned" for key in values):
            raise UnsupportedError(zero_paths.UNREAD.format("experts"))
        if "buffer_names" in state and not is_mapping(state.get("shared_params")):
            raise UnsupportedError(
                "the DeepSpeed that saved it did not record tied parameters; run the "
                "zero_to_fp32.py that came with it"
            )
        number, is_sharded = len(self.files) - 1, self._ranks[0].stage == 3
        buffers = set(map(str.__str__, state["buffer_names"]))
        # Stage 1 does not list the frozen parameters, and `zero_to_fp32` then loses them. They are
        # what is left of the module when the master weights have replaced the others.
        tensors = {
            name: placed_whole(model, number, call)
            for name, call in fields(state["module"]).items()
            if name in buffers or (self._ranks[0].stage == 1 and is_tensor(call))
        }
        tensors |= {name: _widened(tensors[name]) for name in buffers & tensors.keys()}
        frozen = _shapes(state.get("frozen_param_shapes"))
        fragments = fields(state.get("frozen_param_fragments"))
        if is_sharded and frozen:
            tensors.update(self._frozen(frozen, model))
        else:
            tensors.update({name: placed_whole(model, number, fragments[name]) for name in frozen})
        groups = map(_shapes, state["param_shapes"])
        tensors.update(self._by_parameter(groups) if is_sharded else self._by_group(groups))
        for name, source in fields(state["shared_params"]).items():
            if str.__str__(source) in tensors:
                tensors[name] = tensors[source]
                self._count(len(tensors[name][1]))
        return tensors

    def _by_group(self, groups: Iterator[dict[str, Shape]]) -> Iterator[tuple[str, Placed]]:
        own, seen = self._ranks[0], 0
        for seen, shapes in enumerate(groups, 1):
            flat, start = _Flat([rank.groups[seen - 1] for rank in self._ranks]), 0
            paddings = [0] * len(shapes) if own.paddings is None else own.paddings[seen - 1]
            for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
                yield name, self._placed(shape, flat.dtype, [*flat.cut(start, math.prod(shape))])
                start += math.prod(shape) + check_shape([padding])[0]
            alignment = 2 * len(self._ranks)
            if -(-start // alignment) != -(-flat.count // alignment):
                raise _mixed(f"a group has {start:,} values, but the ranks hold {flat.count:,}")
        if seen != len(own.groups):
            raise _mixed(f"it has {seen:,} groups, but the ranks hold {len(own.groups):,}")

    def _by_parameter(self, groups: Iterator[dict[str, Shape]]) -> Iterator[tuple[str, Placed]]:
        flats, start = [_Flat(rank.groups) for rank in self._ranks], 0
        for name, shape in itertools.chain.from_iterable(map(dict.items, groups)):
            yield name, self._from_parts(shape, flats, start)
            start += -(-math.prod(shape) // len(flats))
        for flat in flats:
            if flat.count != start:
                raise _mixed(f"a rank's part is {start:,} values, but one holds {flat.count:,}")

    def _frozen(self, shapes: dict[str, Shape], first: TorchFile) -> Iterator[tuple[str, Placed]]:
        """Only these need the model states of the other ranks."""
        start, others = len(self.files) - 1, self.store.files(self._models[1:])
        self.files = [*self.files, *others]

        def read(number: int) -> dict[str, _Flat]:
            file = self.files[number]
            with laid_out_as(_EXPECTED, file.path):
                saved = first if number == start else TorchFile(self.store, file)
                calls = fields(fields(saved.root)["frozen_param_fragments"])
                return {name: _Flat([_run_of(saved, number, calls[name])]) for name in shapes}

        ranks = self.store.map(read, range(start, len(self.files)))
        for name, shape in shapes.items():
            flats = [rank[name] for rank in ranks]
            if any(flat.count != -(-math.prod(shape) // len(flats)) for flat in flats):
                raise _mixed("its parts do not fit its shape").at(tensor=name)
            yield name, self._from_parts(shape, flats, 0)

    def _from_parts(self, shape: Shape, flats: Sequence[_Flat], start: int) -> Placed:
        total = math.prod(shape)
        part = -(-total // len(flats))
        firsts = range(0, total, part or 1)
        cuts = (flat.cut(start, min(part, total - first)) for flat, first in zip(flats, firsts))
        return self._placed(shape, flats[0].dtype, list(itertools.chain(*cuts)))

    def _placed(self, shape: Shape, dtype: DType, runs: Sequence[_Run]) -> Placed:
        """Return the tensor whose elements, in row-major order, are those of the runs."""
        if any(run.dtype is not dtype for run in runs):
            raise _mixed("the ranks' partitions differ in dtype")
        self._count(1 + 2 * len(shape) * len(runs) if len(runs) > 1 else 1)
        kind, cuts = _cut(shape, dtype, tuple(run.length for run in runs))
        places = [
            (run.file, run.storage, run.offset + offset, size, RAW)
            for run, own in zip(runs, cuts)
            for offset, size in own
        ]
        return kind, places

    def _count(self, pieces: int) -> None:
        self._pieces += pieces
        if self._pieces > MAX_PIECES:
            raise CheckpointError(f"its tensors have more than the limit of {MAX_PIECES:,} slices")


@lru_cache(maxsize=256)
def _cut(shape: Shape, dtype: DType, counts: Shape) -> tuple[Kind, list[list[tuple[int, int]]]]:
    """Return the kind whose boxes the runs fill, and the offset and size of each within its run."""
    if not counts:
        return Kind(shape, dtype, ()), []
    boxes: list[Box] = []
    cuts = []
    for first, stop in itertools.pairwise([0, *itertools.accumulate(counts)]):
        own = list(geometry.boxes_between(shape, first, stop))
        sizes = [geometry.volume(box) * dtype.numpy.itemsize for box in own]
        cuts.append(list(zip(itertools.accumulate(sizes, initial=0), sizes)))
        boxes += own
    return Kind(shape, dtype, tuple(boxes)), cuts


def _widened(placed: Placed) -> Placed:
    """Give a whole tensor as float32, if it has floats."""
    kind, places = placed
    if isinstance(kind, CheckpointError):
        return placed
    if "float" not in kind.dtype.name or kind.dtype is _FLOAT32 or kind.dtype.bits:
        return placed
    ((number, storage, offset, size, form),) = places
    form = Form(partial(_as_float32, kind, form.strides), fills=True)
    return Kind.whole(kind.shape, _FLOAT32), [(number, storage, offset, size, form)]


def _as_float32(
    stored: Kind, strides: Shape | None, stream: Stream, dtype: DType, count: int
) -> Iterator[HostArray]:
    batches = raw_items(stream, stored.dtype, count)
    if strides:
        whole = np.ndarray(stored.shape, stored.dtype.numpy, stream.take(stream.left), 0, strides)
        boxes = geometry.blocks(geometry.whole(stored.shape), dtype.numpy.itemsize, BLOCK_BYTES)
        batches = (whole[geometry.as_slices(box)].reshape(-1) for box in boxes)
    for batch in batches:
        with np.errstate(all="ignore"):
            values = batch.astype(dtype.numpy)
        yield values


def open_catalog(store: Store, location: Location) -> Catalog:
    return ZeroCatalog(store, location.path)
