"""Drop-in replacements for the checkpoint readers of `tf.train`."""

from collections.abc import Iterator

from ..api import checkpoint
from ..api.checkpoint import Checkpoint, Readable, catalog_of
from ..catalog import Kind, decode_name, encode_name
from ..core.dtypes import Array
from .dtypes import DType, enum_name, public_type
from .read_ahead import ReadAhead
from .shapes import TensorShape


class CheckpointReader:
    """What `load_checkpoint` returns."""

    def __init__(self, opened: Checkpoint) -> None:
        self._checkpoint, self._ahead = opened, ReadAhead(opened)

    def has_tensor(self, name: str | bytes) -> bool:
        return _text(name) in self._checkpoint

    def get_tensor(self, name: str | bytes, device: str = "cpu") -> Array:
        """Return a tensor. On the CPU, one of rank 0 is a numpy scalar or `bytes`."""
        name = name if type(name) is str else _text(name)
        if device == "cpu":
            array = self._ahead.read(name)
        else:
            array = self._checkpoint.read(name, device=device)
        return array if array.shape else array[()]

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return {name: list(kind.shape) for name, kind in self._kinds()}

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        return {name: public_type(kind.dtype) for name, kind in self._kinds()}

    def debug_string(self) -> bytes:
        lines = [
            f"{name} ({enum_name(kind.dtype.enum)}) {TensorShape(kind.shape)}"
            + (f", {len(kind.boxes)} slices\n" if len(kind.boxes) > 1 else "\n")
            for name, kind in self._kinds()
        ]
        return encode_name("".join(lines))

    def _kinds(self) -> Iterator[tuple[str, Kind]]:
        catalog = catalog_of(self._checkpoint)
        catalog.check_complete()
        tensors = catalog.tensors
        if tensors.faults:
            catalog.kind_at(min(tensors.faults))
        return zip(catalog.names, map(tensors.kinds.__getitem__, tensors.kind.tolist()))


def _text(name: str | bytes) -> str:
    return decode_name(name) if isinstance(name, bytes) else name


def load_checkpoint(ckpt_dir_or_file: Readable) -> CheckpointReader:
    """Open a checkpoint.

    >>> reader = gpuckpt.tf.load_checkpoint("model.ckpt")
    >>> reader.get_tensor("emb")
    """
    if isinstance(ckpt_dir_or_file, Checkpoint):
        return CheckpointReader(ckpt_dir_or_file)
    return CheckpointReader(checkpoint.open(ckpt_dir_or_file))


def NewCheckpointReader(filepattern: Readable) -> CheckpointReader:  # noqa: N802 (TensorFlow's name)
    """Open a checkpoint, as `load_checkpoint` does."""
    return load_checkpoint(filepattern)


def list_variables(ckpt_dir_or_file: Readable) -> list[tuple[str, list[int]]]:
    """Return the sorted (name, shape) of every tensor."""
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: Readable, name: str, device: str = "cpu") -> Array:
    """Return one tensor. A final ":0" in its name is ignored."""
    return load_checkpoint(ckpt_dir_or_file).get_tensor(name.removesuffix(":0"), device)
