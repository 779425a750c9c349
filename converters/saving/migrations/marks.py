"""Up to format 2, attention and its masks were found while a graph ran. Only the first product had a mark."""

import dataclasses
from typing import Any

from flax import nnx

from converters.common.trees import follow_or_none
from converters.graph.nodes import CACHED, Argument, Callee, Graph, Ref, canonical, substitute
from converters.graph.units import Layer, Unit
from converters.model.interface import GraphModule, set_graphs, stored_graphs
from converters.passes import with_explicit_attention
from converters.passes.normal.idle import without_idle_steps
from converters.passes.normal.kinds import changes_shape


def make_attention_explicit(model: GraphModule) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, GraphModule) and (graphs := stored_graphs(module)):
            explicit = {name: _explicit(g, module) for name, g in graphs.items() if not name.startswith(CACHED)}
            set_graphs(module, {**graphs, **explicit})


def _explicit(graph: Graph, module: Any) -> Graph:
    def with_path(leaf: Argument) -> Argument:
        return leaf.module.settings["callee"] if isinstance(leaf, Callee) else leaf

    graph = _on_units(_without_marks(graph), module)
    if any(node.op == "arange" for node in graph.nodes) and not any(map(changes_shape, graph.walk())):
        graph = without_idle_steps(graph, is_pure=False)  # they would hide the code of a mask
    explicit = with_explicit_attention(graph, Unit())
    return canonical(substitute(explicit, with_path), keeps_stems=True)


def _without_marks(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        args = tuple(_without_marks(arg) if isinstance(arg, Graph) else arg for arg in node.args)
        nodes.append(node.replace(args=args, kwargs={k: v for k, v in node.kwargs.items() if k != "starts_attention"}))
    return graph.replace(nodes=tuple(nodes))


def _on_units(graph: Graph, module: Any) -> Graph:
    """As the passes take it: it calls units, and has no name that they might give a new value."""

    def rename(name: str) -> str:
        return f"{name}%old" if "%" in name else name

    def change(leaf: Argument) -> Argument:
        if not isinstance(leaf, Callee):
            return Ref(rename(leaf.name)) if isinstance(leaf, Ref) else leaf
        callee = follow_or_none(module, leaf.module)
        methods = {
            name: _on_units(inner, callee) for name, inner in stored_graphs(callee).items() if name == leaf.method
        }
        unit = Unit(methods=methods, layer=None if methods else Layer.of(type(callee)), settings={"callee": leaf})
        return dataclasses.replace(leaf, module=unit)

    return substitute(graph, change, rename)
