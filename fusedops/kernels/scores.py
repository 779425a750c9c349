"""The arithmetic that every attention back end in XLA shares: masked scores and a softmax that allows empty rows."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float, Int

from fusedops.kernels.devices import accumulator


class Segments(NamedTuple):
    """The document that each query and each key belongs to. A query sees only the keys of its own."""

    queries: Int[Array, "*#batch queries 1"]
    keys: Int[Array, "*#batch 1 keys"]


class Masks(NamedTuple):
    """What modifies the scores. The parts stay apart, so that padding and causality cost no `[queries, keys]` array."""

    keep: tuple[Bool[Array, "*#batch #queries #keys"], ...] = ()
    add: tuple[Float[Array, "*#batch #queries #keys"], ...] = ()
    positions: Int[Array, "*#batch queries 1"] | None = None
    """Each query's index, which a block of queries needs for `Scoring`'s offsets."""
    segments: Segments | None = None


class Scoring(NamedTuple):
    """What else decides the scores. These are plain numbers, which a kernel is compiled for."""

    first_offset: int | None = None
    last_offset: int | None = None
    """Query `i` sees the keys from `i + first_offset` to `i + last_offset`. A causal mask has a last offset of 0."""
    soft_cap: float | None = None
    """Bounds each product as `soft_cap * tanh(product / soft_cap)`, before the biases are added."""
    hidden_score: float = -math.inf
    """The score of a key that a mask, segment or offset hides. If finite, a query that sees no key attends to all."""
    hidden_keeps: Literal["product", "biases"] | None = None
    """What is added to that: a model may add its mask to the products, or fill it in before it adds a bias."""

    @property
    def has_offsets(self) -> bool:
        return self.first_offset is not None or self.last_offset is not None


def products(
    query: Float[Array, "*batch queries depth"], key: Float[Array, "*_batch keys depth"], precision: PrecisionLike
) -> Float[Array, "*batch queries keys"]:
    """In at least float32. `query` is already scaled."""
    return jnp.matmul(query, key.mT, precision=precision, preferred_element_type=accumulator(query.dtype))


def masked_scores(
    products: Float[Array, "*batch queries keys"], masks: Masks, scoring: Scoring
) -> Float[Array, "*batch queries keys"]:
    if scoring.soft_cap is not None:
        products = scoring.soft_cap * jnp.tanh(products / scoring.soft_cap)
    biases = [term.astype(products.dtype) for term in masks.add]
    scores = sum(biases, products)

    hidden: Array | float = scoring.hidden_score
    if scoring.hidden_score > -math.inf and scoring.hidden_keeps:
        hidden = sum([products] if scoring.hidden_keeps == "product" else biases, hidden)
    keeps = list(masks.keep)
    if masks.segments is not None:
        keeps.append(masks.segments.queries == masks.segments.keys)
    if masks.positions is not None:
        offsets = lax.broadcast_to_rank(jnp.arange(scores.shape[-1]), scores.ndim) - masks.positions
        keeps += [] if scoring.first_offset is None else [offsets >= scoring.first_offset]
        keeps += [] if scoring.last_offset is None else [offsets <= scoring.last_offset]
    for keep in keeps:
        scores = jnp.where(keep, scores, hidden)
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
