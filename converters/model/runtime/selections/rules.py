"""How each kind of operator makes a `Selection`, or runs on one."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from converters.common.trees import nested_map
from converters.model.runtime.control.forms import leaves_of
from converters.model.runtime.handles import Handle
from converters.model.runtime.selections import counts
from converters.model.runtime.selections.padded import Count, Selection, first_rows, positions_of
from converters.ops import views
from converters.ops.arguments import axes_of, is_symbolic, unknown_size
from converters.ops.indexing import spoiled_unless
from converters.ops.losses import MEAN, NONE
from converters.ops.promotion import is_inexact
from converters.ops.registry import OPERATORS
from converters.ops.tensors import QUERIES

Apply = Callable[[str, tuple, dict[str, Any]], Any]

_LONGEST = 2**30
_RESHAPES = ("view", "_unsafe_view", "reshape")
_CREATIONS = ("zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty", "arange")
SIZED = frozenset({*_RESHAPES, *_CREATIONS, "expand", "broadcast_to"})
"""These may take the length of a selection as a size."""

_KEEP_ROWS_APART = frozenset(
    """
    unsqueeze stack permute transpose swapaxes t numpy_T mT movedim expand broadcast_to expand_as repeat clone
    contiguous detach alias embedding one_hot dropout fusedops.dropout fusedops.check_classes
    """.split()  # noqa: SIM905
)

_WORK_ACROSS_DIM = ("renorm", "_weight_norm", "unique_dim", "unique_dim_consecutive")
"""Any other operator with a `dim` works along that axis, and keeps the places on the others apart."""

_NEUTRAL_VALUES: dict[str, float] = {
    **dict.fromkeys(("sum", "nansum", "cumsum", "any", "count_nonzero", "_is_any_true"), 0),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "einsum", "linear", "fusedops.affine"), 0),
    **dict.fromkeys(("prod", "all", "_is_all_true"), 1),
    **dict.fromkeys(("max", "amax", "argmax", "logsumexp", "softmax", "_softmax", "log_softmax"), -math.inf),
    **dict.fromkeys(("min", "amin", "argmin"), math.inf),
}
"""Padding with its value makes no difference to each of these, on whichever axis it works."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of an operator."""

    name: str
    args: tuple
    kwargs: dict[str, Any]
    usual: Apply
    origin: str
    """Describes it in an error."""

    def __getitem__(self, parameter: str) -> Any:
        bound = OPERATORS[self.name].signature.bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments.get(parameter)

    def given(self, **changes: Any) -> "Step":
        bound = OPERATORS[self.name].signature.bind_partial(*self.args, **self.kwargs)
        bound.arguments.update(changes)
        return dataclasses.replace(self, args=bound.args, kwargs=bound.kwargs)

    def mapped(self, change: Callable[[Any], Any]) -> "Step":
        args, kwargs = nested_map(change, (self.args, self.kwargs))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def then(self, name: str, *args: Any) -> Any:
        """Applies another operator."""
        return apply(dataclasses.replace(self, name=name, args=args, kwargs={}))

    def run(self) -> Any:
        return self.usual(self.name, self.args, self.kwargs)

    @property
    def selections(self) -> list[Selection]:
        return [x for x in leaves_of((self.args, self.kwargs)) if isinstance(x, Selection)]

    @property
    def counts(self) -> list[Count]:
        """The lengths of its selections, and those that it takes as sizes."""
        sizes = [x for x in leaves_of(self.args) if isinstance(x, Count) and self.name in SIZED]
        return [*(x.count for x in self.selections), *sizes]

    def refuse(self) -> NoReturn:
        raise unknown_size(self.counts[0].origin if self.counts else self.origin)


def apply(step: Step) -> Any:
    if not (step.counts or step.name in SELECTING):
        return step.run()
    if step.name in _RULES:
        return _RULES[step.name](step)
    if step.name in _NEUTRAL_VALUES:
        return _on_padding(step, _NEUTRAL_VALUES[step.name])
    if OPERATORS[step.name].elementwise or step.name == "broadcast_tensors":
        return _on_padding(_broadcasting(step))
    if step.name in _KEEP_ROWS_APART or _works_on_other_axes(step):
        return _on_padding(step)
    return step.refuse()


