"""The arithmetic that every attention back end in XLA shares: masked scores and a softmax that allows empty rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float, Int

from fusedops.kernels.devices import accumulator


class Masks(NamedTuple):
    """What modifies the scores. The parts stay apart, so that padding and causality cost no `[queries, keys]` array."""

    keep: tuple[Bool[Array, "*#batch #queries #keys"], ...] = ()
    add: tuple[Float[Array, "*#batch #queries #keys"], ...] = ()
    last_key: Int[Array, "*#batch queries 1"] | None = None
    """For a causal mask, the index of the last key that each query sees."""


def masked_scores(
    query: Float[Array, "*batch queries depth"],
    key: Float[Array, "*batch keys depth"],
    masks: Masks,
    precision: PrecisionLike,
) -> Float[Array, "*batch queries keys"]:
    """Scores in at least float32, and minus infinity for hidden keys. `query` is already scaled."""
    scores = jnp.matmul(query, key.mT, precision=precision, preferred_element_type=accumulator(query.dtype))
    for term in masks.add:
        scores += term.astype(scores.dtype)
    for keep in masks.keep:
        scores = jnp.where(keep, scores, -jnp.inf)
    if masks.last_key is not None:
        index = lax.broadcast_to_rank(jnp.arange(scores.shape[-1]), scores.ndim)
        scores = jnp.where(index <= masks.last_key, scores, -jnp.inf)
    return scores


def softmax_parts(
    scores: Float[Array, "*batch keys"],
) -> tuple[Float[Array, "*batch keys"], Float[Array, "*batch 1"], Float[Array, "*batch 1"]]:
    """`exp(scores - shift)`, `shift`, and the total to divide by. A row that is all hidden gives 0, 0 and 1."""
    peak = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    empty = peak == -jnp.inf
    shift = jnp.where(empty, 0, peak)
    exponentials = jnp.exp(scores - shift)
    return exponentials, shift, jnp.where(empty, 1, exponentials.sum(-1, keepdims=True))
