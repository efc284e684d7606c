"""The scales of quantised weights: how they fit their tensors, and that `dtype=` spares them.

A block's scale can be far smaller than float16's least value, and even bfloat16 would move every
weight of the block the same way.
"""

import re
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from ..catalog import Catalog, Kind
from ..core.columns import Column
from ..core.dtypes import NumpyDType, is_float
from ..core.errors import MismatchError
from ..core.geometry import Shape
from ..engine.scaling import grid_of

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SCALE = re.compile(r"(?:scal|absmax|amax|SCB)[^./]*$")
_PACKED = re.compile(r"(?:^|[./])(?:qweight|weight_packed)$")
_KNOWN: weakref.WeakKeyDictionary[Catalog, Column] = weakref.WeakKeyDictionary()


def block_of(kind: Kind, scale: Kind, block: Sequence[int] | None, dtype: NumpyDType) -> Shape:
    """Return the size of a block along each axis, or raise if the tensor cannot be dequantised."""
    if not (kind.dtype.name.startswith("float8") or kind.dtype.name == "int8"):
        raise MismatchError(f"it has a scale, but is {kind.dtype.name}, and not float8 or int8")
    if not is_float(dtype):
        raise MismatchError(f"a dequantised tensor is not cast to the destination's {dtype}")
    if not (is_float(scale.dtype.numpy) or scale.dtype.name.startswith("float8")):
        raise MismatchError(f"its scale is {scale.dtype.name}, and not a float")
    shape, rank = kind.shape, len(kind.shape)
    if block is None:
        # Scales that are fewer in rank follow the first axes, as one for each row does.
        extra = max(0, len(scale.shape) - rank)  # more are in front, as in broadcasting
        counts = (*scale.shape[extra:], *(1,) * rank)[:rank]
        sides = tuple(max(size, 1) if count == 1 else 1 for size, count in zip(shape, counts))
    else:
        sides = (*(1,) * rank, *block)[len(block) :]
    grid = grid_of(shape, sides)
    if [n for n in grid if n != 1] != [n for n in scale.shape if n != 1] or len(block or ()) > rank:
        what = f"shape {list(shape)} does not fit its scale's {list(scale.shape)}"
        if block is None:
            raise MismatchError(f"{what}; give the block that it was quantised with")
        raise MismatchError(f"{what}, as blocks of {list(block)} make {list(grid)}")
    return sides


def is_cast(catalog: Catalog, rows: Column, cast: NumpyDType | None) -> Column:
    """Say of each of some tensors whether it becomes `cast`."""
    if cast is None:
        return np.zeros(len(rows), bool)
    tensors = catalog.tensors
    floats: Column = np.array([is_float(kind.dtype.numpy) for kind in tensors.kinds], bool)[
        tensors.kind[rows]
    ]
    if catalog not in _KNOWN:  # a loop of single reads asks again and again
        _KNOWN[catalog] = np.isin(np.arange(len(catalog.names)), list(_scales(catalog)))
    return floats & ~_KNOWN[catalog][rows]


def _scales(catalog: Catalog) -> Iterator[int]:
    """Yield what is filed under a quantised tensor's name, or named as a scale beside one."""
    tensors = catalog.tensors
    dtypes = [kind.dtype for kind in tensors.kinds]
    narrow = [dtype.numpy.itemsize == 1 and dtype.name != "bool" for dtype in dtypes]
    if not any(narrow) and not any(dtype.name == "int32" for dtype in dtypes):
        return
    names = [name.removesuffix(_VALUE) for name in catalog.listing]
    quantised, modules = set[str](), set[str]()
    for name, number in zip(names, tensors.kind.tolist()):
        if narrow[number] or (dtypes[number].name == "int32" and _PACKED.search(name)):
            quantised.add(name)
            module = _module(name)
            # At the top, bytes are more often a mask or a generator's state than a weight.
            if module or dtypes[number].name != "uint8" or "weight" in name:
                # An attention block has the scales of keys and values, and its layers the weights.
                modules |= {module, _module(module) or module}
    for row, name in enumerate(names if quantised else ()):
        module = _module(name)
        if module in quantised or (module in modules and _SCALE.search(name)):
            yield row


def _module(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]
