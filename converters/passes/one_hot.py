"""`one_hot` gives integers, which have no NaN for a label that is no class. The floats made from them get it."""

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import arguments
from converters.graph.nodes import Argument, Graph, Node, names, reads
from converters.ops.registry import OPERATORS

_KEEP_INTEGERS = ("sum", "cumsum")
_MAKE_FLOATS = ("to", "_to_copy", "type_as", "add", "sub", "rsub", "mul", "div", "cat", "stack")


def check_one_hot(graph: Graph) -> Graph:
    if not any(node.op == "one_hot" for node in graph.walk()):
        return graph
    # For each value that holds a result of `one_hot`: the labels, and the number of classes.
    origins: dict[str, tuple[Argument, Argument]] = {}

    def rule(b: Builder, node: Node) -> Argument:
        if node.op == "one_hot":
            given = arguments(node)
            labels = b.clone(given["x"])  # the model may write to its own later
            origins.update(dict.fromkeys(names(node.target), (labels, given["num_classes"])))
            return b.add_node(node)
        origin = next((origins[name] for name in reads(node) if name in origins), None)
        if origin and node.op in _MAKE_FLOATS and isinstance(node.target, str):
            return b.emit("fusedops.check_classes", b.add_node(node), *origin)
        if origin and (node.op in _KEEP_INTEGERS or (node.op in OPERATORS and OPERATORS[node.op].view)):
            origins.update(dict.fromkeys(names(node.target), origin))
        return KEEP

    return rewrite(graph, rule, blocks=True)
