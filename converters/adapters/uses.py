"""How a converted model's graphs use the weights that they read directly, and not by calling a layer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flax import nnx

from converters.common.ties import members_of
from converters.common.trees import follow_or_none
from converters.graph.dataflow import only_rearranges
from converters.graph.nodes import Graph, Node, Ref, leaves
from converters.graph.variables import Member, Weight
from converters.model.interface import GraphModule, graphs_of, member_names, source_of
from converters.model.sites import Site, product_of, transposed_stacks
from converters.ops.python import PYTHON
from converters.ops.tensors import QUERIES


def products_in(model: nnx.Module) -> Iterator[Site]:
    """A table counts only in a module that is an embedding, since other code may use its rows in any way."""
    for module, graph, node in _nodes(model):
        if (product := product_of(module, node, graph)) and (not product.site.is_table or is_embedding(module)):
            yield product.site


def other_readers(model: nnx.Module, sites: Mapping[int, Sequence[Site]]) -> set[int]:
    """The ids of the weights that some graph computes with in another way than their sites do."""
    found: set[int] = set()
    for module, graph, node in _nodes(model):
        stacks, product = transposed_stacks(graph), product_of(module, node, graph)
        if Ref(str(node.target)) in stacks:
            continue
        is_its_own_product = product is not None and product.site in sites.get(id(product.site.weight), ())
        for leaf in leaves(product.operands if product and is_its_own_product else node):
            leaf = stacks.get(leaf, leaf) if isinstance(leaf, Ref) else leaf
            paths = [leaf.path] if isinstance(leaf, Member) else leaf.paths if isinstance(leaf, Weight) else []
            found.update(id(follow_or_none(module, path)) for path in paths)
    return found


def is_idle(module: Any) -> bool:
    """Whether the source never calls it, as with an embedding that is only there for others to be tied to."""
    return isinstance(module, GraphModule) and not graphs_of(module)


def is_linear_layer(module: Any) -> bool:
    """A converted module counts if its code only reshapes, multiplies by its `weight`, and adds its `bias`."""
    if not isinstance(module, GraphModule):
        return isinstance(module, nnx.Linear)
    has_members = {"weight"} <= set(member_names(module)) <= {"weight", "bias"}
    return has_members and _does_only(module, "linear", "fusedops.affine")


def is_embedding(module: Any) -> bool:
    """A converted module counts if its code only looks its input up in its `weight`, and scales the rows."""
    if not isinstance(module, GraphModule):
        return isinstance(module, nnx.Embed)
    return "weight" in members_of(module) and _does_only(module, "embedding", "mul")


def _does_only(module: GraphModule, *operators: str) -> bool:
    def is_allowed(node: Node) -> bool:
        if node.op == "call":
            return node.args[0].module == ("weight_lora",)  # its own adapter
        return only_rearranges(node) or node.op in operators or node.op in PYTHON

    return all(is_allowed(node) for _, node in _forward_nodes(module))


def _nodes(model: nnx.Module) -> Iterator[tuple[nnx.Module, Graph, Node]]:
    for _, module in nnx.iter_modules(model):
        for graph, node in _forward_nodes(module):
            yield module, graph, node


def _forward_nodes(module: nnx.Module) -> Iterator[tuple[Graph, Node]]:
    """Also those of a whole model's other methods, which users call too."""
    for name, graph in graphs_of(module).items():
        if name.startswith("forward") or source_of(module):
            yield from ((graph, node) for node in _working_nodes(graph))


def _working_nodes(graph: Graph) -> Iterator[Node]:
    """Without those that only ask for a size, and without the branch that a fused layer keeps for other shapes."""
    shape_tests = [Ref(str(node.target)) for node in graph.nodes if node.op == "fusedops.has_shapes"]
    for node in graph.nodes:
        is_fused = node.op == "if" and node.args[0] in shape_tests
        for block in node.blocks[:1] if is_fused else node.blocks:
            yield from _working_nodes(block)
        if not node.blocks and node.op not in QUERIES and node.op != "dtype":
            yield node
