"""A matrix product that is fast on the CPU, its weight gradient included."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float

from fusedops.kernels import backends, native
from fusedops.kernels.devices import on_cpu, on_one_cpu
from fusedops.kernels.interception import current_rule, hidden
from fusedops.kernels.recomputing import recomputed
from fusedops.ragged import Ragged

_SHORTEST_SIDE = 8
"""If either operand has a shorter side, preparing the native product takes longer than XLA takes for all of it."""

_FEW_ROWS = 32


def materialize(x: Array) -> Array:
    """Keeps XLA from folding a transpose into a product: on the CPU that selects a much slower routine."""
    return lax.optimization_barrier(x) if on_cpu() else x


@hidden()
def project(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "_inputs _outputs"], precision: PrecisionLike, *,
    is_transposed: bool = False, needed: Bool[Array, "*batch"] | None = None,
    onto: Float[Array, "*batch outputs"] | None = None,
) -> Float[Array, "*batch outputs"]:  # fmt: skip
    """`onto + x @ kernel`.

    Args:
      x: the rows.
      kernel: `[inputs, outputs]`.
      precision: JAX's precision for the product.
      is_transposed: whether the kernel is `[outputs, inputs]` instead.
      needed: which rows to compute. The others add nothing to `onto`, and without that their results are arbitrary.
      onto: what to add the product to. The native kernel does that in place.
    """
    implementation = backends.resolve(None)
    if _is_native(implementation, x, kernel, is_transposed):
        linear = native.Linear(
            is_required=implementation == "native",
            in_xla=project_in_xla,
            precision=native.resolve_precision(precision),
            is_transposed=is_transposed,
        )
        addends = [] if onto is None else [onto]
        return native.run(linear, x, kernel, np.True_ if needed is None else needed, *addends)[0]

    if onto is not None:
        real = x if needed is None else jnp.where(needed[..., None], x, 0)
        return onto + project(real, kernel, precision, is_transposed=is_transposed)
    if is_transposed and implementation != "reference" and on_one_cpu(x) and _has_few_rows(x):
        # As in a step of generation. They are transposed instead of a whole embedding.
        columns = materialize(x.reshape(-1, x.shape[-1]).T)
        return materialize(jnp.matmul(kernel, columns, precision=precision)).T.reshape(*x.shape[:-1], len(kernel))
    in_xla = _plain if implementation == "reference" else project_in_xla
    return in_xla(x, kernel.T if is_transposed else kernel, precision)


def project_steps(x: Ragged, kernel: Float[Array, "inputs outputs"], precision: PrecisionLike) -> Ragged:
    """`project` for each real step. The padding's results are zeros."""
    zeros = jnp.zeros_like(x.values, jnp.result_type(x.values, kernel), shape=(*x.mask.shape, kernel.shape[1]))
    return Ragged(project(x.values, kernel, precision, needed=x.mask, onto=zeros), x.lengths)


def _has_few_rows(x: Array) -> bool:
    rows = math.prod(x.shape[:-1])
    return isinstance(rows, int) and 0 < rows <= _FEW_ROWS


def _is_native(implementation: str | None, x: Array, kernel: Array, is_transposed: bool) -> bool:
    # Merging the leading axes needs to know how they are sharded, which XLA does best.
    if x.shape[-1] != kernel.shape[is_transposed] or not on_one_cpu(x):
        return False

    def pays() -> bool:
        if kernel.dtype == jnp.bfloat16:  # XLA would first write a float32 copy
            return min(kernel.shape) >= _SHORTEST_SIDE
        return min(math.prod(x.shape[:-1]), *kernel.shape) >= _SHORTEST_SIDE

    return native.applies(implementation, x, kernel, pays=pays, widens=True)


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
    x: Array, kernel: Any, dimension_numbers: Any, precision: PrecisionLike = None, out_sharding: Any = None
) -> Array:
    """`project` in the form that `nnx.Linear` takes as its `dot_general`. Qwix may have quantised the kernel."""
    if rule := current_rule("dot_general"):

        def multiply() -> Array:
            return lax.dot_general(x, kernel, dimension_numbers, precision, out_sharding=out_sharding)

        # The float weight must exist only during its product. Left alone, XLA would hold those of all layers at once.
        is_pure = not (getattr(rule, "dropout", 0) or rule.act_static_scale)
        is_short_lived = is_pure and isinstance(x, jax.core.Tracer) and not isinstance(kernel, jax.Array)
        y = recomputed(multiply) if is_short_lived else multiply()
        return y.astype(jnp.result_type(x, kernel.dtype))  # Qwix's adapter may be wider
    if out_sharding is None:
        return project(x, kernel, precision)
    return lax.dot_general(x, kernel, dimension_numbers, precision, out_sharding=out_sharding)