def _works_on_other_axes(step: Step) -> bool:
    parameter = "dims" if step.name in ("flip", "roll") else "dim"
    if parameter not in OPERATORS[step.name].signature.parameters or step.name in _WORK_ACROSS_DIM:
        return False
    return all(x.axis not in axes_of(x.padded, step[parameter]) for x in step.selections)


def _on_padding(step: Step, fill: float | None = None) -> Any:
    """Runs an operator whose real results do not depend on the padding, if that holds `fill`."""
    if not step.counts:
        return step.run()
    count = min(step.counts, key=lambda each: 0 if is_symbolic(each.capacity) else each.capacity)

    def padded(operand: Any, copies: int) -> Any:
        if isinstance(operand, Selection):
            array = operand.padded if fill is None else operand.filled_with(_nearest(fill, operand.padded.dtype))
            return Handle(jnp.concatenate([first_rows(array, operand.axis, count.capacity)] * copies, operand.axis))
        if isinstance(operand, Count) and step.name in SIZED:
            return count.capacity * copies
        return operand.snapshot() if type(operand) is Handle and copies > 1 else operand

    def arrays(copies: int) -> Any:
        return nested_map(Handle.read, step.mapped(functools.partial(padded, copies=copies)).run())

    def as_tensor(array: Array, shape: tuple[int, ...]) -> Handle:
        for other in set(step.counts) - {count}:  # the source raises an error unless they are equal
            array = spoiled_unless(other.value == count.value, array)
        axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
        if not axes:
            return Handle(array)
        if len(axes) > 1 or array.shape[axes[0]] != count.capacity:
            step.refuse()
        return Selection(array, axes[0], count)

    if OPERATORS[step.name].is_random:  # it must draw only once
        return Selection(arrays(copies=1), step.selections[0].axis - step.selections[0].padded.ndim, count)
    # The selected axis of a result is the one that grows with those of the operands.
    try:
        results, larger = arrays(copies=1), iter(leaves_of(jax.eval_shape(lambda: arrays(copies=2))))
    except (TypeError, ValueError):  # an ordinary operand has that axis too
        step.refuse()
    return nested_map(lambda array: as_tensor(array, next(larger).shape), results)


def _nearest(value: float, dtype: np.dtype) -> Any:
    """To `value`, among those of that dtype."""
    if dtype == np.bool_:
        return value > 0
    return value if is_inexact(dtype) else min(max(value, jnp.iinfo(dtype).min), jnp.iinfo(dtype).max)


def _broadcasting(step: Step) -> Step:
    """An ordinary operand with rows of its own on the selected axis tells how many have been selected."""
    first = step.selections[0]
    axis = first.axis - first.padded.ndim
    tensors = [x for x in leaves_of((step.args, step.kwargs)) if type(x) is Handle]
    length = next((x.shape[axis] for x in tensors if len(x.shape) >= -axis and x.shape[axis] != 1), None)
    return step if length is None else step.mapped(lambda x: x.with_length(length) if isinstance(x, Selection) else x)


def _as_is(x: Any) -> Any:
    """For an operator that reads no padding, or only the dtype."""
    return Handle(x.padded) if isinstance(x, Selection) else x


def _sizes(x: Handle) -> list[Any]:
    if not isinstance(x, Selection):
        return list(x.shape)
    return [x.count if axis == x.axis else size for axis, size in enumerate(x.padded.shape)]


def _size(step: Step) -> Any:
    sizes = _sizes(step["x"])
    return sizes if step["dim"] is None else sizes[step["dim"]]


def _number_of_elements(sizes: list[Any]) -> Any:
    return functools.reduce(lambda a, b: counts.follow("mul", (a, b)), sizes, 1)


def _create(step: Step) -> Any:
    if step.name == "arange":
        return _on_padding(step) if len(step.args) == 1 else step.refuse()
    # Outside the list of sizes, a count is only the value to fill with.
    args = (Handle(arg.value) if isinstance(arg, Count) else _as_is(arg) for arg in step.args)
    return _on_padding(dataclasses.replace(step, args=tuple(args)))


