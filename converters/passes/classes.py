"""Makes a cross entropy hold for any number of classes, so that its output layer can be resized or replaced."""

from collections.abc import Mapping

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import Argument, Graph, Items, Node, Ref
from converters.graph.units import Shape


def for_any_classes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Code flattens its logits with the number of classes that it was built for. Here it takes theirs."""
    flattened = {node.args[0] for node in graph.walk() if node.op == "cross_entropy_loss"}

    def rule(b: Builder, node: Node) -> Argument:
        match node.op, node.args:
            case "view" | "reshape", [Ref() as logits, [rows, int(classes)]]:
                if Ref(str(node.target)) in flattened and shapes.get(logits.name, ())[-1:] == (classes,):
                    return b.emit(node.op, logits, Items((rows, b.size(logits, -1))))
        return KEEP

    return rewrite(graph, rule, blocks=True)
