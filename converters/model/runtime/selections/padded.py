"""A tensor with an axis whose length only the device knows, and that length."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from converters.model.runtime.control.numbers import TracedNumber
from converters.model.runtime.handles import Handle
from converters.ops.arguments import along, unknown_size
from converters.ops.indexing import spoiled_unless
from converters.ops.promotion import is_inexact


class Count(TracedNumber):
    """A length from 0 to `capacity`. `origin` names the step that selected, for errors."""

    def __init__(self, value: Int[Array, ""], capacity: int, origin: str) -> None:
        super().__init__(value)
        self.value, self.capacity, self.origin = value, capacity, origin

    def refuse(self) -> NoReturn:
        raise unknown_size(self.origin)


class Selection(Handle):
    """Only the first `count` places on `axis` are real. Code that does not know this cannot read it at all.

    The padding is set anew after each step, to 1 in floats and to 0 in indices and masks. So whatever a step makes of
    it, such as `1 / 0`, reaches neither the next step nor a gradient.
    """

    def __init__(self, array: Array, axis: int, count: Count) -> None:
        super().__init__(None)
        self.axis, self.count = axis % array.ndim, count
        self.padded = jnp.asarray(array)
        self.padded = self.filled_with(int(is_inexact(array.dtype)))

    @property
    def is_real(self) -> Bool[Array, "..."]:
        """It broadcasts against `padded`."""
        return along(jnp.arange(self.count.capacity) < self.count.value, self.axis, self.padded)

    def filled_with(self, value: float) -> Array:
        return jnp.where(self.is_real, self.padded, np.array(value, self.padded.dtype))

    def with_length(self, length: int) -> Handle:
        """As an ordinary tensor, for code that needs this length. Any other gives NaN, as a bad index does."""
        places = jnp.minimum(jnp.arange(length), self.count.capacity - 1)
        return Handle(spoiled_unless(self.count.value == length, jnp.take(self.padded, places, self.axis)))

    @property
    def is_concrete(self) -> bool:
        return False

    @property
    def shape(self) -> NoReturn:
        self.count.refuse()

    def _current(self) -> NoReturn:
        self.count.refuse()

    def __str__(self) -> str:
        return "a tensor whose size depends on values"


def positions_of(mask: Handle, origin: str) -> list[Selection]:
    """For each axis of `mask`, the coordinates of its true elements."""
    array = (mask.padded if isinstance(mask, Selection) else jnp.asarray(mask.read())) != 0
    is_true = (array & mask.is_real if isinstance(mask, Selection) else array).ravel()
    count = Count(is_true.sum(), is_true.size, origin)
    # Each true element goes to the place that its rank gives, and all others to a spare place at the end.
    ranks = jnp.where(is_true, jnp.cumsum(is_true) - 1, is_true.size)
    flat = jnp.zeros(is_true.size + 1, ranks.dtype).at[ranks].set(jnp.arange(is_true.size))[:-1]
    coordinates: list[Any] = []
    for size in reversed(array.shape):
        coordinates.insert(0, flat % size)
        flat //= size
    return [Selection(each, 0, count) for each in coordinates]


def first_rows(array: Array, axis: int, length: int) -> Array:
    return array if array.shape[axis] == length else jax.lax.slice_in_dim(array, 0, length, axis=axis)
