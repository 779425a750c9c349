"""Makes one graph of those that several modules have for a method.

The steps that all have stand once. The others go under conditions that tell the variants apart, so that each still
runs exactly its own steps.
"""

import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, names
from converters.ops.python import UNDEFINED
from converters.printing.classes.aligning import MOVE, RESULT, Alignment, Row, Variant, with_ancestors
from converters.printing.lowering.preparing import replaced
from converters.printing.lowering.pruning import pruned
from converters.printing.lowering.types import Type, Varying
from converters.printing.syntax import ANY, Unwritable


class _Condition(NamedTuple):
    name: str
    holds: dict[Variant, bool]
    """For the variants for which it is known."""
    op: str
    args: tuple[Argument, ...]


def count_differences(first: Variant, second: Variant) -> int:
    keys = first.keys, second.keys
    matches = difflib.SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks()
    return sum(map(len, keys)) - 2 * sum(match.size for match in matches)


class Merger:
    """
    Args:
      variants: all that are to become one method.
      members: for each module, the names of the members that it has.
      attributes: for each module, those of its source.
      has_state: as for an `Alignment`.
    """

    def __init__(
        self, variants: Sequence[Variant], members: Sequence[set[str]], attributes: Sequence[Mapping[str, Any]],
        has_state: bool,
    ) -> None:  # fmt: skip
        self._variants, self._members, self._attributes = variants, members, attributes
        self._conditions = [*self._on_arguments(), *self._on_members(), *self._on_attributes()]
        self._serials = itertools.count()
        alignment = Alignment(variants, has_state)
        self.types = alignment.types
        values: dict[str, Argument] = {}
        nodes = self._block(alignment.rows, set(variants), values)
        inputs = dict.fromkeys(name for variant in variants for name in variant.graph.inputs)
        self.graph = pruned(Graph(tuple(inputs), nodes, values[RESULT]))

    def _block(self, rows: list[Row], variants: set[Variant], values: dict[str, Argument]) -> tuple[Node, ...]:
        """`values` has the present value of each name that a row defines, and gains those of these rows."""
        nodes: list[Node] = []
        waiting = dict.fromkeys(rows)
        while waiting:
            ready = (row for row in waiting if row.variants == variants and waiting.keys().isdisjoint(row.after))
            if (row := next(ready, None)) is None:
                condition, taken = self._best_condition(list(waiting), variants)
                nodes += self._branch(condition, taken, variants, values)
                waiting = {row: None for row in waiting if row not in taken}
                continue
            del waiting[row]
            node = replaced(row.node, values)
            if node.op == MOVE:
                values[str(node.target)] = node.args[0]
            else:
                values |= {name: Ref(name) for name in names(node.target)}
                nodes.append(node)
        return tuple(nodes)

    def _branch(
        self, condition: _Condition, rows: list[Row], variants: set[Variant], values: dict[str, Argument]
    ) -> list[Node]:
        inside = {variant for variant in variants if condition.holds[variant]}
        sides = [(side, dict(values)) for side in (inside, variants - inside)]
        blocks = [self._block([row for row in rows if row.variants <= side], side, own) for side, own in sides]
        changed = dict.fromkeys(name for row in rows for name in names(row.node.target))
        outputs = [tuple(own.get(name, UNDEFINED) for name in changed) for _, own in sides]
        values |= {name: Ref(name) for name in changed}  # each variant assigns a name once, so all can share it

        test = Node(condition.op, condition.args, {}, f"%test{next(self._serials)}")
        self.types[str(test.target)] = Type("number", "bool")
        graphs = (Graph((), nodes, output) for nodes, output in zip(blocks, outputs, strict=True))
        return [test, Node("if", (Ref(str(test.target)), *graphs), {}, tuple(changed))]

    def _best_condition(self, rows: list[Row], variants: set[Variant]) -> tuple[_Condition, list[Row]]:
        """The condition, and the rows that can run now, each of which lies on one side of it."""
        best: tuple[tuple, _Condition, list[Row]] | None = None
        for condition in (*self._conditions, *self._invented(rows, variants)):
            if not variants <= condition.holds.keys():
                continue
            inside = {variant for variant in variants if condition.holds[variant]}
            sides, left, taken = (inside, variants - inside), set(rows), list[Row]()
            fitting = [row for row in rows if all(sides) and any(row.variants <= side for side in sides)]
            while new := [row for row in fitting if row in left and left.isdisjoint(row.after)]:
                left.difference_update(new)
            taken = [row for row in rows if row not in left]
            # A row that needs a second condition waits for that, unless one of the others needs the row.
            if exact := {row for row in taken if row.variants in sides}:
                needed = with_ancestors(exact)
                taken = [row for row in taken if row in needed]
            is_mentioned = any(condition.name in repr(row.node) for row in taken)
            score = bool(condition.name), len(exact), len(taken), is_mentioned
            if taken and (best is None or score > best[0]):
                best = score, condition, taken
        if best is None:
            raise Unwritable("its code differs between its calls in a way that their arguments do not tell")
        return best[1:]

    def _on_arguments(self) -> Iterator[_Condition]:
        for name in dict.fromkeys(name for variant in self._variants for name in variant.graph.inputs):
            fixed = {each: each.graph.fixed[name] for each in self._variants if name in each.graph.fixed}
            is_none = {each: False for each in self._variants if name in each.graph.sizes}
            is_none |= {each: value is None for each, value in fixed.items()}
            if not any(value is False for value in fixed.values()):  # a caller may pass None for False
                yield _Condition(name, is_none, "__is__", (Ref(name), None))
            for value in {repr(value): value for value in fixed.values() if isinstance(value, int | str)}.values():
                holds = {each: own == value for each, own in fixed.items()}
                if value is True:
                    yield _Condition(name, holds, "identity", (Ref(name),))
                elif value is not False:
                    yield _Condition(name, holds, "eq", (Ref(name), value))

    def _on_members(self) -> Iterator[_Condition]:
        for name in sorted(set().union(*self._members)):
            holds = {variant: name not in self._members[variant.module] for variant in self._variants}
            yield _Condition(name, holds, "__is__", (Callee((name,)), None))

    def _on_attributes(self) -> Iterator[_Condition]:
        for name in self._attributes[0]:
            setting = Varying(tuple(table.get(name) for table in self._attributes), name)
            own = {variant: setting.values[variant.module] for variant in self._variants}
            if all(isinstance(value, int | float) for value in setting.values):
                yield _Condition(name, {variant: bool(x) for variant, x in own.items()}, "identity", (setting,))
            if all(isinstance(value, str) for value in setting.values):
                for text in dict.fromkeys(setting.values):
                    yield _Condition(name, {variant: x == text for variant, x in own.items()}, "eq", (setting, text))

    def _invented(self, rows: list[Row], variants: set[Variant]) -> Iterator[_Condition]:
        """The last resort is a new argument of the constructor."""
        for inside in (row.variants for row in rows if set(rows).isdisjoint(row.after)):
            flags = {variant.module: variant in inside for variant in variants}
            holds = {variant: flags[variant.module] for variant in variants}
            flag = Varying(tuple(flags.get(module, ANY) for module in range(len(self._members))))
            yield _Condition("", holds, "identity", (flag,))
