"""Losses that push scores or distances apart by a margin."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.ops.indexing import in_range, spoiled_unless
from converters.ops.logic import clamp_min, minimum
from converters.ops.losses import MEAN, reduce_losses
from converters.ops.promotion import align, cast, widened
from converters.ops.reductions import pairwise_distance
from converters.ops.registry import operator

_EPSILON = 1e-12
"""What PyTorch adds to the squared lengths in `cosine_embedding_loss`."""


@operator()
def margin_ranking_loss(input1: Array, input2: Array, target: Array, margin: float = 0, reduction: int = MEAN) -> Array:
    first, second, sign = align(widened(input1), widened(input2), widened(target))
    return reduce_losses(clamp_min(margin - sign * (first - second), 0), reduction, input1)


@operator()
def soft_margin_loss(x: Array, target: Array, reduction: int = MEAN) -> Array:
    return reduce_losses(jax.nn.softplus(-jnp.multiply(*align(widened(x), widened(target)))), reduction, x)


@operator()
def hinge_embedding_loss(x: Array, target: Array, margin: float = 1, reduction: int = MEAN) -> Array:
    distances, target = align(widened(x), cast(target))
    apart = jnp.where(target != 1, clamp_min(margin - distances, 0), 0)
    return reduce_losses(apart + jnp.where(target != -1, distances, 0), reduction, x)


@operator()
def cosine_embedding_loss(
    input1: Array, input2: Array, target: Array, margin: float = 0, reduction: int = MEAN
) -> Array:
    first, second = widened(input1), widened(input2)
    squared_lengths = ((first**2).sum(-1) + _EPSILON) * ((second**2).sum(-1) + _EPSILON)
    cosines = (first * second).sum(-1) / jnp.sqrt(squared_lengths)
    apart = jnp.where(target == -1, clamp_min(cosines - margin, 0), 0)
    return reduce_losses(apart + jnp.where(target == 1, 1 - cosines, 0), reduction, input1)


@operator()
def triplet_margin_loss(
    anchor: Array, positive: Array, negative: Array, margin: float = 1, p: float = 2, eps: float = 1e-6,
    swap: bool = False, reduction: int = MEAN,
) -> Array:  # fmt: skip
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = minimum(far, pairwise_distance(positive, negative, p, eps))
    return reduce_losses(clamp_min(margin + near - far, 0), reduction, anchor)


@operator()
def multi_margin_loss(
    x: Array, target: Array, p: float = 1, margin: float = 1, weight: Array | None = None, reduction: int = MEAN
) -> Array:
    scores, labels = jnp.atleast_2d(widened(x)), jnp.ravel(cast(target))
    shortfalls = jax.nn.relu(margin - jnp.take_along_axis(scores, labels[:, None], 1) + scores) ** int(p)
    losses = jnp.where(jax.nn.one_hot(labels, scores.shape[1], dtype=bool), 0, shortfalls).mean(1)
    if weight is not None:
        losses = losses * widened(weight)[labels]
    losses = spoiled_unless(in_range(labels, scores.shape[1]), losses)
    return reduce_losses(losses.reshape(target.shape), reduction, x)


@operator()
def multilabel_margin_loss(x: Array, target: Array, reduction: int = MEAN) -> Array:
    """Each row of `target` lists a sample's classes, up to its first negative entry."""
    scores, labels = jnp.atleast_2d(widened(x), cast(target))
    is_listed = jnp.cumsum(labels < 0, 1) == 0
    counts = jax.nn.one_hot(jnp.where(is_listed, labels, -1), scores.shape[1], dtype=scores.dtype).sum(1)
    # Each listed class, on axis 1, should beat each class that is not listed, on axis 2.
    shortfalls = jax.nn.relu(1 - scores[:, :, None] + scores[:, None]) * counts[:, :, None]
    losses = jnp.where(counts[:, None] == 0, shortfalls, 0).sum((1, 2)) / scores.shape[1]
    losses = spoiled_unless(in_range(labels + 1, scores.shape[1] + 1), losses)
    return reduce_losses(losses.reshape(x.shape[:-1]), reduction, x)
