"""`output_hidden_states` and `output_attentions`: a call watches the modules that give them, on a copy of the model.

So they follow the user's edits, and a call that asks for neither pays nothing.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax import nnx

from converters.common.errors import InputError, printable
from converters.common.ties import twin_of
from converters.common.trees import walk
from converters.layers.watching import watch
from fusedops.kernels.attention import noting_weights

FLAGS = ("output_hidden_states", "output_attentions")
INPUT = "input"

Origin = tuple[str, int | str]
"""A module's path, with `*` for any number, and what to take from each call: its first `INPUT`, or a result."""

Origins = Mapping[str, Sequence[Origin]]
"""For each field of a model's outputs, where its tensors come from."""


def flag_for(field: str) -> str | None:
    """The one that asks for this field of the outputs."""
    return next((flag for flag in FLAGS if field.endswith(flag.removeprefix("output_"))), None)


def call_and_record(
    call: Callable[[Any], Any], model: nnx.Module, origins: Origins, flags: Mapping[str, bool],
    read: Callable[[Any], Any] = lambda x: x,
) -> Any:  # fmt: skip
    """`call(model)`, with the fields whose flags are True, and without those whose flags are False.

    `read` turns what the modules pass to each other into arrays.
    """
    wanted = {field: places for field, places in origins.items() if flags.get(flag_for(field) or "")}
    found: dict[Origin, list[Any]] = {origin: [] for places in wanted.values() for origin in places}
    twin = twin_of(model) if wanted else model
    for origin, tensors in found.items():
        record = functools.partial(_record, origin, read, tensors)
        if origin[0]:
            _watch_all(twin, origin[0], record)
        else:
            call = functools.partial(record, call)
    outputs = call(twin)
    fields: dict[str, Any] = {field: None for field in origins if flags.get(flag_for(field) or "") is False}
    fields |= {field: tuple(x for origin in places for x in found[origin]) for field, places in wanted.items()}
    return outputs.updated(fields) if fields else outputs


def _watch_all(model: nnx.Module, pattern: str, watcher: Callable[..., Any]) -> None:
    nodes = dict(walk(model))
    matching = re.compile(re.escape(f"{pattern}.").replace(r"\*", r"\d+"))
    paths = list(filter(matching.fullmatch, nodes))
    for module in {id(nodes[path]): nodes[path] for path in paths if isinstance(nodes[path], nnx.Module)}.values():
        watch(module, watcher)
    for path in paths:
        if not isinstance(nodes[path], nnx.Module):  # a function that has taken a module's place
            *owner, name, _ = path.split(".")
            vars(nodes["".join(f"{part}." for part in owner)])[name] = functools.partial(watcher, nodes[path])


def _record(
    origin: Origin, read: Callable[[Any], Any], found: list[Any], call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    pattern, place = origin
    if place == INPUT:
        found.append(read(next(iter([*args, *kwargs.values()]))))
        return call(*args, **kwargs)
    if place == 0:
        result = call(*args, **kwargs)
        found.append(read(result[0] if isinstance(result, tuple | dict) else result))
        return result

    with noting_weights() as noted:
        result = call(*args, **kwargs)
    returned = dict(enumerate(result)).get(int(place)) if isinstance(result, tuple) else None
    if len(getattr(returned, "shape", ())) == 4:
        found.append(read(returned))
    elif len(noted) == 1:
        found.append(noted[0]())
    else:
        message = f"`output_attentions` needs each `{pattern}` to return its attention weights as its result {place}"
        raise InputError(printable(f"{message}, or to call the attention of fusedops once."))
    return result
