"""The slower path: gpuckpt reads whole tensors, and transformers' own code converts them."""

from typing import Any

import torch

from ..api.checkpoint import Checkpoint, catalog_of
from ..core.errors import CheckpointError
from ..torch.tensors import FLOATS, check_cast, wrapped


class StoredTensor:
    """What transformers takes for a tensor that is still in its file. It reads `tensor[...]`."""

    def __init__(self, checkpoint: Checkpoint, row: int, allow_overflow: bool) -> None:
        self._checkpoint, self._allow_overflow = checkpoint, allow_overflow
        self._name = catalog_of(checkpoint).listing[row]

    def is_floating_point(self) -> bool:
        return "float" in self._checkpoint[self._name].stored_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = wrapped(self._checkpoint.read(self._name, device="cpu"))
        if not isinstance(tensor, torch.Tensor):
            cause = f"torch has no {self._checkpoint[self._name].stored_dtype}"
            raise CheckpointError(cause, self._checkpoint.path, self._name)
        if self._allow_overflow or tensor.dtype not in FLOATS:
            return tensor[index]
        guarded = tensor[index].as_subclass(_Guarded)
        guarded.origin = self._checkpoint.path, self._name
        return guarded


class _Guarded(torch.Tensor):
    """Refuses to overflow in the cast that follows the reading, and is a plain tensor after it."""

    origin: tuple[str, str]  # its checkpoint and its name

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        plain = self.detach()
        result = plain.to(*args, **kwargs)
        check_cast(plain, result, *self.origin)
        return result
