"""Attention as ONNX's `Attention`, which a runtime has one kernel for, or else as products around a `Softmax`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from converters.export.onnx.node import node
from converters.export.onnx.replacements.registry import check_equal, replaces
from converters.ops.arguments import is_symbolic
from fusedops.kernels.attention import attention
from fusedops.kernels.scores import Masks, Scoring, masked_scores


def _with_positions(masks: Masks, scoring: Scoring, queries: int) -> Masks:
    return masks._replace(positions=jnp.arange(queries).reshape(1, 1, -1, 1)) if scoring.has_offsets else masks


def _bias(masks: Masks, scoring: Scoring, query: Array, key: Array) -> tuple[Array, Array] | tuple[None, None]:
    """All masks as one term to add to the scores, and a factor of 0 for each query that sees no key, or else 1.

    A softmax would give NaN for such a query, so its row of the term is zero.
    """
    if not (jax.tree.leaves(masks) or scoring.has_offsets):
        return None, None
    masks = _with_positions(masks, scoring, query.shape[1])
    shape = jnp.broadcast_shapes((1, 1, 1, key.shape[1]), *(part.shape for part in jax.tree.leaves(masks)))
    zeros = jnp.zeros(shape, query.dtype)
    bias = masked_scores(zeros, masks, scoring._replace(soft_cap=None))
    sees_a_key = bias.max(-1, keepdims=True) != -jnp.inf
    return jnp.where(sees_a_key, bias, 0), sees_a_key.astype(query.dtype)


@replaces(attention, since=23)
def fused_attention(
    query: Float[Array, "batch queries heads depth"], key: Array, value: Array, masks: Masks,
    scoring: Scoring = Scoring(), *, scale: Any = None, dropout: Any = None, return_weights: bool = False,  # noqa: B008
    **ignored: Any,
) -> Any:  # fmt: skip
    batch, queries, heads, depth = query.shape
    is_additive = scoring.hidden_score == -math.inf and scoring.soft_cap is None
    if dropout is not None or return_weights or not is_additive or is_symbolic(heads, depth, key.shape[2]):
        return NotImplemented
    check_equal((batch, key.shape[1], depth), (key.shape[0], value.shape[1], key.shape[3]))
    check_equal(batch, value.shape[0])
    if isinstance(scale, jax.core.Tracer) or (scale is not None and scale <= 0):
        query, scale = query * jnp.asarray(scale, query.dtype), 1.0
    attributes: dict[str, Any] = {"q_num_heads": heads, "kv_num_heads": key.shape[2]}
    attributes["scale"] = float(scale or depth**-0.5)

    if scoring == Scoring(last_offset=0) and not jax.tree.leaves(masks) and key.shape[1] == queries:
        attributes, scoring = attributes | {"is_causal": 1}, Scoring()
    bias, sees_a_key = _bias(masks, scoring, query, key)
    if bias is not None:  # onnxruntime broadcasts only the batch and the heads
        check_equal(jnp.broadcast_shapes(bias.shape[:2], (batch, heads)), (batch, heads))
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], queries, key.shape[1]))

    merged = [x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) for x in (query, key, value)]
    output = node("Attention", *merged, bias, shape=(batch, queries, heads * value.shape[3]), **attributes)
    if sees_a_key is not None and sees_a_key.shape[1] == 1:
        output, sees_a_key = output * sees_a_key[:, 0], None
    output = output.reshape(batch, queries, heads, value.shape[3])
    return output if sees_a_key is None else output * sees_a_key.swapaxes(1, 2), None


@replaces(attention)
def plain_attention(
    query: Float[Array, "batch queries heads depth"], key: Array, value: Array, masks: Masks,
    scoring: Scoring = Scoring(), *, scale: Any = None, dropout: Any = None, return_weights: bool = False,  # noqa: B008
    **ignored: Any,
) -> Any:  # fmt: skip
    if dropout is not None:
        return NotImplemented
    _, queries, heads, depth = query.shape
    if key.shape[2] != heads:
        key, value = (x.repeat(heads // key.shape[2], 2) for x in (key, value))
    scale = jnp.asarray(1 / jnp.sqrt(depth) if scale is None else scale, query.dtype)
    scores = jnp.matmul(query.swapaxes(1, 2), key.transpose(0, 2, 3, 1)) * scale

    if scoring.hidden_score == -math.inf:
        bias, sees_a_key = _bias(masks, scoring, query, key)
        scores = masked_scores(scores, Masks(add=() if bias is None else (bias,)), Scoring(soft_cap=scoring.soft_cap))
    else:
        scores, sees_a_key = masked_scores(scores, _with_positions(masks, scoring, queries), scoring), None
    weights = node("Softmax", scores, axis=-1)
    output = jnp.matmul(weights, value.swapaxes(1, 2))
    if sees_a_key is not None:
        output, weights = output * sees_a_key, weights * sees_a_key
    return output.swapaxes(1, 2), weights if return_weights else None
