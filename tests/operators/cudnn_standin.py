"""Runs JAX's real cuDNN wrapper on CPU devices, with its checks, its `vmap` rule and its partitioning.

Only the innermost custom call is replaced. Like XLA's, it takes the batch size from the query and reads that many
lengths. It gives NaN for a query that sees no key or lies past its length, which cuDNN leaves undefined.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir


def attend(query, key, value, query_lengths, key_lengths, scale, mask_type, sliding_window_length, **_):
    key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="float32") * scale
    batch, _, queries, keys = scores.shape
    rows, columns = jnp.indices((1, 1, queries, keys), sparse=True)[2:]
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(columns <= rows, scores, -jnp.inf)
    if sliding_window_length:
        scores = jnp.where(columns > rows - sliding_window_length, scores, -jnp.inf)
    is_skipped = jnp.zeros_like(rows, bool)
    if wrapper.has_padding(mask_type):
        is_skipped = rows >= query_lengths[:batch, None, None, None]
        scores = jnp.where(columns < key_lengths[:batch, None, None, None], scores, -jnp.inf)
    weights = jax.nn.softmax(jnp.where(is_skipped, 0, scores)).astype(value.dtype)
    output = jnp.where(is_skipped.swapaxes(1, 2), jnp.nan, jnp.einsum("bhqk,bkhd->bqhd", weights, value))
    return output, jax.nn.logsumexp(scores, -1)


def forward(query, key, value, bias, query_lengths, key_lengths, *_, is_training, **options):
    return attend(query, key, value, query_lengths, key_lengths, **options)[: 1 + is_training]


def backward(query, key, value, bias, query_lengths, key_lengths, *rest, **options):
    d_output = rest[6]
    return jax.vjp(lambda *x: attend(*x, query_lengths, key_lengths, **options)[0], query, key, value)[1](d_output)


def install():
    mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(forward), platform="cpu")
    mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(backward), platform="cpu")
