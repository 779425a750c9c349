"""The grouped product of a mixture of experts: each run of rows is multiplied by its own expert's matrix.

Accelerators run `jax.lax.ragged_dot`. On a CPU that multiplies every row by every matrix. So where the native kernel
cannot run, each group is padded to whole tiles of rows, and a loop multiplies each tile by one matrix. The shapes are
static, and the work does not grow with the experts.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float, Int

from fusedops.kernels import backends, native
from fusedops.kernels.devices import on_cpu
from fusedops.kernels.interception import hidden
from fusedops.kernels.native.kernel import Arrays, Kernel

_LARGEST_TILE = 256


class _Tiles(NamedTuple):
    group: Int[Array, " tiles"]
    rows: Int[Array, "tiles size"]
    """The row in each place. Padding has an index past the last row."""


@hidden()
def grouped_product(
    x: Float[Array, "rows inputs"], matrices: Float[Array, "groups inputs outputs"], ends: Int[Array, " groups"]
) -> Float[Array, "rows outputs"]:
    """`ends` has the end of each group. Rows after the last give zeros."""
    implementation = backends.resolve(None)
    if native.applies(implementation, x, matrices, widens=matrices.dtype == jnp.bfloat16):
        kernel = native.GroupedProduct(is_required=implementation == "native", in_xla=_in_xla)
        # PyTorch stores the outputs first and transposes the stack for this product, so XLA cancels the two transposes.
        return native.run(kernel, x, matrices.mT, ends)[0]
    if implementation == "reference" or (implementation == "xla" and on_cpu()):
        return _in_tiles(x, matrices, ends)
    return _in_xla(x, matrices, ends)


def _in_xla(x: Array, matrices: Array, ends: Array) -> Array:
    kernel = _RaggedDot(is_required=False, in_xla=_in_tiles, precision=native.resolve_precision(None))
    return native.run(kernel, x, matrices, ends)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RaggedDot(Kernel):
    """Becomes `ragged_dot` when it is lowered for an accelerator. Tiles stand in under `vmap`, which that refuses."""

    platforms: ClassVar[tuple[str, ...]] = ("cuda", "other")
    is_foreign: ClassVar[bool] = False
    precision: PrecisionLike

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands)]

    def _multiply(self, x: Array, matrices: Array, ends: Array) -> Array:
        # A device may leave the rows after the last group unwritten, in the result and in the gradient.
        has_group = (jnp.arange(x.shape[0]) < ends[-1])[:, None]
        sizes = jnp.diff(ends, prepend=0).astype(jnp.int32)
        y = lax.ragged_dot(jnp.where(has_group, x, 0), matrices, sizes, precision=self.precision)
        return jnp.where(has_group, y, 0)

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        return [self._multiply(*operands)], []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        return jax.vjp(self._multiply, *operands)[1](d_outputs[0])


def _in_tiles(x: Array, matrices: Array, ends: Array) -> Array:
    tiles = _cut_into_tiles(ends, len(x))
    y = _multiply_tiles(_gather(x, tiles), matrices, tiles.group)
    return jnp.zeros((len(x), y.shape[-1]), y.dtype).at[tiles.rows].add(y, mode="drop")


def _cut_into_tiles(ends: Int[Array, " groups"], rows: int) -> _Tiles:
    # With tiles of half an average group, padding adds at most half as much work again.
    groups = len(ends)
    size = min(max(rows // (2 * groups), 1), _LARGEST_TILE)
    most_tiles = (rows + min(groups, rows) * (size - 1)) // size

    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    counts = (ends - starts + size - 1) // size
    tile_ends = jnp.cumsum(counts)
    tile = jnp.arange(most_tiles)
    group = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), groups - 1)
    first_row = starts[group] + (tile - (tile_ends - counts)[group]) * size
    row = first_row[:, None] + jnp.arange(size)[None, :]
    return _Tiles(group, jnp.where(row < ends[group][:, None], row, rows))


def _gather(x: Float[Array, "rows inputs"], tiles: _Tiles) -> Float[Array, "tiles size inputs"]:
    return x.at[tiles.rows].get(mode="fill", fill_value=0)


def _each_tile(x: Array, matrices: Array, group: Array, axis: int) -> Array:
    """Contracts each tile with that `axis` of its group's matrix."""

    def multiply(pair: tuple[Array, Array]) -> Array:
        tile, index = pair
        return jnp.tensordot(tile, lax.dynamic_index_in_dim(matrices, index, keepdims=False), (1, axis))

    return lax.map(multiply, (x, group))


@jax.custom_vjp
def _multiply_tiles(
    x: Float[Array, "tiles size inputs"], matrices: Float[Array, "groups inputs outputs"], group: Int[Array, " tiles"]
) -> Float[Array, "tiles size outputs"]:
    """Autodiff would keep a copy of the matrix for each tile, and add to the gradients of all groups at each."""
    return _each_tile(x, matrices, group, axis=0)


def _forward(x: Array, matrices: Array, group: Array) -> tuple[Array, tuple]:
    return _each_tile(x, matrices, group, axis=0), (x, matrices, group)


def _backward(saved: tuple, cotangent: Array) -> tuple[Array, Array, None]:
    x, matrices, group = saved
    wide = jnp.promote_types(matrices.dtype, jnp.float32)

    def accumulate(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        tile, tile_cotangent, index = step
        return total.at[index].add(jnp.matmul(tile.T, tile_cotangent, preferred_element_type=wide)), None

    total, _ = lax.scan(accumulate, jnp.zeros_like(matrices, wide), (x, cotangent, group))
    return _each_tile(cotangent, matrices, group, axis=1), total.astype(matrices.dtype), None


_multiply_tiles.defvjp(_forward, _backward)
