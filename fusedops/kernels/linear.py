"""A matrix product whose weight gradient is fast on the CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.kernels.devices import on_cpu


def materialize(x: Array) -> Array:
    """Keeps XLA from folding a transpose into a product: on the CPU that selects a much slower routine."""
    return lax.optimization_barrier(x) if on_cpu() else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def project(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"], precision: PrecisionLike
) -> Float[Array, "*batch outputs"]:
    """`x @ kernel`."""
    return jnp.tensordot(x, kernel, 1, precision=precision)


@project.defjvp
def _project_jvp(
    precision: PrecisionLike, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, kernel), (d_x, d_kernel) = primals, tangents
    # Reverse mode transposes this rule, so the weight gradient gets `x` with its rows already last.
    by_kernel = jnp.tensordot(materialize(jnp.moveaxis(x, -1, 0)), d_kernel, (0, 0), precision=precision)
    return project(x, kernel, precision), jnp.tensordot(d_x, kernel, 1, precision=precision) + by_kernel


def linear_dot_general(
    x: Array, kernel: Array, dimension_numbers: Any, precision: PrecisionLike = None, out_sharding: Any = None
) -> Array:
    """`project` in the form that `nnx.Linear` takes as its `dot_general`."""
    if out_sharding is None and on_cpu():
        return project(x, kernel, precision)
    return lax.dot_general(x, kernel, dimension_numbers, precision, out_sharding=out_sharding)
