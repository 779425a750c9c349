"""Binds a user's inputs as the source's `forward` would."""

import json
from collections.abc import Sequence
from typing import Any

from converters.errors import InputError, printable
from converters.graph.nodes import Graph
from converters.provenance import Place, Pretrained, Signature
from converters.trees import nested_items

_CONFIG_FLAGS = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
"""What transformers lets a call override in the config, with the defaults."""


def as_the_source_binds(
    parameters: Sequence[str], captured: Sequence[str], args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """The arguments for a graph that lacks the parameters which the example inputs left out.

    Args:
      parameters: the positional ones of the source.
      captured: the graph's inputs.
      args: from the user.
      kwargs: likewise.
    """
    given = dict(zip(parameters, args, strict=False))
    left_out = [name for name in given if name not in captured]
    if not left_out or len(args) > len(parameters):
        return args, kwargs
    if all(given[name] is None for name in left_out) and given.keys().isdisjoint(kwargs):
        return (), {name: value for name, value in given.items() if name in captured} | kwargs
    raise TypeError(
        printable(f"In the source, one of these positional inputs is `{left_out[0]}`, but the example inputs left ")
        + printable(f"that argument out. The model takes {list(captured)}. Pass them by name, and each only once.")
    )


def without_idle_options(pretrained: Pretrained, captured: Sequence[str], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Code that was written for transformers passes keywords which change nothing, such as `position_ids=None`."""
    for name, value in kwargs.items():
        if name in captured or value is None or name == "use_cache":
            continue
        if name not in _CONFIG_FLAGS:
            raise TypeError(
                printable(f"The model takes the inputs {list(captured)}, but got `{name}`. To use another input of ")
                + "its source, give `from_pretrained` an example of each input in `example_kwargs`."
            )
        if value != json.loads(pretrained.config).get(name, _CONFIG_FLAGS[name]):
            raise InputError(
                f"`{name}` is fixed when a model is converted. Pass `{name}={value}` to `from_pretrained`."
            )
    return {name: value for name, value in kwargs.items() if name in captured}


def by_source_names(
    signature: Signature, graph: Graph, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """The arguments for a submodule's graph, from a call that uses the names of the source's parameters."""
    if _fits_graph(graph, args, kwargs):  # release 0.1 knew only the graph's own names and order
        return args, kwargs
    given = dict(zip(signature.positional, args, strict=False))
    if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
        came = f"{len(args)} by position and {list(kwargs)} by name"
        raise TypeError(printable(f"This submodule takes {list(signature.positional)}, but got {came}."))

    tensors, constants = dict(signature.tensors), dict(signature.constants)
    inputs: dict[str, Any] = {}
    for place, value in nested_items(given | kwargs):
        if place in tensors:
            _fill(inputs, tensors[place], value, place)
        elif place in constants:
            _check_constant(place, value, constants[place])
        elif len(place) == 1 and place[0] in graph.inputs:
            _fill(inputs, place, value, place)
        else:
            known = list(dict.fromkeys(_label(other) for other in tensors))
            raise TypeError(printable(f"This submodule takes {known}, but got `{_label(place)}`."))

    labels = {name: _label(place) for place, names in signature.tensors for name in names}
    missing = [name for name in graph.inputs if inputs.get(name) is None and name not in graph.defaults]
    if missing:
        needed = list(dict.fromkeys(labels.get(name, name) for name in missing))
        raise TypeError(printable(f"This submodule also needs {needed}, as in the call that was captured."))
    return (), inputs


def _fits_graph(graph: Graph, args: tuple, kwargs: dict[str, Any]) -> bool:
    by_name = set(graph.inputs[len(args) :])
    return len(args) <= len(graph.inputs) and by_name - graph.defaults.keys() <= kwargs.keys() <= by_name


def _fill(inputs: dict[str, Any], names: Sequence[str], value: Any, place: Place) -> None:
    for name in names:
        if inputs.setdefault(name, value) is not value:
            raise InputError(
                printable(f"The source passes this submodule one tensor both as `{_label(place)}` and as another ")
                + "argument, so they cannot differ here. Pass the same array for both."
            )


def _check_constant(place: Place, value: Any, captured: Any) -> None:
    if hasattr(value, "shape") or value != captured:
        came = "an array" if hasattr(value, "shape") else repr(value)
        raise InputError(printable(f"This submodule was captured with `{_label(place)}={captured!r}`, but got {came}."))


def _label(place: Place) -> str:
    name, *keys = place
    return f"{name}" + "".join(f"[{key!r}]" for key in keys)
