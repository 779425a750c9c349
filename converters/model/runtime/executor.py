"""The one executor: it walks a graph, and calls the modules and operators that its nodes name."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from converters.common.errors import ConversionError, InputError, printable
from converters.common.trees import Path, follow
from converters.graph.nodes import Argument, Callee, Graph, Items, Literal, Node, Rate, Ref, Target, Training
from converters.graph.variables import Member, Weight
from converters.layers.qwix_weights import is_changed, is_under_qwix
from converters.layers.recording import call_and_record
from converters.layouts.slots import SAME
from converters.model.effective import weight_at
from converters.model.interface import (
    GraphModule,
    attributes_of,
    back_end_of,
    graphs_of,
    skips_padding,
    source_of,
    stored_graphs,
)
from converters.model.runtime import derivatives, skipping, wide_integers
from converters.model.runtime.blame import raise_at
from converters.model.runtime.calls import CALLER, as_step, run_call
from converters.model.runtime.checks import call_with_checks
from converters.model.runtime.control.branches import run_branch
from converters.model.runtime.control.loops import run_loop
from converters.model.runtime.dispatch import run_operator
from converters.model.runtime.handles import Handle, wrap
from converters.model.runtime.magnitudes import mark_int32
from converters.model.runtime.meshes import call_on_auto_axes
from converters.model.runtime.padding import Call, call_and_check_padding
from converters.model.runtime.qwix_setup import prepare_for_qwix
from converters.model.runtime.remat import REMAT, run_remat, with_remat_nodes
from converters.model.runtime.run import Run, to_arrays, to_inputs, write_weight
from converters.model.runtime.signature import (
    FORWARD,
    as_the_source_binds,
    bind,
    chosen_inner_outputs,
    chosen_outputs,
    variant_for,
    without_idle_options,
)
from converters.model.runtime.statements import STATEMENTS
from fusedops.kernels.backends import preferring
from fusedops.kernels.interception import hidden

CONTROL = {
    "call": run_call,
    "if": run_branch,
    "cond": run_branch,
    "loop": run_loop,
    **STATEMENTS,
    **derivatives.RUNNERS,
}
"""How to run each node of a stored graph that is no operator."""

_RUNNERS = CONTROL | {REMAT: run_remat}


def run_method(module: GraphModule, method: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs one of a module's graphs on a user's inputs."""
    source, graph = source_of(module), stored_graphs(module).get(method)
    if kwargs.get("return_dict") is False and source and source.pretrained and graph and graph.fixed.get("return_dict"):
        return run_method(module, method, args, kwargs | {"return_dict": True}).to_tuple()  # as in a VAE's `decode`
    origins, flags = "{}", {}
    if source and source.pretrained and method == "forward":
        origins = source.pretrained.origins
        flags = chosen_outputs(source.pretrained, graphs_of(module)[method].inputs, kwargs)
    elif graph and method == "forward" and (attributes := attributes_of(module)):
        origins, flags = attributes.origins, chosen_inner_outputs(attributes.origins, graph, kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name not in flags}
    call, inputs = _bound(module, method, args, kwargs)
    if flags:
        call = functools.partial(_with_chosen_outputs, call, origins, flags)
    if derivatives.has_transforms(module):  # it needs nearly all its rows, and is traced once already
        call = functools.partial(derivatives.call_with_derivatives, call)
    elif source:  # a whole model
        call = functools.partial(skipping.call_and_skip, call, skips_padding=skips_padding(module))
    with hidden() as is_in_qwix:
        if is_under_qwix(module):
            prepare_for_qwix(module, is_in_qwix)
        return call_on_auto_axes(functools.partial(call_and_check_padding, call), module, inputs)


def _with_chosen_outputs(call: Call, stored: str, flags: dict[str, bool], module: GraphModule, inputs: Any) -> Any:
    origins = {field: list(map(tuple, places)) for field, places in json.loads(stored).items()}
    outputs = call_and_record(lambda twin: call(twin, inputs), module, origins, flags, read=to_arrays)
    return outputs if flags.get("return_dict", True) else outputs.to_tuple()


def check_skip_padding(model: GraphModule, args: tuple, kwargs: dict[str, Any]) -> None:
    call, inputs = _bound(model, "forward", args, kwargs)
    if not derivatives.has_transforms(model):
        skipping.check_skip_padding(call, model, inputs)


