"""The nodes that build the nested arguments and results of a call, and those that take them apart."""

from collections.abc import Collection

from converters.graph.builder import Builder, fresh
from converters.graph.nodes import Argument, Keyed, Ref, Target, reads, substitute


def same_nesting(first: Argument, second: Argument) -> bool:
    return repr(substitute(first, lambda _: None)) == repr(substitute(second, lambda _: None))


def build(b: Builder, nest: Argument) -> Argument:
    """An argument that evaluates to `nest`."""
    if not isinstance(nest, Keyed):
        return type(nest)(build(b, item) for item in nest) if isinstance(nest, tuple) else nest
    op, label, keys, values = nest
    values = build(b, values)
    if op == "named_tuple":
        return b.named_tuple(label, keys, values)
    pairs = tuple(zip(keys, values, strict=True))
    return b.fields(pairs, label) if op == "fields" else b.dict(pairs)


def take_apart(b: Builder, nest: Argument, wanted: Collection[str]) -> Target:
    """The target for a value that is nested as `nest` is, by which the `wanted` names get their parts of it.

    A target only unpacks sequences. The nodes that read the items of a dict are added to `b`, and must come after it.
    """
    remaining = set(wanted)

    def visit(nest: Argument) -> Target:
        if remaining.isdisjoint(reads(nest)):
            return fresh()
        if isinstance(nest, Ref):
            remaining.remove(nest.name)
            return nest.name
        if not isinstance(nest, Keyed):
            return tuple(map(visit, nest))
        op, _, keys, values = nest
        if op == "named_tuple":
            return visit(values)
        whole = fresh()
        for key, value in zip(keys, values, strict=True):
            if not remaining.isdisjoint(reads(value)):
                position = len(b.nodes)
                b.getitem(Ref(whole), key, into=visit(value))
                b.nodes.insert(position, b.nodes.pop())  # before the nodes that take this item apart in turn
        return whole

    return visit(nest)
