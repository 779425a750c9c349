"""Finds the attention that did not become a layer, and marks its first product. The executor then fuses it.

Nothing is rewritten, so the layers around it keep their paths, and a mark that turns out wrong costs only speed.
"""

from collections.abc import Collection, Iterator, Mapping

from converters.graph.dataflow import Dataflow, operator_of
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, names
from converters.graph.units import Tensor, Unit
from converters.model.runtime.scores import MARK, PRODUCTS, RESHAPES, SOFTMAXES
from converters.ops.registry import pure_form
from converters.passes.attention.candidate import CASTS, FUSED, Mismatch, data_users, dropout_rate, operand

_KEEP_THE_VALUES = (*CASTS, *RESHAPES)
_CHANGE_THE_SCORES = ("mul", "div", "true_divide", "tanh", "add", "sub", "masked_fill", "where")
_MOST_STEPS = 24


def _only_node(node: Node) -> Node:
    """`nn.Softmax` is a module of its own, and some models wrap their products in modules too."""
    graph = node.args[0].module.methods.get(node.args[0].method) if node.op == "call" else None
    return graph.nodes[0] if graph is not None and len(graph.nodes) == 1 else node


def is_softmax(node: Node) -> bool:
    return _only_node(node).op in SOFTMAXES


def _is_product(node: Node) -> bool:
    operands = node.args[1] if node.op == "einsum" and isinstance(node.args[1], tuple) else node.args
    return _only_node(node).op in (*PRODUCTS, "baddbmm") and not any(isinstance(x, Tensor) for x in operands)


def _is_stored_mask(flow: Dataflow, value: Argument) -> bool:
    while (node := flow.producer(value)) and (operator := operator_of(node)) and operator.view:
        value = node.args[0]
    return isinstance(value, Tensor) and value.array.shape[-1:] not in ((), (1,))


def _paths_back(flow: Dataflow, value: Argument, depth: int = 0) -> Iterator[list[Node]]:
    """Each way from a product to `value`, with that product first. A bias may be a product too."""
    if depth > _MOST_STEPS or (node := flow.producer(value)) is None:
        return
    if _is_product(node):
        yield [node]
    elif node.op == "mul" and any(_is_stored_mask(flow, x) for x in node.args):
        return  # its values cannot be known to be zeros and ones
    elif (op := pure_form(node.op)) in (*_KEEP_THE_VALUES, *_CHANGE_THE_SCORES):
        sources = {"where": node.args[1:], "add": node.args[:2], "mul": node.args[:2]}.get(op, node.args[:1])
        for source in sources:
            yield from ([*path, node] for path in _paths_back(flow, source, depth + 1))


def _reaches_product(flow: Dataflow, node: Node, is_strict: bool, depth: int = 0) -> bool:
    """Whether the weights go on to a product. If `is_strict`, only through steps that the kernel can take over."""
    for user in data_users(flow, node) if depth < 8 else ():
        is_data = bool(user.args) and operand(user) in map(Ref, names(node.target))
        if _only_node(user).op in PRODUCTS and (is_data or user.op == "einsum" or not is_strict):
            return True
        passes_on = is_data and (user.op in _KEEP_THE_VALUES or dropout_rate(user) is not None or user.op == "dropout")
        if (passes_on or not is_strict) and _reaches_product(flow, user, is_strict, depth + 1 + 2 * (not passes_on)):
            return True
    return False


def _follows_product(flow: Dataflow, value: Argument, depth: int = 0) -> bool:
    node = flow.producer(value)
    if node is None or depth > 8:
        return False
    sources = () if node.op == "call" else (x for x in node.args if isinstance(x, Ref))
    return _is_product(node) or any(_follows_product(flow, x, depth + 1) for x in sources)


def _lies_between_products(flow: Dataflow, softmax: Node) -> bool:
    """Loosely, whether it is part of attention."""
    return _follows_product(flow, operand(softmax)) and _reaches_product(flow, softmax, is_strict=False)


def first_product(flow: Dataflow, softmax: Node) -> Node:
    """Raises `Mismatch`, with the reason, if the kernel cannot take over all steps around this softmax."""
    if not _reaches_product(flow, softmax, is_strict=True):
        raise Mismatch("the weights are changed between the softmax and the product with the values")
    reason = "the scores go through an operator that the kernel does not have"
    for path in _paths_back(flow, operand(softmax)):
        # A write to the scores would not reach their other readers.
        if all(len(data_users(flow, node)) == 1 and node.target not in flow.returned for node in path):
            return path[0]
        reason = "other code reads the scores too"
    raise Mismatch(reason)


def mark_attention(graph: Graph, unit: Unit, calls: Mapping[Callee, int]) -> Graph:
    """Also notes on `unit` how far each call was fused. `calls` counts those of each method in the whole model."""
    flow, marked = Dataflow(graph), set[Node]()
    for node in graph.nodes:
        if not (is_softmax(node) or node.op == FUSED):
            continue
        reason = unit.attention.why_no_layer.get(node.target, "its softmax is a module of its own")
        try:
            if node.op != FUSED:
                product = first_product(flow, node)
                if product.op == "call" and calls[product.args[0]] > 1:
                    raise Mismatch("its first product is a module that has other uses")
                marked.add(product)
            unit.attention.calls.append(("kernel", reason))
        except Mismatch as mismatch:
            if _lies_between_products(flow, node):
                unit.attention.calls.append(("none", str(mismatch)))
    for callee in (node.args[0] for node in marked if node.op == "call"):
        wrapper = callee.module.methods[callee.method]
        callee.module.methods[callee.method] = _with_marks(wrapper, wrapper.nodes)
    return _with_marks(graph, [node for node in marked if node.op != "call"])


def _with_marks(graph: Graph, marked: Collection[Node]) -> Graph:
    nodes = (node.replace(kwargs={**node.kwargs, MARK: True}) if node in marked else node for node in graph.nodes)
    return graph.replace(nodes=tuple(nodes))
