"""The `call` node: runs a submodule, whether it is a converted one, a layer, or one that the user has put there."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.graph.nodes import Callee, Node
from converters.layers import Dropout
from converters.layers.watching import own_class, through_watcher
from converters.model.interface import GraphModule
from converters.model.runtime import layout, repeats, scores, wide_integers
from converters.model.runtime.dispatch import without_gradients
from converters.model.runtime.handles import Handle, wrap
from converters.model.runtime.masking import structured_argument
from converters.model.runtime.run import Run, to_arrays
from converters.model.runtime.signature import FORWARD
from fusedops import MultiHeadAttention
from fusedops.stochastic import draw_dropout

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

CALLER: contextvars.ContextVar[Run | None] = contextvars.ContextVar("caller", default=None)
"""The run that has called a module of the user's, which may in turn call a converted one."""


def run_call(frame: "Frame", node: Node) -> Any:
    callee: Callee = node.args[0]
    module, args, kwargs = frame.follow(callee.module), frame.evaluate(node.args[1:]), frame.keywords(node)
    with jax.named_scope(".".join(callee.module)):
        # Between two converted modules a tensor keeps its layout, and a mask its structure. That is not possible
        # if something has wrapped the call, as `nnx.capture` does.
        is_wrapped = hasattr(own_class(module).__call__, "__wrapped__") if callable(module) else False
        if isinstance(module, GraphModule) and not is_wrapped:
            inner = frame.for_module(module, callee.module)
            if repeats.can_share_trace(frame, callee.module, (args, kwargs)):
                return repeats.call_traced_once(inner, callee.method, (args, kwargs))
            return through_watcher(module, functools.partial(inner.call, callee.method))(*args, **kwargs)
        if type(module) in (Dropout, nnx.Dropout) and not is_wrapped and module.deterministic:
            return args[0]  # the same tensor, as in PyTorch: a later write reaches both names
        if isinstance(module, nnx.Embed):
            args = wide_integers.as_indices(args)
        is_our_dropout = own_class(module) is Dropout and not is_wrapped and module.can_draw
        if is_our_dropout and scores.are_weights(args[0] if args else None):
            return through_watcher(module, functools.partial(_dropped_weights, module))(args[0])
        if _takes_structured_mask(module, kwargs):
            kwargs["attn_mask"] = structured_argument(kwargs["attn_mask"])
        function = module if FORWARD.fullmatch(callee.method) else _method(module, callee.method)
        with _calling_from(frame.run):
            if callee.channel_axis is not None:
                result = Handle(layout.call_layer(function, args[0].stored(), callee.channel_axis))
            elif isinstance(module, GraphModule):
                result = wrap(function(*args, **kwargs))
            else:
                result = wrap(function(*to_arrays(args), **to_arrays(kwargs)))
    return result if frame.run.with_gradients else without_gradients(result)


@contextlib.contextmanager
def _calling_from(run: Run) -> Iterator[None]:
    token = CALLER.set(run)
    try:
        yield
    finally:
        CALLER.reset(token)


def _dropped_weights(layer: Dropout, weights: Handle) -> Handle:
    return scores.dropped(weights, draw_dropout(layer.rngs, layer.rate) if layer.rate else None)


def _takes_structured_mask(module: Any, kwargs: dict[str, Any]) -> bool:
    """The pass for attention gives its layer one mask, of floats on four axes."""
    if own_class(module) is not MultiHeadAttention or module.add_zero_attn or module.bias_k is not None:
        return False
    mask = kwargs.get("attn_mask")
    is_alone = kwargs.keys().isdisjoint({"key_padding_mask", "is_causal"})
    return is_alone and isinstance(mask, Handle) and len(mask.shape) == 4 and mask.shape_and_dtype().dtype != bool


def _method(module: Any, name: str) -> Any:
    """A scripted model may call any method of a submodule, and the user may have replaced that."""
    if name.startswith("_") or hasattr(nnx.Module, name) or not hasattr(module, name):
        raise ConversionError(printable(f"it calls `{name}`, which this {type(module).__name__} does not offer"))
    return getattr(module, name)
