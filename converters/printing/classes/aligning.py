"""Finds the steps that several graphs of one method have in common. Each step becomes a row."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from converters.graph.dataflow import is_random
from converters.graph.nodes import Argument, Graph, Node, Ref, leaves, names, substitute
from converters.printing.lowering.rewriter import has_effect
from converters.printing.lowering.types import Type, Varying, joined
from converters.printing.syntax import ANY

MOVE = "move"
"""Gives a name its value, for the variants that have the row."""
RESULT = "%result"

_ANCHORS = ("call", "dot_product_attention", MOVE)
"""Two such nodes are one step, whatever their operands are."""
_AXES_ONLY = ("permute", "size")
"""Their numbers must be equal."""


@dataclasses.dataclass(eq=False)
class Variant:
    """One lowered graph of one module. Its inputs have their written names."""

    module: int
    """Its position among those of the class."""
    graph: Graph
    types: Mapping[str, Type]
    inputs: Mapping[str, str]
    """For each of the stored graph's inputs, the written name."""

    @property
    def keys(self) -> list[str]:
        return [Step(node).key for node in self.graph.walk()]

    @functools.cached_property
    def code(self) -> str:
        """Equal for two variants that do the same."""
        return repr(renumbered(Graph((), self.graph.nodes, self.graph.output))[0])


def renumbered(part: Any) -> tuple[Any, list[str]]:
    """It with a number for each name that it defines, and those names."""
    defined: list[str] = []
    substitute(part, lambda leaf: leaf, lambda name: defined.append(name) or name)  # type: ignore[func-returns-value]
    new = {name: f"#{number}" for number, name in enumerate(defined)}
    return substitute(
        part, lambda x: Ref(new.get(x.name, x.name)) if isinstance(x, Ref) else x, new.__getitem__
    ), defined


class Step:
    """A node, as the operands in which it may differ from another, and a key for all the rest."""

    def __init__(self, node: Node) -> None:
        self.node = node
        plain, self.defined = renumbered(node)
        self._is_operand = list(map(self._may_differ, leaves(plain)))
        self.operands = list(itertools.compress(leaves(node), self._is_operand))
        self.key = repr(self._filled(plain, itertools.repeat(...)))

    def _may_differ(self, leaf: Argument) -> bool:
        if isinstance(leaf, Ref):
            return not leaf.name.startswith("#")
        if isinstance(leaf, bool | None):
            return self.node.op in _ANCHORS
        return isinstance(leaf, int | float) and self.node.op not in _AXES_ONLY

    def _filled(self, node: Node, operands: Iterable[Argument]) -> Node:
        flags, values = iter(self._is_operand), iter(operands)
        return substitute(node, lambda leaf: next(values) if next(flags) else leaf)

    def with_operands(self, operands: Iterable[Argument]) -> Node:
        return self._filled(self.node, operands)


@dataclasses.dataclass(eq=False)
class Row:
    step: Step
    operands: dict[Variant, list[Argument]] = dataclasses.field(default_factory=dict)
    """For each variant that has it."""
    after: set["Row"] = dataclasses.field(default_factory=set)
    """The rows that must run before it."""
    node: Node = dataclasses.field(init=False)
    """With operands that are right for all its variants."""

    @property
    def variants(self) -> set[Variant]:
        return set(self.operands)


def with_ancestors(rows: set[Row]) -> set[Row]:
    """These, and all that must run before them."""
    found, pending = set(rows), list(rows)
    while pending:
        pending += (new := pending.pop().after - found)
        found |= new
    return found