def _bound(module: GraphModule, method: str, args: tuple, kwargs: dict[str, Any]) -> tuple[Call, Any]:
    """The graph that these inputs select, as a function of the module and the inputs, and those as it takes them."""
    source = source_of(module)
    if source and source.signature.parameters and method == "forward":
        args, kwargs = as_the_source_binds(source.signature.parameters, graphs_of(module)[method].inputs, args, kwargs)
    if source and source.pretrained and method == "forward":
        kwargs = without_idle_options(graphs_of(module)[method].inputs, kwargs)
    if method == "forward":
        method = variant_for(graphs_of(module), args, kwargs)
    return functools.partial(_run, method), (args, kwargs)


def _run(method: str, module: GraphModule, inputs: tuple[tuple, dict[str, Any]]) -> Any:
    source = source_of(module)
    run = Run(module, file=source.file if source else "")
    if source is None and (caller := CALLER.get()):
        run.taps = caller.taps
    args, kwargs = wrap(to_inputs(inputs, module.dtype))
    if source and source.signature.inputs and method == "forward":
        mark_int32(source.signature.inputs, dict(zip(graphs_of(module)[method].inputs, args, strict=False)) | kwargs)
    frame = Frame(run, module)
    output = call_with_checks(lambda: to_arrays(wide_integers.as_outputs(frame.call(method, *args, **kwargs))))
    run.close()
    return output


class Frame:
    """One method of one module, running."""

    def __init__(self, run: Run, module: GraphModule, path: Path = ()) -> None:
        self.run, self.module, self.path = run, module, path
        self.values: dict[str, Any] = {}
        self.frees_values = True

    def block(self, graph: Graph) -> Any:
        """Runs the nodes in order, and lets go of each value after its last use."""
        graph = with_remat_nodes(graph, self.module) if self.run.may_remat else graph
        for node, dead in zip(graph.nodes, graph.last_uses, strict=True):
            try:
                self.bind(node.target, _RUNNERS.get(node.op, run_operator)(self, node))
            except Exception as error:
                raise_at(self, node, error)
            for name in dead if self.frees_values else ():
                self.values.pop(name, None)
        return self.evaluate(graph.output)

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
        with self.settings():
            return self.block(graph)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Puts the module's precision and back end in force."""
        with _precision(self.module.precision), preferring(back_end_of(self.module)):
            yield

    def for_module(self, module: GraphModule, path: Path) -> "Frame":
        """A frame for the submodule at `path`."""
        return Frame(self.run, module, self.path + path)

    def apart(self, module: GraphModule) -> "Frame":
        """A frame that shares nothing with this one. `module` is this one's, or a copy of it."""
        return Frame(Run(module, self.run.file), module, self.path)

    def fork(self, module: GraphModule) -> "Frame":
        """A frame that knows the same names, and runs in `module`, which is a copy of this one's."""
        frame = Frame(self.run, module, self.path)
        frame.values = dict(self.values)
        frame.frees_values = False  # it only traces, and a loop reads its values afterwards to find its bound
        return frame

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
            case Member(path) if is_under_qwix(self.module) and is_changed(self.follow(path[:-1]), path[-1]):
                return self.evaluate(Weight((path,), SAME, 0))
            case Member(path):
                return self.run.open(self.follow(path), self.module.dtype)
            case Weight(paths, layout, axis):
                variables, values = zip(*(self.follow(path, weight_at) for path in paths), strict=True)
                parts = [layout.to_source(value) for value in values]
                whole = jnp.concatenate(parts, axis) if len(parts) > 1 else parts[0]
                handle = Handle(whole if layout.is_complex else whole.astype(self.module.dtype or whole.dtype))
                handle.on_write = functools.partial(write_weight, list(variables), layout, axis)
                return handle
            case Callee():
                return as_step(self, argument)
            case Rate(path):
                return self.follow((*path, "rate"))
            case Literal():
                handle = Handle(argument.array)
                handle.is_int32 = argument.dtype == "int32"
                return handle
            case Training(flag):
                return not getattr(self.module, flag)
        return argument

    def follow(self, path: Path, find: Callable[[Any, Path], Any] = follow) -> Any:
        try:
            return find(self.module, path)
        except AttributeError:
            raise ConversionError(f"it needs `{'.'.join(path)}`, which has been removed or replaced") from None

    def keywords(self, node: Node) -> dict[str, Any]:
        return {name: self.evaluate(value) for name, value in node.kwargs.items()}

    def place(self) -> str:
        place = f"`{'.'.join(self.path)}`" if self.path else "The model"
        return printable(f"{place} from {self.run.file}" if self.run.file else place)


def _precision(precision: Any) -> contextlib.AbstractContextManager:
    if precision is None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(
        precision.name.lower() if isinstance(precision, jax.lax.Precision) else precision
    )
