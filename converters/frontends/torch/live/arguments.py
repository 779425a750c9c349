"""Records what a submodule is called with and what it returns, so that its converted form can do the same."""

import dataclasses
import dis
import functools
import inspect
import itertools
import json
import types
from typing import Any

import torch

from converters.frontends.torch.live import operators
from converters.frontends.torch.live.identities import alias_of

Json = Any


class _Description:
    """Describes nested values as JSON, and collects the tensors and the sizes in them. `markers.py` reads it."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[torch.SymInt] = []

    def of(self, value: Any) -> Json:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor | torch.SymInt):
            kind, found = ("tensor", self.tensors) if isinstance(value, torch.Tensor) else ("size", self.sizes)
            found.append(value)
            return {kind: len(found) - 1}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._keyed("named_tuple", type(value).__name__, dict(zip(value._fields, value, strict=True)))
        if isinstance(value, tuple | list):
            return {"list" if isinstance(value, list) else "tuple": [self.of(item) for item in value]}
        if dataclasses.is_dataclass(value) and isinstance(value, dict):  # an output class, as in transformers
            return self._keyed("fields", [field.name for field in dataclasses.fields(value)], value)
        if isinstance(value, dict) and all(isinstance(key, int | str) for key in value):
            return self._keyed("dict", None, value)
        return None  # any other object has no counterpart in JAX

    def _keyed(self, op: str, label: Any, items: dict) -> Json:
        return {"keyed": [op, label, list(items), [self.of(item) for item in items.values()]]}


def record_arguments(module: Any, depth: int, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the tensors among the arguments. `depth` counts the calls around this one."""
    names, defaults = _parameters(module, len(args))
    description = _Description()
    named = {name: description.of(value) for name, value in kwargs.items()}
    described_defaults = {name: _Description().of(_without_tensors(value)) for name, value in defaults.items()}
    # A constant that lands in `**kwargs` has no default in the source, and need not be given.
    extra = {name: value for name, value in named.items() if name not in names and not isinstance(value, dict)}
    call = {
        "depth": depth,
        "parameters": list(dict.fromkeys([*names, *kwargs])),
        "defaults": described_defaults | extra,
        "args": [description.of(value) for value in args],
        "kwargs": named,
    }
    operators.takes(description.tensors, description.sizes, json.dumps(call))
    return description.tensors


def record_result(depth: int, result: Any, arguments: list[torch.Tensor]) -> None:
    description = _Description()
    call = {"depth": depth, "result": description.of(result)}
    operators.returns(description.tensors, description.sizes, json.dumps(call), arguments)


def _without_tensors(default: Any) -> Any:
    return None if isinstance(default, torch.Tensor) else default


def _parameters(module: Any, count: int) -> tuple[list[str], dict[str, Any]]:
    """The names of `forward`'s parameters for a call with `count` positional arguments, and their defaults."""
    try:
        parameters = _parameters_of(module.forward)
    except (TypeError, ValueError):  # it is a built-in function
        return [f"args_{index}" for index in range(count)], {}
    names: list[str] = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(count - len(names))]
        elif parameter.kind is not parameter.VAR_KEYWORD:
            names.append(parameter.name)
    return names, {p.name: p.default for p in parameters if p.default is not p.empty}


def _parameters_of(forward: Any) -> list[inspect.Parameter]:
    if inspect.ismethod(forward) and inspect.isfunction(forward.__func__):
        return _parameters_of_method(forward.__func__)
    return list(inspect.signature(forward).parameters.values())


@functools.lru_cache(maxsize=256)
def _parameters_of_method(function: Any) -> list[inspect.Parameter]:
    """The same for every module of a class."""
    return list(inspect.signature(types.MethodType(function, object)).parameters.values())


def told_apart(module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The same arguments, with a second name for a tensor that is passed twice, so that the graph reads both."""
    if _tests_identity(getattr(inspect.unwrap(module.forward), "__code__", None)):
        return args, kwargs
    seen: list[torch.Tensor] = []
    return renamed(args, seen), {name: renamed(value, seen) for name, value in kwargs.items()}


def renamed(value: Any, seen: list[torch.Tensor]) -> Any:
    """`value` with an alias in place of each tensor that is in `seen`. The others are added to that."""
    if type(value) in (tuple, list):
        items = [renamed(item, seen) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else type(value)(items)  # the module may append to its caller's list
    if not isinstance(value, torch.Tensor):
        return value
    if any(value is other for other in seen):
        return alias_of(value)
    seen.append(value)
    return value


@functools.cache
def _tests_identity(code: Any) -> bool:
    """Whether it has a test such as `key is query`, which an alias would change."""
    steps = list(dis.get_instructions(code)) if code else []
    return any(b.opname == "IS_OP" and "FAST" in a.opname for a, b in itertools.pairwise(steps))
