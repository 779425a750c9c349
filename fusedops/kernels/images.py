"""Match images, which have a row for each step of one sequence and a column for each step of another."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float, Int

from fusedops.kernels.linear import project
from fusedops.kernels.sequences import zero_padded
from fusedops.kernels.topk import topk_sums
from fusedops.ragged import Ragged


class Images(NamedTuple):
    """Image `b` is `values[:, :columns[b], :rows[b], b]`. The rest is padding, which may hold anything.

    Channels are few and rows are short, so the batch comes last: that is the axis that a CPU can vectorise.
    """

    values: Float[Array, "channels columns rows batch"]
    rows: Int[Array, " batch"]
    columns: Int[Array, " batch"]

    @property
    def mask(self) -> Bool[Array, "1 columns rows batch"]:
        _, column, row, _ = jnp.indices((1, *self.values.shape[1:3], 1), sparse=True)
        return (column < self.columns[None, None, None]) & (row < self.rows[None, None, None])


def match(x: Ragged, y: Ragged, kernel: Float[Array, "x channels y"], precision: PrecisionLike = None) -> Images:
    """`match_matrix_tensor`: channel `c` is `x @ kernel[:, c] @ y.T`."""
    left = project(zero_padded(x), kernel.reshape(len(kernel), -1), precision)
    left = left.reshape(*left.shape[:2], *kernel.shape[1:])
    return Images(jnp.einsum("bicq,bjq->cjib", left, zero_padded(y), precision=precision), x.lengths, y.lengths)


def convolve(
    images: Images,
    kernel: Float[Array, "height width inputs outputs"],
    strides: tuple[int, int] = (1, 1),
    precision: PrecisionLike = None,
) -> Images:
    """`var_conv_2d`. An image is zero outside its own size, and an even kernel reaches further back than ahead."""
    (height, width, _, _), (_, columns, rows, _) = kernel.shape, images.values.shape
    margins = [(size // 2, (size - 1) // 2) for size in (1, width, height, 1)]
    padded = jnp.pad(jnp.where(images.mask, images.values, 0), margins)
    # With so few channels `lax.conv` is slow. This shifts the rows before one product, and the columns after it.
    windows = jnp.stack([padded[:, :, u : u + rows] for u in range(height)])
    terms = jnp.einsum("vout,utjib->vojib", kernel.transpose(1, 3, 0, 2), windows, precision=precision)
    values = sum((terms[v, :, v : v + columns] for v in range(1, width)), terms[0, :, :columns])
    down, across = strides
    return Images(values[:, ::across, ::down], -(-images.rows // down), -(-images.columns // across))


def concatenate(parts: Sequence[Images]) -> Images:
    """`sequence_concat` of images of the same sizes: their channels, one part after another."""
    return parts[0]._replace(values=jnp.concatenate([part.values for part in parts]))


def topk_average(images: Images, topks: tuple[int, ...]) -> Ragged:
    """`sequence_topk_avg_pooling`: for each row, channel and `k`, the sum of the `k` largest values, over `k`."""
    sums = topk_sums(jnp.where(images.mask, images.values, -jnp.inf).swapaxes(0, 1), topks)
    averages = jnp.stack([total / k for total, k in zip(sums, topks, strict=True)], axis=1).transpose(3, 2, 0, 1)
    return Ragged(averages.reshape(*averages.shape[:2], len(images.values) * len(topks)), images.rows)
