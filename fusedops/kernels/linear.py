"""A matrix product whose weight gradient is fast on the CPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.kernels.devices import on_cpu, on_one_cpu


def materialize(x: Array) -> Array:
    """Keeps XLA from folding a transpose into a product: on the CPU that selects a much slower routine."""
    return lax.optimization_barrier(x) if on_cpu() else x


def project(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"], precision: PrecisionLike
) -> Float[Array, "*batch outputs"]:
    """`x @ kernel`."""
    if not on_one_cpu(x):
        # Explicit axes ask how to lay out a sum over sharded inputs, such as heads: every device gets the whole sum.
        layout, columns = jax.typeof(x).sharding, jax.typeof(kernel).sharding.spec[1]
        summed = layout.update(spec=jax.P(*layout.spec[:-1], columns)) if layout.spec[-1] else None
        return jnp.tensordot(x, kernel, 1, precision=precision, out_sharding=summed)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _matmul(rows, kernel, precision).reshape(*x.shape[:-1], kernel.shape[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, precision: PrecisionLike) -> Array:
    return jnp.matmul(x, kernel, precision=precision)


@_matmul.defjvp
def _matmul_jvp(precision: PrecisionLike, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, kernel), (d_x, d_kernel) = primals, tangents
    # Reverse mode transposes this rule. That makes the weight gradient `materialize(x.T) @ d_output`, in this order.
    by_kernel = jnp.einsum("io,in->no", d_kernel, materialize(x.T), precision=precision)
    return _matmul(x, kernel, precision), jnp.matmul(d_x, kernel, precision=precision) + by_kernel


def linear_dot_general(
    x: Array, kernel: Array, dimension_numbers: Any, precision: PrecisionLike = None, out_sharding: Any = None
) -> Array:
    """`project` in the form that `nnx.Linear` takes as its `dot_general`."""
    if out_sharding is None:
        return project(x, kernel, precision)
    return lax.dot_general(x, kernel, dimension_numbers, precision, out_sharding=out_sharding)
