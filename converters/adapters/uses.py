"""How a converted model's graphs use the weights that they read directly, and not by calling a layer."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from converters.adapters.layers import Site
from converters.common.trees import follow
from converters.graph.dataflow import only_rearranges
from converters.graph.nodes import Graph, Node, Ref, leaves
from converters.graph.variables import Member, Weight
from converters.model.interface import GraphModule, graphs_of, member_names, source_of
from converters.ops.python import PYTHON
from converters.ops.tensors import QUERIES

PRODUCTS = {"linear": True, "fusedops.affine": False}
"""The graph operators whose weight can get an adapter, and whether each takes that weight transposed."""


def product_site(module: nnx.Module, node: Node) -> Site | None:
    """If `node` multiplies by a trained matrix that no layer holds: where that lies."""
    weight = node.args[1] if node.op in PRODUCTS and len(node.args) > 1 else None
    if not isinstance(weight, Member):
        return None
    try:
        site = Site(follow(module, weight.path[:-1]), weight.path[-1], PRODUCTS[node.op])
        is_matrix = isinstance(site.weight, nnx.Param) and site.weight.ndim == 2
    except AttributeError:  # the user has replaced its module
        return None
    return site if is_matrix and isinstance(site.owner, GraphModule) else None


def products_in(model: nnx.Module) -> Iterator[Site]:
    for module, node in _nodes(model):
        if site := product_site(module, node):
            yield site


def other_readers(model: nnx.Module, sites: Mapping[int, Site]) -> set[int]:
    """The ids of the weights that some graph computes with in another way than their site does."""
    found: set[int] = set()
    for module, node in _nodes(model):
        site = product_site(module, node)
        is_its_own_product = site is not None and sites[id(site.weight)] == site
        for leaf in leaves(node.args[:1] if is_its_own_product else node):
            paths = [leaf.path] if isinstance(leaf, Member) else leaf.paths if isinstance(leaf, Weight) else []
            with contextlib.suppress(AttributeError):
                found.update(id(follow(module, path)) for path in paths)
    return found


def has_stacked_experts(model: nnx.Module) -> bool:
    return any("grouped_mm" in node.op for _, node in _nodes(model))


def is_linear_layer(module: Any) -> bool:
    """A converted module counts if its code only reshapes, multiplies by its `weight`, and adds its `bias`."""
    if not isinstance(module, GraphModule):
        return isinstance(module, nnx.Linear)
    if not {"weight"} <= set(member_names(module)) <= {"weight", "bias"}:
        return False
    return all(map(_belongs_in_linear_layer, _forward_nodes(module)))


def _belongs_in_linear_layer(node: Node) -> bool:
    if node.op == "call":
        return node.args[0].module == ("weight_lora",)  # its own adapter
    return only_rearranges(node) or node.op in PRODUCTS or node.op in PYTHON


def _nodes(model: nnx.Module) -> Iterator[tuple[nnx.Module, Node]]:
    for _, module in nnx.iter_modules(model):
        for node in _forward_nodes(module):
            yield module, node


def _forward_nodes(module: nnx.Module) -> Iterator[Node]:
    """Also those of a whole model's other methods, which users call too."""
    for name, graph in graphs_of(module).items():
        if name.startswith("forward") or source_of(module):
            yield from _working_nodes(graph)


def _working_nodes(graph: Graph) -> Iterator[Node]:
    """Without those that only ask for a size, and without the branch that a fused layer keeps for other shapes."""
    shape_tests = [Ref(str(node.target)) for node in graph.nodes if node.op == "fusedops.has_shapes"]
    for node in graph.nodes:
        is_fused = node.op == "if" and node.args[0] in shape_tests
        for block in node.blocks[:1] if is_fused else node.blocks:
            yield from _working_nodes(block)
        if not node.blocks and node.op not in QUERIES and node.op != "dtype":
            yield node
