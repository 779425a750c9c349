"""Up to format 2, attention that a source wrote by hand became a `MultiHeadAttention`, which took its layers' weights.

The source's own operators stayed in an `else` branch, for inputs of other shapes. Here that branch becomes the code
again, and its layers get their weights back.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from converters.common.trees import Path, follow, walk
from converters.graph.dataflow import is_random, operator_of, prune, with_argument
from converters.graph.nodes import Argument, Callee, Graph, Node, Rate, Ref, leaves, substitute
from converters.graph.provenance import AttentionCall
from converters.graph.units import WHOLE, Part
from converters.graph.variables import Member, Weight, origin_of
from converters.layers import Dropout
from converters.model.interface import GraphModule, set_source, source_of
from converters.saving.parts import Parts
from fusedops import MultiHeadAttention

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


class Move(NamedTuple):
    """Where a layer is now, and which part of that layer's outputs are its own."""

    path: Path
    part: Part = WHOLE

    def under(self, name: str) -> "Move":
        return self._replace(path=(name, *self.path))


Moves = dict[Path, Move]


def dissolve(parts: Parts) -> Moves:
    """Changes the parts of a `Model` in place. Returns the paths that are gone, with those that stand for them."""
    aliases: dict[str, Path] = dict(parts.arguments.pop("moved"))
    methods: dict[str, Graph] = dict(parts.arguments["methods"])
    moves: Moves = {}
    for name, layer in (parts.members | parts.assigned).items():
        if type(layer) is not MultiHeadAttention:
            continue
        calls = [node for graph in methods.values() for node in graph.walk() if _calls(node, name)]
        branches = [node for graph in methods.values() for node in graph.nodes if _is_guarded_call(node, name)]
        if not calls or len(branches) < len(calls):
            continue
        if (found := _places(parts, name, branches[0].args[2], aliases)) is None:
            continue
        _give_back(parts, name, found)
        rate = _keep_dropout(parts, layer)
        methods = {key: _without_branches(graph, branches, rate) for key, graph in methods.items()}
        moves |= {(name, projection): move for projection, move in found.items()}
        aliases = {alias: path for alias, path in aliases.items() if path[0] != name}

    parts.arguments["methods"] = tuple(methods.items())
    parts.arguments["used"] -= frozenset(aliases)
    # A layer that had to stay fused, because the user has changed it, is reached only by its own path.
    return moves | {(alias,): Move(path) for alias, path in aliases.items()}


def relinked(graph: Graph, moves: Moves) -> Graph:
    if not moves:
        return graph

    def move_of(path: Path) -> Move:
        end = next((end for end in range(len(path), 0, -1) if path[:end] in moves), 0)
        move = moves.get(path[:end], Move(()))
        return move._replace(path=move.path + path[end:])

    def change(leaf: Argument) -> Argument:
        match leaf:
            case Callee(path):
                return dataclasses.replace(leaf, module=move_of(path).path)
            case Member(path):
                return Member(move_of(path).path)
            case Weight(paths):
                return dataclasses.replace(leaf, paths=tuple(dict.fromkeys(move_of(path).path for path in paths)))
        return leaf

    def with_part_taken(node: Node) -> list[Node]:
        if node.op != "call" or (part := move_of(node.args[0].module).part) == WHOLE:
            return [node]
        whole, pieces = f"{node.target}%whole", f"{node.target}%pieces"
        return [
            node.replace(target=whole),
            Node("chunk", (Ref(whole), part.pieces, -1), {}, pieces),
            Node("getitem", (Ref(pieces), part.piece), {}, node.target),
        ]

    return substitute(graph.replace(nodes=tuple(new for node in graph.nodes for new in with_part_taken(node))), change)


def update_notes(model: GraphModule) -> None:
    """Printing a model lists how each attention is fused."""

    def updated(call: AttentionCall) -> AttentionCall:
        if call.fusion != "layer" or f"{call.layer}." in paths:
            return call
        return AttentionCall(call.layer.rpartition(".")[0], "kernel", "the source has layers of its own there")

    if (source := source_of(model)) and source.notes.attention:
        paths = {path for path, _ in walk(model)}
        set_source(model, source.with_notes(attention=tuple(map(updated, source.notes.attention))))


def _calls(node: Node, name: str) -> bool:
    return node.op == "call" and node.args[0].module == (name,)


def _is_guarded_call(node: Node, name: str) -> bool:
    return node.op == "if" and any(_calls(inner, name) for inner in node.args[1].nodes)


def _at(parts: Parts, path: Path) -> Any:
    held = parts.members | parts.assigned
    return follow(held[path[0]], path[1:]) if path[0] in held else None


def _source_name(layer: Any) -> str | None:
    origin = origin_of(layer.kernel) if isinstance(layer, nnx.Linear) else None
    return origin.name if origin else None


