"""Moves the checks of a graph's inputs in front of its work."""

from converters.graph.nodes import Graph, Node, names, reads
from converters.ops.guards import GUARDS
from converters.passes.normal.kinds import is_static, sizes_in


def with_guards_first(graph: Graph) -> Graph:
    """They keep their order, and pass no `if`, since one may fill in an input or refuse it."""
    sizes, late = sizes_in(graph), set[str]()
    start = max((index + 1 for index, node in enumerate(graph.nodes) if node.op == "if"), default=0)
    movable: list[Node] = []
    for node in graph.nodes[start:]:
        if (_is_guard(node, sizes) or node.target in sizes) and late.isdisjoint(reads(node)):
            movable.append(node)
        else:
            late.update(names(node.target))

    first, needed = list[Node](), set[str]()
    for node in reversed(movable):
        if _is_guard(node, sizes) or node.target in needed:
            first.insert(0, node)
            needed.update(reads(node))
    return graph.replace(nodes=tuple(dict.fromkeys([*graph.nodes[:start], *first, *graph.nodes[start:]])))


def _is_guard(node: Node, sizes: set[str]) -> bool:
    return node.op in GUARDS or (node.op == "_assert" and is_static(node.args, sizes))
