"""Finds, in a finished graph, the weights that earlier releases moved into a `MultiHeadAttention`.

Only the code tells which layer, or which part of one, gives the queries. Names and order do not.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx

from converters.common.trees import follow
from converters.graph.dataflow import Dataflow, argument, is_random, only_rearranges, operator_of
from converters.graph.nodes import Argument, Graph, Node, Ref, leaves, names
from converters.graph.variables import Member, Weight
from converters.model.interface import GraphModule
from converters.ops.registry import pure_form

_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_PRODUCTS = ("matmul", "bmm", "baddbmm")
_KEEP_THE_HEADS = ("mul", "div", "cat", "getitem", "identity")
_CHANGE_THE_SCORES = ("add", "masked_fill")
_END = 2**62


class Use(NamedTuple):
    """A Variable that a projection reads."""

    variable: nnx.Variable
    is_transposed: bool
    """Whether it has its outputs first, unlike a kernel."""
    choice: tuple[Any, ...]
    """The numbers in the steps that pick this projection's part of it. Parts are in the order of these."""


class Projection(NamedTuple):
    kernel: Use
    bias: Use | None


class Site(NamedTuple):
    projections: dict[str, Projection]
    """By their names in a `MultiHeadAttention`."""
    stream: nnx.RngStream | None
    """The one from which it draws its dropout."""


def sites_in(module: GraphModule, graph: Graph) -> Iterator[Site]:
    search = _Search(module, Dataflow(graph))
    for node in graph.nodes:
        operator = operator_of(node)
        if operator and {"query", "key", "value"} <= operator.signature.parameters.keys():
            site = search.site([argument(node, name) for name in ("query", "key", "value")], [node])
        elif node.op in _SOFTMAXES and (first := search.product_before(node.args[0])):
            steps = search.steps_to(node, _PRODUCTS)
            site = search.site([*first.args[-2:], steps[-1].args[1]], steps) if steps else None
        else:
            continue
        if site:
            yield site


def in_order(uses: Sequence[Use]) -> list[int] | None:
    """The positions in `uses` of a Variable's first part, its second, and so on. None if a run decides that."""
    choices = [use.choice for use in uses]
    for index, first in enumerate(choices):
        for second in choices[:index]:
            difference = next((pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]), None)
            if difference is None or not all(isinstance(value, int) for value in difference):
                return None
    return sorted(range(len(uses)), key=choices.__getitem__)


class _Search:
    def __init__(self, module: GraphModule, flow: Dataflow) -> None:
        self._module, self._flow = module, flow

    def site(self, operands: Sequence[Argument], middle: Sequence[Node]) -> Site | None:
        """`middle` has the nodes after the softmax, and ends with the product with the values."""
        projections = {}
        for name, operand in zip(("q_proj", "k_proj", "v_proj"), operands, strict=True):
            start, choice = self._back(operand)
            if (projection := self._projection(self._flow.producer(start), choice)) is None:
                return None
            projections[name] = projection
        if steps := self.steps_to(middle[-1], ()):
            projections["out_proj"] = self._projection(steps[-1], ())  # type: ignore[assignment]
        holders = [self._module if is_random(node) else self._callee(node) for node in middle]
        streams = (getattr(holder, "rngs", None) for holder in holders)
        return Site(projections, next((stream for stream in streams if stream is not None), None))

    def product_before(self, scores: Argument, depth: int = 0) -> Node | None:
        node = self._flow.producer(self._back(scores)[0])
        if node is None or node.op in _PRODUCTS:
            return node
        sources = node.args[:2] if pure_form(node.op) in _CHANGE_THE_SCORES and depth < 8 else ()
        return next(filter(None, (self.product_before(source, depth + 1) for source in sources)), None)

    def steps_to(self, node: Node, products: Sequence[str], depth: int = 0) -> list[Node]:
        """From `node` to one of these products or, without any, to a projection. Empty if there is no such way."""
        own = list(map(Ref, names(node.target)))
        for user in self._flow.users(node) if depth < 16 else ():
            if user.op in products or (not products and self._projection(user, ())):
                return [user]
            passes_on = any(self._operand(user, value.name) in own for value in map(Ref, names(user.target)))
            if passes_on and (rest := self.steps_to(user, products, depth + 1)):
                return [user, *rest]
        return []

    def _callee(self, node: Node) -> Any:
        return follow(self._module, node.args[0].module) if node.op == "call" else None

    def _operand(self, node: Node, result: str) -> Argument:
        """The argument whose elements the node hands on as this result. None if it computes something new."""
        if node.op == "call":  # an adapter takes the product last, and dropout or an identity has no weights
            weights = nnx.to_flat_state(nnx.state(self._callee(node), nnx.Param)).leaves
            is_adapter = weights and all(isinstance(weight, nnx.LoRAParam) for weight in weights)
            return node.args[-1] if is_adapter else None if weights or len(node.args) < 2 else node.args[1]
        if node.op == "identity" and isinstance(node.args[0], tuple):
            return dict(zip(names(node.target), leaves(node.args[0]), strict=False)).get(result)
        if only_rearranges(node) or is_random(node) or pure_form(node.op) in _KEEP_THE_HEADS:
            return next((leaf for leaf in leaves(node.args) if isinstance(leaf, Ref | Member | Weight)), None)
        return None

    def _back(self, value: Argument) -> tuple[Argument, tuple[Any, ...]]:
        """What `value` is a view of, and the `choice` on the way from there."""
        choice: tuple[Any, ...] = ()
        while (node := self._flow.producer(value)) and (source := self._operand(node, value.name)) is not None:
            numbers = [_rank_of(leaf) for leaf in leaves(node.args[1:])] if only_rearranges(node) else []
            numbers += [_rank_of(node.args[1])] if node.op == "getitem" else []
            choice, value = (names(node.target).index(value.name), *numbers, *choice), source
        return value, choice

    def _projection(self, node: Node | None, choice: tuple[Any, ...]) -> Projection | None:
        if node is not None and isinstance(layer := self._callee(node), nnx.Linear):
            bias = None if layer.bias is None else Use(layer.bias, False, choice)
            return Projection(Use(layer.kernel, False, choice), bias)
        if node is None or node.op not in ("linear", "fusedops.affine"):
            return None
        kernel = self._use(argument(node, "weight"), node.op == "linear", choice)
        return Projection(kernel, self._use(argument(node, "bias"), False, choice)) if kernel else None

    def _use(self, value: Argument, is_transposed: bool, later: tuple[Any, ...]) -> Use | None:
        stored, choice = self._back(value)
        match stored:
            case Member(path):
                return Use(follow(self._module, path), is_transposed, choice + later)
            case Weight([path], layout):
                return Use(follow(self._module, path), is_transposed != (layout.axes == (1, 0)), choice + later)
        return None


def _rank_of(value: Argument) -> Any:
    """Makes indices sort by where they point: one that counts from the end lies after the others."""
    return value % _END if isinstance(value, int) else 0 if value is None else str(value)
