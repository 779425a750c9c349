"""Makes one method of the code that several modules have for it.

Statements that are equal but for their numbers are written once. The others go under conditions that tell the modules
apart, so that each module still runs exactly its own statements, in their order.
"""

import ast
import dataclasses
import difflib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from converters.graph.nodes import Graph
from converters.printing.classes.parameters import Parameters, Use
from converters.printing.classes.specs import ANY, Constant
from converters.printing.syntax import Unwritable, attribute, code, is_number, mapped, negated, nodes_in, outline


@dataclasses.dataclass(eq=False)
class Variant:
    """One graph of one module."""

    module: int
    """Its position among those of the class."""
    graph: Graph
    parameters: Mapping[str, str]
    """The written name of each input."""
    statements: list[ast.stmt]
    is_exact: bool = False
    """The module has another graph for this method, so its numbers cannot be the module's attributes."""

    @property
    def keys(self) -> list[str]:
        return [ast.dump(each) if self.is_exact else outline(each) for each in self.statements]


class _Row(NamedTuple):
    key: str
    statements: dict[Variant, ast.stmt]


class _Condition(NamedTuple):
    name: str
    holds: dict[Variant, bool]
    """For the variants for which it is known."""
    write: Callable[[], Any]
    is_of_argument: bool = False


def count_differences(first: Sequence[str], second: Sequence[str]) -> int:
    matches = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return len(first) + len(second) - 2 * sum(match.size for match in matches)


def _aligned(variants: Sequence[Variant]) -> list[_Row]:
    rows: list[_Row] = []
    known: dict[tuple[str, ...], list[_Row]] = {}
    for variant in variants:
        keys = tuple(variant.keys)
        if keys not in known:
            old, rows, own = rows, [], known.setdefault(keys, [])
            matcher = difflib.SequenceMatcher(None, [row.key for row in old], keys, autojunk=False)
            for tag, start, end, first, last in matcher.get_opcodes():
                new = [] if tag == "equal" else [_Row(key, {}) for key in keys[first:last]]
                own += old[start:end] if tag == "equal" else new
                rows += [*old[start:end], *new]
        for row, statement in zip(known[keys], variant.statements, strict=True):
            row.statements[variant] = statement
    return rows


