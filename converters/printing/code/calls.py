"""Leaves out of a call the arguments that the written module does not read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from converters.graph.nodes import Argument, Graph, Node
from converters.printing.lowering.methods import Key, graph_name
from converters.printing.parts import Part, Tree


@dataclasses.dataclass(frozen=True)
class Signature:
    """That of a written method, for one of the graphs that it stands for."""

    method: str
    parameters: tuple[tuple[str, str], ...]
    """In order: each one's name in the graph, and in the source."""
    defaults: Mapping[str, Argument]
    read: frozenset[str]


def signatures_for(tree: Tree, part: Part, node: Node, signatures: Mapping[Key, Signature]) -> list[Signature | None]:
    """None for a layer, a function or a `Sequential`, and for a module's call of itself."""
    callee = node.args[0]
    parts = map(tree.part_of, tree.callees(part, callee))
    have_code = (inner if inner and inner.is_class and not inner.container else None for inner in parts)
    return [signatures.get((inner, graph_name(inner, callee.method))) if inner else None for inner in have_code]


def with_shorter_calls(graph: Graph, tree: Tree, part: Part, signatures: Mapping[Key, Signature]) -> Graph:
    def visit(node: Node) -> Node:
        if node.op != "call":
            blocks = (with_shorter_calls(x, tree, part, signatures) if isinstance(x, Graph) else x for x in node.args)
            return node.replace(args=tuple(blocks))
        found: list[Any] = signatures_for(tree, part, node, signatures)
        if not found or None in found:
            return node
        if len({signature.parameters for signature in found}) > 1:
            return node.replace(kwargs={k: v for k, v in node.kwargs.items() if _is_needed(k, v, found)})
        return _shortened(node, found)

    return graph.replace(nodes=tuple(map(visit, graph.nodes)))


def _is_needed(name: str, value: Argument, found: list[Signature]) -> bool:
    def needs(signature: Signature) -> bool:
        if name not in dict(signature.parameters):
            return False
        if name not in signature.defaults:
            return True
        return name in signature.read and repr(value) != repr(signature.defaults[name])

    return any(map(needs, found))


def _shortened(node: Node, found: list[Signature]) -> Node:
    """Values go by position as long as none is left out. A constant is clearer with its name."""
    parameters = found[0].parameters
    given = dict(zip(dict(parameters), node.args[1:], strict=False)) | dict(node.kwargs)
    args: list[Argument] = []
    kwargs: dict[str, Argument] = {}
    for position, (name, written) in enumerate(parameters):
        if name not in given or not _is_needed(name, given[name], found):
            continue
        if position == len(args) and not isinstance(given[name], bool | None):
            args.append(given[name])
        else:
            kwargs[written] = given[name]
    return node.replace(args=(node.args[0], *args), kwargs=kwargs)
