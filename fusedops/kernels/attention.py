"""Scaled dot-product attention, and the choice among its back ends."""

import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.checks import check_requirements
from fusedops.kernels import cudnn, devices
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
        requirements = cudnn.requirements(query, key, value, masks, causal_offset)
        requirements |= {"no dropout": dropout is None, "return_weights=False": not return_weights}
        if implementation == "cudnn":
            check_requirements(implementation, requirements)
        if all(requirements.values()):
            return cudnn.cudnn_attention(query, key, value, masks, is_causal=causal_offset is not None), None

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
