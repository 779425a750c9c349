"""Adapters for weights that no layer holds, such as stacked experts.

There is no layer to wrap, so the adapter is a layer of its own, beside the weight and with `_lora` added to its name.
Each graph that multiplies by the weight calls that layer afterwards.
"""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jaxtyping import Array, Float, Int

from converters.adapters.layers import Factors
from converters.graph.nodes import Callee, Graph, Node, Ref
from converters.graph.variables import Member
from converters.model.interface import GraphModule, set_graphs, stored_graphs
from converters.model.sites import Site, product_of
from converters.ops.embedding import embedding
from converters.ops.grouped import grouped_mm
from converters.ops.products import affine, matmul

_SUFFIX = "_lora"
_UNADAPTED = "%unadapted"
"""Added to the name of a product. Unlike a fresh name, this leaves equal blocks with equal graphs."""


class LooseAdapter(Factors):
    """It has a method for each kind of `Product`, which takes the operands and the result. DoRA also needs `weight`."""

    def __init__(self, lora_a: Any, lora_b: Any, lora_alpha: float, transposed: bool) -> None:
        self.lora_a, self.lora_b, self.lora_alpha, self.use_adapters = lora_a, lora_b, lora_alpha, True
        self.transposed = transposed

    def __call__(self, x: Float[Array, "*batch inputs"], y: Array, weight: Array | None = None) -> Array:
        return self._with_matrix(affine, x, y, weight)

    def lookup(self, ids: Int[Array, "*batch"], padding_idx: int, y: Array, weight: Array | None = None) -> Array:
        return self._with_matrix(lambda ids, table: embedding(table, ids, padding_idx), ids, y, weight)

    def grouped(self, x: Float[Array, "rows inputs"], ends: Int[Array, " experts"], y: Array) -> Array:
        return self._with_stack(lambda x, matrices: grouped_mm(x, matrices, ends), x, y)

    def batched(self, x: Float[Array, "experts rows inputs"], y: Array) -> Array:
        return self._with_stack(matmul, x, y)

    def _with_matrix(self, multiply: Callable[..., Array], x: Array, y: Array, weight: Array | None) -> Array:
        if not self.use_adapters:
            return y
        x = self._dropped(x)
        narrow = multiply(x, self.lora_a[...])
        if weight is None:
            return self._updated(y, narrow)
        gain = self.adapter_of(Site(None, "", self.transposed)).gain(weight)
        return self._decomposed(y, narrow, multiply(x, weight.T if self.transposed else weight), gain)

    def _with_stack(self, multiply: Callable[..., Array], x: Array, y: Array) -> Array:
        if not self.use_adapters:
            return y
        narrow = multiply(self._dropped(x), self.lora_a[...])
        return (y + multiply(narrow, self._scaled_b())).astype(y.dtype)


def put_beside(site: Site, adapter: LooseAdapter) -> None:
    """It takes effect with `connect_adapters`."""
    nnx.Pytree.__setattr__(site.owner, site.name + _SUFFIX, adapter)  # a `Model` would warn that no graph calls it


def loose_adapters_of(module: Any) -> dict[str, LooseAdapter]:
    """By the names of their weights."""
    members = vars(module).items() if isinstance(module, GraphModule) else ()
    return {name.removesuffix(_SUFFIX): member for name, member in members if isinstance(member, LooseAdapter)}


def connect_adapters(model: nnx.Module) -> None:
    """Makes the graphs in `model` call each of its loose adapters, unless they do so already."""

    def connected(module: GraphModule, node: Node, graph: Graph) -> list[Node]:
        product = product_of(module, node, graph)
        adapter = product and loose_adapters_of(product.site.owner).get(product.site.name)
        if not (product and adapter) or str(node.target).endswith(_UNADAPTED):
            return [node]
        result = f"{node.target}{_UNADAPTED}"
        callee = Callee((*product.path[:-1], product.site.name + _SUFFIX), product.kind)
        keywords = {"weight": Member(product.path)} if hasattr(adapter, "lora_magnitude") else {}
        call = Node("call", (callee, *product.operands, Ref(result)), keywords, node.target)
        return [node.replace(target=result), call]

    _edit_graphs(model, connected)


def remove_loose_adapters(model: nnx.Module) -> None:
    """Leaves the graphs as they were before `connect_adapters`."""

    def disconnected(module: GraphModule, node: Node, graph: Graph) -> list[Node]:
        if str(node.target).endswith(_UNADAPTED):
            return [node.replace(target=str(node.target).removesuffix(_UNADAPTED))]
        return [] if node.args[-1:] == (Ref(f"{node.target}{_UNADAPTED}"),) else [node]

    _edit_graphs(model, disconnected)
    for _, module in list(nnx.iter_modules(model)):
        for name in loose_adapters_of(module):
            delattr(module, name + _SUFFIX)


def _edit_graphs(model: nnx.Module, edit: Callable[[GraphModule, Node, Graph], list[Node]]) -> None:
    """Replaces each node by those that `edit` returns, if the model has any loose adapter."""

    def edited(module: GraphModule, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for node in graph.nodes:
            args = tuple(edited(module, arg) if isinstance(arg, Graph) else arg for arg in node.args)
            nodes += edit(module, node.replace(args=args), graph)
        return graph.replace(nodes=tuple(nodes))

    modules = [module for _, module in nnx.iter_modules(model) if isinstance(module, GraphModule)]
    for module in modules if any(map(loose_adapters_of, modules)) else ():
        set_graphs(module, {name: edited(module, graph) for name, graph in stored_graphs(module).items()})
