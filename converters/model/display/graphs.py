"""A graph as text that reads like Python, for finding out what a front end or a pass did."""

import textwrap

from converters.graph.nodes import Argument, Callee, Graph, Items, Literal, Node, Ref, Target, stem, substitute
from converters.graph.units import Tensor, Unit


def format_graph(graph: Graph) -> str:
    """One line for each node. The blocks of a loop or a branch are indented below it."""
    return _format_block(_renumbered(graph))


def _renumbered(graph: Graph) -> Graph:
    """The numbers in the names of values count across the whole process. These count from zero in each graph."""
    numbers: dict[str, int] = {}

    def rename(name: str) -> str:
        if "%" not in name:
            return name
        return f"{stem(name)}%{numbers.setdefault(name, len(numbers))}"

    def rename_reference(argument: Argument) -> Argument:
        return Ref(rename(argument.name)) if isinstance(argument, Ref) else argument

    return substitute(graph, rename_reference, rename)


def _format_block(graph: Graph) -> str:
    lines = [*map(_format_node, graph.nodes), f"return {_format_argument(graph.output)}"]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"graph({', '.join(graph.inputs)}):\n{body}"


def _format_node(node: Node) -> str:
    arguments = [_format_argument(argument) for argument in node.args if not isinstance(argument, Graph)]
    arguments += [f"{name}={_format_argument(argument)}" for name, argument in node.kwargs.items()]
    blocks = [textwrap.indent(_format_block(block), "    ") for block in node.blocks]
    return "\n".join([f"{_format_target(node.target)} = {node.op}({', '.join(arguments)})", *blocks])


def _format_target(target: Target) -> str:
    return target if isinstance(target, str) else f"({', '.join(map(_format_target, target))})"


def _format_argument(argument: Argument) -> str:
    match argument:
        case Ref(name):
            return name
        case Literal(values):
            return f"<constant {values}>"
        case Tensor(name):
            return f"<tensor {name}>"
        case Callee(Unit() as unit, method):
            return f"<unit {unit.class_name}>.{method}"
        case Callee(path, method):
            return ".".join(["self", *path, method])
        case Items():
            return f"[{', '.join(map(_format_argument, argument))}]"
        case tuple():
            return f"({', '.join(map(_format_argument, argument))})"
    return repr(argument)
