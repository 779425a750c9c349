"""Removes the steps that do nothing, and those that compute a size once more."""

import dataclasses

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow, argument, number, operator_of, prune
from converters.graph.nodes import Argument, Graph, Literal, Node, Ref
from converters.ops.dtypes import CODES
from converters.ops.given_masks import PADDING
from converters.ops.python import PYTHON
from converters.passes.normal.kinds import PREDICATES, computes_size, is_static

_TO_THE_END = 2**63 - 1
_ALIASES = ("alias", "lift_fresh", "cpu", "cuda", "identity")
_KEEP_THE_DTYPE = ("index", "clone")
_GIVE_FLOATS = ("sin", "cos", "exp", "sqrt", "rsqrt", "tanh", "sigmoid", "softmax", "gelu", "silu")
_SOME_FLOAT = "float"


def without_idle_steps(graph: Graph, is_pure: bool) -> Graph:
    """`is_pure` says that the model writes to nothing and reads no strides, so that it cannot tell a copy."""
    return _simplified(graph, _Known(is_pure))


@dataclasses.dataclass
class _Known:
    """About the values that have been computed so far."""

    is_pure: bool
    sizes: set[str] = dataclasses.field(default_factory=set)
    results: dict[str, Ref] = dataclasses.field(default_factory=dict)
    """By the text of the node that computed each."""
    dtypes: dict[Argument, str] = dataclasses.field(default_factory=dict)
    fresh: set[Argument] = dataclasses.field(default_factory=set)
    """Those computed under the present gradient mode. Under `no_grad`, a copy of any other loses its gradient."""

    def for_block(self) -> "_Known":
        """A copy, since what a block computes is not there after it."""
        return _Known(self.is_pure, set(self.sizes), dict(self.results), dict(self.dtypes))

    def dtype_of(self, value: Argument) -> str | None:
        return self.dtypes.get(value) if isinstance(value, Ref) else None


def _simplified(graph: Graph, known: _Known) -> Graph:
    flow = Dataflow(graph)
    shapes: dict[Argument, Argument] = {}
    """For each list of sizes that cannot have been changed, its tensor."""

    def rule(b: Builder, original: Node) -> Argument:
        node = original
        if node.op == "set_grad_enabled":
            known.fresh.clear()
        if node.blocks:
            outer = _Known(known.is_pure) if node.op == "custom_gradient" else known  # which sees no outer names
            if any(inner.op == "set_grad_enabled" for block in node.blocks for inner in block.walk()):
                known.fresh.clear()
            args = (_simplified(arg, outer.for_block()) if isinstance(arg, Graph) else arg for arg in node.args)
            return b.emit(node.op, *args, into=node.target, **node.kwargs)
        if not isinstance(node.target, str):
            return KEEP
        result = Ref(node.target)
        if node.op == "size" and len(node.args) == 1:
            if known.is_pure or all(user.op == "getitem" for user in flow.users(flow.producer(result) or node)):
                shapes[result] = node.args[0]
        elif node.op == "getitem" and node.args[0] in shapes and is_static(node.args[1], known.sizes):
            node = Node("size", (shapes[node.args[0]], node.args[1]), {}, node.target)
        if _gives_its_argument(node, known) or (known.is_pure and _only_copies(node, known)):
            return node.args[0]
        if node.op in ("neg", "add", "sub", "mul") and not node.kwargs and all(type(x) is int for x in node.args):
            return PYTHON[node.op](*node.args)

        if is_size := computes_size(node, known.sizes):
            known.sizes.add(result.name)
        if is_size or (known.is_pure and node.op == "arange" and is_static(node.args, known.sizes)):
            earlier = known.results.setdefault(repr((node.op, node.args, node.kwargs)), result)
            if earlier != result:
                return earlier
        _note(node, known)
        return KEEP if node is original else b.add_node(node)

    return prune(rewrite(graph, rule))


def _gives_its_argument(node: Node, known: _Known) -> bool:
    """The tensor itself, or a view of all of it."""
    if node.op in _ALIASES:
        return isinstance(node.args[0], Ref)
    if node.op == "slice" and len(node.args) >= 4:
        # On a list, the same operator has no axis, and its last argument is the step.
        start, end, *step = node.args[2:]
        is_whole = start in (0, None) and (end == _TO_THE_END or (end is None and bool(step)))
        return is_whole and step in ([], [1]) and not node.kwargs
    if node.op in ("dropout", "feature_dropout"):
        return argument(node, "train") is False or number(argument(node, "p")) == 0
    if node.op == "to" and is_static((*node.args[1:], *node.kwargs.values()), ()):
        is_copy = any(flag is True for flag in (*node.args, *node.kwargs.values()))
        return not is_copy and _dtype_asked(node) in (None, known.dtype_of(node.args[0]))
    return False


def _only_copies(node: Node, known: _Known) -> bool:
    if node.op == "contiguous" or (node.op == "lift_fresh_copy" and isinstance(node.args[0], Literal)):
        return True
    if not (node.args and isinstance(node.args[0], Ref) and node.args[0] in known.fresh) or node.kwargs:
        return False
    dtype, operands = known.dtype_of(node.args[0]), node.args[1:]
    if node.op == "clone":
        return True
    # Adding an integer makes integers of booleans, and adding a float makes floats of integers.
    is_float = _SOME_FLOAT in (dtype or "")
    is_kept = is_float or (dtype == "int64" and all(type(operand) is int for operand in operands))
    if node.op in ("add", "sub"):
        return is_kept and operands == (0,)
    return is_kept and operands == (1,) and (node.op == "mul" or (node.op == "div" and is_float))


def _dtype_asked(node: Node) -> str | None:
    codes = [code for code in node.args[1:] if type(code) is int and node.op == "to"]
    code = codes[0] if codes else node.kwargs.get("dtype")
    return None if code is None else CODES.get(code, str(code))


def _note(node: Node, known: _Known) -> None:
    result, operator = Ref(str(node.target)), operator_of(node)
    if operator is None:
        return
    if not (operator.view or operator.passes_through or node.op in PYTHON) or node.op in _GIVE_FLOATS:
        known.fresh.add(result)

    dtype = None
    if node.op in ("to", "arange", "new_ones", "new_zeros"):
        if is_static(node.kwargs.get("dtype"), ()) and (node.op != "to" or is_static(node.args[1:], ())):
            counts = node.op == "arange" and not node.kwargs and all(_is_whole(arg, known) for arg in node.args)
            dtype = "int64" if counts else _dtype_asked(node)
    elif node.op == "size" and len(node.args) == 2:
        dtype = "int"
    elif node.op in (*PREDICATES, PADDING) and "out" not in node.kwargs:
        dtype = "bool"
    elif node.op in _GIVE_FLOATS:
        dtype = _SOME_FLOAT
    elif node.op in ("__and__", "__or__") and {known.dtype_of(arg) for arg in node.args} == {"bool"}:
        dtype = "bool"
    elif operator.view or node.op in _KEEP_THE_DTYPE:
        dtype = known.dtype_of(node.args[0])
    if dtype is not None:
        known.dtypes[result] = dtype


def _is_whole(value: Argument, known: _Known) -> bool:
    """A constant integer, or the length of an axis."""
    return type(value) is int or known.dtype_of(value) == "int"
