"""Attention over one block of queries at a time, in memory that is linear in the lengths.

The forward pass saves no weights. The backward pass computes each block's again, which on a CPU is faster than
fetching them from memory. With padding or segments, a block reads only a slice of the keys that holds all that it sees.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.lax import PrecisionLike
from jaxtyping import Array, Bool, Float

from fusedops.kernels.devices import on_one_cpu, vary_together
from fusedops.kernels.dropout import DropoutMask
from fusedops.kernels.linear import materialize
from fusedops.kernels.scores import Masks, Scoring, masked_scores, products, softmax_parts

BLOCK = 512

_MOST_WIDTHS = 4
"""Shapes are static, so a block is compiled for all keys, for half of them, and so on."""

_SAVED = "fusedops_attention_block"


@functools.partial(jax.jit, static_argnames=("scoring", "precision"))
def blockwise_attention(
    query: Float[Array, "*batch queries depth"],
    key: Float[Array, "*_batch keys depth"],
    value: Float[Array, "*_batch keys width"],
    masks: Masks,
    dropout: DropoutMask | None,
    scoring: Scoring,
    precision: PrecisionLike,
) -> Float[Array, "*batch queries width"]:
    *leading, queries, _ = query.shape
    blocks = math.ceil(queries / BLOCK)
    size = math.ceil(queries / blocks)

    def cut(x: Array) -> Array:
        """`[..., queries, _]` to `[..., blocks, size, _]`."""
        if x.shape[-2] == 1:
            return x[..., None, :, :]
        # Further queries take the highest position and segment. With zeros, they would see the first keys.
        fill = x.max() if jnp.issubdtype(x.dtype, jnp.signedinteger) else 0
        x = jnp.pad(x, [(0, 0)] * len(leading) + [(0, blocks * size - queries), (0, 0)], constant_values=fill)
        return x.reshape(*x.shape[:-2], blocks, size, x.shape[-1])

    # A CPU also takes one sequence and one head at a time, to stay in its cache, unless they are spread over devices.
    takes_heads_apart = on_one_cpu(query)
    looped = range(len(leading) + 1) if takes_heads_apart else [len(leading)]
    if masks.positions is not None and takes_heads_apart:
        # Were they the same for every head, JAX would lift the whole causal mask out of the loops.
        masks = masks._replace(positions=jnp.broadcast_to(masks.positions, (*leading, queries, 1)))
    query, masks, dropout = jax.tree.map(cut, (query, masks, dropout))

    # Outside a loop, XLA would merge the second computation with the first, and keep the weights after all.
    checkpointed = jax.checkpoint(_attend_plainly, static_argnums=(0, 1), prevent_cse=blocks == 1)
    # The hand-written backward pass is tuned for a CPU. Elsewhere a checkpoint saves as much.
    attend_block = _attend_block if takes_heads_apart else checkpointed

    widths = _widths(key.shape[-2], masks, scoring)

    def attend(*operands: Any) -> Array:
        function: Callable[..., Array] = functools.partial(attend_block, scoring, precision)
        if len(widths) > 1:
            # Without a checkpoint, each block would save its slices.
            policy = jax.checkpoint_policies.save_only_these_names(*[_SAVED] * takes_heads_apart)
            function = functools.partial(_on_visible_keys, function, widths, scoring)
            function = jax.checkpoint(function, policy=policy, prevent_cse=False)
        return function(*vary_together(operands))

    run: Callable[..., Array] = attend
    for outer, axis in reversed(list(enumerate(looped))):
        run = functools.partial(_loop, run, axis - outer)
    output = run(query, key[..., None, :, :], value[..., None, :, :], masks, dropout)
    return output.reshape(*leading, blocks * size, output.shape[-1])[..., :queries, :]


def _widths(keys: int, masks: Masks, scoring: Scoring) -> list[int]:
    """The numbers of keys that a block may read, from all of them down."""
    has_gaps = masks.segments is not None or any(keep.shape[-2] == 1 for keep in masks.keep)
    if not has_gaps or scoring.hidden_score > -math.inf:
        return [keys]
    halves = (math.ceil(keys / 2**times) for times in range(1, _MOST_WIDTHS))
    return [keys, *(width for width in halves if width >= BLOCK)]


def _visible_keys(keys: int, masks: Masks, scoring: Scoring) -> Bool[Array, " keys"]:
    """False for a key only if no query of the block sees it."""

    def within(values: Array, of_queries: Array, first: int | None = 0, last: int | None = 0) -> list[Array]:
        low = [] if first is None else [values >= of_queries.min(-2, keepdims=True) + first]
        return low + ([] if last is None else [values <= of_queries.max(-2, keepdims=True) + last])

    conditions = [keep for keep in masks.keep if keep.shape[-2] == 1]
    if masks.segments is not None:
        conditions += within(masks.segments.keys, masks.segments.queries)
    if masks.positions is not None:
        places = lax.broadcast_to_rank(jnp.arange(keys), masks.positions.ndim)
        conditions += within(places, masks.positions, scoring.first_offset, scoring.last_offset)
    visible = functools.reduce(jnp.logical_and, conditions)
    return jnp.broadcast_to(visible.any(range(visible.ndim - 1)), (keys,))


def _on_visible_keys(
    attend: Callable[..., Array], widths: list[int], scoring: Scoring, query: Array, key: Array, value: Array,
    masks: Masks, dropout: DropoutMask | None,
) -> Array:  # fmt: skip
    """Calls `attend` on the narrowest slice of the keys that holds all visible ones."""
    keys = key.shape[-2]
    visible = _visible_keys(keys, masks, scoring)
    first = jnp.where(visible, jnp.arange(keys), keys).min()
    end = jnp.where(visible, jnp.arange(keys) + 1, 0).max()

    def on_slice(width: int) -> Array:
        start = jnp.minimum(first, keys - width)

        def cut(x: Array, axis: int = -1) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, width, x.ndim + axis)

        sliced_masks, sliced_dropout = jax.tree.map(cut, (masks, dropout))
        if masks.positions is not None:
            sliced_masks = sliced_masks._replace(positions=masks.positions - start)
        return attend(query, cut(key, -2), cut(value, -2), sliced_masks, sliced_dropout)

    choice = (end - first <= jnp.array(widths[1:])).sum()
    return lax.switch(choice, [functools.partial(on_slice, width) for width in widths])


def _loop(function: Callable[..., Array], axis: int, *operands: Any) -> Array:
    """Maps `function` over `axis` one index at a time. Arrays of size 1 along it are shared by all indices."""
    leaves, structure = jax.tree.flatten(operands)
    varying = {i: jnp.moveaxis(leaf, axis, 0) for i, leaf in enumerate(leaves) if leaf.shape[axis] > 1}
    shared = {i: leaf.squeeze(axis) for i, leaf in enumerate(leaves) if i not in varying}

    def body(sliced: dict[int, Array]) -> Array:
        return function(*jax.tree.unflatten(structure, [leaf for _, leaf in sorted((shared | sliced).items())]))

    return jnp.moveaxis(lax.map(body, varying) if varying else body({})[None], 0, axis)


def _forward(
    scoring: Scoring, precision: PrecisionLike, query: Array, key: Array, value: Array, masks: Masks,
    dropout: DropoutMask | None,
) -> tuple[Array, tuple]:  # fmt: skip
    exponentials, shift, total = softmax_parts(masked_scores(products(query, key, precision), masks, scoring))
    kept = (dropout(exponentials) if dropout else exponentials).astype(value.dtype)
    output = jnp.matmul(kept, value, precision=precision, preferred_element_type=total.dtype) / total
    output, shift, total = (checkpoint_name(x, _SAVED) for x in (output, shift, total))
    # `shift` and `total` stay apart: beside a mask of -1e9, their log-sum-exp would round the total away.
    return output.astype(value.dtype), (query, key, value, masks, dropout, output, shift, total)


def _backward(scoring: Scoring, precision: PrecisionLike, saved: tuple, d_output: Array) -> tuple:
    query, key, value, masks, dropout, output, shift, total = saved
    dot = functools.partial(jnp.matmul, precision=precision)

    def sum_over_queries(per_key: Array, per_query: Array) -> Array:
        return materialize(dot(materialize(per_query.mT), per_key.astype(per_query.dtype))).mT

    def score(products: Array, add: tuple[Array, ...]) -> Array:
        return masked_scores(products, masks._replace(add=add), scoring)

    scores, pull_back = jax.vjp(score, products(query, key, precision), masks.add)
    weights = jnp.exp(scores - shift - jnp.log(total))
    d_weights = dot(d_output, value.mT, preferred_element_type=weights.dtype)
    kept, d_weights = (dropout(weights), dropout(d_weights)) if dropout else (weights, d_weights)
    d_scores = weights * (d_weights - (d_output.astype(output.dtype) * output).sum(-1, keepdims=True))

    d_products, d_add = pull_back(d_scores)
    d_query = dot(d_products.astype(key.dtype), key)
    return d_query, sum_over_queries(d_products, query), sum_over_queries(kept, d_output), d_add


def _attend_plainly(scoring: Scoring, precision: PrecisionLike, *operands: Any) -> Array:
    return _forward(scoring, precision, *operands)[0]


_attend_block = jax.custom_jvp(_attend_plainly, nondiff_argnums=(0, 1))


@_attend_block.defjvp
def _attend_block_jvp(scoring: Scoring, precision: PrecisionLike, operands: tuple, tangents: tuple) -> tuple:
    """Reverse mode transposes this rule back into `_backward`. A `custom_vjp` would rule out forward mode."""
    output, saved = _forward(scoring, precision, *operands)
    d_query, d_key, d_value, d_masks, _ = tangents

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or the forward pass would store the weights for it
    def push_forward(output: Array, saved: tuple, tangents: tuple) -> Array:
        return jax.linear_transpose(functools.partial(_backward, scoring, precision, saved), output)(tangents)[0]

    return output, push_forward(output, saved, (d_query, d_key, d_value, d_masks.add))