def _places(parts: Parts, name: str, original: Graph, aliases: Mapping[str, Path]) -> dict[str, Move] | None:
    """Where the source's code looks for each projection. None if that code would not compute what the layer does."""
    attention = _at(parts, (name,))
    if any(isinstance(leaf, Member | Weight) and _reads_from(leaf, name) for leaf in leaves(original)):
        return None  # the source has no layers there
    if attention.dropout_rate and not any(map(_rate_argument, original.nodes)):
        return None
    called = [node.args[0].module for node in original.nodes if node.op == "call"]
    paths = {_source_name(_at(parts, path)): path for path in called}
    by_alias = {path[1]: (alias,) for alias, path in aliases.items() if path[0] == name}

    places = {}
    for projection in PROJECTIONS:
        layer = getattr(attention, projection)
        if projection in by_alias:
            places[projection] = Move(by_alias[projection])
        elif (source_name := _source_name(layer)) and source_name in paths:
            places[projection] = Move(paths[source_name], origin_of(layer.kernel).part)  # type: ignore[union-attr]
        elif projection != "out_proj" or nnx.state(layer):  # it is an `Identity` where the source has none
            return None
    can_join = all(_joined(_at(parts, path), pieces) for path, pieces in _cut_up(attention, places).items())
    return places if can_join else None


def _reads_from(leaf: Member | Weight, name: str) -> bool:
    return any(path[0] == name for path in (leaf.paths if isinstance(leaf, Weight) else [leaf.path]))


def _cut_up(attention: MultiHeadAttention, places: Mapping[str, Move]) -> dict[Path, list[Any]]:
    """For each layer that became several projections, those in order."""
    pieces: dict[Path, list[Any]] = {}
    for projection, move in sorted(places.items(), key=lambda item: item[1]):
        if move.part != WHOLE:
            pieces.setdefault(move.path, []).append(getattr(attention, projection))
    return pieces


def _variables(layer: Any) -> dict[str, nnx.Variable]:
    return {
        path: node
        for path, node in walk(layer)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def _joined(whole: Any, pieces: Sequence[Any]) -> list[tuple[nnx.Variable, np.ndarray]]:
    """The value for each Variable of the unused whole. There are none if the pieces have been treated differently."""
    targets, held = _variables(whole), list(map(_variables, pieces))
    if any(type(piece) is not type(whole) for piece in pieces) or any(own.keys() != targets.keys() for own in held):
        return []
    values = []
    for path, target in targets.items():
        arrays = [own[path].get_value() for own in held]
        if all(array.shape == target.shape and np.array_equal(array, arrays[0]) for array in arrays):
            values.append((target, arrays[0]))  # they share the first factor of an adapter
        elif all(array.ndim and (*array.shape[:-1], array.shape[-1] * len(held)) == target.shape for array in arrays):
            values.append((target, np.concatenate(arrays, -1)))
        else:
            return []
    return values


def _give_back(parts: Parts, name: str, places: Mapping[str, Move]) -> None:
    attention = parts.members.pop(name, None) or parts.assigned.pop(name)
    for path, pieces in _cut_up(attention, places).items():
        for variable, value in _joined(_at(parts, path), pieces):
            variable.set_value(value)

    order = [member for member in parts.arguments["order"] if member != name]
    returned = []
    for projection, (path, part) in places.items():
        if part == WHOLE and len(path) > 1:
            nnx.Pytree.__setattr__(_at(parts, path[:-1]), path[-1], getattr(attention, projection))
        elif part == WHOLE:
            (parts.assigned if path[0] in parts.assigned else parts.members)[path[0]] = getattr(attention, projection)
            returned.append(path[0])
    parts.arguments["order"] = (*dict.fromkeys(name for name in returned if name not in order), *order)
    parts.arguments["used"] -= {name}


def _keep_dropout(parts: Parts, attention: MultiHeadAttention) -> Rate | float:
    """The module takes over the layer's random stream, and a dropout layer its rate."""
    if attention.rngs is not None:
        parts.assigned["rngs"] = attention.rngs
    if not attention.dropout_rate:
        return 0.0
    name = "dropout"
    while name in parts.members | parts.assigned:
        name += "_"
    parts.members[name] = Dropout(attention.dropout_rate, deterministic=True, rngs=nnx.Rngs(dropout=0))
    parts.arguments["order"] += (name,)
    parts.arguments["used"] |= {name}
    return Rate((name,))


def _rate_argument(node: Node) -> str | None:
    operator = operator_of(node)
    return operator.rate if operator and is_random(node) else None


def _without_branches(graph: Graph, branches: Sequence[Node], rate: Rate | float) -> Graph:
    def expanded(node: Node) -> Iterator[Node]:
        if node not in branches:
            yield node
            return
        original = node.args[2]
        for inner in original.nodes:
            yield with_argument(inner, name, rate) if (name := _rate_argument(inner)) else inner
        for value, target in zip(original.output, node.target, strict=True):
            yield Node("identity", (value,), {}, target)

    return prune(graph.replace(nodes=tuple(new for node in graph.nodes for new in expanded(node))))
