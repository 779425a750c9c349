"""Scaled dot-product attention, and the choice among its back ends."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.checks import check_requirements
from fusedops.kernels import backends, cudnn, native
from fusedops.kernels.blockwise import blockwise_attention
from fusedops.kernels.boundaries import boundary
from fusedops.kernels.dropout import Dropout, DropoutMask
from fusedops.kernels.scores import Masks, Scoring, Segments, masked_scores, products, softmax_parts

IMPLEMENTATIONS = (None, "reference", "xla", "native", "cudnn")

# Attention goes blockwise above this many scores for each head. On a CPU that is faster; elsewhere it saves memory.
_SCORES_PER_HEAD = 256 * 256

Heads = Float[Array, "batch _length _heads _width"]
Weights = Float[Array, "batch heads queries keys"]

_NOTED = contextvars.ContextVar[list[Callable[[], Array]] | None]("weights", default=None)


@contextlib.contextmanager
def noting_weights() -> Iterator[list[Callable[[], Array]]]:
    """Gives a list, to which each call of `attention` meanwhile adds a function that computes its weights."""
    noted: list[Callable[[], Array]] = []
    token = _NOTED.set(noted)
    try:
        yield noted
    finally:
        _NOTED.reset(token)


@boundary
def attention(
    query: Float[Array, "batch queries heads depth"],
    key: Float[Array, "batch keys key_heads depth"],
    value: Float[Array, "batch keys key_heads width"],
    masks: Masks,
    scoring: Scoring = Scoring(),  # noqa: B008  (it is immutable)
    *,
    scale: float | None = None,
    dropout: Dropout | None = None,
    return_weights: bool = False,
    precision: PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[Float[Array, "batch queries heads width"], Weights | None]:
    """Returns the output and, if asked, the weights after dropout. A query with no finite score gets zeros in both.

    Each of `masks` has four axes and broadcasts to the weights. Neighbouring heads of the queries share a head of the
    keys, if those are fewer. `scale` multiplies the products, and is `depth ** -0.5` by default.
    """
    implementation = backends.resolve(implementation, IMPLEMENTATIONS)
    batch, queries, heads, depth = query.shape
    if isinstance(scale, jax.core.Tracer):  # the kernels take only a constant
        query, scale = query * scale.astype(query.dtype), 1.0
    scale = depth**-0.5 if scale is None else float(scale)

    dropped = None if dropout is None else dropout.mask((batch, heads, queries, key.shape[1]))
    if (noted := _NOTED.get()) is not None:
        noted.append(lambda: _dense(query, key, value, masks, dropped, scale, scoring, precision)[1])

    if implementation in (None, "cudnn"):
        scoring = _without_idle_window(scoring, queries)
        requirements = cudnn.requirements(query, key, value, masks, scoring)
        requirements |= {"no dropout": dropout is None, "return_weights=False": not return_weights}
        if implementation == "cudnn":
            check_requirements(implementation, requirements)
            in_xla = functools.partial(_tuned, precision=precision)
            return cudnn.cudnn_attention(query, key, value, masks, scoring, scale, in_xla), None
        if all(requirements.values()) and cudnn.is_plain_call(query, key, value, masks, scoring):
            kernel = cudnn.PlainCall(
                is_required=False, in_xla=_tuned, scale=scale, scoring=scoring, precision=precision
            )
            return native.run(kernel, query, key, value, *masks.keep)[0], None

    operands = query, key, value, masks, dropped, scale, scoring
    if native.applies(implementation, query, key, value, pays=lambda: not return_weights, widens=True):
        output = _native(*operands, precision, is_required=implementation == "native")
        return output, _dense(*operands, precision)[1] if return_weights else None
    if return_weights or implementation == "reference":
        output, weights = _dense(*operands, precision)
        return output, weights if return_weights else None
    return _tuned(*operands, precision), None


def _without_idle_window(scoring: Scoring, queries: Any) -> Scoring:
    """A model's window is often longer than its input."""
    is_idle = scoring.first_offset is not None and isinstance(queries, int) and scoring.first_offset <= 1 - queries
    return scoring._replace(first_offset=None) if is_idle else scoring


