"""cuDNN's flash attention, with causal masks, windows and masks over the keys, in memory that is linear in the lengths.

cuDNN's own `bias` is not used: it needs a `[queries, keys]` array, and may get no gradient.

None of this has run on a GPU. So the automatic choice takes only `PlainCall`, whose masks are causal or mark padding.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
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
    limit = _MAX_DEPTH - _DEPTH_STEP * _needs_feature(masks)
    is_causal_square = scoring.last_offset == 0 and query.shape[1] == key.shape[1]
    return {
        "an NVIDIA GPU of compute capability 8.0 or later": devices.cuda_generation() >= 8,
        f"float16 or bfloat16, not {query.dtype}": query.dtype in (jnp.float16, jnp.bfloat16),
        f"heads whose width is a multiple of 8 up to {limit}, not {depth}": depth % _DEPTH_STEP == 0 and depth <= limit,
        "values as wide as the keys": value.shape[-1] == depth,
        "at least one query and one key": query.size > 0 and key.size > 0,
        "masks that are the same for every query": all(mask.shape[2] == 1 for mask in masks.keep + masks.add),
        "no segment ids": masks.segments is None,
        "no appended keys beside a causal mask": not scoring.last_offset,
        "a window only in causal self-attention, with no mask other than padding": (
            scoring.first_offset is None
            or (scoring.first_offset <= 0 and is_causal_square and not _needs_feature(masks))
        ),
        "no soft cap or finite score for hidden keys": scoring.soft_cap is None and scoring.hidden_score == -math.inf,
        "no Explicit mesh axes and no shard_map": not (mesh.explicit_axes or mesh.manual_axes),
    }


def is_plain_call(query: Heads, key: Heads, value: Heads, masks: Masks, scoring: Scoring) -> bool:
    """Whether cuDNN can do with lengths for these masks. A step of generation gains nothing from it."""
    is_sharded = any(jax.typeof(x).sharding.mesh.axis_names for x in (query, key, value))
    is_symbolic = any(jax.export.is_symbolic_dim(size) for x in (query, key) for size in x.shape)
    if _needs_feature(masks) or is_sharded or is_symbolic:
        return False
    queries, keys = query.shape[1], key.shape[1]
    return queries > 1 and (scoring.last_offset is None or queries == keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainCall(Kernel):
    """Of the query, the key, the value and the keep masks.

    It becomes cuDNN only when it is lowered for one GPU. Elsewhere, and under `jvp` or `vmap`, XLA stands in.
    """

    platforms: ClassVar[tuple[str, ...]] = ("cuda",)
    scale: float
    scoring: Scoring
    precision: PrecisionLike

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands[:3], Masks(operands[3:]), None, self.scale, self.scoring, self.precision)]

    def _attend(self, query: Heads, key: Heads, value: Heads, *keep: Array) -> Heads:
        in_xla = functools.partial(self.in_xla, precision=self.precision)
        return cudnn_attention(query, key, value, Masks(keep), self.scoring, self.scale, in_xla)

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        return [self._attend(*operands)], []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        """JAX does not hand out what cuDNN saves, so this runs the forward pass again."""
        return jax.vjp(self._attend, *operands)[1](d_outputs[0])


def cudnn_attention(
    query: Heads, key: Heads, value: Heads, masks: Masks, scoring: Scoring, scale: float, in_xla: Callable[..., Heads]
) -> Heads:
    """cuDNN leaves a query that sees no key undefined, so such a query is skipped or shown one, and then gets zeros."""
    if _needs_feature(masks):
        return _with_mask_as_feature(query * scale, key, value, masks, scoring)
    if not masks.keep:
        return _flash(query, key, value, scoring, scale)
    keep = jnp.broadcast_to(functools.reduce(jnp.logical_and, masks.keep)[:, 0, 0], key.shape[:2])
    if scoring.last_offset is None:
        return _with_lengths(query, key, value, keep, scale)

    def with_holes() -> Heads:
        if query.shape[-1] + _DEPTH_STEP <= _MAX_DEPTH:
            return _with_mask_as_feature(query * scale, key, value, masks, scoring)
        return in_xla(query, key, value, masks, None, scale, scoring)

    # Under a causal mask the order of the keys matters, so lengths can describe only padding at the two ends.
    starts_a_run = keep & ~jnp.pad(keep[:, :-1], [(0, 0), (1, 0)])
    has_holes = (starts_a_run.sum(1) > 1).any()
    return lax.cond(has_holes, with_holes, lambda: _with_padded_ends(query, key, value, keep, scoring, scale))


def _needs_feature(masks: Masks) -> bool:
    return bool(masks.add) or any(keep.shape[1] > 1 for keep in masks.keep)


def _with_lengths(query: Heads, key: Heads, value: Heads, keep: Bool[Array, "batch keys"], scale: float) -> Heads:
    """cuDNN skips the keys past a length. The order of the keys does not matter, so the visible ones go first."""
    order, lengths = jnp.argsort(~keep, axis=1)[..., None, None], keep.sum(1, dtype=jnp.int32)
    # The `where` discards whatever cuDNN leaves in the gradients of the keys that it skipped.
    key, value = (jnp.take_along_axis(jnp.where(keep[..., None, None], x, 0), order, axis=1) for x in (key, value))
    # The values are all zeros where no key is kept.
    return _flash(query, key, value, Scoring(), scale, key_lengths=jnp.maximum(lengths, 1))


def _with_padded_ends(
    query: Heads, key: Heads, value: Heads, keep: Bool[Array, "batch keys"], scoring: Scoring, scale: float
) -> Heads:
    """Moves each sequence's first real token to the front, so that lengths say where its keys and queries end."""
    starts, key_lengths = keep.argmax(1), keep.sum(1)
    query_lengths = jnp.where(key_lengths > 0, query.shape[1] - starts, 0)
    if scoring.first_offset is not None:  # the window of a later query holds only padding
        query_lengths = jnp.minimum(query_lengths, key_lengths - scoring.first_offset)

    def up_to(x: Heads, lengths: Array) -> Heads:
        """It also discards whatever cuDNN leaves in the rows that it skips, or in their gradients."""
        return jnp.where((jnp.arange(x.shape[1])[None] < lengths[:, None])[..., None, None], x, 0)

    query = up_to(_shifted(query, starts), query_lengths)
    key, value = (up_to(_shifted(x, starts), key_lengths) for x in (key, value))
    output = _flash(query, key, value, scoring, scale, jnp.maximum(query_lengths, 1), jnp.maximum(key_lengths, 1))
    return _shifted(up_to(output, query_lengths), -starts)


