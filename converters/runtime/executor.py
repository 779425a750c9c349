"""The one executor: it walks a graph, and calls the modules and operators that its nodes name."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from converters.effective import weight_at
from converters.errors import ConversionError, InputError, UnknownSize, printable
from converters.graph.nodes import (
    Argument,
    Callee,
    Graph,
    Items,
    Literal,
    Node,
    Rate,
    Ref,
    Target,
    Training,
    reads,
    stem,
)
from converters.interface import GraphModule, back_end_of, graphs_of, source_of
from converters.layers import Dropout
from converters.runtime import dispatch, scores, wide_integers
from converters.runtime.control import operators
from converters.runtime.control.branches import run_branch
from converters.runtime.control.loops import run_loop
from converters.runtime.gradients import with_backward
from converters.runtime.handles import Handle, wrap
from converters.runtime.magnitudes import mark_int32
from converters.runtime.masking import structured_argument
from converters.runtime.meshes import call_on_auto_axes
from converters.runtime.padding import call_and_check_padding
from converters.runtime.remat import REMAT, run_remat, with_remat_nodes
from converters.runtime.run import Run, to_arrays, to_inputs, write_weight
from converters.runtime.signature import FORWARD, as_the_source_binds, bind, variant_for, without_idle_options
from converters.runtime.variables import Member, Weight
from converters.trees import Path, follow
from converters.watching import own_class, through_watcher
from fusedops import MultiHeadAttention
from fusedops.kernels.backends import preferring
from fusedops.stochastic import draw_dropout

_CALLER: contextvars.ContextVar[Run | None] = contextvars.ContextVar("caller", default=None)
"""The run that has called a module of the user's, which may in turn call a converted one."""

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def run_method(module: GraphModule, method: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs one of a module's graphs on a user's inputs."""
    source = source_of(module)
    if source and source.signature.parameters and method == "forward":
        args, kwargs = as_the_source_binds(source.signature.parameters, graphs_of(module)[method].inputs, args, kwargs)
    if source and source.pretrained and method == "forward":
        kwargs = without_idle_options(source.pretrained, graphs_of(module)[method].inputs, kwargs)
    if method == "forward":
        method = variant_for(graphs_of(module), args, kwargs)
    run = functools.partial(call_and_check_padding, functools.partial(_run, method))
    return call_on_auto_axes(run, module, (args, kwargs))


def _run(method: str, module: GraphModule, inputs: tuple[tuple, dict[str, Any]]) -> Any:
    source = source_of(module)
    run = Run(module, file=source.file if source else "")
    if source is None and (caller := _CALLER.get()):
        run.taps = caller.taps
    args, kwargs = wrap(to_inputs(inputs, module.dtype))
    if source and method == "forward":
        mark_int32(source.signature.inputs, dict(zip(graphs_of(module)[method].inputs, args, strict=False)) | kwargs)
    output = to_arrays(wide_integers.as_outputs(Frame(run, module).call(method, *args, **kwargs)))
    run.close()
    return output


def run_graph(module: GraphModule, graph: Graph, inputs: dict[str, Any]) -> Any:
    """Runs a graph that is linked to `module` but is none of its methods. What it writes to Variables is dropped."""
    frame = Frame(Run(module, file=""), module)
    frame.values = wrap(inputs)
    with _precision(module.precision), preferring(back_end_of(module)):
        return to_arrays(frame.block(graph))


class Frame:
    """One method of one module, running."""

    def __init__(self, run: Run, module: GraphModule, path: Path = ()) -> None:
        self.run, self.module, self.path = run, module, path
        self.values: dict[str, Any] = {}

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        methods = graphs_of(self.module)
        name = method
        if name not in methods and FORWARD.fullmatch(method):  # the user has put it in this place
            name = variant_for(methods, args, kwargs)
        if not methods:
            raise InputError(
                f"{self.place()} has no code: the source never calls this module, so nothing was recorded for it."
            )
        if name not in methods:
            raise InputError(printable(f"{self.place()} has no method `{method}`. It has {list(methods)}."))
        graph = methods[name]
        defaults = {name: self.evaluate(value) for name, value in graph.defaults.items()}
        self.values = bind(graph, args, kwargs, defaults, self.place())
        with _precision(self.module.precision), preferring(back_end_of(self.module)):
            return self.block(graph)

    def fork(self, module: GraphModule) -> "Frame":
        """A frame that knows the same names, and runs in `module`, which is a copy of this one's."""
        frame = Frame(self.run, module, self.path)
        frame.values = dict(self.values)
        return frame

    def block(self, graph: Graph) -> Any:
        for node in with_remat_nodes(graph, self.module) if self.run.may_remat else graph.nodes:
            control = run_remat if node.op == REMAT else CONTROL.get(node.op)
            with self._blaming(node):
                self.bind(node.target, control(self, node) if control else self._operator(node))
        return self.evaluate(graph.output)

    def bind(self, target: Target, value: Any) -> None:
        if isinstance(target, str):
            self.values[target] = value
        elif target and isinstance(value, Handle):
            raise ConversionError(f"it gives one tensor, where the source's code takes a sequence of {len(target)}")
        elif target:
            for pair in zip(target, value, strict=True):
                self.bind(*pair)

    def evaluate(self, argument: Argument) -> Any:
        match argument:
            case Ref(name):
                return self.values[name]
            case tuple():
                return (list if isinstance(argument, Items) else tuple)(map(self.evaluate, argument))
            case Member(path):
                return self.run.open(self._follow(path), self.module.dtype)
            case Weight(paths, layout, axis):
                variables, values = zip(*(self._follow(path, weight_at) for path in paths), strict=True)
                parts = [layout.to_source(value) for value in values]
                whole = jnp.concatenate(parts, axis) if len(parts) > 1 else parts[0]
                handle = Handle(whole if layout.is_complex else whole.astype(self.module.dtype or whole.dtype))
                handle.on_write = functools.partial(write_weight, list(variables), layout, axis)
                return handle
            case Rate(path):
                return self._follow((*path, "rate"))
            case Literal():
                handle = Handle(argument.array)
                handle.is_int32 = argument.dtype == "int32"
                return handle
            case Training(flag):
                return not getattr(self.module, flag)
        return argument

    def _follow(self, path: Path, find: Callable[[Any, Path], Any] = follow) -> Any:
        try:
            return find(self.module, path)
        except AttributeError:
            raise ConversionError(f"it needs `{'.'.join(path)}`, which has been removed or replaced") from None

    def _keywords(self, node: Node) -> dict[str, Any]:
        return {name: self.evaluate(value) for name, value in node.kwargs.items()}

    def _operator(self, node: Node) -> Any:
        args, kwargs = self.evaluate(node.args), self._keywords(node)
        return operators.apply(node.op, args, kwargs, self._dispatch, self.place)

    def _dispatch(self, op: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        return dispatch.apply(op, args, dict(kwargs), self.module.rngs, self.run.with_gradients, self.place)

    def _call(self, node: Node) -> Any:
        callee: Callee = node.args[0]
        module, args, kwargs = self._follow(callee.module), self.evaluate(node.args[1:]), self._keywords(node)
        with jax.named_scope(".".join(callee.module)):
            # Between two converted modules a tensor keeps its layout, and a mask its structure. That is not possible
            # if something has wrapped the call, as `nnx.capture` does.
            is_wrapped = hasattr(own_class(module).__call__, "__wrapped__") if callable(module) else False
            if isinstance(module, GraphModule) and not is_wrapped:
                frame = Frame(self.run, module, self.path + callee.module)
                return through_watcher(module, functools.partial(frame.call, callee.method))(*args, **kwargs)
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
            with _calling_from(self.run):
                if callee.channel_axis is not None:
                    result = _channels_last(function, args[0], callee.channel_axis)
                elif isinstance(module, GraphModule):
                    result = wrap(function(*args, **kwargs))
                else:
                    result = wrap(function(*to_arrays(args), **to_arrays(kwargs)))
        return result if self.run.with_gradients else dispatch.without_gradients(result)

    def _by_mode(self, node: Node) -> Any:
        in_eval, in_training = node.args
        return self.block(in_eval if self.module.deterministic else in_training)

    def _custom_gradient(self, node: Node) -> Any:
        outputs, inputs, saved = self.evaluate(node.args[:3])
        if not self.run.with_gradients:
            return dispatch.without_gradients(outputs)

        def backward(*operands: Any) -> Any:
            frame = Frame(Run(self.module, self.run.file), self.module, self.path)
            frame.bind(node.args[3].inputs, operands)
            with _precision(self.module.precision):
                return frame.block(node.args[3])

        return with_backward(outputs, inputs, saved, backward)

    def _set_state(self, node: Node) -> None:
        variable = self._follow(node.args[0].path)
        value = self.evaluate(node.args[1])
        if value is not self.run.open(variable, None):  # `self.count += 1` assigns the tensor that it has written to
            self.run.opened[id(variable)] = variable, value, self.run.opened[id(variable)][2]

    def _set_grad_enabled(self, node: Node) -> None:
        self.run.with_gradients = self.evaluate(node.args[0])

    def _tap(self, node: Node) -> None:
        self.run.taps[node.args[0]] = to_arrays(self.evaluate(node.args[1]))

    def _tapped(self, node: Node) -> Any:
        if node.args[0] not in self.run.taps:
            raise ConversionError(f"the output {node.args[1]!r} was not computed for these inputs")
        return wrap(self.run.taps[node.args[0]])

    def _stash(self, node: Node) -> None:
        self.run.taps[node.args[0]] = self.evaluate(node.args[1])

    def _stashed(self, node: Node) -> Any:
        if node.args[0] not in self.run.taps:
            raise ConversionError(
                "it reads a value that another of the source's modules leaves in a Python object, and that module has "
                "not run. Call the module around both, and keep the one that makes the value"
            )
        return self.run.taps[node.args[0]]

    def _is_instance(self, node: Node) -> bool:
        kinds = {"Tensor": Handle, "List": list, "Tuple": tuple, "Dict": dict, "NoneType": type(None)}
        kinds |= {kind.__name__: kind for kind in (int, float, bool, str, list, tuple, dict)}
        return type(self.evaluate(node.args[0])) in [kinds.get(name) for name in node.args[1]]

    def place(self) -> str:
        place = f"`{'.'.join(self.path)}`" if self.path else "The model"
        return printable(f"{place} from {self.run.file}" if self.run.file else place)

    def _input_names(self, node: Node) -> list[str]:
        """The names that `outputs=` has for a node's inputs. Only a Paddle program names all of its values."""
        source = source_of(self.module)
        known = source.ranges.listed if source and source.framework == "paddle" else ()
        own_inputs = graphs_of(self.module)["forward"].inputs if known else ()
        return [stem(name) for name in reads(node) if stem(name) in known and name not in own_inputs]

    @contextlib.contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        """Names the innermost layer in any error."""
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or hasattr(error, "is_blamed"):
                raise
            action = ".".join(node.args[0].module) if node.op == "call" else node.op
            where = printable(f"{self.place()} failed at `{action}`")
            if isinstance(error, _NEEDS_VALUES):
                blamed: Exception = ConversionError(
                    f"{where}: it needs a value that is not known under `jit`. If that value is a Python argument, use "
                    "it inside the compiled function instead of passing it in. If a branch or a shape depends on the "
                    "data, call the model without `jit`."
                )
            elif isinstance(error, OverflowError):
                blamed = ConversionError(f"{where}: an integer does not fit in 32 bits. Set `jax_enable_x64` first.")
            elif isinstance(error, UnknownSize) and (inputs := self._input_names(node)):
                blamed = ConversionError(f"{where}: {error} To get its inputs, pass `outputs={inputs}`.")
            elif isinstance(error, ConversionError):
                blamed = ConversionError(f"{where}: {str(error).rstrip('.')}.")
            else:
                error.add_note(f"{where}.")
                error.is_blamed = True  # type: ignore[attr-defined]
                raise
            blamed.is_blamed = True  # type: ignore[attr-defined]
            raise blamed from error


CONTROL = {
    "call": Frame._call,
    "if": run_branch,
    "by_mode": Frame._by_mode,
    "custom_gradient": Frame._custom_gradient,
    "cond": run_branch,
    "loop": run_loop,
    "get_state": lambda frame, node: frame.evaluate(node.args[0]),
    "set_state": Frame._set_state,
    "is_grad_enabled": lambda frame, node: frame.run.with_gradients,
    "set_grad_enabled": Frame._set_grad_enabled,
    "isinstance": Frame._is_instance,
    "stash": Frame._stash,
    "stashed": Frame._stashed,
    "tap": Frame._tap,
    "tapped": Frame._tapped,
}
"""The nodes that need more than their arguments."""


@contextlib.contextmanager
def _calling_from(run: Run) -> Iterator[None]:
    token = _CALLER.set(run)
    try:
        yield
    finally:
        _CALLER.reset(token)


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


def _precision(precision: Any) -> contextlib.AbstractContextManager:
    if precision is None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(
        precision.name.lower() if isinstance(precision, jax.lax.Precision) else precision
    )


def _channels_last(layer: Any, x: Handle, axis: int) -> Handle:
    rank = len(x.shape)
    if rank > 2 and axis % rank == 1:
        return Handle(layer(jnp.asarray(x.read_channels_last(rank))), channels_last=True)
    return Handle(jnp.moveaxis(layer(jnp.moveaxis(x.read(), axis, -1)), -1, axis))
