"""Numbers that are no constants while JAX traces.

A `TracedNumber` comes from a tensor, so only the device will know it. A `Scheduled` value follows from a loop's index,
so the host can work it out for every turn. That keeps Python's exact arithmetic, lets indices be checked, and tells how
many turns a `while` loop takes.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from converters.common.errors import ConversionError
from converters.common.trees import nested_map
from converters.model.runtime.handles import Handle, unwrap
from converters.model.runtime.layout import array_in
from converters.ops.arguments import is_symbolic
from converters.ops.dtypes import narrow

_MAX_SCHEDULED_SIZE = 64
"""A scheduled tensor is stored once for each turn, so it must be small."""


class NeedsValue(ConversionError):
    """The source's code does something that JAX's control flow cannot express."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, and that is not known under `jit`. "
            "Call the model without `jit`, or use `outputs=` to end it before this step."
        )


class TracedNumber(Handle):
    """A Python number of the source's code, held as a traced array without axes."""


@dataclasses.dataclass(eq=False)
class Turns:
    """The turns of one compiled loop."""

    count: int
    current: Int[Array, ""]


class Scheduled:
    """A number or a small tensor whose value at each turn is `at(turn)`."""

    def __init__(self, turns: Turns, at: Callable[[int], Any]) -> None:
        self.turns = turns
        self.at = functools.cache(at)

    def __iter__(self) -> "Iterator[Scheduled]":
        """Lets a node unpack a scheduled list."""
        for position in range(len(self.at(0))):
            yield Scheduled(self.turns, functools.partial(self._item, position))

    def _item(self, position: int, turn: int) -> Any:
        return self.at(turn)[position]

    def __bool__(self) -> bool:
        raise NeedsValue("its result depends on the iteration of a loop")

    def values(self) -> list[Any]:
        return [self.at(turn) for turn in range(self.turns.count)]

    def traced(self) -> Handle:
        """The value at the current turn, looked up in a table."""
        table = narrow(np.stack(unwrap(self.values())), "A counter")
        value = jax.lax.dynamic_index_in_dim(jnp.asarray(table), self.turns.current, keepdims=False)
        return Handle(value) if isinstance(self.at(0), Handle) else TracedNumber(value)


def at_turn(value: Any, turn: int) -> Any:
    return value.at(turn) if isinstance(value, Scheduled) else value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or is_symbolic(value)


def is_on_host(value: Any) -> bool:
    """Whether it is a Python number, or a small tensor that is not traced."""
    if isinstance(value, Handle):
        return value.is_concrete and value.shape_and_dtype().size <= _MAX_SCHEDULED_SIZE
    return is_number(value)


def is_scheduled(value: Any, turns: Turns) -> bool:
    """Whether the host can tell it for each of these turns."""
    return value.turns is turns if isinstance(value, Scheduled) else is_on_host(value)


def is_traced(value: Any) -> bool:
    """Whether Python cannot read it. A tracer of `jax.grad` outside `jit` can be read."""
    if not isinstance(value, Handle) or value.is_concrete:
        return False
    array = array_in(value.stored())
    return isinstance(array, jax.core.Tracer) and array.to_concrete_value() is None


def as_traced(nest: Any) -> Any:
    """`nest` with each scheduled value replaced by its value at the current turn."""
    return nested_map(lambda leaf: leaf.traced() if isinstance(leaf, Scheduled) else leaf, nest)


def as_condition(value: Any) -> Array:
    """A number or a tensor of one element, as the boolean that JAX's control flow takes."""
    return jnp.asarray(unwrap(as_traced(value))).reshape(()).astype(bool)