def _cast(step: Step) -> Any:
    return _on_padding(dataclasses.replace(step, args=(step.args[0], *map(_as_is, step.args[1:]))))


def _normalize(step: Step) -> Any:
    x = step["x"]
    return _on_padding(step) if x.axis < x.padded.ndim - len(step["normalized_shape"]) else step.refuse()


def _mean(step: Step) -> Any:
    x, result = step["x"], _on_padding(step, fill=0)
    if isinstance(result, Selection):
        return result
    return Handle((result.read() * (x.count.capacity / x.count.value)).astype(result.read().dtype))


def _loss(step: Step) -> Any:
    losses = _on_padding(_broadcasting(step.given(reduction=NONE)))
    return losses if step["reduction"] == NONE else step.then("mean" if step["reduction"] == MEAN else "sum", losses)


def _label_loss(step: Step) -> Any:
    x, labels = step["x"], step["target"]
    if not (isinstance(x, Selection) and isinstance(labels, Selection) and x.axis == labels.axis == 0):
        step.refuse()
    if is_inexact(labels.padded.dtype):
        step.refuse()
    ignoring = Selection(labels.padded, 0, labels.count)
    ignoring.padded = labels.filled_with(step["ignore_index"])
    return _on_padding(step.given(target=ignoring))


def _ctc_loss(step: Step) -> Any:
    """It reads only as many labels as their lengths say."""
    return step.given(targets=_as_is(step["targets"])).run()


def _cat(step: Step) -> Any:
    parts, axis = step["tensors"], step.selections[0].axis
    if _works_on_other_axes(step):
        return _on_padding(step)
    if any(x.axis != axis for x in step.selections):
        step.refuse()
    # Each part goes where the real rows of those before it end.
    joined, start = step.mapped(_as_is).run().read(), jnp.zeros((), int)
    for part in parts:
        if (array := _as_is(part).read()).shape != (0,):
            joined = jax.lax.dynamic_update_slice_in_dim(joined, array.astype(joined.dtype), start, axis)
            start += part.count.value if isinstance(part, Selection) else array.shape[axis]
    return Selection(joined, axis, Count(start, joined.shape[axis], step.counts[0].origin))


