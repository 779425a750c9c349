"""Operators on Paddle's LoD tensors, which are `Ragged` here. Padding reaches no result and no gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from converters.common.errors import InputError
from converters.ops.arguments import concrete
from converters.ops.facts import Matrices, Matrix, cell_matrices
from converters.ops.promotion import cast
from converters.ops.registry import operator
from fusedops.kernels import fluid, sequences
from fusedops.kernels.sequences import zero_padded
from fusedops.ragged import Ragged


def _leading(x: Array, like: Array) -> Array:
    return lax.expand_dims(x, range(x.ndim, like.ndim))


def _flat(values: Array) -> Array:
    return values.reshape(math.prod(values.shape[:2]), *values.shape[2:])


def _is_known(condition: Array) -> bool:
    """Whether it holds anywhere. Under `jit` nothing is known."""
    return not isinstance(condition, jax.core.Tracer) and bool(condition.any())


@operator("ragged.accept")
def accept(x: Any, name: str, shape: tuple[int | None, ...]) -> Ragged:
    """A model's input. A column of ids may come without its last axis."""
    if not isinstance(x, Ragged):
        raise InputError(f"The input {name!r} holds sequences. Pass `fusedops.Ragged.from_lod(rows, offsets)`.")
    return Ragged(x.values[..., None], x.lengths) if x.values.ndim == 2 and shape[1:] in ((), (1,)) else x


@operator("ragged.lengths")
def lengths_of(x: Ragged) -> Int[Array, " batch"]:
    return x.lengths


@operator("ragged.rows")
def to_rows(x: Ragged) -> Shaped[Array, "batch*steps ..."]:
    """Padding becomes a copy of a real row. Zeros could meet a logarithm, and put a NaN into a weight's gradient."""
    rows, real = _flat(zero_padded(x)), x.mask.ravel()
    return jnp.where(_leading(real, rows), rows, lax.stop_gradient(rows[real.argmax(), None])) if real.size else rows


