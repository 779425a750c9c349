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
    # A second derivative reaches the inputs through what is saved. For an output, that way is `backward` again.
    saved_outputs = {index: place for index, x in arrays.items() for place, y in enumerate(outputs) if x is y}
    arrays = {index: x for index, x in arrays.items() if index not in saved_outputs}
    receivers = list(map(jnp.asarray, inputs))
    dtypes = [x.dtype for x in receivers]

    @jax.custom_vjp
    def attach(receivers: list, values: list, arrays: dict) -> list:
        return values

    def forward_pass(receivers: list, values: list, arrays: dict) -> tuple[list, dict]:
        results = attach(receivers, values, arrays)
        return results, arrays | {index: results[place] for index, place in saved_outputs.items()}

    def backward_pass(arrays: dict, cotangents: list) -> tuple:
        operands = [*cotangents, *(arrays.get(index, value) for index, value in enumerate(others))]
        gradients = backward(*operands)
        typed = [None if g is None else jnp.asarray(g, dtype) for g, dtype in zip(gradients, dtypes, strict=True)]
        return typed, None, None

    attach.defvjp(forward_pass, backward_pass)
    return attach(receivers, jax.lax.stop_gradient(list(map(jnp.asarray, outputs))), arrays)
