"""Writes in place that the passes could not remove.

The written code gives the new value to the name that was written to, and to those of which it is a slice. That is right
unless the same memory is read through another name afterwards, which `check_writes` rules out for the whole model.
"""

import collections
from typing import Any

from flax import nnx

from converters.graph.builder import bound_inputs
from converters.graph.dataflow import only_rearranges, operator_of
from converters.graph.nodes import Argument, Graph, Node, Ref, leaves, names
from converters.graph.variables import Member, Weight
from converters.model.interface import graphs_of
from converters.ops.guards import GUARDS
from converters.ops.python import MUTATORS, PYTHON
from converters.ops.registry import pure_form
from converters.ops.tensors import QUERIES
from converters.printing.parts import Part, Tree, blamed_on
from converters.printing.syntax import Unwritable

Memory = frozenset[tuple[Any, int]]
"""The storages that a value may lie in, each with how often it had been written to when the value was made."""

_HOLDING = ("identity", "getitem", "field", "fields", "dict", "list", "named_tuple", "get", "pop", "values", "items")
_READ_NO_ELEMENT = (*QUERIES, *GUARDS, "dtype", "__is__", "__isnot__")


def is_write(node: Node) -> bool:
    return pure_form(node.op) != node.op


def slices_to(name: Argument, makers: dict[str, Node]) -> list[Node]:
    """The nodes by which a value is a slice of another, from its own upward."""
    made = makers.get(name.name) if isinstance(name, Ref) else None
    return [made, *slices_to(made.args[0], makers)] if made and made.op in ("select", "slice") else []


def check_writes(tree: Tree) -> None:
    if any(is_write(node) for part in tree.parts.values() for graph in part.graphs.values() for node in graph.walk()):
        for method in tree.top.graphs:
            _Memories(tree).method(tree.top, method, {})


def _flat(value: Any) -> Memory:
    return frozenset().union(*map(_flat, value)) if isinstance(value, tuple) else value


class _Memories:
    """Goes through the nodes in the order in which they run. A value is a `Memory`, or a tuple of values."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.writes = collections.defaultdict[Any, list[str]](list)
        """For each storage, the operators that have written to it."""
        self.running: set[tuple[Part, str]] = set()
        self.kept: Memory = frozenset()

    def fresh(self, storage: Any = None) -> Memory:
        storage = storage or object()
        return frozenset({(storage, len(self.writes[storage]))})

    def method(self, part: Part, name: str, given: dict[str, Any]) -> Any:
        graphs = graphs_of(part.module)
        graph = graphs.get(name) or graphs.get("forward")
        if graph is None or (part, name) in self.running:
            return _flat(tuple(given.values()))
        self.running.add((part, name))
        with blamed_on(part):
            result = self.block(part, graph, {each: given.get(each) or self.fresh() for each in graph.inputs})
        self.running.remove((part, name))
        return result

    def block(self, part: Part, graph: Graph, values: dict[str, Any]) -> Any:
        makers = {node.target: node for node in graph.nodes if isinstance(node.target, str)}
        for node in graph.nodes:
            if node.op in _READ_NO_ELEMENT:
                result: Any = frozenset()
            elif is_write(node):
                result = self.write(part, node, values, makers)
            else:
                result = self.node(part, node, values)
            _bind(values, node.target, result)
        return self.read(part, graph.output, values)

    def read(self, part: Part, argument: Argument, values: dict[str, Any]) -> Any:
        if isinstance(argument, tuple):
            return tuple(self.read(part, item, values) for item in argument)
        if isinstance(argument, Member):
            return self.fresh(id(self.tree.at(part, argument.path)))
        value = values[argument.name] if isinstance(argument, Ref) else frozenset()
        for storage, count in _flat(value):
            if later := self.writes[storage][count:]:
                raise Unwritable(
                    f"it reads a tensor that `{later[0]}` has changed in place through another name. In the source, "
                    "use the operator that makes a new tensor"
                )
        return value

    def node(self, part: Part, node: Node, values: dict[str, Any]) -> Any:
        args = [self.read(part, arg, values) for arg in node.args]
        kwargs = {name: self.read(part, arg, values) for name, arg in node.kwargs.items()}
        given = _flat((*args, *kwargs.values()))
        if node.op == "call":
            callee = self.tree.at(part, node.args[0].module)
            if (inner := self.tree.part_of(callee)) and (graph := inner.graphs.get(node.args[0].method)):
                bound = bound_inputs(graph.replace(defaults={}), args[1:], kwargs)
                return self.method(inner, node.args[0].method, bound)
            return given if inner or isinstance(callee, nnx.Dropout) else self.fresh()
        if node.op == "loop":
            carried = args[2]
            for _ in range(2):  # the second turn sees what the first has written
                inputs = dict(zip(node.args[3].inputs, (frozenset(), *carried), strict=True))
                carried = self.block(part, node.args[3], values | inputs)[1:]
            return carried
        if node.op in ("if", "cond", "by_mode"):
            return _either(*(self.block(part, block, dict(values)) for block in node.blocks))
        if node.op in ("stash", "tap"):
            self.kept |= given
        if node.op in ("stashed", "tapped"):
            return self.kept
        if node.op in MUTATORS and isinstance(node.args[0], Ref):
            values[node.args[0].name] = given
        if node.op in ("identity", "get_state"):
            return args[0]
        if only_rearranges(node):
            return _flat(args[0])
        return given if node.op in _HOLDING or (node.op in PYTHON and not operator_of(node)) else self.fresh()

    def write(self, part: Part, node: Node, values: dict[str, Any], makers: dict[str, Node]) -> Memory:
        for leaf in leaves(node):
            self.read(part, leaf, values)
        chain = [node.args[0], *(view.args[0] for view in slices_to(node.args[0], makers))]
        is_param = isinstance(chain[-1], Member) and isinstance(self.tree.at(part, chain[-1].path), nnx.Param)
        if is_param or isinstance(chain[-1], Weight):
            raise Unwritable(f"its `{node.op}` changes a weight in place")
        storages = {storage for storage, _ in _flat(self.read(part, node.args[0], values))}
        own = id(self.tree.at(part, chain[-1].path)) if isinstance(chain[-1], Member) else None
        if any(isinstance(storage, int) and storage != own for storage in storages):
            raise Unwritable(f"its `{node.op}` changes a buffer in place through a view of it")
        for storage in storages:
            self.writes[storage].append(node.op)
        now = _flat(tuple(map(self.fresh, storages)))
        values |= {value.name: now for value in chain if isinstance(value, Ref)}
        return now


def _bind(values: dict[str, Any], target: Any, value: Any) -> None:
    if isinstance(target, str):
        values[target] = value
    elif isinstance(value, tuple) and len(value) == len(target):
        for name, item in zip(target, value, strict=True):
            _bind(values, name, item)
    else:
        values |= dict.fromkeys(names(target), _flat(value))


def _either(first: Any, second: Any) -> Any:
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(map(_either, first, second))
    return _flat((first, second))
