"""Which tensors `dtype=` casts: the four floats, except for the scales of quantised weights.

A block's scale can be far smaller than float16's least value, and even bfloat16 would move every
weight of the block the same way.
"""

import re
import weakref
from collections.abc import Iterator

import numpy as np

from ..catalog import Catalog
from ..core.columns import Column
from ..core.dtypes import NumpyDType, is_float

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SCALE = re.compile(r"(?:^|[./_])scales?(?:_inv|_2)?$")
_PACKED = re.compile(r"(?:^|[./])(?:qweight|weight_packed)$")
_KNOWN: weakref.WeakKeyDictionary[Catalog, Column] = weakref.WeakKeyDictionary()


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
    """Yield the tensors named as scales, in a module that has a quantised tensor."""
    names, tensors = catalog.listing, catalog.tensors
    scales = [
        row
        for row, name in enumerate(names)
        if "scale" in name and _SCALE.search(name.removesuffix(_VALUE))
    ]
    if not scales:
        return
    quantised: set[str] = set()
    for name, number in zip(names, tensors.kind.tolist()):
        dtype = tensors.kinds[number].dtype
        is_narrow = dtype.numpy.itemsize == 1 and dtype.name != "bool"
        if is_narrow or (dtype.name == "int32" and _PACKED.search(name)):
            module = _module(name)
            quantised.add(module)
            # An attention block holds the scales of keys and values, and its layers the weights.
            quantised.add(_module(module) or module)
    yield from (row for row in scales if _module(names[row]) in quantised)


def _module(name: str) -> str:
    name = name.removesuffix(_VALUE)
    return name[: max(name.rfind("."), name.rfind("/"), 0)]
