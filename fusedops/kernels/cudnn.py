"""cuDNN's flash attention, with causal masks and masks over the keys, in memory that is linear in the lengths.

cuDNN's own `bias` is not used: it needs a `[queries, keys]` array, and may get no gradient.

None of this has run on a GPU. So the automatic choice takes only `PlainCall`, and the masks are used only by name.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float, Int

from fusedops.kernels import devices
from fusedops.kernels.native.kernel import Arrays, Kernel
from fusedops.kernels.scores import Masks, Scoring

Heads = Float[Array, "batch _length _heads _width"]

_MAX_DEPTH, _DEPTH_STEP = 128, 8
_HIDDEN, _LOWEST = -(2.0**15), -(2.0**14)  # within float16: the score of a hidden key, and the floor of a finite mask
_WIDEST_GAP = 2.0**10  # a key whose mask is this far below another's gets no weight
_SWAMPING = -1e8  # added to this in float32, the scores themselves are rounded away


def requirements(query: Heads, key: Heads, value: Heads, masks: Masks, scoring: Scoring) -> dict[str, bool]:
    """What cuDNN needs of the device and the operands, and whether each holds."""
    depth, mesh = query.shape[-1], jax.typeof(query).sharding.mesh
    limit = _MAX_DEPTH - _DEPTH_STEP * _needs_feature(masks, scoring.last_offset is not None)
    return {
        "an NVIDIA GPU of compute capability 8.0 or later": devices.cuda_generation() >= 8,
        f"float16 or bfloat16, not {query.dtype}": query.dtype in (jnp.float16, jnp.bfloat16),
        f"heads whose width is a multiple of 8 up to {limit}, not {depth}": depth % _DEPTH_STEP == 0 and depth <= limit,
        "values as wide as the keys": value.shape[-1] == depth,
        "at least one query and one key": query.size > 0 and key.size > 0,
        "masks that are the same for every query": all(mask.shape[2] == 1 for mask in masks.keep + masks.add),
        "no segment ids": masks.segments is None,
        "no appended keys beside a causal mask": not scoring.last_offset,
        "no window, soft cap or finite score for hidden keys": (
            scoring.first_offset is None and scoring.soft_cap is None and scoring.hidden_score == -math.inf
        ),
        "no Explicit mesh axes and no shard_map": not (mesh.explicit_axes or mesh.manual_axes),
    }


def is_plain_call(query: Heads, key: Heads, value: Heads, masks: Masks, scoring: Scoring) -> bool:
    """Whether JAX's function takes these operands just as they are."""
    is_sharded = any(jax.typeof(x).sharding.mesh.axis_names for x in (query, key, value))
    is_symbolic = any(jax.export.is_symbolic_dim(size) for x in (query, key) for size in x.shape)
    if masks.keep or masks.add or is_sharded or is_symbolic:
        return False
    queries, keys = query.shape[1], key.shape[1]
    return queries % 2 == keys % 2 == 0 and (scoring.last_offset is None or queries == keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainCall(Kernel):
    """Becomes cuDNN only when it is lowered for one GPU. Elsewhere, and under `jvp` or `vmap`, XLA stands in."""

    platform: ClassVar[str] = "cuda"
    scale: float
    scoring: Scoring
    precision: PrecisionLike

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands, Masks(), None, self.scale, self.scoring, self.precision)]

    def _attend(self, query: Heads, key: Heads, value: Heads) -> Heads:
        is_causal = self.scoring.last_offset is not None
        return jax.nn.dot_product_attention(
            query, key, value, scale=self.scale, is_causal=is_causal, implementation="cudnn"
        )

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        return [self._attend(*operands)], []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        """JAX does not hand out what cuDNN saves, so this runs the forward pass again."""
        return jax.vjp(self._attend, *operands)[1](d_outputs[0])


def cudnn_attention(query: Heads, key: Heads, value: Heads, masks: Masks, scoring: Scoring, scale: float) -> Heads:
    """cuDNN leaves a query that sees no key undefined, so such a query is shown one, and its output then zeroed."""
    is_causal, group = scoring.last_offset is not None, query.shape[2] // key.shape[2]
    if _needs_feature(masks, is_causal):
        key, value = (x.repeat(group, axis=2) for x in (key, value))  # the mask may differ within a group
        return _with_mask_as_feature(query * scale, key, value, masks, is_causal)
    if masks.keep:
        keep = functools.reduce(jnp.logical_and, masks.keep)[:, 0, 0]
        return _with_lengths(query, key, value, jnp.broadcast_to(keep, key.shape[:2]), scale)
    return _flash(query, key, value, scale=scale, is_causal=is_causal)


def _needs_feature(masks: Masks, is_causal: bool) -> bool:
    return bool(masks.add) or any(is_causal or keep.shape[1] > 1 for keep in masks.keep)


