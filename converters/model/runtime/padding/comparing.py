"""Proves that a trace with more padding computes the same as one with less, wherever that has an element.

Each rule looks at one primitive. It raises `Mixes` if padding can reach the other elements, and otherwise notes what is
known of the results' padding. A primitive without a rule passes only if it has no time axis.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from converters.model.runtime.padding import intervals
from converters.model.runtime.padding.intervals import ONE, ORDINARY, ZERO, Interval
from converters.model.runtime.padding.steps import READS_SIZE, OtherCode, Step, Value, pair_up
from converters.model.runtime.padding.trials import PACK, PAD

OTHER_CODE = "the model runs other code for another number of steps"

_KEEP_VALUES = ("convert_element_type", "copy", "stop_gradient", "gather", "rev", "reshape", "squeeze")
"""These lie between a model's lengths and the sorted ones that it packs with."""

Rule = Callable[[Step], None]

_RULES: dict[str, Rule] = {}


class Mixes(Exception):
    """The step lets the padding change other elements."""


def find_difference(long: Any, short: Any) -> str | None:
    """Why the results of two jaxprs without inputs may differ outside the padding, or None if they cannot."""
    try:
        return _first_cause(_follow(long, short, []))
    except OtherCode:
        return OTHER_CODE


def _follow(long: Any, short: Any, inputs: list[Value], layer: str = "") -> list[Value]:
    steps: list[Step] = []
    outputs = pair_up(long, short, inputs, steps, layer)
    lengths = _find_lengths(steps)
    for value, bounds in lengths.items():
        value.bounds = bounds

    for step in steps:
        cause = _first_cause(_read_by(step))
        try:
            _RULES.get(step.name, _without_time_axes)(step)
        except Mixes as mixing:
            place = f"`{step.layer}`" if step.layer else "the model's own code"
            cause = cause or str(mixing) or f"`{step.name}` works across the steps, in {place}"
        for result in step.results:
            # A comparison with the size may be true for both sizes, as when an index is checked.
            is_decided = step.name in ("lt", "le", "gt", "ge") and result.bounds in (ZERO, ONE)
            result.cause = None if is_decided else result.cause or cause
            result.bounds = lengths.get(result, result.bounds)
    return outputs


def _find_lengths(steps: list[Step]) -> dict[Value, Interval]:
    """The values that hold the lengths of a packed batch. None of those reaches into the padding."""
    lengths = {}
    for step in reversed(steps):
        if step.name == PACK.name:
            lengths[step.operands[1]] = Interval(1, step.short_params["longest"])
        elif step.name in _KEEP_VALUES and step.results[0] in lengths:
            lengths[step.operands[0]] = lengths[step.results[0]]
    return lengths


def _read_by(step: Step) -> list[Value]:
    which = step.operands[0] if step.name == "select_n" else None
    if which and which.bounds in (ZERO, ONE):  # as where JAX adds the size to an index, if that is negative
        return [which, step.operands[1 + int(which.bounds.low)]]
    return step.operands


def _first_cause(values: Iterable[Value]) -> str | None:
    return next((value.cause for value in values if value.cause), None)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _require(is_safe: Any, cause: str = "") -> None:
    if not is_safe:
        raise Mixes(cause)


def _require_same(step: Step, *names: str) -> None:
    _require(all(step.params[name] == step.short_params[name] for name in names), READS_SIZE)


def _move(x: Value, y: Value, axes: Mapping[int, int]) -> None:
    """`y` has elements of `x`, and `axes` says where its axes have gone."""
    y.bounds = x.bounds
    y.padding = {axes[axis]: bounds for axis, bounds in x.padding.items() if axis in axes}
    _keep_places(x, y, axes)


def _keep_places(x: Value, y: Value, axes: Mapping[int, int]) -> None:
    y.scattered |= {axes[axis]: is_real for axis, is_real in x.scattered.items() if axis in axes}


def _same_axes(x: Value) -> dict[int, int]:
    return {axis: axis for axis in range(len(x.shape))}


def _other_axes(x: Value, dropped: Iterable[int], start: int = 0) -> dict[int, int]:
    kept = sorted(set(range(len(x.shape))) - set(dropped))
    return {axis: place for place, axis in enumerate(kept, start)}