def _shifted(x: Heads, starts: Int[Array, " batch"]) -> Heads:
    """Each sequence from its own start on, with zeros where that leaves it."""
    places = (jnp.arange(x.shape[1])[None] + starts[:, None])[..., None, None]
    return jnp.where((places >= 0) & (places < x.shape[1]), jnp.take_along_axis(x, places, 1, mode="clip"), 0)


def _with_mask_as_feature(query: Heads, key: Heads, value: Heads, masks: Masks, scoring: Scoring) -> Heads:
    """More features, which are 1 in each query and hold the mask's value in each key, add the mask to the scores."""
    terms = [*(term.astype(jnp.float32) for term in masks.add), *(jnp.where(keep, 0, -jnp.inf) for keep in masks.keep)]
    bias = sum((term.transpose(0, 3, 1, 2) for term in terms), jnp.zeros((*key.shape[:2], 1, 1), jnp.float32))
    if bias.shape[2] > 1:  # the mask may differ within a group
        key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    key, value = (jnp.where(bias == -jnp.inf, 0, x) for x in (key, value))  # padding may hold NaN
    is_causal = scoring.last_offset is not None
    last_seen = jnp.minimum(jnp.arange(query.shape[1]), key.shape[1] - 1) if is_causal else jnp.array([-1])
    peaks = lax.cummax(lax.stop_gradient(bias), axis=1)
    peak = peaks[:, last_seen]  # the largest value that each query sees
    if scoring.first_offset is not None:
        places = jnp.arange(key.shape[1]).reshape(1, -1, 1, 1)
        last_real = lax.cummax(jnp.where(bias == -jnp.inf, -1, places), axis=1)
        peak = jnp.where(last_real >= places + scoring.first_offset, peak, -jnp.inf)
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
        scoring=scoring,
        scale=1.0,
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
    query: Heads, key: Heads, value: Heads, scoring: Scoring, scale: float,
    query_lengths: Int[Array, " batch"] | None = None, key_lengths: Int[Array, " batch"] | None = None,
) -> Heads:  # fmt: skip
    (batch, queries), keys = query.shape[:2], key.shape[1]
    # JAX's wrapper refuses to differentiate an odd number of queries or keys.
    heads = {"query": query, "key": key, "value": value}
    arrays = {name: jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for name, x in heads.items()}
    if key_lengths is not None or keys % 2:
        arrays["query_seq_lengths"] = jnp.full(batch, queries if query_lengths is None else query_lengths, jnp.int32)
        arrays["key_value_seq_lengths"] = jnp.full(batch, keys if key_lengths is None else key_lengths, jnp.int32)
        if key_lengths is not None:
            # JAX gives each device its part of the queries, but leaves the lengths as they lie. If those were whole,
            # every device would read the first few. A `where` that changes nothing makes XLA shard them as the queries.
            for name in ("query_seq_lengths", "key_value_seq_lengths"):
                arrays[name] = jnp.where(query[:, 0, 0, 0] > 0, arrays[name], arrays[name])
    # Under `vmap`, it needs every array mapped, along its first axis. This ties them; XLA removes it again.
    never = functools.reduce(jnp.logical_and, (x[(0,) * x.ndim] == 0 for x in arrays.values()), jnp.array(False))
    tied = jax.tree.map(lambda x: jnp.where(never, 0, x), arrays)
    window = None if scoring.first_offset is None else (-scoring.first_offset, 0)
    options: dict[str, Any] = {
        "scale": scale,
        "is_causal": scoring.last_offset is not None,
        "local_window_size": window,
    }
    output = jax.nn.dot_product_attention(**tied, **options, implementation="cudnn")
    return jnp.where(never, 0, output)[:, :queries]  # the output's gradient is one of those arrays
