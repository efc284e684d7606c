"""What a format says about a checkpoint: which tensors it has, and where their bytes lie."""

from .base import Catalog, SlicewiseCatalog, attempt_each, gather_shards
from .extent import PLAIN, UNCHECKED, Codec, Extent
from .records import (
    FAULTY,
    MAX_METADATA,
    MAX_RANK,
    RAW,
    UNDESCRIBED,
    Decoder,
    Form,
    Kind,
    Piece,
    StandIn,
    Variable,
    check_shape,
    decode_name,
    decode_names,
    encode_name,
)
from .stream import STEP, Stream, as_items, raw_items
from .tables import Pieces, Places, Tensors

__all__ = [
    "FAULTY",
    "MAX_METADATA",
    "MAX_RANK",
    "PLAIN",
    "RAW",
    "STEP",
    "UNCHECKED",
    "UNDESCRIBED",
    "Catalog",
    "Codec",
    "Decoder",
    "Extent",
    "Form",
    "Kind",
    "Piece",
    "Pieces",
    "Places",
    "SlicewiseCatalog",
    "StandIn",
    "Stream",
    "Tensors",
    "Variable",
    "as_items",
    "attempt_each",
    "check_shape",
    "decode_name",
    "decode_names",
    "encode_name",
    "gather_shards",
    "raw_items",
]
