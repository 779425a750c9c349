"""Refuses a model that reads a tensor which has been written to through a name that `writes.py` does not connect to it.

Such a name lies in another module or in a list, or comes from a reshape, which may or may not have made a copy.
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
from converters.ops.tensors import QUERIES
from converters.printing.lowering.writes import Views, destination_of
from converters.printing.parts import Part, Tree, blamed_on
from converters.printing.syntax import Unwritable

Memory = frozenset[tuple[Any, int]]
"""The storages that a value may lie in, each with how often it had been written to when the value was made."""

_JOINING = ("add", "add_", "mul", "copy")
_LIST: Memory = frozenset({("list", 0)})
"""Marks a container of tensors."""
_ADVICE = "In the source, use the operator that makes a new tensor"
_READ_NO_ELEMENT = (*QUERIES, *GUARDS, "dtype", "__is__", "__isnot__")


def check_aliases(tree: Tree) -> None:
    nodes = (node for part in tree.parts.values() for graph in part.graphs.values() for node in graph.walk())
    if any(destination_of(node) is not None for node in nodes):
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
            values = {each: given.get(each) or self.fresh() for each in graph.inputs}
            result = _Method(self, part, graph, values).block(graph)
        self.running.remove((part, name))
        return result


class _Method:
    def __init__(self, memories: _Memories, part: Part, graph: Graph, values: dict[str, Any]) -> None:
        self.memories, self.tree, self.part, self.values = memories, memories.tree, part, values
        self.views = Views(graph)
        self.stored = {node.args[1]: node.args[0] for node in graph.walk() if node.op == "set_state"}

    def block(self, graph: Graph) -> Any:
        for node in graph.nodes:
            if node.op in _READ_NO_ELEMENT:
                _bind(self.values, node.target, frozenset())
            elif destination_of(node) is None:
                _bind(self.values, node.target, self.node(node))
            else:
                self.write(node)
        return self.read(graph.output)

    def variable_id(self, member: Member | Weight) -> int:
        return id(self.tree.at(self.part, member.path if isinstance(member, Member) else member.paths[0]))

    def read(self, argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self.read, argument))
        if isinstance(root := self.views.root(argument), Member | Weight):
            return self.memories.fresh(self.variable_id(root))
        value = self.values[root.name] if isinstance(root, Ref) else frozenset()
        for storage, count in _flat(value):
            if later := self.memories.writes[storage][count:]:
                raise Unwritable(f"it reads a tensor that `{later[0]}` has changed through another name. {_ADVICE}")
        return value

    def node(self, node: Node) -> Any:
        memories, args = self.memories, list(map(self.read, node.args))
        kwargs = {name: self.read(arg) for name, arg in node.kwargs.items()}
        given = _flat((*args, *kwargs.values()))
        if node.op == "call":
            callee = self.tree.at(self.part, node.args[0].module)
            if (inner := self.tree.part_of(callee)) and (graph := inner.graphs.get(node.args[0].method)):
                bound = bound_inputs(graph.replace(defaults={}), args[1:], kwargs)
                return memories.method(inner, node.args[0].method, bound)
            return given if inner or isinstance(callee, nnx.Dropout) else memories.fresh()
        if node.op == "loop":
            carried = args[2]
            for _ in range(2):  # the second turn sees what the first has written
                self.values |= dict(zip(node.args[3].inputs, (frozenset(), *carried), strict=True))
                carried = self.block(node.args[3])[1:]
            return carried
        if node.op in ("if", "cond", "by_mode"):
            return _either(*map(self.block, node.blocks))
        if node.op in ("stash", "tap"):
            memories.kept |= given
        if node.op in ("stashed", "tapped"):
            return memories.kept
        if node.op in MUTATORS and isinstance(node.args[0], Ref):
            self.values[node.args[0].name] = given | _LIST
        if node.op in ("identity", "get_state"):
            return args[0]
        if only_rearranges(node):
            return _flat(args[0])
        if node.op in ("getitem", "field", "get", "pop"):
            return given - _LIST
        is_on_lists = given >= _LIST or any(isinstance(arg, tuple) for arg in args)  # such as a sum of two
        is_holding = node.op in PYTHON and (not operator_of(node) or (is_on_lists and node.op in _JOINING))
        return given | _LIST if is_holding and given else memories.fresh()

    def write(self, node: Node) -> None:
        self.read(tuple(leaves(node)))
        root = self.views.root(destination_of(node))
        storages = {storage for storage, _ in _flat(self.read(root)) - _LIST}
        # A script's `self.count += 1` reads the attribute, writes to it, and assigns it again.
        member = root if isinstance(root, Member | Weight) else self.stored.get(Ref(str(node.target)))
        if any(isinstance(storage, int) and storage != (member and self.variable_id(member)) for storage in storages):
            raise Unwritable(f"its `{node.op}` changes a Variable through another name. {_ADVICE}")
        for storage in storages:
            self.memories.writes[storage].append(node.op)
        if isinstance(root, Ref):
            self.values[root.name] = _flat(tuple(map(self.memories.fresh, storages)))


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
