"""Binds a user's inputs as the source's `forward` would."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from converters.common.errors import InputError, printable
from converters.graph.nodes import Graph
from converters.graph.provenance import Pretrained
from converters.layers.recording import FLAGS, flag_for

FORWARD = re.compile(r"forward(\d*|__\d+)")
"""A recording names the second call of a module `forward1`, and a script its overloads `forward__0`."""

_CONFIG_FLAGS = dict.fromkeys([*FLAGS, "output_router_logits"], False) | {"return_dict": True}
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


def chosen_outputs(pretrained: Pretrained, captured: Sequence[str], kwargs: dict[str, Any]) -> dict[str, bool]:
    """The flags by which a call asks for other outputs than the graph has."""
    flags = {name: kwargs[name] for name in _CONFIG_FLAGS if kwargs.get(name) is not None and name not in captured}
    if not flags:
        return {}
    config, fields = json.loads(pretrained.config), json.loads(pretrained.origins)
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InputError(f"`{name}` must be True or False. Under `jit`, close over it instead of passing it in.")
    flags = {name: value for name, value in flags.items() if value != config.get(name, _CONFIG_FLAGS[name])}
    for name, value in flags.items():
        is_possible = not value if name == "return_dict" else name in map(flag_for, fields)
        if not is_possible:
            eager = ', attn_implementation="eager"' * (name == "output_attentions" and value)
            advice = f"Pass `{name}={value}{eager}` to `from_pretrained`."
            raise InputError(f"For this model, `{name}` is fixed when it is converted. {advice}")
    return flags


def chosen_inner_outputs(origins: str, graph: Graph, kwargs: dict[str, Any]) -> dict[str, bool]:
    """The same for a model inside another, apart from the flags that its parent passes."""
    flags = {name: kwargs[name] for name in FLAGS if isinstance(kwargs.get(name), bool)}
    possible = set(map(flag_for, json.loads(origins))) if flags else set()
    return {name: value for name, value in flags.items() if name in possible and value != graph.fixed.get(name)}


def without_idle_options(captured: Sequence[str], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Code that was written for transformers passes keywords which change nothing, such as `head_mask=None`."""
    for name, value in kwargs.items():
        if not (name in captured or value is None or name in ("use_cache", *_CONFIG_FLAGS)):
            raise TypeError(
                printable(f"The model takes the inputs {list(captured)}, but got `{name}`. To use another input of ")
                + "its source, give `from_pretrained` an example of each input in `example_kwargs`."
            )
    return {name: value for name, value in kwargs.items() if name in captured}


def bind(graph: Graph, args: tuple, kwargs: Mapping[str, Any], defaults: Mapping[str, Any], who: str) -> dict[str, Any]:
    """The value of each of the graph's inputs. `who` names the module in an error."""
    given = dict(zip(graph.inputs, args, strict=False))
    values = {**defaults, **given, **kwargs}
    if len(args) > len(graph.inputs) or given.keys() & kwargs.keys() or values.keys() != set(graph.inputs):
        came = f"{len(args)} by position" + (f" and {list(kwargs)} by name" if kwargs else "")
        raise TypeError(printable(f"{who} takes the inputs {list(graph.inputs)}, but got {came}."))
    for name, captured in graph.fixed.items():
        if not _is_same(values[name], captured):
            came = "an array" if hasattr(values[name], "shape") else repr(values[name])
            raise InputError(printable(f"{who} was captured with `{name}={captured!r}`, but got {came}."))
    if missing := [name for name in graph.sizes if values[name] is None]:
        raise TypeError(printable(f"{who} also needs {missing}, as in the call that was captured."))
    return values


def _is_same(value: Any, captured: Any) -> bool:
    """A flag is as often left at None as it is set to False."""
    if value is None or captured is None:
        return all(each is None or each is False for each in (value, captured))
    return not hasattr(value, "shape") and (value == captured or (value != value and captured != captured))


def variant_for(methods: Mapping[str, Graph], args: tuple, kwargs: Mapping[str, Any]) -> str:
    """A module that its source calls several times has a graph for each call. This finds one for these arguments."""
    variants = [name for name in methods if FORWARD.fullmatch(name)]
    if len(variants) < 2:
        return next(iter(variants), "forward")

    def fit(name: str) -> int:
        graph = methods[name]
        try:
            values = bind(graph, args, kwargs, graph.defaults, "")
        except (TypeError, InputError):
            return 0
        shapes = [(getattr(values[key], "shape", ()), sizes) for key, sizes in graph.sizes.items()]
        if any(len(shape) != len(sizes) for shape, sizes in shapes):
            return 1
        return 2 + all(size in (None, own) for pair in shapes for own, size in zip(*pair, strict=True))

    return max(variants, key=fit)
