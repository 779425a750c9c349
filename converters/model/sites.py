"""Where a weight lies, and which nodes of a graph multiply by a weight that no layer holds."""

import functools
from typing import Any, NamedTuple

from flax import nnx

from converters.common.ties import members_of
from converters.common.trees import Path, follow_or_none
from converters.graph.dataflow import argument
from converters.graph.nodes import Argument, Graph, Node, Ref
from converters.graph.variables import Member
from converters.layers import TiedLinear
from converters.layers.qwix_weights import is_boxed
from converters.model.interface import GraphModule


class Site(NamedTuple):
    """Where a weight lies: in a layer, or directly in a converted module."""

    owner: Any
    name: str
    transposed: bool = False
    """Its last two axes are the outputs and then the inputs, as in PyTorch."""
    is_table: bool = False
    """It is an embedding's table, whose rows count as its inputs. That also holds for an output layer tied to it."""

    @classmethod
    def of_layer(cls, layer: Any) -> "Site":
        if isinstance(layer, TiedLinear | nnx.Embed):
            return cls(layer, "weight" if isinstance(layer, TiedLinear) else "embedding", is_table=True)
        return cls(layer, "kernel")

    @property
    def weight(self) -> Any:
        """A Variable, or the box that Qwix has put in its place."""
        return getattr(self.owner, self.name)

    @property
    def is_stack(self) -> bool:
        """Whether it has a matrix for each expert."""
        return isinstance(self.owner, GraphModule) and self.weight.ndim == 3

    def ordered(self, axes: tuple) -> tuple:
        """Takes an item for each axis of the weight, and puts that of the outputs last."""
        return (*axes[:-2], axes[-1], axes[-2]) if self.transposed else tuple(axes)


class Product(NamedTuple):
    """A node that multiplies by a weight, or looks its rows up."""

    site: Site
    path: Path
    """Of the weight, from the module that runs the node."""
    kind: str
    operands: tuple[Argument, ...]
    """The input, and what else the kind needs to repeat the product with another weight."""


PRODUCTS = {
    "linear": ("forward", 2),
    "fusedops.affine": ("forward", 2),
    "embedding": ("lookup", 2),
    "bmm": ("batched", 3),
    "_grouped_mm": ("grouped", 3),
    "transformers.grouped_mm_fallback": ("grouped", 3),
}
"""For each operator, its kind and the number of its weight's axes."""


@functools.lru_cache(maxsize=1024)
def transposed_stacks(graph: Graph) -> dict[Argument, Member]:
    """The values that are only a stack of weights with its matrices transposed."""
    nodes = (node for node in graph.walk() if node.op == "transpose" and isinstance(node.args[0], Member))
    return {Ref(str(node.target)): node.args[0] for node in nodes if set(node.args[1:]) in ({-2, -1}, {1, 2})}


def product_of(module: nnx.Module, node: Node, graph: Graph) -> Product | None:
    """None unless the weight is trained, and no layer holds it. `graph` is the method that has the node."""
    if node.op not in PRODUCTS or len(node.args) < 2:
        return None
    kind, rank = PRODUCTS[node.op]
    x, member = node.args[1::-1] if kind == "lookup" else node.args[:2]
    transposed = node.op == "linear"
    if rank == 3 and member in transposed_stacks(graph):
        member, transposed = transposed_stacks(graph)[member], True
    if not isinstance(member, Member):
        return None

    weight: Any = follow_or_none(module, member.path)  # the user may have replaced its module
    # A graph may reach a tied weight of its own module through the other layer that has it.
    path = member.path[-1:] if members_of(module).get(member.path[-1]) is weight else member.path
    site = Site(follow_or_none(module, path[:-1]), path[-1], transposed, is_table=kind == "lookup")
    is_trained = isinstance(weight, nnx.Param) or is_boxed(weight)
    if not (isinstance(site.owner, GraphModule) and is_trained and weight.ndim == rank):
        return None
    extra = {"lookup": ["padding_idx"], "grouped": ["offs"]}.get(kind, [])
    return Product(site, path, kind, (x, *(argument(node, name) for name in extra)))
