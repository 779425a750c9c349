"""`outputs=`: taps record inner values while the graphs run, and the model returns those."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from converters.common.errors import ConversionError, closest_names, printable
from converters.graph.builder import Builder, fresh, refs
from converters.graph.dataflow import prune
from converters.graph.nodes import Graph, Node, Ref, names, reads, stem
from converters.graph.units import Unit
from converters.ops.python import MUTATORS
from converters.passes.support import missing_operator


class Taps:
    def __init__(self, root: Unit, outputs: str | Sequence[str]) -> None:
        self.root, self.is_single = root, isinstance(outputs, str)
        self.wanted = [outputs] if isinstance(outputs, str) else list(outputs)
        self.missing = dict(enumerate(self.wanted))
        self.known: set[str] = set()

    def insert(self) -> None:
        """Called before the passes, which then keep what is tapped, and again for the layers that they make."""
        paths: dict[Unit, list[str]] = {unit: [] for unit in self.root.units()}
        for path, unit in self.root.walk():
            paths[unit].append(".".join(path))
        found: set[int] = set()

        def tapped(graph: Graph, prefix: str, later: Collection[str] = ()) -> Graph:
            """`later` holds the names under which the loops and branches around `graph` offer their results."""
            nodes = []
            for node in graph.nodes:
                offered: dict[str, Any] = {prefix + stem(name): Ref(name) for name in names(node.target) if stem(name)}
                if node.op == "call" and node.target:
                    offered |= dict.fromkeys(paths.get(node.args[0].module, ()), refs(node.target))
                self.known.update(offered)
                hidden = {*later, *offered} if node.op in ("cond", "loop") else later
                args = tuple(tapped(arg, prefix, hidden) if isinstance(arg, Graph) else arg for arg in node.args)
                nodes.append(node.replace(args=args) if node.op in ("if", "cond", "by_mode", "loop") else node)
                for index in (index for index, name in self.missing.items() if name in offered and name not in later):
                    value = offered[self.missing[index]]
                    if isinstance(value, Ref) and value.name in self.root.program.lengths:
                        nodes.append(
                            Node("ragged.pack", (value, self.root.program.lengths[value.name]), {}, packed := fresh())
                        )
                        value = Ref(packed)
                    nodes.append(Node("tap", (index, value[0] if _is_lone(value) else value)))
                    found.add(index)
            return graph.replace(nodes=tuple(nodes))

        for unit, (first, *_) in paths.items():
            unit.methods = {name: tapped(graph, first and f"{first}.") for name, graph in unit.methods.items()}
        self.missing = {index: name for index, name in self.missing.items() if index not in found}

    def finish(self) -> None:
        """Makes `forward` return the taps, and stop after the last."""
        self.insert()
        if self.missing and self.root.program.left_out:
            name = next(iter(self.missing.values()))
            cause = f"`outputs` has {name!r}, which is not in the part of the model that can be converted."
            raise ConversionError(f"{printable(cause)}\n{self.root.program.left_out}")
        if self.missing:
            name = next(iter(self.missing.values()))
            close = closest_names(name, self.known)
            raise ConversionError(printable(f"`outputs` has {name!r}, which the model never computes. It has {close}."))

        forward, b = self.root.methods["forward"], Builder()
        b.nodes += _until_last_tap(forward).nodes
        values = tuple(b.tapped(index, name) for index, name in enumerate(self.wanted))
        graph = forward.replace(nodes=tuple(b.nodes), output=values[0] if self.is_single else values)
        self.root.methods["forward"] = prune(graph)


def _finder(is_wanted: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """A function that tells whether a node is such a one, or runs one in its blocks or in the method that it calls."""

    @functools.cache
    def reaches(node: Node) -> bool:
        graphs = filter(None, [_called(node)]) if node.op == "call" else node.blocks
        return is_wanted(node) or any(reaches(inner) for graph in graphs for inner in graph.nodes)

    return reaches


def _called(node: Node) -> Graph | None:
    """None for a layer."""
    return node.args[0].module.methods.get(node.args[0].method)


def _until_last_tap(graph: Graph) -> Graph:
    """`graph` without its output, and without the steps that no tap needs and that might not run."""
    reaches_tap = _finder(lambda node: node.op == "tap")
    end = max((index + 1 for index, node in enumerate(graph.nodes) if reaches_tap(node)), default=0)
    nodes = list(graph.nodes[:end])

    # The rest of a submodule may be a detector's NMS. Other callers may need it whole, so this one calls a copy.
    if nodes and nodes[-1].op == "call":
        callee, *inputs = nodes[-1].args
        method = f"{callee.method}_until_outputs"
        callee.module.methods[method] = _until_last_tap(callee.module.methods[callee.method])
        nodes[-1] = nodes[-1].replace(args=(dataclasses.replace(callee, method=method), *inputs), target=())

    reaches_missing = _finder(lambda node: missing_operator(node) is not None)
    unavailable, removable = set[str](), set[Node]()
    for node in nodes:
        may_write = node.op.endswith("_") or node.op in (*MUTATORS, "set_state")
        if (reaches_missing(node) or unavailable.intersection(reads(node))) and not (reaches_tap(node) or may_write):
            removable.add(node)
            unavailable.update(names(node.target))
    return prune(graph.replace(nodes=tuple(nodes), output=None), removable)


def _is_lone(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 1
