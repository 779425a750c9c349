"""What kind of step a node is, and what kind of value a name holds."""

from collections.abc import Collection

from converters.graph.dataflow import operator_of
from converters.graph.nodes import Argument, Graph, Literal, Node, Ref, leaves
from converters.graph.units import Tensor
from converters.ops.python import MUTATORS, PYTHON
from converters.ops.registry import pure_form
from converters.ops.strides import STRIDE_QUERIES

COMPARISONS = frozenset("eq ne lt le gt ge not_equal less less_equal greater greater_equal".split())  # noqa: SIM905
PREDICATES = COMPARISONS | {"logical_not", "logical_and", "logical_or", "logical_xor"}
"""Their results are booleans, whatever they take."""

_ON_NUMBERS = frozenset("add sub mul neg div floordiv remainder floor ceil trunc int float min max __not__".split())  # noqa: SIM905
_GIVE_A_TENSOR = frozenset("matmul bmm linear clone cat stack softmax mean zeros ones full empty new_zeros".split())  # noqa: SIM905


def is_in_place(node: Node) -> bool:
    return pure_form(node.op) != node.op


def writes(node: Node) -> bool:
    """Whether it changes a tensor or a list."""
    return is_in_place(node) or node.op in MUTATORS or "out" in node.kwargs


def may_write(node: Node) -> bool:
    """Whether it does, or a node in its blocks or in the modules that it calls."""
    graphs = [node.args[0].module.methods.get(node.args[0].method)] if node.op == "call" else node.blocks
    return writes(node) or any(may_write(inner) for graph in graphs if graph for inner in graph.nodes)


def changes_shape(node: Node) -> bool:
    """As `squeeze_` does."""
    operator = operator_of(node)
    return operator is not None and operator.view and is_in_place(node)


def reads_memory(node: Node) -> bool:
    operator = operator_of(node)
    return node.op in STRIDE_QUERIES or (operator is not None and operator.reads_memory)


def is_static(argument: Argument, sizes: Collection[str]) -> bool:
    """Whether it holds only Python constants, and numbers that are among `sizes`."""
    return all(
        leaf.name in sizes if isinstance(leaf, Ref) else isinstance(leaf, int | float | str | None)
        for leaf in leaves(argument)
    )


def computes_size(node: Node, sizes: Collection[str]) -> bool:
    """Whether it gives a Python number that follows from shapes alone."""
    if not isinstance(node.target, str) or node.kwargs:
        return False
    if node.op in ("size", "dim", "numel"):
        return len(node.args) == 1 + (node.op == "size") and is_static(node.args[1:], sizes)
    has_lists = any(isinstance(arg, tuple) for arg in node.args)
    return (node.op in _ON_NUMBERS or node.op in COMPARISONS) and not has_lists and is_static(node.args, sizes)


def sizes_in(graph: Graph) -> set[str]:
    sizes: set[str] = set()
    for node in graph.walk():
        if computes_size(node, sizes):
            sizes.add(str(node.target))
    return sizes


def tensors_in(graph: Graph, declared: Collection[str]) -> set[str]:
    """Names that are known to hold no list. A script spells `add`, `add_`, `mul` and `slice` alike for both."""
    tensors = {name for name in graph.inputs if name in declared}
    nodes = [node for node in graph.walk() if isinstance(node.target, str) and node.args]
    for node in nodes:
        operator = operator_of(node)
        if node.op == "call" and node.args[0].module.layer is not None and len(node.args) == 2:
            operands = [node.args[1], Ref(str(node.target))]
        elif operator is None or node.op in PYTHON:
            operands = [Ref(str(node.target))] if node.target in declared else []
        elif any(word in node.op for word in ("split", "chunk", "unbind")):
            operands = [node.args[0]]
        elif operator.view or operator.elementwise:
            operands = [node.args[0], Ref(str(node.target))]
        else:
            operands = [Ref(str(node.target))] if node.op in _GIVE_A_TENSOR or node.target in declared else []
        tensors.update(operand.name for operand in operands if isinstance(operand, Ref))

    for node in (*nodes, *reversed(nodes)):
        if node.op in ("add", "add_", "mul", "slice"):
            values = [*node.args[: 1 if node.op == "slice" else 2], Ref(str(node.target))]
            if any(isinstance(x, Tensor | Literal) or (isinstance(x, Ref) and x.name in tensors) for x in values):
                tensors.update(value.name for value in values if isinstance(value, Ref))
    return tensors
