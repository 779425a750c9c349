"""Finds what looks like attention by following the data. Whether it is attention is for `proof` to say."""

import dataclasses
import math
from typing import NamedTuple

from flax import nnx

from converters.graph.dataflow import Dataflow, arguments, number
from converters.graph.nodes import Argument, Node, Ref, Training, names
from converters.graph.units import Tensor
from converters.model.runtime import bands
from converters.ops.dtypes import CODES
from converters.ops.registry import OPERATORS, pure_form
from converters.ops.tensors import QUERIES

FUSED = "scaled_dot_product_attention"
SCALINGS = ("mul", "div")
CASTS = (*bands.CASTS, "identity")
_PRODUCTS = ("matmul", "bmm")


class Mismatch(Exception):
    """This is not attention that the fused layer can stand for."""


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


class Projection(NamedTuple):
    node: Node
    x: Argument
    weight: Argument
    bias: Argument
    inputs_first: bool
    """Whether the weight is `[inputs, outputs]`."""

    @property
    def output_axis(self) -> int:
        return 1 if self.inputs_first else 0


class Branch(NamedTuple):
    """A projection, and the steps from it to an operand of the products."""

    projection: Projection
    steps: list[Node]
    end: Ref


class Mask(NamedTuple):
    node: Node
    mask: Argument
    form: str
    """As `fusedops.scores_mask` takes it."""


@dataclasses.dataclass
class Candidate:
    """Three projections, two products with a softmax between them, and the steps that connect them."""

    branches: list[Branch]
    """Query, key and value."""
    first_product: Node
    middle: list[Node]
    """From the scores to the weights. Empty for `scaled_dot_product_attention`, which is both products."""
    second_product: Node
    after: list[Node]
    """The views that follow, one of which may join the heads."""
    masks: list[Mask]
    dropout_rate: float = 0.0
    is_causal: bool = False

    @property
    def nodes(self) -> list[Node]:
        before = [node for branch in self.branches for node in (branch.projection.node, *branch.steps)]
        return list(dict.fromkeys([*before, self.first_product, *self.middle, self.second_product]))


def projection(node: Node | None) -> Projection | None:
    if node is None:
        return None
    if node.op in ("linear", "fusedops.affine"):
        x, weight, bias = arguments(node).values()
        return Projection(node, x, weight, bias, inputs_first=node.op == "fusedops.affine")
    if node.op == "call" and (layer := node.args[0].module.layer) and layer.cls is nnx.Linear:
        weight, *biases = layer.bindings
        bias = biases[0].tensor if biases else None
        return Projection(node, node.args[1], weight.tensor, bias, weight.inputs_first)
    return None


def is_view(node: Node) -> bool:
    """Whether it only rearranges its first argument, and lets gradients through."""
    if node.op in CASTS:
        codes = [arg for arg in (*node.args[1:], *node.kwargs.values()) if type(arg) in (int, str)]
        return all(str(CODES.get(code, code)).removeprefix("b").startswith(("float", "cpu")) for code in codes)
    is_detached = node.op in ("detach", "data")
    return node.op == "getitem" or (node.op in OPERATORS and OPERATORS[node.op].view and not is_detached)


def is_scaling(node: Node) -> bool:
    return pure_form(node.op) in SCALINGS and len(node.args) == 2 and node.kwargs.get("rounding_mode") is None


def dropout_rate(node: Node) -> float | None:
    if node.op == "call" and (layer := node.args[0].module.layer) and issubclass(layer.cls, nnx.Dropout):
        return dict(layer.arguments)["rate"]
    return number(node.args[1]) if node.op == "dropout" and isinstance(node.args[2], Training) else None


def operand(node: Node) -> Argument:
    """The argument of a step that the data comes through."""
    if node.op == "call":
        return node.args[1]
    return node.args[0][0] if node.op == "cat" and isinstance(node.args[0], tuple) else node.args[0]


