"""A matrix product that is fast on the CPU, its weight gradient included."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float, Int

from fusedops.kernels import backends, native
from fusedops.kernels.devices import on_cpu, on_one_cpu
from fusedops.kernels.sequences import zero_padded
from fusedops.ragged import Ragged

_SHORTEST_SIDE = 8
"""If either operand has a shorter side, preparing the native product takes longer than XLA takes for all of it."""

_FEW_ROWS = 256


def materialize(x: Array) -> Array:
    """Keeps XLA from folding a transpose into a product: on the CPU that selects a much slower routine."""
    return lax.optimization_barrier(x) if on_cpu() else x


def project(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"], precision: PrecisionLike
) -> Float[Array, "*batch outputs"]:
    """`x @ kernel`."""
    implementation = backends.resolve(None)
    if implementation == "reference":
        return _plain(x, kernel, precision)
    rows = math.prod(x.shape[:-1])
    if not _is_native(implementation, x, kernel):
        return project_in_xla(x, kernel, precision)
    y = _native(x.reshape(1, rows, x.shape[-1]), kernel, jnp.full(1, rows, jnp.int32), precision, implementation)
    return y.reshape(*x.shape[:-1], kernel.shape[1])


def project_transposed(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], precision: PrecisionLike
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T`. Few rows, as in a step of generation, are transposed instead of a whole embedding."""
    rows = math.prod(x.shape[:-1])
    if not (on_one_cpu(x) and isinstance(rows, int) and rows <= _FEW_ROWS):
        return project(x, weight.T, precision)
    columns = materialize(x.reshape(rows, x.shape[-1]).T)
    return materialize(jnp.matmul(weight, columns, precision=precision)).T.reshape(*x.shape[:-1], len(weight))


def project_steps(x: Ragged, kernel: Float[Array, "inputs outputs"], precision: PrecisionLike) -> Ragged:
    """`project` for each real step. The padding's results are zeros."""
    implementation = backends.resolve(None)
    if _is_native(implementation, x.values, kernel):
        return Ragged(_native(x.values, kernel, x.lengths, precision, implementation), x.lengths)
    return Ragged(project(zero_padded(x), kernel, precision), x.lengths)


def _is_native(implementation: str | None, x: Array, kernel: Array) -> bool:
    # Merging the leading axes needs to know how they are sharded, which XLA does best.
    if x.shape[-1] != len(kernel) or not on_one_cpu(x):
        return False
    rows = math.prod(x.shape[:-1])
    return native.applies(implementation, x, kernel, pays=lambda: min(rows, *kernel.shape) >= _SHORTEST_SIDE)


def _native(
    x: Float[Array, "batch steps inputs"], kernel: Array, lengths: Int[Array, " batch"], precision: PrecisionLike,
    implementation: str | None,
) -> Float[Array, "batch steps outputs"]:  # fmt: skip
    precision = native.resolve_precision(precision)
    linear = native.Linear(is_required=implementation == "native", in_xla=project_in_xla, precision=precision)
    return native.run(linear, x, kernel, lengths.astype(jnp.int32))[0]


def _plain(x: Array, kernel: Array, precision: PrecisionLike) -> Array:
    # Explicit axes ask how to lay out a sum over sharded inputs, such as heads: every device gets the whole sum.
    layout, columns = jax.typeof(x).sharding, jax.typeof(kernel).sharding.spec[1]
    summed = layout.update(spec=jax.P(*layout.spec[:-1], columns)) if layout.spec[-1] else None
    return jnp.tensordot(x, kernel, 1, precision=precision, out_sharding=summed)


def project_in_xla(x: Array, kernel: Array, precision: PrecisionLike) -> Array:
    if not on_one_cpu(x):
        return _plain(x, kernel, precision)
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
