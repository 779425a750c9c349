"""Loss functions, for models that take their labels and return their loss."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from converters.ops.arguments import choose
from converters.ops.arithmetic import absolute
from converters.ops.promotion import align, cast, is_inexact, result_type, widened
from converters.ops.registry import operator
from fusedops.kernels.cross_entropy import summed_cross_entropy

NONE, MEAN, SUM = range(3)
"""ATen's codes for `reduction`."""


def reduce_losses(losses: Array, reduction: int, like: Array) -> Array:
    reduce = choose("reduction", reduction, {NONE: lambda x: x, MEAN: jnp.mean, SUM: jnp.sum})
    return reduce(losses).astype(result_type(like, floating=True))


def _weighted(losses: Array, weight: Array | None) -> Array:
    return losses if weight is None else jnp.multiply(*align(losses, widened(weight)))


def _difference(x: Array, target: Array) -> Array:
    return jnp.subtract(*align(widened(x), widened(target)))


@operator()
def mse_loss(x: Array, target: Array, reduction: int = MEAN) -> Array:
    return reduce_losses(_difference(x, target) ** 2, reduction, x)


@operator()
def l1_loss(x: Array, target: Array, reduction: int = MEAN) -> Array:
    return reduce_losses(absolute(_difference(x, target)), reduction, x)


def _huber(x: Array, target: Array, delta: float) -> Array:
    difference = _difference(x, target)
    distance = absolute(difference)
    return jnp.where(distance < delta, difference**2 / 2, delta * (distance - delta / 2))


@operator()
def huber_loss(x: Array, target: Array, reduction: int = MEAN, delta: float = 1.0) -> Array:
    return reduce_losses(_huber(x, target, delta), reduction, x)


@operator()
def smooth_l1_loss(x: Array, target: Array, reduction: int = MEAN, beta: float = 1.0) -> Array:
    return reduce_losses(_huber(x, target, beta) / beta, reduction, x) if beta else l1_loss(x, target, reduction)


@operator()
def kl_div(x: Array, target: Array, reduction: int = MEAN, *, log_target: bool = False) -> Array:
    log_q, p = align(widened(x), widened(target))
    if log_target:
        return reduce_losses(jnp.exp(p) * (p - log_q), reduction, x)
    return reduce_losses(p * (jnp.log(jnp.where(p == 0, 1, p)) - log_q), reduction, x)


@jax.custom_jvp
def _binary_entropy(chance: Array, target: Array) -> Array:
    """PyTorch keeps the loss and its gradient finite at 0 and 1, each by a bound of its own."""
    log_yes, log_no = jnp.maximum(jnp.log(chance), -100), jnp.maximum(jnp.log1p(-chance), -100)
    return -(target * log_yes + (1 - target) * log_no)


_binary_entropy.defjvps(
    lambda tangent, _, chance, target: tangent * (chance - target) / jnp.maximum(chance * (1 - chance), 1e-12),
    lambda tangent, _, chance, target: -tangent * jax.scipy.special.logit(chance),
)


@operator()
def binary_cross_entropy(x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN) -> Array:
    return reduce_losses(_weighted(_binary_entropy(widened(x), widened(target)), weight), reduction, x)


@operator()
def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Array | None = None, pos_weight: Array | None = None, reduction: int = MEAN
) -> Array:
    logits, target = widened(x), widened(target)
    positive = _weighted(target * jax.nn.log_sigmoid(logits), pos_weight)
    negative = (1 - target) * jax.nn.log_sigmoid(-logits)
    return reduce_losses(_weighted(-(positive + negative), weight), reduction, x)


def _classes_last(x: Array) -> Float[Array, "*samples classes"]:
    return jnp.moveaxis(widened(x), min(1, x.ndim - 1), -1)


def _check_labels(labels: Array, scores: Array) -> None:
    if labels.shape != scores.shape[:-1]:
        raise ValueError(f"the labels must have the shape {scores.shape[:-1]}, but have {labels.shape}")


