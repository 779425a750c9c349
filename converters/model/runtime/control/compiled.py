"""The remaining turns of a loop, as a `lax.scan` or a `lax.while_loop`."""

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from converters.common.errors import ConversionError
from converters.graph.nodes import Graph, Node, Ref, reads
from converters.model.runtime.control import bounds
from converters.model.runtime.control.carry import Carried
from converters.model.runtime.control.forms import form_of, leaves_of, nesting_of, with_leaves
from converters.model.runtime.control.lists import GrowingList, rows_of
from converters.model.runtime.control.numbers import (
    NeedsValue,
    Scheduled,
    TracedNumber,
    Turns,
    as_condition,
    as_traced,
    is_scheduled,
    is_traced,
)
from converters.model.runtime.control.surroundings import Surroundings
from converters.model.runtime.handles import Handle, unwrap
from converters.model.runtime.run import MAX_TURNS, TOO_MANY_TURNS
from converters.ops.promotion import integer
from converters.ops.registry import pure_form

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

_GROWS = frozenset({"append", "extend", "add_", "array_write"})
_MAX_TRIALS = 12


class State(NamedTuple):
    """The carry of the scan."""

    turn: Int[Array, ""]
    going: Bool[Array, ""]
    carried: list[Array | None]
    surroundings: Any


class Outcome(NamedTuple):
    """What one trace of the body gave."""

    turns: Turns
    values: dict[str, Any]
    going: Any
    inputs: list[Any]
    outputs: list[Any]
    added: list[list[Any]]
    """To each list that grows."""