def _with_lengths(query: Heads, key: Heads, value: Heads, keep: Bool[Array, "batch keys"], scale: float) -> Heads:
    """cuDNN skips the keys past a length. The order of the keys does not matter, so the visible ones go first."""
    order, lengths = jnp.argsort(~keep, axis=1)[..., None, None], keep.sum(1, dtype=jnp.int32)
    # The `where` discards whatever cuDNN leaves in the gradients of the keys that it skipped.
    key, value = (jnp.take_along_axis(jnp.where(keep[..., None, None], x, 0), order, axis=1) for x in (key, value))
    # The values are all zeros where no key is kept.
    return _flash(query, key, value, jnp.maximum(lengths, 1), scale=scale)


def _with_mask_as_feature(query: Heads, key: Heads, value: Heads, masks: Masks, is_causal: bool) -> Heads:
    """More features, which are 1 in each query and hold the mask's value in each key, add the mask to the scores."""
    terms = [*(term.astype(jnp.float32) for term in masks.add), *(jnp.where(keep, 0, -jnp.inf) for keep in masks.keep)]
    bias = sum((term.transpose(0, 3, 1, 2) for term in terms), jnp.zeros((*key.shape[:3], 1), jnp.float32))
    last_seen = jnp.minimum(jnp.arange(query.shape[1]), key.shape[1] - 1) if is_causal else jnp.array([-1])
    peaks = lax.cummax(lax.stop_gradient(bias), axis=1)
    peak = peaks[:, last_seen]  # the largest value that each query sees
    bias = jnp.where(bias == -jnp.inf, _HIDDEN, jnp.maximum(_with_narrow_gaps(bias, peaks, last_seen[-1]), _LOWEST))
    # A second feature holds the digits that half precision drops from the first.
    info = jnp.finfo(key.dtype)
    rest = lax.stop_gradient(bias - lax.reduce_precision(bias, info.nexp, info.nmant))

    def extend(x: Heads, *features: Array | float) -> Heads:
        columns = (jnp.broadcast_to(jnp.asarray(feature, x.dtype), (*x.shape[:3], 1)) for feature in features)
        return jnp.pad(jnp.concatenate([x, *columns], axis=-1), [(0, 0)] * 3 + [(0, _DEPTH_STEP - len(features))])

    depth = query.shape[-1]
    output = _flash(
        query=extend(jnp.where(peak < _SWAMPING, 0, query), 1, 1),
        key=extend(key, bias - rest, rest),
        value=extend(value),
        scale=1.0,
        is_causal=is_causal,
    )
    return jnp.where(peak == -jnp.inf, 0, output[..., :depth])


def _with_narrow_gaps(bias: Array, peaks: Array, last_seen: Array) -> Array:
    """Brings a mask within half precision, and leaves the weights of every query as they are.

    An early query under a causal mask may see only very low values, whose differences still matter. So the mask is not
    cut off at a floor. Instead each leap of its running maximum shrinks to `_WIDEST_GAP`.
    """
    peaks = jnp.nan_to_num(peaks)
    leaps = jnp.minimum(jnp.diff(peaks, axis=1, prepend=peaks[:, :1]), _WIDEST_GAP)
    levels = leaps.cumsum(1)
    return jnp.maximum(jnp.nan_to_num(bias) - peaks, -_WIDEST_GAP) + (levels - levels[:, last_seen, None])


def _flash(
    query: Heads, key: Heads, value: Heads, lengths: Int[Array, " batch"] | None = None, **options: Any
) -> Heads:
    (batch, queries), keys = query.shape[:2], key.shape[1]
    # JAX's wrapper refuses to differentiate an odd number of queries or keys.
    heads = {"query": query, "key": key, "value": value}
    arrays = {name: jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for name, x in heads.items()}
    if lengths is not None or keys % 2:
        arrays["query_seq_lengths"] = jnp.full(batch, queries + queries % 2, jnp.int32)
        arrays["key_value_seq_lengths"] = jnp.full(batch, keys if lengths is None else lengths, jnp.int32)
        if lengths is not None:
            # JAX gives each device its part of the queries, but leaves the lengths as they lie. If those were whole,
            # every device would read the first few. A `where` that changes nothing makes XLA shard them as the queries.
            for name in ("query_seq_lengths", "key_value_seq_lengths"):
                arrays[name] = jnp.where(query[:, 0, 0, 0] > 0, arrays[name], arrays[name])
    # Under `vmap`, it needs every array mapped, along its first axis. This ties them; XLA removes it again.
    never = functools.reduce(jnp.logical_and, (x[(0,) * x.ndim] == 0 for x in arrays.values()), jnp.array(False))
    tied = jax.tree.map(lambda x: jnp.where(never, 0, x), arrays)
    output = jax.nn.dot_product_attention(**tied, **options, implementation="cudnn")
    return jnp.where(never, 0, output)[:, :queries]  # the output's gradient is one of those arrays