def _without_time_axes(step: Step) -> None:
    _require(not any(value.time_axes for value in (*step.operands, *step.results)))
    _follow_bodies(step)


def _follow_bodies(step: Step) -> None:
    """A loop or a branch passes if its bodies do, whatever values they get."""
    for long, short in zip(jaxprs_in_params(step.params), jaxprs_in_params(step.short_params), strict=True):
        if long is not short:
            inputs = [Value.of(a.aval, b.aval) for a, b in zip(long.invars, short.invars, strict=True)]
            outputs = _follow(long, short, inputs, step.layer)
            _require(not _first_cause(outputs), _first_cause(outputs) or "")
            _require(not any(output.scattered for output in outputs))


@_rule("cond", "while", "scan")
def _control_flow(step: Step) -> None:
    _require(not any(operand.scattered for operand in step.operands))
    _follow_bodies(step)
    if step.params.get("length") == step.short_params.get("length"):
        return
    # It is a loop over the steps. What it stacks is right if it runs forward, but its final state is not.
    _require(not step.params["reverse"], f"a loop starts at the last step, in `{step.layer or 'forward'}`")
    for result, inner in zip(step.results, step.params["jaxpr"].out_avals, strict=True):
        if len(result.shape) == inner.ndim:
            result.cause = f"a loop gives its state after the last step, in `{step.layer or 'forward'}`"


@_rule(PACK.name, "random_bits")
def _always_safe(step: Step) -> None:
    """Packing drops the padding, and no two frameworks draw the same numbers anyway."""


@_rule(PAD.name)
def _pad_sequences(step: Step) -> None:
    step.results[0].padding[0] = Interval.around(step.params["value"])


@_rule("iota")
def _iota(step: Step) -> None:
    (y,), axis = step.results, step.params["dimension"]
    y.bounds = Interval(0, y.shape[axis] - 1)
    y.padding[axis] = Interval(y.short_shape[axis], y.shape[axis] - 1)


@_rule(*intervals.ELEMENTWISE)
def _elementwise(step: Step) -> None:
    for y in step.results:
        bound = functools.partial(intervals.apply, step.name, dtype=y.dtype, params=step.params)
        y.bounds = bound([x.bounds for x in step.operands])
        for axis in y.time_axes:
            y.padding[axis] = bound([x.bounds_along(axis) if axis in x.time_axes else x.bounds for x in step.operands])
        for x in step.operands:
            _keep_places(x, y, _same_axes(x))


@_rule("broadcast_in_dim")
def _broadcast(step: Step) -> None:
    x, (y,) = step.operands[0], step.results
    _move(x, y, {axis: new for axis, new in enumerate(step.params["broadcast_dimensions"]) if axis in x.time_axes})


@_rule("transpose")
def _transpose(step: Step) -> None:
    _move(step.operands[0], step.results[0], {axis: new for new, axis in enumerate(step.params["permutation"])})


@_rule("squeeze")
def _squeeze(step: Step) -> None:
    _move(step.operands[0], step.results[0], _other_axes(step.operands[0], step.params["dimensions"]))


@_rule("reshape")
def _reshape(step: Step) -> None:
    """It keeps the order of the elements. So it is safe if the padding again fills whole rows along the time axes."""
    x, (y,) = step.operands[0], step.results
    y.bounds = x.bounds
    if not x.time_axes:
        _require(not y.time_axes)
        return
    _require(step.params["dimensions"] is None)
    is_real = np.ones(x.shape, bool)
    for axis in x.time_axes:
        along = x.scattered.get(axis, np.arange(x.shape[axis]) < x.short_shape[axis])
        np.moveaxis(is_real, axis, 0)[~along] = False
    is_real = is_real.reshape(y.shape)

    for axis, size in enumerate(y.short_shape):
        along = np.asarray(is_real.any(tuple(_other_axes(y, [axis]))))
        _require(along.sum() == size)
        if not along[:size].all():
            y.scattered[axis] = along
    y.padding = dict.fromkeys(y.time_axes, Interval.around(*map(x.bounds_along, x.time_axes)))


