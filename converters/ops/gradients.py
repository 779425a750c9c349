"""Operators that differ from ATen's only in their gradients. A live module's capture chooses them."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from converters.common.errors import ConversionError
from converters.ops import logic
from converters.ops.losses import reduce_losses
from converters.ops.promotion import pointwise, promoting, widened
from converters.ops.registry import operator


@operator("fusedops.clamp", elementwise=True)
def clamp(x: Array, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """As from PyTorch 2.14: on a bound, `x` gets half the gradient if that is a tensor, and none otherwise."""
    has_tensor = any(hasattr(bound, "shape") for bound in (min, max))
    return promoting(_between_tensors if has_tensor else _between_numbers, operands=3)(x, min, max)


def _between_numbers(x: Array, min: Array | None, max: Array | None) -> Array:
    if min is not None:
        x = jnp.where((x <= min) | jnp.isnan(min), min, x)
    if max is not None:
        x = jnp.where((x >= max) | jnp.isnan(max), max, x)
    return x


def _between_tensors(x: Array, min: Array | None, max: Array | None) -> Array:
    if min is None or max is None:
        return jnp.clip(x, min, max)
    return jnp.where(min == max, logic.clamp(x, min, max), jnp.clip(x, min, max))


@pointwise("fusedops.fmax", operands=2)
def fmax(x: Array, other: Array) -> Array:
    """As from PyTorch 2.14, where a tie splits the gradient."""
    return jnp.where(x == other, jnp.maximum(x, other), logic.fmax(x, other))


@pointwise("fusedops.fmin", operands=2)
def fmin(x: Array, other: Array) -> Array:
    return jnp.where(x == other, jnp.minimum(x, other), logic.fmin(x, other))


@operator("fusedops.reduce_margins")
def reduce_margins(losses: Array, reduction: int, target: Array | None = None) -> Array:
    """As from PyTorch 2.14, where a sample on its margin has no gradient. One with a `target` of 1 has no margin."""
    is_on_margin = losses == 0 if target is None else (losses == 0) & (target != 1)
    return reduce_losses(widened(jnp.where(is_on_margin, jax.lax.stop_gradient(losses), losses)), reduction, losses)


@operator("fusedops.lost_backward")
def lost_backward(cotangents: list[Array]) -> Array:
    """Stands for a backward pass that could not be converted, so that only a gradient through it fails."""
    raise ConversionError(
        "the backward pass of its `autograd.Function` cannot be converted, so it has no gradient. Write that pass with "
        "PyTorch's operators, replace the layer with one that uses `jax.custom_vjp`, or train only the layers after it"
    )
