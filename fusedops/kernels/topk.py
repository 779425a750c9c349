"""The sums of the few largest values along an axis, for many short rows at once."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fusedops.kernels.devices import on_cpu, on_one_cpu
from fusedops.kernels.linear import materialize


def _largest(x: Float[Array, "size *rows"], count: int) -> list[Float[Array, "*rows"]]:
    """An insertion sort of all rows in step. Unlike `lax.top_k` it is vectorised, and keeps NaN of either sign."""

    def insert(best: list[Array], new: Array) -> tuple[list[Array], None]:
        return [jnp.maximum(own, jnp.minimum(above, new)) for above, own in zip([new, *best], best, strict=False)], None

    return lax.scan(insert, [jnp.full_like(x.sum(0), -jnp.inf)] * count, x, unroll=1 if on_cpu() else 8)[0]


def _sums(best: list[Array], topks: tuple[int, ...]) -> list[Array]:
    present = [jnp.where(value == -jnp.inf, 0, value) for value in best]
    return [sum(present[1:k], present[0]) for k in topks]


def _count(x: Array, topks: tuple[int, ...]) -> int:
    return max(min(max(topks), len(x)), 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _topk_sums(x: Array, topks: tuple[int, ...]) -> list[Array]:
    return _sums(_largest(x, _count(x, topks)), topks)


@_topk_sums.defjvp
def _topk_sums_jvp(topks: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
    (x,), (d_x,) = primals, tangents
    best = _largest(x, _count(x, topks))

    def share(k: int) -> Array:
        cutoff = best[:k][-1]
        places = sum(value == cutoff for value in best[:k])
        tied = x == cutoff[None]
        each = jnp.where(cutoff == -jnp.inf, 0, places / tied.sum(0)).astype(x.dtype)
        return jnp.where(tied, each[None], x > cutoff[None])

    return _sums(best, topks), [(share(k) * d_x).sum(0) for k in topks]


@functools.partial(jax.jit, static_argnames="topks")
def topk_sums(x: Float[Array, "size *rows"], topks: tuple[int, ...]) -> list[Float[Array, "*rows"]]:
    """For each `k`, the sum of the `k` largest values along the first axis. Minus infinity marks a value as absent.

    Values that tie for the last places share their gradient equally.
    """
    if not on_one_cpu(x):
        return _topk_sums(x, topks)
    flat = materialize(x).reshape(len(x), math.prod(x.shape[1:]))  # one long axis vectorises best
    return [total.reshape(x.shape[1:]) for total in _topk_sums(flat, topks)]
