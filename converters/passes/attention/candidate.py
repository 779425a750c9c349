"""Finds what looks like attention by following the data. Whether it is attention is for `proof` to say."""

import contextlib
import dataclasses
import itertools
import math
from typing import NamedTuple

from flax import nnx

from converters.graph.dataflow import Dataflow, arguments, number
from converters.graph.nodes import Argument, Node, Ref, Training
from converters.graph.units import Tensor
from converters.ops.registry import pure_form
from converters.passes.attention.core import (
    FUSED,
    Core,
    Mismatch,
    cores_around,
    data_users,
    is_dropout,
    is_view,
    operand,
    require,
)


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


def is_scaling(node: Node) -> bool:
    return pure_form(node.op) in ("mul", "div") and len(node.args) == 2 and node.kwargs.get("rounding_mode") is None


def dropout_rate(node: Node) -> float | None:
    if node.op == "call" and is_dropout(node):
        return dict(node.args[0].module.layer.arguments)["rate"]
    return number(node.args[1]) if node.op == "dropout" and isinstance(node.args[2], Training) else None


def _branch(flow: Dataflow, end: Argument, may_scale: bool) -> Branch:
    steps, value = list[Node](), end
    while not (found := projection(node := flow.producer(value))):
        if node is None or not (is_view(node) or node.op == "cat" or (may_scale and is_scaling(node))):
            raise Mismatch
        steps.insert(0, node)
        value = operand(node)
    return Branch(found, steps, end)


def _masks(first: Node, steps: list[Node]) -> list[Mask]:
    """Those among the steps from the first product to the softmax. The other steps must be views or scalings."""
    masks = []
    if first.op == "baddbmm":
        require(arguments(first)["beta"] == 1)
        masks.append(Mask(first, first.args[0], "add"))
    for before, node in itertools.pairwise([first, *steps]):
        scores, op = Ref(str(before.target)), pure_form(node.op)
        if op == "masked_fill":
            require(number(arguments(node)["value"]) == -math.inf)
            masks.append(Mask(node, node.args[1], "hide"))
        elif op == "add":
            x, other, alpha = arguments(node).values()
            mask = other if x == scores else x
            require(alpha == 1 and isinstance(mask, Ref | Tensor))
            masks.append(Mask(node, mask, "add"))
        else:
            scales_only_scores = is_scaling(node) and node.args[0] == scores and all(m.form != "add" for m in masks)
            require(is_view(node) or scales_only_scores)
    return masks


def _views_after(flow: Dataflow, node: Node) -> list[Node]:
    views = []
    while len(users := data_users(flow, node)) == 1 and is_view(users[0]) and isinstance(users[0].target, str):
        views.append(node := users[0])
    return views


def find_candidate(flow: Dataflow, anchor: Node) -> Candidate:
    """Raises `Mismatch` unless `anchor`, a softmax or a fused product, lies between three projections."""
    if anchor.op == FUSED:
        given = arguments(anchor)
        rate, is_causal = number(given["dropout_p"]), given["is_causal"]
        require(rate is not None and isinstance(is_causal, bool) and (not rate or isinstance(given["train"], Training)))
        branches = [_branch(flow, given[name], name != "value") for name in ("query", "key", "value")]
        masks = [] if given["attn_mask"] is None else [Mask(anchor, given["attn_mask"], "keep")]
        return Candidate(branches, anchor, [], anchor, _views_after(flow, anchor), masks, rate or 0.0, is_causal)
    for core in cores_around(flow, anchor):
        with contextlib.suppress(Mismatch):
            return _around(flow, core, anchor)
    raise Mismatch


def _around(flow: Dataflow, core: Core, softmax: Node) -> Candidate:
    first, middle, second = core
    require({first.op, second.op} <= {"matmul", "bmm", "baddbmm"})
    masks = _masks(first, middle[: middle.index(softmax)])
    rates = [rate for node in filter(is_dropout, middle) if (rate := dropout_rate(node)) != 0]
    require(len(rates) <= 1 and None not in rates)
    query, key = first.args[-2:]
    branches = [_branch(flow, query, True), _branch(flow, key, True), _branch(flow, second.args[1], False)]
    return Candidate(branches, first, middle, second, _views_after(flow, second), masks, sum(filter(None, rates)))