class Alignment:
    """
    Args:
      variants: the graphs. No two of them define the same name.
      has_state: whether any node may depend on what ran before it.
    """

    def __init__(self, variants: Sequence[Variant], has_state: bool) -> None:
        self.rows: list[Row] = []
        self.types: dict[str, Type] = {}
        self._has_state, self._modules = has_state, 1 + max(variant.module for variant in variants)
        self._makers: dict[Argument, Row] = {}
        self._choices: dict[str, tuple[Ref, list[Row]]] = {}
        for variant in variants:
            self._add(variant)
        for row in list(self.rows):
            columns = [dict(zip(row.operands, x, strict=True)) for x in zip(*row.operands.values(), strict=True)]
            row.node = row.step.with_operands(self._operand(row, column) for column in columns)

    def _note_type(self, name: str, type: Type) -> None:
        self.types[name] = joined(self.types.get(name, type), type)

    def _add(self, variant: Variant) -> None:
        graph, values = variant.graph, dict[Argument, Argument]()
        previous: Row | None = None
        ordered: set[Row] = set()
        for name in graph.inputs:
            self._note_type(name, variant.types[name])
        for node in (*graph.nodes, Node(MOVE, (graph.output,), {}, RESULT)):
            step = Step(node)
            operands = [values.get(x, x) for x in step.operands]
            is_ordered = self._has_state or has_effect(node) or any(map(is_random, Graph((), (node,), ()).walk()))
            after = {self._makers[x] for x in operands if x in self._makers} | (ordered if is_ordered else set())
            if (row := self._match(variant, step, operands, after)) is None:
                row = Row(step)
                self.rows.insert(self.rows.index(previous) + 1 if previous else 0, row)
                self._makers |= dict.fromkeys(map(Ref, names(node.target)), row)
            row.operands[variant] = operands
            row.after |= after
            previous, ordered = row, {row} if is_ordered else ordered
            for own, shared in zip(step.defined, row.step.defined, strict=True):
                values[Ref(own)] = Ref(shared)
                self._note_type(shared, variant.types.get(own, Type()))

    def _match(self, variant: Variant, step: Step, operands: list[Argument], after: set[Row]) -> Row | None:
        """The row that is most like this step, among those that can still run after `after`."""
        alike = [row for row in self.rows if row.step.key == step.key and variant not in row.operands]
        earlier = with_ancestors(after) if alike else set()
        scores: dict[Row, tuple[int, int]] = {}
        for row in (row for row in alike if row not in earlier):
            same, other = list[Argument](), list[Argument]()
            for at, operand in enumerate(operands):
                is_same = any(self._agree(variant, operand, each, own[at]) for each, own in row.operands.items())
                (same if is_same else other).append(operand)
            other_values = sum(isinstance(x, Ref) for x in other)
            shares_a_tensor = any(isinstance(x, Ref) and self.types[x.name].kind != "number" for x in same)
            if step.node.op in _ANCHORS or shares_a_tensor or not other_values:
                scores[row] = other_values, len(other)
        return min(scores, key=scores.__getitem__, default=None)

    def _agree(self, variant: Variant, operand: Argument, other: Variant, theirs: Argument) -> bool:
        return self._stands_for(theirs, operand, variant) or self._stands_for(operand, theirs, other)

    def _stands_for(self, shared: Argument, own: Argument, variant: Variant) -> bool:
        """Whether `shared` is `own` in this variant. An argument that was None then is None, and so for a size."""
        value, made = shared, self._makers.get(shared)
        if isinstance(shared, Ref) and not isinstance(own, Ref):
            value = variant.graph.fixed.get(shared.name, shared)
            if made and made.step.node.op == "size" and len(made.step.node.args) == 2:
                x, axis = made.step.node.args
                shape = variant.types[x.name].shape if isinstance(x, Ref) and x.name in variant.graph.sizes else None
                value = (shape[axis] if shape and isinstance(axis, int) and axis < len(shape) else None) or shared
        return repr(value) == repr(own)

    def _operand(self, row: Row, values: dict[Variant, Argument]) -> Argument:
        """One argument that has each variant's value."""
        refs = [value for value in values.values() if isinstance(value, Ref)]
        for variant, value in values.items():
            values[variant] = next((ref for ref in refs if self._stands_for(ref, value, variant)), value)
            if made := self._makers.get(values[variant]):
                made.operands.setdefault(variant, next(iter(made.operands.values())))
        groups: dict[str, list[Variant]] = {}
        for variant, value in values.items():
            groups.setdefault(repr(value), []).append(variant)
        if len(groups) == 1:
            return next(iter(values.values()))

        by_module = {variant.module: value for variant, value in values.items()}
        if all(type(x) in (int, float) and x == by_module[variant.module] for variant, x in values.items()):
            return Varying(tuple(by_module.get(module, ANY) for module in range(self._modules)))

        key = repr(sorted((text, sorted(map(id, group))) for text, group in groups.items()))
        if key not in self._choices:
            choice = Ref(f"%choice{len(self._choices)}")
            self._choices[key] = choice, [self._move(choice, values[group[0]], group, row) for group in groups.values()]
        choice, moves = self._choices[key]
        row.after.update(moves)
        return choice

    def _move(self, choice: Ref, value: Argument, variants: list[Variant], user: Row) -> Row:
        move = Row(Step(Node(MOVE, (value,), {}, choice.name)), {variant: [value] for variant in variants})
        move.node, move.after = move.step.node, {self._makers[value]} if value in self._makers else set()
        self.rows.insert(self.rows.index(user), move)
        constant = Type("none") if value is None else Type("number", type(value).__name__)
        self._note_type(choice.name, self.types[value.name] if isinstance(value, Ref) else constant)
        return move
