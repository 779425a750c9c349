"""Paddle-Lite's operators for text matching, one at a time. `passes.mmdnn` replaces them with faster modules.

As in Paddle-Lite, a match image is a sequence with a step for each pixel, so any operator on sequences takes it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from converters.common.errors import InputError
from converters.layouts.mmdnn import conv_layout, grnn_layout
from converters.ops.promotion import promote
from converters.ops.registry import operator
from fusedops.kernels import images, search, sequences
from fusedops.kernels.images import Images
from fusedops.kernels.sequences import zero_padded
from fusedops.ragged import Ragged


def _promoted(x: Ragged, *weights: Array) -> tuple:
    values, *rest = promote(x.values, *weights)
    return Ragged(values, x.lengths), *rest


def _expecting(x: Ragged, lengths: Array, problem: str) -> Ragged:
    """`x`, if it has these lengths. A sequence that does not raises or, if traced, turns into NaN."""
    fits = x.lengths == lengths
    if not isinstance(fits, jax.core.Tracer) and not fits.all():
        raise InputError(f"{problem} The lengths are {x.lengths}, and not {lengths}.")
    return Ragged(jnp.where(fits[:, None, None], x.values, jnp.nan), x.lengths)


@operator("search.combine")
def combine(x: Ragged, y: Ragged, operation: str) -> Ragged:
    return sequences.combine(getattr(jnp, operation), x, y)


@operator("search.grnn")
def grnn(x: Ragged, wi: Float[Array, "3 hidden inputs"], wh: Float[Array, "3 hidden hidden"]) -> Ragged:
    kernels = (grnn_layout(w.shape[2], w.shape[1]).to_flax(w, (w.shape[2], 3 * w.shape[1])) for w in (wi, wh))
    return search.grnn(*_promoted(x, *kernels))


@operator("search.attention")
def attention(x: Ragged, w: Array, bias: Array | None, scale: float, output_scale: float) -> Ragged:
    """The softmax undoes `bias`."""
    x, kernel = _promoted(x, w.T)
    return search.search_attention(x, kernel, scale, output_scale)


@operator("search.pad")
def pad(x: Ragged) -> Ragged:
    """Makes each sequence as long as the longest, with real steps of zeros."""
    return Ragged(zero_padded(x), jnp.full_like(x.lengths, x.lengths.max(initial=0)))


@operator("search.mark_padding")
def mark_padding(x: Ragged, mark: int) -> Ragged:
    """A column that is `mark` at the steps which `pad` adds, and zero at the others."""
    return Ragged(jnp.where(x.mask, 0.0, mark)[..., None], pad(x).lengths)


@operator("search.blank")
def blank(x: Ragged) -> Ragged:
    return Ragged(jnp.zeros_like(x.values[..., :1]), x.lengths)


@operator("search.unpad")
def unpad(x: Ragged, like: Ragged) -> Ragged:
    return Ragged(zero_padded(Ragged(zero_padded(x, like.values.shape[1]), like.lengths)), like.lengths)


@operator("search.scores")
def scores(x: Ragged, y: Ragged, scale: float) -> Ragged:
    """`scale * x @ y.T`. It has a column for each step of `y`, its padding included."""
    return Ragged(scale * zero_padded(x) @ zero_padded(y).mT, x.lengths)


@operator("search.weigh")
def weigh(x: Ragged, y: Ragged, scale: float) -> Ragged:
    """`scale * x @ y`."""
    return Ragged(scale * zero_padded(x) @ zero_padded(y, x.values.shape[2]), x.lengths)


@operator("search.mask")
def mask(x: Ragged, marks: Ragged, mark: int, value: float) -> Ragged:
    """Puts `value` in the columns that stand for the steps at the end of `marks` which are all `mark`."""
    is_marked = (marks.values[..., 0] == mark) | ~marks.mask
    kept = jnp.where(is_marked, 0, jnp.arange(1, is_marked.shape[1] + 1)[None]).max(1, initial=0)
    return Ragged(
        jnp.where(jnp.arange(x.values.shape[2])[None, None] < kept[:, None, None], x.values, value), x.lengths
    )


@operator("search.softmax")
def softmax(x: Ragged, columns: Ragged | None) -> Ragged:
    """Along each row. If its columns stand for the steps of `columns`, those for their padding are left out."""
    return Ragged(jax.nn.softmax(zero_padded(x), where=None if columns is None else columns.mask[:, None]), x.lengths)


def _to_pixels(x: Images) -> Ragged:
    channels, width, height, batch = x.values.shape
    rest, column = jnp.divmod(jnp.arange(channels * height * width)[None], jnp.maximum(x.columns, 1)[:, None])
    channel, row = jnp.divmod(rest, jnp.maximum(x.rows, 1)[:, None])
    pixels = x.values.at[channel, column, row, jnp.arange(batch)[:, None]].get(mode="fill", fill_value=0)
    return Ragged(pixels[..., None], channels * x.rows * x.columns)


def _to_images(x: Ragged, rows: Ragged, columns: Ragged, channels: int) -> Images:
    problem = "A match image does not have a pixel for each channel and each pair of steps."
    pixels = _expecting(x, channels * rows.lengths * columns.lengths, problem).values[..., 0]
    shape = channels, columns.values.shape[1], rows.values.shape[1], len(pixels)
    channel, column, row, image = jnp.indices(shape, sparse=True)
    place = (channel * rows.lengths[image] + row) * columns.lengths[image] + column
    return Images(pixels.at[image, place].get(mode="fill"), rows.lengths, columns.lengths)


@operator("search.match")
def match(x: Ragged, y: Ragged, w: Float[Array, "x channels y"]) -> Ragged:
    x, kernel = _promoted(x, w)
    return _to_pixels(images.match(x, y, kernel))


@operator("search.convolve", weights=("w",))
def convolve(
    x: Ragged, rows: Ragged, columns: Ragged, w: Array, kernel_size: tuple[int, int], strides: tuple[int, int]
) -> Ragged:
    (height, width), outputs = kernel_size, len(w)
    shape = height, width, w.shape[1] // (height * width), outputs
    x, kernel = _promoted(x, conv_layout(*shape).to_flax(w, shape))
    return _to_pixels(images.convolve(_to_images(x, rows, columns, shape[2]), kernel, strides))


@operator("search.topk_average")
def topk_average(x: Ragged, rows: Ragged, columns: Ragged, channels: int, topks: tuple[int, ...]) -> Ragged:
    return images.topk_average(_to_images(x, rows, columns, channels), topks)


@operator("search.as_long_as")
def as_long_as(x: Ragged, like: Ragged) -> Ragged:
    """`x`, padded as `like` is. It checks what fusing a match took for granted."""
    problem = "The ROW and COLUMN of a top-k pooling must be as long as the matched texts, unless `fuse=False`."
    return _expecting(Ragged(zero_padded(x, like.values.shape[1]), like.lengths), x.lengths, problem)
