"""Removes the views around a node of attention whose work it does itself."""

from collections.abc import Mapping

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow, argument, prune, with_argument
from converters.graph.nodes import Argument, Graph, Node, Ref
from converters.graph.units import Shape
from converters.passes.attention.core import FUSED


def without_repeated_heads(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Keys and values that serve a group of queries each are passed once, with `enable_gqa`."""
    flow = Dataflow(graph)

    def shape_of(value: Argument) -> Shape:
        shape = shapes.get(value.name, ()) if isinstance(value, Ref) else ()
        return () if None in shape else shape

    def before_repetition(repeated: Argument, attention: Node) -> Argument | None:
        joining = flow.producer(repeated, "reshape", "view", "_unsafe_view")
        expansion = joining and flow.producer(joining.args[0], "expand")
        insertion = expansion and flow.producer(expansion.args[0], "unsqueeze")
        if not (joining and insertion) or insertion.args[1:] != (2,) or flow.writes_between(insertion, attention):
            return None
        match shape_of(insertion.args[0]), shape_of(argument(attention, "query")):
            case (batch, int(groups), *plane), (_, int(heads), _, _) if len(plane) == 2 and groups:
                is_grouped = shape_of(joining.args[0]) == (batch, groups, heads // groups, *plane)
                return insertion.args[0] if is_grouped and shape_of(repeated) == (batch, heads, *plane) else None
        return None

    changed: dict[Node, Node] = {}
    for node in (node for node in graph.nodes if node.op in (FUSED, "fusedops.attention")):
        key, value = (before_repetition(argument(node, name), node) for name in ("key", "value"))
        if key and value and node.kwargs.get("transposes_key", True):
            grouped = with_argument(with_argument(node, "key", key), "value", value)
            changed[node] = with_argument(grouped, "enable_gqa", True)

    def rule(b: Builder, node: Node) -> Argument:
        """The capture reshapes the result to the shape that it has."""
        is_after = node.op == "reshape" and flow.producer(node.args[0], FUSED)
        return node.args[0] if is_after and shape_of(node.args[0]) == shape_of(Ref(str(node.target))) != () else KEEP

    return prune(rewrite(graph.replace(nodes=tuple(changed.get(node, node) for node in graph.nodes)), rule))
