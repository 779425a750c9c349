"""Dropout as a value, so that a backward pass can draw the same mask again."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    key: PRNGKeyArray
    rate: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if self.rate == 1:
            return jnp.zeros_like(x)
        keep = jax.random.bernoulli(self.key, 1 - self.rate, x.shape)
        return jnp.where(keep, x / (1 - self.rate), 0)
