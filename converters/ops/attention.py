"""Attention as a function, and what the graph needs around a fused `MultiHeadAttention`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from converters.ops.draws import Rng, dropout_mask
from converters.ops.masks import Mask
from converters.ops.registry import operator
from converters.ops.scores import from_argument
from fusedops.attention import StructuredMask
from fusedops.kernels.attention import attention
from fusedops.kernels.dropout import Dropout


@operator(mode_flag="train", rate="dropout_p", takes_masks=True)
def scaled_dot_product_attention(
    query: Float[Array, "*batch queries depth"],
    key: Float[Array, "*batch keys depth"],
    value: Float[Array, "*batch keys width"],
    attn_mask: Shaped[Array, "*#batch #queries #keys"] | Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    train: bool = True,
    rng: Rng,
) -> Float[Array, "*batch queries width"]:
    shape = (*query.shape[:-1], key.shape[-2])
    mask = from_argument(attn_mask, shape, is_causal)
    return attend(query, key, value, mask, scale, dropout_mask(rng, dropout_p) if train else None, enable_gqa)


def attend(
    query: Float[Array, "*batch queries depth"], key: Float[Array, "*_batch keys depth"],
    value: Float[Array, "*_batch keys width"], mask: StructuredMask, scale: float | None, dropout: Dropout | None,
    is_grouped: bool,
) -> Float[Array, "*batch queries width"]:  # fmt: skip
    """Calls the kernel for any number of leading axes, the last of which has the heads."""
    # With grouped heads, the keys and the values keep their own number of heads and broadcast in all else.
    key_heads = math.lcm(key.shape[-3], value.shape[-3]) if is_grouped else None
    if key_heads:
        key, value = (x if x.shape[-3] == key_heads else x.repeat(key_heads // x.shape[-3], -3) for x in (key, value))
        key_batch = (*jnp.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3]), key_heads)
        batch = (*key_batch[:-1], query.shape[-3])
    else:
        batch = key_batch = jnp.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])

    def four_axes(x: Array) -> Array:
        if len(batch) <= 2:
            return lax.broadcast_to_rank(x, 4)
        x = lax.broadcast_to_rank(x, len(batch) + 2)
        return jnp.broadcast_to(x, (*batch[:-1], *x.shape[-3:])).reshape(math.prod(batch[:-1]), *x.shape[-3:])

    def split_heads(x: Array, leading: tuple[int, ...]) -> Array:
        # The source has one dtype for all three. In a model that was narrowed since, rotary embeddings widen two.
        return four_axes(jnp.broadcast_to(x.astype(value.dtype), (*leading, *x.shape[-2:]))).swapaxes(1, 2)

    query, key, value = split_heads(query, batch), split_heads(key, key_batch), split_heads(value, key_batch)
    output, _ = attention(
        query,
        key,
        value,
        jax.tree.map(four_axes, mask.masks),
        mask.scoring,
        scale=scale,
        dropout=dropout,
        precision=jax.config.values["jax_default_matmul_precision"],
    )
    return output.swapaxes(1, 2).reshape(*batch, output.shape[1], output.shape[3])


@operator("fusedops.scores_mask")
def scores_mask(mask: Array | None, form: str, heads: int | None, appended: int) -> Array | None:
    """A mask as floats to add to scores of `[batch, heads, queries, keys]`.

    Args:
      mask: broadcasts to the scores of the source.
      form: "add", "hide" (True hides), or "keep" (True keeps, and floats are added).
      heads: given if the source had batch and heads on one axis.
      appended: the number of keys at the end that the layer appends itself, and that the mask leaves visible.
    """
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if form == "hide" or (form == "keep" and mask.dtype == bool):
        mask = jnp.where(mask, *((-jnp.inf, 0.0) if form == "hide" else (0.0, -jnp.inf)))
    if heads and mask.ndim == 3 and mask.shape[0] != 1:
        mask = mask.reshape(-1, heads, *mask.shape[1:])
    mask = lax.broadcast_to_rank(mask.astype(jnp.result_type(mask, float)), 4)
    return mask[..., :-appended] if appended else mask


@operator("fusedops.has_shapes")
def has_shapes(tensors: list[Array], patterns: tuple[tuple[int | str, ...], ...]) -> bool:
    """In a pattern, a name stands for the same size wherever it occurs."""
    named: dict[int | str, int] = {}
    return all(
        x.ndim == len(pattern)
        and all(
            size == (p if isinstance(p, int) else named.setdefault(p, size))
            for size, p in zip(x.shape, pattern, strict=True)
        )
        for x, pattern in zip(tensors, patterns, strict=True)
    )


class Nested(NamedTuple):
    """The padded form of the nested tensor that `nn.TransformerEncoder` makes on its fast path."""

    values: Float[Array, "batch steps width"]
    padding: Bool[Array, "batch steps"]


@operator("_nested_tensor_from_mask")
def nest(values: Array, real: Array, mask_check: bool = True) -> Nested:
    return Nested(values, jnp.arange(real.shape[1])[None] >= real.sum(1, keepdims=True))


@operator("fusedops.unnest")
def unnest(x: Nested | Array) -> tuple[Array, Array]:
    return (x.values, x.padding) if isinstance(x, Nested) else (x, jnp.zeros(x.shape[:2], bool))


@operator("fusedops.nest_like")
def nest_like(values: Array, model: Nested | Array) -> Nested | Array:
    return Nested(values, model.padding) if isinstance(model, Nested) else values


@operator()
def to_padded_tensor(x: Nested, padding: float, output_size: list[int] | None = None) -> Array:
    return jnp.where(x.padding[..., None], padding, x.values)
