"""What can be computed from TorchScript's values before the model runs."""

import collections
from collections.abc import Sequence
from typing import Any

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import Argument, Graph, Items, Literal, Node, Ref, Training, leaves, reads
from converters.graph.units import Tensor
from converters.ops.python import MUTATORS, PYTHON, WRITES
from converters.ops.registry import OPERATORS

_PLAIN = int | float | complex | str | None


def is_known(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for leaf in leaves(value))


def is_argument(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN | Ref | Tensor | Literal | Training) for leaf in leaves(value))


def fold(op: str, args: Sequence[Any]) -> Any:
    """The result of an operator if it is known already, and `NotImplemented` otherwise."""
    match op, args:
        case "__is__" | "__isnot__", [Tensor() | Literal() | tuple(), None]:
            return op == "__isnot__"
        case "getitem", [tuple(items), int(index)] if -len(items) <= index < len(items):
            return items[index]
        case "len", [tuple(items)]:
            return len(items)
    if op not in PYTHON or op in WRITES or not is_known(tuple(args)):
        return NotImplemented
    try:
        result = PYTHON[op](*(list(arg) if isinstance(arg, Items) else arg for arg in args))
    except Exception:  # it fails again if it is reached
        return NotImplemented
    if isinstance(result, list) and is_known(tuple(result)):
        return Items(result)
    return result if isinstance(result, _PLAIN) else NotImplemented


def inline_lists(graph: Graph) -> Graph:
    """Writes out each list that is only read, and unpacks results where they are made. Patterns expect both."""
    escaping, uses = set(reads(graph.output)), collections.Counter(reads(graph))
    for node in graph.walk():
        escaping.update(name for block in node.blocks for name in reads(block.output))
        if node.op in MUTATORS or not (node.op in OPERATORS or node.op in ("getitem", "identity")):
            escaping.update(
                reads((tuple(arg for arg in node.args if not isinstance(arg, Graph)), *node.kwargs.values()))
            )

    def rule(b: Builder, node: Node) -> Argument:
        if node.op == "list" and isinstance(node.args[0], Items) and node.target not in escaping:
            return node.args[0]
        if node.op == "identity" and isinstance(node.args[0], tuple):
            return node.args[0]
        return (
            KEEP
            if node.op not in ("getitem", "len") or (known := fold(node.op, node.args)) is NotImplemented
            else known
        )

    nodes: list[Node] = []
    for node in graph.nodes:
        last = nodes[-1].target if nodes else None
        if isinstance(last, str) and node.op == "identity" and node.args == (Ref(last),) and uses[last] == 1:
            nodes[-1] = nodes[-1].replace(target=node.target)
        else:
            nodes.append(node)
    return rewrite(graph.replace(nodes=tuple(nodes)), rule, blocks=True)
