"""Dropout whose mask is a cheap hash of each element's place.

`jax.random.bernoulli` can take a fifth of a training step on a CPU. This hash is a few integer operations, which XLA
fuses with whatever uses them. Any block of the mask can be drawn alone, so a backward pass draws it again instead of
storing it, and `native/src/dropout.h` draws the same one.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray, Shaped, UInt32

from fusedops.kernels.boundaries import boundary


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A bijection in which each bit of the input flips each bit of the result half of the time (MurmurHash3's last)."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return bits ^ (bits >> np.uint32(16))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DropoutMask:
    """The mask for one shape. A slice of the seeds gives that slice of the mask."""

    # These are uint32. The mask is also built around their tangents, which have a dtype of their own.
    row_seeds: Shaped[Array, "... 1"]
    column_seeds: Shaped[Array, "... columns"]
    rate: float = dataclasses.field(metadata={"static": True})

    @property
    def threshold(self) -> int:
        """An element is kept if its random bits reach this."""
        return min(round(self.rate * 2**32), 2**32 - 1)

    @property
    def kept_scale(self) -> float:
        return 0.0 if self.rate == 1 else 1 / (1 - self.rate)

    def __call__(self, x: Float[Array, "*rows columns"]) -> Float[Array, "*rows columns"]:
        if self.rate == 1:
            return jnp.zeros_like(x)
        keep = _scramble(self.row_seeds ^ self.column_seeds) >= np.uint32(self.threshold)
        return jnp.where(keep, x / (1 - self.rate), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    key: PRNGKeyArray
    rate: float = dataclasses.field(metadata={"static": True})
    draw: Integer[ArrayLike, ""] = 0
    """Each number gives another mask for the same key. `jax.random.fold_in` would compile a loop for every dropout."""

    @boundary
    @functools.partial(jax.jit, static_argnums=1)
    def mask(self, shape: tuple[int, ...]) -> DropoutMask:
        *leading, columns = shape
        row_seeds = self._seeds(math.prod(leading), salt=0x9E3779B9).reshape(*leading, 1)
        column_seeds = self._seeds(columns, salt=0x7F4A7C15)
        return DropoutMask(row_seeds, lax.broadcast_to_rank(column_seeds, len(shape)), self.rate)

    def _seeds(self, count: int, salt: int) -> UInt32[Array, " count"]:
        """Different salts, whichever they are, give unrelated seeds."""
        words = jax.random.key_data(self.key)
        salts = np.uint32(salt) * np.arange(1, len(words) + 1, dtype=np.uint32)
        offsets = _scramble(_scramble(salts + jnp.uint32(self.draw)) ^ words)
        # XLA keeps the result of a sum. It would copy plain arithmetic into every loop that uses the mask.
        return _scramble(offsets[:, None] + jnp.arange(count, dtype=jnp.uint32)[None]).sum(0, jnp.uint32)

    @jax.jit  # so that layers of one shape are traced once
    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        rows = jnp.atleast_1d(x)
        return self.mask(rows.shape)(rows).reshape(x.shape)
