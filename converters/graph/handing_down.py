"""Gives a model an optional input that one of its submodules reads. The modules around that one only hand it down."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from converters.graph.builder import Builder, bound_inputs
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, reads, stem, substitute
from converters.graph.units import Unit
from converters.ops.given_masks import CHOSEN, PADDING

Inputs = Mapping[str, Ref]
"""By their names in a method of the model, those of its inputs that a graph gets unchanged."""

Fill = Callable[[Builder, Inputs], Argument]
"""Computes the value that takes an input's place, or returns None if the graph lacks what that needs."""

_TAKE_NONE = ("__is__", "__isnot__", PADDING, CHOSEN)
_READ_SIZES = ("size", "check_sizes")


def graph_of(callee: Callee) -> Graph:
    return callee.module.methods[callee.method]


def set_graph(callee: Callee, graph: Graph) -> None:
    callee.module.methods[callee.method] = graph


def readers_of(graph: Graph, name: str) -> list[Node]:
    """With those in its blocks, in place of the nodes that have the blocks."""
    return [node for node in graph.walk() if not node.blocks and name in reads(node)]


def is_returned(graph: Graph, name: str) -> bool:
    """By the graph, or by one of its blocks."""
    blocks = (graph, *(block for node in graph.walk() for block in node.blocks))
    return any(name in reads(block.output) for block in blocks)


def reaches(graph: Graph, name: str, op: str) -> bool:
    """Whether such a node gets that value unchanged, in the graph or in one that it calls."""
    for node in readers_of(graph, name):
        if node.op == "call":
            called = graph_of(node.args[0])
            bound = bound_inputs(called, node.args[1:], node.kwargs)
            if any(reaches(called, own, op) for own, x in bound.items() if x == Ref(name)):
                return True
    return any(node.op == op for node in readers_of(graph, name))


def make_optional(method: Callee, name: str, fill: Fill, like: str | None = None) -> bool:
    """Lets a call pass None for the input `name`. The outermost module that needs a value calls `fill`.

    Args:
      method: one of the whole model's.
      name: one of its inputs.
      fill: as its type says.
      like: another input, which has the same shape.

    Returns:
      Whether that was possible.
    """
    inputs = {each: Ref(each) for each in graph_of(method).inputs}
    return _Optional(name, fill, like, set()).apply(method, inputs)


class _Optional(NamedTuple):
    name: str
    fill: Fill
    like: str | None
    filling: set[Callee]
    """The methods that fill in the input or ask whether it is None, and those that hand it to such a one."""

    def apply(self, callee: Callee, inputs: Inputs) -> bool:
        given, graph = inputs[self.name], graph_of(callee)
        if self.like is not None and self.like in inputs:
            graph = _replaced(graph, given, inputs[self.like], lambda node: node is not None and node.op in _READ_SIZES)
        # Each reader is asked, so that a submodule can do without the input even where its parent cannot.
        can_take_none = [self._can_take_none(node, inputs) for node in readers_of(graph, given.name)]
        if not all(can_take_none) or is_returned(graph, given.name):
            b = Builder()
            if (value := self.fill(b, inputs)) is None:
                return False
            # A module that ignores the input gets the value too, as in the source. The user's own may need it.
            graph = _replaced(graph, given, value, lambda node: not (node and self._keeps_none(node)))
            graph = graph.replace(nodes=(*b.nodes, *graph.nodes))
            self.filling.add(callee)
        elif any(map(self._keeps_none, readers_of(graph, given.name))):
            self.filling.add(callee)
        sizes = {name: shape for name, shape in graph.sizes.items() if name != stem(given.name)}
        defaults = {**graph.defaults, stem(given.name): None}
        set_graph(callee, graph.replace(defaults=defaults, sizes=sizes))
        return True

    def _keeps_none(self, node: Node) -> bool:
        return node.args[0] in self.filling if node.op == "call" else node.op in _TAKE_NONE

    def _can_take_none(self, node: Node, inputs: Inputs) -> bool:
        if node.op != "call":
            return node.op in _TAKE_NONE
        bound = bound_inputs(graph_of(node.args[0]), node.args[1:], node.kwargs)
        theirs = {name: Ref(own) for name, value in inputs.items() for own, x in bound.items() if x == value}
        is_passed_once = reads(node).count(inputs[self.name].name) == 1 and self.name in theirs
        return is_passed_once and self.apply(node.args[0], theirs)


def _replaced(graph: Graph, old: Ref, new: Argument, applies: Callable[[Node | None], bool]) -> Graph:
    """`new` in place of `old`, in the nodes for which `applies` holds. It gets None for a graph's output."""

    def change(leaf: Argument) -> Argument:
        return new if leaf == old else leaf

    def visit(node: Node) -> Node:
        if not node.blocks:
            return substitute(node, change) if applies(node) else node
        args = (_replaced(arg, old, new, applies) if isinstance(arg, Graph) else arg for arg in node.args)
        return node.replace(args=tuple(args))

    output = substitute(graph.output, change) if applies(None) else graph.output
    return graph.replace(nodes=tuple(map(visit, graph.nodes)), output=output)


class Place(NamedTuple):
    """A `call` node, and the method that has it."""

    caller: Callee
    node: Node


def ways_to(caller: Callee, is_wanted: Callable[[Unit], bool]) -> Iterator[list[Place]]:
    """The chains of calls that lead to such a module in both modes, in the order in which they run."""
    for node in graph_of(caller).nodes:
        if node.op != "call":
            continue
        if is_wanted(node.args[0].module):
            yield [Place(caller, node)]
        else:
            yield from ([Place(caller, node), *rest] for rest in ways_to(node.args[0], is_wanted))


def with_input(graph: Graph, name: str, default: Argument = None) -> tuple[Graph, Ref]:
    """The graph with one more input, unless it has one of that name, which is then no longer fixed."""
    own = next((each for each in graph.inputs if stem(each) == name), None)
    fixed = {other: value for other, value in graph.fixed.items() if other != name}
    inputs = graph.inputs if own else (*graph.inputs, name)
    return graph.replace(inputs=inputs, defaults={**graph.defaults, name: default}, fixed=fixed), Ref(own or name)


def hand_down(way: Sequence[Place], name: str) -> Ref:
    """Passes a new input along the calls. Returns its name in the method that has the last of them."""
    for place in way:
        graph, value = with_input(graph_of(place.caller), name)
        if place is not way[-1]:
            graph = with_nodes(graph, [place.node], [_passing(place.node, name, value)])
        set_graph(place.caller, graph)
    return value


def _passing(call: Node, name: str, value: Ref) -> Node:
    parameters = [stem(each) for each in graph_of(call.args[0]).inputs[: len(call.args) - 1]]
    if name not in parameters:
        return call.replace(kwargs={**call.kwargs, name: value})
    position = 1 + parameters.index(name)
    return call.replace(args=(*call.args[:position], value, *call.args[position + 1 :]))


def with_nodes(graph: Graph, old: Sequence[Node], new: Sequence[Node]) -> Graph:
    """`new` takes the place of the last of the `old` nodes, and the others are removed."""
    nodes = (each for node in graph.nodes for each in (new if node is old[-1] else () if node in old else (node,)))
    return graph.replace(nodes=tuple(nodes))
