"""Recognises a module whose whole code spells out one operator, so that it can become that operator's layer."""

from converters.graph.builder import Builder
from converters.graph.dataflow import Dataflow, arguments, is_pure, number
from converters.graph.nodes import Argument, Graph, Node, Ref
from converters.graph.units import Tensor, Unit
from converters.ops.dtypes import CODES
from converters.ops.python import PYTHON
from converters.ops.tensors import QUERIES


def as_one_operator(graph: Graph, unit: Unit) -> Graph:
    if len(graph.inputs) != 1 or not isinstance(graph.output, Ref) or not all(map(is_pure, graph.nodes)):
        return graph
    for recognize in (_rms_norm, _linear_on_rows):
        b = Builder()
        if result := recognize(b, Dataflow(graph), Ref(graph.inputs[0]), unit):
            return graph.replace(nodes=tuple(b.nodes), output=result)
    return graph


def _before_casts(flow: Dataflow, value: Argument) -> Argument:
    """A norm computes in float32 or wider, and returns its input's dtype. Flax's layer does the same."""
    while node := flow.producer(value, "to", "type_as"):
        codes = [code for code in (*node.args[1:], node.kwargs.get("dtype")) if type(code) is int]
        if not all("float" in CODES.get(code, "") for code in codes):
            break
        value = node.args[0]
    return value


def _operands(flow: Dataflow, value: Argument, op: str) -> list[Argument]:
    node = flow.producer(_before_casts(flow, value), op)
    return [] if node is None or node.kwargs else [_before_casts(flow, operand) for operand in node.args]


def _rms_norm(b: Builder, flow: Dataflow, x: Ref, unit: Unit) -> Ref | None:
    """`weight * (x * rsqrt(mean(x ** 2) + eps))`, with the factors in any order."""
    match _operands(flow, flow.graph.output, "mul"):
        case [Tensor() as weight, normalized] | [normalized, Tensor() as weight] if weight.array.ndim == 1:
            factors = _operands(flow, normalized, "mul")
        case _:
            return None
    if len(factors) != 2 or x not in factors or weight.array.size == 1:
        return None
    (gain,) = [factor for factor in factors if factor != x] or [None]
    match _operands(flow, next(iter(_operands(flow, gain, "rsqrt")), None), "add"):
        case [variance, eps] if (mean := flow.producer(variance, "mean")) and number(eps) is not None:
            squares, dim, keepdim, *dtype = arguments(mean).values()
        case _:
            return None
    is_squared = _operands(flow, squares, "pow") == [x, 2] or _operands(flow, squares, "mul") == [x, x]
    if not (is_squared and dim in (-1, (-1,)) and keepdim and not any(dtype)):
        return None
    return b.rms_norm(x, weight.array.shape, weight, number(eps))


def _linear_on_rows(b: Builder, flow: Dataflow, x: Ref, unit: Unit) -> Ref | None:
    """A product on the input's rows, which are then given the input's leading axes again."""
    work = [node for node in flow.graph.nodes if node.op not in QUERIES and not _is_on_sizes(node, unit)]
    if [node.op.replace("reshape", "view") for node in work] != ["view", "fusedops.affine", "view"]:
        return None
    rows, product, result = work
    if [rows.args[0], product.args[0], result.args[0], flow.graph.output] != [x, *(Ref(str(n.target)) for n in work)]:
        return None
    inputs, outputs = product.args[1].array.shape
    if not (isinstance(shape := result.args[1], tuple) and shape[-1:] == (outputs,)):
        return None
    declared = unit.shapes.get(x.name, ())
    if declared[-1:] != (inputs,) or unit.shapes.get(str(result.target)) != (*declared[:-1], outputs):
        return None
    return b.emit("fusedops.affine", x, *product.args[1:])


def _is_on_sizes(node: Node, unit: Unit) -> bool:
    return node.op in PYTHON and node.target not in unit.shapes
