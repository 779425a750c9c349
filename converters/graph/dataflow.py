"""Questions about a graph that patterns ask."""

import collections
import functools
from collections.abc import Collection
from typing import Any

from converters.graph.nodes import Argument, Graph, Literal, Node, Ref, leaves, names, reads
from converters.graph.units import Tensor
from converters.ops.python import PYTHON, WRITES
from converters.ops.registry import OPERATORS, Operator, pure_form


def operator_of(node: Node) -> Operator | None:
    """That of an in-place node too. None for control flow, and for an operator on Python values alone."""
    return OPERATORS.get(pure_form(node.op))


def only_rearranges(node: Node) -> bool:
    """Whether it is a view, or an operator such as a cast that may return its argument itself."""
    operator = operator_of(node)
    return operator is not None and (operator.view or operator.passes_through)


def is_random(node: Node) -> bool:
    operator = operator_of(node)
    return operator is not None and operator.is_random


def is_pure(node: Node) -> bool:
    """Whether nothing but its result comes of running `node`."""
    if node.op in WRITES or "out" in node.kwargs:
        return False
    if node.op in OPERATORS:
        return not OPERATORS[node.op].statistics
    return node.op in PYTHON


def prune(graph: Graph, removable: Collection[Node] = ()) -> Graph:
    """Drops the pure nodes, and those in `removable`, whose results nothing reads."""
    needed, kept = set(reads(graph.output)), []
    for node in reversed(graph.nodes):
        if needed.intersection(names(node.target)) or not (is_pure(node) or node in removable):
            needed.update(reads(node))
            kept.append(node)
    return graph.replace(nodes=tuple(reversed(kept)))


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments under the names in its operator's signature, with the defaults."""
    bound = OPERATORS[pure_form(node.op)].signature.bind_partial(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def argument(node: Node, name: str) -> Argument:
    """One of `arguments`. This works for any node of the operator, even one with arguments that it does not take."""
    operator = OPERATORS[pure_form(node.op)]
    position = operator.positions.get(name, len(node.args))
    if position < len(node.args):
        return node.args[position]
    parameter = operator.signature.parameters[name]
    return node.kwargs.get(name, None if parameter.default is parameter.empty else parameter.default)


def with_argument(node: Node, name: str, value: Argument) -> Node:
    position = OPERATORS[pure_form(node.op)].positions.get(name, len(node.args))
    if position < len(node.args):
        return node.replace(args=(*node.args[:position], value, *node.args[position + 1 :]))
    return node.replace(kwargs={**node.kwargs, name: value})


def is_stored(*arguments: Argument) -> bool:
    """Whether each is a tensor of the source, or absent."""
    return all(argument is None or isinstance(argument, Tensor) for argument in arguments)


def is_constant(*arguments: Argument) -> bool:
    return all(isinstance(leaf, int | float | str | None) for leaf in leaves(arguments))


def only_node(graph: Graph | None) -> Node | None:
    """Its one node, if all that it does is apply an operator to its inputs in order, and to constants."""
    if graph is None or len(graph.nodes) != 1 or graph.output != Ref(str(graph.nodes[0].target)):
        return None
    (node,), count = graph.nodes, len(graph.inputs)
    return node if node.args[:count] == tuple(map(Ref, graph.inputs)) and is_constant(*node.args[count:]) else None


def number(argument: Argument) -> float | None:
    """The value of a constant scalar. Tracing turns some into tensors."""
    value = argument.values if isinstance(argument, Literal) else argument
    return value if isinstance(value, int | float) else None


class Dataflow:
    """Who makes and who reads each value among the top-level nodes of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    # Most passes find nothing to ask about most graphs, so each table is made when it is first needed.
    @functools.cached_property
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.graph.nodes)}

    @functools.cached_property
    def returned(self) -> set[str]:
        return set(reads(self.graph.output))

    @functools.cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self.graph.nodes for name in names(node.target)}

    @functools.cached_property
    def _users(self) -> dict[str, list[Node]]:
        users = collections.defaultdict[str, list[Node]](list)
        for node in self.graph.nodes:
            for name in dict.fromkeys(reads(node)):
                users[name].append(node)
        return users

    def producer(self, argument: Argument, *ops: str) -> Node | None:
        """The node that makes `argument`, provided that it is one of `ops` if any are given."""
        node = self._producers.get(argument.name) if isinstance(argument, Ref) else None
        return node if node is not None and (not ops or node.op in ops) else None

    def users(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(user for name in names(node.target) for user in self._users[name]))

    def only_user(self, node: Node) -> Node | None:
        users = self.users(node)
        return users[0] if len(users) == 1 and self.returned.isdisjoint(names(node.target)) else None

    def writes_between(self, first: Node, last: Node, ignored: Collection[Node] = ()) -> bool:
        """Whether a node between these two may change a tensor that is read elsewhere, or the gradient mode."""
        between = self.graph.nodes[self.position[first] + 1 : self.position[last]]
        return any(node not in ignored and self._may_write(node) for node in between)

    def _may_write(self, node: Node) -> bool:
        if node.op == "call":
            return node.args[0].module.layer is None
        if node.op in ("if", "by_mode"):
            return any(not is_pure(n) and n.op not in ("if", "by_mode", "raise") for b in node.blocks for n in b.walk())
        if is_pure(node):
            return False
        if pure_form(node.op) == node.op or (maker := self.producer(node.args[0])) is None:
            return True
        made = OPERATORS.get(maker.op)
        return made is None or made.view or made.passes_through or self.only_user(maker) is not node
