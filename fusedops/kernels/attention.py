"""Scaled dot-product attention, and the choice among its back ends."""

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.kernels import devices
from fusedops.kernels.blockwise import blockwise_attention
from fusedops.kernels.dropout import Dropout
from fusedops.kernels.scores import Masks, masked_scores, softmax_parts

IMPLEMENTATIONS = (None, "reference", "xla", "cudnn")

# Attention goes blockwise above these numbers of scores. On a CPU that is faster; elsewhere it only saves memory.
_CPU_SCORES_PER_HEAD = 256 * 256
_ACCELERATOR_SCORES = 2**29


def attention(
    query: Float[Array, "batch queries heads depth"],
    key: Float[Array, "batch keys heads depth"],
    value: Float[Array, "batch keys heads depth"],
    masks: Masks,
    *,
    causal_offset: int | None = None,
    dropout: Dropout | None = None,
    return_weights: bool = False,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[Float[Array, "batch queries heads depth"], Float[Array, "batch heads queries keys"] | None]:
    """Returns the output and, if asked, the weights after dropout. A query that sees no key gets zeros in both.

    Each of `masks` has four axes and broadcasts to the weights. With `causal_offset`, query `i` sees the keys up to
    `i + causal_offset`.
    """
    if implementation in (None, "cudnn"):
        obstacles = _cudnn_obstacles(query, key, masks, causal_offset, dropout, return_weights)
        if not obstacles:
            is_causal = causal_offset is not None
            return jax.nn.dot_product_attention(query, key, value, is_causal=is_causal, implementation="cudnn"), None
        if implementation == "cudnn":
            raise NotImplementedError(
                f'implementation="cudnn" needs {"; ".join(obstacles)}. Use implementation=None to choose what fits.'
            )

    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    if causal_offset is not None:
        masks = masks._replace(last_key=(jnp.arange(query.shape[2]) + causal_offset).reshape(1, 1, -1, 1))
    if implementation != "reference" and not return_weights and _is_long(query, key):
        return blockwise_attention(query, key, value, masks, dropout, precision).swapaxes(1, 2), None

    exponentials, _, total = softmax_parts(masked_scores(query, key, masks, precision))
    weights = exponentials / total
    weights = (dropout(weights) if dropout else weights).astype(value.dtype)
    return jnp.matmul(weights, value, precision=precision).swapaxes(1, 2), weights if return_weights else None


def _is_long(query: Float[Array, "batch heads queries _"], key: Float[Array, "batch heads keys _"]) -> bool:
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    if devices.on_cpu():
        return batch > 0 and queries * keys > _CPU_SCORES_PER_HEAD
    return batch * heads * queries * keys > _ACCELERATOR_SCORES


def _cudnn_obstacles(
    query: Array, key: Array, masks: Masks, causal_offset: int | None, dropout: Dropout | None, return_weights: bool
) -> list[str]:
    """The conditions of cuDNN's flash attention that this call does not meet."""
    device, depth, mesh = devices.default_device(), query.shape[-1], jax.typeof(query).sharding.mesh
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    conditions = {
        "an NVIDIA GPU of compute capability 8.0 or later": is_cuda and float(device.compute_capability) >= 8,
        f"float16 or bfloat16, not {query.dtype}": query.dtype in (jnp.float16, jnp.bfloat16),
        f"heads whose width is a multiple of 8 up to 128, not {depth}": depth % 8 == 0 and depth <= 128,
        "at least one query and one key": query.size > 0 and key.size > 0,
        "no mask but a plain causal one": not (masks.keep or masks.add or causal_offset),
        "no dropout": dropout is None,
        "return_weights=False": not return_weights,
        "no Explicit mesh axes and no shard_map": not (mesh.explicit_axes or mesh.manual_axes),
    }
    return [condition for condition, holds in conditions.items() if not holds]
