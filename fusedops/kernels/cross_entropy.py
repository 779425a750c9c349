"""Cross entropy over many classes: from the logits, or together with their layer, a chunk of rows at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from fusedops.kernels.boundaries import is_exporting
from fusedops.kernels.devices import accumulator, on_cpu, on_one_device, vary_together

OutputLayer = Callable[..., Float[Array, "rows classes"]]
"""Called as `layer(x, needed, *weights)`. It treats each row alone, and may leave out those not in `needed`."""

FEWEST_ROWS, _MOST_ROWS = 64, 512
"""Of a chunk on a CPU. Each chunk reads all weights, so it should be large, but its logits take memory."""

_ACCELERATOR_FACTOR = 8


def row_losses(
    logits: Float[Array, "*rows classes"], labels: Int[Array, "*rows"], counts: Bool[Array, "*rows"],
    smoothing: Float[ArrayLike, ""] | None = None,
) -> Float[Array, "*rows"]:  # fmt: skip
    """Zero where a row does not count. A label that is no class gives NaN, since compiled code cannot raise."""
    logits = logits.astype(accumulator(logits.dtype))
    labels = jnp.where(counts, jnp.where(labels < 0, logits.shape[-1], labels), 0)
    losses = _surprise(logits, labels)
    if smoothing is not None:
        losses = (1 - smoothing) * losses + smoothing * (jax.nn.logsumexp(logits, -1) - logits.mean(-1))
    return jnp.where(counts, losses.astype(logits.dtype), 0)


def _softmax_parts(logits: Array) -> tuple[Array, Array, Array]:
    peak = lax.stop_gradient(logits).max(-1, keepdims=True)
    exponentials = jnp.exp(logits - peak)
    return peak, exponentials, exponentials.sum(-1, keepdims=True)


@jax.custom_jvp
def _surprise(logits: Array, labels: Array) -> Array:
    peak, _, total = _softmax_parts(logits)
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="fill")
    return (jnp.log(total) - (chosen - peak))[..., 0]


@_surprise.defjvp
def _surprise_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Its transpose is one pass over the logits. JAX's own would scatter into one more array of their size."""
    logits, labels = primals
    _, exponentials, total = _softmax_parts(logits)
    is_label = lax.broadcast_to_rank(jnp.arange(logits.shape[-1]), logits.ndim) == labels[..., None]
    slopes = exponentials * (1 / total) - is_label
    return _surprise(logits, labels), (slopes * tangents[0]).sum(-1)


@jax.jit  # a rewrite of the traced model finds the loss by this name
def summed_cross_entropy(
    logits: Float[Array, "*rows classes"], labels: Int[Array, "*rows"], counts: Bool[Array, "*rows"],
    smoothing: Float[ArrayLike, ""] | None = None,
) -> Float[Array, ""]:  # fmt: skip
    return row_losses(logits, labels, counts, smoothing).sum()


def can_chunk(x: Float[Array, "*rows features"]) -> bool:
    """Chunks need a known number of rows, and would move those of a sharded batch between devices."""
    is_symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
    return on_one_device(x) and not is_symbolic and not is_exporting() and x.size > 0


