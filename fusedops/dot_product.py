"""Attention as a function of its heads."""

import contextvars
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from fusedops import layers
from fusedops.checks import check_broadcasts, check_choice, check_fraction, check_shape
from fusedops.kernels.attention import IMPLEMENTATIONS, attention, log_normalizers
from fusedops.kernels.dropout import Dropout
from fusedops.kernels.scores import Masks, Scoring, Segments

RECALL = contextvars.ContextVar[Callable[..., list[Array]] | None]("recall", default=None)
"""Set while a model generates with a cache. It takes the keys, the values and the mask, and adds the earlier tokens."""


def dot_product_attention(
    query: Float[ArrayLike, "*batch queries heads depth"],
    key: Float[ArrayLike, "*batch keys key_heads depth"],
    value: Float[ArrayLike, "*batch keys key_heads width"],
    bias: Float[ArrayLike, "..."] | None = None,
    mask: Bool[ArrayLike, "..."] | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[ArrayLike, " batch"] | None = None,
    key_value_seq_lengths: Int[ArrayLike, " batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["reference", "xla", "native", "cudnn"] | None = None,
    return_residual: bool = False,
    segment_ids: Int[ArrayLike, "*batch queries"] | None = None,
    soft_cap: float | None = None,
    mask_value: float = -math.inf,
    dropout_rate: float = 0.0,
    dropout_rng: PRNGKeyArray | None = None,
    dropout: layers.Dropout | None = None,
    rngs: nnx.RngStream | None = None,
    precision: PrecisionLike = None,
) -> Any:
    """Computes attention like `jax.nn.dot_product_attention`, with dropout, packing, soft caps and linear memory.

    Unlike in JAX's function, the values may have another width than the keys, and a query whose keys are all hidden
    gets an output of zeros.

    Args:
      query: an array of shape `[batch, queries, heads, depth]`. You may leave the batch axis out of all three inputs.
      key: an array of shape `[batch, keys, key_heads, depth]`. If it has fewer heads than `query`, neighbouring query
        heads share one.
      value: an array of shape `[batch, keys, key_heads, width]`.
      bias: an array that is added to the scores, and gets a gradient. It must broadcast to
        `[batch, heads, queries, keys]`.
      mask: a boolean array in which True keeps a key. It must broadcast to the same shape, but is never expanded in
        memory, so a padding mask of shape `[batch, 1, 1, keys]` is cheap.
      scale: the factor for the dot products of queries and keys. The default is `depth ** -0.5`.
      is_causal: whether to hide the keys after position `i` from query `i`.
      query_seq_lengths: the number of real queries in each sequence. The others get zeros.
      key_value_seq_lengths: the number of real keys in each sequence. The others are hidden.
      local_window_size: how many keys a query sees to its left and to its right, or one number for both.
      implementation: the back end, as for `MultiHeadAttention`.
      return_residual: whether to also return the log-sum-exp of each query's scores, of shape
        `[batch, queries, heads]`. It has no gradient, and computing it takes quadratic memory.
      segment_ids: integers of shape `[batch, length]`, for several documents that are packed into one sequence. A query
        sees only the keys that have its own id. There must be as many keys as queries.
      soft_cap: if given, each scaled dot product `s` becomes `soft_cap * tanh(s / soft_cap)` before the bias is added.
      mask_value: the score of a hidden key. If it is finite, a query whose keys are all hidden attends equally to all.
      dropout_rate: the rate of dropout on the attention weights.
      dropout_rng: a key from `jax.random.key`. It is required if `dropout_rate` is not zero.
      dropout: a `fusedops.Dropout`, in place of those two. Its rate applies to the weights, unless it is in eval mode.
      rngs: the stream from which `dropout` draws, if not from its own.
      precision: JAX's precision for the matrix multiplications.

    Returns:
      An array of shape `[batch, queries, heads, width]`. With `return_residual`, the pair of that and the log-sum-exp.

    Examples:
      >>> query, key, value = jnp.ones((2, 5, 4, 8)), jnp.ones((2, 7, 2, 8)), jnp.ones((2, 7, 2, 3))
      >>> fusedops.dot_product_attention(query, key, value, soft_cap=50.0, local_window_size=(3, 0)).shape
      (2, 5, 4, 3)
    """
    check_choice("implementation", implementation, IMPLEMENTATIONS)
    check_fraction("dropout_rate", dropout_rate)
    if dropout_rate and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs a `dropout_rng`, such as `jax.random.key(0)`.")
    if dropout_rate and dropout is not None:
        raise ValueError("Pass either `dropout_rate` or `dropout`.")
    if soft_cap is not None and not soft_cap > 0:
        raise ValueError(f"`soft_cap` must be positive, but is {soft_cap}.")
    operands = [jnp.asarray(x) for x in (query, key, value)]
    if (recall := RECALL.get()) is not None:
        operands[1:] = recall(*operands[1:], bias if mask is None else mask)
    sizes, is_batched = _check_heads(*operands), operands[0].ndim == 4
    query, key, value = (lax.broadcast_to_rank(x.astype(jnp.result_type(*operands, float)), 4) for x in operands)

    keep = [] if mask is None else [_four_axes("mask", mask, sizes)]
    if keep and keep[0].dtype != bool:
        raise ValueError(f"`mask` must be boolean, but has dtype {keep[0].dtype}. Pass one that is added as `bias`.")
    if key_value_seq_lengths is not None:
        keep.append(_is_within("key_value_seq_lengths", key_value_seq_lengths, key)[:, None, None])
    add = () if bias is None else (_four_axes("bias", bias, sizes),)
    segments = None if segment_ids is None else _segments(segment_ids, sizes, is_batched)
    masks = Masks(tuple(keep), add, segments=segments)

    left, right = local_window_size if isinstance(local_window_size, tuple | list) else (local_window_size,) * 2
    if is_causal:
        right = 0 if right is None else min(right, 0)
    scoring = Scoring(None if left is None else -left, right, soft_cap, float(mask_value))
    drop = None if dropout is None else dropout.draw(rngs)
    if dropout_rate and dropout_rng is not None:
        drop = Dropout(dropout_rng, dropout_rate)
    options: dict[str, Any] = {"scale": scale, "precision": precision, "implementation": implementation}
    with jax.named_scope("dot_product_attention"):
        output, _ = attention(query, key, value, masks, scoring, dropout=drop, **options)
    if query_seq_lengths is not None:
        output = jnp.where(_is_within("query_seq_lengths", query_seq_lengths, query)[..., None, None], output, 0)

    if not return_residual:
        return output if is_batched else output[0]
    residual = log_normalizers(
        query, key, masks, scoring, query.shape[3] ** -0.5 if scale is None else scale, precision
    )
    results = output, lax.stop_gradient(residual).astype(output.dtype)
    return results if is_batched else tuple(x[0] for x in results)


def _check_heads(query: Array, key: Array, value: Array) -> dict[str, int]:
    """Returns the axes of the scores."""
    axes = dict.fromkeys(("queries", "heads", "depth"))
    check_shape("query", query, {"batch": None} | axes, axes)
    batch = {"batch": query.shape[0]} if query.ndim == 4 else {}
    queries, heads, depth = query.shape[-3:]
    check_shape("key", key, batch | {"keys": None, "key_heads": None, "depth": depth})
    keys, key_heads, _ = key.shape[-3:]
    check_shape("value", value, batch | {"keys": keys, "key_heads": key_heads, "width": None})
    if not key_heads or heads % key_heads:
        raise ValueError(f"The {key_heads} heads of `key` must divide the {heads} heads of `query`.")
    return {"batch": batch.get("batch", 1), "heads": heads, "queries": queries, "keys": keys}


def _four_axes(name: str, array: ArrayLike, sizes: dict[str, int]) -> Array:
    array = jnp.asarray(array)
    check_broadcasts(name, array, sizes)
    return lax.broadcast_to_rank(array, 4)


def _segments(segment_ids: ArrayLike, sizes: dict[str, int], is_batched: bool) -> Segments:
    ids = jnp.asarray(segment_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"`segment_ids` must be integers, but has dtype {ids.dtype}.")
    if sizes["queries"] != sizes["keys"]:
        raise ValueError(
            f"`segment_ids` needs as many keys as queries, but there are {sizes['keys']} and {sizes['queries']}. "
            "Pass a `mask` instead."
        )
    batch = {"batch": sizes["batch"]} if is_batched else {}
    check_shape("segment_ids", ids, batch | {"length": sizes["queries"]})
    ids = lax.broadcast_to_rank(ids, 2)
    return Segments(ids[:, None, :, None], ids[:, None, None, :])


def _is_within(name: str, lengths: ArrayLike, heads: Array) -> Bool[Array, "batch steps"]:
    lengths = jnp.atleast_1d(jnp.asarray(lengths))
    check_shape(name, lengths, {"batch": heads.shape[0]})
    return jnp.arange(heads.shape[1])[None] < lengths[:, None]
