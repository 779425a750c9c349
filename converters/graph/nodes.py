"""Graphs, their nodes, and the arguments that a node can have.

An argument is a Python constant, one of the classes below, or a tuple of arguments. Every name is assigned once.
An input goes by its `stem` in the keywords of a call, and in the fields of `Graph` that describe it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

Argument = Any
Target = str | tuple["Target", ...]
"""The name that a result gets, or names to unpack it into."""

CACHED = "_cached_"
"""Starts the name of a method that takes the place of another in `generate`, as `_cached_forward` does."""


@dataclasses.dataclass(frozen=True)
class Ref:
    """An input of the graph, or a result of an earlier node."""

    name: str


class Items(tuple):
    """A list. Each use makes a new one."""

    def __repr__(self) -> str:
        return repr(list(self))


class Keyed(tuple):
    """A dict, an output class or a named tuple among a call's arguments or results: `(op, label, keys, values)`.

    It exists only until `outlining.py` turns it into the nodes that build it or take it apart.
    """


@dataclasses.dataclass(frozen=True)
class Literal:
    """A tiny constant tensor. It stays concrete under `jit`, so sizes can be computed from it."""

    values: Any
    dtype: str

    @classmethod
    def of(cls, array: np.ndarray) -> "Literal":
        def nested(values: Any) -> Any:
            return tuple(map(nested, values)) if isinstance(values, list) else values

        return cls(nested(array.tolist()), array.dtype.name)

    @property
    def array(self) -> np.ndarray:
        return np.array(self.values, self.dtype)


@dataclasses.dataclass(frozen=True)
class Training:
    """True unless the running module has set `flag`, as `eval()` does."""

    flag: str = "deterministic"


@dataclasses.dataclass(frozen=True)
class Callee:
    """The first argument of a `call` node."""

    module: Any
    """A `Unit` during conversion, and its path from the running module afterwards."""
    method: str = "forward"
    channel_axis: int | None = None
    """Set for a layer that wants its channels last: the axis on which the graph has them."""


@dataclasses.dataclass(frozen=True)
class Rate:
    """The rate that a dropout layer has now, for an operator that drops by itself."""

    module: Any
    """As for a `Callee`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple[Argument, ...] = ()
    kwargs: Mapping[str, Argument] = dataclasses.field(default_factory=dict)
    target: Target = ()

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    @property
    def blocks(self) -> list["Graph"]:
        """The branches of an `if`, `cond` or `by_mode`, or the body of a `loop`. They see the names around them."""
        return [arg for arg in self.args if isinstance(arg, Graph)]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    output: Argument
    defaults: Mapping[str, Argument] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, Argument] = dataclasses.field(default_factory=dict)
    """The inputs that were Python values when it was recorded. It holds only for those values."""
    sizes: Mapping[str, tuple[int | None, ...]] = dataclasses.field(default_factory=dict)
    """The inputs that it reads as tensors, each with the sizes that were fixed when it was recorded."""

    def replace(self, **changes: Any) -> "Graph":
        return dataclasses.replace(self, **changes)

    def walk(self) -> Iterator[Node]:
        """Every node, with those in blocks."""
        for node in self.nodes:
            yield node
            for arg in node.args:
                if isinstance(arg, Graph):
                    yield from arg.walk()

    @functools.cached_property
    def last_uses(self) -> list[list[str]]:
        """For each node, those of the graph's own names that nothing reads after it."""
        own = {*self.inputs, *(name for node in self.walk() for name in names(node.target))}
        last = {name: index for index, node in enumerate(self.nodes) for name in (*reads(node), *names(node.target))}
        dead: list[list[str]] = [[] for _ in self.nodes]
        for name in (own & last.keys()).difference(reads(self.output)):
            dead[last[name]].append(name)
        return dead

    # `jit` hashes and compares a module's graphs at every call. The text also tells 1 from 1.0, and equates NaNs.
    @functools.cached_property
    def _text(self) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._text == other._text


_COMMONEST = frozenset({Ref, int, str, bool, type(None)})
"""Among the kinds of leaves."""


def leaves(part: Any) -> Iterator[Argument]:
    """The arguments in a node, a graph or a nest of them."""
    found: list[Argument] = []
    _collect((part,), found)
    return iter(found)


def _collect(parts: Iterable[Any], found: list[Argument]) -> None:
    """Every pass goes through this for every node, and nested generators would be three times as slow."""
    for part in parts:
        if type(part) in _COMMONEST:
            found.append(part)
        elif isinstance(part, tuple):
            _collect(part, found)
        elif isinstance(part, Node):
            _collect(part.args, found)
            if part.kwargs:
                _collect(part.kwargs.values(), found)
        elif isinstance(part, Graph):
            _collect((part.nodes, part.output), found)
        else:
            found.append(part)


def substitute(part: Any, change: Callable[[Argument], Argument], rename: Callable[[str], str] | None = None) -> Any:
    """`part` with `change` applied to its `leaves` in their order, and `rename` to each name that it defines."""
    # Inner functions that call themselves would leave cycles behind, and collecting those took a fifth of the time.
    if isinstance(part, tuple):
        return type(part)([change(x) if type(x) in _COMMONEST else substitute(x, change, rename) for x in part])
    if isinstance(part, Node):
        args = substitute(part.args, change, rename)
        kwargs = {name: substitute(value, change, rename) for name, value in part.kwargs.items()}
        return Node(part.op, args, kwargs, _renamed(part.target, rename))
    if isinstance(part, Graph):
        inputs, nodes = _renamed(part.inputs, rename), substitute(part.nodes, change, rename)
        return Graph(inputs, nodes, substitute(part.output, change, rename), part.defaults, part.fixed, part.sizes)
    return change(part)


def _renamed(target: Target, rename: Callable[[str], str] | None) -> Any:
    if rename is None:
        return target
    return rename(target) if isinstance(target, str) else tuple(_renamed(name, rename) for name in target)


def canonical(graph: Graph, keeps_stems: bool = False) -> Graph:
    """The graph with its values numbered in order, so that two recordings of the same code are equal."""
    serials = itertools.count()
    stems = [stem(name) for name in graph.inputs]
    inputs = {name: stem(name) for name in graph.inputs if stem(name) and stems.count(stem(name)) == 1}

    @functools.cache
    def rename(name: str) -> str:
        if keeps_stems:
            return f"{stem(name)}%{next(serials)}" if "%" in name else name
        # An export's names depend on what came before, as in `view_12`, and on whether it traced or copied a block.
        return inputs.get(name) or f"%{next(serials)}"

    return substitute(graph, lambda leaf: Ref(rename(leaf.name)) if isinstance(leaf, Ref) else leaf, rename)


def names(target: Target) -> list[str]:
    return [target] if isinstance(target, str) else list(leaves(target))


def reads(part: Any) -> list[str]:
    return [leaf.name for leaf in leaves(part) if isinstance(leaf, Ref)]


def stem(name: str) -> str:
    """A value's name in the source. Whatever follows a `%` only makes it unique."""
    return name.partition("%")[0]
