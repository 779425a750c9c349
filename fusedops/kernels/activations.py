"""Smooth activations whose backward pass keeps only their input."""

import math
from collections.abc import Callable

import jax
from jax import lax
from jaxtyping import Array, Float

from fusedops.kernels.devices import on_cpu

Activation = Callable[[Float[Array, "*shape"]], Float[Array, "*shape"]]


def _recomputed(function: Activation) -> Activation:
    """XLA's CPU compiler would store each exponential for the backward pass, which is slower than finding it again."""
    checkpointed = jax.jit(jax.checkpoint(function))
    return lambda x: checkpointed(x) if on_cpu() else function(x)


def _gelu(x: Array) -> Array:
    """With `erf`, as PyTorch has it. The `erfc` in JAX's own takes several passes over memory."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


gelu = _recomputed(_gelu)
tanh_gelu = _recomputed(lambda x: jax.nn.gelu(x, approximate=True))
silu = _recomputed(jax.nn.silu)
mish = _recomputed(jax.nn.mish)
