"""For each of JAX's primitives: which elements of its operands matter, given those of its result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Bool

from converters.model.runtime.skipping.jaxprs import ELEMENTWISE, apply
from converters.model.runtime.skipping.known import Known, KnownValues
from converters.model.runtime.skipping.needs import (
    NEVER,
    Need,
    Places,
    Reason,
    Term,
    any_along,
    everything,
    is_uniform,
    moved,
    rows_of,
    union,
)

_MOST_PLACES = 2**22


class Step(NamedTuple):
    """An equation, with what is known around it."""

    equation: JaxprEqn
    needs: list[Need]
    """Of its results."""
    known: list[Known | None]
    """Its operands."""
    values: KnownValues

    @property
    def need(self) -> Need:
        return self.needs[0]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [getattr(operand.aval, "shape", ()) for operand in self.equation.invars]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape  # type: ignore[attr-defined]

    def reads(self, *first: Need) -> list[Need]:
        """These needs for the first operands, and all elements of the others."""
        return [*first, *(everything(len(shape), Reason.UNCLEAR) for shape in self.shapes[len(first) :])]


Rule = Callable[[Step], list[Need]]
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("conv_general_dilated", "fft", "scan", "reduce_window_max", "reduce_window_sum")
def mixing(step: Step) -> list[Need]:
    reasons = {Reason.POOLED if term.is_static else Reason.MIXED for need in step.needs for term in need}
    return [union(term for reason in reasons for term in everything(len(shape), reason)) for shape in step.shapes]


def _broadcast_from(need: Need, shape: Sequence[int]) -> Need:
    if not shape:
        return everything(0, Reason.UNCLEAR)
    return any_along(need, [axis for axis, size in enumerate(shape) if size == 1], Reason.READ)


@_rule(*ELEMENTWISE - {"mul", "select_n"})
def elementwise(step: Step) -> list[Need]:
    return [step.need if shape == step.result_shape else _broadcast_from(step.need, shape) for shape in step.shapes]


def _has_nonzero(x: Array) -> Bool[Array, "..."]:
    return (x != 0).any(-1, keepdims=True) if x.ndim > 2 else x != 0  # with fewer axes, the last may have the tokens


def _has_zero(x: Array) -> Bool[Array, "..."]:
    return _has_nonzero(x == 0)


def _masked(step: Step, need: Need, position: int, selects: Callable[[Array], Array]) -> Need:
    """Narrows a need for all rows to those that the operand at `position` lets through, as in a masked mean."""
    mask, shape = step.known[position], step.shapes[position]
    if mask is None or mask.may_have_gradient or not shape or shape[:-1] != step.result_shape[:-1]:
        return need
    if any(isinstance(term.mask, Known) or (term.is_static and not term.is_everything) for term in need):
        return need  # it leaves out rows already
    return frozenset({Term.of_mask(step.values.derived(selects, mask), (*shape[:-1], 1) if len(shape) > 2 else shape)})


@_rule("mul")
def _multiply(step: Step) -> list[Need]:
    return [
        _broadcast_from(_masked(step, step.need, other, _has_nonzero), shape)
        for shape, other in zip(step.shapes, (1, 0), strict=True)
    ]


@_rule("select_n")
def _select(step: Step) -> list[Need]:
    choice, if_false, *others = elementwise(step)
    return [choice, _masked(step, if_false, 0, _has_zero), *(_masked(step, x, 0, _has_nonzero) for x in others)]


@_rule("optimization_barrier")
def _barrier(step: Step) -> list[Need]:
    return step.needs


@_rule("transpose")
def _transpose(step: Step) -> list[Need]:
    order = np.argsort(step.equation.params["permutation"])
    return [moved(step.need, lambda places: places.transpose(order))]


@_rule("rev")
def _reverse(step: Step) -> list[Need]:
    return [moved(step.need, lambda places: np.flip(places, step.equation.params["dimensions"]))]


@_rule("squeeze", "reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin")
def _reduce(step: Step) -> list[Need]:
    axes = step.equation.params["dimensions" if step.equation.primitive.name == "squeeze" else "axes"]
    need, (shape,) = moved(step.need, lambda places: np.expand_dims(places, tuple(axes))), step.shapes
    is_over_tokens = len(step.result_shape) < 3 and any(shape[axis] > 1 and axis < len(shape) - 1 for axis in axes)
    if is_over_tokens and not any(isinstance(term.mask, Known) for term in need):
        return [union({*need, *everything(len(shape), Reason.POOLED)})]
    return [need]


@_rule("cumsum", "cumprod", "cummax", "cumlogsumexp")
def _accumulate(step: Step) -> list[Need]:
    return [any_along(step.need, [step.equation.params["axis"]])]


@_rule("broadcast_in_dim")
def _broadcast(step: Step) -> list[Need]:
    kept = step.equation.params["broadcast_dimensions"]
    if list(kept) != sorted(kept):
        return step.reads()
    added = tuple(axis for axis in range(len(step.result_shape)) if axis not in kept)
    need = moved(any_along(step.need, added, Reason.READ), lambda places: places.squeeze(added))
    return step.reads(_broadcast_from(need, step.shapes[0]))


@_rule("reshape")
def _reshape(step: Step) -> list[Need]:
    if step.equation.params["dimensions"] is not None:
        return step.reads()
    return step.reads(union(_before_reshape(term, step.shapes[0], step.result_shape) for term in step.need))


def _before_reshape(term: Term, before: tuple[int, ...], after: tuple[int, ...]) -> Term:
    """Features are regrouped among themselves, as into heads. Leaving their axes out keeps the places few."""
    if term.places.size == 1:
        return Term(term.mask, term.places.reshape((1,) * len(before)))
    splits = (
        (rows, own)
        for rows in reversed(range(len(before)))
        for own in range(len(after) + 1)
        if math.prod(before[:rows]) == math.prod(after[:own])
    )
    rows, own = next(splits)
    features = tuple(range(own, len(after)))
    if not is_uniform(term.places, features):
        rows, own, features = len(before), len(after), ()
    if math.prod(after[:own]) > _MOST_PLACES:
        return Term(Reason.UNCLEAR, np.zeros((1,) * len(before), int))
    places = np.broadcast_to(term.places.max(features), after[:own])
    return Term(term.mask, places.reshape(*before[:rows], *[1] * (len(before) - rows)))


def _before_slice(need: Need, shape: tuple[int, ...], parts: Sequence[slice]) -> Need:
    def placed(places: Places) -> Places:
        for axis, (size, part) in enumerate(zip(shape, parts, strict=True)):
            is_features = axis == len(shape) - 1 and places.shape[axis] == 1
            if len(range(size)[part]) < size and not is_features:
                whole = np.full((*places.shape[:axis], size, *places.shape[axis + 1 :]), NEVER, np.int32)
                whole[(slice(None),) * axis + (part,)] = places
                places = whole
        return places

    return moved(need, placed)


def _sliced(need: Need, parts: Sequence[slice]) -> Need:
    def cut(places: Places) -> Places:
        return places[tuple(part if size > 1 else slice(None) for size, part in zip(places.shape, parts, strict=True))]

    return moved(need, cut)


def _pieces(shapes: Sequence[tuple[int, ...]], axis: int) -> list[list[slice]]:
    """Where arrays of these shapes lie once they are joined along `axis`."""
    ends = np.cumsum([0, *(shape[axis] for shape in shapes)])
    whole = [slice(None)] * len(shapes[0])
    return [[*whole[:axis], slice(ends[at], ends[at + 1]), *whole[axis + 1 :]] for at in range(len(shapes))]


def parts_of(equation: JaxprEqn) -> list[slice]:
    """What a `slice` takes along each axis."""
    starts, limits, strides = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return list(map(slice, starts, limits, strides or [1] * len(starts)))


@_rule("slice")
def _slice(step: Step) -> list[Need]:
    return [_before_slice(step.need, step.shapes[0], parts_of(step.equation))]


@_rule("split")
def _split(step: Step) -> list[Need]:
    shapes: list[Any] = [result.aval.shape for result in step.equation.outvars]  # type: ignore[attr-defined]
    pieces = zip(step.needs, _pieces(shapes, step.equation.params["axis"]), strict=True)
    return [union(term for need, parts in pieces for term in _before_slice(need, step.shapes[0], parts))]


@_rule("concatenate")
def _concatenate(step: Step) -> list[Need]:
    return [_sliced(step.need, parts) for parts in _pieces(step.shapes, step.equation.params["dimension"])]


@_rule("unstack")
def _unstack(step: Step) -> list[Need]:
    axis, (shape,) = step.equation.params["axis"], step.shapes
    needs = [moved(need, lambda places: np.expand_dims(places, axis)) for need in step.needs]
    pieces = zip(needs, _pieces([(*shape[:axis], 1, *shape[axis + 1 :])] * len(needs), axis), strict=True)
    return [union(term for need, parts in pieces for term in _before_slice(need, shape, parts))]


@_rule("stack")
def _stack(step: Step) -> list[Need]:
    axis = step.equation.params["axis"]
    pieces = _pieces([(*shape[:axis], 1, *shape[axis:]) for shape in step.shapes], axis)
    return [moved(_sliced(step.need, parts), lambda places: places.squeeze(axis)) for parts in pieces]


@_rule("pad")
def _pad(step: Step) -> list[Need]:
    margins = step.equation.params["padding_config"]
    if any(low < 0 or high < 0 or between for low, high, between in margins):
        return step.reads()
    parts = [slice(low, low + size) for (low, _, _), size in zip(margins, step.shapes[0], strict=True)]
    return step.reads(_sliced(step.need, parts))


@_rule("gather", "dynamic_slice")
def _pick(step: Step) -> list[Need]:
    """As where a classifier picks the last real token."""
    rank, numbers = len(step.shapes[0]), step.equation.params.get("dimension_numbers")
    if rank > 1 and numbers and numbers.operand_batching_dims == tuple(range(rank - 1)):
        # Each row picks among its own elements, as a loss does by its label.
        is_aligned = numbers.start_indices_batching_dims == numbers.operand_batching_dims
        is_aligned &= not numbers.offset_dims and len(step.result_shape) == rank
        return step.reads(rows_of(step.need)) if is_aligned else step.reads()
    indices = [index for index in step.known[1:] if index is not None]
    shape, is_float = step.shapes[0], jnp.issubdtype(step.equation.invars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]
    if len(indices) < len(step.known) - 1 or len(shape) < 3 or not is_float:
        return step.reads()
    picked = step.values.derived(functools.partial(_picked_rows, step.equation), *indices)
    return step.reads(frozenset({Term.of_mask(picked, (*shape[:-1], 1))}))


def _picked_rows(equation: JaxprEqn, *indices: Array) -> Bool[Array, "*rows 1"]:
    operand: Any = equation.invars[0].aval
    result, pull_back = jax.vjp(lambda x: apply(equation, x, *indices)[0], jnp.zeros(operand.shape, operand.dtype))
    return _has_nonzero(pull_back(jnp.ones_like(result))[0])


@_rule("dot_general")
def _product(step: Step) -> list[Need]:
    summed, shared = step.equation.params["dimension_numbers"]
    needs, start = [], len(shared[0])
    for shape, own_summed, own_shared in zip(step.shapes, summed, shared, strict=True):
        free = [axis for axis in range(len(shape)) if axis not in (*own_summed, *own_shared)]
        kept = [*range(len(own_shared)), *range(start, start + len(free))]
        others = tuple(axis for axis in range(len(step.result_shape)) if axis not in kept)
        order = np.argsort([*own_shared, *free, *own_summed])
        need = any_along(step.need, others, Reason.READ)
        needs.append(moved(need, functools.partial(_as_factor, others=others, order=order)))
        start += len(free)
    return needs


def _as_factor(places: Places, others: tuple[int, ...], order: np.ndarray) -> Places:
    own = places.squeeze(others)
    return own.reshape(own.shape + (1,) * (len(order) - own.ndim)).transpose(order)
