"""Up to format 2, what drew only in training had no stream. It borrowed another layer's, or counted on the host."""

from typing import Any

import jax
from flax import nnx

from converters.graph.dataflow import is_random
from converters.graph.nodes import Graph, Node
from converters.model.interface import GraphModule, set_graphs, stored_graphs
from fusedops.stochastic import Stochastic


def unrelated_key(key: jax.Array) -> jax.Array:
    """A stream folds its count into its key, and no count gets this high."""
    return jax.random.fold_in(key, 2**32 - 1)


def give_streams(model: GraphModule, seed: int) -> None:
    rngs = nnx.Rngs(dropout=unrelated_key(jax.random.key(seed % 2**31)))
    modules: list[Any] = [module for _, module in nnx.iter_modules(model)]
    for module in modules:
        draws = [node for graph in stored_graphs(module).values() for node in graph.walk() if is_random(node)]
        if any("rng" in node.kwargs for node in draws):
            set_graphs(module, {name: _without_borrowing(graph) for name, graph in stored_graphs(module).items()})
        if (draws or (isinstance(module, Stochastic) and module.dropout_rate)) and module.rngs is None:
            module.rngs = nnx.data(rngs["dropout"].fork())


def _without_borrowing(graph: Graph) -> Graph:
    """The keyword `rng=None` marked an operator that borrowed."""

    def visit(node: Node) -> Node:
        args = tuple(_without_borrowing(arg) if isinstance(arg, Graph) else arg for arg in node.args)
        kwargs = {name: value for name, value in node.kwargs.items() if name != "rng" or not is_random(node)}
        return node.replace(args=args, kwargs=kwargs)

    return graph.replace(nodes=tuple(map(visit, graph.nodes)))
