"""Recurrent cells: one step's arithmetic, given the products of the input and of the hidden state.

A cell is a pytree. Arrays among its fields are weights that the step itself needs, and get gradients like any other.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

Carry = tuple[Float[Array, "batch _"], ...]
"""The state between steps. Its first array is the hidden state, which is also the step's output."""

Gates = tuple[Float[Array, "batch _"], ...]
"""`(x @ kernel_ih + bias_ih, h @ kernel_hh + bias_hh)`, or only their sum if the cell is `additive`."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


def sigmoid(x: Array) -> Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5  # faster than `jax.nn.sigmoid` on the CPU


def split(gates: Array | list[Array], count: int) -> list[Array]:
    """The gates one by one. The GPU kernel holds them so already."""
    return gates if isinstance(gates, list) else jnp.split(gates, count, axis=-1)


def _times(x: Array, kernel: Array, precision: PrecisionLike) -> Array:
    return jnp.matmul(x.astype(kernel.dtype), kernel, precision=precision).astype(x.dtype)


class Cell(struct.PyTreeNode):
    additive: ClassVar[bool] = True

    def __call__(self, gates: Gates, carry: Carry) -> Carry:
        raise NotImplementedError


class SimpleCell(Cell):
    activation: str = struct.field(pytree_node=False)

    def __call__(self, gates: Gates, carry: Carry) -> Carry:
        return (ACTIVATIONS[self.activation](*split(gates[0], 1)),)


class LSTMCell(Cell):
    """Gates in the order input, forget, candidate, output."""

    projection: Float[Array, "hidden projected"] | None = None
    precision: PrecisionLike = struct.field(pytree_node=False, default=None)

    def __call__(self, gates: Gates, carry: Carry) -> Carry:
        i, f, g, o = split(gates[0], 4)
        c = sigmoid(f) * carry[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return h if self.projection is None else _times(h, self.projection, self.precision), c


class GRUCell(Cell):
    """Gates in the order reset, update, candidate. The reset gate scales the hidden state's product."""

    additive: ClassVar[bool] = False
    order: ClassVar[tuple[int, int, int]] = (0, 1, 2)
    """Where the reset gate, the update gate and the candidate lie."""

    def __call__(self, gates: Gates, carry: Carry) -> Carry:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (itemgetter(*self.order)(split(part, 3)) for part in gates)
        n = jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
        return (n + sigmoid(x_z + h_z) * (carry[0] - n),)


class GRNNCell(GRUCell):
    """Paddle-Lite's GRU, whose gates are in the order candidate, reset, update."""

    order: ClassVar[tuple[int, int, int]] = (1, 2, 0)


class ResetFirstGRUCell(Cell):
    """The reset gate scales the hidden state before its product, so the candidate's share is computed here."""

    additive: ClassVar[bool] = False
    kernel: Float[Array, "hidden hidden"]
    bias: Float[Array, " hidden"] | None
    precision: PrecisionLike = struct.field(pytree_node=False, default=None)

    def __call__(self, gates: Gates, carry: Carry) -> Carry:
        (x_r, x_z, x_n), (h_r, h_z) = split(gates[0], 3), split(gates[1], 2)
        h_n = _times(sigmoid(x_r + h_r) * carry[0], self.kernel, self.precision)
        n = jnp.tanh(x_n + (h_n if self.bias is None else h_n + self.bias[None].astype(h_n.dtype)))
        return (n + sigmoid(x_z + h_z) * (carry[0] - n),)
