"""One file that `torch.save` wrote: its object, and where the bytes of each tensor are.

It is a zip (see `torch_archive`), or from before PyTorch 1.6:

    five pickles   a magic number, a version, the machine's sizes, the object, the storages' keys
    each storage   its count of elements in 8 bytes, then the elements, with no checksum
"""

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ...catalog import MAX_METADATA, RAW, UNCHECKED, Form, Kind, check_shape
from ...core.dtypes import DType
from ...core.errors import CheckpointError, UnsupportedError
from ...core.geometry import Shape
from ...storage import signatures
from ...storage.files import File, FileView
from ...storage.store import Store
from ..nibbles import NIBBLES
from . import inert_pickle
from .inert_pickle import Made, Pickle, TruncatedError
from .malformed import MALFORMED, symptom
from .torch_archive import Archive
from .torch_views import dense_call, in_bytes, storage_type, view_of

MAX_EXPANDED = 4 << 30  # bytes of a tensor that repeats its stored elements, as `expand` does
_FIRST_READ = 1 << 16
_COUNT = 8

Storage: TypeAlias = tuple[int, int, int]  # its start in the file, its size and its checksum


class Layout(NamedTuple):
    """What the tensors of one shape, dtype and strides share."""

    kind: Kind
    form: Form
    size: int  # the bytes from the first element to the end of the last


Stored: TypeAlias = tuple[Layout, Storage, int]  # the last is the offset in bytes


class TorchFile:
    def __init__(self, store: Store, file: File) -> None:
        self.file, self.has_checksums = file, False
        self._alike: dict[tuple[int, ...], tuple[Layout, int]] = {}
        head = file.read(0, min(file.size, signatures.HEAD))
        try:
            if head.startswith(signatures.ZIP):
                pickle = self._read_zip(store)
            elif signatures.OLD_TORCH.match(head):
                pickle = self._read_old(store)
            else:
                raise file.error("it is not a torch.save file" if head else "the file is empty")
        except MALFORMED as error:
            raise file.error(
                f"it is damaged or truncated ({str(error)[:200]}); copy or download it again"
            ) from None
        self.root, self.pickle_size = pickle.value, pickle.size
        file.check_unchanged()

    def _read_zip(self, store: Store) -> Pickle:
        self.file.is_recognised = self.file.identify() is signatures.TORCH_ZIP
        archive = Archive(FileView(self.file, 0, self.file.size))
        if "constants.pkl" in archive.members:
            raise UnsupportedError(f"it is {signatures.TORCHSCRIPT.description}")
        pickle = inert_pickle.read(archive.pickled())
        self.has_checksums = archive.has_checksums
        self._prefix, self._storages = "data/", archive.extents(store)
        return pickle

    def _read_old(self, store: Store) -> Pickle:
        self.file.is_recognised = True
        at, pickles = 0, []
        for _ in range(5):
            pickles.append(self._pickle_at(at))
            at += pickles[-1].size
        *_, pickle, keys = pickles
        counts: dict[str, tuple[int, DType]] = {}
        for mark, kind, key, *rest in filter(_is_record, pickle.persistent_ids):
            if mark == "storage" and str.__str__(key) not in counts:
                counts[key] = check_shape(rest[1:2])[0], storage_type(kind)
        self._prefix, self._storages = "", {}
        for key in map(str.__str__, keys.value):
            count, dtype = counts[key]
            self._storages[key] = at + _COUNT, count * dtype.numpy.itemsize, UNCHECKED
            at += _COUNT + count * dtype.numpy.itemsize
            check_shape([at])

        def check_count(key: str) -> None:
            start = self._storages[key][0]
            stored = self.file.read(start - _COUNT, _COUNT) if start <= self.file.size else None
            if stored and int.from_bytes(stored, "little") != counts[key][0]:
                raise ValueError(f"the storage at byte {start:,} is not of the size described")

        if at != self.file.size:  # one wrong size would shift all the storages after it
            store.map(check_count, list(self._storages))
        return pickle

    def _pickle_at(self, offset: int) -> Pickle:
        """Read more and more, since only a pickle's last opcode shows its size."""
        size, most = _FIRST_READ, min(self.file.size - offset, MAX_METADATA)
        while True:
            try:
                return inert_pickle.read(self.file.read(offset, min(size, most)))
            except TruncatedError:
                if size >= most:
                    raise
                size *= 16

    def stored(self, call: Any) -> Stored:
        """Find a tensor of `root`."""
        try:
            call = dense_call(call)
            layout, offset = self._layout(call)
            storage = self._storages.get(self._prefix + call.arguments[0][2])
        except MALFORMED as error:
            cause = f"its description is damaged ({symptom(error)})"
            raise CheckpointError(cause, self.file.path) from None
        if storage is None:
            raise CheckpointError("its storage is not in the file", self.file.path)
        if layout.size and offset + layout.size > storage[1]:
            raise CheckpointError(
                f"it needs {offset + layout.size:,} bytes of a storage that has {storage[1]:,}",
                self.file.path,
            )
        return layout, storage, offset

    def _layout(self, call: Made) -> tuple[Layout, int]:
        # Calls that differ only in their storage's key share the very objects, which `root` keeps
        # alive. Their values could not be hashed before they are checked.
        storage, *rest = call.arguments[:9]
        alike = (id(call.maker), id(storage[1]), id(storage[-1]), *map(id, rest))
        if (found := self._alike.get(alike)) is None:
            dtype, _, offset, shape, strides = view_of(call)
            layout = _layout(dtype, shape, strides)
            if layout.kind.plain_size > max(layout.size * 2, MAX_EXPANDED):
                raise CheckpointError(
                    f"it expands {layout.size:,} stored bytes to {layout.kind.plain_size:,}, and "
                    f"the limit is {MAX_EXPANDED:,}"
                )
            found = self._alike[alike] = layout, offset * dtype.numpy.itemsize
        return found


def _is_record(persistent_id: Any) -> bool:
    return type(persistent_id) is tuple and len(persistent_id) in (5, 6)


@lru_cache(maxsize=4096)
def _layout(dtype: DType, shape: Shape, steps: Shape) -> Layout:
    size, strides = in_bytes(shape, steps, dtype.numpy.itemsize)
    if not dtype.bits:
        return Layout(Kind.whole(shape, dtype), Form(strides=strides) if strides else RAW, size)
    if strides:
        raise UnsupportedError("it is a strided view of packed float4; save its contiguous()")
    *outer, last = shape or (1,)
    return Layout(Kind.whole(check_shape([*outer, 2 * last]), dtype), NIBBLES, size)