def _label_loss(
    log_chances: Float[Array, "*samples classes"], labels: Int[Array, "*samples"], weight: Array | None,
    reduction: int, ignore_index: int, smoothing: float = 0.0,
) -> Array:  # fmt: skip
    """A label that is no class gives NaN, since compiled code cannot raise."""
    _check_labels(labels, log_chances)
    counts, classes = labels != ignore_index, log_chances.shape[-1]
    labels = jnp.where(counts, jnp.where(labels < 0, classes, labels), 0)
    weighted = _weighted(log_chances, weight)
    losses = -jnp.take_along_axis(weighted, labels[..., None], -1, mode="fill")[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * weighted.mean(-1)
    losses = jnp.where(counts, losses, 0)
    if reduction != MEAN:
        return reduce_losses(losses, reduction, losses)
    return losses.sum() / (counts.sum() if weight is None else jnp.where(counts, widened(weight)[labels], 0).sum())


@operator("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN, ignore_index: int = -100
) -> Array:
    return _label_loss(_classes_last(x), cast(target), weight, reduction, ignore_index).astype(x.dtype)


@operator()
def cross_entropy_loss(
    x: Array, target: Array, weight: Array | None = None, reduction: int = MEAN, ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:  # fmt: skip
    """`target` holds a class for each sample, or a probability for each class."""
    if weight is None and reduction != NONE and not is_inexact(target.dtype):
        logits, labels = _classes_last(x), cast(target)
        _check_labels(labels, logits)
        counts = labels != ignore_index
        total = summed_cross_entropy(logits, labels, counts, label_smoothing or None)
        return (total / counts.sum() if reduction == MEAN else total).astype(x.dtype)
    log_chances = jax.nn.log_softmax(_classes_last(x))
    if not is_inexact(target.dtype):
        return _label_loss(log_chances, cast(target), weight, reduction, ignore_index, label_smoothing).astype(x.dtype)
    chances = _classes_last(target) * (1 - label_smoothing) + label_smoothing / log_chances.shape[-1]
    return reduce_losses(-_weighted(chances * log_chances, weight).sum(-1), reduction, x)


_IMPOSSIBLE = -1e30
"""Stands for the logarithm of zero, whose gradient would be NaN."""


@operator()
def ctc_loss(
    log_probs: Float[Array, "steps *batch classes"], targets: Array, input_lengths: Array | Sequence[int],
    target_lengths: Array | Sequence[int], blank: int = 0, reduction: int = MEAN, zero_infinity: bool = False,
) -> Array:  # fmt: skip
    """`targets` is `[batch, labels]`, or has all sequences end to end."""
    steps = widened(log_probs).reshape(len(log_probs), -1, log_probs.shape[-1])
    durations, lengths = jnp.ravel(jnp.asarray(input_lengths)), jnp.ravel(jnp.asarray(target_lengths))
    labels = cast(targets)
    if labels.ndim == 1:  # more labels than steps can never be aligned, so no row needs to be longer
        starts = jnp.cumsum(lengths) - lengths
        labels = jnp.take(labels, starts[:, None] + jnp.arange(min(len(labels), len(steps)))[None], mode="clip")
    is_live = jnp.arange(len(steps))[:, None] < durations[None]
    log_likelihood = _align_labels(steps, is_live, labels, lengths, blank)

    # PyTorch's gradient takes `log_probs` for the result of a log-softmax, and has that function's term in it already.
    mass = jnp.exp(jnp.where(is_live[..., None], steps, -jnp.inf)).sum((0, 2))
    losses = -log_likelihood + (mass - lax.stop_gradient(mass))
    is_possible = (log_likelihood > _IMPOSSIBLE / 2) & (lengths <= labels.shape[1])
    losses = jnp.where(is_possible, losses, 0 if zero_infinity else jnp.inf)
    if reduction == MEAN:
        losses = losses / jnp.maximum(lengths, 1)
    return reduce_losses(losses.reshape(log_probs.shape[1:-1]), reduction, log_probs)


def _align_labels(
    log_probs: Float[Array, "steps batch classes"], is_live: Bool[Array, "steps batch"],
    labels: Int[Array, "batch labels"], lengths: Int[Array, " batch"], blank: int,
) -> Float[Array, " batch"]:  # fmt: skip
    """CTC's forward algorithm. Its states are the labels, with a blank before, between and after them."""
    batch, most = labels.shape
    labels = jnp.where(jnp.arange(most)[None] < lengths[:, None], labels, blank)
    states = jnp.full((batch, 2 * most + 1), blank).at[:, 1::2].set(labels)
    emissions = jnp.maximum(jnp.take_along_axis(log_probs, states[None], 2), _IMPOSSIBLE)

    def shifted(x: Array, by: int, fill: float) -> Array:
        return jnp.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, :-by]

    may_skip = states != shifted(states, 2, blank)  # a path may leave out the blank between two different labels

    def add(*paths: Array) -> Array:
        return jax.nn.logsumexp(jnp.stack(paths), 0)

    def step(before: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        emission, live = inputs
        skipping = jnp.where(may_skip, shifted(before, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        after = add(before, shifted(before, 1, _IMPOSSIBLE), skipping) + jnp.where(live[:, None], emission, 0)
        return jnp.where(live[:, None], jnp.maximum(after, _IMPOSSIBLE), before), None

    start = jnp.full_like(emissions[0], _IMPOSSIBLE).at[:, 0].set(0)
    final, _ = lax.scan(step, start, (emissions, is_live))
    # A path ends on the last label or on the blank after it.
    last = 2 * jnp.minimum(lengths, most)[:, None]
    return jnp.take_along_axis(add(final, shifted(final, 1, _IMPOSSIBLE)), last, 1)[:, 0]


@operator()
def poisson_nll_loss(x: Array, target: Array, log_input: bool, full: bool, eps: float, reduction: int) -> Array:
    rate, counts = align(widened(x), widened(target))
    losses = jnp.exp(rate) - counts * rate if log_input else rate - counts * jnp.log(rate + eps)
    if full:  # with Stirling's approximation of the factorial
        losses += jnp.where(counts > 1, counts * jnp.log(counts) - counts + jnp.log(2 * jnp.pi * counts) / 2, 0)
    return reduce_losses(losses, reduction, x)