@operator("ragged.pack")
def pack(rows: Shaped[Array, "batch*steps ..."], lengths: Int[Array, " batch"]) -> Ragged:
    batch = lengths.shape[0]
    values = rows.reshape(batch, rows.shape[0] // max(batch, 1), *rows.shape[1:])
    return Ragged(zero_padded(Ragged(values, lengths)), lengths)


@operator("ragged.regroup")
def regroup(x: Ragged, like: Ragged) -> Ragged:
    """The rows of `x` in the sequences of `like`: Paddle pairs the rows of two LoD tensors, whatever their offsets."""
    totals = x.lengths.sum(), like.lengths.sum()
    if _is_known(totals[0] != totals[1]):
        raise InputError(f"Two inputs that are combined row by row have {totals[1]} and {totals[0]} rows.")
    return split(_real_rows_first(x), like.lengths, like.values.shape[1])


def _real_rows_first(x: Ragged) -> Shaped[Array, "batch*steps ..."]:
    (real,) = jnp.nonzero(x.mask.ravel(), size=x.mask.size, fill_value=x.mask.size)
    return _flat(x.values).at[real].get(mode="fill")


@operator("ragged.real_rows")
def real_rows(x: Ragged) -> Shaped[Array, "total ..."]:
    return _flat(x.values)[concrete(x.mask, "Joining sequences end to end").ravel()]


@operator("ragged.split")
def split(rows: Shaped[Array, "total ..."], lengths: Int[Array, " batch"], steps: int | None = None) -> Ragged:
    """Cuts `rows` into sequences. If the lengths are not known, as under `jit`, each has room for all the rows."""
    if steps is None:
        steps = len(rows) if isinstance(lengths, jax.core.Tracer) else int(np.max(np.asarray(lengths), initial=0))
    lengths = cast(lengths)
    positions = (lengths.cumsum() - lengths)[:, None] + jnp.arange(steps)[None]
    return Ragged(cast(rows).at[positions].get(mode="fill", fill_value=0), lengths)


@operator("ragged.reset")
def reset(x: Array | Ragged, like: Ragged | Int[Array, " batch+1"]) -> Ragged:
    """The rows of `x` in other sequences: those of a `Ragged`, or those that start at the given offsets."""
    rows, total = (_real_rows_first(x), x.lengths.sum()) if isinstance(x, Ragged) else (x, len(x))
    if isinstance(like, Ragged):
        lengths, steps = like.lengths, like.values.shape[1]
    else:
        offsets = like.ravel()
        lengths, steps = offsets[1:] - offsets[:-1], None
    if _is_known(lengths.sum() != total):
        raise InputError(f"{total} rows cannot be cut into sequences with the lengths {lengths}.")
    return split(rows, lengths, steps)


@operator("ragged.pad")
def pad(x: Ragged, value: ArrayLike, steps: int | None) -> Shaped[Array, "batch steps ..."]:
    """Without `steps`, as many as `x` has: the longest length is not known under `jit`."""
    if steps is not None and _is_known(x.lengths > steps):
        raise InputError(f"The model pads its sequences to {steps} steps, but one has {x.lengths.max()}.")
    values = zero_padded(x, steps)
    real = jnp.arange(values.shape[1])[None] < x.lengths[:, None]
    filler = cast(value, values.dtype)
    filler = filler.reshape(() if filler.size == 1 else (1, 1, *values.shape[2:]))
    return jnp.where(_leading(real, values), values, filler)


@operator("ragged.unpad")
def unpad(values: Shaped[Array, "batch steps ..."], lengths: Array | None) -> Ragged:
    return Ragged(values, jnp.full(values.shape[:1], values.shape[1]) if lengths is None else lengths.ravel())


def _scaled_sum(power: float) -> Callable[[Ragged, float], Array]:
    def pool(x: Ragged, empty: float) -> Array:
        total = zero_padded(x).sum(1)
        counts = _leading(x.lengths, total)
        return jnp.where(counts > 0, total / jnp.maximum(counts, 1).astype(total.dtype) ** power, empty)

    return pool


POOLS: dict[str, Callable[[Ragged, float], Array]] = {
    "SUM": _scaled_sum(0),
    "SQRT": _scaled_sum(0.5),
    "AVERAGE": _scaled_sum(1),
    "MAX": sequences.maximum,
    "FIRST": sequences.first,
    "LAST": sequences.last,
}


def _fluid_matrices(hidden_axis: int | None) -> Matrices:
    return lambda argument: cell_matrices(argument("weight_x"), Matrix(argument("weight_h"), hidden_axis), -1)


_FLUID_WEIGHTS = ("weight_x", "weight_h", "bias")
operator("ragged.gru", weights=_FLUID_WEIGHTS, matrices=_fluid_matrices(None))(fluid.gru)
operator("ragged.lstm", weights=_FLUID_WEIGHTS, matrices=_fluid_matrices(-1))(fluid.lstm)
operator("ragged.reverse")(sequences.reverse)
operator("ragged.side_by_side")(sequences.concatenate)


@operator("ragged.pool")
def pool(x: Ragged, kind: str, empty: float) -> Float[Array, "batch ..."]:
    return POOLS[kind](x, empty)


@operator("ragged.softmax")
def softmax(x: Ragged) -> Ragged:
    real = _leading(x.mask, x.values)
    scores = jnp.where(real, x.values, jnp.finfo(x.values.dtype).min)
    return Ragged(jnp.where(real, jax.nn.softmax(scores, axis=1), 0), x.lengths)


@operator("ragged.end_to_end")
def end_to_end(parts: Sequence[Ragged]) -> Ragged:
    """Joins the parts sequence by sequence."""
    values = jnp.concatenate([zero_padded(part) for part in parts], axis=1)
    return _keep(values, jnp.concatenate([part.mask for part in parts], axis=1))


def _keep(values: Shaped[Array, "batch steps ..."], is_kept: Bool[Array, "batch steps"]) -> Ragged:
    """Moves the kept steps to the front of each sequence."""
    order = jnp.argsort(~is_kept, axis=1, stable=True)
    return Ragged(jnp.take_along_axis(values, _leading(order, values), axis=1), is_kept.sum(1))


@operator("ragged.erase")
def erase(ids: Ragged, tokens: Sequence[int], merge_repeats: bool = False) -> Ragged:
    """Drops those tokens from each sequence. With `merge_repeats`, a run of equal ids first becomes one, as in CTC."""
    column = ids.values.reshape(ids.mask.shape)
    is_kept = ids.mask & ~jnp.isin(column, jnp.array(tokens, column.dtype))
    if merge_repeats:
        is_kept = is_kept.at[:, 1:].min(column[:, 1:] != column[:, :-1])
    return _keep(ids.values, is_kept)


@operator("ragged.slice")
def slice_each(x: Ragged, starts: Int[Array, "batch 1"], lengths: Int[Array, "batch 1"]) -> Ragged:
    starts, lengths = cast(starts).ravel(), cast(lengths).ravel()
    if _is_known((starts < 0) | (starts + lengths > x.lengths)):
        raise InputError(f"Slices of {lengths} steps from {starts} do not fit in sequences of {x.lengths}.")
    return Ragged(jax.vmap(lambda steps, start: jnp.roll(steps, -start, 0))(zero_padded(x), starts), lengths)


@operator("ragged.reshape")
def reshape(x: Ragged, width: int) -> Ragged:
    """The elements of each sequence, in rows of another width."""
    batch, steps, old = x.values.shape
    if _is_known(x.lengths * old % width != 0):
        raise InputError(f"Sequences of {x.lengths * old} elements cannot be cut into rows of {width}.")
    flat = jnp.pad(zero_padded(x).reshape(batch, steps * old), [(0, 0), (0, -steps * old % width)])
    return Ragged(flat.reshape(batch, flat.shape[1] // width, width), x.lengths * old // width)


@operator("ragged.windows")
def windows(x: Ragged, start: int, size: int, outside: int = 0) -> Ragged:
    """At each step, the `size` steps from `start` after it, side by side."""
    values = pad(x, outside, None)
    shifted = [
        lax.pad(values, jnp.array(outside, values.dtype), [(0, 0, 0), (-shift, shift, 0), (0, 0, 0)])
        for shift in range(start, start + size)
    ]
    return Ragged(jnp.concatenate(shifted, axis=-1), x.lengths)


@operator("ragged.repeat")
def repeat(x: Shaped[Array, "batch ..."], like: Ragged) -> Ragged:
    return Ragged(jnp.repeat(x[:, None], like.values.shape[1], axis=1), like.lengths)


@operator("ragged.repeat_sequences")
def repeat_sequences(x: Ragged, counts: Int[Array, " batch"]) -> Ragged:
    chosen = np.repeat(np.arange(len(counts)), concrete(counts, "Repeating whole sequences"))
    return Ragged(x.values[chosen], x.lengths[chosen])


@operator("ragged.viterbi")
def viterbi(emissions: Ragged, transitions: Float[Array, "2+tags tags"]) -> Ragged:
    """The best tags under a CRF. `transitions` is a row for the start, one for the end, and then `[from, to]`."""
    scores, transitions = lax.stop_gradient((zero_padded(emissions).swapaxes(0, 1), transitions))
    if scores.shape[0] == 0:
        return Ragged(jnp.zeros((*emissions.mask.shape, 1), int), emissions.lengths)
    start, end, moves = transitions[:1], transitions[1:2], transitions[None, 2:]

    def forward(best: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        (score, real), paths = step, best[..., None] + moves
        stay = jnp.arange(best.shape[1])[None]
        return jnp.where(real, paths.max(1) + score, best), jnp.where(real, paths.argmax(1), stay)

    def backward(tag: Array, came_from: Array) -> tuple[Array, Array]:
        return jnp.take_along_axis(came_from, tag, axis=1), tag

    best, came_from = lax.scan(forward, start + scores[0], (scores[1:], emissions.mask.T[1:, :, None]))
    first, rest = lax.scan(backward, (best + end).argmax(1, keepdims=True), came_from, reverse=True)
    return Ragged(jnp.concatenate([first[None], rest]).swapaxes(0, 1), emissions.lengths)
