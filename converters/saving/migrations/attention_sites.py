"""Finds, in a finished graph, the weights that earlier releases moved into a `MultiHeadAttention`.

Only the code tells which layer, or which part of one, gives the queries. Names and order do not.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx

from converters.common.trees import follow
from converters.graph.dataflow import Dataflow, argument, is_random, only_rearranges
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, leaves, names
from converters.graph.variables import Member, Weight
from converters.model.interface import GraphModule
from converters.ops.registry import pure_form

_KEEP_THE_HEADS = ("mul", "div", "cat", "getitem", "identity")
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
        if node.op in ("scaled_dot_product_attention", "fusedops.attention") and (site := search.site(node)):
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

    def site(self, attention: Node) -> Site | None:
        projections = {}
        for name, parameter in (("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value")):
            start, choice = self._back(argument(attention, parameter))
            if (projection := self._projection(self._flow.producer(start), choice)) is None:
                return None
            projections[name] = projection
        if projection := self._projection_after(attention):
            projections["out_proj"] = projection
        layers = [follow(self._module, leaf.module) for leaf in leaves(attention) if isinstance(leaf, Callee)]
        draws = is_random(attention) or any(self._flow.producer(x, "fusedops.draw_dropout") for x in leaves(attention))
        streams = (getattr(holder, "rngs", None) for holder in ([self._module] if draws else layers))
        return Site(projections, next((stream for stream in streams if stream is not None), None))

    def _projection_after(self, node: Node, depth: int = 0) -> Projection | None:
        own = list(map(Ref, names(node.target)))
        for user in self._flow.users(node) if depth < 16 else ():
            passes_on = any(self._operand(user, name) in own for name in names(user.target))
            if found := self._projection(user, ()) or (passes_on and self._projection_after(user, depth + 1)):
                return found
        return None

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
