"""TensorFlow's checkpoint functions and classes, without TensorFlow."""

from ..pb.graph_pb2 import AttrValue, NodeDef
from ..pb.tensor_pb2 import TensorProto, TensorShapeProto, TensorSliceProto
from .attr_slice import AttrSlice
from .dtypes import DType
from .reader import (
    CheckpointReader,
    NewCheckpointReader,
    list_variables,
    load_checkpoint,
    load_variable,
)
from .shapes import TensorShape, TensorShapeUtils
from .slice_reader import TensorSliceReader
from .state import CheckpointState, checkpoint_exists, get_checkpoint_state, latest_checkpoint
from .tensor_proto import make_ndarray, make_tensor_proto
from .tensor_slice import TensorSlice

__all__ = [
    "AttrSlice",
    "AttrValue",
    "CheckpointReader",
    "CheckpointState",
    "DType",
    "NewCheckpointReader",
    "NodeDef",
    "TensorProto",
    "TensorShape",
    "TensorShapeProto",
    "TensorShapeUtils",
    "TensorSlice",
    "TensorSliceProto",
    "TensorSliceReader",
    "checkpoint_exists",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "make_ndarray",
    "make_tensor_proto",
]