class Merger:
    """
    Args:
      variants: all that are to become one method.
      members: for each module, the names of the members that it has.
      parameters: those of the class's constructor.
    """

    def __init__(self, variants: Sequence[Variant], members: Sequence[set[str]], parameters: Parameters) -> None:
        self.variants, self.members, self.parameters = variants, members, parameters
        self.conditions = [*self._on_arguments(), *self._on_members(), *self._on_attributes()]
        self.assigned: dict[Variant, set[str]] = {}

    def statements(self) -> list[ast.stmt]:
        self.assigned = {variant: set() for variant in self.variants}
        return self._block(_aligned(self.variants), set(self.variants))

    def _block(self, rows: list[_Row], variants: set[Variant]) -> list[ast.stmt]:
        written: list[ast.stmt] = []
        while rows:
            if rows[0].statements.keys() == variants:
                written.append(self._statement(rows[0]))
                rows = rows[1:]
                continue
            run = list(itertools.takewhile(lambda row: row.statements.keys() != variants, rows))
            condition, count = self._best_condition(run, variants)
            inside = {variant for variant in variants if condition.holds[variant]}
            test = condition.write()
            sides = [
                self._block([row for row in run[:count] if row.statements.keys() <= side], side)
                for side in (inside, variants - inside)
            ]
            if not sides[0]:
                test, sides = negated(test), sides[::-1]
            if sides[1] and isinstance(sides[0][-1], ast.Return):
                written += [ast.If(test, sides[0], []), *sides[1]]
            else:
                written.append(ast.If(test, *sides))
            rows = rows[count:]
        return written

    def _best_condition(self, run: list[_Row], variants: set[Variant]) -> tuple[_Condition, int]:
        """The condition, and the number of rows each of which lies on one side of it."""
        first = set(run[0].statements)
        best: tuple[tuple, _Condition] | None = None
        for condition in (*self.conditions, *self._invented(first, variants)):
            is_changed = condition.is_of_argument and any(condition.name in self.assigned[each] for each in variants)
            if is_changed or not variants <= condition.holds.keys():
                continue
            inside = {variant for variant in variants if condition.holds[variant]}
            mixed = (at for at, row in enumerate(run) if len({each in inside for each in row.statements}) != 1)
            rows = run[: next(mixed, len(run))]
            if rows and inside and inside != variants:
                is_exact = first in (inside, variants - inside)
                is_mentioned = any(condition.name in row.key for row in rows)
                score = bool(condition.name), len(rows), is_exact, is_mentioned
                best = (score, condition) if best is None or score > best[0] else best
        if best is None:
            raise Unwritable("its code differs between its calls in a way that their arguments do not tell")
        return best[1], best[0][1]

    def _on_arguments(self) -> Iterator[_Condition]:
        inputs = {name: written for variant in self.variants for name, written in variant.parameters.items()}
        for name, written in inputs.items():
            fixed = {each: each.graph.fixed[name] for each in self.variants if name in each.graph.fixed}
            is_none = {each: False for each in self.variants if name in each.graph.sizes}
            is_none |= {each: value is None for each, value in fixed.items()}
            yield _Condition(written, is_none, partial(code, "x is None", x=ast.Name(written)), True)
            for value in {repr(value): value for value in fixed.values() if isinstance(value, int | str)}.values():
                template = "x" if value is True else "not x" if value is False else "x == value"
                holds = {each: own == value or (value is False and own is None) for each, own in fixed.items()}
                yield _Condition(written, holds, partial(code, template, x=ast.Name(written), value=value), True)

    def _on_members(self) -> Iterator[_Condition]:
        for name in sorted(set().union(*self.members)):
            holds = {variant: name in self.members[variant.module] for variant in self.variants}
            yield _Condition(name, holds, partial(code, "x is not None", x=attribute(code("self"), name)))

    def _on_attributes(self) -> Iterator[_Condition]:
        tables = self.parameters.attributes
        for name in tables[0]:
            values = tuple(table.get(name) for table in tables)
            if all(isinstance(value, int | float) for value in values):
                holds = {variant: bool(values[variant.module]) for variant in self.variants}
                yield _Condition(name, holds, partial(self.parameters.setting, name, values))
            for text in dict.fromkeys(values) if all(isinstance(value, str) for value in values) else ():
                holds = {variant: values[variant.module] == text for variant in self.variants}
                yield _Condition(name, holds, partial(self._has_setting, name, values, text))

    def _has_setting(self, name: str, values: tuple, text: Any) -> Any:
        return code("x == text", x=self.parameters.setting(name, values), text=text)

    def _invented(self, inside: set[Variant], variants: set[Variant]) -> Iterator[_Condition]:
        """The last resort is a new argument of the constructor."""
        flags = {variant.module: variant in inside for variant in variants}
        if all(flags[variant.module] == (variant in inside) for variant in variants):
            values = tuple(flags.get(module, ANY) for module in range(len(self.members)))
            holds = {variant: variant in inside for variant in variants}
            yield _Condition("", holds, lambda: self.parameters.flag(values, "is_variant", in_method=True))

    def _statement(self, row: _Row) -> ast.stmt:
        """Its numbers are literals, or attributes that the constructor sets."""
        numbers: dict[int, list[Any]]
        numbers = {each.module: [x for x in nodes_in(own) if is_number(x)] for each, own in row.statements.items()}
        statement, positions = next(iter(row.statements.values())), itertools.count()
        hints = {id(x.value): x.arg for x in nodes_in(statement) if isinstance(x, ast.keyword)}
        for variant, own in row.statements.items():
            targets = (
                x.targets[0] if isinstance(x, ast.Assign) else x.target
                for x in nodes_in(own)
                if isinstance(x, ast.Assign | ast.For)
            )
            self.assigned[variant] |= {x.id for x in nodes_in(list(targets)) if isinstance(x, ast.Name)}

        def change(node: ast.AST) -> Any:
            if not is_number(node):
                return None
            at, role = next(positions), getattr(node, "role", "")
            values = tuple(
                numbers[module][at].value if module in numbers else ANY for module in range(len(self.members))
            )
            hint = hints.get(id(node)) or ("size" if role else "constant")
            return self.parameters.expression(Use(values, Constant(None, role, hint)))

        return mapped(statement, change)
