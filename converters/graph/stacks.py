"""A stack of layers that its source runs in order.

`for_each(stack, carried, body)` runs `body` once for each layer that the module `stack` holds now. The body takes the
carried values and returns their next ones. Its call of `stack` itself stands for the call of the layer.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, names, substitute

FOR_EACH = "for_each"


class Item(NamedTuple):
    """A layer of a stack."""

    name: str
    channel_axis: int | None = None
    """As for a `Callee`."""


def stacks_in(graph: Graph) -> list[tuple[str, ...]]:
    """The paths of those that a finished graph loops over."""
    return [node.args[0].module for node in graph.nodes if node.op == FOR_EACH]


@functools.lru_cache(maxsize=256)
def unrolled(graph: Graph, stacks: tuple[tuple[Item, ...], ...]) -> Graph:
    """The graph with a plain call for each layer. `stacks` has the layers for each of its loops."""
    remaining = iter(stacks)
    nodes = [new for node in graph.nodes for new in (_unroll(node, next(remaining)) if node.op == FOR_EACH else [node])]
    return graph.replace(nodes=tuple(nodes))


def _unroll(loop: Node, items: tuple[Item, ...]) -> list[Node]:
    stack, carried, body = loop.args
    own = [name for node in body.walk() for name in names(node.target)]
    nodes: list[Node] = []
    for item in items:
        renamed = {name: f"{name}%{item.name}" for name in own}
        if item is items[-1]:
            renamed |= {value.name: result for value, result in zip(body.output, loop.target, strict=True)}
        values = {name: Ref(new) for name, new in renamed.items()} | dict(zip(body.inputs, carried, strict=True))
        turn = substitute(
            body, functools.partial(_for_item, stack, item, values), functools.partial(_new_name, renamed)
        )
        nodes += turn.nodes
        carried = turn.output
    return nodes if items else [Node("identity", (carried,), {}, loop.target)]


def _new_name(renamed: Mapping[str, str], name: str) -> str:
    return renamed.get(name, name)


def _for_item(stack: Callee, item: Item, values: Mapping[str, Argument], leaf: Argument) -> Argument:
    if isinstance(leaf, Callee) and leaf.module == stack.module:
        return Callee((*stack.module, item.name), leaf.method, item.channel_axis)
    return values.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf
