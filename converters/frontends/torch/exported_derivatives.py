"""Gives each tensor that `torch.autograd.grad` differentiates by a `variable` node, at the place where it starts."""

from converters.frontends.torch.exported_modules import Stack
from converters.frontends.torch.markers import REQUIRES_GRAD, RETURNS, TAKES, depth_of
from converters.graph.builder import fresh
from converters.graph.nodes import Argument, Node, Ref, leaves, substitute
from converters.graph.units import Shape, Tensor
from converters.model.runtime.derivatives import TRANSFORMS, VARIABLE
from converters.ops.tensors import QUERIES


def with_variables(nodes: list[Node], stacks: dict[Node, Stack], shapes: dict[str, Shape]) -> list[Node]:
    """Adds what it knows of the new nodes to `stacks` and `shapes`."""
    variables = {Ref(str(node.target)) for node in nodes if node.op == VARIABLE}
    inputs = [x for node in nodes if node.op in TRANSFORMS for x in node.args[1] if x not in variables]
    for x in dict.fromkeys(inputs):
        uses = [index for index, node in enumerate(nodes) if node.op in TRANSFORMS and x in node.args[1]]
        # What was computed from it before it required a gradient is a constant to the derivative.
        readers = [index for index in range(uses[0] + 1) if _computes_from(x, nodes[index : uses[-1] + 1])]
        start = max((index for index in readers if nodes[index].op == REQUIRES_GRAD), default=readers[0])

        variable = Node(VARIABLE, (x,), {}, name := fresh())
        shapes[name] = x.array.shape if isinstance(x, Tensor) else shapes[x.name]
        if (stack := stacks.get(nodes[start])) is not None:
            stacks[variable] = stack[:-1] if nodes[start].op == TAKES else stack
        span = [_reading(Ref(name), x, node, stacks) for node in nodes[start : uses[-1] + 1]]
        nodes = [*nodes[:start], variable, *span, *nodes[uses[-1] + 1 :]]
    return [node for node in nodes if node.op != REQUIRES_GRAD]


def _computes_from(x: Argument, nodes: list[Node]) -> bool:
    """Whether the first node does. A call around all the others does not, so that it gets the variable inside."""
    first = nodes[0]
    if first.op in (RETURNS, *QUERIES) or x not in leaves(first):
        return False
    return first.op != TAKES or any(node.op == RETURNS and depth_of(node) == depth_of(first) for node in nodes)


def _reading(new: Ref, old: Argument, node: Node, stacks: dict[Node, Stack]) -> Node:
    changed = substitute(node, lambda leaf: new if leaf == old else leaf)
    if node in stacks:
        stacks[changed] = stacks[node]
    return changed
