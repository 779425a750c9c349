"""Recomputation in the backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from fusedops.kernels.devices import on_cpu


def recomputed(function: Callable[[], Any]) -> Any:
    """`jax.checkpoint(function)()`, in a form that also saves memory on a CPU.

    There XLA sees that both passes compute the same, and keeps the first one's results after all. It cannot see into
    a conditional, so the function becomes a branch that is always taken.
    """
    index = jax.lax.optimization_barrier(jnp.int32(0))
    if not (on_cpu() and isinstance(index, jax.core.Tracer)):  # outside `jit`, XLA never sees both passes together
        return jax.checkpoint(function)()
    types = []

    def taken() -> Any:
        results = jax.checkpoint(function)()
        types.append(jax.tree.map(jax.typeof, results))
        return results

    return jax.lax.switch(index, [taken, lambda: jax.tree.map(ad.zeros_like_aval, types[0])])
