"""A graph's values as nested tuples, which a `match` statement can take apart."""

from collections.abc import Iterator
from typing import Any

from converters.graph.nodes import Argument, Graph, Node, Ref, substitute

_SAME_VALUE = ("alias", "ragged.rows", "ragged.pack")


class Term(tuple):
    """A node's operator, and then its arguments with terms for references. It equals only itself."""

    node: Node
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __repr__(self) -> str:
        return f"<{self[0]} {self.node.target}>"


class Terms:
    """Sequences are one term, whether a value holds them as a `Ragged` or as rows."""

    def __init__(self, graph: Graph) -> None:
        self._values: dict[Argument, Term | Ref] = {}
        self._terms: list[Term] = []
        for node in graph.nodes:
            if not isinstance(node.target, str):
                continue
            args = substitute(node.args, lambda leaf: self._values.get(leaf, leaf))
            if node.op in _SAME_VALUE:
                self._values[Ref(node.target)] = args[0]
            else:
                self._values[Ref(node.target)] = term = Term((node.op, *args, *node.kwargs.items()))
                term.node = node
                self._terms.append(term)

    def __iter__(self) -> Iterator[Term]:
        return iter(self._terms)

    def find(self, *parts: Any) -> Term | None:
        return next((term for term in self if tuple(term) == parts), None)


def argument(value: Any) -> Argument:
    """The way back from a term."""
    return Ref(value.node.target) if isinstance(value, Term) else value  # type: ignore[arg-type]


def columns(value: Any) -> list[Any]:
    """What lies side by side in `value`, however the concatenations nest."""
    match value:
        case ("cat", parts, 1):
            return [column for part in parts for column in columns(part)]
    return [value]