@_rule("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_or", "reduce_and", "argmax", "argmin")
def _reduce(step: Step) -> None:
    (x,), (y,), axes = step.operands, step.results, step.params["axes"]
    for axis in set(axes) & set(x.time_axes):
        padding = x.bounds_along(axis)
        if step.name in ("reduce_max", "reduce_or", "argmax"):
            _require(padding.high <= max(x.bounds.low, ORDINARY.low))
        elif step.name in ("reduce_min", "reduce_and", "argmin"):
            _require(padding.low >= min(x.bounds.high, ORDINARY.high))
        else:
            _require(padding == (ZERO if step.name == "reduce_sum" else ONE))
        _require(not (step.name.startswith("arg") and axis in x.scattered))

    if step.name.startswith("arg"):
        y.bounds = Interval(0, x.short_shape[axes[0]] - 1)
    kept = _other_axes(x, axes)
    _keep_places(x, y, kept)
    y.padding = {kept[axis]: ZERO for axis in kept if x.padding.get(axis) == ZERO}


@_rule("dot_general")
def _product(step: Step) -> None:
    (left, right), (y,) = step.operands, step.results
    contracted, batch = step.params["dimension_numbers"]
    for left_axis, right_axis in zip(*contracted, strict=True):
        if left_axis in left.time_axes:
            _require(ZERO in (left.bounds_along(left_axis), right.bounds_along(right_axis)))

    start = len(batch[0])
    for x, own_contracted, own_batch in zip(step.operands, contracted, batch, strict=True):
        free = _other_axes(x, [*own_contracted, *own_batch], start)
        axes = free | {axis: place for place, axis in enumerate(own_batch)}
        _keep_places(x, y, axes)
        y.padding |= {axes[axis]: ZERO for axis in axes if x.padding.get(axis) == ZERO}
        start += len(free)


@_rule("conv_general_dilated")
def _convolution(step: Step) -> None:
    """A window that passes the last step reads zeros in the source."""
    (x, kernel), (y,) = step.operands, step.results
    _require_same(step, "padding", "window_strides")
    (batch, channels, *spatial), _, (new_batch, *_) = step.params["dimension_numbers"]
    _require(not kernel.time_axes and channels not in x.time_axes)
    for axis, (_, after) in zip(spatial, step.params["padding"], strict=True):
        if axis in x.time_axes:
            _require(axis not in x.scattered and (after <= 0 or x.bounds_along(axis) == ZERO))
    _keep_places(x, y, {batch: new_batch})


@_rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _window(step: Step) -> None:
    (x,), (y,) = step.operands, step.results
    _require_same(step, "padding", "window_strides", "window_dimensions")
    for axis in x.time_axes:
        is_alone = step.params["window_dimensions"][axis] == step.params["window_strides"][axis] == 1
        _require(step.params["padding"][axis][1] <= 0 and (is_alone or axis not in x.scattered))
    _keep_places(x, y, _same_axes(x))


@_rule("slice")
def _slice(step: Step) -> None:
    (x,), (y,) = step.operands, step.results
    _require_same(step, "start_indices", "strides")
    ends, short_ends = step.params["limit_indices"], step.short_params["limit_indices"]
    _require(all(y.shape[axis] == x.shape[axis] for axis in x.scattered))
    _move(x, y, _same_axes(x))
    # If it stops before the end, real steps of `x` become padding.
    reach_the_end = [
        axis for axis in x.padding if (ends[axis], short_ends[axis]) == (x.shape[axis], x.short_shape[axis])
    ]
    y.padding = {axis: x.padding[axis] for axis in reach_the_end if axis in x.time_axes}


@_rule("pad")
def _pad(step: Step) -> None:
    (x, value), (y,) = step.operands, step.results
    configs = zip(step.params["padding_config"], step.short_params["padding_config"], strict=True)
    for axis, ((before, after, between), (short_before, short_after, short_between)) in enumerate(configs):
        _require((before, between) == (short_before, short_between), READS_SIZE)
        _require(axis not in x.scattered or before == after == between == 0)
        if axis in x.time_axes:
            is_same_value = x.bounds_along(axis) == value.bounds and value.bounds.low == value.bounds.high
            _require(short_after <= 0 or is_same_value)
            if is_same_value and short_after >= 0:
                y.padding[axis] = value.bounds
    _keep_places(x, y, _same_axes(x))