def data_users(flow: Dataflow, node: Node) -> list[Node]:
    """Those that read the elements of its result, and not only its shape or dtype."""

    def reads_elements(user: Node) -> bool:
        is_model = user.op in ("type_as", "to", "view_as", "expand_as") and user.args[0] != Ref(str(node.target))
        return not (user.op in QUERIES or user.op == "dtype" or is_model)

    return list(filter(reads_elements, flow.users(node)))


def _branch(flow: Dataflow, end: Argument, may_scale: bool) -> Branch:
    steps, value = list[Node](), end
    while not (found := projection(node := flow.producer(value))):
        if node is None or not (is_view(node) or node.op == "cat" or (may_scale and is_scaling(node))):
            raise Mismatch
        steps.insert(0, node)
        value = operand(node)
    return Branch(found, steps, end)


def _to_scores(flow: Dataflow, value: Argument, depth: int = 0) -> tuple[list[Node], list[Mask]]:
    """The steps from the first product to `value`, with that product first."""
    if (node := flow.producer(value)) is None or depth > 12:
        raise Mismatch
    op = pure_form(node.op)
    if node.op in _PRODUCTS:
        return [node], []
    if node.op == "baddbmm":
        require(arguments(node)["beta"] == 1)
        return [node], [Mask(node, node.args[0], "add")]
    masks, source = [], node.args[0] if node.args else None
    if op == "masked_fill":
        require(number(arguments(node)["value"]) == -math.inf)
        masks = [Mask(node, node.args[1], "hide")]
    elif op == "add":
        source, mask, alpha = arguments(node).values()
        require(alpha == 1 and isinstance(mask, Ref | Tensor))
        if node.op == "add" and not _is_scores(flow, source, depth):
            source, mask = mask, source
        masks = [Mask(node, mask, "add")]
    else:
        require(is_view(node) or is_scaling(node))
    steps, earlier = _to_scores(flow, source, depth + 1)
    require(not (is_scaling(node) and any(mask.form == "add" for mask in earlier)))
    return [*steps, node], earlier + masks


def _is_scores(flow: Dataflow, value: Argument, depth: int) -> bool:
    try:
        _to_scores(flow, value, depth + 2)
    except Mismatch:
        return False
    return True


def _views_after(flow: Dataflow, node: Node) -> list[Node]:
    views = []
    while len(users := data_users(flow, node)) == 1 and is_view(users[0]) and isinstance(users[0].target, str):
        views.append(node := users[0])
    return views


def _to_product(flow: Dataflow, node: Node, depth: int = 0) -> list[Node] | None:
    """The steps from `node` to the product that takes it as its weights, with that product last."""
    for user in flow.users(node) if depth < 8 else ():
        if user.args and operand(user) in map(Ref, names(node.target)):
            if user.op in _PRODUCTS:
                return [user]
            if (is_view(user) or dropout_rate(user) is not None) and (rest := _to_product(flow, user, depth + 1)):
                return [user, *rest]
    return None


def find_candidate(flow: Dataflow, anchor: Node) -> Candidate:
    """Raises `Mismatch` unless `anchor`, a softmax or a fused product, lies between three projections."""
    if anchor.op == FUSED:
        given = arguments(anchor)
        rate, is_causal = number(given["dropout_p"]), given["is_causal"]
        require(rate is not None and isinstance(is_causal, bool) and (not rate or isinstance(given["train"], Training)))
        branches = [_branch(flow, given[name], name != "value") for name in ("query", "key", "value")]
        masks = [] if given["attn_mask"] is None else [Mask(anchor, given["attn_mask"], "keep")]
        return Candidate(branches, anchor, [], anchor, _views_after(flow, anchor), masks, rate or 0.0, is_causal)
    (first, *before), masks = _to_scores(flow, anchor.args[0])
    if (rest := _to_product(flow, anchor)) is None:
        raise Mismatch
    *behind, second = rest
    rates = [rate for node in behind if (rate := dropout_rate(node))]
    require(len(rates) <= 1)
    query, key = first.args[1:3] if first.op == "baddbmm" else first.args
    branches = [_branch(flow, query, True), _branch(flow, key, True), _branch(flow, second.args[1], False)]
    return Candidate(branches, first, [*before, anchor, *behind], second, _views_after(flow, second), masks, sum(rates))
