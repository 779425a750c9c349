"""Makes a cross entropy hold for any number of classes, so that its output layer can be resized or replaced."""

from collections.abc import Mapping

from converters.graph.builder import KEEP, Builder, bound_inputs, rewrite
from converters.graph.handing_down import graph_of
from converters.graph.nodes import Argument, Graph, Items, Node, Ref
from converters.graph.units import Shape


def for_any_classes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Code flattens its logits with the number of classes that it was built for. Here it takes theirs."""
    flattened = _logits_in(graph)

    def rule(b: Builder, node: Node) -> Argument:
        match node.op, node.args:
            case "view" | "reshape", [Ref() as logits, [rows, int(classes)]]:
                if Ref(str(node.target)) in flattened and shapes.get(logits.name, ())[-1:] == (classes,):
                    return b.emit(node.op, logits, Items((rows, b.size(logits, -1))))
        return KEEP

    return rewrite(graph, rule, blocks=True)


def _logits_in(graph: Graph) -> list[Argument]:
    """What it gives to a cross entropy, which may be a submodule."""
    found = [node.args[0] for node in graph.walk() if node.op == "cross_entropy_loss"]
    for node in (node for node in graph.walk() if node.op == "call"):
        called = graph_of(node.args[0])
        theirs = [step.args[0] for step in called.nodes if step.op == "cross_entropy_loss"]
        found += [x for name, x in bound_inputs(called, node.args[1:], node.kwargs).items() if Ref(name) in theirs]
    return found
