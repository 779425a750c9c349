"""Adapters for weights that no layer holds, such as `in_proj_weight` in attention that is not fused.

There is no layer to wrap, so the adapter is a layer of its own, beside the weight and with `_lora` added to its name.
Each graph that multiplies by the weight calls that layer afterwards.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from converters.adapters.layers import Factors, Site
from converters.adapters.uses import product_site
from converters.graph.nodes import Callee, Graph, Node, Ref
from converters.model.interface import GraphModule, set_graphs, stored_graphs
from fusedops.kernels.linear import project

_SUFFIX = "_lora"
_UNADAPTED = "%unadapted"
"""Added to the name of a product. Unlike a fresh name, this leaves equal blocks with equal graphs."""


class LooseAdapter(Factors):
    def __init__(self, lora_a: nnx.LoRAParam, lora_b: nnx.LoRAParam, lora_alpha: float, transposed: bool) -> None:
        self.lora_a, self.lora_b, self.lora_alpha = lora_a, lora_b, lora_alpha
        self.transposed = transposed

    def __call__(self, x: Float[Array, "*batch inputs"], product: Float[Array, "*batch outputs"]) -> Array:
        dtype = jnp.result_type(x, self.lora_a.dtype)
        narrow = project(self._dropped(x).astype(dtype), self.lora_a[...].astype(dtype), None)
        return self._updated(product, narrow)


def put_beside(site: Site, adapter: LooseAdapter) -> None:
    """It takes effect with `connect_adapters`."""
    nnx.Pytree.__setattr__(site.owner, site.name + _SUFFIX, adapter)  # a `Model` would warn that no graph calls it


def loose_adapters_of(module: Any) -> dict[str, LooseAdapter]:
    """By the names of their weights."""
    members = vars(module).items() if isinstance(module, GraphModule) else ()
    return {name.removesuffix(_SUFFIX): member for name, member in members if isinstance(member, LooseAdapter)}


def connect_adapters(model: nnx.Module) -> None:
    """Makes the graphs in `model` call each of its loose adapters, unless they do so already."""

    def connected(module: GraphModule, node: Node) -> list[Node]:
        site = product_site(module, node)
        if not site or site.name not in loose_adapters_of(site.owner) or str(node.target).endswith(_UNADAPTED):
            return [node]
        product = f"{node.target}{_UNADAPTED}"
        adapter = Callee((*node.args[1].path[:-1], site.name + _SUFFIX))
        return [node.replace(target=product), Node("call", (adapter, node.args[0], Ref(product)), {}, node.target)]

    _edit_graphs(model, connected)


def remove_loose_adapters(model: nnx.Module) -> None:
    """Leaves the graphs as they were before `connect_adapters`."""

    def disconnected(module: GraphModule, node: Node) -> list[Node]:
        if str(node.target).endswith(_UNADAPTED):
            return [node.replace(target=str(node.target).removesuffix(_UNADAPTED))]
        return [] if node.args[-1:] == (Ref(f"{node.target}{_UNADAPTED}"),) else [node]

    _edit_graphs(model, disconnected)
    for _, module in list(nnx.iter_modules(model)):
        for name in loose_adapters_of(module):
            delattr(module, name + _SUFFIX)


def _edit_graphs(model: nnx.Module, edit: Callable[[GraphModule, Node], list[Node]]) -> None:
    """Replaces each node by those that `edit` returns, if the model has any loose adapter."""

    def edited(module: GraphModule, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for node in graph.nodes:
            args = tuple(edited(module, arg) if isinstance(arg, Graph) else arg for arg in node.args)
            nodes += edit(module, node.replace(args=args))
        return graph.replace(nodes=tuple(nodes))

    modules = [module for _, module in nnx.iter_modules(model) if isinstance(module, GraphModule)]
    for module in modules if any(map(loose_adapters_of, modules)) else ():
        set_graphs(module, {name: edited(module, graph) for name, graph in stored_graphs(module).items()})
