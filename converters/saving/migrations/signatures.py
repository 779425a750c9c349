"""In format 2 a submodule's graph had inputs of its own, and a record said how the source's parameters led to them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from converters.graph.nodes import Graph, Node, Ref, substitute

Place = tuple[Any, ...]
"""A parameter's name, and then the keys that lead to an item of it."""


class Signature(NamedTuple):
    positional: tuple[str, ...]
    """The names of the parameters that can also be given by position."""
    tensors: tuple[tuple[Place, tuple[str, ...]], ...]
    """Each tensor or size among the arguments, with its names in the graph."""
    constants: tuple[tuple[Place, Any], ...]
    """The Python values among the arguments and their defaults. The graph holds only for these."""


def with_source_signature(methods: Mapping[str, Graph], signature: Signature) -> dict[str, Graph]:
    """Adds a variant of `forward` that takes the source's parameters. The graphs around it keep calling the first."""
    variant = _variant(methods["forward"], signature)
    if variant.inputs == methods["forward"].inputs and all(place == names for place, names in signature.tensors):
        return dict(methods)
    name = next(name for count in itertools.count(1) if (name := f"forward{count}") not in methods)
    return {**methods, name: variant}


def _variant(graph: Graph, signature: Signature) -> Graph:
    places = {name: place for place, names in reversed(signature.tensors) for name in names}
    # What the source passed around its signature is given by the graph's own name.
    places |= {name: (name,) for name in graph.inputs if name not in places}
    read = [place[0] for place in places.values()]
    named = [place[0] for place, _ in (*signature.tensors, *signature.constants)]
    inputs = tuple(dict.fromkeys([*signature.positional, *named, *sorted(read)]))
    fixed = {place[0]: value for place, value in signature.constants if len(place) == 1}
    defaults = {name: fixed.get(name) for name in inputs if name not in read}
    defaults |= {places[name][0]: value for name, value in graph.defaults.items() if len(places[name]) == 1}

    # A parameter may have the name of one of the graph's values.
    body = substitute(graph, lambda x: Ref(f"{x.name}%own") if isinstance(x, Ref) else x, lambda name: f"{name}%own")
    nodes = [node for name in graph.inputs for node in _item(places[name], f"{name}%own")]
    for place, names in signature.tensors:
        if names and place != places[names[0]]:
            nodes += _same_check(place, places[names[0]], Ref(f"{names[0]}%own"), len(nodes))
    return Graph(inputs, (*nodes, *body.nodes), body.output, defaults, fixed)


def _item(place: Place, target: str) -> list[Node]:
    value, nodes = Ref(place[0]), []
    for depth, key in enumerate(place[1:]):
        nodes.append(Node("getitem", (value, key), {}, f"{target}%{depth}"))
        value = Ref(f"{target}%{depth}")
    return [*nodes, Node("identity", (value,), {}, target)]


def _same_check(place: Place, first: Place, tensor: Ref, serial: int) -> list[Node]:
    """The source passed one tensor in both places, and the graph reads only the first. This checks the other."""
    other, matches, as_tensor, all_match, is_equal, is_left_out = (f"%same%{serial}%{step}" for step in range(6))
    advice = "The source passed this submodule one tensor as both. Pass the same array, or convert the source again."
    condition = f"{place[0]} is {first[0]}"
    check = (
        *_item(place, other),
        Node("eq", (Ref(other), tensor), {}, matches),
        Node("as_tensor", (Ref(matches),), {}, as_tensor),  # those of two sizes give a bool
        Node("all", (Ref(as_tensor),), {}, all_match),
        Node("item", (Ref(all_match),), {}, is_equal),
        Node("check_guard", (Ref(is_equal), condition, advice), {}, ()),
    )
    test = Node("__is__", (Ref(place[0]), None), {}, is_left_out)
    branch = Node("if", (Ref(is_left_out), Graph((), (), ()), Graph((), check, ())), {}, ())
    return [test, branch]
