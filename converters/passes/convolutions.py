"""Puts back together a convolution that Paddle writes as several operators."""

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow, arguments
from converters.graph.nodes import Argument, Graph, Node
from converters.graph.units import Tensor

_PER_AXIS = ("stride", "padding", "dilation", "output_padding")


def join_convolutions(graph: Graph) -> Graph:
    if not any(node.op == "convolution" for node in graph.nodes):
        return graph
    return _join_biases(_drop_unit_axes(graph))


def _drop_unit_axes(graph: Graph) -> Graph:
    """A convolution over one axis is written as one over two, on an input and a weight with an axis of size 1."""
    flow = Dataflow(graph)

    def added_axis(value: Argument) -> int | None:
        moved = flow.producer(value, "movedim")
        is_moved = moved is not None and moved.args[1:] == (-1, 1)
        added = flow.producer(moved.args[0] if moved and is_moved else value, "unsqueeze")
        return added.args[1] + is_moved if added and added.args[1] in (2 - is_moved, 3 - is_moved) else None

    def rule(b: Builder, node: Node) -> Argument:
        if node.op != "convolution" or (axis := added_axis(node.args[0])) is None:
            return KEEP
        given, added = arguments(node), flow.producer(node.args[1], "unsqueeze")
        if added is None or added.args[1] != axis or not isinstance(weight := added.args[0], Tensor):
            return KEEP
        if weight.array.ndim != 3 or given["padding"][axis - 2] != 0 or given["output_padding"][axis - 2] != 0:
            return KEEP
        stride, padding, dilation, extra = (given[name][3 - axis] for name in _PER_AXIS)
        x, bias, transposed, groups = b.squeeze(given["x"], axis), given["bias"], given["transposed"], given["groups"]
        return b.unsqueeze(b.convolution(x, weight, bias, stride, padding, dilation, transposed, extra, groups), axis)

    return rewrite(graph, rule)


def _join_biases(graph: Graph) -> Graph:
    """A stored vector that is added along the channels of a convolution's result is its bias."""
    flow, joined = Dataflow(graph), dict[Node, Node | None]()

    def vector(operand: Argument, wanted: list[int]) -> Tensor | None:
        reshaped = flow.producer(operand, "reshape")
        tensor = reshaped.args[0] if reshaped else operand
        if not isinstance(tensor, Tensor) or tensor.array.shape != (max(wanted),):
            return None
        shape = reshaped.args[1] if reshaped else tensor.array.shape
        sizes = [max(wanted) if size == -1 else size for size in shape] if isinstance(shape, tuple) else [None]
        return tensor if [1] * (len(wanted) - len(sizes)) + sizes == wanted else None

    for node in graph.nodes:
        if node.op != "convolution" or not isinstance(weight := node.args[1], Tensor) or node.args[2] is not None:
            continue
        given, last = arguments(node), node
        channels = weight.array.shape[1] * given["groups"] if given["transposed"] else weight.array.shape[0]
        wanted = [1, channels, *[1] * (weight.array.ndim - 2)]
        if (user := flow.only_user(last)) and user.op == "unsqueeze" and user.args[1] in (2, 3):
            last, wanted = user, [*wanted, 1]
        if (user := flow.only_user(last)) and user.op == "movedim" and user.args[1:] == (1, -1):
            last, wanted = user, [1, *wanted[2:], channels]
        if (user := flow.only_user(last)) is None or user.op != "add" or len(user.args) != 2 or user.kwargs:
            continue
        if bias := vector(user.args[0], wanted) or vector(user.args[1], wanted):
            joined[node] = node.replace(args=(*node.args[:2], bias, *node.args[3:]))
            joined |= {last: (joined.get(last) or last).replace(target=user.target), user: None}
    return graph.replace(nodes=tuple(filter(None, (joined.get(node, node) for node in graph.nodes))))
