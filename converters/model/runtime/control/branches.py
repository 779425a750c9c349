"""`if`: Python's own while the condition is known, and `lax.cond` when it is traced."""

import functools
import warnings
from typing import TYPE_CHECKING, Any

import jax

from converters.common.errors import ConversionWarning, InputError
from converters.common.trees import nested_map
from converters.graph.nodes import Graph, Node
from converters.model.runtime.control.forms import Form, describe, form_of, is_same, leaves_of, nesting_of, with_leaves
from converters.model.runtime.control.numbers import (
    NeedsValue,
    Scheduled,
    as_condition,
    at_turn,
    is_on_host,
    is_scheduled,
    is_traced,
)
from converters.model.runtime.control.operators import SKIPPED_CHECK
from converters.model.runtime.control.surroundings import Surroundings
from converters.model.runtime.handles import Handle, unwrap
from converters.ops.python import UNDEFINED

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame


def run_branch(frame: "Frame", node: Node) -> Any:
    condition, (then, otherwise) = frame.evaluate(node.args[0]), node.blocks
    if not (isinstance(condition, Scheduled) or is_traced(condition)):
        return frame.block(then if unwrap(condition) else otherwise)

    surroundings = Surroundings(frame, node)
    trials = [_Trial(surroundings, block) for block in node.blocks]
    if any(trial.refusal for trial in trials):
        return _skip_check(frame, condition, *trials)
    if any(trial.items_seen != len(surroundings.assigned) for trial in trials):
        trials = [_Trial(surroundings, block) for block in node.blocks]

    first, second = _nested_alike(*(trial.results for trial in trials))
    pairs = list(zip(leaves_of(first), leaves_of(second), strict=True))
    merged = [_merge(condition, *pair, surroundings) for pair in pairs]

    def branch(block: Graph, nest: Any) -> Any:
        with surroundings.traced() as inner:
            results = _nested_alike((inner.block(block), surroundings.items()), nest)[0]
            leaves = zip(merged, leaves_of(results), strict=True)
            return [form.to_array(leaf) for form, leaf in leaves if isinstance(form, Form)], surroundings.arrays()

    branches = functools.partial(branch, then, first), functools.partial(branch, otherwise, second)
    arrays, changed = jax.lax.cond(as_condition(condition), *branches)

    remaining = iter(arrays)
    leaves = [form.from_array(next(remaining)) if isinstance(form, Form) else form for form in merged]
    output, items = with_leaves(first, leaves)
    surroundings.put(items, changed)
    for leaf, pair in zip(leaves, pairs, strict=True):
        for twin in filter(surroundings.owns, pair):
            if isinstance(leaf, Handle) and leaf is not twin:
                leaf.may_be(twin)
    return output


class _Trial:
    """Traces a branch, to see what it returns and changes. The arrays in its `results` must not be read."""

    def __init__(self, surroundings: Surroundings, block: Graph) -> None:
        self.block = block
        self.refusal: InputError | None = None
        self.items_seen = 0

        def trace() -> None:
            with surroundings.traced() as inner:
                output = inner.block(block)
                surroundings.note_changes()
                self.results = nested_map(lambda leaf: leaf, (output, surroundings.items()))
                self.items_seen = len(surroundings.assigned)

        try:
            jax.eval_shape(trace)
        except InputError as error:
            self.refusal = error


def _skip_check(frame: "Frame", condition: Any, then: _Trial, otherwise: _Trial) -> Any:
    """A branch that raises is a check of the inputs. Compiled code cannot raise, so the other branch runs."""
    if then.refusal and otherwise.refusal:
        raise then.refusal
    passes_when = then.refusal is None
    if not isinstance(condition, Scheduled):
        warnings.warn(f"{frame.place()}: {SKIPPED_CHECK}", ConversionWarning, stacklevel=1)
    elif any(bool(unwrap(value)) != passes_when for value in condition.values()):
        raise NeedsValue("a check fails in some iteration of a loop")
    return frame.block(then.block if passes_when else otherwise.block)


def _nested_alike(first: Any, second: Any) -> tuple[Any, Any]:
    """A result that one branch leaves undefined gets the nesting that the other gives it."""
    if first is UNDEFINED:
        return nested_map(lambda leaf: UNDEFINED, second), second
    if second is UNDEFINED:
        return first, nested_map(lambda leaf: UNDEFINED, first)
    if type(first) is type(second) is tuple and len(first) == len(second) > 0:
        firsts, seconds = zip(*map(_nested_alike, first, second), strict=True)
        return firsts, seconds
    if nesting_of(first) != nesting_of(second):
        raise NeedsValue("a tensor's value decides how many results it has")
    return first, second


def _merge(condition: Any, first: Any, second: Any, surroundings: Surroundings) -> Any:
    """The result if it can be told without `lax.cond`, and otherwise its `Form`."""
    if is_same(first, second):
        return first
    if first is UNDEFINED or second is UNDEFINED:
        defined = second if first is UNDEFINED else first
        is_made_inside = isinstance(defined, Handle) and not is_on_host(defined)
        return form_of(defined) if is_made_inside else defined

    form = form_of(first)
    if form is None or form != form_of(second):
        raise NeedsValue(f"a tensor's value decides between {describe(first)} and {describe(second)}")
    if not isinstance(condition, Scheduled) or surroundings.holds_written((first, second)):
        return form
    if not (is_scheduled(first, condition.turns) and is_scheduled(second, condition.turns)):
        return form
    if_true, if_false = unwrap((first, second), Handle.snapshot)
    return Scheduled(condition.turns, lambda turn: at_turn(if_true if unwrap(condition.at(turn)) else if_false, turn))
