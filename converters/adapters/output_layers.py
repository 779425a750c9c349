"""Finds a model's output layers, by following its outputs backward through its graphs."""

from typing import Any

from flax import nnx

from converters.common.trees import follow, walk
from converters.graph.dataflow import only_rearranges
from converters.graph.nodes import Argument, Graph, Node, names, reads
from converters.model.interface import GraphModule, graphs_of, output_layers_of
from converters.model.sites import product_of

_AFTER_A_HEAD = frozenset(
    "softmax log_softmax _softmax _log_softmax sigmoid clone clamp index getitem field identity cat stack dict fields "  # noqa: SIM905
    "list ragged.pack fusedops.clamp".split()
)
"""With views and casts, what may lie between an output layer and the output. Only their first argument is followed."""
_BY_A_CONSTANT = frozenset({"add", "sub", "mul", "div"})


def output_weights(model: Any) -> set[int]:
    """The ids of their weights. The code of a module that the user wrote cannot be followed, so it has none."""
    found = {id(node) for path, node in walk(model) if path in paths} if (paths := output_layers_of(model)) else set()
    if isinstance(model, GraphModule) and (graph := graphs_of(model).get("forward")):
        _follow_back(model, graph, graph.output, found)
    elif isinstance(model, nnx.Sequential) and len(model.layers):
        found = _as_last_layer(model.layers[-1])
    return found


def _as_last_layer(layer: Any) -> set[int]:
    return {id(layer.kernel)} if isinstance(layer, nnx.Linear) else output_weights(layer)


def _follow_back(module: GraphModule, graph: Graph, start: Argument, found: set[int]) -> set[str]:
    """Adds the weights that give `start` to `found`. Returns the graph's inputs that give it."""
    makers = {name: node for node in graph.walk() for name in names(node.target)}
    pending, seen = reads(start), set()
    while pending:
        name = pending.pop()
        if name not in seen and name in makers:
            pending += reads(_step_back(module, graph, makers[name], name, found))
        seen.add(name)
    return seen.intersection(graph.inputs)


def _step_back(module: GraphModule, graph: Graph, node: Node, name: str, found: set[int]) -> Argument:
    """The arguments from which `node` passes its result `name` on."""
    if node.op in ("if", "cond", "by_mode"):
        return tuple(_result(node, block, name) for block in node.blocks)
    if node.op == "call":
        return _step_into(module, node, name, found)
    if (product := product_of(module, node, graph)) and product.kind == "forward":
        found.add(id(product.site.weight))
        return ()
    if node.op == "named_tuple":
        return node.args
    if only_rearranges(node) or node.op in _AFTER_A_HEAD or (node.op in _BY_A_CONSTANT and not reads(node.args[1:])):
        return node.args[:1]
    return ()


def _step_into(module: GraphModule, node: Node, name: str, found: set[int]) -> Argument:
    callee, *arguments = node.args
    layer = follow(module, callee.module)
    if isinstance(layer, nnx.Dropout):
        return arguments[0]
    graph = graphs_of(layer).get(callee.method)
    if graph is None:
        found.update(_as_last_layer(layer))
        return ()
    given = {**dict(zip(graph.inputs, arguments, strict=False)), **node.kwargs}
    return tuple(given.get(input) for input in _follow_back(layer, graph, _result(node, graph, name), found))


def _result(node: Node, graph: Graph, name: str) -> Argument:
    """The part of a graph's output that the node which runs it calls `name`."""
    is_unpacked = isinstance(node.target, tuple) and isinstance(graph.output, tuple) and name in node.target
    return graph.output[node.target.index(name)] if is_unpacked and graph.output else graph.output
