"""Lets the capture take another method of a module for its `forward`, and finds the example inputs for that."""

import contextlib
import inspect
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from converters.common.errors import ConversionError, InputError, closest_names, printable
from converters.frontends.observing import preserved
from converters.frontends.signatures import Inputs, Methods
from converters.frontends.torch.live.exporting import cause_of, quietly
from converters.frontends.torch.live.inputs import Example, example_for, tensors_of
from converters.frontends.torch.live.results import as_record
from converters.frontends.torch.live.trials import trial
from converters.graph.nodes import Graph

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@contextlib.contextmanager
def calling(module: Any, name: str) -> Iterator[None]:
    """Meanwhile a call of the module runs the method `name`. That may in turn call the real `forward`."""
    if name == "forward":
        yield
        return

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        replaced = {key: vars(self)[key] for key in self._usual_call}
        vars(self).update(self._usual_call)
        try:
            return pytree.tree_map(as_record, getattr(self, name)(*args, **kwargs))
        finally:
            vars(self).update(replaced)

    parameters = inspect.signature(getattr(module, name)).parameters.values()
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    run.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
    # The hooks belong to `forward`. All this lies in the module, so that a copy of it calls its own methods.
    call = {
        "forward": types.MethodType(run, module),
        "_forward_pre_hooks": OrderedDict(),
        "_forward_hooks": OrderedDict(),
    }
    with preserved({"": module}):
        vars(module).update(call, _usual_call={key: getattr(module, key) for key in call})
        yield


def examples_of(module: Any, inputs: Inputs, dynamic_shapes: Any, methods: Methods) -> dict[str, Example]:
    """For each method to capture. `forward` comes first, unless only other methods have inputs."""
    examples = {}
    if any(inputs) or not methods or None in methods.values():
        examples["forward"] = example_for(module, *inputs, dynamic_shapes)
    for name, own in methods.items():
        own = inputs_for(module, name, own, examples.get("forward"))
        with calling(module, name):
            example = example_for(module, *own, None)
        # The user's word on an input holds for each method that has one of that name and shape.
        first = examples.get("forward", example)
        shared = {
            key: sizes
            for key, sizes in (first.dynamic_shapes or {}).items()
            if _shapes(example.by_name.get(key)) == _shapes(first.by_name[key])
        }
        examples[name] = example._replace(dynamic_shapes=shared or None)
    return examples


def _shapes(nest: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_of(nest)]


def inputs_for(module: Any, name: str, own: Inputs | None, example: Example | None) -> Inputs:
    """The method's `own` inputs, or else the first that it runs on of those that follow from the model's `example`."""
    if not callable(method := getattr(module, name, None)) or isinstance(method, torch.nn.Module):
        known = [x for x in dir(type(module)) if not (x.startswith("_") or hasattr(torch.nn.Module, x))]
        message = f"`methods` has {name!r}, which is no method of this {type(module).__name__}."
        raise InputError(printable(f"{message} It has {closest_names(name, known)}."))
    if own is not None:
        try:
            inspect.signature(method).bind(*own.args, **own.kwargs)
        except TypeError as error:
            raise InputError(printable(f"The example inputs in `methods` do not fit `{name}`: {error}.")) from None
        return own

    assert example is not None
    causes = []
    for inputs in _candidates(module, name, example):
        try:
            try_out(module, name, inputs)
            return inputs
        except Exception as error:
            causes.append(cause_of(error))
    raise ConversionError(
        printable(f"`{name}` cannot take the model's example inputs: {causes[0]}. ")
        + printable(f"Give it its own, as in `methods={{{name!r}: example}}`.")
    )


def try_out(module: Any, name: str, inputs: Inputs) -> None:
    """Runs a method in eval mode, and leaves the module as it was."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(inputs))
    with quietly(), trial(module):
        module.eval()
        (module if name == "forward" else getattr(module, name))(*args, **kwargs)


def _candidates(module: Any, name: str, example: Example) -> Iterator[Inputs]:
    if not example.kwargs:
        yield Inputs(example.args, {})

    # Each parameter gets the input of its name. One that cannot do without gets the next that is left over.
    method = getattr(module, name)
    signature = inspect.signature(method)
    parameters = {key: p for key, p in signature.parameters.items() if p.kind not in _VARIADIC}
    matched = {key: x for key, x in example.by_name.items() if key in parameters}
    lacking = [key for key, p in parameters.items() if p.default is p.empty and key not in matched]
    left_over = [x for key, x in example.by_name.items() if key not in matched]
    yield Inputs((), matched | dict(zip(lacking, left_over, strict=False)))

    # What `forward` itself passes to it, such as an autoencoder's latents.
    with mock.patch.object(module, name, wraps=method) as spy, contextlib.suppress(Exception):
        try_out(module, "forward", Inputs(example.args, example.kwargs))
    for args, kwargs in spy.call_args_list[:1]:
        passed = signature.bind(*args, **kwargs)
        # An option such as `return_dict=False` would be the only value that the converted method takes.
        for key, parameter in parameters.items():
            if parameter.default is not parameter.empty and not tensors_of(passed.arguments.get(key)):
                passed.arguments.pop(key, None)
        yield Inputs(passed.args, passed.kwargs)


def with_all_parameters(graph: Graph, signature: inspect.Signature, example: Example) -> Graph:
    """Adds the parameters that the example left out. They keep their places, and take only their defaults."""
    parameters = signature.parameters
    defaults = {
        name: p.default if isinstance(p.default, int | float | str) else None
        for name, p in parameters.items()
        if p.default is not p.empty
    }
    left_out = {name: default for name, default in defaults.items() if name not in example.by_name}
    by_keyword = [name for name in parameters if name in example.kwargs or name in left_out]
    captured = dict(zip(example.by_name, graph.inputs, strict=True))
    order = dict.fromkeys([*example.names, *by_keyword, *example.kwargs])
    inputs = tuple(captured.get(name, name) for name in order)
    # A call that leaves out an option means the source's default, and not the example's value.
    constants = {name: defaults.get(name, value) for name, value in graph.defaults.items()}
    return graph.replace(inputs=inputs, defaults=constants | left_out, fixed=left_out)
