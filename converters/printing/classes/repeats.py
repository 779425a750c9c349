"""Finds the repeated blocks of a program whose names do not show them.

Their layers must keep their flat paths. So a block is no module, but a small class that is given its layers.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from converters.common.trees import Path, follow
from converters.graph.dataflow import is_random
from converters.graph.nodes import Argument, Callee, Graph, Node, Rate, Ref, Training, leaves, names, reads, substitute
from converters.graph.variables import Member
from converters.model.blocks import repeats_in
from converters.model.interface import GraphModule
from converters.model.runtime.remat import paths_in
from converters.printing.classes.aligning import Step, renumbered
from converters.printing.code.calls import CALL, Instance
from converters.printing.lowering.outlining import inputs_of
from converters.printing.lowering.types import Varying
from converters.printing.parts import Part
from converters.printing.syntax import identifier

_FEWEST_LAYERS, _MOST_INPUTS = 3, 3


class Block(NamedTuple):
    name: str
    graph: Graph
    """The code of its first use."""
    layers: dict[Path, str]
    """The field for each layer or Variable of that."""
    constants: list[str]
    """The fields for the numbers in which its uses differ."""


@dataclasses.dataclass
class _Use:
    start: int
    nodes: tuple[Node, ...]
    result: str
    layers: list[Path]
    code: str
    """Equal for two uses that differ only in their layers and their numbers."""

    @property
    def step(self) -> Step:
        return Step(Node("", (Graph((), self.nodes, None),)))


def with_blocks(part: Part, graph: Graph, taken: set[str]) -> tuple[Graph, list[Block]]:
    """The graph with a call for each use of a block, and the blocks. `taken` has the names of other classes."""
    graph = _with_preparations_first(graph)
    groups = collections.defaultdict[str, list[_Use]](list)
    for use in _uses(part, graph):
        groups[use.code].append(use)

    blocks: list[Block] = []
    nodes: list[Node | None] = list(graph.nodes)
    for uses in (uses for uses in groups.values() if len(uses) > 1):
        name, first = identifier("Block", {*taken, *(block.name for block in blocks)}), uses[0]
        columns = list(zip(*(use.step.operands for use in uses), strict=True))
        differing = [at for at, column in enumerate(columns) if not isinstance(column[0], Ref) and len(set(column)) > 1]
        constants = _numbered(["size"] * len(differing))
        operands = first.step.operands
        for at, field in zip(differing, constants, strict=True):
            operands[at] = Varying(columns[at], field)
        body = first.step.with_operands(operands).blocks[0]
        body = body.replace(inputs=tuple(inputs_of(first.nodes)), output=Ref(first.result))
        fields = _numbered([_without_number(path) for path in first.layers])
        blocks.append(Block(name, body, dict(zip(first.layers, fields, strict=True)), constants))

        for number, use in enumerate(uses):
            given = (*map(Callee, use.layers), *(columns[at][number] for at in differing))
            call = Node("call", (Instance((), CALL, name=name, fields=given), *map(Ref, inputs_of(use.nodes))))
            nodes[use.start : use.start + len(use.nodes)] = [None] * len(use.nodes)
            nodes[use.start] = call.replace(target=use.result)
    return graph.replace(nodes=tuple(filter(None, nodes))), blocks


def _with_preparations_first(graph: Graph) -> Graph:
    """What follows from the inputs alone, such as a mask, stands in the first block that reads it."""
    prepared, first, rest = set(graph.inputs), list[Node](), list[Node]()
    for node in graph.nodes:
        is_preparation = prepared.issuperset(reads(node)) and not (
            node.blocks or is_random(node) or any(paths_in(node))
        )
        (first if is_preparation else rest).append(node)
        prepared.update(names(node.target) if is_preparation else ())
    return graph.replace(nodes=(*first, *rest))


def _layer_at(part: Part, path: Path) -> Path:
    """The path of the layer or the Variable in which `path` ends."""
    ends = (end for end in range(1, len(path)) if not isinstance(follow(part.module, path[:end]), GraphModule))
    return path[: next(ends, len(path))]


def _anonymous(part: Part, nodes: Sequence[Node]) -> tuple[tuple[Node, ...], list[Path]]:
    """The nodes with a number and a class in the place of each layer, and those layers."""
    layers = list(dict.fromkeys(_layer_at(part, path) for node in nodes for path in paths_in(node)))

    def change(leaf: Argument) -> Argument:
        if not isinstance(leaf, Callee | Member):
            return leaf
        layer = _layer_at(part, path := leaf.module if isinstance(leaf, Callee) else leaf.path)
        new = str(layers.index(layer)), type(follow(part.module, layer)).__name__, *path[len(layer) :]
        return dataclasses.replace(leaf, module=new) if isinstance(leaf, Callee) else Member(new)

    return substitute(tuple(nodes), change), layers


def _uses(part: Part, graph: Graph) -> Iterator[_Use]:
    keys = [Step(_anonymous(part, [node])[0][0]).key for node in graph.nodes]
    end = 0
    for first, period, count in repeats_in(keys):
        # The repeat may have been found from the middle of a block. Few values cross the true border.
        choices = []
        for offset in range(max(end - first, 1 - period), period):
            starts = range(first + offset, first + offset + (count + 1) * period, period)
            pattern = keys[first + offset % period :][:period]
            found = [_use(part, graph, at, period) for at in starts if keys[at : at + period] == pattern]
            uses = [use for use in found if use is not None]
            if len(uses) > 1:
                choices.append(uses)
        uses = max(choices, key=_fit, default=[])
        end = uses[-1].start + period if uses else end
        yield from uses


def _fit(uses: list[_Use]) -> tuple:
    return len(uses), -len(inputs_of(uses[-1].nodes)), uses[0].nodes[0].op == "call", uses[0].nodes[-1].op != "call"


def _use(part: Part, graph: Graph, start: int, length: int) -> _Use | None:
    nodes = graph.nodes[start : start + length]
    later = set(reads((*graph.nodes[start + length :], graph.output)))
    results = [name for node in nodes for name in names(node.target) if name in later]
    inner = list(Graph((), nodes, None).walk())
    needs_module = any(is_random(x) or "rngs" in x.kwargs or x.op in ("cond", "while_loop") for x in inner)
    if needs_module or len(results) != 1 or any(isinstance(leaf, Training | Rate) for leaf in leaves(nodes)):
        return None
    anonymous, layers = _anonymous(part, nodes)
    if len(layers) < _FEWEST_LAYERS or not 0 < len(inputs := inputs_of(nodes)) <= _MOST_INPUTS:
        return None
    whole, _ = renumbered(Graph(tuple(inputs), anonymous, Ref(results[0])))
    return _Use(start, nodes, results[0], layers, Step(Node("", (whole,))).key)


def _without_number(path: Path) -> str:
    return identifier(re.sub(r"^_+|_?\d+$", "", path[-1]), ("size", "count", "index"), "layer")


def _numbered(words: list[str]) -> list[str]:
    """A word that occurs several times gets 1, 2 and so on."""
    return [f"{word}{words[: at + 1].count(word)}" if words.count(word) > 1 else word for at, word in enumerate(words)]
