"""Gives each call of a written method the arguments that the method reads, under their written names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from converters.graph.nodes import Argument, Callee, Graph, Node, Ref
from converters.model.runtime.signature import FORWARD
from converters.printing.lowering.methods import Key, graph_name
from converters.printing.parts import Each, Part, Tree
from converters.printing.syntax import Unwritable, is_identifier

CALL = "__call__"


@dataclasses.dataclass(frozen=True)
class Signature:
    """That of a written method, for one of the graphs that it stands for."""

    method: str
    inputs: tuple[str, ...]
    """The names that the graph has for the parameters."""
    parameters: tuple[str, ...]
    defaults: Mapping[str, Argument]
    read: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Bound(Callee):
    """The callee of a call whose arguments fit the written method."""

    is_each: bool = False
    first: str = dataclasses.field(default="", repr=False)
    """The name of the parameter that the node gives by position, if any. `parameters` are the others."""
    parameters: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Argument], ...] = ()

    def shortest(self, args: tuple, kwargs: Mapping[str, Argument]) -> tuple[list[Argument], dict[str, Argument]]:
        """Values go by position as long as none is left out. A constant is clearer with its name."""
        defaults, positional = dict(self.defaults), list(args)
        named = {name: x for name, x in kwargs.items() if name not in defaults or repr(x) != repr(defaults[name])}
        for name in self.parameters:
            if isinstance(named.get(name), bool | None):
                break
            positional.append(named.pop(name))
        return positional, named


@dataclasses.dataclass(frozen=True)
class Instance(Bound):
    """A block of a flat program, which is made where it is called."""

    name: str = ""
    fields: tuple[Argument, ...] = ()


def with_bound_calls(graph: Graph, tree: Tree, part: Part, signatures: Mapping[Key, Signature]) -> Graph:
    def visit(node: Node) -> Node:
        if node.op == "call":
            return _bound(node, _signatures(tree, part, node.args[0], signatures))
        blocks = (with_bound_calls(x, tree, part, signatures) if isinstance(x, Graph) else x for x in node.args)
        return node.replace(args=tuple(blocks))

    return graph.replace(nodes=tuple(map(visit, graph.nodes)))


def _signatures(tree: Tree, part: Part, callee: Callee, signatures: Mapping[Key, Signature]) -> list[Any]:
    """None for a layer, a function or a `Sequential`, and for a module's call of itself."""
    parts = map(tree.part_of, tree.callees(part, callee))
    have_code = (inner if inner and inner.is_class and not inner.container else None for inner in parts)
    return [signatures.get((inner, graph_name(inner, callee.method))) if inner else None for inner in have_code]


def _bound(node: Node, found: list[Any]) -> Node:
    callee, *args = node.args
    methods = {_method_of_layer(callee.method) if signature is None else signature.method for signature in found}
    if len(methods) > 1:
        raise Unwritable(f"the layers of `{'.'.join(callee.module)}` are called in different ways")
    bound = Bound(callee.module, next(iter(methods), CALL), is_each=isinstance(callee, Each))
    if not found or None in found:
        return node.replace(args=(bound, *args))
    if len({(signature.parameters, repr(signature.defaults)) for signature in found}) > 1:
        kwargs = {name: value for name, value in node.kwargs.items() if any(name in each.inputs for each in found)}
        return node.replace(args=(bound, *args), kwargs=kwargs)

    first, read = found[0], {name for signature in found for name in signature.read}
    given = dict(zip(first.inputs, args, strict=False)) | dict(node.kwargs)
    kwargs = {
        name: given.get(own, first.defaults.get(name))
        for own, name in zip(first.inputs, first.parameters, strict=True)
        if name in read or name not in first.defaults
    }
    # As for a layer, so that a call of either is the same step.
    leading = [name for name in first.parameters[:1] if isinstance(kwargs.get(name), Ref)]
    defaults = tuple((name, value) for name, value in first.defaults.items() if name not in leading)
    others = first.parameters[len(leading) :]
    bound = dataclasses.replace(bound, first="".join(leading), parameters=others, defaults=defaults)
    return node.replace(args=(bound, *map(kwargs.pop, leading)), kwargs=kwargs)


def _method_of_layer(method: str) -> str:
    if FORWARD.fullmatch(method):
        return CALL
    if not is_identifier(method) or method.startswith("_"):
        raise Unwritable(f"it calls the method {method!r}")
    return method
