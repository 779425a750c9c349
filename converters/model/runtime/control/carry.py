"""What a compiled loop passes from one turn to the next."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from converters.model.runtime.control.forms import Form, describe, form_of, is_same
from converters.model.runtime.control.numbers import NeedsValue, Scheduled, Turns, at_turn, is_on_host, is_scheduled
from converters.model.runtime.handles import Handle, unwrap
from converters.ops.dtypes import narrow
from converters.ops.python import UNDEFINED


class Carried:
    """One tensor, number or constant in a loop's state. It is carried in one of three ways.

    A constant, such as None, must stay as it is. A counter is worked out on the host, as long as it depends on nothing
    traced. All else is an array in the carry of the scan.
    """

    def __init__(self, first: Any, may_be_counter: bool) -> None:
        self.first = first
        self.form: Form | None = form_of(first)
        self.is_counter = may_be_counter and is_on_host(first)
        self._history = [unwrap(first, Handle.snapshot)] if self.is_counter else []
        self._update: Any = None
        """A counter's value at the end of each turn."""

    @property
    def is_array(self) -> bool:
        return self.form is not None and not self.is_counter

    def first_array(self) -> Array | None:
        return self.to_array(self.first)

    def to_array(self, value: Any) -> Array | None:
        return self.form.to_array(value) if self.form and self.is_array else None

    def before(self, turn: int) -> Any:
        """A counter's value at the start of a turn."""
        while len(self._history) <= turn:
            self._history.append(at_turn(self._update, len(self._history) - 1))
        return self._history[turn]

    def enter(self, array: Array | None, turns: Turns) -> Any:
        """What the body gets."""
        if self.is_counter:
            return Scheduled(turns, self.before)
        return self.first if self.form is None else self.form.from_array(array)  # type: ignore[arg-type]

    def learn(self, result: Any, turns: Turns, is_read: bool) -> bool:
        """Takes what a trial of the body returned. Returns whether that calls for another trial."""
        form = form_of(result)
        if form is None and is_same(result, self.first):
            return False
        if form is not None and form != self.form and (self.first is UNDEFINED or not is_read):
            self.first, self.form, self.is_counter = UNDEFINED, form, False  # a placeholder, which the body replaces
            return True
        if form is None or form != self.form:
            raise NeedsValue(
                f"a loop turns {describe(self.first)} into {describe(result)}, so its result depends on the iteration "
                "at which it stops"
            )
        self.form = form  # it has the layout that the body prefers
        if not self.is_counter:
            return False
        self._update = unwrap(result, Handle.snapshot)
        self.is_counter = is_scheduled(result, turns)
        return not self.is_counter

    def leave(self, array: Array | None, taken: int | Array, limit: int) -> Any:
        """The value after the loop has `taken` so many turns, out of at most `limit`."""
        if self.form is None:
            return self.first
        if not self.is_counter:
            return self.form.from_array(array)  # type: ignore[arg-type]
        if isinstance(taken, int):
            return unwrap(self.before(taken), Handle.snapshot)
        table = narrow(np.stack([unwrap(self.before(turn)) for turn in range(limit + 1)]), "A counter")
        return self.form.from_array(jax.lax.dynamic_index_in_dim(jnp.asarray(table), taken, keepdims=False))
