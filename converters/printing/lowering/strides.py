"""The operators that see where a tensor lies in memory can be written for one that lies row by row."""

from flax import nnx

from converters.graph.dataflow import argument, operator_of
from converters.graph.nodes import Argument, Graph, Node, Ref, leaves, names
from converters.ops.strides import STRIDE_QUERIES
from converters.printing.parts import Part, Tree
from converters.printing.syntax import Unwritable

_IN_ORDER = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "unsqueeze", "squeeze", "detach")


def check_strides(tree: Tree, part: Part, graph: Graph) -> None:
    makers = {Ref(name): node for node in graph.walk() for name in names(node.target)}

    def is_row_major(x: Argument, may_have_offset: bool) -> bool:
        if (made := makers.get(x) if isinstance(x, Ref) else None) is None:
            return not isinstance(x, Ref) or (part is tree.top and x.name in graph.inputs)
        if made.op == "call":
            return isinstance(tree.at(part, made.args[0].module), nnx.Linear | nnx.Embed | nnx.LayerNorm)
        if (operator := operator_of(made)) is None or (made.op == "contiguous" and may_have_offset):
            return made.op == "contiguous"
        if operator.view:
            return made.op in (*_IN_ORDER, "contiguous") and is_row_major(made.args[0], may_have_offset)
        keeps_layout = (
            operator.elementwise or operator.passes_through or "channels_last" in operator.signature.parameters
        )
        return not keeps_layout or all(is_row_major(operand, True) for operand in leaves(made))

    for node in filter(_sees_memory, graph.walk()):
        has_offset = node.op.startswith("as_strided") and argument(node, "storage_offset") is not None
        is_known = node.op not in STRIDE_QUERIES or node.op.endswith("stride")
        if not (is_known and is_row_major(node.args[0], may_have_offset=not has_offset)):
            raise Unwritable(
                f"its `{node.op}` depends on where a tensor lies in memory. In the source, pass it the result of "
                "`.contiguous()` and no offset"
            )


def _sees_memory(node: Node) -> bool:
    operator = operator_of(node)
    return node.op in STRIDE_QUERIES or bool(operator and operator.reads_memory and not node.op.startswith("resize"))