def _chunks(counts: Bool[Array, " rows"]) -> Int[Array, "chunks size"]:
    """The numbers of the rows that count. The places after those hold a number that is no row."""
    rows = len(counts)
    most = _MOST_ROWS if on_cpu() else _MOST_ROWS * _ACCELERATOR_FACTOR
    size = min(max(-(-rows // 2), FEWEST_ROWS), most, rows)
    (numbers,) = jnp.nonzero(counts, size=-(-rows // size) * size, fill_value=rows)
    return numbers.reshape(-1, size)


def _losses_of_chunk(
    layer: OutputLayer, numbers: Array, labels: Array, smoothing: Array | None, chunk: Array, *weights: Array
) -> Array:
    counts = numbers < len(labels)
    needed = None if chunk.dtype == jnp.bfloat16 else counts  # a whole chunk may get a faster product
    return row_losses(layer(chunk, needed, *weights), _take(labels, numbers), counts, smoothing)


def _take(rows: Array, numbers: Array) -> Array:
    # A true row fills the chunk up, so that no value arises which the whole batch would not have given.
    return rows.at[jnp.where(numbers < len(rows), numbers, numbers[0])].get(mode="clip")


def chunked_losses(
    layer: OutputLayer, labels: Int[Array, " rows"], counts: Bool[Array, " rows"], smoothing: Array | None,
    x: Float[Array, "rows features"], *weights: Array,
) -> Float[Array, " rows"]:  # fmt: skip
    """`row_losses` of the layer's logits. The backward pass computes each chunk's logits again."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def losses_of(numbers: Array) -> Array:
        return _losses_of_chunk(layer, numbers, labels, smoothing, _take(x, numbers), *weights)

    chunks = _chunks(counts)
    losses = lax.map(losses_of, chunks)
    return jnp.zeros_like(losses, shape=len(x)).at[chunks].set(losses, mode="drop")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def chunked_sum(
    layer: OutputLayer, labels: Int[Array, " rows"], counts: Bool[Array, " rows"], smoothing: Array | None,
    x: Float[Array, "rows features"], *weights: Array,
) -> Float[Array, ""]:  # fmt: skip
    """The sum of `chunked_losses`. A chunk's gradients are found while its logits are at hand, so none is redone."""
    return _sum_and_gradients(layer, (), labels, counts, smoothing, x, *weights)[0]


@functools.partial(chunked_sum.defjvp, symbolic_zeros=True)
def _chunked_sum_jvp(layer: OutputLayer, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    floats = tangents[3:]
    wanted = tuple(index for index, tangent in enumerate(floats) if not isinstance(tangent, SymbolicZero))
    total, gradients = _sum_and_gradients(layer, wanted, *primals)
    changes = ((gradient * floats[index]).sum() for index, gradient in zip(wanted, gradients, strict=True))
    return total, sum(changes, jnp.zeros_like(total)).astype(total.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_and_gradients(
    layer: OutputLayer, wanted: tuple[int, ...], labels: Array, counts: Array, smoothing: Array | None, *floats: Array
) -> tuple[Array, list[Array]]:
    """`floats` are `x` and the weights. The gradients are those at the positions in `wanted`."""
    labels, counts, floats = vary_together((labels, counts, floats))
    chunks = _chunks(counts)

    def add_chunk(turn: Array, sums: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        numbers = chunks[turn]

        def chunk_sum(*floats: Array) -> Array:
            return _losses_of_chunk(layer, numbers, labels, smoothing, *floats).sum()

        loss, gradients = _with_gradients(chunk_sum, wanted, _take(floats[0], numbers), *floats[1:])
        totals = [
            total.at[numbers].set(gradient.astype(total.dtype), mode="drop") if index == 0 else total + gradient
            for index, total, gradient in zip(wanted, sums[1], gradients, strict=True)
        ]
        return sums[0] + loss, totals

    logits = jax.eval_shape(lambda x, *weights: layer(x, None, *weights), *floats)
    zero = jnp.zeros_like(floats[0], accumulator(logits.dtype), shape=())
    zeros = [jnp.zeros_like(floats[index], accumulator(floats[index].dtype)) for index in wanted]
    turns = -(-counts.sum() // chunks.shape[1])
    return lax.fori_loop(0, turns, add_chunk, (zero, zeros))


@_sum_and_gradients.defjvp
def _sum_and_gradients_jvp(layer: OutputLayer, wanted: tuple[int, ...], primals: tuple, tangents: tuple) -> Any:
    """For higher derivatives. Reverse mode cannot go through a loop whose count is traced."""

    def in_fixed_chunks(*floats: Array) -> tuple[Array, list[Array]]:
        total, gradients = _with_gradients(lambda *f: chunked_losses(layer, *primals[:3], *f).sum(), wanted, *floats)
        return total, [gradient.astype(accumulator(gradient.dtype)) for gradient in gradients]

    return jax.jvp(in_fixed_chunks, primals[3:], tangents[3:])


def _with_gradients(function: Callable[..., Array], wanted: tuple[int, ...], *floats: Array) -> tuple[Array, tuple]:
    return jax.value_and_grad(function, wanted)(*floats) if wanted else (function(*floats), ())