def _native(
    query: Heads, key: Heads, value: Heads, masks: Masks, dropout: DropoutMask | None, scale: float,
    scoring: Scoring, precision: PrecisionLike, *, is_required: bool,
) -> Heads:  # fmt: skip
    masks = masks._replace(add=tuple(term.astype(jnp.float32) for term in masks.add))
    if query.shape[1] == 1 and len(jax.tree.leaves(masks)) == len(masks.add) == 1 and not scoring.has_offsets:
        masks = masks._replace(add=(_with_infinities(masks.add[0]),))
    if masks.segments is not None:
        segments = (jnp.broadcast_to(ids, (len(query), *ids.shape[1:])).astype(jnp.int32) for ids in masks.segments)
        masks = masks._replace(segments=Segments(*segments))
    leaves, modifiers = jax.tree.flatten((masks, dropout))
    kernel = native.Attention(
        is_required=is_required,
        in_xla=_tuned,
        modifiers=modifiers,
        scale=scale,
        scoring=scoring,
        precision=native.resolve_precision(precision),
    )
    return native.run(kernel, query, key, value, *leaves)[0]


def _with_infinities(bias: Array) -> Array:
    """The kernel skips keys at minus infinity, such as the empty part of a cache. Models add the lowest float."""
    is_hidden = bias < -1e30
    return jnp.where(is_hidden & ~is_hidden.all(axis=-1, keepdims=True), -jnp.inf, bias)


def _tuned(
    query: Heads, key: Heads, value: Heads, masks: Masks, dropout: DropoutMask | None, scale: float,
    scoring: Scoring, precision: PrecisionLike,
) -> Heads:  # fmt: skip
    if not _is_long(query, key):
        return _dense(query, key, value, masks, dropout, scale, scoring, precision)[0]
    operands = _heads_first(query * scale, key, value, masks, dropout, scoring)
    return _ungrouped(blockwise_attention(*operands, scoring, precision)).swapaxes(1, 2)


def _dense(
    query: Heads, key: Heads, value: Heads, masks: Masks, dropout: DropoutMask | None, scale: float,
    scoring: Scoring, precision: PrecisionLike,
) -> tuple[Heads, Weights]:  # fmt: skip
    queries, keys, values, masks, dropout = _heads_first(query * scale, key, value, masks, dropout, scoring)
    exponentials, _, total = softmax_parts(masked_scores(products(queries, keys, precision), masks, scoring))
    weights = exponentials / total
    weights = (dropout(weights) if dropout else weights).astype(value.dtype)
    return _ungrouped(jnp.matmul(weights, values, precision=precision)).swapaxes(1, 2), _ungrouped(weights)


def log_normalizers(
    query: Heads, key: Heads, masks: Masks, scoring: Scoring, scale: float, precision: PrecisionLike
) -> Float[Array, "batch queries heads"]:
    """The log-sum-exp of each query's scores, for merging the results for several sets of keys."""
    queries, keys, _, masks, _ = _heads_first(query * scale, key, key, masks, None, scoring)
    scores = _ungrouped(masked_scores(products(queries, keys, precision), masks, scoring))
    return jax.nn.logsumexp(scores, -1).swapaxes(1, 2)


def _heads_first(
    query: Heads, key: Heads, value: Heads, masks: Masks, dropout: DropoutMask | None, scoring: Scoring
) -> tuple[Array, Array, Array, Masks, DropoutMask | None]:
    """As `[batch, heads, length, _]`. Grouped heads get two axes, and the keys broadcast along the second."""
    heads, key_heads = query.shape[2], key.shape[2]
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    if scoring.has_offsets:
        masks = masks._replace(positions=jnp.arange(query.shape[2]).reshape(1, 1, -1, 1))

    def grouped(x: Array) -> Array:
        if x.shape[1] != heads:
            return x[:, :, None]
        return x.reshape(x.shape[0], key_heads, heads // key_heads, *x.shape[2:])

    operands: Any = query, key, value, masks, dropout
    query, key, value, masks, dropout = operands if heads == key_heads else jax.tree.map(grouped, operands)

    # A key that no query sees may be padding. A weight of zero would not stop a NaN there.
    visible = [keep for keep in masks.keep if keep.shape[-2] == 1 and scoring.hidden_score == -math.inf]
    visible += [term != -jnp.inf for term in masks.add if term.shape[-2] == 1 and scoring.hidden_score == -math.inf]
    if visible:
        is_real = functools.reduce(jnp.logical_and, visible).mT
        key, value = jnp.where(is_real, key, 0), jnp.where(is_real, value, 0)
    return query, key, value, masks, dropout


def _ungrouped(x: Array) -> Array:
    return x if x.ndim == 4 else x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])


def _is_long(query: Heads, key: Heads) -> bool:
    (batch, queries, _, _), keys = query.shape, key.shape[1]
    if any(map(jax.export.is_symbolic_dim, (queries, keys))):  # the number of blocks must be known
        return False
    return queries * keys > _SCORES_PER_HEAD and batch > 0
