"""Gives results the gradient that the source's own backward pass computes, as for an `autograd.Function`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def with_custom_vjp(
    outputs: Sequence[ArrayLike], inputs: Sequence[ArrayLike], saved: Sequence[Any],
    backward: Callable[..., Sequence[Any]],
) -> list[Array]:  # fmt: skip
    """`outputs` as they are, but their gradient reaches only `inputs`, through `backward`.

    Args:
      outputs: floating-point arrays.
      inputs: likewise.
      saved: the arrays and Python values that the backward pass reads.
      backward: takes a cotangent for each output and then `saved`, and returns a gradient or None for each input.
    """
    # Only JAX's arrays can go through `custom_vjp`. Sizes and NumPy's constants stay concrete by going around it.
    arrays = {index: value for index, value in enumerate(saved) if isinstance(value, jax.Array)}
    others = [None if index in arrays else value for index, value in enumerate(saved)]
    receivers = list(map(jnp.asarray, inputs))
    dtypes = [x.dtype for x in receivers]

    @jax.custom_vjp
    def attach(receivers: list, values: list, arrays: dict) -> list:
        return values

    def forward_pass(receivers: list, values: list, arrays: dict) -> tuple[list, dict]:
        return values, arrays

    def backward_pass(arrays: dict, cotangents: list) -> tuple:
        operands = [*cotangents, *(arrays.get(index, value) for index, value in enumerate(others))]
        gradients = backward(*operands)
        typed = [None if g is None else jnp.asarray(g, dtype) for g, dtype in zip(gradients, dtypes, strict=True)]
        return typed, None, None

    attach.defvjp(forward_pass, backward_pass)
    values = list(map(jnp.asarray, outputs))
    return attach(receivers, *jax.lax.stop_gradient((values, arrays)))