@_rule("concatenate")
def _concatenate(step: Step) -> None:
    (y,), joined = step.results, step.params["dimension"]
    *firsts, last = step.operands
    _require(joined not in last.scattered and not any(joined in x.time_axes for x in firsts))
    y.bounds = Interval.around(*(x.bounds for x in step.operands))
    y.columns = step.operands if joined == len(y.shape) - 1 else ()
    for axis in y.time_axes:
        parts = [last] if axis == joined else step.operands
        y.padding[axis] = Interval.around(*(x.bounds_along(axis) for x in parts))
    for x in step.operands:
        _keep_places(x, y, _same_axes(x))


@_rule("stack")
def _stack(step: Step) -> None:
    (y,) = step.results
    for x in step.operands:
        _keep_places(x, y, dict(enumerate(_other_axes(y, [step.params["axis"]]))))


@_rule("split", "unstack", "rev", "tile")
def _rearrange(step: Step) -> None:
    (x,), params = step.operands, step.params
    if step.name == "tile":
        axes = [axis for axis, count in enumerate(params["reps"]) if count != 1]
    else:
        axes = params["dimensions"] if step.name == "rev" else [params["axis"]]
    _require(set(axes).isdisjoint(x.time_axes))
    _require_same(step, *(["sizes"] if step.name == "split" else []))
    for y in step.results:
        _move(x, y, _other_axes(x, axes) if step.name == "unstack" else _same_axes(x))


@_rule("sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _along_an_axis(step: Step) -> None:
    x = step.operands[0]
    axis = step.params.get("dimension", step.params.get("axis", -1)) % len(x.shape)
    looks_only_back = step.name.startswith("cum") and not step.params["reverse"] and axis not in x.scattered
    _require(axis not in x.time_axes or looks_only_back)
    for operand in step.operands:
        for y in step.results:
            _keep_places(operand, y, _same_axes(x))
    if step.name == "sort":
        for operand, y in zip(step.operands, step.results, strict=True):
            y.bounds = operand.bounds


# The source refuses a position in the padding. So these are safe unless they count from the end, which reads the size.


@_rule("dynamic_slice", "dynamic_update_slice")
def _at_a_position(step: Step) -> None:
    x = step.operands[0]
    _require(not any(operand.scattered for operand in step.operands))
    if step.name == "dynamic_update_slice":
        update = step.operands[1]
        _require(all(update.short_shape[axis] == x.short_shape[axis] for axis in update.time_axes))
    else:
        (y,) = step.results
        _move(x, y, {axis: axis for axis in x.time_axes if y.shape[axis] == x.shape[axis]})


@_rule("gather")
def _gather(step: Step) -> None:
    (x, indices), (y,), numbers = step.operands, step.results, step.params["dimension_numbers"]
    sliced = _other_axes(x, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    axes = dict(zip(sliced, numbers.offset_dims, strict=True))
    whole = {axis: new for axis, new in axes.items() if y.shape[new] == x.shape[axis]}
    _require(all(axis in whole or axis in numbers.operand_batching_dims for axis in x.scattered))
    _move(x, y, whole)
    _keep_places(indices, y, dict(enumerate(_other_axes(y, numbers.offset_dims))))


@_rule("scatter", "scatter-add", "scatter_add")
def _scatter(step: Step) -> None:
    (x, indices, updates), numbers = step.operands, step.params["dimension_numbers"]
    _require(not any(operand.scattered for operand in step.operands))
    # Updates in the padding must land in the padding, or else add nothing.
    windows = dict(zip(numbers.update_window_dims, _other_axes(x, numbers.inserted_window_dims), strict=False))
    index_axes = _other_axes(updates, numbers.update_window_dims)
    columns = list(zip(indices.columns, numbers.scatter_dims_to_operand_dims, strict=False))
    for axis in updates.time_axes:
        if axis in windows:
            stays_apart = updates.short_shape[axis] == x.short_shape[windows[axis]]
        else:
            stays_apart = any(index.bounds_along(index_axes[axis]).low >= x.short_shape[to] for index, to in columns)
        _require(stays_apart or (step.name != "scatter" and updates.bounds_along(axis) == ZERO))
