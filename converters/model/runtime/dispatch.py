"""Applies one operator to handles: it reads their arrays, calls the operator's function, and wraps the result."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from converters.common.errors import ConversionError
from converters.graph.nodes import Node
from converters.model.runtime import layout, masks, wide_integers
from converters.model.runtime.applying import apply_to_arrays
from converters.model.runtime.control import operators
from converters.model.runtime.handles import Handle, handles, unwrap, wrap
from converters.model.runtime.magnitudes import dtype_of, noted
from converters.model.runtime.packing import PACKING
from converters.ops.dtypes import narrow
from converters.ops.python import ARITHMETIC, PYTHON
from converters.ops.registry import OPERATORS, Operator, pure_form
from converters.ops.strides import STRIDE_QUERIES, storage_offset
from converters.ops.tensors import QUERIES

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame


def run_operator(frame: "Frame", node: Node) -> Any:
    args, kwargs = frame.evaluate(node.args), frame.keywords(node)
    usual = functools.partial(apply, rng=frame.module.rngs, with_gradients=frame.run.with_gradients, place=frame.place)
    if operators.is_straight_line(node.op, args, kwargs):
        return usual(node.op, args, kwargs)
    return operators.apply(node.op, args, kwargs, usual, frame.place)


def is_supported(op: str) -> bool:
    return op in PYTHON or op in PACKING or pure_form(op) in OPERATORS


def apply(
    op: str, args: tuple, kwargs: dict[str, Any], rng: Any, with_gradients: bool = True, place: Callable[[], str] = str
) -> Any:
    """`place` names the layer, for an error."""
    if op in PACKING:
        return PACKING[op](*args, **kwargs)
    name = pure_form(op)
    if op in PYTHON and (name not in OPERATORS or not any(isinstance(arg, Handle) for arg in args)):
        return PYTHON[op](*args, **kwargs)
    if name not in OPERATORS:
        raise ConversionError("this operator is not supported; add it with `converters.register_operator`")
    if name in QUERIES and isinstance(args[0], Handle):
        return QUERIES[name](args[0].shape_and_dtype(), *args[1:], **kwargs)
    if name in STRIDE_QUERIES:
        return STRIDE_QUERIES[name](args[0].memory()[1], *args[1:], **kwargs)

    operator, kwargs = OPERATORS[name], dict(kwargs)
    if operator.reads_memory:
        args, kwargs = _on_the_owner(name, operator, args, kwargs, in_place=name != op)
    destination = args[0] if name != op else kwargs.pop("out", None)
    if operator.view:
        return noted(_view(name, operator, args, kwargs, in_place=name != op), name, operator, args, kwargs)
    if operator.is_random:
        kwargs["rng"] = rng

    result, compute = None, functools.partial(_compute, name, operator)
    if name in ("to", "_to_copy") or not all(tensor.holds_floats for tensor in handles((args, kwargs))):
        # A mask keeps its structure, and an integer may need 64 bits, even one that a cast makes of floats.
        args, kwargs = wide_integers.prepared(name, operator, args, kwargs)
        result = masks.follow(name, operator, args, kwargs, compute) or _size_arithmetic(name, args, kwargs)
        result = result or wide_integers.compute(name, operator, args, kwargs, place)
    result = noted(compute(args, kwargs) if result is None else result, name, operator, args, kwargs)
    if destination is None:
        return result if with_gradients or (args and result is args[0]) else without_gradients(result)
    if result is not destination:
        destination.write(result, with_gradients)
    return destination


def _on_the_owner(
    name: str, operator: Operator, args: tuple, kwargs: dict[str, Any], in_place: bool
) -> tuple[tuple, dict[str, Any]]:
    """The same call on the tensor that owns the memory of the first argument."""
    owner, positions = args[0].memory()
    if in_place or name in ("resize", "as_strided_scatter"):
        if positions.size != math.prod(owner.shape) or not positions.flags.c_contiguous:
            raise ConversionError("it changes a view that is not all of its base, in order; call `.clone()` first")
        return args, kwargs
    given = operator.signature.bind(owner, *args[1:], **kwargs).arguments
    if given.get("storage_offset") is None:
        given["storage_offset"] = storage_offset(positions)
    return tuple(given.values()), {}


def without_gradients(value: Any) -> Any:
    def stop(handle: Handle) -> Handle:
        if dtype_of(handle).kind in "ib":  # it has no gradient, and may be wide or a mask
            return handle
        stored = handle.stored()
        return handle if isinstance(stored, np.ndarray) else Handle(jax.lax.stop_gradient(stored))

    return unwrap(value, stop)


def _view(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any], in_place: bool) -> Any:
    base, (rest, options) = args[0], unwrap((args[1:], kwargs))

    def take(array: Any, index: int | None = None) -> Any:
        views = operator.function(array, *rest, **options)
        return views if index is None else views[index]

    if in_place:
        base.become(name, take)
        return base
    if mask := masks.view_of(name, base, take):
        return base.view(name, take, mask.deferred())
    views = wide_integers.views_of(base, take) if wide_integers.is_wide(base) else take(base.read())
    if isinstance(views, list):
        return [base.view(name, functools.partial(take, index=index), view) for index, view in enumerate(views)]
    return base.view(name, take, views)


def _size_arithmetic(name: str, args: tuple, kwargs: dict[str, Any]) -> Handle | None:
    """A trace computes its sizes with scalar tensors of 64 bits. Python does that exactly, and compiles nothing."""
    if name not in ARITHMETIC or any(handle.shape for handle in handles(args)):
        return None
    operands = [arg.stored() if isinstance(arg, Handle) else np.array(arg) for arg in args if arg is not None]
    if not all(isinstance(x, np.ndarray) and x.shape == () and x.dtype in (np.int64, np.float64) for x in operands):
        return None
    if name in ("div", "floor_divide", "remainder") and operands[1] == 0:
        return None
    if kwargs.get("truncates_integers") and all(x.dtype == np.int64 for x in operands):
        kwargs = {"rounding_mode": "trunc"}
    return Handle(np.array(ARITHMETIC[name](*(x.item() for x in operands), **kwargs)))


def _compute(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
    # These are the operands that may come with their channels last. If one does, they all do, and so does the result.
    inputs, takes_layout = list(handles((args, kwargs))), "channels_last" in operator.signature.parameters
    movable = inputs if operator.elementwise else list(handles(args[:1])) if takes_layout else []
    rank = max((len(handle.shape) for handle in movable), default=0)
    channels_last = layout.stays_last(operator, [handle.stored() for handle in movable], rank)

    def read(handle: Handle) -> Any:
        if operator.takes_masks and masks.is_mask(handle):
            return handle.structure
        if name in ("to", "type_as") and handle is not args[0]:  # it gives only its dtype
            return np.zeros((), jax.dtypes.canonicalize_dtype(dtype_of(handle)))
        is_moved = channels_last and handle in movable
        array = layout.with_channels_last(handle.stored(), rank) if is_moved else handle.read()
        return narrow(array, "A constant") if isinstance(array, np.ndarray) else array

    arrays, options = unwrap((args, kwargs), read)
    if takes_layout:
        options["channels_last"] = channels_last
    given = dict(zip(operator.positions, args, strict=False)) | kwargs
    result = apply_to_arrays(name, arrays, options, lambda parameter, array: given[parameter].write(Handle(array)))
    if operator.passes_through and result is arrays[0]:
        return args[0]
    result = jax.tree.map(layout.ChannelsLast, result) if channels_last else result
    return wrap(result, reordered=_is_reordered(operator, movable, inputs, rank))


def _is_reordered(operator: Operator, movable: list[Handle], inputs: list[Handle], rank: int) -> bool:
    """Whether PyTorch may lay the result out as it finds the inputs, and not row by row."""
    if not movable or (operator.row_major and rank not in (4, 5)):
        return False
    if operator.passes_through:  # `type_as` takes only the dtype of its other tensor
        return any(handle.reordered for handle in movable)
    return any(handle.reordered for handle in inputs)