class CompiledLoop:
    """Its variables are the carried values, the last item of each growing list, and the places that it assigns."""

    def __init__(self, frame: "Frame", node: Node, start: int, carried: Sequence[Any]) -> None:
        self.frame, self.start = frame, start
        self.body: Graph = node.args[3]
        self.given = list(carried)
        self.surroundings = Surroundings(frame, node, tuple(carried))
        self.growing = self._growing_lists()
        self.kept = {index for index, value in enumerate(carried) if self._is_growing(value)}
        """The carried values that stay the same object, though the body may change it in place."""
        self.growth: list[int | None] = [None] * len(self.growing)
        self.has_counters = True
        self.is_sure_to_run = False
        self._start_over()

    def _growing_lists(self) -> list[list]:
        outside = self.frame.values | dict(zip(self.body.inputs[1:], self.given, strict=True))
        made_inside = {name for node in self.body.walk() for name in leaves_of(node.target)}
        targets = [node.args[0] for node in self.body.walk() if node.op in _GROWS]
        found = [outside.get(ref.name) for ref in targets if isinstance(ref, Ref) and ref.name not in made_inside]
        return list({id(value): value for value in found if isinstance(value, list)}.values())

    def _is_growing(self, value: Any) -> bool:
        return any(value is items for items in self.growing)

    def _variables(self, carried: Sequence[Any], lasts: Sequence[list]) -> list[Any]:
        moving = [() if index in self.kept else value for index, value in enumerate(carried)]
        return [*moving, *lasts, *self.surroundings.items()]

    def _start_over(self) -> None:
        self.first = self._variables(self.given, [items[-1:] for items in self.growing])
        in_place = (node for node in self.body.walk() if pure_form(node.op) != node.op)
        written = self._of_each_leaf({name for node in in_place for name in reads(node.args[:1])}, others=False)
        pairs = zip(leaves_of(self.first), written, strict=True)
        self.carried = [Carried(leaf, self.has_counters and not is_written) for leaf, is_written in pairs]

    def _of_each_leaf(self, names: Collection[str], others: bool) -> list[bool]:
        """For each tensor or number in the variables: whether the body gets it under one of these names."""
        flags = [name in names for name in self.body.inputs[1:]]
        flags += [others] * (len(self.first) - len(flags))
        return [flag for flag, value in zip(flags, self.first, strict=True) for _ in leaves_of(value)]

    def run_counted(self, count: int | None) -> list[Any]:
        """For a loop that could also be unrolled. It raises unless the host can tell the number of turns."""
        self.is_sure_to_run = True
        outcome = self._settle()
        if not is_scheduled(outcome.going, outcome.turns):
            raise NeedsValue("a loop stops on a tensor's value")
        length = self._bound(outcome, count)
        if length is None:
            raise ConversionError(TOO_MANY_TURNS)

        def step(state: State, _: None) -> tuple[State, list]:
            return self._step(state, length)

        state, added = jax.lax.scan(step, self._first_state(True), length=length)
        for items, stacks in zip(self.growing, added, strict=True):
            items.extend(self._new_items(items, stacks, length))
        return self._finish(state, length, length)

    def run_until(self, count: Any, going: Any) -> list[Any]:
        """For a loop that stops on a traced value."""
        if self.growing:
            raise NeedsValue("the length of a list depends on the iteration at which a loop stops")
        limit = None if is_traced(count) else count
        length = self._bound(self._settle(), limit)
        if length is None:
            self.has_counters = False
            self._start_over()
            self._settle()

        def goes_on(state: State) -> Bool[Array, ""]:
            return state.going if count is None else state.going & (self.start + state.turn < unwrap(count))

        def step(state: State) -> State:
            return self._step(state, length or 0)[0]

        # Without the checkpoint, the gradient would store the weights that the branch reads once for each turn.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step_or_wait(state: State, _: None) -> tuple[State, None]:
            return jax.lax.cond(goes_on(state), step, lambda same: same, state), None

        if length is not None:
            state, _ = jax.lax.scan(step_or_wait, self._first_state(going), length=length)
        elif self.frame.run.optional_loops:
            # Its condition may be known once the loop around it is unrolled, and then it has gradients.
            raise NeedsValue("a loop inside another has no bound")
        else:
            state = jax.lax.while_loop(goes_on, step, self._first_state(going))
        return self._finish(state, state.turn, length or 0)

    def _bound(self, outcome: Outcome, count: int | None) -> int | None:
        """The largest number of turns that can remain."""
        remaining = None if count is None else count - self.start
        may_go_on = bounds.may_go_on(self.body, outcome.values, outcome.turns)
        if may_go_on is not bounds.always:
            for turn in range(min(remaining or MAX_TURNS, MAX_TURNS)):
                if not may_go_on(turn):
                    return turn + 1
        return remaining if remaining is not None and remaining <= MAX_TURNS else None

    def _first_state(self, going: Any) -> State:
        arrays = [each.first_array() for each in self.carried]
        return State(jnp.zeros((), integer()), as_condition(going), arrays, self.surroundings.arrays())

    def _settle(self) -> Outcome:
        """Traces the body until it is known what it changes, and which values are counters."""
        outcomes: list[Outcome] = []
        found_changes: list[bool] = []

        def trial() -> None:
            state = self._first_state(True)
            with self.surroundings.traced() as inner:
                outcomes.append(self._turn(inner, state, count=1))
                found_changes.append(self.surroundings.note_changes())

        for _ in range(_MAX_TRIALS):
            jax.eval_shape(lambda: trial())  # a new function each time, or JAX would answer from its cache
            outcome = outcomes[-1]
            kept = self.kept | {index for index in range(len(self.given)) if self._is_kept(outcome, index)}
            if found_changes[-1] or kept != self.kept:
                self.kept = kept
                self._start_over()
            elif not self._learn(outcome):
                return outcome
        raise NeedsValue("the state of a loop takes another form at each iteration")

    def _is_kept(self, outcome: Outcome, index: int) -> bool:
        return outcome.outputs[index] is outcome.inputs[index] and outcome.inputs[index] != ()

    def _learn(self, outcome: Outcome) -> bool:
        """Returns whether another trial is needed."""
        if nesting_of(outcome.outputs) != nesting_of(self.first):
            raise NeedsValue("the number of values in a loop's state depends on the iteration at which it stops")
        if self.surroundings.holds_written((outcome.outputs, outcome.added)):
            raise NeedsValue("a loop keeps a tensor that a later iteration overwrites")
        self.growth = [len(items) for items in outcome.added]
        were_read = self._of_each_leaf(set(reads(self.body)), others=True)
        results = zip(self.carried, leaves_of(outcome.outputs), were_read, strict=True)
        surprises = [each.learn(result, outcome.turns, is_read) for each, result, is_read in results]
        return any(surprises)

    def _turn(self, inner: "Frame", state: State, count: int) -> Outcome:
        turns = Turns(count, state.turn)
        leaves = [each.enter(array, turns) for each, array in zip(self.carried, state.carried, strict=True)]
        inputs = with_leaves(self.first, leaves)
        carried, lasts, items = self._split(inputs)
        self.surroundings.put(items, state.surroundings)

        stand_ins = [
            GrowingList(turns, len(items), last, growth)
            for items, last, growth in zip(self.growing, lasts, self.growth, strict=True)
        ]
        replaced = {id(items): stand_in for items, stand_in in zip(self.growing, stand_ins, strict=True)}
        inner.values = {name: replaced.get(id(value), value) for name, value in inner.values.items()}
        for index in self.kept:
            carried[index] = replaced.get(id(self.given[index]), self.given[index])

        before = [(leaf, dict(vars(leaf))) for leaf in leaves if isinstance(leaf, Handle)]
        inner.bind(self.body.inputs, (self._index(turns), *carried))
        going, *results = inner.block(self.body)

        if any(results[index] is not carried[index] for index in self.kept):
            raise NeedsValue("a loop replaces a list that it appends to")
        for stand_in in stand_ins:
            stand_in.check_distances()
        new_lasts = [stand_in.items[-1:] if last else [] for stand_in, last in zip(stand_ins, lasts, strict=True)]
        outputs = self._variables(results, new_lasts)
        if not any(new is old and old != () for new, old in zip(outputs[: len(carried)], inputs, strict=False)):
            was_written = any(leaf.has_changed_from(state) for leaf, state in before)
            if was_written or list(map(id, leaves_of(inputs))) != list(map(id, leaves)):
                raise NeedsValue("a loop changes its state in place and then replaces it")
        return Outcome(turns, inner.values, going, inputs, outputs, [stand_in.added for stand_in in stand_ins])

    def _split(self, variables: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end_of_carried = len(self.given)
        end_of_lasts = end_of_carried + len(self.growing)
        return variables[:end_of_carried], variables[end_of_carried:end_of_lasts], variables[end_of_lasts:]

    def _index(self, turns: Turns) -> Scheduled | TracedNumber:
        if self.has_counters:
            return Scheduled(turns, lambda turn: self.start + turn)
        return TracedNumber(self.start + turns.current)

    def _step(self, state: State, count: int) -> tuple[State, list]:
        with self.surroundings.traced() as inner:
            self.last = outcome = self._turn(inner, state, count)
            carried = [each.to_array(leaf) for each, leaf in zip(self.carried, leaves_of(outcome.outputs), strict=True)]
            added = [[_to_array(leaf, outcome.turns) for leaf in leaves_of(items)] for items in outcome.added]
            going = state.going if self.is_sure_to_run else as_condition(outcome.going)
            return State(state.turn + 1, going, carried, self.surroundings.arrays()), added

    def _new_items(self, items: list, stacks: list[Array | None], length: int) -> list[Any]:
        """What all turns added to one list."""
        added = next(added for other, added in zip(self.growing, self.last.added, strict=True) if other is items)
        columns = []
        for leaf, stack in zip(leaves_of(added), stacks, strict=True):
            if stack is None:
                columns.append(leaf.values() if isinstance(leaf, Scheduled) else [leaf] * length)
            elif isinstance(leaf, Handle) and not isinstance(leaf, TracedNumber):
                columns.append(rows_of(stack))
            else:
                columns.append([TracedNumber(number) for number in stack])
        return [item for turn in range(length) for item in with_leaves(added, (column[turn] for column in columns))]

    def _finish(self, state: State, taken: int | Array, limit: int) -> list[Any]:
        leaves = [each.leave(array, taken, limit) for each, array in zip(self.carried, state.carried, strict=True)]
        carried, _, items = self._split(with_leaves(self.first, leaves))
        self.surroundings.put(items, state.surroundings)
        for leaf, result in zip(leaves, leaves_of(self.last.outputs), strict=True):
            if isinstance(leaf, Handle) and self.surroundings.owns(result):
                leaf.may_be(result)
        return [self.given[index] if index in self.kept else value for index, value in enumerate(carried)]


def _to_array(item: Any, turns: Turns) -> Array | None:
    """None for an item that the host knows."""
    if form_of(item) is None or is_scheduled(item, turns):
        return None
    return as_traced(item).read()
