"""TensorFlow's checkpoint functions and classes, without TensorFlow."""

from ..pb.graph_pb2 import AttrValue, NodeDef
from ..pb.tensor_pb2 import TensorProto, TensorShapeProto, TensorSliceProto
from .attr_slice import AttrSlice
from .dtypes import DType
from .reader import (
    CheckpointReader,
    latest_checkpoint,
    list_variables,
    load_checkpoint,
    load_variable,
)
from .shapes import TensorShape, TensorShapeUtils
from .slice_reader import TensorSliceReader
from .tensor_proto import make_ndarray, make_tensor_proto
from .tensor_slice import TensorSlice

__all__ = [
    "AttrSlice",
    "AttrValue",
    "CheckpointReader",
    "DType",
    "NodeDef",
    "TensorProto",
    "TensorShape",
    "TensorShapeProto",
    "TensorShapeUtils",
    "TensorSlice",
    "TensorSliceProto",
    "TensorSliceReader",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "make_ndarray",
    "make_tensor_proto",
]