def _reshape(step: Step) -> Any:
    x, sizes = step["x"], list(step["shape"])
    free = [axis for axis, size in enumerate(sizes) if isinstance(size, Count) or size == -1]
    if not isinstance(x, Selection) or len([axis for axis in free if isinstance(sizes[axis], Count)]) > 1:
        step.refuse()
    before, after = math.prod(x.padded.shape[: x.axis]), math.prod(x.padded.shape[x.axis + 1 :])
    if not free:
        return step.given(x=x.with_length(math.prod(sizes) // (before * after))).run()
    if len(free) > 1:  # as in `view(count, -1)`
        others = math.prod(size.capacity if isinstance(size, Count) else abs(size) for size in sizes)
        if x.padded.size % others:
            step.refuse()
        sizes[sizes.index(-1)] = x.padded.size // others
        return _reshape(step.given(shape=sizes))

    (axis,) = free
    new_before, new_after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    if (new_before, new_after) == (before, after):
        return Selection(x.padded.reshape(*sizes[:axis], x.count.capacity, *sizes[axis + 1 :]), axis, x.count)

    # Each element keeps its rank among the real ones.
    elements, per_row = x.count.value * (before * after), new_before * new_after
    count = Count(elements // per_row, x.padded.size // per_row, x.count.origin)
    outer, row, inner = jnp.indices((new_before, count.capacity, new_after), sparse=True)
    ranks = (outer * count.value + row) * new_after + inner
    old_outer, old_inner = jnp.divmod(ranks, jnp.maximum(x.count.value, 1) * after)
    array = x.padded.reshape(before, x.count.capacity * after).at[old_outer, old_inner].get(mode="clip")
    array = spoiled_unless(elements % per_row == 0, array)
    return Selection(array.reshape(*sizes[:axis], count.capacity, *sizes[axis + 1 :]), axis, count)


def _flatten(step: Step) -> Any:
    sizes = _sizes(step["x"])
    start, end = step["start_dim"] % len(sizes), step["end_dim"] % len(sizes) + 1
    return step.then("reshape", step["x"], [*sizes[:start], _number_of_elements(sizes[start:end]), *sizes[end:]])


def is_mask(index: Any) -> bool:
    return isinstance(index, Handle) and _as_is(index).shape_and_dtype().dtype in (np.bool_, np.uint8)


def _without_masks(step: Step) -> list[Any]:
    """Its `indices`, with the coordinates that each mask selects in the mask's place."""
    indices: list[Any] = []
    for index in step["indices"]:
        indices += positions_of(index, step.origin) if is_mask(index) else [index]
    return indices


def _changed(index: Handle, change: Callable[[Array], Array]) -> Handle:
    array = change(jnp.asarray(_as_is(index).read()))
    return Selection(array, index.axis, index.count) if isinstance(index, Selection) else Handle(array)


def _among_real_rows(x: Selection, index: Handle) -> Handle:
    """`index` counts from the last real row if it is negative, and is out of range beyond that."""

    def change(places: Array) -> Array:
        places = jnp.where(places < 0, places + x.count.value, places)
        return jnp.where((places >= 0) & (places < x.count.value), places, x.count.capacity)

    return _changed(index, change)


def _subscript(step: Step) -> Any:
    x, indices = step["x"], _without_masks(step)
    if isinstance(x, Selection) and x.axis < len(indices) and indices[x.axis] is not None:
        indices[x.axis] = _among_real_rows(x, indices[x.axis])
        x = _as_is(x)
    lookup = step.given(x=None, indices=indices)
    return _on_padding((_broadcasting(lookup) if lookup.selections else lookup).given(x=x))


def _look_up(step: Step) -> Any:
    """For an operator that takes `x`, `dim` and `index`."""
    x = step["x"]
    if isinstance(x, Selection) and x.axis == step["dim"] % x.padded.ndim:
        step = step.given(x=_as_is(x), index=_among_real_rows(x, step["index"]))
    elif step.name == "gather" and not isinstance(x, Selection) and step["index"].axis != step["dim"] % len(x.shape):
        step.refuse()
    return _on_padding(step)


def _select(step: Step) -> Any:
    x = step["x"]
    if _works_on_other_axes(step):
        return _on_padding(step)
    index = step["index"] if isinstance(step["index"], Handle) else Handle(np.array(step["index"]))
    return step.then("index", x, [*[None] * x.axis, index])


def _slice(step: Step) -> Any:
    x = step["x"]
    if _works_on_other_axes(step):
        return _on_padding(step)
    if step["step"] != 1:
        step.refuse()

    def place(bound: Any, default: int) -> Array:
        position = bound.read() if isinstance(bound, Handle) else min(default if bound is None else bound, _LONGEST)
        return jnp.clip(jnp.where(position < 0, position + x.count.value, position), 0, x.count.value)

    start, end = place(step["start"], 0), place(step["end"], _LONGEST)
    rows = jnp.take(x.padded, start + jnp.arange(x.count.capacity), x.axis, mode="clip")
    return Selection(rows, x.axis, Count(jnp.maximum(end - start, 0), x.count.capacity, x.count.origin))


def _masked_select(step: Step) -> Any:
    if step.selections:
        step.refuse()
    x, mask = step.then("broadcast_tensors", [step["x"], step["mask"]])
    return step.then("index", step.then("ravel", x), [step.then("ravel", mask)])


def _masked_scatter(step: Step) -> Any:
    """It reads its source from the start, and only as far as it needs."""
    source = step["source"]
    return step.given(source=_as_is(source)).run() if step.selections == [source] and not source.axis else step.refuse()


def _nonzero(step: Step) -> Any:
    if step.name == "where" and len(step.args) > 1:
        return _on_padding(_broadcasting(step))
    if not (coordinates := positions_of(step.args[0], step.origin)):
        step.refuse()
    return step.then("stack", coordinates, 1) if step.name in ("nonzero", "argwhere") else coordinates


def _unique_consecutive(step: Step) -> Any:
    if step.selections or step["return_inverse"] or step["return_counts"] or step["dim"] is not None:
        step.refuse()
    values = jnp.ravel(step["x"].read())
    is_first = (values != jnp.roll(values, 1)) | (jnp.arange(values.size) == 0)
    nothing = Handle(np.zeros(0, np.int32))
    return step.then("index", Handle(values), [Handle(is_first)]), nothing, nothing


def _writing(step: Step, axis: int, index: Selection, with_index: Callable[[Selection], Step]) -> Handle:
    """Sends what the padding would write to a spare row of `x`, and cuts that off again."""
    x = jnp.asarray(step["x"].read())
    size = x.shape[axis]
    spare = Selection(index.padded, index.axis, index.count)
    spare.padded = jnp.where(index.is_real, index.padded + (index.padded >= size), size)  # a bad index stays bad
    longer = jnp.pad(x, [(0, int(other == axis)) for other in range(x.ndim)])
    written = _on_padding(with_index(spare).given(x=Handle(longer)))
    return Handle(views.slice_along(written.read(), axis, 0, size))


def _scatter(step: Step) -> Any:
    """For an operator that takes `x`, `dim` and `index`, and then what to write."""
    x, index = step["x"], step["index"]
    if isinstance(x, Selection):
        return _on_padding(step) if _works_on_other_axes(step) else step.refuse()
    axis, source = step["dim"] % len(x.shape), step["src"] or step["source"]
    if not isinstance(index, Selection):
        length = index.shape[source.axis if step["src"] else 0]
        return step.mapped(lambda each: each.with_length(length) if each is source else each).run()
    if type(source) is Handle and source.shape:
        if step["source"]:
            return step.given(index=index.with_length(source.shape[axis])).run()
        # A scatter may leave some of its values unused. Those that it lacks are NaN.
        rows = jnp.take(source.read(), jnp.arange(index.count.capacity), index.axis, mode="fill")
        step = step.given(src=Selection(rows, index.axis, index.count))
    return _writing(step, axis, index, lambda spare: step.given(index=spare))


def _index_put(step: Step) -> Any:
    x, indices, values = step["x"], _without_masks(step), step["values"]
    axes = [axis for axis, index in enumerate(indices) if isinstance(index, Selection)]
    if isinstance(x, Selection) or not axes:
        step.refuse()
    # The values broadcast against the places that they go to.
    places = step.then("index", x, indices)
    pair = _broadcasting(dataclasses.replace(step, args=(places, values), kwargs={}))
    if not pair.selections:
        length = pair.args[0].shape[places.axis]
        rows = [index.with_length(length) if isinstance(index, Selection) else index for index in indices]
        return step.given(indices=rows).run()

    axis = axes[0]
    index = _changed(indices[axis], lambda i: jnp.where(i < 0, jnp.where(i < -x.shape[axis], -i, i + x.shape[axis]), i))
    assert isinstance(index, Selection)
    return _writing(step, axis, index, lambda spare: step.given(indices=[*indices[:axis], spare, *indices[axis + 1 :]]))


SELECTING: dict[str, Callable[[Step], Any]] = {
    "index": _subscript,
    "index_put": _index_put,
    "masked_select": _masked_select,
    "unique_consecutive": _unique_consecutive,
    **dict.fromkeys(("nonzero", "argwhere", "nonzero_numpy", "where"), _nonzero),
}
"""The operators that may make a selection from ordinary tensors."""

_RULES: dict[str, Callable[[Step], Any]] = {
    **dict.fromkeys((*QUERIES, "dtype"), lambda step: step.mapped(_as_is).run()),
    "size": _size,
    "len": lambda step: _sizes(step["x"])[0],
    "numel": lambda step: _number_of_elements(_sizes(step["x"])),
    **SELECTING,
    **dict.fromkeys(_CREATIONS, _create),
    **dict.fromkeys(("to", "type_as", "_to_copy"), _cast),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda step: step.then("reshape", step["x"], _sizes(step["other"]))),
    "flatten": _flatten,
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("index_select", "gather"), _look_up),
    "masked_scatter": _masked_scatter,
    "select": _select,
    "slice": _slice,
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_reduce"), _scatter),
    **dict.fromkeys(("layer_norm", "rms_norm"), _normalize),
    "mean": _mean,
    **dict.fromkeys(("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "kl_div"), _loss),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), _loss),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss", "nll_loss_nd"), _label_loss),
    "ctc_loss": _ctc_loss,
}
