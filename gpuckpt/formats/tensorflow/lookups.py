"""Finds the partition strategy of each table that a TensorFlow graph looks rows up in.

The strategy is no attribute. `embedding_lookup` spells it out in the graph:

    partition = FloorMod(ids, count)  for "mod", or  Maximum(...)  for "div"
    local_ids = DynamicPartition(..., partition)
    rows      = Gather(variable, local_ids:i)  for each partition i

The graph's own Save ops then say under which names those variables are stored.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...catalog import decode_name
from ...pb.graph_pb2 import GraphDef, MetaGraphDef, NodeDef
from .graph import VARIABLE_OPS

_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_SAVES = ("SaveV2", "SaveSlices")  # their inputs are a path, names, slices, then the tensors
_STRATEGIES = {"FloorMod": "mod", "Mod": "mod", "Maximum": "div"}
# These give out their first input, with its rows in place.
_COPIES = ("Identity", "RefIdentity", "Snapshot", "ReadVariableOp", "Cast", "StopGradient")
_RELAYS = frozenset([*_COPIES, "Enter", "RefEnter", "Switch", "RefSwitch"])
_PARTITION = re.compile(r"/part_[0-9]+(?=/)")
_MOST_SCOPES = 16


class _Value(NamedTuple):
    """A node, or an argument of a function."""

    function: str  # "" for the graph itself
    name: str


def partition_strategies(graphs: Iterable[MetaGraphDef]) -> dict[str, str]:
    """Return "mod" or "div" by stored name. A table that is looked up both ways counts as "mod"."""
    flows = [_Flow(graph.graph_def) for graph in graphs]
    return {
        name: strategy
        for strategy in ("div", "mod")
        for flow in flows
        for name in flow.stored_names(flow.with_slots(flow.looked_up(strategy)))
    }


class _Flow:
    """How values pass unchanged through a graph and into its functions, such as a loop's body."""

    def __init__(self, graph: GraphDef) -> None:
        self._nodes = {_Value("", node.name): node for node in graph.node}
        arguments: dict[str, list[str]] = {}
        for function in graph.library.function:
            name = function.signature.name
            arguments[name] = [argument.name for argument in function.signature.input_arg]
            self._nodes |= {_Value(name, node.name): node for node in function.node_def}
        self._variables = {value for value, node in self._nodes.items() if node.op in VARIABLE_OPS}
        self._upstream: dict[_Value, list[_Value]] = collections.defaultdict(list)
        self._downstream: dict[_Value, list[_Value]] = collections.defaultdict(list)
        for value, node in self._nodes.items():
            for giver, taker in self._links(value, node, arguments):
                self._upstream[taker].append(giver)
                self._downstream[giver].append(taker)

    def looked_up(self, strategy: str) -> set[_Value]:
        """Return the variables that are gathered from by a strategy."""
        tables = []
        for value, node in self._nodes.items():
            if node.op not in _GATHERS or len(inputs := self._inputs(value)) < 2:
                continue
            split = self._origin(inputs[1])
            if self._op(split) == "DynamicPartition" and (operands := self._inputs(split)):
                partition = self._origin(operands[-1])
                if _STRATEGIES.get(self._op(partition)) == strategy:
                    tables.append(inputs[0])
        return _reachable(tables, self._upstream) & self._variables

    def with_slots(self, variables: set[_Value]) -> set[_Value]:
        """Add the slots and moving averages, such as `emb/part_0/Adam`, whose rows lie alike."""
        names = {variable.name for variable in variables}
        slots = {v for v in self._variables if not names.isdisjoint(_primaries(v.name))}
        return variables | slots

    def stored_names(self, variables: set[_Value]) -> Iterator[str]:
        carriers = _reachable(variables, self._downstream)
        for value, node in self._nodes.items() if variables else ():
            if node.op not in _SAVES or len(inputs := self._inputs(value)) < 4:
                continue
            if constant := self._nodes.get(self._origin(inputs[1])):
                for name, tensor in zip(constant.attr["value"].tensor.string_val, inputs[3:]):
                    if tensor in carriers:
                        yield decode_name(name)

    def _links(
        self, value: _Value, node: NodeDef, arguments: Mapping[str, Sequence[str]]
    ) -> Iterator[tuple[_Value, _Value]]:
        if node.op in _RELAYS:
            yield from ((giver, value) for giver in self._inputs(value)[:1])
            return
        called = [node.op]
        for attr in node.attr.values() if arguments else ():
            called += [attr.func.name, *(function.name for function in attr.list.func)]
        for function in filter(arguments.__contains__, called):
            # If and Case keep their first input to themselves, so inputs pair up from the end.
            for giver, name in zip(reversed(self._inputs(value)), reversed(arguments[function])):
                yield giver, _Value(function, name)

    def _inputs(self, value: _Value) -> list[_Value]:
        names = (name for name in self._nodes[value].input if not name.startswith("^"))
        return [_Value(value.function, name.partition(":")[0]) for name in names]

    def _op(self, value: _Value) -> str:
        return self._nodes[value].op if value in self._nodes else ""

    def _origin(self, value: _Value) -> _Value:
        """Look through a few casts and copies. The limit ends a cycle in a damaged graph."""
        for _ in range(8):
            if givers := self._upstream.get(value):
                value = givers[0]
        return value


def _primaries(name: str) -> Iterator[str]:
    """Yield the partitions that a slot may be named after, with any scopes put in front."""
    if match := _PARTITION.search(name):
        scopes = name[: match.end()].split("/", _MOST_SCOPES)
        yield from ("/".join(scopes[skip:]) for skip in range(len(scopes)))


def _reachable(starts: Iterable[_Value], links: Mapping[_Value, Sequence[_Value]]) -> set[_Value]:
    found = set(starts)
    pending = list(found)
    while pending:
        for value in links.get(pending.pop(), ()):
            if value not in found:
                found.add(value)
                pending.append(value)
    return found
