"""Brings the several spellings of a product to the ones that the other passes know."""

import re

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow, arguments, prune
from converters.graph.nodes import Argument, Graph, Node
from converters.graph.units import Tensor
from converters.passes.convolutions import join_convolutions

_BATCHED_PRODUCT = re.compile(r"(\w+|\.\.\.)(\w)(\w),\1(?:(\w)\3|\3(\w))->\1\2(\w)")


def _is_matrix(argument: Argument) -> bool:
    return isinstance(argument, Tensor) and argument.array.ndim == 2 and argument.array.dtype.kind not in "biu"


def tidy(graph: Graph) -> Graph:
    return prune(join_convolutions(_join_biases(_spell_products(graph))))


def _spell_products(graph: Graph) -> Graph:
    flow = Dataflow(graph)

    def product(b: Builder, x: Argument, matrix: Argument, bias: Argument = None) -> Argument:
        if _is_matrix(matrix):
            return b.emit("fusedops.affine", x, matrix, bias)
        if (transposed := flow.producer(matrix, "t", "numpy_T")) and _is_matrix(transposed.args[0]):
            return b.linear(x, transposed.args[0], bias)
        return KEEP

    def rule(b: Builder, node: Node) -> Argument:
        if node.op in ("matmul", "mm") and not node.kwargs:
            return product(b, *node.args)
        if node.op == "addmm" and (given := arguments(node))["alpha"] == given["beta"] == 1:
            return product(b, given["mat1"], given["mat2"], given["x"])
        if node.op == "einsum" and isinstance(node.args[0], str) and isinstance(node.args[1], tuple):
            found = _BATCHED_PRODUCT.fullmatch(node.args[0].replace(" ", ""))
            letters = found[1].strip(".") + found[2] + found[3] + found[6] if found else ""
            if found and (found[4] or found[5]) == found[6] and len(set(letters)) == len(letters):
                left, right = node.args[1]
                return b.matmul(left, b.transpose(right, -2, -1) if found[4] else right)
        return KEEP

    return rewrite(graph, rule, blocks=True)


def _join_biases(graph: Graph) -> Graph:
    """A stored vector that is added to a product with a stored matrix is its bias."""
    flow, joined = Dataflow(graph), dict[Node, Node | None]()
    for node in graph.nodes:
        if node.op not in ("linear", "fusedops.affine") or (user := flow.only_user(node)) is None:
            continue
        x, weight, bias = arguments(node).values()
        if bias is not None or not _is_matrix(weight) or user.op not in ("add", "add_"):
            continue
        *operands, alpha = arguments(user).values()
        outputs = weight.array.shape[0 if node.op == "linear" else 1]
        for bias in operands[user.op == "add_" :]:
            if alpha == 1 and isinstance(bias, Tensor) and bias.array.shape == (outputs,):
                joined |= {node: Node(node.op, (x, weight, bias), {}, user.target), user: None}
    return graph.replace(nodes=tuple(filter(None, (joined.get(node, node) for node in graph.nodes))))
