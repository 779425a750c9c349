"""The `call` node: runs a submodule, whether it is a converted one, a layer, or one that the user has put there."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.graph.dataflow import argument, only_node
from converters.graph.nodes import Callee, Node
from converters.layers import Dropout
from converters.layers.watching import own_class, through_watcher
from converters.model.interface import GraphModule, graphs_of
from converters.model.runtime import layout, masks, repeats, selections, wide_integers
from converters.model.runtime.dispatch import without_gradients
from converters.model.runtime.handles import Handle, unwrap, wrap
from converters.model.runtime.known_masks import as_array
from converters.model.runtime.run import Run, to_arrays
from converters.model.runtime.signature import FORWARD
from converters.ops.scores import from_argument
from converters.ops.spelled_attention import MATMUL, SOFTMAXES, Step
from fusedops import MultiHeadAttention
from fusedops.kernels.interception import shown
from fusedops.stochastic import draw_dropout

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

CALLER: contextvars.ContextVar[Run | None] = contextvars.ContextVar("caller", default=None)
"""The run that has called a module of the user's, which may in turn call a converted one."""


def run_call(frame: "Frame", node: Node) -> Any:
    return _call(frame, node.args[0], frame.evaluate(node.args[1:]), frame.keywords(node))


def _call(frame: "Frame", callee: Callee, args: tuple, kwargs: dict[str, Any]) -> Any:
    module = frame.follow(callee.module)
    if selections.takes_rows_apart(module, args):
        return selections.on_all_rows(lambda rows: _call(frame, callee, rows, kwargs), args[0])
    is_wrapped = _is_wrapped(module)
    with jax.named_scope(".".join(callee.module)):
        # Between two converted modules a tensor keeps its layout, and a mask its structure.
        if isinstance(module, GraphModule) and not is_wrapped:
            inner = frame.for_module(module, callee.module)
            if repeats.can_share_trace(frame, callee.module, (args, kwargs)):
                return repeats.call_traced_once(inner, callee.method, (args, kwargs))
            return through_watcher(module, functools.partial(inner.call, callee.method))(*args, **kwargs)
        if type(module) in (Dropout, nnx.Dropout) and not is_wrapped and module.deterministic:
            return args[0]  # the same tensor, as in PyTorch: a later write reaches both names
        if isinstance(module, nnx.Embed):
            args = wide_integers.as_indices(args)
        if _takes_structured_mask(module, kwargs):
            kwargs["attn_mask"] = from_argument(kwargs["attn_mask"].structure, kwargs["attn_mask"].shape)
        function = module if FORWARD.fullmatch(callee.method) else _method(module, callee.method)
        if function is module and callee.method != "forward" and not isinstance(module, GraphModule):
            function = getattr(module, callee.method, module)  # written source has a method for each way it is called
        with _calling_from(frame.run), shown():
            if callee.channel_axis is not None:
                result = Handle(layout.call_layer(function, args[0].stored(), callee.channel_axis))
            elif isinstance(module, GraphModule):
                result = wrap(function(*args, **kwargs))
            else:
                args, kwargs = unwrap((args, kwargs), lambda x: as_array(x.structure) if masks.is_mask(x) else x)
                result = wrap(function(*to_arrays(args), **to_arrays(kwargs)))
    return result if frame.run.with_gradients else without_gradients(result)


@contextlib.contextmanager
def _calling_from(run: Run) -> Iterator[None]:
    token = CALLER.set(run)
    try:
        yield
    finally:
        CALLER.reset(token)


def _is_wrapped(module: Any) -> bool:
    """Whether something must see its calls, as `nnx.capture` does."""
    return callable(module) and hasattr(own_class(module).__call__, "__wrapped__")


def as_step(frame: "Frame", callee: Callee) -> Step:
    """What a module among the steps of `fusedops.attention` does now. The kernel takes over only what it knows."""
    module = frame.follow(callee.module)
    kind = None if _is_wrapped(module) else own_class(module)
    node = only_node(graphs_of(module).get(callee.method)) if kind else None
    if kind in (Dropout, nnx.Dropout) and (module.deterministic or not module.rate):
        return "drop", None
    if kind is Dropout and module.can_draw:  # `verify` notes the call, and returns the None that stands for the weights
        return "drop", through_watcher(module, lambda _: draw_dropout(module.rngs, module.rate))(None)
    if node and node.op in SOFTMAXES:
        return "softmax", argument(node, "dim")
    if node and node.op in ("matmul", "bmm"):
        return MATMUL
    return "call", lambda *arrays: _call(frame, callee, wrap(arrays), {}).read()


def _takes_structured_mask(module: Any, kwargs: dict[str, Any]) -> bool:
    """The pass for attention gives its layer one mask, of floats on four axes."""
    if own_class(module) is not MultiHeadAttention or module.add_zero_attn or module.bias_k is not None:
        return False
    mask = kwargs.get("attn_mask")
    is_alone = kwargs.keys().isdisjoint({"key_padding_mask", "is_causal"})
    return is_alone and masks.is_mask(mask) and len(mask.shape) == 4 and mask.shape_and_dtype().dtype != bool


def _method(module: Any, name: str) -> Any:
    """A scripted model may call any method of a submodule, and the user may have replaced that."""
    if name.startswith("_") or hasattr(nnx.Module, name) or not hasattr(module, name):
        raise ConversionError(printable(f"it calls `{name}`, which this {type(module).__name__} does not offer"))
    return getattr(module, name)
