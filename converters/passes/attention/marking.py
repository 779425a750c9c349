"""Finds the attention that did not become a layer, and marks its first product. The executor then fuses it.

Nothing is rewritten, so the layers around it keep their paths, and a mark that turns out wrong costs only speed.
"""

from collections.abc import Collection, Mapping

from converters.graph.dataflow import Dataflow, only_rearranges
from converters.graph.nodes import Argument, Callee, Graph, Node
from converters.graph.units import Tensor, Unit
from converters.model.runtime.scores import MARK, PRODUCTS, SOFTMAXES
from converters.passes.attention.core import FUSED, Mismatch, cores_around, data_users, inner_node, is_product, operand


def mark_attention(graph: Graph, unit: Unit, calls: Mapping[Callee, int]) -> Graph:
    """Also notes on `unit` how far each call was fused. `calls` counts those of each method in the whole model."""
    flow, marked = Dataflow(graph), set[Node]()
    for node in (node for node in graph.nodes if node.op == FUSED or inner_node(node).op in SOFTMAXES):
        reason = unit.attention.why_no_layer.get(node.target, "its softmax is a module of its own")
        try:
            if node.op != FUSED:
                marked.add(_first_product(flow, node, calls))
            unit.attention.calls.append(("kernel", reason))
        except Mismatch as mismatch:
            if _follows_product(flow, operand(node)) and _reaches_product(flow, node):
                unit.attention.calls.append(("none", str(mismatch)))
    for callee in (node.args[0] for node in marked if node.op == "call"):
        wrapper = callee.module.methods[callee.method]
        callee.module.methods[callee.method] = _with_marks(wrapper, wrapper.nodes)
    return _with_marks(graph, [node for node in marked if node.op != "call"])


def _first_product(flow: Dataflow, softmax: Node, calls: Mapping[Callee, int]) -> Node:
    for first, middle, _ in cores_around(flow, softmax):
        steps = [first, *middle[: middle.index(softmax)]]
        if any(node.op == "mul" and any(_is_stored_mask(flow, x) for x in node.args) for node in steps):
            reason = "the scores go through an operator that the kernel does not have"
        elif any(len(data_users(flow, node)) != 1 or node.target in flow.returned for node in steps):
            reason = "other code reads the scores too"  # which a write to the scores would not reach
        elif first.op == "call" and calls[first.args[0]] > 1:
            reason = "its first product is a module that has other uses"
        else:
            return first
    raise Mismatch(reason)


def _is_stored_mask(flow: Dataflow, value: Argument) -> bool:
    """Its values cannot be known to be zeros and ones."""
    while (node := flow.producer(value)) and only_rearranges(node):
        value = node.args[0]
    return isinstance(value, Tensor) and value.array.shape[-1:] not in ((), (1,))


def _follows_product(flow: Dataflow, value: Argument, depth: int = 0) -> bool:
    if (node := flow.producer(value)) is None or depth > 8:
        return False
    return is_product(node) or (node.op != "call" and any(_follows_product(flow, x, depth + 1) for x in node.args))


def _reaches_product(flow: Dataflow, node: Node, depth: int = 0) -> bool:
    users = data_users(flow, node) if depth < 5 else ()
    return any(inner_node(user).op in PRODUCTS or _reaches_product(flow, user, depth + 1) for user in users)


def _with_marks(graph: Graph, marked: Collection[Node]) -> Graph:
    nodes = (node.replace(kwargs={**node.kwargs, MARK: True}) if node in marked else node for node in graph.nodes)
    return graph.replace(nodes=tuple(nodes))
